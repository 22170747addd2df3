"""verify, gc, rebuilding the catalog, and what deleting removes."""

import os
import shutil
from pathlib import Path

import pytest
from guarantees.disks import close_catalog, holding
from guarantees.running import LOUD, TEXTS, flag, prepare, start
from guarantees.writes import CODE, PAGE, state
from support import cells, column, draft, execute, module, write_docs

from tablevault import ExecutionError, FormatError, LockError, StorageError, TableVault
from tablevault.store import disk

pytestmark = pytest.mark.usefixtures("unflushed")
LOG, CATALOG = "metadata/operations.jsonl", "metadata/catalog.sqlite"
SHOUT = column("loud", "shout")


def filled(tv):
    write_docs(tv, {1: "swordfish"})
    module(tv, CODE)
    execute(tv, "out", loud=SHOUT, page=PAGE)


def overwrite(path):
    """Other bytes, with the same size and time."""
    before = path.stat()
    path.chmod(0o644)
    path.write_bytes(b"?" * before.st_size)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def named(tv, path):
    return [each for each in tv.verify() if each.startswith(f"{path.relative_to(tv.path).as_posix()}: ")]


@pytest.mark.parametrize("damage", [overwrite, disk.remove])
def test_verify_names_any_damaged_or_missing_file(tv, damage):
    filled(tv)
    tv.correct("out", 1, "loud", "fixed")
    files = [path for folder in ("tables/out", "metadata/calls") for path in (tv.path / folder).rglob("*.*")]
    assert {path.parent.name for path in files} > {"data", "artifacts", "code", "marks", "corrections"}
    for path in files:
        content = path.read_bytes()
        damage(path)
        assert named(tv, path), path
        path.write_bytes(content)
    assert tv.verify() == []


def test_verify_compares_the_catalog_with_the_folders(tv):
    filled(tv)
    (instance,) = (tv.path / "tables/out").glob("base_*")
    shutil.move(instance, moved := instance.with_name("moved"))
    (stray := tv.path / "tables/stray").mkdir()
    (extra := next((tv.path / "tables/docs").glob("base_*")) / "data/extra.parquet").touch()
    description = tv.path / "tables/docs/description.yaml"
    description.write_text(description.read_text().replace("alice", "mallory"))
    assert [len(named(tv, path)) for path in (instance, moved, stray, extra, description)] == [1] * 5
    assert len(tv.verify()) == 5


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (lambda lines: [lines[0], lines[1].replace("alice", "bob"), *lines[2:]], "line 2 was altered"),
        (lambda lines: [lines[0], *lines[2:]], "line 2 breaks the hash chain"),
        (lambda lines: [lines[1], lines[0], *lines[2:]], "line 1 breaks the hash chain"),
        (lambda lines: lines[:-1], "last lines were removed"),
    ],
)
def test_verify_checks_the_logs_chain(tv, edit, problem):
    write_docs(tv, 1)
    log = tv.path / LOG
    log.write_text("".join(edit(log.read_text().splitlines(keepends=True))))
    assert problem in named(tv, log)[0]


def test_a_damaged_file_is_not_carried_into_a_new_instance(tv):
    filled(tv)
    page = Path(cells(tv, "out")["page"][0])
    page.chmod(0o644)
    page.write_text("scribbled")
    tv.execute_instance("out")
    assert Path(cells(tv, "out")["page"][0]).read_text() == "SWORDFISH"
    assert page.read_text() == "SWORDFISH" and tv.verify() == []  # the earlier instance is mended too


def test_a_table_with_damaged_files_can_be_deleted(tv):
    filled(tv)
    for path in [*tv.path.glob("metadata/calls/*"), *tv.path.glob("tables/out/*/calls/*")]:
        overwrite(path)
    tv.delete_table("out")
    assert holding(tv.path, "SWORDFISH") == []
    assert os.listdir(tv.path / "metadata/work") == []


@pytest.mark.parametrize("whole_table", [False, True])
def test_deleting_an_instance_whose_folder_is_lost_leaves_a_sound_vault(tv, whole_table):
    filled(tv)
    (folder,) = (tv.path / "tables/out").glob("base_*")
    disk.remove(folder)
    assert named(tv, folder)
    tv.delete_table("out") if whole_table else tv.delete_instance("out", folder.name)
    assert (tv.verify(), holding(tv.path, "SWORDFISH")) == ([], [])
    assert len(list(tv.path.rglob(f"{folder.name}/builders/loud.yaml"))) == 1


def failed_after_one_call(tv):
    write_docs(tv, {1: "swordfish", 2: "two"})
    module(tv, CODE)
    with pytest.raises(ExecutionError):
        execute(tv, "out", a=PAGE, b=column("loud", "flaky"))


def test_gc_keeps_paid_results_that_no_instance_uses(tv, calls):
    failed_after_one_call(tv)
    (orphan := tv.path / "metadata/objects" / ("0" * 64)).write_text("12345")
    assert (tv.gc(dry_run=True).bytes, orphan.exists()) == (5, True)
    freed = tv.gc()
    assert (freed.files, freed.bytes, freed.calls, orphan.exists()) == (1, 5, 0, False)
    calls.take()
    flag("calls.jsonl.mended").touch()
    tv.execute_instance("out")
    assert (calls.take(), tv.verify()) == (["two"], [])


def test_gc_erases_unused_results_when_asked_and_a_dry_run_says_how_much(tv):
    failed_after_one_call(tv)
    before = {path: path.read_bytes() for path in tv.path.rglob("*") if path.is_file()}
    expected = tv.gc(dry_run=True, unused_calls=True)
    assert {path: path.read_bytes() for path in tv.path.rglob("*") if path.is_file()} == before
    assert tv.gc(unused_calls=True) == expected
    assert expected.files >= 2 and expected.calls >= 4
    assert (holding(tv.path, "SWORDFISH"), tv.verify()) == ([], [])


def test_gc_never_touches_what_an_instance_or_a_paused_run_uses(tv, calls):
    prepare(tv)
    execute(tv, "other", loud=column("loud", "shout", {"text": "x<<self.index>>"}))
    process_id = tv.pause_process(start(tv, calls))
    assert tv.gc(unused_calls=True).calls == 0
    calls.take()
    tv.resume_process(process_id)
    tv.execute_instance("other")
    assert (cells(tv, "out")["loud"], calls.take()) == (LOUD, TEXTS[4:])


def test_deleting_an_instance_removes_what_only_it_used(tv, calls):
    module(tv, CODE)
    for texts in ({1: "swordfish", 2: "kept"}, {2: "kept"}):
        write_docs(tv, texts)
        execute(tv, "out", loud=SHOUT, page=PAGE)
    first = tv.get_table_instances("out")[0]
    assert len(holding(tv.path, "SWORDFISH")) >= 3
    tv.delete_instance("out", first)
    assert holding(tv.path, "SWORDFISH") == []
    calls.take()
    write_docs(tv, {1: "swordfish", 2: "kept"})
    tv.create_instance("out", origin_id=first)
    tv.execute_instance("out")
    assert (calls.take(), tv.verify()) == (["swordfish"] * 2, [])


def test_deleting_tables_removes_their_data_and_keeps_their_history(tv, tmp_path):
    (folder := tmp_path / "stories").mkdir()
    (folder / "a.txt").write_text("swordfish")
    tv.ingest("stories", folder)
    filled(tv)
    module(tv, CODE.replace("upper()", "upper() + '!'"))
    tv.preview("out")
    tv.correct("out", 1, "loud", "SWORDFISH by hand")
    instance = tv.get_table_instances("out")[0]
    for table in tv.get_tables():
        tv.delete_table(table)
    assert holding(tv.path, "SWORDFISH") == holding(tv.path, "swordfish") == []
    assert set(tv.get_builders("out", instance)) == {"index", "loud", "page"}
    assert tv.verify() == []


def test_a_shared_result_goes_with_the_last_table_that_uses_it(tv, calls):
    write_docs(tv, {1: "swordfish"})
    module(tv, CODE)
    for table in ("first", "second"):
        execute(tv, table, loud=column("loud", "shout", cache="shared"))
    tv.delete_table("first")
    write_docs(tv, {1: "swordfish", 2: "two"})
    tv.execute_instance("second")
    assert calls.all() == ["swordfish", "two"]
    tv.delete_table("second")
    assert holding(tv.path, "SWORDFISH") == []


def test_erasing_waits_for_an_unfinished_run_that_may_reuse_the_calls(tv, calls):
    prepare(tv)
    write_docs(tv, {1: "swordfish"})
    tv.execute_instance("out")
    write_docs(tv, len(TEXTS))
    process_id = tv.pause_process(start(tv, calls))
    tv.delete_instance("out", tv.get_table_instances("out")[0])
    tv.resume_process(process_id)
    assert (cells(tv, "out")["loud"], holding(tv.path, "SWORDFISH"), tv.verify()) == (LOUD, [], [])


def zero_the_middle(path):
    data = path.read_bytes()
    path.write_bytes(data[:12288] + bytes(len(data) - 12288))


@pytest.mark.parametrize(
    "damage", [Path.unlink, overwrite, lambda path: path.write_bytes(b""), zero_the_middle]
)
def test_a_lost_or_damaged_catalog_is_rebuilt_on_opening(tv, calls, damage):
    prepare(tv)
    execute(tv, "old", loud=column("loud", "shout", {"text": "x<<self.index>>"}))
    tv.correct("old", 1, "loud", "fixed")
    tv.delete_instance("old", tv.get_table_instances("old")[0])
    tv.rename_table("old", "new")
    write_docs(tv, 1, "gone")
    tv.delete_table("gone")
    process_id = tv.pause_process(start(tv, calls))
    before = state(tv)
    if damage is Path.unlink:
        close_catalog(tv)
    damage(tv.path / CATALOG)
    reopened = TableVault(tv.path, "bob")
    assert (state(reopened), reopened.verify()) == (before, [])
    with pytest.raises(LockError):
        reopened.delete_table("docs")
    calls.take()
    reopened.resume_process(process_id)
    reopened.execute_instance("old")
    assert (calls.take(), cells(reopened, "new")["loud"][1]) == (TEXTS[4:], "fixed")


def test_a_catalog_damaged_while_open_says_how_to_rebuild_it(tv):
    filled(tv)
    before = state(tv)
    overwrite(tv.path / CATALOG)
    with pytest.raises(FormatError, match="rebuild_catalog"):
        tv.get_tables()
    assert "catalog is damaged" in tv.verify()[0]
    tv.rebuild_catalog()
    assert (state(tv), tv.verify()) == (before, [])


def test_a_rebuild_goes_on_past_damaged_files_and_verify_names_them(tv):
    filled(tv)
    damaged = [next(tv.path.glob("metadata/calls/*")), next(tv.path.glob("tables/out/*/description.yaml"))]
    for path in damaged:
        overwrite(path)
    with open(tv.path / LOG, "a") as log:
        log.write('{"time":"torn')
    close_catalog(tv)
    (tv.path / CATALOG).unlink()
    reopened = TableVault(tv.path, "bob")
    assert cells(reopened, "docs")["text"] == ["swordfish"]
    assert named(reopened, damaged[0]) and named(reopened, damaged[1].parent)
    assert len(named(reopened, tv.path / LOG)) == 1


def test_a_rebuild_keeps_the_newest_answer_the_newest(tv):
    write_docs(tv, 2)
    module(tv, "import uuid\ndef sample(text):\n    return uuid.uuid4().hex")
    execute(tv, "out", answer=column("answer", "sample"))
    forced = execute(tv, "out", {"force_execute": True}, answer=column("answer", "sample"))
    tv.rebuild_catalog()
    write_docs(tv, 3)
    draft(tv, "out", answer=column("answer", "sample"))
    tv.execute_instance("out")
    assert cells(tv, "out")["answer"][:2] == forced["answer"]


def test_a_rebuild_remembers_what_is_still_to_be_erased(tv, calls):
    prepare(tv)
    write_docs(tv, {1: "swordfish"})
    tv.execute_instance("out")
    write_docs(tv, len(TEXTS))
    process_id = tv.pause_process(start(tv, calls))
    tv.delete_instance("out", tv.get_table_instances("out")[0])
    tv.rebuild_catalog()
    tv.stop_process(process_id)
    assert holding(tv.path, "SWORDFISH") == []


@pytest.mark.parametrize("number", [1, 2])
def test_verify_sees_an_edited_correction(tv, number):
    write_docs(tv, 2)
    module(tv, "def shout(text): return text.upper()")
    execute(tv, "loud", loud=column("loud", "shout"))
    for key in (0, 1):
        tv.correct("loud", key, "loud", "right")
    assert tv.verify() == []
    path = tv.path / "tables" / "loud" / "corrections" / f"{number:06}.jsonl"
    path.write_text(path.read_text().replace("right", "wrong"))
    assert tv.verify() == ["tables/loud/corrections: is damaged: its files do not match their checksum"]


def test_lost_call_records_are_named_and_can_be_made_again(tv):
    filled(tv)
    for path in (tv.path / "metadata" / "calls").iterdir():
        path.unlink()
    write_docs(tv, {1: "swordfish", 2: "cod"})
    with pytest.raises(StorageError, match=r"a file is missing .* verify\(\)"):
        tv.execute_instance("out")
    tv.rebuild_catalog()
    tv.execute_instance("out")
    assert cells(tv, "out")["loud"] == ["SWORDFISH", "COD"]
