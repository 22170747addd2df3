"""Compare two prompts by their agreement with corrections, and by cost."""

from importlib.resources import files

from tablevault import TableVault, llm

PROMPTS = {
    "short": "Fiction or nonfiction?\n\n{text}",
    "careful": "Did this happen? Talking animals and magic mean fiction.\n\n{text}",
}

tv = TableVault("prompts-vault")
tv.ingest("docs", str(files("tablevault.demo") / "samples"))
for version, prompt in PROMPTS.items():
    genre = llm(prompt, model="openai/gpt-6-luna", choices=["fiction", "nonfiction"])
    tv.build("labels", rows="docs", version=version, columns={"genre": genre}, max_cost=0.10)
print(tv.diff("labels", "short", "careful"))

# Corrections belong to the table, so they are ground truth for all of its versions.
tv.correct("labels", "the-mayors-address.txt", "genre", "fiction", reason="the mayor is a badger")
tv.correct("labels", "titanic.txt", "genre", "nonfiction", reason="it happened")
for version in PROMPTS:
    print(tv.score("labels", version))
