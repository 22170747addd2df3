"""`mode="append"` and `"upsert"`, for dataframes and table files."""

import hashlib
import json
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import cells, wait_until

from tablevault import ArgumentError, TableVault, TableVaultWarning
from tablevault.engine.ingest.intake import Intake
from tablevault.store import columns


def rows(ids, text="a", **more):
    return pd.DataFrame({"id": ids, "text": text, **more})


def brought(tv, key, table="t", column="text"):
    cell = tv.explain(table, key, column)
    return cell.file and Path(cell.file.path).name, cell.process_id


def test_each_row_names_the_file_and_operation_that_brought_it(tv, drop, tmp_path):
    first = tv.ingest("t", drop("a.csv", "id,text\n1,a\n2,b\n"), primary_key="id")
    bob = TableVault(tv.path, "bob")
    second = bob.ingest("t", b := drop("b.csv", "id,text\n2,b\n3,c\n"), mode="append", description="day 2")
    third = tv.ingest("t", rows([4, 1], ["d", "A"]), mode="upsert")
    assert cells(tv, "t") == {"id": [1, 2, 3, 4], "text": ["A", "b", "c", "d"]}
    assert "1 row added, 0 changed, 0 removed" in tv.get_process(second).summary()
    assert "1 row added, 1 changed, 0 removed" in tv.get_process(third).summary()
    tv.correct("t", 2, "text", "fixed")
    tv.rebuild_catalog()
    expected = [(None, third), ("a.csv", first), ("b.csv", second), (None, third)]
    assert [brought(tv, key, column="id") for key in (1, 2, 3, 4)] == expected
    cell = tv.explain("t", 3, "text")
    assert (cell.state, cell.author, cell.description) == ("ingested", "bob", "day 2")
    assert cell.file.checksum == hashlib.sha256(b.read_bytes()).hexdigest()
    b.unlink()
    for instance in tv.get_table_instances("t")[:-1]:
        tv.delete_instance("t", instance)
    tv.gc()
    assert (tv.refresh(), tv.verify(), brought(tv, 3)) == ([], [], ("b.csv", second))
    tv.export("t", tmp_path / "out" / "t.csv")
    said = "".join(each.read_text() for each in (tmp_path / "out").rglob("*.json"))
    assert json.dumps(str(b)) in said and "a.csv" in said


def test_arrivals_follow_rows_that_are_moved_by_hand(tv, drop):
    tv.ingest("t", rows([1]), primary_key="id")
    drop("a.csv", "id,text\n2,b\n3,c\n")
    added = tv.ingest("t", drop.folder / "*.csv", mode="append")
    tv.create_instance("t", external=True)
    written = tv.write_instance(rows([3, 9, 1], ["c", "new", "a"]), "t")
    assert (brought(tv, 3), brought(tv, 9), tv.verify()) == (("a.csv", added), (None, written), [])


@pytest.mark.parametrize("key", ["id", None])
def test_appending_a_file_twice_changes_nothing(tv, drop, key):
    files = [drop("a.csv", "id,text\n1,a\n"), drop("b.csv", "id,text\n2,b\n")]
    tv.ingest("t", files[0], primary_key=key)
    for file in (files[0], files[1], files[1], files[0]):
        done = tv.ingest("t", file, mode="append")
    assert (cells(tv, "t")["id"], len(tv.get_table_instances("t"))) == ([1, 2], 2)
    assert "nothing changed" in tv.get_process(done).summary()


def test_with_no_key_a_grown_file_adds_only_its_new_rows(tv, drop):
    for content in ("1\n1\n", "1\n1\n2\n", "1\n1\n2\n3\n", "7\n8\n", "7\n8\n9\n"):
        tv.ingest("t", drop("log.csv", f"n\n{content}"), mode="append")
    tv.ingest("t", pd.DataFrame({"n": [9]}), mode="append")
    assert cells(tv, "t")["n"] == [1, 1, 2, 3, 7, 8, 9, 9]


def test_columns_line_up_by_name(tv, drop):
    tv.ingest("t", drop("a.csv", "id,n,blank,old\n1,5,,x\n"), primary_key="id")
    tv.ingest("t", drop("b.csv", "new,blank,id,n\ny,7,2,1.5\n"), mode="append")
    tv.ingest("t", drop("c.csv", "id,n,blank\n1,6,\n3,,\n"), mode="upsert")
    assert cells(tv, "t") == {
        "id": [1, 2, 3],
        "n": [6.0, 1.5, None],
        "blank": [None, 7, None],
        "old": ["x", None, None],
        "new": [None, "y", None],
    }
    with pytest.raises(ArgumentError, match=r'd\.csv: column "n" is string, but double in the table'):
        tv.ingest("t", drop("d.csv", "id,n\n4,many\n"), mode="append")
    tv.ingest("t", drop.folder / "d.csv", mode="append", dtypes={"n": "str"})
    assert cells(tv, "t")["n"] == ["6.0", "1.5", None, "many"]


def test_columns_that_are_new_or_lacking_are_named(tv, drop):
    tv.ingest("t", rows([1], n=0), primary_key="id")
    with pytest.raises(ArgumentError, match=r'b\.csv has a column "Text" and no "text"'):
        tv.ingest("t", drop("b.csv", "id,Text\n2,b\n3,c\n"), mode="append")
    done = tv.ingest("t", drop.folder / "b.csv", mode="append", dtypes={"Text": "text"})
    assert tv.get_process(done).notes == (
        "2 rows added, 0 changed, 0 removed",
        "1 column added: Text",
        "null in 2 new rows, as the source has no such column: text, n",
    )
    done = tv.ingest("t", rows([2, 3]), mode="upsert")
    assert tv.get_process(done).notes == ("0 rows added, 2 changed, 0 removed",)


@pytest.mark.parametrize("mode", ["append", "upsert"])
def test_rows_that_lack_the_key_are_not_told_to_drop_it(tv, mode):
    tv.ingest("t", rows([1]), primary_key="id")
    with pytest.raises(ArgumentError, match=r'"id" is missing\. Did you mean "ID"\?$'):
        tv.ingest("t", pd.DataFrame({"ID": [2]}), mode=mode)


def test_what_cannot_be_added_is_refused_and_changes_nothing(tv, drop):
    tv.ingest("t", rows([1], n=2**60 + 1), primary_key="id")
    tv.ingest("keyless", rows([1]))
    tv.build("made", rows="t")
    drop("docs/a.txt", "a")
    for table, source, options, message in [
        ("t", drop("b.csv", "id,text\n1,b\n"), {}, r'b\.csv: the key 1 is in the table .* "text".*upsert'),
        ("t", drop("c.csv", "id\n2\n2\n"), {}, r"c\.csv: duplicate primary key 2"),
        ("t", drop("d.csv", "text\nx\n"), {}, r'd\.csv: the primary key column "id" is missing'),
        ("t", rows([2], n=0.5), {}, "cannot hold all its values exactly"),
        ("t", rows([2]), {"primary_key": "text"}, r"has the primary key \(id\)"),
        ("t", rows([2]), {"mode": "apend"}, 'Did you mean "append"'),
        ("t", drop.folder / "docs", {}, "a folder of documents cannot join"),
        ("keyless", rows([2]), {"mode": "upsert"}, "needs a primary_key"),
        ("made", rows([2]), {}, "Add the rows to the table that it is built from"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            tv.ingest(table, source, **{"mode": "append", **options})
        assert len(tv.get_table_instances(table)) == 1


def test_a_correction_holds_until_its_cell_comes_with_another_value(tv):
    tv.ingest("t", rows([1, 2], n=0), primary_key="id")
    tv.correct("t", 1, "text", "fixed")
    tv.confirm("t", 2, "text")
    tv.ingest("t", rows([1, 3], n=0), mode="append")
    tv.ingest("t", rows([1], "fixed"), mode="append")
    tv.ingest("t", rows([1], n=5), mode="upsert")
    assert cells(tv, "t") == {"id": [1, 2, 3], "text": ["fixed", "a", "a"], "n": [5, 0, 0]}
    assert [tv.explain("t", key, "text").state for key in (1, 2)] == ["corrected", "confirmed"]
    tv.ingest("t", rows([1], "other"), mode="upsert")
    tv.ingest("t", rows([4]), mode="append")
    cell = tv.explain("t", 1, "text")
    assert (cell.value, cell.correction.lapsed) == ("other", True)


def test_a_new_version_starts_from_the_rows_that_readers_get(tv):
    tv.ingest("t", rows([1]), primary_key="id")
    tv.ingest("t", rows([2]), mode="append", version="trial")
    tv.ingest("t", rows([3]), mode="append", version="base")
    assert [cells(tv, "t", version=each)["id"] for each in ("base", "trial")] == [[1, 3], [1, 2]]


@pytest.mark.parametrize("key", ["id", None])
def test_a_replace_counts_its_rows_and_says_when_most_are_removed(tv, key):
    first = tv.ingest("t", rows(range(20)), primary_key=key)
    done = tv.ingest("t", rows([-1, *range(19)], ["a"] * 19 + ["b"]))
    counts = "1 row added, 1 changed, 1 removed" if key else "2 rows added, 0 changed, 2 removed"
    assert tv.get_process(done).notes == (counts,)
    assert brought(tv, 5) == (None, first)
    with pytest.warns(TableVaultWarning, match='20 of its 20 rows .* mode="append"'):
        done = tv.ingest("t", rows([50]))
    assert 'mode="append"' in tv.get_process(done).summary()


def test_two_appends_at_once_both_land_however_long_one_takes(tv, monkeypatch):
    tv.ingest("t", rows([1]), primary_key="id")
    inside, tries, take = threading.Event(), [], Intake.take
    monkeypatch.setattr("tablevault.writes.protocol.LOCK_WAIT", 0.01)
    monkeypatch.setattr("tablevault.writes.protocol.recover", lambda store: tries.append(1) or True)

    def slowly(self, incoming):
        inside.set()
        wait_until(lambda: len(tries) > 5)
        return take(self, incoming)

    monkeypatch.setattr(Intake, "take", slowly)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(tv.ingest, "t", rows([2]), mode="append")
        assert inside.wait(60)
        TableVault(tv.path, "bob").ingest("t", rows([3]), mode="append")
        slow.result()
    assert cells(tv, "t")["id"] == [1, 2, 3]


def test_an_append_reads_no_earlier_text_but_the_last_rows(tv, monkeypatch):
    count, read, read_table = 200_000, [], columns.read_table
    tv.ingest("t", rows(range(count), [f"text {n}" for n in range(count)]), primary_key="id")

    def counting(*arguments):
        table = read_table(*arguments)
        read.extend([len(table)] if table.column_names == ["text"] else [])
        return table

    monkeypatch.setattr(columns, "read_table", counting)
    tv.ingest("t", rows([count]), mode="append")
    assert sum(read) < count // 10


@pytest.mark.parametrize("changed", [5, 400])
def test_an_upsert_into_a_long_table_gives_the_table_that_a_replace_would(tv, tiny_parts, changed):
    def table(ids, mark):
        return rows(ids, [f"{mark}{n}" for n in ids], v=[np.full(3, n + len(mark), "float32") for n in ids])

    ids = np.random.default_rng(0).permutation(600)[:changed].tolist()
    tv.ingest("t", table(range(500), "a"), primary_key="id")
    tv.ingest("t", table(ids, "bb"), mode="upsert")
    both = pd.concat([table(range(500), "a"), table(ids, "bb")]).groupby("id", sort=False).last()
    assert "nothing changed" in tv.get_process(tv.ingest("t", both.reset_index())).summary()
    assert tv.verify() == []


def test_rows_that_are_left_out_are_counted_and_never_stored(tv, drop, monkeypatch):
    monkeypatch.setattr(
        Intake,
        "left_out",
        lambda self, given: np.flatnonzero(np.isin(given["file_name"].whole().values(), ["x.txt"])),
    )
    drop("docs/a.txt", "a"), drop("docs/x.txt", "swordfish")
    sources = [drop.folder / "docs", drop("a.csv", "file_name,text\na.txt,a\nx.txt,swordfish\n")]
    for number, source in enumerate([*sources, pd.read_csv(sources[1])]):
        done = tv.ingest(f"t{number}", source, primary_key="file_name")
        assert "left out 1 forgotten row" in tv.get_process(done).summary()
        assert cells(tv, f"t{number}")["text"] == ["a"]
    assert not any(b"swordfish" in each.read_bytes() for each in tv.path.rglob("*") if each.is_file())


def test_a_vault_of_the_first_release_takes_appends(tmp_path, drop):
    with tarfile.open(Path(__file__).parents[1] / "release" / "format-1.tar.gz") as archive:
        archive.extraction_filter = lambda member, path: member
        archive.extractall(tmp_path)
    tv = TableVault(tmp_path / "vault", "alice", create=False)
    ids, then = cells(tv, "values")["id"], brought(tv, "a.txt", "docs", "artifact_name")
    tv.ingest("values", pd.DataFrame({"id": [77]}), mode="append")
    drop("d.txt", "More.")
    done = tv.ingest("docs", drop.folder, mode="append")
    assert (cells(tv, "values")["id"], cells(tv, "values")["big"]) == ([*ids, 77], [2**53 + 1, None, None])
    assert (cells(tv, "docs")["text"][2:], tv.verify()) == (["A fox sells the moon.", "More."], [])
    assert [brought(tv, key, "docs", "artifact_name") for key in ("a.txt", "d.txt")] == [
        then,
        ("d.txt", done),
    ]
