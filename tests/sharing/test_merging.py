"""A merge gives what the same writes would give in one vault, or else keeps both sides and says so."""

import pandas as pd
import pytest
from support import cells

from tablevault import call


def put(tv, mode="replace", key=None, **columns):
    tv.ingest("t", pd.DataFrame(columns), mode=mode, primary_key=key)


def tidy(tv):
    for each in tv.get_table_instances("t")[:-1]:
        tv.delete_instance("t", each)


def rows(tv):
    return sorted(zip(*cells(tv, "t").values(), strict=True), key=str)


def conflicts(tv):
    return tv.status().set_index("table")["conflicts"]["t"]


@pytest.fixture(params=["first", "second"])
def meet(request, tv, bob, remote):
    """Both get a table, and later merge. The parameter is when `tv` pushes."""
    put(tv, key="id", id=[1, 2], x=["a", "b"])
    tv.push(remote)
    bob.pull(remote)

    def meet():
        first, second = (tv, bob) if request.param == "first" else (bob, tv)
        first.push()
        second.push()
        first.pull()
        assert cells(tv, "t") == cells(bob, "t") and conflicts(tv) == conflicts(bob)
        assert tv.verify() == bob.verify() == []

    return meet


def key_of(tv):
    return list(tv.get_descriptions("t", tv.get_table_instances("t")[-1])["primary_key"])


@pytest.mark.parametrize(("added", "key", "count"), [("c", ["x"], 0), ("a", ["id"], 1)])
def test_a_new_key_holds_if_it_tells_the_appended_rows_apart(tv, bob, meet, added, key, count):
    put(tv, key="x", id=[1, 2], x=["a", "b"])
    put(bob, "append", id=[3], x=[added])
    meet()
    assert (rows(tv), key_of(tv), conflicts(tv)) == ([(1, "a"), (2, "b"), (3, added)], key, count)
    put(tv, "append", id=[4], x=["d"])
    assert conflicts(tv) == count
    put(tv, key="id", id=[1], x=["a"])
    assert conflicts(tv) == 0


@pytest.mark.parametrize("names", [("id", "text"), ("number", "x"), ("number", "text")])
def test_a_renamed_column_gets_the_other_sides_values(tv, bob, meet, names):
    put(tv, key=names[0], **dict(zip(names, ([1, 2], ["a", "b"]), strict=True)))
    put(bob, "upsert", id=[2, 3], x=["edited", "c"])
    meet()
    assert cells(tv, "t") == dict(zip(names, ([1, 2, 3], ["a", "edited", "c"]), strict=True))
    assert (key_of(tv), conflicts(tv)) == ([names[0]], 0)


def test_a_column_that_may_have_been_renamed_keeps_the_other_sides_values(tv, bob, meet):
    put(tv, id=[1, 2], text=["A", "B"])
    put(bob, "append", id=[3], x=["c"])
    meet()
    assert (cells(tv, "t")["text"], cells(tv, "t")["x"][2], conflicts(tv)) == (["A", "B", None], "c", 1)


def test_an_added_column_is_no_clash_with_an_edit(tv, bob, meet):
    put(tv, id=[1, 2], x=["a", "b"], y=[5, 6])
    put(bob, "upsert", id=[1], x=["edited"])
    meet()
    assert (rows(tv), conflicts(tv)) == ([(1, "edited", 5), (2, "b", 6)], 0)


@pytest.mark.parametrize("both_tidy", [False, True])
def test_a_deleted_ancestor_brings_no_row_back_and_undoes_no_edit(tv, bob, meet, both_tidy):
    put(tv, id=[1], x=["a"])
    tidy(tv)
    put(bob, "upsert", id=[1, 3], x=["edited", "c"])
    if both_tidy:
        tidy(bob)
    meet()
    assert (rows(tv), conflicts(tv)) == ([(1, "edited"), (3, "c")], 0)
    assert (
        tv.get_table_instances("t") == bob.get_table_instances("t") and len(tv.get_table_instances("t")) == 3
    )


@pytest.mark.parametrize(("keys", "expected"), [(["1", "2"], ["1", "2", "3"]), ([1.0, 2.0], [1.0, 2.0, 3.0])])
def test_a_column_gets_the_type_that_one_side_gave_it(tv, bob, meet, keys, expected):
    put(tv, id=keys, x=["a", "b"])
    put(bob, "upsert", id=[2, 3], x=["edited", "c"])
    meet()
    assert cells(tv, "t") == {"id": expected, "x": ["a", "edited", "c"]} and conflicts(tv) == 0
    assert {type(each) for each in cells(tv, "t")["id"]} == {type(expected[0])}


@pytest.mark.parametrize(("mode", "count"), [("append", 6), ("replace", 3)])
def test_with_no_key_equal_rows_that_both_appended_all_stay(tv, bob, meet, mode, count):
    put(tv, key=[], x=["same"])
    meet()
    put(tv, mode, x=["same"] * 2)
    put(bob, mode, x=["same"] * 3)
    meet()
    assert rows(tv) == [("same",)] * count


@pytest.mark.parametrize("way", ["upsert", "correct"])
def test_a_row_conflict_lasts_until_someone_settles_that_row(tv, bob, meet, way):
    put(tv, "upsert", id=[1, 2], x=["hers", "hers"])
    put(bob, "upsert", id=[1, 2], x=["his", "his"])
    meet()
    put(tv, "append", id=[3], x=["c"])
    put(bob, "append", id=[4], x=["d"])
    bob.correct("t", 4, "x", "D")
    meet()
    assert conflicts(tv) == 2 and "2 rows in conflict (1, 2)" in tv.status()["reason"][0]
    held = cells(tv, "t")["x"][0]
    put(tv, "upsert", id=[1], x=[held]) if way == "upsert" else tv.correct("t", 1, "x", "agreed")
    put(bob, "append", id=[5], x=["e"])
    meet()
    assert conflicts(bob) == 1 and "1 row in conflict (2)" in bob.status()["reason"][0]


def marked(x, mark):
    return x + mark


@pytest.mark.parametrize("refreshes", [False, True])
def test_a_correction_of_one_version_does_not_take_readers_from_another(tv, bob, meet, refreshes):
    def build(vault, version):
        vault.build(
            "u", rows="t", version=version, columns={"u": call(marked, x="<<t.x[self.key]>>", mark=version)}
        )

    build(tv, "base")
    meet()
    tv.correct("u", 1, "u", "fix")
    if refreshes:
        put(bob, "append", id=[3], x=["c"])
        bob.refresh()
    build(bob, "v2")
    meet()
    assert cells(tv, "u")["u"][:2] == cells(bob, "u")["u"][:2] == ["fix", "bbase"]
    bob.promote("u", "v2")
    tv.correct("u", 2, "u", "late")
    meet()
    assert [each.status().set_index("table")["current"]["u"] for each in (tv, bob)] == ["v2", "v2"]
    assert cells(tv, "u") == cells(bob, "u") == cells(bob, "u", version="v2")
    assert cells(bob, "u", version="base")["u"][:2] == ["fix", "late"]


@pytest.mark.parametrize("made_apart", [False, True])
def test_the_current_version_and_those_that_have_been_converge(tv, bob, meet, made_apart):
    def build(vault, version):
        column = call(marked, x="<<t.x[self.key]>>", mark=version)
        vault.build("u", rows="t", version=version, columns={"u": column})

    def chosen():
        (one, other) = (each._store.catalog.table_named("u") for each in (tv, bob))
        assert (one.current, one.been_current) == (other.current, other.been_current)
        assert cells(tv, "u") == cells(bob, "u") == cells(tv, "u", version=one.current)
        return one.current, one.been_current

    earlier = () if made_apart else ("base",)
    for version in earlier:
        build(tv, version)
        meet()
    for vault, version in ((tv, "hers"), (bob, "his")):
        build(vault, version)
        build(vault, f"trial-{version}")
        if not made_apart:
            vault.promote("u", version)
    meet()
    current, been = chosen()
    assert current in ("hers", "his") and been == (*earlier, "hers", "his")
    notes = (note for each in (tv, bob) for note in each.sql("select notes from _operations").notes)
    assert any("both sides chose the current version" in str(each) for each in notes)

    tv.promote("u", "trial-his")
    tv.promote("u", current)  # only `been_current` is news
    meet()
    assert chosen() == (current, (*been, "trial-his"))


def test_a_new_type_of_key_costs_the_other_side_no_call(tv, bob, meet):
    tv.build("u", rows="t", columns={"u": call(marked, x="<<t.x[self.key]>>", mark="!")})
    meet()
    put(tv, id=["1", "2"], x=["a", "b"])
    put(bob, "append", id=[3], x=["c"])
    tv.refresh()
    bob.refresh()
    meet()
    assert [tv.get_process(each).computed for each in tv.refresh()] == [0]
    assert cells(tv, "u") == {"id": ["1", "2", "3"], "u": ["a!", "b!", "c!"]}
