import json
import os
import random
import zlib

import pandas as pd
import pytest
from model_server import Error, ModelServer

from tablevault import ArgumentError, BudgetError, ProcessError, TableVault, llm
from tablevault.writes.running.score import Score, compared

TOPICS = ["card", "loan", "fees"]
TEACHER = "openai/gpt-4o"


def topic_of(text):
    return TOPICS[int(text.split("number ")[1].split()[0]) % 3]


def learner(request):
    """Right once it has examples or the hint. Otherwise it says card."""
    if request.body["model"] == "gpt-4o":
        return "```\nThe hint: divide by three. Write {text} and <<docs>> as they are.\n```"
    has_learnt = "The hint" in request.system or len(request.turns) > 2
    return {"answer": topic_of(request.prompt) if has_learnt else "card"}


def guesser(request):
    return {"answer": TOPICS[zlib.crc32(json.dumps(request.body).encode()) % 3]}


@pytest.fixture
def server(tv, monkeypatch):
    texts = [f"Customer {n:03} wrote <<this>> about number {n} today" for n in range(45)]
    tv.ingest("docs", pd.DataFrame({"id": range(45), "text": texts}), primary_key="id")
    tv.ingest("known", pd.DataFrame({"id": range(45), "label": map(topic_of, texts)}), primary_key="id")
    with ModelServer(learner) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "stand-in-key")
        yield server


def label(tv, others=None, **options):
    topic = llm("Which topic?\n\n{text}", model="openai/gpt-4o-mini", choices=TOPICS)
    tv.build("labels", rows="docs", columns={"topic": topic, **(others or {})}, **options)


def check(tv, rows):
    for row in rows.itertuples():
        if row.topic != TOPICS[row.id % 3]:
            tv.correct("labels", row.id, "topic", TOPICS[row.id % 3], reason="read it")
    tv.confirm("labels", [row.id for row in rows.itertuples() if row.topic == TOPICS[row.id % 3]], "topic")


def files_with(tv, text):
    return [path for path in tv.path.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_it_learns_from_verdicts_and_the_draft_is_an_ordinary_one(tv, server):
    label(tv)
    check(tv, tv.preview("labels", sample=36))
    server.requests.clear()
    score = tv.improve("labels", "topic")
    assert (score.version, score.against, score.total, score.agreement) == ("improved", "base", 12, 1)
    assert score.computed == len(server.requests) and "improved is better" in repr(score)
    unseen, shots = {cell["key"] for cell in score.cells}, tv.get_dataframe("labels_topic_improved")
    assert list(shots) == ["id", "input", "output"] and not unseen & set(shots.id)
    assert {int(each.prompt.split()[3]) for each in server.requests[-12:]} == unseen
    assert not {int(each.prompt.split()[3]) for each in server.requests[:-12]} & unseen
    assert not [path for path in files_with(tv, "Customer 0") if path.suffix == ".yaml"]
    assert tv.get_dataframe("labels").attrs["instance_id"].startswith("base")

    assert tv.improve("labels", "topic").computed == 0
    assert tv.get_process(tv.execute_instance("labels", "improved")).computed == 45 - 36
    tv.promote("labels", "improved")
    check(tv, tv.preview("labels", sample=40))
    assert not tv.status().stale.any() and tv.refresh() == []
    with pytest.raises(ArgumentError, match="name another version"):
        tv.improve("labels", "topic")


@pytest.mark.parametrize("table", ["docs", "labels", "known"])
def test_forget_reaches_the_examples(tv, server, table):
    label(tv)
    tv.improve("labels", "topic", gold="{known.label}")
    tv.execute_instance("labels", "improved")
    key = int(tv.get_dataframe("labels_topic_improved").id[0])
    tv.forget(table, [key], reason="asked")
    assert key not in set(tv.get_dataframe("labels_topic_improved").id)
    if table == "docs":
        calls = tv.sql("select * from _calls").to_csv()
        assert "Customer" in calls and f"Customer {key:03}" not in calls
        assert files_with(tv, f"Customer {key:03}") == [] and tv.verify() == []


def test_the_cap_holds_for_the_whole_search_and_a_second_try_goes_on(tv, server):
    label(tv, {"reply": llm("Reply to {topic} {id}", model="openai/gpt-4o")}, execute=False)
    whole = TableVault(tv.path.with_name("whole"), "bob")
    for name in ("docs", "known"):
        whole.ingest(name, pd.DataFrame(tv.get_dataframe(name).to_dict()), primary_key="id")
    label(whole, execute=False)
    whole.improve("labels", "topic", gold="{known.label}")
    cap, needed = whole.sql("select sum(cost) * 0.6 as usd from _calls").usd[0], len(server.requests)
    server.requests.clear()
    with pytest.raises(BudgetError):
        tv.improve("labels", "topic", gold="{known.label}", max_cost=cap)
    assert 0 < tv.sql("select sum(cost) as usd from _calls").usd[0] <= cap
    assert all(each.body["model"] == "gpt-4o-mini" for each in server.requests)
    tv.improve("labels", "topic", gold="{known.label}")
    assert sum(each.body["model"] == "gpt-4o-mini" for each in server.requests) == needed


def test_what_is_refused_costs_nothing(tv, server):
    label(tv)
    check(tv, tv.preview("labels", sample=4))
    server.requests.clear()
    with pytest.raises(ArgumentError, match=r"needs 30 checked rows.* has 4"):
        tv.improve("labels", "topic")
    with pytest.raises(ArgumentError, match='Did you mean "topic"'):
        tv.improve("labels", "topics")
    with pytest.raises(ArgumentError, match="name another version"):
        tv.improve("labels", "topic", gold="{known.label}", version="base")
    tv.ingest("labels_topic_improved", pd.DataFrame({"mine": [1]}))
    with pytest.raises(ArgumentError, match="would replace the table"):
        tv.improve("labels", "topic", gold="{known.label}")
    assert server.requests == []


def test_earlier_examples_are_replaced_without_a_warning(tv, server, recwarn):
    label(tv)
    earlier = pd.DataFrame({"id": range(100, 120), "input": "a text", "output": "card"})
    tv.ingest("labels_topic_improved", earlier, primary_key="id")
    tv.improve("labels", "topic", gold="<<known.label[self.key]>>")
    assert tv.get_dataframe("labels_topic_improved").id.max() < 45 and not recwarn.list


def test_corrections_alone_prove_no_gain(tv, server):
    """The current version is wrong on each of them, so any change wins."""
    label(tv)
    rows = tv["labels"]
    for key in rows.id[rows.id % 3 > 0]:
        tv.correct("labels", key, "topic", TOPICS[key % 3], reason="read it")
    score = tv.improve("labels", "topic")
    assert score.p_value < 0.05 and score.interval is None and "is better" not in repr(score)


def test_a_teacher_rewrites_the_instructions(tv, server):
    label(tv)
    score = tv.improve("labels", "topic", gold="{known.label}", teacher=TEACHER)
    last = server.requests[-1]
    assert score.agreement == 1 and "No examples helped" in score.notes
    assert "Write {text} and <<docs>> as they are." in last.system and last.prompt.startswith("Customer")
    taught = [each.prompt for each in server.requests if each.body["model"] == "gpt-4o"]
    assert taught and not any(f"Customer {cell['key']:03}" in "".join(taught) for cell in score.cells)
    assert len(tv.sql("select * from _calls where requested_model = ?", parameters=[TEACHER])) == len(taught)
    assert tv.improve("labels", "topic", gold="{known.label}", teacher={"model": TEACHER}).computed == 0
    assert tv.score("labels", "improved", gold="{known.label}").agreement == 1
    key = int(taught[0].split("Customer ")[1][:3])
    tv.forget("docs", [key], reason="asked")
    assert f"Customer {key:03}" not in tv.sql("select * from _calls").to_csv()


def test_a_teacher_that_quotes_a_row_is_passed_over_and_one_that_fails_is_reported(tv, server):
    def quoting(request):
        if request.body["model"] == "gpt-4o":
            return f"```\nThe hint: Customer {request.prompt.split('Customer ')[1][:30]}\n```"
        return learner(request)

    label(tv)
    server.answer = quoting
    tv.improve("labels", "topic", gold="{known.label}", teacher=TEACHER)
    assert not any("The hint" in each.system for each in server.requests) and not files_with(tv, "system: ")
    server.answer = lambda request: Error(400) if request.body["model"] == "gpt-4.1" else learner(request)
    with pytest.raises(ProcessError, match="teacher failed"):
        tv.improve("labels", "topic", gold="{known.label}", teacher="openai/gpt-4.1")


def test_an_example_of_several_columns_has_the_models_other_answers(tv, server):
    fields = {"topic": {"enum": TOPICS}, "mood": {"type": "string"}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    server.answer = lambda request: {"topic": learner(request)["answer"], "mood": "calm"}
    both = llm("{text}", model="openai/gpt-4o-mini", schema=schema).options(keep_answers=True)
    tv.build("labels", rows="docs", columns={("topic", "mood"): both})
    assert tv.improve("labels", "topic", gold="{known.label}").agreement == 1
    first = tv.get_dataframe("labels_topic_improved").iloc[0]
    assert first.output == {"topic": TOPICS[first.id % 3], "mood": "calm"}
    assert tv.score("labels", "improved", gold={"topic": "{known.label}"}).computed == 15


@pytest.mark.timeout(1800)
def test_a_model_that_cannot_learn_rarely_seems_to(tv, server):
    seeds = range(200 if os.environ.get("TABLEVAULT_SOAK") else 2)
    server.answer = guesser
    label(tv)
    scores = [tv.improve("labels", "topic", gold="{known.label}", seed=seed) for seed in seeds]
    claims = sum("improved is better" in repr(each) for each in scores)
    print(f"{claims} of {len(seeds)} seeds claim a gain")
    assert claims <= 0.05 * len(seeds)


@pytest.mark.parametrize("rows", [10, 50, 200])
def test_chance_alone_rarely_counts_as_a_gain(rows):
    chance, claims = random.Random(0), 0
    for _ in range(200):
        sides = [
            tuple(
                {
                    "key": key,
                    "column": "a",
                    "expected": 1,
                    "got": 1,
                    "error": None,
                    "agrees": chance.random() < 0.6,
                }
                for key in range(rows)
            )
            for _ in range(2)
        ]
        new, old = (
            Score("t", name, cells, 0, 0, (0, 1)) for name, cells in zip(("new", "old"), sides, strict=True)
        )
        claims += "new is better" in repr(compared(new, old))
    assert claims <= 10
