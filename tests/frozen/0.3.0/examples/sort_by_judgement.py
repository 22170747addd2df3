"""Sort rows by a model's judgement of pairs. A pair that was judged before is not paid for again."""

from functools import cmp_to_key

from tablevault import TableVault, ask, call


def compare(a, b):
    answer = ask(f"Which is more urgent?\nA: {a}\nB: {b}", model="openai/gpt-6-luna", choices=["A", "B"])
    return -1 if answer == "A" else 1


def ranks(texts):
    order = sorted(texts, key=cmp_to_key(compare))
    return [order.index(text) + 1 for text in texts]


tv = TableVault("ranks-vault")
texts = ["The logo is blurred.", "The site is down.", "One invoice is wrong."]
tv.ingest("tickets", [{"text": text} for text in texts], primary_key="text")
tv.build("ranked", rows="tickets", columns={"rank": call(ranks, texts="<<self.text>>")})
print(tv["ranked"].sort_values("rank"))
