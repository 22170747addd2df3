"""`{name}`, a function's own parameters, and `tv[table]`."""

import re
import subprocess
import sys
from typing import get_type_hints

import pandas as pd
import pytest
from model_server import ModelServer
from support import cells, note, write

from tablevault import BuilderError, call, embed, llm
from tablevault.models.chat import LLMBuilder
from tablevault.models.embedding import EmbeddingBuilder
from tablevault.models.fields import EmbedFields, LLMFields

TEXTS = ["one {id} <<docs.id>>", "two words", "three more words"]


@pytest.fixture
def server(tv, calls):
    write(tv, "docs", {"id": [1, 2, 3], "text": TEXTS, "is long": [False, False, True]}, "id")
    with ModelServer(lambda request: request.prompt) as running:
        yield running


@pytest.fixture
def say(server):
    return lambda prompt, **fields: llm(prompt, model="openai/gpt-4o-mini", base_url=server.url, **fields)


def words(text, least=0):
    return max(len(note(text).split()), least)


def test_both_spellings_share_their_calls_and_data_is_never_searched(tv, say, server, calls):
    long = {"a": say("Say <<docs.text[self.key]>>"), "n": call(words, text="<<docs.text[self.key]>>")}
    tv.build("out", rows="docs", columns=long)
    tv.build("out", rows="docs", columns={"a": say("Say {text}"), "n": words})
    tv.build("out", rows="docs", columns={"a": say("Say {docs.text}"), "n": call(words)})
    assert (len(server.requests), len(calls.take())) == (3, 3)
    frame = tv["out"]
    assert list(frame) == ["id", "text", "is long", "a", "n"]
    assert frame.a.tolist() == [f"Say {each}" for each in TEXTS] and frame.text.tolist() == TEXTS
    assert [each.value for each in tv.explain("out", 2, "a").inputs if each.column == "text"] == ["two words"]


def test_the_table_being_built_comes_first_and_a_column_may_take_its_sources_name(tv, say):
    columns = {"text": say("clean {text}"), "n": words, "both": "{n}: {docs.text}", "copy": "{is long}"}
    tv.build("out", rows="docs", where="id > 1", columns=columns)
    found = cells(tv, "out")
    assert (found["n"], found["both"][0], found["copy"]) == ([3, 4], "3: two words", [False, True])
    assert tv["out"].text.tolist() == ["clean two words", "clean three more words"]


def test_other_braces_are_text(tv, say):
    tv.build("out", rows="docs", columns={"a": say(r'{"id": {id}, "x": {}} \{text} {answer} \frac{a}{b}')})
    assert cells(tv, "out")["a"][0] == r'{"id": 1, "x": {}} {text} {answer} \frac{a}{b}'


def same(value):
    return value


def test_when_gold_and_embed_take_it_and_the_text_arguments_of_call_do_not(tv, say, server):
    vector = embed("{text}", model="openai/text-embedding-3-small", base_url=server.url)
    columns = {"a": say("{text}", when="{is long}"), "v": vector, "plain": call(same, value="{text}")}
    tv.build(
        "out", rows="docs", columns=columns | {"plain": columns["plain"].options(return_type="row-wise")}
    )
    found = cells(tv, "out")
    assert (found["a"], found["plain"][0]) == ([None, None, TEXTS[2]], "{text}")
    assert server.requests[-1].texts == TEXTS or server.requests[0].texts == TEXTS
    assert tv.score("out", gold={"a": "{text}"}).agreed == 1


def misspelt(txet):
    return txet


def test_a_misspelt_parameter_is_refused_with_the_near_name(tv, say, server):
    with pytest.raises(BuilderError, match=r'needs the argument "txet".*Did you mean "text"'):
        tv.build("out", rows="docs", columns={"a": say("{text}"), "b": misspelt})
    assert server.requests == []


def test_a_name_in_two_joined_tables_is_refused(tv, say):
    write(tv, "more", {"id": [1, 2], "text": ["x", "y"]}, "id")
    with pytest.raises(BuilderError, match=r"write \{(docs|more).text\}"):
        tv.build("out", rows="select id from docs join more using (id)", columns={"a": say("{text}")})


def test_a_table_with_no_key_is_read_by_position(tv, say):
    tv.ingest("lines", pd.DataFrame({"n": [5, 5], "line": ["a", "b"]}))
    tv.build("out", rows="lines", columns={"a": say("{line}!")})
    assert tv["out"][["line", "a"]].values.tolist() == [["a", "a!"], ["b", "b!"]]


def test_a_workflows_column_can_be_just_a_prompt_a_model_and_choices(tv, server, tmp_path):
    (folder := tmp_path / "flow").mkdir()
    model = f"  model: openai/gpt-4o-mini\n  base_url: {server.url}\n"
    (folder / "z.yaml").write_text(f'rows: docs\nn:\n  prompt: "{{id}}"\n{model}  choices: [1, 2, 3]\n')
    (folder / "a.yaml").write_text(f'rows: docs\ncopy: {{text}}\nb:\n  prompt: "{{z.n}}!"\n{model}')
    tv.run(folder)
    assert (
        cells(tv, "a") == {"id": [1, 2, 3], "copy": TEXTS, "b": ["1!", "2!", "3!"]} and tv.run(folder) == []
    )


@pytest.mark.parametrize(("fields", "kind"), [(LLMFields, LLMBuilder), (EmbedFields, EmbeddingBuilder)])
def test_the_typed_fields_are_the_builders(fields, kind):
    own = {info.alias or name for name, info in kind.model_fields.items()}
    unlisted = {"builder_type", "changed_columns", "primary_key", "keep_old", "column_order", "row_save"}
    assert get_type_hints(fields, localns={"pd": pd}).keys() == own - unlisted - {
        "prompt",
        "text",
        "validate_with",
    }


SCRIPT = """
from tablevault import call, embed, llm
llm("{text}", model="openai/x", choices=["a"], nthreads=2).options(keep_answers=True)
llm("{text}", model="openai/x", choises=["a"])
embed("{text}", model="openai/x", batch_size="many")
call(len).options(retrys=2)
"""


def test_mypy_sees_the_fields_in_a_users_script(tmp_path, request):
    (path := tmp_path / "script.py").write_text(SCRIPT)
    said = subprocess.run(
        [sys.executable, "-m", "mypy", path], capture_output=True, text=True, cwd=request.config.rootpath
    ).stdout
    assert re.findall(r":(\d+): error:", said) == ["4", "5", "6"]


@pytest.mark.parametrize("prompt", ["Topic of {text[:50]}", "Topic of {text.strip()}", "Topic of $text"])
def test_a_placeholder_of_another_language_is_refused(tv, prompt):
    tv.ingest("tickets", [{"id": 1, "text": "a"}, {"id": 2, "text": "b"}], primary_key="id")
    with pytest.raises(BuilderError, match=r"write \{text\}"):
        tv.build("sorted", rows="tickets", columns={"topic": llm(prompt, model="openai/gpt-4o-mini")})
