"""Ordinary code gives the right cells and the right claims, or is refused before any call."""

import json
import time

import pandas as pd
import pytest
from model_server import ModelServer
from support import cells, write, write_docs

from tablevault import BudgetError, BuilderError, TableReferenceError, call, embed, llm


@pytest.fixture
def server(tv):
    write_docs(tv, 6)
    with ModelServer() as running:
        yield running


@pytest.fixture
def say(server):
    def recipe(prompt="{text}", model="openai/gpt-4o-mini", **fields):
        return llm(prompt, model=model, base_url=server.url, **fields)

    return recipe


def stale(tv):
    return {row.table for row in tv.status().itertuples() if row.stale}


@pytest.mark.parametrize("rows", ["select id from docs where id > 2", "select id from docs order by id desc"])
@pytest.mark.parametrize("position", ["index", "self.index - 1"])
def test_a_position_after_a_filter_or_a_sort_is_refused(tv, say, server, rows, position):
    with pytest.raises(TableReferenceError, match=r"write <<docs.text\[self.key\]>>"):
        tv.build("out", rows=rows, columns={"a": say(), "b": say(f"<<docs.text[{position}]>>")})
    assert server.requests == []
    tv.build("out", rows=rows, columns={"b": say("{id} after <<docs.text[index::0:self.index]>>")})
    tv.build("out", rows="docs", where="id < 3", columns={"b": say("<<docs.text[index]>>")})


def test_when_on_labels_is_refused_before_the_labels_are_paid_for(tv, say, server):
    with pytest.raises(BuilderError, match=r"choices: \[true, false\]"):
        tv.build("out", rows="docs", columns={"a": say(choices=["keep", "drop"]), "b": say(when="{a}")})
    assert server.requests == []


def test_reordering_choices_costs_no_call(tv, say, server):
    for choices in (["b", "a", "c"], ["c", "b", "a"], ["a", "b", "c"]):
        tv.build("out", rows="docs", columns={"a": say(choices=choices)})
    assert len(server.requests) == 6 and cells(tv, "out")["a"] == ["b"] * 6


def test_an_artifact_in_a_prompt_is_sent(tv, say, server, tmp_path):
    (tmp_path / "files").mkdir()
    (tmp_path / "files" / "cat.png").write_bytes(b"\x89PNG and so on")
    tv.ingest("files", tmp_path / "files")
    tv.build("out", rows="files", columns={"a": say("What is in {artifact_name}?")})
    (request,) = server.requests
    assert request.prompt == "What is in cat.png?" and "data:image/png" in json.dumps(request.body)
    with pytest.raises(BuilderError, match="only its path"):
        tv.build(
            "v", rows="files", columns={"v": embed("{artifact_name}", model="openai/e", base_url=server.url)}
        )


def test_a_request_that_timed_out_counts_against_the_cap_also_after_a_resume(tv, say, server):
    server.answer = lambda request: time.sleep(0.2)
    slow = say(timeout=0.02, retries=0, price={"input": 0, "output": 100}, parameters={"max_tokens": 10_000})
    with pytest.raises(BudgetError) as raised:
        tv.build("out", rows="docs", columns={"a": slow}, on_error="continue", max_cost=1.5)
    with pytest.raises(BudgetError):
        tv.resume_process(raised.value.process_id, max_cost=2)
    assert len(server.requests) == 2


def test_a_confirmed_answer_keeps_its_real_call(tv, say, tmp_path):
    tv.build("out", rows="docs", columns={"a": say()})
    tv.confirm("out", [0], "a")
    for model in ("gpt-4.1-mini", "gpt-4o"):
        tv.build("out", rows="docs", columns={"a": say(model=f"openai/{model}")})
    found = tv.explain("out", 0, "a")
    assert (found.state, found.call.model) == ("confirmed", "gpt-4o-mini") and "4o-mini" in found.builder_text
    record = json.loads(tv.export("out", tmp_path / "out.csv")[-1].read_text())
    assert {each["model"]: each["calls"] for each in record["models"]} == {"gpt-4o-mini": 1, "gpt-4o": 5}


def listed(text):
    return " ".join(text)


@pytest.mark.parametrize("group", [0, 2])
def test_a_verdict_on_a_group_lapses_when_a_row_joins_it(tv, group):
    write(tv, "groups", {"g": [0, 1, 2]}, "g")
    write(tv, "items", {"id": [1, 2], "g": [0, 1], "text": ["a", "b"]}, "id")
    tv.build("out", rows="groups", columns={"all": call(listed, text="<<items.text[g::self.g]>>")})
    for key in range(3):
        tv.correct("out", key, "all", "mine")
    tv.ingest("items", pd.DataFrame({"id": [3], "g": [group], "text": ["c"]}), mode="append")
    tv.refresh()
    assert cells(tv, "out")["all"] == (["a c", "mine", "mine"] if group == 0 else ["mine", "mine", "c"])


def test_a_table_on_the_corrections_follows_them(tv, say):
    tv.build("out", rows="docs", columns={"a": say()})
    tv.correct("out", 0, "a", "x")
    tv.build("fixes", rows="select key, value from _corrections where state = 'applied'", primary_key="key")
    assert stale(tv) == set()
    tv.correct("out", 1, "a", "y")
    assert stale(tv) == {"fixes"} and len(tv.refresh()) == 1
    assert cells(tv, "fixes")["value"] == ["x", "y"] and stale(tv) == set()


@pytest.mark.parametrize(
    "name", ["_calls", "_operations", "_instances", "_tables", "_lineage", "_builders", "_code"]
)
def test_tables_on_the_vaults_activity_are_not_stale_from_their_own_refresh(tv, say, name):
    tv.build("out", rows="docs", columns={"a": say()})
    query = f'select coalesce("table", \'\') as "table", count(*) as n from {name} group by all'
    for table in ("count", "again"):
        tv.build(table, rows=query, primary_key="table")
    tv.build("reader", rows="count", columns={"n": call(same)})
    tv.refresh()
    assert stale(tv) == set()
    tv.build("new", rows="docs", columns={"m": call(same, n="<<self.index>>")})
    assert stale(tv) == {"count", "again"}
    tv.wait_process(tv.refresh(background=True)[0])
    assert "new" in cells(tv, "reader")["table"] and stale(tv) == set() and tv.refresh() == []


def same(n):
    return n


def test_a_score_leaves_out_the_prompts_own_examples_and_counts_them(tv, say, server):
    write(tv, "gold", {"id": range(6), "label": [["b", "a"]] * 6}, "id")
    server.answer = lambda request: {"answer": ["a", "b"]}
    tv.build("shots", rows="select id, 'Label ' || text as input, '[]' as output from docs where id < 2")
    tv.build("out", rows="docs", columns={"a": say("Label {text}", schema=list[str], examples="<<shots>>")})
    score = tv.score("out", gold="{gold.label}")
    assert (score.examples, score.total, score.agreed) == (2, 4, 4) and "2 rows that the prompt" in repr(
        score
    )


def test_reasoning_that_the_first_release_left_in_a_cell_is_mended_for_free(tv, say, server):
    server.answer = lambda request: "<think>Hm.</think>Yes."
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tablevault.models.asking.split_reasoning", lambda text, prompt: (None, text))
        patch.setattr("tablevault.models.chat.LLMBuilder.result_converter", lambda self: None)
        patch.setattr("tablevault.writes.running.jobs._version", lambda name: (name, "0.1.0"))
        tv.build("out", rows="docs", columns={"a": say()})
    assert cells(tv, "out")["a"] == ["<think>Hm.</think>Yes."] * 6 and stale(tv) == {"out"}
    tv.refresh()
    assert not stale(tv)
    assert cells(tv, "out")["a"] == ["Yes."] * 6 and len(server.requests) == 6
