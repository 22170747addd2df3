"""`keep_answers`: a new model or prompt pays only for the rows whose own inputs changed."""

import json

import pytest
from guarantees.bytes_held import traces
from support import cells, write, write_docs

from tablevault import llm

TEXTS = {number: f"text {number}" for number in range(20)}


@pytest.fixture
def build(tv, server):
    server.answer = lambda request: f"{request.body['model']} on {request.prompt}"
    write_docs(tv, TEXTS)

    def with_model(model, prompt="{text}", keep=True, **fields):
        column = llm(prompt, model=f"openai/{model}", base_url=server.url, **fields)
        tv.build("out", rows="docs", columns={"y": column.options(keep_answers=keep)})
        return cells(tv, "out")["y"]

    return with_model


def test_a_move_to_a_new_model_pays_for_the_new_and_the_edited_rows(tv, build, asked, tmp_path):
    build("gpt-4o-mini", keep=False)
    write_docs(tv, TEXTS | {3: "edited"} | {number: f"text {number}" for number in range(20, 30)})
    asked()
    answers = build("gpt-4.1-mini", "Now: {text}")
    assert len(asked()) == 11
    assert answers[2:4] == ["gpt-4o-mini on text 2", "gpt-4.1-mini on Now: edited"]
    status = tv.status().set_index("table").loc["out"]
    assert (status.kept, status.stale) == (19, False) and set(tv.get_marks("out").state) == {"kept"}
    found = tv.explain("out", 2, "y")
    assert (found.state, found.call.model, found.call.prompt) == ("kept", "gpt-4o-mini", "text 2")
    assert "gpt-4o-mini" in found.builder_text
    record = json.loads(tv.export("out", tmp_path / "out.csv")[-1].read_text())
    assert len(record["kept"]) == 19 and "gpt-4o-mini" in json.dumps(record)

    write_docs(tv, TEXTS | {3: "edited", 4: "changed"})
    assert build("gpt-4o", "Then: {text}")[2:5] == [*answers[2:4], "gpt-4o on Then: changed"]
    assert len(asked()) == 1 and tv.explain("out", 2, "y").call.model == "gpt-4o-mini"
    assert all(each.startswith("gpt-4o on Then") for each in build("gpt-4o", "Then: {text}", keep=False))
    assert len(asked()) == 19 and tv.get_marks("out").empty and tv.verify() == []


def test_a_label_that_is_no_longer_a_choice_is_not_kept(build, server, asked):
    server.answer = lambda request: "fees" if request.prompt == "text 0" else "card"
    build("gpt-4o-mini", choices=["fees", "card"])
    server.answer = lambda request: "charges"
    asked()
    assert build("gpt-4o", choices=["charges", "card"]) == ["charges", *["card"] * 19] and len(asked()) == 1


def test_a_score_tells_kept_cells_from_the_rest(tv, build):
    build("gpt-4o-mini")
    write_docs(tv, TEXTS | {3: "edited"})
    build("gpt-4o")
    score = tv.score("out", gold="{text}")
    assert sum(cell["kept"] for cell in score.cells) == score.kept == 19 and "19 kept" in repr(score)


@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_kept_answer_goes_with_a_person_whom_its_real_call_was_shown(tv, build, is_deleted):
    write(tv, "shots", {"id": [1, 2], "input": ["Zelda Quux", "Bob"], "output": ["a", "b"]}, "id")
    build("gpt-4o-mini", examples="<<shots>>")
    build("gpt-4o")
    if is_deleted:
        tv.delete_instance("out", tv.get_table_instances("out")[0])
    tv.forget("shots", [1])
    assert traces(tv.path, "zelda") == {} and cells(tv, "out")["y"] == [None] * 20
