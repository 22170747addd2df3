"""Checks keep a bad instance from readers, and keep what was paid for."""

import json

import pandas as pd
import pytest
from guarantees.bytes_held import traces
from model_server import ModelServer
from support import cells, note

from tablevault import ArgumentError, CheckError, TableVault, TableVaultWarning, llm


def amounts(*values):
    return pd.DataFrame({"id": range(len(values)), "amount": pd.array(values, "Int64")})


def double(amount):
    if note(amount) == 13:
        raise ValueError("unlucky")
    return amount * 2


@pytest.fixture
def build(tv, calls):
    tv.ingest("bills", amounts(1, 2, 3), primary_key="id")
    return lambda **options: tv.build("out", rows="bills", columns={"n": double}, **options)


def status(tv, table="out"):
    return tv.status().set_index("table").loc[table]


def test_readers_keep_the_last_good_instance_and_the_calls_are_kept(tv, build, calls):
    build(checks=["n > 0"])
    tv.build("reader", rows="out")
    tv.build("other", rows="bills")
    tv.ingest("bills", amounts(1, -2, 3))
    calls.take()
    for _ in range(2):
        with pytest.raises(CheckError, match=r"n > 0 fails for 1 row, such as \{'id': 1, 'n': -4\}"):
            tv.refresh(on_error="continue")
    assert (
        cells(tv, "out")["n"] == cells(tv, "reader")["n"] == [2, 4, 6]
        and cells(tv, "other")["amount"][1] == -2
    )
    assert (
        cells(tv, "out", version="base-rejected")["n"] == [2, -4, 6]
        and len(tv.get_table_instances("out")) == 2
    )
    assert status(tv).failed_checks == ["n > 0"] and "kept from readers" in status(tv).reason
    assert tv.get_checks("out").rows[0] == [{"id": 1, "n": -4}]
    with pytest.raises(CheckError):
        tv.promote("out", "base-rejected", skip_checks="no")

    done = tv.get_process(tv.refresh(skip_checks="a refund")[0])
    assert cells(tv, "reader")["n"] == [2, -4, 6] and calls.take() == [-2]
    assert "a refund" in done.summary() and tv.verify() == []
    tv.ingest("bills", amounts(1, 2, 3))
    tv.refresh()
    assert status(tv).failed_checks == []


@pytest.mark.parametrize(
    ("check", "values", "passes"),
    [
        ("amount > 0", (1, 2), True),
        ("amount > 0", (1, None), False),
        ("amount is null or amount > 0", (1, None), True),
        ("amount <= (select avg(amount) from self) * 1.5", (1, 9), False),
        ("count(*) over (partition by amount) = 1", (4, 4), False),
        ("avg((amount = 1)::int) < 0.5", (1, 2, 3), True),
        ("avg((amount = 1)::int) < 0.5", (1, 1, 3), False),
        ("avg((amount = 1)::int) < 0.5", (2, None), False),
        ("count(amount) / count(*) >= 0.5", (2, None), True),
        ("count(*) >= (select count(*) from previous)", (1, 2), False),
        ("select id from previous except select id from self;", (1, 2), False),
        ("from self join previous using (id) where self.amount < previous.amount", (5, 5, 5), True),
    ],
)
def test_each_kind_of_check(tv, check, values, passes):
    tv.ingest("bills", amounts(2, 3, 4), primary_key="id", checks=check)
    if passes:
        tv.ingest("bills", amounts(*values))
    else:
        with pytest.raises(CheckError):
            tv.ingest("bills", amounts(*values))
    assert cells(tv, "bills")["amount"] == list(values if passes else (2, 3, 4))


@pytest.mark.parametrize("check", ["n is null or n > 0", "avg(coalesce(n, 1)) > 0", "from self where n < 0"])
def test_a_failed_cell_does_not_pass(tv, build, check):
    tv.ingest("bills", amounts(1, 13))
    with pytest.raises(CheckError, match="is failed"):
        build(checks=check, on_error="continue")
    assert status(tv).failed_checks == [check] and pd.isna(status(tv).instance_id)
    tv.ingest("bills", amounts(1, 14))
    build()
    assert cells(tv, "out")["n"] == [2, 28] and status(tv).failed_checks == []


@pytest.mark.parametrize("check", ["m > 0", "n >", "nosuch(n)", "delete from self", "from previus", "id + 1"])
def test_bad_sql_is_refused_before_any_call(tv, build, calls, check):
    with pytest.raises(ArgumentError, match="cannot be run"):
        build(checks=[check])
    assert calls.take() == []


def test_adding_changing_or_removing_a_check_costs_no_call(tv, build, calls):
    build()
    calls.take()
    build(checks="n > 0")
    with pytest.raises(CheckError):
        build(checks="n > 2")
    with pytest.raises(CheckError):
        build()
    build(checks=[])
    assert calls.take() == [] and status(tv).failed_checks == [] and tv.get_checks("out").empty


def test_a_version_is_checked_when_it_is_promoted(tv, build):
    build(checks="count(*) > 2")
    build(version="few", where="id = 0")
    with pytest.raises(CheckError, match="nothing was promoted"):
        tv.promote(None, "few")
    done = tv.promote("out", "few", skip_checks="a trial")
    assert cells(tv, "out")["n"] == [2]
    logged = tv.get_dataframe("_operations").set_index("process_id").arguments[done]
    assert json.loads(logged) == {"skip_checks": "a trial", "was": "base"}


def test_a_correction_or_a_merge_that_breaks_a_check_is_kept_and_reported(tv, build, tmp_path):
    build(checks="sum(n) < 20")
    tv.push(tmp_path / "remote")
    (other := TableVault(tmp_path / "other", "bob")).pull(tmp_path / "remote")
    tv.correct("out", 0, "n", 8)
    other.correct("out", 1, "n", 8)
    tv.push()
    with pytest.warns(TableVaultWarning, match="now fails"):
        other.pull()
    assert cells(other, "out")["n"] == [8, 8, 6] and status(other).failed_checks == ["sum(n) < 20"]
    other.withdraw_correction("out", 1, "n")
    assert status(other).failed_checks == []


def test_checks_are_shared_and_rejected_rows_are_forgotten(tv, tmp_path):
    people = pd.DataFrame({"id": [1, 2], "name": ["Bob", "Zelda Quux"]})
    tv.ingest("people", people[:1], primary_key="id", checks="length(name) < 5")
    tv.push(tmp_path / "remote")
    (other := TableVault(tmp_path / "other", "bob")).pull(tmp_path / "remote")
    tv.ingest("people", people[:1], checks=["length(name) < 5", "id > 0"])
    other.ingest("people", people[:1], checks=["length(name) < 6"])
    tv.push()
    other.push()
    assert other.get_checks("people").check.tolist() == ["length(name) < 6", "id > 0"]
    with pytest.raises(CheckError, match="Zelda"):
        other.ingest("people", people)
    other.forget("people", [2])
    assert traces(other.path, "zelda") == {} and other.verify() == []


def test_a_workflow_file_has_checks(tv, build, tmp_path):
    (tmp_path / "out.yaml").write_text("rows: bills\nwhere: id >= 0\nchecks: [amount > 0]\n")
    tv.run(tmp_path)
    (tmp_path / "out.yaml").write_text("rows: bills\nwhere: id >= 0\nchecks: [amount > 1]\n")
    with pytest.raises(CheckError):
        tv.run(tmp_path)


def test_a_failure_ends_with_its_cause(tv, build):
    build(checks=["n > 0"])
    tv.ingest("bills", amounts(1, -2, 3))
    with pytest.raises(CheckError):
        tv.refresh()
    tv.ingest("bills", amounts(1, 2, 3))
    tv.refresh()
    assert status(tv).failed_checks == [] and tv.refresh() == []


def test_a_function_that_does_not_exist_is_refused_before_any_call(build, calls):
    with pytest.raises(ArgumentError, match="isin"):
        build(checks=["n.isin([1])"])
    assert calls.take() == []


def test_a_check_that_a_correction_keeps_from_running_shows_as_failed(tv):
    notes = pd.DataFrame({"id": [0, 1], "amount": ["1", "2"]})
    tv.ingest("bills", notes, primary_key="id", checks=["amount::int > 0"])
    with pytest.warns(TableVaultWarning, match="it cannot be run"):
        tv.correct("bills", 0, "amount", "many")
    assert status(tv, "bills").failed_checks == ["amount::int > 0"]
    assert "cannot be run" in tv.get_checks("bills").cause[0]


def test_a_version_that_is_promoted_past_a_check_shows_it_as_failed(tv, build):
    build(checks=["n < 5 or id = 2"])
    tv.build("out", rows="bills", columns={"n": lambda amount: amount * 9}, version="more")
    tv.promote("out", "more", skip_checks="agreed")
    assert cells(tv, "out")["n"] == [9, 18, 27] and status(tv).failed_checks == ["n < 5 or id = 2"]
    assert tv.verify() == []


@pytest.mark.parametrize("fields", [{}, {"choices": ["a", "b"]}])
def test_a_check_that_misreads_the_type_of_a_models_column_is_refused_before_any_call(tv, build, fields):
    with ModelServer(lambda request: "a") as server:
        column = llm("{amount}", model="openai/any", base_url=server.url, **fields)
        with pytest.raises(ArgumentError, match="cannot be run"):
            tv.build("out", rows="bills", columns={"label": column}, checks=["sum(label) > 0"])
        assert not server.requests
