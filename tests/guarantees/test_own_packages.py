"""An edit to the user's own package, which a vault module imports, is seen."""

import importlib
import shutil
import sys

import pytest
from support import cells, column, execute, module, write_docs

from tablevault import TableVault
from tablevault.builders import builder

WORK = """
from mylib import clean
from mylib import other

def f(text):
    return clean(note(text))

def g(text):
    return note(text)
"""


@pytest.fixture
def edit(tv, tmp_path, monkeypatch):
    (package := tmp_path / "src" / "mylib").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path / "src")

    def edit(word, name="words.py"):
        (package / name).write_text(f"WORD = {word!r}\n" if word.isalpha() else word)

    edit("from .words import WORD\nother = 1\ndef clean(text):\n    return f'{WORD} {text}'\n", "__init__.py")
    edit("old")
    write_docs(tv, 1)
    module(tv, WORK)
    yield edit
    for name in [name for name in sys.modules if name.startswith("mylib")]:
        del sys.modules[name]


def stale(tv):
    return tv.status().set_index("table")["reason"]["out"]


def test_an_edit_makes_the_table_stale_also_in_the_process_that_imported_it(tv, edit, calls):
    assert execute(tv, "out", x=column("x", "f"), y=column("y", "g"))["x"] == ["old text 0"]
    calls.take()
    edit("new")
    assert stale(tv) == "mylib or support, which work.f imports, has changed"
    assert "which its code imports, changed" in tv.plan("out").builders[0].reason
    tv.refresh()
    assert (cells(tv, "out")["x"], len(calls.take()), stale(tv)) == (["new text 0"], 1, "")
    edit("old")
    tv.refresh()
    assert (cells(tv, "out")["x"], calls.take()) == (["old text 0"], [])


def test_comments_and_modules_that_it_never_imports_do_not_count(tv, edit, calls):
    execute(tv, "out", x=column("x", "f"))
    edit("# a remark\nWORD  =  'old'\n")
    edit("unrelated", "unused.py")
    assert stale(tv) == "" and tv.refresh() == []


@pytest.mark.parametrize("change", ["new", "def clean(text): return 'new ' + text"])
def test_an_edit_after_the_user_imported_it_is_not_recorded_as_the_old_code(tv, edit, calls, change):
    importlib.import_module("mylib")
    edit(change, "words.py") if change.isalpha() else edit(f"other = 1\n{change}\n", "__init__.py")
    assert execute(tv, "out", x=column("x", "f"))["x"] == ["new text 0"]


def test_status_finds_the_package_where_it_cannot_be_imported_and_in_a_copy(
    tv, edit, calls, tmp_path_factory
):
    execute(tv, "out", x=column("x", "f"))
    sys.path.pop(0)
    del sys.modules["mylib"], sys.modules["mylib.words"]
    copy = shutil.copytree(tv.path.parent, tmp_path_factory.mktemp("copy") / "project")
    (copy / "src/mylib/words.py").write_text("WORD = 'new'")
    assert stale(tv) == "" and "has changed" in stale(TableVault(copy / "vault", "bob"))


@pytest.mark.parametrize("first", ["refresh", "execute_instance"])
def test_calls_that_recorded_no_package_are_reused_until_it_changes(tv, edit, calls, monkeypatch, first):
    with monkeypatch.context() as first_release:
        first_release.setattr(builder, "find_own_packages", lambda imports: None)
        execute(tv, "out", x=column("x", "f"))
    calls.take()
    getattr(tv, first)("out")
    assert (stale(tv), calls.take()) == ("", [])
    edit("new")
    assert stale(tv)
    tv.refresh()
    assert (cells(tv, "out")["x"], len(calls.take())) == (["new text 0"], 1)
