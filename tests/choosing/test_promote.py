import pandas as pd
import pytest
from support import cells

from tablevault import ArgumentError, NotFoundError, TableVault, TableVaultWarning


def big(tv, **options):
    return cells(tv, "labels", **options)["size"].count("big")


def test_another_version_changes_nothing_for_readers(tv, build, downstream, stale, tmp_path):
    build("base", 50)
    downstream()
    tv.promote("labels", "base")
    build("try", 5, where="id < 10")
    assert stale() == set() and tv.refresh() == []
    assert len(tv.get_dataframe("loud")) == len(tv.get_dataframe("labels")) == 100
    assert tv.sql("select count(*) as n from labels").n[0] == 100
    assert tv.explain("labels", 7, "size").value == "small"
    assert len(pd.read_csv(tv.export("labels", tmp_path / "out.csv")[0])) == 100
    status = tv.status().set_index("table").loc["labels"]
    assert (status.current, status.version, status.other_versions) == ("base", "base", ["try"])

    tv.correct("docs", 3, "n", 99)
    tv.refresh("labels", "try")
    assert big(tv) == 50
    tv.refresh()
    assert big(tv) == 51 and cells(tv, "loud")["loud"].count("BIG") == 51


def test_promoting_makes_no_call_and_going_back_is_free(tv, build, downstream, calls, stale):
    build("base", 50)
    tv.promote("labels", "base")
    downstream()
    build("low", 20)
    calls.take()
    done = tv.get_process(tv.promote("labels", "low"))
    assert (done.kind, done.version, done.author) == ("promote", "low", tv.author)
    assert calls.take() == [] and stale() == {"loud"} and big(tv) == 80
    tv.refresh()
    calls.take()
    tv.promote("labels", "base")
    tv.refresh()
    assert calls.take() == [] and cells(tv, "loud")["loud"].count("BIG") == 50

    tv.rebuild_catalog()
    assert big(TableVault(tv.path, "bob")) == 50
    tv.promote("labels", None)
    assert big(tv) == 80 and tv.verify() == []


def test_a_correction_in_another_version_arrives_with_a_refresh(tv, build, stale):
    build("base", 50)
    tv.promote("labels", "base")
    build("low", 20)
    tv.correct("labels", 0, "size", "big", version="low")
    assert big(tv) == 50 and stale() == {"labels"}
    tv.refresh()
    assert big(tv) == 51


def test_with_no_current_version_displacing_one_that_is_read_warns(tv, build, downstream):
    build("base", 50)
    downstream()
    with pytest.warns(TableVaultWarning, match='"try" takes the place of "base" for loud'):
        build("try", 5)
    assert big(tv) == 95


def test_a_version_refreshed_for_its_readers_does_not_become_the_latest(tv, build, downstream):
    build("old", 50)
    downstream(source="labels(old)")
    build("new", 20)
    tv.correct("docs", 3, "n", 99)
    before = len(tv.get_table_instances("labels"))
    tv.refresh("loud")
    assert len(tv.get_table_instances("labels")) == before + 1
    assert big(tv) == 80 and big(tv, version="old") == 51
    tv.rebuild_catalog()
    assert big(tv) == 80


def test_what_cannot_be_promoted(tv, build):
    build("base", 50)
    build("draft", 5, execute=False)
    for version in ("draft", "bsae"):
        with pytest.raises(NotFoundError, match="has no instance"):
            tv.promote("labels", version)
    tv.create_table("one", single_active=True)
    with pytest.raises(ArgumentError, match="single_active"):
        tv.promote("one", "base")
    assert tv.status().current.isna().all()


def test_a_write_that_names_no_version_says_that_readers_get_another(tv, build):
    build("low", 20)
    build("base", 50, execute=False)
    tv.promote("labels", "low")
    with pytest.warns(TableVaultWarning, match='goes to "base", but readers get "low"'):
        tv.execute_instance("labels")
    assert big(tv) == 80


def test_a_misspelt_version_is_answered_with_the_right_one(tv, build):
    build("careful", 20)
    build("short", 50, execute=False)
    with pytest.raises(NotFoundError, match=r'version "Careful"\. Did you mean "careful"'):
        tv.promote("labels", "Careful")
    with pytest.raises(NotFoundError, match='Did you mean "short"'):
        tv.preview("labels", "shrot")
    with pytest.raises(NotFoundError, match="careful, short"):
        tv.execute_instance("labels")
