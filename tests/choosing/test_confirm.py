import json

import pandas as pd
import pytest
from support import cells

from tablevault import ArgumentError, NotFoundError, call


def states(tv):
    return {mark.row: mark.state for mark in tv.get_marks("labels").itertuples()}


def test_confirmed_cells_are_apart_from_corrected_ones(tv, build, tmp_path):
    build("base", 50)
    tv.correct("labels", 0, "size", "big")
    tv.confirm("labels", [0, 1, 2], "size", reason="read them")
    assert states(tv) == {0: "corrected", 1: "confirmed", 2: "confirmed"}
    cell = tv.explain("labels", 1, "size")
    assert (cell.state, cell.correction.reason) == ("confirmed", "read them") and "confirmed by" in repr(cell)
    status = tv.status().set_index("table").loc["labels"]
    assert (status.corrected, status.confirmed) == (1, 2)
    assert list(tv.sql("select state from _corrections order by key").state) == [
        "applied",
        *["confirmed"] * 2,
    ]
    record = json.loads(tv.export("labels", tmp_path / "out.csv")[1].read_text())
    assert [[each["row"] for each in record[kind]] for kind in ("corrections", "confirmations")] == [
        [0],
        [1, 2],
    ]


def test_it_survives_a_new_prompt_and_lapses_with_its_source(tv, build, downstream, stale):
    build("base", 50)
    downstream()
    tv.confirm("labels", [1, 2], "size")
    assert stale() == set() and tv.refresh() == []
    build("base", 0)
    assert cells(tv, "labels")["size"][:4] == ["big", "small", "small", "big"]
    tv.correct("docs", 1, "n", 1000)
    tv.refresh()
    assert states(tv) == {1: "lapsed", 2: "confirmed"} and cells(tv, "labels")["size"][1] == "big"
    tv.withdraw_correction("labels", 2, "size")
    tv.refresh()
    assert set(cells(tv, "labels")["size"]) == {"big"}


def test_a_thousand_are_one_operation(tv, build):
    tv.ingest("docs", pd.DataFrame({"id": range(1200), "n": range(1200)}), primary_key="id")
    build("base", 50)
    before = len(tv.get_dataframe("_operations"))
    tv.confirm("labels", tv.get_dataframe("labels").id[:1000], "size")
    assert len(tv.get_dataframe("_operations")) == before + 1 and len(states(tv)) == 1000


@pytest.mark.filterwarnings("ignore::tablevault.TableVaultWarning")
def test_one_bad_key_or_failed_cell_confirms_nothing(tv, build):
    build("base", 50, broken=7, on_error="continue")
    with pytest.raises(NotFoundError, match="1000"):
        tv.confirm("labels", [1, 1000], "size")
    with pytest.raises(ArgumentError, match="no value to confirm"):
        tv.confirm("labels", [1, 7], "size")
    assert states(tv) == {7: "failed"}


@pytest.mark.filterwarnings("ignore::tablevault.TableVaultWarning")
def test_withdrawing_brings_back_the_real_error(tv, build):
    build("base", 50, broken=7, on_error="continue")
    error = tv.explain("labels", 7, "size").error
    tv.correct("labels", 7, "size", "small")
    tv.correct("labels", 7, "size", "big")
    tv.execute_instance("labels")
    tv.withdraw_correction("labels", 7, "size")
    assert tv.explain("labels", 7, "size").error == error and "no answer" in error


def noon(n):
    return pd.Timestamp("2026-01-01 12:00", tz="Europe/Paris") + pd.Timedelta(days=n)


@pytest.mark.parametrize("zone", ["Europe/Paris", "Asia/Tokyo", "UTC"])
def test_a_corrected_time_keeps_the_columns_type(tv, build, zone):
    tv.build("times", rows="docs", columns={"at": call(noon, n="<<docs.n[self.key]>>")})
    dtype, time = tv.get_dataframe("times")["at"].dtype, pd.Timestamp("2026-07-01 09:00", tz=zone)
    assert isinstance(dtype, pd.DatetimeTZDtype)
    tv.correct("times", 0, "at", time)
    for _ in ("corrected", "executed again"):
        found = tv.get_dataframe("times")["at"]
        assert found.dtype == dtype and found[0] == time
        tv.execute_instance("times")


def test_diff_can_leave_the_corrections_out(tv, build):
    build("a", 50)
    build("b", 52)
    tv.promote("labels", "b")
    tv.correct("labels", 50, "size", "big")
    tv.correct("labels", 0, "size", "other")
    tv.refresh("labels", "a")
    assert list(tv.diff("labels", "a", "b").id) == [51]
    own = tv.diff("labels", "a", "b", corrections=False)
    assert own[["id", "old", "new"]].values.tolist() == [[50, "big", "small"], [51, "big", "small"]]
    build("c", 50.5)
    own = tv.diff("labels", "a", "c", corrections=False)
    assert own[["id", "change"]].values.tolist() == [[0, "not computed"], [50, "not computed"]]


def test_a_drafts_answers_are_not_taken_for_the_committed_ones(tv, build):
    build("base", 50)
    build("base", 0, execute=False)
    assert "its draft" in repr(tv.score("labels", gold="<<docs.gold[self.key]>>", sample=5))
    with pytest.raises(ArgumentError, match="has a draft"):
        tv.confirm("labels", [1], "size")
    tv.confirm("labels", [1], "size", version="base")
    assert states(tv) == {1: "confirmed"}
