"""A change of name or of spelling costs nothing, and loses no correction."""

import datetime as dt

import pandas as pd
import pytest
from support import cells, module, write_docs

from tablevault import TableVaultWarning, call

TEXT = "<<docs.text[self.key]>>"
WORK = """
def shout(text): return note(text).upper()
def size(text): return len(note(text))
def fields(text): return {"a": note(text), "b": "other"}
def pair(text): return note(text), "other"
def whole(texts): return [note("all") + text for text in texts[:1]] * len(texts)
"""


@pytest.fixture
def build(tv, calls):
    write_docs(tv, 3)
    module(tv, WORK)

    def build(columns, **options):
        """Gives how many calls it made."""
        calls.take()
        tv.build("out", rows="docs", columns=columns, **options)
        return len(calls.take())

    return build


def shout(text=TEXT):
    return call("work.shout", text=text)


@pytest.mark.filterwarnings("error")
def test_a_renamed_column_keeps_its_calls_and_corrections(tv, build):
    build({"loud": shout(), "size": call("work.size", text="<<self.loud[index]>>")})
    tv.correct("out", 1, "loud", "fixed")
    tv.refresh()
    tv.correct("out", 2, "size", 99)
    for name in ("upper", "capitals", "loud", "upper"):
        assert build({name: shout(), "n": call("work.size", text=f"<<self.{name}[index]>>")}) == 0
        assert cells(tv, "out") == {"id": [0, 1, 2], name: ["TEXT 0", "fixed", "TEXT 2"], "n": [6, 5, 99]}
    assert tv.explain("out", 1, "upper").correction.value == "fixed"
    assert set(tv.get_dataframe("_corrections")["state"]) == {"applied"} and tv.score("out").total == 2
    write_docs(tv, {0: "edited", 1: "text 1", 2: "text 2"})
    assert tv.get_process(tv.refresh()[0]).computed == 2
    tv.withdraw_correction("out", 1, "upper")
    tv.refresh()
    assert cells(tv, "out")["upper"] == ["EDITED", "TEXT 1", "TEXT 2"] and tv.verify() == []


def test_a_correction_in_another_table_follows_its_renamed_source(tv, build):
    build({"loud": shout()})
    tv.build("next", rows="out", columns={"n": call("work.size", text="<<out.loud[self.key]>>")})
    tv.correct("next", 0, "n", 99)
    build({"upper": shout()})
    tv.build("next", rows="out", columns={"n": call("work.size", text="<<out.upper[self.key]>>")})
    assert cells(tv, "next")["n"] == [99, 6, 6]


def test_a_new_column_under_the_old_name_starts_afresh(tv, build):
    build({"label": shout()})
    tv.correct("out", 1, "label", "fixed")
    build({"first": shout()})
    assert build({"first": shout(), "label": call("work.size", text=TEXT)}) == 3
    assert cells(tv, "out", columns=["first", "label"]) == {
        "first": ["TEXT 0", "fixed", "TEXT 2"],
        "label": [6] * 3,
    }


def test_whole_columns_and_results_by_position_are_renamed_too(tv, build):
    build({("a", "b"): call("work.pair", text=TEXT), "c": call("work.whole", texts="<<docs.text>>")})
    before = cells(tv, "out")
    assert (
        build({("a", "z"): call("work.pair", text=TEXT), "y": call("work.whole", texts="<<docs.text>>")}) == 0
    )
    assert list(cells(tv, "out").values()) == list(before.values())


@pytest.mark.parametrize(
    ("before", "after", "made"),
    [
        ({"a": call("work.fields", text=TEXT)}, {"b": call("work.fields", text=TEXT)}, 3),
        ({"a": shout()}, {"b": shout(), "c": shout()}, 6),
        ({"a": shout()}, {"b": shout(f"{TEXT}!")}, 3),
    ],
    ids=["the name selects a field", "two builders match", "more than the name changed"],
)
def test_otherwise_the_corrections_left_behind_are_reported(tv, build, before, after, made):
    build(before)
    tv.correct("out", 1, "a", "fixed")
    with pytest.warns(TableVaultWarning, match='the column "a" is gone, and with it 1 correction'):
        assert build(after) == made
    assert "fixed" not in cells(tv, "out")["b"] and "is gone" in tv.status()["reason"][1]


def test_an_ingest_reports_the_corrections_of_a_column_that_it_drops(tv):
    tv.ingest("rows", pd.DataFrame({"id": [1], "a": [1]}), primary_key="id")
    tv.correct("rows", 1, "a", 2)
    with pytest.warns(TableVaultWarning, match='"a" is gone'):
        tv.ingest("rows", pd.DataFrame({"id": [1], "b": [1]}))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ([1, 2], ["1", "2"]),
        (["007", "08"], [7, 8]),
        ([1, 2], [1.0, 2.0]),
        (["2026-01-01", "2026-01-02"], [dt.date(2026, 1, 1), dt.date(2026, 1, 2)]),
    ],
)
def test_a_key_in_another_type_keeps_its_calls(tv, build, old, new):
    def ingest(keys, texts):
        tv.ingest("docs", pd.DataFrame({"id": keys, "text": texts}))

    ingest(old, ["a", "b"])
    build({"loud": shout()})
    ingest(new, ["a", "b"])
    assert build({"loud": shout()}) == 0
    ingest(new, ["a", "c"])
    assert build({"loud": shout()}) == 1 and cells(tv, "out")["loud"] == ["A", "C"]


def retype(tv, dtype):
    tv.ingest("docs", tv.get_dataframe("docs").astype({"id": dtype}))
    tv.refresh()


def test_the_last_correction_counts_whatever_type_the_key_had(tv, build):
    build({"loud": shout()})
    tv.correct("out", 1, "loud", "first")
    for dtype, value in (("str", "second"), ("int64", "third")):
        retype(tv, dtype)
        tv.correct("out", 1, "loud", value)
    tv.execute_instance("out")
    assert cells(tv, "out")["loud"][1] == "third"
    assert cells(tv, "_corrections")["state"] == ["superseded", "superseded", "applied"]


@pytest.mark.parametrize("again", [False, True], ids=["corrected once", "corrected in both types"])
def test_a_correction_is_withdrawn_after_its_key_changed_type(tv, build, again):
    build({"loud": shout()})
    tv.correct("out", 1, "loud", "first")
    tv.correct("out", 2, "loud", "kept")
    retype(tv, "str")
    if again:
        tv.correct("out", "1", "loud", "second")
    tv.withdraw_correction("out", "1", "loud")
    for dtype in ("str", "int64"):
        retype(tv, dtype)
        tv.execute_instance("out")
        assert cells(tv, "out")["loud"] == ["TEXT 0", "TEXT 1", "kept"]
    assert tv.explain("out", 2, "loud").correction.value == "kept" and tv.verify() == []


def test_a_withdrawal_reaches_a_version_that_has_the_old_name(tv, build):
    build({"loud": shout()})
    tv.correct("out", 1, "loud", "fixed")
    build({"upper": shout()}, version="new")
    tv.promote("out", "new")
    tv.withdraw_correction("out", 1, "upper")
    tv.refresh("out", "base")
    assert cells(tv, "out", version="base")["loud"][1] == "TEXT 1"


@pytest.mark.filterwarnings("error")
def test_a_rename_is_followed_however_the_references_are_spelt(tv, build):
    build({"loud": shout(), "size": call("work.size", text="<<self.loud[index]>>")})
    tv.correct("out", 2, "size", 99)
    forms = {"in caps": 'self."in caps"[index]', "all caps": "self.all caps[index]", "up": "SELF.'up'[index]"}
    for number, (name, form) in enumerate(forms.items()):
        assert build({name: shout(), f"n{number}": call("work.size", text=f"<<{form}>>")}) == 0
        assert cells(tv, "out")[f"n{number}"] == [6, 6, 99]


def test_corrections_from_before_a_rename_are_reported_when_the_column_goes(tv, build):
    build({"loud": shout()})
    tv.correct("out", 1, "loud", "fixed")
    build({"upper": shout()})
    with pytest.warns(TableVaultWarning, match='"upper" is gone, and with it 1 correction.*name, "loud"'):
        build({"size": call("work.size", text=TEXT)})
    build({"loud": shout()})
    assert cells(tv, "out")["loud"][1] == "fixed"


def test_a_correction_holds_when_its_ingested_source_column_is_renamed(tv, build):
    build({"loud": shout()})
    for key in (1, 2):
        tv.correct("out", key, "loud", "fixed")
    tv.ingest("docs", pd.DataFrame({"id": [0, 1, 2], "body": ["text 0", "text 1", "edited"]}))
    assert build({"loud": shout("<<docs.body[self.key]>>")}) == 1
    assert cells(tv, "out")["loud"] == ["TEXT 0", "fixed", "EDITED"]


@pytest.mark.parametrize("kind", ["dataframe", "file", "build"])
def test_an_unchanged_write_says_when_another_version_is_the_current_one(tv, build, tmp_path, kind):
    rows = pd.DataFrame({"id": [1, 2]})
    rows.to_csv(tmp_path / "rows.csv", index=False)

    def write(version):
        if kind == "build":
            done = tv.build("out", rows="docs", columns={"loud": shout()}, version=version)
        else:
            done = tv.ingest("rows", rows if kind == "dataframe" else tmp_path / "rows.csv", version=version)
        return tv.get_process(done).summary()

    write("base")
    write("trial")
    assert 'readers still get version "base"' in write("trial")
    assert write("base").endswith("no instance was added")
    tv.promote("out" if kind == "build" else "rows", "trial")
    assert write("trial").endswith("no instance was added")


def test_new_tables_have_the_columns_in_the_order_given_and_keep_it(tv, build):
    columns = {"z": call("work.size", text="<<self.m[index]>>"), "a": shout(), "m": shout()}
    build(columns, execute=False)
    assert list(tv.preview("out")) == ["id", "z", "a", "m"]
    build(columns)
    write_docs(tv, 4)
    tv.refresh()
    count = len(tv.get_table_instances("out"))
    build(dict(reversed(columns.items())))
    assert list(cells(tv, "out")) == ["id", "z", "a", "m"] and len(tv.get_table_instances("out")) == count
    build({**columns, "b": shout()})
    assert list(cells(tv, "out")) == ["id", "z", "a", "m", "b"]


def test_a_table_from_before_the_order_was_kept_stays_as_it_is(tv, build):
    columns = {"z": shout(), "a": shout()}
    build(columns, execute=False)
    lines = tv.get_builders("out")["rows"].partition("column_order")[0]
    tv.create_builder_file("out", "rows", text=lines)
    tv.execute_instance("out")
    build(columns)
    assert list(cells(tv, "out")) == ["id", "a", "z"] and len(tv.get_table_instances("out")) == 1
