"""The slips that people make get a message that names the way out, before they cost anything."""

import re

import pandas as pd
import pytest
from model_server import ModelServer
from support import write, write_docs

from tablevault import ArgumentError, BuilderError, TableReferenceError, call, llm

TEXT = "<<docs.text[self.key]>>"


@pytest.fixture
def server(tv, monkeypatch):
    write_docs(tv, 3)
    write(tv, "labels", {"name": ["a", "b"]}, "name")
    with ModelServer() as server:
        yield server


def ask(tv, server, prompt, options=None, **fields):
    recipe = llm(prompt, model="openai/stand-in", base_url=server.url, **fields)
    return tv.build("out", rows="docs", columns={"x": recipe}, **(options or {}))


@pytest.mark.parametrize(
    ("prompt", "meant"),
    [
        *(
            (slip, "write {text}")
            for slip in ["{txet}", "{{ text }}", "{{text}}", "{{ input.text }}", "{row.text}"]
        ),
        *(
            (slip, "write {text}")
            for slip in ["{row['text']}", "{ text }", "%(text)s", "<docs.text[self.key]>"]
        ),
        ("{id}: {Text}", "write {text}"),
        ("{docs.txt}", 'Did you mean "text"'),
        ("Classify: {review}", "This row has id, a, text"),
        ("Classify: <<docs.text>>", f"write {TEXT}"),
    ],
)
def test_a_prompt_that_misses_its_row_is_refused_before_any_call_with_the_right_line(
    tv, server, prompt, meant
):
    first = llm("{text}", model="openai/stand-in", base_url=server.url)
    columns = {"a": first, "x": llm(prompt, model="openai/stand-in", base_url=server.url)}
    tv.build("out", rows="docs", columns=columns, execute=False)
    for attempt in (tv.plan, tv.execute_instance):
        with pytest.raises(BuilderError, match=re.escape(meant)):
            attempt("out")
    assert not server.requests


@pytest.mark.filterwarnings("error::tablevault.TableVaultWarning")
@pytest.mark.parametrize(
    "prompt",
    [
        f"Pick from <<labels.name>>: {TEXT}",
        f'Answer as {{"label": ...}} or {{label}}: {TEXT}',
        "Tell a joke",
        "<text>{text}</text> x_{i}",
    ],
)
def test_a_prompt_that_is_meant_so_is_not(tv, server, prompt):
    ask(tv, server, prompt)
    assert len(server.requests) == 3


def test_a_whole_number_may_be_respelt_for_free(tv, server):
    for temperature, top_p in [(0, 1), (0.0, 1), (0, 1.0), (0.0, 1.0)]:
        ask(tv, server, TEXT, parameters={"temperature": temperature, "top_p": top_p})
        assert len(server.requests) == 3
    ask(tv, server, TEXT, parameters={"temperature": 0.5, "top_p": 1})
    assert len(server.requests) == 6


def test_a_bare_column_suggests_the_whole_reference(tv):
    write_docs(tv, 1)
    with pytest.raises(TableReferenceError, match=r"write <<docs\.text\[self\.key\]>>"):
        tv.build("out", rows="docs", columns={"n": call(len, obj="<<text>>")})


def test_a_table_with_no_key_points_to_ingest(tv):
    tv.ingest("docs", pd.DataFrame({"text": ["a"]}))
    with pytest.raises(TableReferenceError, match=r"ingest\(\.\.\., primary_key="):
        tv.build("out", rows="docs", columns={"n": call(len, obj=TEXT)})
    with pytest.raises(ArgumentError, match=r"ingest\(\.\.\., primary_key="):
        tv.correct("docs", 0, "text", "b")


def test_a_list_of_valid_names_is_whole():
    with pytest.raises(ArgumentError, match=r"Known: .*choices, .*schema, .*system"):
        llm("Hello", model="openai/any", zzz=1)


def test_a_plan_does_not_call_rows_that_will_fail_recorded(tv):
    write_docs(tv, 2)
    write_docs(tv, {7: "other"}, "others")
    tv.build("out", rows="docs", columns={"n": call(len, obj="<<others.text[self.key]>>")}, execute=False)
    assert tv.plan("out").builders[0].reason == "2 will fail, as an input is failed or missing"


def test_an_argument_by_position_shows_the_call_with_its_name():
    def shout(text):
        return text.upper()

    with pytest.raises(BuilderError, match=r"as in call\(shout, text='<<docs"):
        call(shout, TEXT)
