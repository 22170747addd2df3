"""What Windows and macOS need, checked on any system: names, paths, encodings and printed forms."""

import ast
import io
import json
import os
import re
import sys
from pathlib import Path

import pytest
from support import cells, column, draft, execute, module, write_docs

import tablevault
from tablevault import ArgumentError, TableVault
from tablevault.cli.main import main
from tablevault.values.file_names import escaped, unescaped

ESCAPES = {
    "what?.txt": "what~3F~.txt",
    "aux.txt": "au~78~.txt",
    "COM1 .tar.gz": "COM~31~ .tar.gz",
    "nul/a.": "nu~6C~/a~2E~",
    "10:30 a\\b.txt": "10~3A~30 a~5C~b.txt",
    "auxiliary é.txt": "auxiliary é.txt",
    "a%3Fb~41~.txt": "a%3Fb~41~.txt",
}
LONG = ":" * 200 + ".txt"
pytestmark = pytest.mark.filterwarnings("ignore::tablevault.errors.TableVaultWarning")  # some have no text
needs_such_names = pytest.mark.skipif(os.name == "nt", reason="Windows cannot hold the files to ingest")


def names_in(folder):
    return {path.name for path in Path(folder).rglob("*")}


@pytest.fixture
def awkward(tmp_path):
    for name in (*ESCAPES, LONG):
        (path := tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(name.encode())
    return tmp_path / "in"


@pytest.mark.parametrize(("name", "file"), ESCAPES.items())
def test_an_artifacts_file_name_is_part_of_the_format(name, file):
    assert (escaped(name), unescaped(file)) == (file, name)


@needs_such_names
@pytest.mark.parametrize("is_shared", [False, True])
def test_an_artifact_keeps_its_name_and_its_file_gets_one_that_windows_can_hold(
    tv, awkward, tmp_path, request, is_shared
):
    if is_shared:
        request.getfixturevalue("tiny_parts")
    tv.ingest("docs", awkward)
    (awkward / "added?.txt").write_bytes(b"added?.txt")
    tv.refresh()
    tv.push(tmp_path / "remote")
    (bob := TableVault(tmp_path / "bob", author="bob")).pull(tmp_path / "remote")
    tv.export("docs", tmp_path / "out" / "docs.jsonl")
    for vault in (tv, bob):
        vault.gc()
        docs = cells(vault, "docs")
        assert [Path(path).read_text("utf-8") for path in docs["artifact_name"]] == docs["file_name"]
        assert vault.sql("select artifact_name from docs")["artifact_name"].tolist() == docs["file_name"]
        assert (vault.get_artifact_folder("docs") / "added~3F~.txt").is_file()
        assert vault.verify() == []
    for line in (tmp_path / "out" / "docs.jsonl").read_text("utf-8").splitlines():
        row = json.loads(line)
        assert (tmp_path / "out" / row["artifact_name"]).read_text("utf-8") == row["file_name"]
    for folder in (tv.path, bob.path, tmp_path / "out"):
        assert "what~3F~.txt" in (found := names_in(folder))
        assert not [name for name in found if escaped(name) != name]


@needs_such_names
def test_an_artifact_that_an_earlier_release_did_not_escape_is_read_reused_and_forgotten(
    tv, awkward, calls, monkeypatch
):
    module(tv, "def size(path): return len(open(note(path), 'rb').read())")
    size = column("size", "size", {"path": "<<docs.artifact_name[self.key]>>"})
    with monkeypatch.context() as earlier:
        for user in ("values.file_names", "store.workspace"):
            earlier.setattr(f"tablevault.{user}.escaped", lambda name: name)
        tv.ingest("docs", awkward)
        tv.build("sizes", rows="docs", columns={"size": size})
    assert "what?.txt" in names_in(tv.path) and len(calls.take()) == len(ESCAPES) + 1
    assert all(map(os.path.isfile, cells(tv, "docs")["artifact_name"])) and tv.verify() == []
    (awkward / "new.txt").write_bytes(b"new")
    tv.refresh()
    assert [Path(path).name for path in calls.take()] == ["new.txt"]
    tv.forget("docs", ["what?.txt"])
    assert names_in(tv.path).isdisjoint({"what?.txt", "what~3F~.txt"}) and tv.verify() == []


@needs_such_names
def test_an_escaped_path_that_is_written_back_is_the_same_artifact(tv, awkward):
    tv.ingest("docs", awkward, glob="what*")
    tv.create_table("copy")
    tv.create_instance("copy", external=True)
    tv.write_instance(tv.get_dataframe("docs"), "copy")
    assert tv.sql("select artifact_name from copy")["artifact_name"].tolist() == ["what?.txt"]


def test_a_name_that_differs_only_in_case_is_refused(tv, tmp_path):
    write_docs(tv, 1)
    module(tv, "", "util")
    draft(tv, "out", "short", loud=column("loud", "loud"))
    for refused, write in {
        'module "Util" .* "util"': lambda: module(tv, "x = 1", "Util"),
        'builder "Loud" .* "loud"': lambda: tv.create_builder_file("out", "Loud", "short"),
        'version "Short" .* "short"': lambda: tv.create_instance("out", "Short"),
        'version "SHORT" .* "short"': lambda: tv.build("out", rows="docs", version="SHORT"),
    }.items():
        with pytest.raises(ArgumentError, match=refused):
            write()
    assert names_in(tv.path / "code") == {"util.py"}
    assert names_in(tv.path / "tables" / "out" / "draft-short" / "builders") == {"index.yaml", "loud.yaml"}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux holds both files")
def test_modules_that_differ_only_in_case_already_can_be_edited(tv):
    for name in ("util", "Util"):
        (tv.path / "code" / f"{name}.py").touch()
    for name in ("util", "Util"):
        tv.create_code_module(name, text=f"{name} = 1")
        assert (tv.path / "code" / f"{name}.py").read_text("utf-8") == f"{name} = 1"


def test_the_vaults_own_paths_are_short(tv, tmp_path, tiny_parts, monkeypatch):
    """Windows refuses a path of 260 characters unless it is set up for longer ones."""
    linked, link = [], os.link
    monkeypatch.setattr(os, "link", lambda source, target: (linked.append(str(target)), link(source, target)))
    (tmp_path / "in").mkdir()
    for name in "abcde":
        (tmp_path / "in" / f"{name}.txt").write_bytes(name.encode())
        if name >= "d":
            tv.ingest("docs", tmp_path / "in")
    tv.push(tmp_path / "remote")
    paths = [*linked, *map(str, tv.path.rglob("*"))]
    assert max(len(path) for path in paths if path.startswith(str(tv.path))) <= len(str(tv.path)) + 120


def test_all_text_is_read_and_written_in_a_named_encoding():
    """The default is the system's, which on Windows is not UTF-8."""

    def takes_the_default(call):
        name = getattr(call.func, "attr", None) or getattr(call.func, "id", None)
        if any(each.arg == "encoding" for each in call.keywords):
            return False
        if name in ("read_text", "write_text"):
            return len(call.args) == (name == "write_text")
        if name == "open" and isinstance(call.func, ast.Name):
            return len(call.args) < 2 or "b" not in ast.unparse(call.args[1])
        return name == "TextIOWrapper" and len(call.args) < 2

    found = []
    for path in Path(tablevault.__file__).parent.rglob("*.py"):
        if re.search(r"(read_text|write_text|[ (]open|TextIOWrapper)\(", text := path.read_text("utf-8")):
            calls = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call))
            found += [f"{path.name}:{call.lineno}" for call in calls if takes_the_default(call)]
    assert found == []


@pytest.mark.parametrize(("encoding", "shown"), [("cp1252", "é\\u732b"), ("ascii", "\\xe9\\u732b")])
def test_printed_forms_survive_a_stream_that_is_not_utf8(tmp_path, monkeypatch, encoding, shown):
    tv = TableVault(tmp_path / "vault", author="é猫")
    write_docs(tv, {"é猫": "é猫😀"})
    module(tv, "def loud(text): return text.upper()")
    execute(tv, "out", loud=column("é猫", "loud"))
    process = tv.get_process(tv.correct("out", "é猫", "é猫", "é猫"))

    def printed(show):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), encoding))
            show()
        return stream.detach().getvalue().decode(encoding)

    def command(*words):
        with pytest.raises(SystemExit, match="0"):
            main(["--vault", str(tv.path), *words])

    results = [tv, process, tv.explain("out", "é猫", "é猫"), tv.lineage("out", "é猫"), tv.audit()]
    for result in [*results, tv.score("out")]:
        assert shown in printed(lambda result=result: print(result))
    for result in (tv.forget("docs", ["é猫"], dry_run=True), tv.lineage("out")):
        assert "`-- " in printed(lambda result=result: print(result))
    text = printed(lambda: command("explain", "out", "é猫", "é猫"))
    assert shown in text and "`-- " in text and "\\u25" not in text
    assert json.loads(printed(lambda: command("show", "docs", "--json")).encode(encoding)) == [
        {"id": "é猫", "text": "é猫😀"}
    ]
