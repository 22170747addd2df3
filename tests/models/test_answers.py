"""What is sent, and which answers are served."""

import json
from typing import Literal

import pandas as pd
import pytest
from model_server import Reply
from pydantic import BaseModel, Field

from tablevault import ArgumentError, BuilderError, ExecutionError
from tablevault.builders.context import CallError
from tablevault.models.answers import AnswerFormat

SCHEMA = {
    "type": "object",
    "properties": {"why": {"type": "string"}, "stars": {"type": "integer", "minimum": 1, "maximum": 5}},
    "required": ["why", "stars"],
}


def in_turn(*answers):
    waiting = list(answers)
    return lambda request: waiting.pop(0)


def test_sends_only_what_was_set(both, provider):
    both.docs(1)
    both.build(system="About <<docs.id[self.key]>>.", parameters={"temperature": 0.5})
    user, system = {"role": "user", "content": "doc 0"}, "About 0."
    expected = {
        "openai": {"model": "gpt-4o-mini", "messages": [{"role": "system", "content": system}, user]},
        "anthropic": {"model": "claude-haiku-4-5", "max_tokens": 4096, "system": system, "messages": [user]},
    }
    assert both.server.requests[0].body == {**expected[provider], "temperature": 0.5}
    assert both.answers() == ["echo: doc 0"]


def test_a_schema_fills_several_columns(both, provider):
    both.docs(2)
    both.server.answer = lambda request: {"stars": 4.0, "why": request.prompt}
    both.build(("stars", "why"), schema=SCHEMA)
    assert both.answers("why") == ["doc 0", "doc 1"]
    assert [(type(stars), stars) for stars in both.answers("stars")] == [(int, 4)] * 2
    sent = both.server.requests[0].schema
    assert list(sent["properties"]) == ["why", "stars"]
    assert sent["additionalProperties"] is False
    assert ("minimum" in sent["properties"]["stars"]) == (provider == "openai")


def test_an_answer_outside_the_schema_is_retried_and_billed(lab):
    bad = [{"why": "no stars"}, {"why": "", "stars": 9}, {"why": None, "stars": 1}, "words", '{"stars": NaN}']
    good = '```json\n{"why": "good", "stars": 5}\n```'
    lab.docs(len(bad))
    rows = {f"doc {n}": in_turn(answer, good) for n, answer in enumerate(bad)}
    lab.server.answer = lambda request: rows[request.prompt](request)
    process = lab.build(("why", "stars"), schema=SCHEMA, price={"input": 1e6, "output": 1e6})
    assert (lab.answers("why"), len(lab.server.billed)) == (["good"] * 5, 10)
    assert process.cost == sum(map(sum, lab.server.billed))


def test_a_label_outside_choices_is_never_served(both):
    both.docs(2)
    both.server.answer = lambda request: {"answer": "poetry" if request.prompt == "doc 0" else "fact"}
    process = both.build(choices=["fiction", "fact"], retries=2, on_error="continue")
    assert both.answers() == [None, "fact"]
    assert (process.failed, both.prompts().count("doc 0")) == (1, 3)
    assert both.server.requests[0].schema["properties"]["answer"]["enum"] == ["fiction", "fact"]


def test_a_bare_label_is_read_as_its_choice(lab):
    said = ["Fiction.", '"fact"', "1", "true", "fiction or fact", ".1"]
    lab.docs(said)
    lab.server.answer = lambda request: request.prompt
    lab.build(choices=["fiction", "fact", 1], retries=0, on_error="continue")
    assert lab.tv.get_dataframe("out")["answer"].tolist() == ["fiction", "fact", 1, None, None, None]


def test_a_label_that_looks_like_a_number_is_read_as_written(lab):
    lab.docs(["1.10", '{"answer": 1.10}', "1.1", "2.20", "1.100"])
    lab.server.answer = lambda request: request.prompt
    lab.build(choices=["1.1", "1.10", "2.20"], retries=0, on_error="continue")
    assert lab.answers() == ["1.10", "1.10", "1.1", "2.20", None]


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date-time", "2024-02-29T10:00:00Z", "2023-02-29T10:00:00Z"),
        ("time", "10:00:00", "25:00:00"),
        ("duration", "P1DT1.5S", "P1DT"),
        ("uri", "https://example.org/a%20b?c=1", "example.org"),
        ("hostname", "example.org", "-example.org"),
    ],
)
def test_formats_are_validated(name, good, bad):
    form = AnswerFormat({"type": "string", "format": name})
    assert form.read(json.dumps(good)) == good
    for text in (bad, "a banana"):
        with pytest.raises(CallError, match="does not fit"):
            form.read(json.dumps(text))


def test_a_lone_property_fills_a_column_of_any_name(lab):
    lab.docs(['{"genre": "x"}', '{"genre": {"answer": 1, "b": 2}}'])
    lab.server.answer = lambda request: request.prompt
    lab.build(schema={"properties": {"genre": {}}})
    assert lab.tv.get_dataframe("out")["answer"].tolist() == ["x", {"answer": 1, "b": 2}]


def test_choices_may_come_from_a_table(lab):
    lab.docs(["red"])
    lab.build(choices="<<docs.text>>")
    assert lab.answers() == ["red"]
    lab.server.requests.clear()
    lab.docs(["red", "green", "red"])
    lab.build(choices="<<docs.text>>")
    assert lab.server.requests[0].schema["properties"]["answer"]["enum"] == ["red", "green"]


class Person(BaseModel):
    name: str
    age: int = 30


class Review(BaseModel):
    """Text like <<this>> is no reference."""

    mood: Literal["glad", "sad"]
    author: Person = Field(description="Who wrote it.")
    score: float = 0.5


def test_a_pydantic_model_is_a_schema_and_optional_fields_may_be_null(lab):
    lab.docs(1)
    lab.server.answer = lambda request: {"mood": "sad", "author": {"name": "Al", "age": None}, "score": None}
    lab.build(("mood", "author", "score"), schema=Review)
    row = lab.tv.get_arrow("out").to_pylist()[0]
    assert row == {"id": 0, "mood": "sad", "author": {"name": "Al", "age": 30}, "score": 0.5}
    form = lab.server.requests[0].body["response_format"]["json_schema"]
    assert form["strict"] is True
    assert form["schema"]["required"] == ["mood", "author", "score"]
    assert form["schema"]["$defs"]["Person"]["required"] == ["name", "age"]
    assert form["schema"]["description"] == Review.__doc__


def test_a_schema_that_is_not_an_object_is_wrapped(both):
    both.docs(1)
    both.server.answer = lambda request: {"answer": ["a", "b"]}
    both.build(schema={"type": "array", "items": {"type": "string"}})
    assert both.answers() == [["a", "b"]]
    assert both.server.requests[0].schema["type"] == "object"


def test_a_free_form_object_is_not_closed(both, provider):
    counts = {"type": "object", "additionalProperties": {"type": "integer"}}
    both.docs(1)
    both.server.answer = in_turn({"answer": {"a": "one"}}, {"answer": {"a": 1}})
    both.build(schema={"type": "object", "properties": {"answer": counts}})
    body = both.server.requests[0].body
    assert both.answers() == [{"a": 1}]
    if provider == "openai":
        assert body["response_format"]["json_schema"]["strict"] is False
    else:
        assert json.dumps(counts) in body["system"]


def test_a_cut_off_answer_fails_once_and_names_the_limit(both, provider):
    name = {"openai": "max_completion_tokens", "anthropic": "max_tokens"}[provider]
    both.docs(1)
    both.server.answer = lambda request: Reply("Once upon", finish="length")
    with pytest.raises(ExecutionError, match=f"cut off at 5 tokens; raise {name}"):
        both.build(parameters={name: 5})
    assert len(both.server.requests) == 1
    assert both.process.cost > 0


def test_a_refusal_is_not_served_or_retried(both):
    both.docs(1)
    both.server.answer = lambda request: Reply("I cannot.", finish="refusal")
    with pytest.raises(ExecutionError, match="the model refused"):
        both.build()
    assert len(both.server.requests) == 1


def test_a_reply_with_no_answer_is_retried(both):
    both.docs(1)
    both.server.answer = in_turn(Reply(raw=b"<html>"), Reply(raw=b"{}"), Reply(None), "at last")
    both.build()
    assert both.answers() == ["at last"]


def test_a_long_anthropic_answer_is_streamed(lab):
    lab.docs(1)
    process = lab.build(model="anthropic/claude-haiku-4-5", parameters={"max_tokens": 60_000, "top_k": 3})
    body = lab.server.requests[0].body
    assert (body["stream"], body["top_k"], lab.answers()) == (True, 3, ["echo: doc 0"])
    assert process.cost == pytest.approx(sum((given + 5 * made) / 1e6 for given, made in lab.server.billed))


def test_an_empty_prompt_is_not_sent_and_a_lone_surrogate_is(lab):
    lab.docs([None, "fine"])
    lab.build(on_error="continue")
    assert (lab.answers(), lab.prompts()) == ([None, "echo: fine"], ["fine"])
    lab.docs(pd.Series(["a\ud800b"], dtype=object))
    lab.build()
    assert lab.answers() == ["echo: a\ufffdb"]


WRONG_FIELDS = [
    ({"model": "gpt-4o"}, "must be PROVIDER/NAME, where PROVIDER is one of openai, anthropic, gemini"),
    ({"model": "anthropic/x", "api": "chat"}, "api does not apply"),
    ({"model": "gemini/x", "provider_batch": True}, "only with openai/, anthropic/, azure/"),
    ({"api": "responses", "parameters": {"input": "x"}}, '"input" is set by the builder'),
    ({"examples": [{"input": "a", "outptu": "b"}]}, 'example 1 has no "output"'),
    ({"examples": [{"input": "a", "output": "c"}], "choices": ["a"]}, "in example 1, .* is not in choices"),
    ({"choices": ["a"], "schema": SCHEMA}, "not both"),
    ({"choices": [["a"]]}, "each must be text"),
    ({"schema": {"type": "text"}}, "not a JSON Schema"),
    ({"schema": {"genre": "string"}}, "allows any answer"),
    ({"schema": {"$ref": "other.json"}}, "must point to a part of this schema"),
    ({"columns": ("why", "star"), "schema": SCHEMA}, 'no property "star". Did you mean "stars"'),
    ({"columns": ("a", "b")}, "several columns need a schema"),
    ({"parameters": {"stream": True}}, '"stream" is set by the builder'),
    ({"schema": {"$ref": "#"}}, "leads back to itself"),
    ({"schema": {"anyOf": [{"type": "null"}, {"$ref": "#"}]}}, "leads back to itself"),
    ({"schema": {"$schema": "http://json-schema.org/draft-04/schema#", "$defs": [1]}}, "not a JSON Schema"),
    ({"choices": "yes, no"}, "list"),
    ({"price": {"input": 1}}, "needs output too"),
    ({"files": "paper.pdf"}, "is not a reference"),
    ({"requests_per_minute": 0}, "greater than 0"),
]


def test_a_wrong_field_is_refused_before_any_call(lab):
    lab.docs(1)
    for fields, message in WRONG_FIELDS:
        with pytest.raises(BuilderError, match=message):
            lab.build(**fields)
    assert not lab.server.requests


def test_llm_points_model_settings_to_parameters(lab):
    with pytest.raises(ArgumentError, match="go in parameters"):
        lab.build(temperature=0)
