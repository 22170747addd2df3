"""Choosing the rows, keeping them out, and what `forget` refuses. The sample texts are model-written."""

import shutil
import sqlite3
import tarfile
from contextlib import closing, suppress
from pathlib import Path

import pandas as pd
import pytest
from guarantees.bytes_held import traces
from guarantees.disks import logged
from support import cells, column, draft, execute, index_of, module, write, write_docs

from tablevault import ArgumentError, ExecutionError, LockError, NotFoundError, TableVault, call
from tablevault.errors import advice_in
from tablevault.provenance.actor import Actor
from tablevault.store.opening import open_store
from tablevault.store.tombstones import all_tombstones
from tablevault.writes.forget.forget import apply_tombstones
from tablevault.writes.forget.losses import ForgetScope

pytestmark = pytest.mark.usefixtures("calls")

CODE = """
def shout(text):
    return note(text).upper()

def picky(text):
    raise ValueError(text)

def scrape():
    return {"id": [1, 2], "text": ["apples", "quok" + "ka"]}
"""
TEXTS = {1: "apples", 2: "quokka", 3: "cats"}
LOUD = {"loud": call("work.shout", text="<<docs.text[self.key]>>")}


@pytest.fixture
def docs(tv):
    module(tv, CODE)
    write_docs(tv, TEXTS)


def stale(tv):
    return list(tv.status().query("stale").table)


def assert_gone(tv, *secrets):
    assert traces(tv.path, *(secrets or ["quokka"])) == {}
    assert tv.verify() == []


def test_a_folder_stays_without_the_file_through_ingest_and_refresh(tv, tmp_path, any_size):
    (folder := tmp_path / "mail").mkdir()
    for name, text in {"ann": "apples", "zelda": "quokka", "cy": "cats"}.items():
        (folder / f"{name}.txt").write_text(text)
    tv.ingest("docs", folder)
    (folder / "zelda.txt").write_text("quokka again")
    tv.refresh()
    tv.forget("docs", ["zelda.txt"])
    assert_gone(tv, "zelda", "quokka")
    assert stale(tv) == []
    assert sorted(p.name for p in Path(tv.get_artifact_folder("docs")).iterdir()) == ["ann.txt", "cy.txt"]

    (folder / "di.txt").write_text("dogs")
    (refreshed,) = tv.refresh()
    assert "left out 1 forgotten row" in tv.get_process(refreshed).notes
    assert cells(tv, "docs")["text"] == ["apples", "cats", "dogs"]
    assert_gone(tv, "zelda", "quokka")


@pytest.mark.parametrize(
    ("source", "options", "key"),
    [
        ("a.csv", {"primary_key": "id"}, 2),
        ("a.csv", {}, None),
        ("*.csv", {"primary_key": "id", "mode": "upsert"}, 2),
        ("", {"glob": "*.txt"}, "zelda.txt"),
    ],
)
def test_an_unchanged_source_still_reports_the_rows_that_are_left_out(tv, tmp_path, source, options, key):
    (folder := tmp_path / "in").mkdir()
    for name, text in {"a.csv": "id,text\n1,a\n2,quokka\n", "ann.txt": "a", "zelda.txt": "quokka"}.items():
        (folder / name).write_text(text)
    tv.ingest("docs", folder / source, **options)
    tv.forget("docs", key and [key], where=None if key else "id = 2")
    instances = tv.get_table_instances("docs")
    for _ in range(2):
        assert (
            "left out 1 forgotten row" in tv.get_process(tv.ingest("docs", folder / source, **options)).notes
        )
    assert tv.get_table_instances("docs") == instances
    assert_gone(tv, "quokka", "zelda")


def test_every_way_of_writing_leaves_the_rows_out_and_counts_them(tv, docs, tmp_path):
    tv.forget("docs", ["2"])
    frame = pd.DataFrame({"id": ["1", "2"], "text": pd.Categorical(["apples", "quokka"])})
    frame.to_csv(path := tmp_path / "docs.csv", index=False)

    def after_deleting():
        tv.delete_table("docs")
        return tv.ingest("docs", frame, primary_key="id")

    for writing in (
        lambda: tv.ingest("docs", frame),
        lambda: write(tv, "docs", frame),
        lambda: tv.ingest("docs", path),
        lambda: tv.build("docs", rows=call("work.scrape"), primary_key="id"),
        after_deleting,
    ):
        assert "left out 1 forgotten row" in tv.get_process(writing()).notes
        assert cells(tv, "docs")["text"] == ["apples"]
        assert_gone(tv)


@pytest.mark.parametrize("way", ["file", "dataframe", "write_instance"])
def test_a_fault_in_a_forgotten_row_is_not_quoted_in_the_log(tv, tmp_path, way):
    def give(names, ages):
        frame = pd.DataFrame({"name": names, "age": ages})
        frame.to_csv(path := tmp_path / "people.csv", index=False)
        if way == "write_instance":
            with suppress(ArgumentError):  # a refused write leaves its draft
                tv.create_instance("people", external=True)
            return tv.write_instance(frame, "people", dtypes={"age": "int"})
        return tv.ingest("people", path if way == "file" else frame, mode="upsert", dtypes={"age": "int"})

    tv.ingest("people", pd.DataFrame({"name": ["ann", "zelda"], "age": [1, 2]}), primary_key="name")
    tv.forget("people", ["zelda"])
    done = give(["zelda", "ann", "zelda"], ["2", "5", "quokka"])
    assert "left out 2 forgotten rows" in tv.get_process(done).notes
    assert cells(tv, "people") == {"name": ["ann"], "age": [5]}
    with pytest.raises(ArgumentError, match="duplicate primary key 'ann' in rows 2 and 3"):
        give(["zelda", "zelda", "ann", "ann"], ["1"] * 4)
    with pytest.raises(ArgumentError, match=r'column "age", row 1: .*old'):
        give(["zelda", "ann"], ["quokka", "old"])
    assert_gone(tv, "zelda", "quokka")


def test_an_append_can_change_a_type_after_a_forget(tv):
    tv.ingest("t", pd.DataFrame({"id": [1, 2], "n": [5, 6]}), primary_key="id")
    tv.forget("t", [2])
    tv.ingest("t", pd.DataFrame({"id": [2, 3], "n": "many"}), mode="append", dtypes={"n": "str"})
    assert cells(tv, "t") == {"id": [1, 3], "n": ["5", "many"]}


def test_appended_rows_still_name_their_files_and_forgotten_ones_stay_out(tv, tmp_path, any_size):
    (folder := tmp_path / "drop").mkdir()
    for name, rows in {"a": "1,apples\n2,quokka", "b": "3,cats"}.items():
        (folder / f"{name}.csv").write_text(f"id,text\n{rows}\n")
        tv.ingest("docs", folder / "*.csv", primary_key="id", mode="upsert")
    tv.forget("docs", [2])
    assert stale(tv) == [] and "b.csv" in str(tv.explain("docs", 3, "text"))
    (folder / "c.csv").write_text("id,text\n2,quokka again\n4,dogs\n")
    (refreshed,) = tv.refresh()
    appended = tv.ingest("docs", pd.DataFrame({"id": [2, 5], "text": ["quokka", "eels"]}), mode="append")
    assert all("left out 1 forgotten row" in tv.get_process(each).notes for each in (refreshed, appended))
    assert cells(tv, "docs")["id"] == [1, 3, 4, 5] and "c.csv" in str(tv.explain("docs", 4, "text"))
    assert_gone(tv)


def test_a_query_that_quotes_the_row_stays_only_in_its_builder(tv, tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "a.db")) as database:
        database.executescript("create table p (id); insert into p values ('zelda'), ('ann'), ('bob')")
    query = "select * from p where id in ('zelda', 'ann')"
    tv.ingest("docs", f"sqlite:///{path}", query=query, primary_key="id")
    assert "their key or text is written in 1 builder" in str(tv.forget("docs", ["zelda"]))
    assert all(b"query: select" in each for each in traces(tv.path, "zelda").values())
    assert cells(tv, "docs") == {"id": ["ann"]} and tv.verify() == []


def test_a_file_that_is_named_for_the_row_is_known_again_without_its_name(tv, tmp_path):
    tv.ingest("docs", pd.DataFrame({"text": ["apples"]}))
    (path := tmp_path / "quokka.csv").write_text("text\nquokka\ncats\n")
    tv.ingest("docs", path, mode="append")
    tv.forget("docs", where="text = 'quokka'")
    assert_gone(tv)
    path.write_text("text\nquokka\ncats\ndogs\n")
    tv.ingest("docs", path, mode="append")
    assert cells(tv, "docs")["text"] == ["apples", "cats", "dogs"]


@pytest.mark.parametrize("where", [None, "id > 0"])
def test_rows_forgotten_in_a_built_table_stay_out_of_it(tv, docs, where):
    tv.build("out", rows="docs", where=where, columns=LOUD)
    assert 'come from "docs", which keeps them' in str(tv.forget("out", [2]))
    write_docs(tv, TEXTS | {4: "dogs"})
    tv.refresh()
    assert cells(tv, "out")["loud"] == ["APPLES", "CATS", "DOGS"]
    tv.forget("docs", [3])
    assert cells(tv, "out")["loud"] == ["APPLES", "DOGS"]


def test_where_judges_each_row_as_it_last_stood(tv):
    write(tv, "docs", {"id": [1, 2, 3], "agreed": [False, False, True], "text": list(TEXTS.values())}, "id")
    write(tv, "docs", {"id": [1, 3], "agreed": [True, True], "text": ["apples", "cats"]}, "id")
    report = tv.forget("docs", where="not agreed or text = 'wombat'")
    assert report.rows == 1 and "kept 1 row that met the condition only in an earlier" in str(report)
    assert cells(tv, "docs", instance_id=tv.get_table_instances("docs")[0])["id"] == [1, 3]
    assert_gone(tv, "quokka", "wombat")
    assert tv.forget("docs", where="id = 9").process_id is None


def test_a_row_with_no_key_is_known_by_its_cells(tv, calls, any_size):
    module(tv, CODE)
    tv.ingest("docs", pd.DataFrame({"text": ["quokka", "apples"]}))
    tv.ingest("docs", frame := pd.DataFrame({"text": ["apples", "quokka", "cats"]}))
    tv.build("out", rows="docs", columns={"loud": call("work.shout", text="<<docs.text[self.index]>>")})
    with pytest.raises(ArgumentError, match='its rows come from "docs"; forget them there'):
        tv.forget("out", [1])
    tv.forget("docs", where="text = 'quokka'")
    assert stale(tv) == [] and cells(tv, "out")["loud"] == ["APPLES", "CATS"]
    tv.ingest("docs", frame)
    assert cells(tv, "docs")["text"] == ["apples", "cats"]
    assert_gone(tv)


def test_rows_that_keep_old_carried_go_too(tv, any_size):
    module(tv, CODE)
    write_docs(tv, TEXTS)
    builders = {"index": index_of(keep_old=True), "loud": column("loud", "shout")}
    execute(tv, "out", **builders)
    write_docs(tv, {3: "cats", 4: "dogs"})
    execute(tv, "out", **builders)
    for table in ("docs", "out"):
        tv.delete_instance(table, tv.get_table_instances(table)[0])
    assert "check their spelling" in str(tv.forget("docs", [2]))
    assert cells(tv, "out") == {"id": [1, 3, 4], "loud": ["APPLES", "CATS", "DOGS"]}
    assert_gone(tv)


def test_a_second_forget_follows_the_renumbered_lineage(tv, any_size):
    write(
        tv, "docs", {"id": [1, 2, 3, 4], "kind": list("abab"), "text": ["one", "two", "quokka", "four"]}, "id"
    )
    tv.build("kinds", rows="select kind, list(text) as texts from docs group by kind")
    tv.build("first", rows="select id, text from docs order by id limit 2")
    tv.forget("docs", [2])
    assert cells(tv, "kinds")["texts"] == [["one", "quokka"], None]
    assert stale(tv) == ["first", "kinds"]
    tv.refresh()
    assert cells(tv, "first")["id"] == [1, 3]
    tv.forget("docs", [3])
    assert_gone(tv)
    tv.forget("docs", [1, 4])
    assert cells(tv, "kinds") == {"kind": [], "texts": []} and tv.verify() == []


def test_only_the_parts_that_hold_the_row_are_written(tv, tiny_parts):
    write_docs(tv, {n: f"a text of some length, number {n}" for n in range(60)})
    objects = tv.path / "metadata/objects"
    before = {path.name for path in objects.iterdir()}
    tv.forget("docs", [30])
    after = {path.name for path in objects.iterdir()}
    assert len(before) > 50 and len(after - before) <= 5 and len(before - after) <= 5
    assert_gone(tv, "number 30")


def test_it_is_refused_while_an_unfinished_operation_holds_the_rows(tv, docs):
    write(tv, "other", {"id": [1]}, "id")
    draft(tv, "out", loud=column("loud", "picky"))
    with suppress(ExecutionError):
        tv.execute_instance("out", on_error="pause", process_id="held")
    assert "held (execute_instance" in str(tv.forget("docs", [2], dry_run=True))
    with pytest.raises(LockError, match=r'stop_process\("held"\)') as raised:
        tv.forget("docs", [2])
    assert advice_in(raised.value).calls == {"resume_process": "held", "stop_process": "held"}
    assert tv.forget("other", [1]).rows == 1
    tv.stop_process("held")
    assert tv.forget("docs", [2]).rows == 1


def test_an_unrelated_tables_preview_keeps_its_calls(tv, docs, calls):
    write(tv, "other", {"id": [1]}, "id")
    tv.build("out", rows="docs", columns=LOUD, execute=False)
    tv.preview("out")
    assert list(tv.forget("other", [1]).tables) == ["other"]
    calls.take()
    tv.execute_instance("out")
    assert calls.take() == []


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, ArgumentError, "either keys"),
        ({"keys": [1], "where": "true"}, ArgumentError, "either keys"),
        ({"keys": "wombat"}, ArgumentError, "keys is a list"),
        ({"keys": [1, "wombat"]}, NotFoundError, "has a row with the key 'wombat'"),
        ({"keys": [(1, "wombat")]}, ArgumentError, "takes 1 value"),
        ({"where": "txt = 'wombat'"}, (ArgumentError, NotFoundError), "txt"),
    ],
)
def test_bad_input_changes_nothing_and_is_not_logged(tv, docs, arguments, error, message):
    with pytest.raises(error, match=message):
        tv.forget("docs", **arguments)
    assert cells(tv, "docs")["id"] == [1, 2, 3] and traces(tv.path, "wombat") == {}


def test_a_key_in_a_builder_is_reported(tv):
    write(tv, "docs", {"id": ["zelda", "ann"]}, "id")
    tv.build("out", rows="docs", where="id <> 'zelda'")
    assert "their key or text is written in 1 builder or module file" in str(tv.forget("docs", ["zelda"]))


def test_free_text_is_outside_the_chain_and_a_broken_chain_stays_broken(tv, docs):
    tv.correct("docs", 2, "text", "x", reason="a quokka")
    hashes = [each["hash"] for each in logged(tv)]
    path = tv.path / "metadata/operations.jsonl"
    path.write_text(path.read_text().replace('"author":"alice"', '"author":"mallory"', 1))
    (problem,) = tv.verify()
    tv.forget("docs", [2])
    assert [each["hash"] for each in logged(tv)][:-1] == hashes
    assert tv.verify() == [problem] and "a quokka" not in path.read_text()


def test_a_tombstone_from_elsewhere_erases_the_same_rows(tv, tmp_path):
    module(tv, CODE)
    write_docs(tv, TEXTS)
    tv.build("out", rows="docs", columns=LOUD)
    other = TableVault(shutil.copytree(tv.path, tmp_path / "other"), "bob")
    tv.forget("docs", [2])
    (tombstone,) = all_tombstones(open_store(tv.path, "bob", "", False).layout)
    actor = Actor(open_store(other.path, "bob", "", False), "bob")
    assert [apply_tombstones(actor, [tombstone], ForgetScope()).rows for _ in range(2)] == [1, 0]
    assert cells(other, "out") == cells(tv, "out") and all_tombstones(actor.store.layout) == [tombstone]
    assert other.get_descriptions("out", other.get_table_instances("out")[0])["revision"] == 1
    assert_gone(other)


def test_a_vault_of_the_first_release(tmp_path, calls):
    with tarfile.open(Path(__file__).parents[1] / "release/format-1.tar.gz") as archive:
        archive.extraction_filter = lambda member, path: member  # it is our own, and its modes matter
        archive.extractall(tmp_path)
    tv = TableVault(tmp_path / "vault", "alice", create=False)
    tv.rebuild_catalog()
    assert not any("text" in entry for entry in logged(tv))  # which the first release could not check
    with pytest.raises(LockError, match="interrupted"):
        tv.forget("docs", ["b.txt"])
    tv.stop_process(*tv.get_active_processes())
    was_stale = stale(tv)
    done = tv.forget("docs", ["b.txt"])
    assert (
        "the log was chained anew, with its free text outside the hashes"
        in tv.get_process(done.process_id).notes
    )
    assert_gone(tv, "b.txt", "liner", "renil", "it happened")
    assert set(stale(tv)) == {"features", *was_stale}
    assert cells(tv, "labels")["genre"] == ["fiction", "fiction"]
    tv.refresh("features")
    assert calls.take() == ["ranks", 21]
    assert cells(tv, "features")["total"] == [13, 34]
