"""`extract`: quotes are the source's own, records are found once, and an edit costs what it changed."""

import ast
import random
import re
from pathlib import Path

import pytest
from model_server import Error
from pydantic import BaseModel, ConfigDict, field_validator
from support import cells, write, write_docs

import tablevault
from tablevault import ArgumentError, ExecutionError, TableVaultWarning, extract, llm, plugins
from tablevault.recipes.quotes import Passage

FEE = {"type": "object", "properties": {"fee": {"type": "integer"}}, "required": ["fee"]}
SENTENCE = "the tenant shall keep premises in good repair and give notice of any damage within reason"


def filler(chance, words):
    return " ".join(chance.choices(SENTENCE.split(), k=words)).capitalize() + "."


def fees(request):
    """Like a model, it also gives a record whose end or start is cut off."""
    found = re.finditer(r"Pay (\d+) now\.(\s+Then rest\.)?|Then rest\.", request.question)
    return {"records": [{"fee": int(each[1] or 0), "quote": " ".join(each[0].split())} for each in found]}


@pytest.fixture
def build(tv, server, model):
    server.answer = fees

    def with_text(text, executor=None, **fields):
        write_docs(tv, {1: text})
        column = extract("{text}", **{"schema": FEE, **model, **fields})
        tv.build("out", rows="docs", columns={"records": column}, executor=executor)
        (records,) = cells(tv, "out")["records"]
        assert all(text[each["start"] : each["end"]] == each["quote"] for each in records)
        return records

    return with_text


@pytest.mark.parametrize(
    ("text", "quote", "found"),
    [
        ("He said “don’t\n  go”, twice.", 'said "don\'t go"', "said “don’t\n  go”"),
        ("an inter-\nnational ﬁrm", "International firm.", "inter-\nnational ﬁrm"),
        ("Die STRASSE, das Cafe\u0301", "straße, das café", "STRASSE, das Cafe\u0301"),
        ("from –5 up", "-5 up", "–5 up"),
        ("他说：“明天付款。”好", '"明天付款。"', "“明天付款。”"),
        ("'' ' word ' .", "' word '", "' word '"),
        ("within 130 days", "30 days", None),
        ("Pay 5,000 now", "Pay 5.", None),
        ("pages 10-20", "pages 1020", None),
        ("10³ litres", "103 litres", None),
        ("shall not pay", "shall pay", None),
        ("a - b", "-", None),
        ("text", "", None),
    ],
)
def test_a_quote_is_found_as_the_source_has_it(text, quote, found):
    span = Passage(text).place(quote)
    assert (span and text[slice(*span)]) == found


def test_a_whole_word_is_preferred_and_a_repeated_quote_gets_each_place():
    passage = Passage("concatenate the cat, and the\ncat")
    assert [passage.place("cat") for _ in range(2)] == [(16, 19), (29, 32)]


def test_records_across_edges_are_found_once_and_equal_words_twice(build, asked):
    chance = random.Random(0)
    text = "".join(f"{filler(chance, 9)} Pay {n % 7 + 1} now.\n\nThen rest. " for n in range(90))
    records = build(text, max_input_tokens=300)
    assert [each["fee"] for each in records] == [n % 7 + 1 for n in range(90)]
    assert all(each["quote"].endswith("now.\n\nThen rest.") for each in records) and len(asked()) > 10


def test_an_edit_of_a_hundred_pages_costs_at_most_three_calls(build, asked):
    chance = random.Random(1)
    paragraphs = [f"{filler(chance, 80)} Pay {n} now." for n in range(600)]
    build("\n\n".join(paragraphs), max_input_tokens=4000)
    assert len(asked()) > 20
    for at in (0, 300, 599):
        paragraphs[at] = f"Amended. {paragraphs[at]} {filler(chance, 20)}"
        assert [e["fee"] for e in build("\n\n".join(paragraphs), max_input_tokens=4000)] == list(range(600))
        assert 1 <= len(asked()) <= 3


@pytest.mark.parametrize(
    ("second", "found"),
    [
        ({"records": [{"fee": 1, "quote": "Pay 1 now."}, {"fee": 2, "quote": "Pay 9"}]}, [1]),
        ({"records": []}, [1]),
        ("no JSON", [1]),
        ({"records": [{"fee": 2, "quote": "Pay 2 now."}]}, [1, 2]),
    ],
)
def test_an_invented_quote_is_sent_back_once(build, server, asked, recwarn, second, found):
    first = {"records": [{"fee": 1, "quote": "pay 1 now"}, {"fee": 2, "quote": "Pay 9"}]}
    server.answer = lambda request: second if request.feedback else first
    assert [each["fee"] for each in build("Pay 1 now. Pay 2 now.", retries=0)] == found
    _, again = asked()
    assert '["Pay 9"]' in again.feedback
    counted = [each for each in recwarn if str(each.message).endswith("not in the text: 1")]
    assert len(counted) == 2 - len(found)


def test_an_outage_while_a_quote_is_sent_back_fails_the_row_and_keeps_what_was_paid(build, server, asked):
    server.answer = lambda r: Error(500) if r.feedback else {"records": [{"fee": 9, "quote": "Pay 9"}]}
    with pytest.raises(ExecutionError):
        build("Pay 1 now.", retries=0)
    server.answer, _ = fees, asked()
    assert len(build("Pay 1 now.")) == len(asked()) == 1


def test_pages_and_a_row_for_each_record_that_explains_itself(tv, server, model):
    server.answer, pages = fees, ["Pay 1 now.", "", "First. Pay 2 now.", "Then rest. Pay 3 now."]
    write(tv, "docs", {"id": [1, 2], "pages": [pages, None], "who": ["{id} Ann", ""]}, "id")
    column = extract("{pages}", schema=FEE, prompt="Fees of {who}", **model)
    tv.build("out", rows="docs", columns={"records": column})
    assert [each.prompt[:16] for each in server.requests] == ["Fees of {id} Ann"]
    tv.build("fees", rows="out", explode="records", spread=True)
    assert [cells(tv, "fees")[name] for name in ("page", "start")] == [[1, 3, 4], [0, 19, 42]]
    found = tv.explain("fees", (1, 1), "fee")
    (source,) = found.inputs
    assert "First. Pay 2 now." in source.steps[0].prompt and "docs.pages" in str(found)


class Fee(BaseModel):
    model_config = ConfigDict(extra="forbid")
    fee: int

    @field_validator("fee")
    @classmethod
    def _is_positive(cls, fee):
        if fee < 1:
            raise ValueError("a fee is positive")
        return fee


def is_quoted(records, id):
    if not all(str(each["fee"]) in each["quote"] for each in records):
        raise ValueError(f"quote the fee of {id}")


@pytest.mark.parametrize("executor", [None, "processes"])
def test_a_schemas_validators_and_validate_run(build, server, asked, executor):
    answers = iter([-1, 2, 1])
    server.answer = lambda request: {"records": [{"fee": next(answers), "quote": "Pay 1 now."}]}
    assert build("Pay 1 now.", executor, schema=Fee, validate=is_quoted)[0]["fee"] == 1
    _, second, third = asked()
    assert "a fee is positive" in second.feedback and "quote the fee of 1" in third.feedback


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"schema": {"properties": {"start": {}}}}, '"start" says where'),
        ({"schema": list[Fee]}, "one record"),
        ({"cascade": {"agreement": 0.9}}, 'does not take "cascade"'),
        ({"validate": "work.check"}, "takes functions"),
        ({"temperature": 0}, r'extract\(\) has no field "temperature"'),
        ({"max_input_tokens": 0}, "whole number"),
        ({"text": "text"}, "takes a reference"),
    ],
)
def test_mistakes_are_refused_by_name(model, fields, message):
    with pytest.raises(ArgumentError, match=message):
        extract(**{"text": "{text}", **model, **fields})


def test_a_plan_prices_it_and_warns_of_a_prompt_that_will_not_fit(tv, server, model):
    write_docs(tv, {1: filler(random.Random(2), 110_000), 2: "Short."})
    tv.build("whole", rows="docs", columns={"y": llm("{text}", **model)}, execute=False)
    with pytest.warns(TableVaultWarning, match="1 prompt will not fit .* 128,000 tokens; extract, summarise"):
        assert "will not fit" in repr(tv.plan("whole"))
    tv.build("out", rows="docs", columns={"y": extract("{text}", schema=FEE, **model)}, execute=False)
    plan, server.answer = tv.plan("out"), fees
    assert not server.requests
    cost = tv.get_process(tv.execute_instance("out")).cost
    assert f"about {len(server.requests)} requests" in repr(plan) and 0.8 < plan.cost / cost < 1.25
    assert plugins.estimate(["a"], model="ollama/gpt-4o")[0].context is None
    assert plugins.estimate(["a"], model="local/a/b", parameters={"n_ctx": 512})[0].context == 512


def test_it_works_in_a_workflow_folder(tv, server, tmp_path):
    server.answer = fees
    write_docs(tv, {1: "Pay 1 now."})
    (folder := tmp_path / "flow").mkdir()
    (folder / "long.py").write_text("from tablevault.recipes.extracting import extract_records\n")
    arguments = f"{{model: openai/gpt-4o-mini, base_url: '{server.url}'}}"
    (folder / "out.yaml").write_text(
        "rows: docs\nrecords: {code_module: long, python_function: extract_records, cells: [text], "
        f"arguments: {arguments}}}"
    )
    assert tv.plan(folder=folder).cost > 0 and tv.run(folder)
    assert cells(tv, "out")["records"][0][0]["quote"] == "Pay 1 now."


def test_recipes_import_only_public_names_and_no_other_package_imports_them():
    root = Path(tablevault.__file__).parent
    public = {
        "tablevault": tablevault.__all__,
        "tablevault.plugins": plugins.__all__,
        "tablevault.builders.functions.documents": ["split_text"],
    }
    for path in root.rglob("*.py"):
        if path.parent.name != "recipes":
            assert path == root / "__init__.py" or "tablevault.recipes" not in path.read_text("utf-8"), path
            continue
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                assert not any(each.name.startswith("tablevault") for each in node.names)
            elif isinstance(node, ast.ImportFrom) and re.match(r"tablevault(?!\.recipes)", node.module):
                assert {each.name for each in node.names} <= set(public[node.module]), path
