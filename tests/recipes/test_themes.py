"""`themes`: a bounded sample, a table that stays, and names that people can correct."""

import pytest
from guarantees.bytes_held import traces
from support import cells, write_docs

from tablevault import ExecutionError, TableVault, llm, themes

TICKETS = {number: f"my card was charged {number} times" for number in range(20)}


def found(*names):
    return {"themes": [{"theme": name, "description": f"About {name}."} for name in names]}


@pytest.fixture
def find(tv, server, model):
    server.answer = lambda r: found("Cards", "cards", "Other", "Loans") if "themes" in str(r.schema) else None
    write_docs(tv, TICKETS)
    return lambda fields={}, **options: tv.build(
        "themes", rows=themes("<<docs.text>>", **model, **fields), **options
    )


@pytest.fixture
def label(tv, model):
    prompt = "<<themes.{name, description}>>\n\n{text}"
    column = llm(prompt, choices="<<themes.name>>", **model)
    return lambda: tv.build("labels", rows="docs", columns={"theme": column})


def test_new_texts_cost_a_call_each_until_themes_are_looked_for_again(tv, find, label, server, asked):
    find()
    label()
    assert cells(tv, "themes")["theme"] == ["Cards", "Loans", "other"] and len(asked()) == 21
    write_docs(tv, TICKETS | {20: "where is my parcel", 21: "no parcel came"})
    assert not tv.status().set_index("table").stale["themes"]
    tv.refresh()
    find()
    assert len(asked()) == 2 and len(tv.get_table_instances("themes")) == 1
    server.answer = lambda request: found("Cards", "Parcels")
    find(force_execute=True)
    assert cells(tv, "themes")["name"] == ["Cards", "Parcels", "other"] and "parcel" in asked()[0].prompt
    assert tv.verify() == []


def test_corrected_names_and_descriptions_last_and_are_the_choices(tv, find, label, asked, tmp_path):
    find()
    tv.correct("themes", "Cards", "name", "Payments")
    tv.correct("themes", "Loans", "description", "Borrowing.")
    write_docs(tv, TICKETS | {20: "new"})
    tv.refresh()
    tv.execute_instance("themes")
    find()
    assert len(asked()) == 1
    label()
    last = asked()[-1]
    assert last.schema["properties"]["answer"]["enum"] == ["Payments", "Loans", "other"]
    assert "Borrowing." in last.prompt and tv.explain("themes", "Cards", "name").state == "corrected"
    tv.push(tmp_path / "remote")
    (other := TableVault(tmp_path / "other", "bob")).pull(tmp_path / "remote")
    assert other.refresh() == [] and cells(other, "themes")["name"][0] == "Payments"
    find(force_execute=True)
    assert cells(tv, "themes")["name"][0] == "Payments"
    tv.withdraw_correction("themes", "Cards", "name")
    assert cells(tv, "themes")["name"][0] == "Cards" and tv.verify() == []


def test_a_theme_that_is_dropped_or_added_in_pandas_lasts(tv, find):
    find()
    df = tv.get_dataframe("themes")
    df.loc[1] = ["Fees", "About fees.", "Fees"]
    tv.create_instance("themes", external=True)
    tv.write_instance(df, "themes")
    write_docs(tv, TICKETS | {20: "new"})
    find()
    assert cells(tv, "themes")["name"] == ["Cards", "Fees", "other"]


def test_the_sample_is_bounded_and_has_the_rare_kind(tv, find, server, asked):
    server.answer = lambda request: found("Cards", "Loans", "Fees")
    texts = {number: f"my card was charged {number} times" for number in range(20_000)}
    write_docs(tv, texts | {777: "where has the parcel gone", 5: None, 6: "long " * 9000})
    find({"count": 2, "max_input_tokens": 400})
    prompts = [each.prompt for each in asked()]
    assert len(prompts) == 9 and max(map(len, prompts)) <= 1200 and "parcel" in "".join(prompts)
    assert "Merge" in prompts[-1] and cells(tv, "themes")["theme"] == ["Cards", "Loans", "other"]


def test_a_plan_prices_the_search_and_pays_nothing(tv, find, asked):
    find(execute=False)
    plan = tv.plan("themes")
    assert plan.cost > 0 and "about 1 request" in repr(plan) and asked() == []
    tv.execute_instance("themes", max_cost=1)
    assert tv.plan("themes").cost == 0 and len(asked()) == 1


def test_a_forgotten_text_takes_the_search_with_it(tv, find, asked):
    write_docs(tv, TICKETS | {3: "Zelda Quux lost a card"})
    find()
    tv.forget("docs", [3])
    assert traces(tv.path, "zelda") == {}
    tv.refresh()
    assert cells(tv, "themes")["name"] == ["Cards", "Loans", "other"] and "Zelda" not in asked()[-1].prompt


def test_no_text_or_no_theme_is_a_clear_error(tv, find, server):
    server.answer = lambda request: found("Other", " ")
    with pytest.raises(ExecutionError, match="named no theme"):
        find()
    write_docs(tv, {1: " ", 2: None})
    with pytest.raises(ExecutionError, match="no texts"):
        find()
