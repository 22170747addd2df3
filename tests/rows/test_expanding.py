"""`explode`, `samples`, `when` and `resource`."""

import threading

import pytest
from support import cells

from tablevault import (
    ArgumentError,
    BuilderError,
    ExecutionError,
    TableVault,
    TableVaultWarning,
    call,
    resource,
)

TEXT = "<<docs.text[self.key]>>"
ASK = call("work.ask", prompt=TEXT)


def test_lists_are_exploded_side_by_side(tv, ingest):
    ingest("docs", id=[1, 2, 3], a=[["x", "y"], [], ["z"]], b=[[1, 2], None, [3]])
    tv.build("out", rows="docs", explode=["a", "b"], columns={})
    assert cells(tv, "out") == {"id": [1, 1, 3], "position": [0, 1, 0], "a": ["x", "y", "z"], "b": [1, 2, 3]}
    (source,) = tv.explain("out", (1, 1), "b").inputs
    assert (source.table, source.key, source.column) == ("docs", 1, "b")
    ingest("docs", id=[1], a=[["x", "y"]], b=[[1]])
    with pytest.raises(ArgumentError, match='one length, but in row 0 "a" has 2, "b" has 1'):
        tv.refresh()


@pytest.mark.parametrize("key", ["id", None])
def test_records_are_spread_and_a_new_field_follows(tv, ingest, key):
    ingest("docs", key, id=[1, 2], found=[[{"what": "a", "cost": 1}, {"what": "b", "cost": 2}], []])
    tv.build(
        "out",
        rows="docs",
        explode="found",
        spread=True,
        columns={"x": call("work.ask", prompt="<<self.what[index]>>")},
    )
    made = cells(tv, "out")
    assert (made["what"], made["cost"], made["x"], made["position"]) == (
        ["a", "b"],
        [1, 2],
        ["A", "B"],
        [0, 1],
    )
    ingest("docs", key, id=[1], found=[[{"what": "a", "cost": 1}, {"what": "b", "when": "now"}]])
    assert tv.get_process(tv.refresh()[0]).computed == 0 and cells(tv, "out")["when"] == [None, "now"]


def test_a_failed_list_gives_a_failed_item_or_is_counted(tv, ingest):
    def records(text):
        if text == "broken":
            raise ValueError
        return [{"word": word} for word in text.split()]

    ingest("docs", id=[1, 2], text=["a b", "broken"])
    tv.build("found", rows="docs", columns={"items": call(records, text=TEXT)}, on_error="continue")
    tv.build("out", rows="found", explode="items", spread=True)
    assert tv.get_marks("out")[["row", "column", "state"]].to_numpy().tolist() == [[2, "word", "failed"]]
    with pytest.warns(TableVaultWarning, match='left out 1 row of "found"'):
        tv.build("keyed", rows="found", explode="items", spread=True, primary_key=["id", "word"])
    assert cells(tv, "keyed")["word"] == ["a", "b"] and tv.status().set_index("table")["stale"]["keyed"]


@pytest.mark.parametrize("explode", ["candidate", ["candidate", "score"]])
def test_a_correction_on_a_pair_keyed_by_its_item_survives_a_new_order(tv, ingest, calls, explode):
    ingest("near", id=[1], candidate=[["p", "q"]], score=[[0.9, 0.8]])
    judge = call("work.ask", prompt="<<self.id[index]>> <<self.candidate[index]>>")
    tv.build("pairs", rows="near", explode=explode, primary_key=["id", "candidate"], columns={"same": judge})
    tv.correct("pairs", (1, "q"), "same", "yes")
    calls.take()
    ingest("near", id=[1], candidate=[["q", "r", "p"]], score=[[0.9, 0.8, 0.7]])
    tv.refresh()
    assert cells(tv, "pairs")["same"] == ["yes", "1 R", "1 P"] and calls.take() == ["1 r"]


def test_more_samples_cost_only_the_new_ones(tv, ingest, calls):
    ingest("docs", id=[1, 2], text=["a", "b"])
    tv.build("out", rows="docs", samples=4, columns={"x": ASK})
    assert len(calls.take()) == 8 and cells(tv, "out")["sample"] == [0, 1, 2, 3] * 2
    tv.build("out", rows="docs", samples=6, columns={"x": ASK})
    assert calls.take() == ["a", "a", "b", "b"] and tv.explain("out", (2, 5), "x").inputs[0].key == 2
    tv.build("some", rows="docs", where="id = 2", samples=2)
    assert cells(tv, "some") == {"id": [2, 2], "text": ["b", "b"], "sample": [0, 1]}


@pytest.mark.parametrize("fields", [{}, {"return_type": "batch"}, {"cache": "shared"}], ids=str)
def test_when_leaves_cells_null_with_no_call(tv, ingest, calls, fields):
    def shout(text):
        from support import note

        return [note(each).upper() for each in text] if isinstance(text, list) else note(text).upper()

    def docs(*keep):
        ingest("docs", id=[1, 2, 3], text=["a", "b", "c"], keep=list(keep))

    docs(True, False, None)
    columns = {"x": call(shout, text=TEXT).options(when="<<docs.keep[self.key]>>", **fields)}
    tv.build("out", rows="docs", columns=columns, execute=False)
    assert tv.plan("out").calls == 1 and "2 left null by when" in repr(tv.plan("out"))
    tv.build("out", rows="docs", columns=columns)
    assert (cells(tv, "out")["x"], calls.take(), tv.get_marks("out").empty) == (
        ["A", None, None],
        ["a"],
        True,
    )
    skipped, made = tv.explain("out", 2, "x"), tv.explain("out", 1, "x")
    assert skipped.call is None and [(each.field, each.value) for each in skipped.inputs] == [("when", False)]
    assert made.call.arguments == {"text": "a"} and len(made.inputs) == 2
    for keep, expected, new in [
        ((False, True, None), [None, "B", None], ["b"]),
        ((True, True, None), ["A", "B", None], []),
    ]:
        docs(*keep)
        tv.refresh()
        assert (cells(tv, "out")["x"], calls.take()) == (expected, new)


def test_when_reads_its_own_table_and_a_failed_condition_fails_the_cell(tv, ingest, calls):
    ingest("docs", id=[1, 2, 3], text=["a promise", "weather", "broken"])
    ingest("extra", id=[1], text=["only for the first"])
    guarded = call("work.ask", prompt="<<extra.text[self.key]>>").options(when="<<self.keep[index]>>")
    tv.build(
        "out",
        rows="docs",
        columns={"a": guarded, "keep": call("work.screen", text=TEXT)},
        on_error="continue",
    )
    assert cells(tv, "out")["a"] == ["ONLY FOR THE FIRST", None, None]
    assert tv.get_marks("out")[["row", "column"]].to_numpy().tolist() == [[2, "a"], [2, "keep"]]


def test_slips_with_when_are_pointed_out(tv, ingest):
    ingest("docs", id=[1, 2], text=["yes", "no"])
    with pytest.raises(BuilderError, match="when is one reference"):
        tv.build("out", rows="docs", columns={"x": ASK.options(when=f"{TEXT} == 'yes'")})
    with pytest.raises(BuilderError, match="is not false"):
        tv.build("out", rows="docs", columns={"x": ASK.options(when=TEXT)})


def test_when_leaves_out_the_rows_with_an_empty_list_of_texts(tv, ingest, calls):
    ingest("docs", id=[1, 2], text=["a", "b"], tags=[["no"], []])
    tv.build("out", rows="docs", columns={"x": ASK.options(when="<<docs.tags[self.key]>>")})
    assert cells(tv, "out")["x"] == ["A", None]


class Client:
    def __init__(self):
        self.lock, self.asked = threading.Lock(), []


def use(text, client):
    client.asked.append(text)
    return text * 2


@pytest.mark.parametrize("executor", [None, "processes"])
def test_a_resource_reaches_the_function_and_only_its_version_counts(tv, ingest, executor):
    def build(version):
        recipe = call(use, text=TEXT, client=resource(client := Client(), version=version))
        tv.build("out", rows="docs", columns={"x": recipe}, executor=executor)
        return client

    ingest("docs", id=[1], text=["a"])
    assert [build(version).asked for version in ("v1", "v1", "v2")] == [["a"], [], ["a"]]
    client = build("v1")
    ingest("docs", id=[1, 2], text=["a", "b"])
    tv.refresh()
    assert client.asked == ["b"] and tv.explain("out", 1, "x").settings["resources"].value == {"client": "v1"}
    elsewhere = TableVault(tv.path, "bob")
    ingest("docs", id=[2], text=["b"])
    elsewhere.refresh()
    ingest("docs", id=[2, 3], text=["b", "c"])
    with pytest.raises(ExecutionError, match=r'needs the resource "client" \(v1\)'):
        elsewhere.refresh(on_error="continue")
    assert cells(tv, "out")["x"] == ["bb"]


def test_a_live_object_as_a_plain_argument_is_shown_both_ways_out(tv, ingest):
    ingest("docs", id=[1], text=["a"])
    with pytest.raises(BuilderError, match=r"client=resource\(.*functools\.cache"):
        tv.build("out", rows="docs", columns={"x": call(use, text=TEXT, client=Client())})
