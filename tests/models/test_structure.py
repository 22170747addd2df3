"""How a model is told its labels, schema and examples, and the types that its answers get."""

import enum
import json
from typing import Literal

import pandas as pd
import pyarrow as pa
import pytest
from model_server import Error
from pydantic import BaseModel

from tablevault import ArgumentError, ExecutionError, TableVaultWarning, llm
from tablevault.models.answers import AnswerFormat
from tablevault.models.chat import LLMBuilder

LABELS = ["fiction", "fact"]


def test_structured_prompt_puts_the_labels_in_the_system_message(both):
    both.docs(1)
    both.server.answer = lambda request: "Fact."
    both.build(choices=LABELS, structured="prompt", system="Sort it.")
    (request,) = both.server.requests
    assert request.system.startswith("Sort it.\n\n") and json.dumps(LABELS) in request.system
    assert (request.schema, both.answers()) == (None, ["fact"])


@pytest.mark.parametrize(("model", "kind"), [("deepseek/x", "json_object"), ("ollama/x", "json_schema")])
def test_a_provider_that_needs_it_is_told_in_the_prompt_by_default(lab, model, kind):
    lab.docs(1)
    lab.server.answer = lambda request: {"answer": "fact"}
    lab.build(model=model, choices=LABELS)
    (request,) = lab.server.requests
    assert request.body["response_format"]["type"] == kind
    assert json.dumps(LABELS) in request.system and "JSON" in request.system


def test_a_server_that_refuses_a_schema_is_told_in_the_prompt(lab):
    refusal = Error(400, "This response_format type is unavailable now")
    lab.docs(5)
    lab.server.answer = lambda request: refusal if request.schema else "fact"
    with pytest.raises(ExecutionError, match="try structured: prompt"):
        lab.build(choices=LABELS, structured="native", nthreads=1, on_error="continue")
    with pytest.warns(TableVaultWarning, match="go in the system message"):
        lab.build(choices=LABELS, retries=0, nthreads=1)
    assert (lab.answers(), len(lab.server.requests)) == (["fact"] * 5, 1 + 1 + 5)


def test_a_server_that_ignores_a_schema_is_told_in_the_prompt_too(both):
    both.docs(5)
    both.server.answer = lambda request: "fact" if "fiction" in request.system else "It is an essay."
    both.build(choices=LABELS, nthreads=1)
    assert (both.answers(), len(both.server.requests)) == (["fact"] * 5, 6)


@pytest.mark.parametrize(
    "labels",
    [
        [f"l{n}" for n in range(1001)],
        [f"{n:060}" for n in range(251)],
        ['a 5" disk', "b"],
        ["two\nlines", "b"],
    ],
    ids=["many", "long", "quote", "newline"],
)
def test_labels_that_strict_mode_refuses_are_checked_locally(lab, labels):
    answers = [{"answer": labels[0]}, {"answer": "none of them"}]
    lab.docs(1)
    lab.server.answer = lambda request: answers.pop()
    lab.build(choices=labels)
    assert lab.server.requests[0].body["response_format"]["json_schema"]["strict"] is False
    assert lab.answers() == labels[:1]


@pytest.mark.parametrize(
    ("count", "is_union", "is_sent"), [(16, True, True), (17, True, False), (25, False, False)]
)
def test_a_schema_past_anthropics_limits_goes_in_the_prompt(lab, count, is_union, is_sent):
    part = {"anyOf": [{"type": "string"}, {"type": "null"}]} if is_union else {"type": "string"}
    properties = {f"p{n}": part for n in range(count)}
    lab.docs(1)
    lab.server.answer = lambda request: dict.fromkeys(properties, "x")
    schema = {"type": "object", "properties": properties, "required": list(properties) if is_union else []}
    lab.build(("p0", "p1"), model="anthropic/claude-haiku-4-5", schema=schema)
    (request,) = lab.server.requests
    assert (request.schema is not None, "p15" not in request.system) == (is_sent, is_sent)


def test_examples_are_earlier_turns_and_may_be_a_table(both):
    shots = pd.DataFrame({"id": [7], "input": ["A dragon."], "output": ["Fiction"]})
    both.docs(1)
    both.tv.ingest("shots", shots, primary_key="id")
    both.build(choices=LABELS, examples="<<shots>>")
    assert both.server.requests[0].body["messages"] == [
        {"role": "user", "content": "A dragon."},
        {"role": "assistant", "content": '{"answer": "fiction"}'},
        {"role": "user", "content": "doc 0"},
    ]
    for same in (shots, [{"output": "Fiction", "input": "A dragon."}]):
        assert both.build(choices=LABELS, examples=same).computed == 0
    both.build(choices=LABELS, examples="<<shots>>")
    both.tv.ingest("shots", shots.assign(output="fact"), primary_key="id")
    both.tv.refresh()
    assert both.server.requests[-1].body["messages"][1]["content"] == '{"answer": "fact"}'


class Genre(enum.Enum):
    FICTION = "fiction"
    FACT = "fact"


def test_choices_may_be_any_collection():
    column = pd.Series(["fiction", None, "fact", "fiction"])
    same = [
        column.unique(),
        column.astype(object).unique(),
        column.astype("category").unique(),
        column.value_counts().index,
        column.drop_duplicates(),
        pa.array(column).unique(),
        dict.fromkeys(LABELS).keys(),
        Genre,
        Literal["fiction", "fact"],
    ]
    for choices in same:
        assert llm("?", model="openai/x", choices=choices).fields["choices"] == LABELS
    assert llm("?", model="openai/x", choices=set(LABELS)).fields["choices"] == sorted(LABELS)
    with pytest.raises(ArgumentError, match="a JSON Schema or a type"):
        llm("?", model="openai/x", schema=5)


def test_the_unique_values_of_a_column_are_choices(lab):
    lab.docs(1)
    for labels in ([3, 1], ["<<odd>>", "b"]):
        lab.build(choices=pd.DataFrame({"label": labels * 2}).label.unique())
        assert lab.answers() == labels[:1]


class Item(BaseModel):
    price: float
    count: int
    note: str | None = None


class Order(BaseModel):
    items: list[Item] | None


SAID = [[{"price": 3, "count": 2.0}], [{"note": "x", "count": 1, "price": 2.5}]]
TYPED = [[{"price": 3.0, "count": 2, "note": None}], [{"price": 2.5, "count": 1, "note": "x"}]]


@pytest.mark.parametrize(("schema", "name"), [(list[Item], "answer"), (Order, "items")])
@pytest.mark.parametrize("is_on_record", [False, True])
def test_the_schema_gives_the_type_at_any_depth(lab, monkeypatch, schema, name, is_on_record):
    lab.docs([json.dumps({name: each}) for each in SAID])
    lab.server.answer = lambda request: request.prompt
    if is_on_record:
        with monkeypatch.context() as first_release:
            first_release.setattr(AnswerFormat, "typed", lambda self, value: value)
            first_release.setattr(LLMBuilder, "result_converter", lambda self: None)
            lab.build(schema=schema)
        assert repr(lab.answers()[0]) == repr([{"price": 3.0, "count": 2.0, "note": None}])
    lab.build(schema=schema)
    assert (repr(lab.answers()), len(lab.server.requests)) == (repr(TYPED), 2)


def test_each_alternative_of_a_schema_gives_its_own_types():
    def kind(name, size):
        return {"type": "object", "properties": {"kind": {"const": name}, "size": {"type": size}}}

    pair = {"type": "array", "prefixItems": [{"type": "integer"}, {"type": "number"}]}
    rates = {"type": "object", "additionalProperties": {"type": "number"}}
    things = {"type": "array", "items": {"oneOf": [kind("box", "integer"), kind("jug", "number")]}}
    form = AnswerFormat({"properties": {"things": things, "pair": pair, "rates": rates}})
    said = {
        "things": [{"kind": "box", "size": 2.0}, {"kind": "jug", "size": 2}],
        "pair": [1.0, 1],
        "rates": {"a": 1},
    }
    typed = {
        "things": [{"kind": "box", "size": 2}, {"kind": "jug", "size": 2.0}],
        "pair": [1, 1.0],
        "rates": {"a": 1.0},
    }
    assert repr(form.read(json.dumps(said))) == repr(typed)
