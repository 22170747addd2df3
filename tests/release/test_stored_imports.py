"""Modules that `call()` stored in users' vaults import these paths, so they stay, and so do the captures."""

import inspect
from graphlib import TopologicalSorter

import grimp
from support import cells, column, execute, module, write_docs

import tablevault
from tablevault import TableVault, call, plugins
from tablevault.builders.functions.documents import split_text
from tablevault.builders.functions.registry import BUILT_INS
from tablevault.builders.python.capture.sources import find_export
from tablevault.builders.python.fingerprint import fingerprint
from tablevault.plugins import CallError, record_detail, wait
from tablevault.reads.api import Reads

FIRST_RELEASE = """\
from tablevault.builders.context import CallError, record_detail, wait
from tablevault.builders.functions.documents import split_text


def patient(text):
    wait(0)
    record_detail(length=len(text))
    if not text:
        raise CallError("no text")
    return split_text(text, 4)[0]
"""
FINGERPRINT = "6c7d3998df592a727fa8ad03bb4d23c89d25de628664605c6e61f4f85b48bc6f"


def patient(text):
    wait(0)
    record_detail(length=len(text))
    if not text:
        raise CallError("no text")
    return split_text(text, 4)[0]


def test_an_unchanged_script_is_captured_as_the_first_release_did():
    source = call(patient).function.source
    assert source.partition("\n\n# Copied in part")[0] == FIRST_RELEASE  # the comment is in no fingerprint
    assert fingerprint({"work": source}, "work", "patient").digest == FINGERPRINT


def test_a_stored_module_runs_and_is_reused_by_the_same_script(tv):
    write_docs(tv, 2)
    module(tv, FIRST_RELEASE)
    assert execute(tv, "made", out=column("out", "patient"))["out"] == ["text", "text"]
    done = tv.build("made", rows="docs", columns={"out": call(patient, text="<<docs.text[self.key]>>")})
    assert tv.get_process(done).computed == 0 and cells(tv, "made")["out"] == ["text", "text"]


def test_every_public_object_is_captured_under_its_released_path():
    paths = {name: find_export(getattr(plugins, name), name).module for name in plugins.__all__}
    assert paths == {
        **dict.fromkeys(("CallError", "record_detail", "wait"), "tablevault.builders.context"),
        **dict.fromkeys(
            ("BuilderSpec", "Estimate", "FieldError", "RemoteWork", "Setup"), "tablevault.builders.spec"
        ),
        "report_usage": "tablevault",
        "estimate": "tablevault.models.ask",
    }
    assert {find_export(getattr(tablevault, name), name).module for name in tablevault.__all__} == {
        "tablevault"
    }
    for name, functions in BUILT_INS.items():
        for each in functions.values():
            function = inspect.unwrap(each.load("."))
            assert find_export(function, each.name).module == f"tablevault.builders.functions.{name}"


def test_every_read_is_declared_once():
    reads = {name for name in vars(Reads) if not name.startswith("_")}
    assert "get_dataframe" in reads and reads.isdisjoint(vars(TableVault))


def test_no_module_imports_itself_in_a_circle():
    graph = grimp.build_graph("tablevault", cache_dir=None)
    modules = graph.modules - {"tablevault"}  # it only names the public objects, and loads them on first use
    links = {name: graph.find_modules_directly_imported_by(name) for name in modules}
    assert len(list(TopologicalSorter(links).static_order())) > 200
