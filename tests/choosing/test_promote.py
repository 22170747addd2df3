import pandas as pd
import pytest
from support import cells

from tablevault import ArgumentError, NotFoundError, TableVault, TableVaultWarning, call


def big(tv, **options):
    return cells(tv, "labels", **options)["size"].count("big")


def test_another_version_changes_nothing_for_readers(tv, build, downstream, stale, tmp_path):
    build("base", 50)
    downstream()
    assert 'promote("labels", "try")' in tv.get_process(build("try", 5, where="id < 10")).summary()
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
    with pytest.raises(ArgumentError, match="every table has a current version"):
        tv.promote("labels", None)
    assert tv.verify() == []


def test_a_correction_in_another_version_arrives_with_a_refresh(tv, build, stale):
    build("base", 50)
    tv.promote("labels", "base")
    build("low", 20)
    tv.correct("labels", 0, "size", "big", version="low")
    assert big(tv) == 50 and stale() == {"labels"}
    tv.refresh()
    assert big(tv) == 51


def test_a_version_refreshed_for_its_readers_does_not_become_the_latest(tv, build, downstream):
    build("old", 50)
    downstream(source="labels(old)")
    build("new", 20)
    tv.promote("labels", "new")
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
    assert tv.status().current.fillna("").tolist() == ["base", "base", ""]


def test_a_write_that_names_no_version_goes_to_the_current_one(tv, build, calls):
    build("base", 50)
    build("low", 20)
    tv.promote("labels", "low")
    calls.take()
    build(None, 20)
    assert calls.take() == [] and len(tv.get_table_instances("labels")) == 2
    build(None, 10, execute=False)
    assert tv.plan("labels").version == "low"
    tv.execute_instance("labels")
    assert (big(tv), big(tv, version="base")) == (90, 50)


@pytest.fixture
def pipeline(tv, build):
    def loud(version, **options):
        tv.build(
            "loud",
            rows="labels",
            columns={"loud": call("work.loud", text="<<labels.size[self.key]>>")},
            version=version,
            **options,
        )

    build(None, 50)
    loud(None)
    build("next", 20, execute=False)
    loud("next", execute=False)
    return lambda **options: cells(tv, "loud", **options)["loud"].count("BIG")


def test_a_version_of_a_pipeline_is_planned_run_and_promoted_as_one(tv, build, pipeline, calls, stale):
    assert {each.table: each.calls for each in tv.plan(version="next").builders} == {
        "labels": 100,
        "loud": 100,
    }
    calls.take()
    assert len(tv.refresh(version="next")) == 2 and len(calls.take()) == 130
    assert (pipeline(), pipeline(version="next"), stale()) == (50, 80, set())
    with pytest.raises(ArgumentError, match=r'reads version "next" of "labels".*promote\(None, "next"\)'):
        tv.promote("loud", "next")
    logged = len(tv.get_log())
    tv.promote(None, "next")
    assert (big(tv), pipeline(), stale(), len(tv.get_log())) == (80, 80, set(), logged + 1)

    tv.promote("labels", "base")  # `next` has been current, so `loud` follows whichever is
    assert stale() == {"loud"} and tv.refresh() and pipeline() == 50


def test_a_function_reads_its_own_version_of_a_table_too(tv, build):
    build(None, 50)
    build("next", 20)
    code = "from tablevault import current_vault\ndef big(id):\n"
    tv.create_code_module("peek", text=code + "    return current_vault().sql('from labels')['size'][id]")
    for version, expected in ((None, "small"), ("next", "big")):
        tv.build("peek", rows="docs", where="id = 30", columns={"seen": call("peek.big")}, version=version)
        assert cells(tv, "peek", version=version)["seen"] == [expected] and tv.refresh(version=version) == []


def test_a_misspelt_version_is_answered_with_the_right_one(tv, build):
    build("careful", 20)
    build("short", 50, execute=False)
    with pytest.raises(NotFoundError, match=r'version "Careful"\. Did you mean "careful"'):
        tv.promote("labels", "Careful")
    with pytest.raises(NotFoundError, match='Did you mean "short"'):
        tv.preview("labels", "shrot")
    with pytest.raises(NotFoundError, match="careful, short"):
        tv.execute_instance("labels", "other")


def test_a_version_whose_source_has_changed_is_not_promoted(tv, build, stale):
    build("base", 50)
    build("low", 20)
    tv.correct("docs", 3, "n", 99)
    tv.refresh()
    with pytest.raises(ArgumentError, match=r'"docs" has changed.*refresh\("labels", "low"\)'):
        tv.promote("labels", "low")
    assert big(tv) == 51
    with pytest.warns(TableVaultWarning, match="stale until refresh"):
        tv.promote("labels", "low", skip_checks="going back")
    assert big(tv) == 80 and stale() == {"labels"}
