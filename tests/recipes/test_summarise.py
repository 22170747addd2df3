"""`summarise`: bounded requests, each item read once, and one more item costs one path of the tree."""

import json
import random
import re
import zlib
from collections import Counter

import pytest
from support import cells, write

from tablevault import ExecutionError, call, summarise
from tablevault.recipes.summarising import summarise_items

ITEMS = [f"item {number} is late" for number in range(10_000)]


def notes(prompt):
    """They say how high in the tree they are, and differ for each prompt."""
    depth = max(map(int, re.findall(r"depth (\d+)", prompt)), default=0) + 1
    return f"depth {depth}, notes {zlib.crc32(prompt.encode()):010} " + "furthermore " * 7


@pytest.fixture
def build(tv, server, model):
    server.answer = lambda request: notes(request.prompt)

    def with_items(items, **fields):
        write(tv, "docs", {"id": [1], "items": [items]}, "id")
        tv.build("out", rows="docs", columns={"y": summarise("{items}", **model, **fields)})
        return cells(tv, "out")["y"][0]

    return with_items


def test_each_item_is_read_once_within_the_limit_and_one_more_costs_little(build, asked):
    depth = int(build(ITEMS, max_input_tokens=1500)[6])
    requests = asked()
    read = Counter(item for each in requests for item in re.findall(r"item \d+ is late", each.prompt))
    assert read == Counter(ITEMS) and max(len(json.dumps(each.turns)) for each in requests) <= 1500 * 4
    build([*ITEMS[:5000], "a new one", *ITEMS[5000:]], max_input_tokens=1500)
    assert 2 <= len(asked()) <= 2 * depth <= 6


@pytest.mark.parametrize("distinct", [10_000, 40])
def test_an_item_anywhere_costs_at_most_twice_the_depth(distinct):
    def prompts_for(items):
        def ask_all(prompts, **fields):
            sent.update(prompts)
            return list(map(notes, prompts))

        sent = Counter()
        return sent, summarise_items(items, "", ask_all, model="ollama/any", max_input_tokens=1000)

    chance = random.Random(0)
    items = chance.choices(ITEMS[:distinct], k=10_000)
    before, summary = prompts_for(items)
    assert before.total() < 400
    for at in (0, 10_000, *chance.sample(range(10_000), 6)):
        after, _ = prompts_for([*items[:at], f"new at {at}", *items[at:]])
        assert (after - before).total() <= 2 * int(summary[6])


def test_a_text_that_fits_takes_one_call_and_none_takes_none(build, asked):
    assert build("A short text.", prompt="Sum up {id}:").startswith("depth 1")
    assert [each.prompt for each in asked()] == ["Sum up 1:\n\nA short text."]
    assert build([None, " "]) is None and asked() == []


def test_a_long_text_is_bounded_in_bytes_and_only_the_last_answer_has_the_schema(build, server, asked):
    server.answer = lambda request: {"answer": "long"} if request.schema else "notes"
    assert build("長い文章です。" * 500, max_input_tokens=500, choices=["long", "short"]) == "long"
    *parts, last = asked()
    assert max(len(each.prompt.encode()) for each in parts) <= 1500 and last.schema
    assert sum(each.prompt.count("長") for each in parts) == 500


@pytest.mark.parametrize(("answer", "message"), [(None, "do not shrink"), (" ", "empty notes")])
def test_a_model_that_does_not_sum_up_is_a_clear_error(build, server, answer, message):
    server.answer = lambda request: answer
    with pytest.raises(ExecutionError, match=message):
        build(ITEMS[:200], max_input_tokens=300)


def test_a_failed_item_fails_the_summary_and_a_plan_prices_the_rest(tv, server, model):
    write(tv, "docs", {"id": [1, 2, 3], "team": ["a", "a", "b"], "n": [1, 0, 1]}, "id")
    columns = {"team": "{team}", "text": call(lambda n: str(1 / n))}
    tv.build("notes", rows="docs", columns=columns, on_error="continue")
    rows = "select team, list(text order by id) as texts from notes group by team"
    tv.build("out", rows=rows, columns={"y": summarise("{texts}", **model)}, execute=False)
    assert tv.plan("out").cost > 0 and not server.requests
    tv.execute_instance("out", on_error="continue")
    assert tv.explain("out", "a", "y").state == "failed" and len(server.requests) == 1
