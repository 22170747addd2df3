"""A table built with `call()` follows the user's own package, from which its function was copied."""

import runpy
import shutil
import sys

import pytest
from support import cells, write_docs

from tablevault import BuilderError, TableVault
from tablevault.builders.python.capture import function

PACKAGE = """
import functools
from .words import WORD
SETTINGS = {}
def clean(t): return WORD + SETTINGS.get('end', '')
def unrelated(): return 1
def start(end): SETTINGS['end'] = end
def make(): return lambda t: WORD
def loud(g): return functools.wraps(g)(lambda t: g(t) + WORD)
class Base: word = WORD
def build(tv, call):
    def f(t): return WORD
    tv.build("out", rows="docs", columns={"x": call(f, t="<<docs.text[self.key]>>")})
"""
BUILD = 'tv.build("out", rows="docs", columns={"x": call(f, t="<<docs.text[self.key]>>")})'
CLEAN = "from mylib import clean\ndef f(t): return clean(t)"
FOLLOWED = {
    "function": CLEAN,
    "renamed": "from mylib import clean as tidy\ndef f(t): return tidy(t)",
    "module": "import mylib\ndef f(t): return mylib.clean(t)[:0] + mylib.WORD",
    "import inside": "def f(t):\n from mylib.words import WORD\n return WORD",
    "constant": "from mylib import WORD, clean\ndef f(t): return clean(t) and WORD",
    "star": "from mylib import *\ndef f(t): return WORD",
    "given directly": "from mylib import clean as f",
    "decorator": "from mylib import loud\n@loud\ndef f(t): return ''",
    "base class": "import mylib\nclass C(mylib.Base): pass\ndef f(t): return C.word",
    "script's constant": "from mylib import clean\nN = 1\ndef f(t): return clean(t) * N",
}
NEED_THE_SCRIPT = {
    "set": "import mylib\nmylib.SETTINGS['end'] = '!'\ndef f(t): return mylib.clean(t)",
    "set by a call": "import mylib\nmylib.start('!')\ndef f(t): return mylib.clean(t)",
    "computed": "import mylib\nA = mylib.clean('')\nB = A + '!'\ndef f(t): return B",
    "default": "import mylib\ndef f(t, a=mylib.clean('')): return a",
    "class attribute": "import mylib\nclass C: a = mylib.clean('')\ndef f(t): return C.a",
    "closure": "from mylib import make\nf = make()",
}


class Project:
    def __init__(self, tv, folder):
        self.tv, self.folder = tv, folder
        (folder / "src/mylib").mkdir(parents=True)
        self.edit("old")

    def edit(self, word, package=PACKAGE):
        (self.folder / "src/mylib/words.py").write_text(f"WORD = {word!r}")
        (self.folder / "src/mylib/__init__.py").write_text(package)

    def run(self, script, build=BUILD):
        (self.folder / "job.py").write_text(f"from tablevault import call\n{script}\n{build}\n")
        runpy.run_path(str(self.folder / "job.py"), {"tv": self.tv}, "__main__")

    def state(self):
        """The cell, why its table is stale, and the number of calls so far."""
        calls = self.tv.get_dataframe("_calls")
        reason = self.tv.status().set_index("table")["reason"]["out"]
        return cells(self.tv, "out")["x"][0], reason, int((calls["builder"] == "x").sum())


def forget_package():
    for name in ("mylib", "mylib.words"):
        sys.modules.pop(name, None)


@pytest.fixture
def project(tv, tmp_path, monkeypatch):
    write_docs(tv, 1)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    made = Project(tv, tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "src")
    yield made
    forget_package()


@pytest.mark.parametrize("script", FOLLOWED.values(), ids=FOLLOWED)
def test_refresh_copies_an_edited_package_again_as_the_script_would(tv, project, script):
    project.run(script)
    project.edit("new")
    assert project.state()[1].startswith("mylib, which ")
    tv.refresh()
    assert project.state() == ("new", "", 2)
    forget_package()
    project.run(script)
    assert project.state() == ("new", "", 2)


def test_a_function_of_the_package_that_builds_is_followed_too(tv, project):
    project.run("import mylib", "mylib.build(tv, call)")
    project.edit("new")
    assert tv.plan("out").calls == 1
    tv.refresh()
    assert project.state() == ("new", "", 2)


def test_an_edit_to_what_the_function_does_not_reach_costs_no_call(tv, project):
    project.run(CLEAN)
    project.edit("old", PACKAGE.replace("return 1", "return 2"))
    tv.refresh()
    assert project.state() == ("old", "", 1)


@pytest.mark.parametrize("script", NEED_THE_SCRIPT.values(), ids=NEED_THE_SCRIPT)
def test_refresh_asks_for_the_script_if_that_set_or_computed_a_value(tv, project, script):
    project.run(script)
    assert project.state()[1] == ""
    project.edit("new")
    with pytest.raises(BuilderError, match=r"mylib has changed.*Run that script again"):
        tv.refresh()
    forget_package()
    project.run(script)
    cell, reason, calls = project.state()
    assert (cell[:3], reason, calls) == ("new", "", 2)


def test_a_build_with_the_package_as_it_was_before_an_edit_is_stale(tv, project):
    project.run(CLEAN)
    project.edit("new")
    project.run(CLEAN)
    assert "has changed" in project.state()[1]
    tv.refresh()
    assert project.state() == ("new", "", 2)


def test_calls_recorded_with_no_note_of_the_package_are_reused(tv, project, monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(function, "origin_of", lambda *arguments: None)
        project.run(CLEAN)
    project.run(CLEAN)
    assert project.state() == ("old", "", 1)
    project.edit("new")
    assert "has changed" in project.state()[1]


def test_a_copied_project_follows_its_own_package_and_a_vault_alone_needs_none(tv, project, tmp_path_factory):
    project.run(CLEAN)
    forget_package()
    sys.path.pop(0)
    copy = shutil.copytree(project.folder, tmp_path_factory.mktemp("copy") / "project")
    (copy / "src/mylib/words.py").write_text("WORD = 'new'")
    theirs = TableVault(copy / "vault", "bob")
    theirs.refresh()
    assert cells(theirs, "out")["x"] == ["new"]
    shutil.rmtree(project.folder / "src")
    write_docs(tv, 2)
    tv.refresh()
    assert cells(tv, "out")["x"] == ["old", "old"]
