"""Captures in real interpreters, from each place where people type code."""

import json
import os
import subprocess
import sys

import pytest

from tablevault.builders.python.loader import ModuleLoader

DEFINITIONS = """\
import re, dataclasses, functools
WORDS = {"b", "a", "c"}
@dataclasses.dataclass
class Count:
    n: int = 1

@functools.cache
def split(text):
    return re.split(" ", text)

def f(text):
    # known words only
    return Count().n + len(WORDS.intersection(split(text)))

"""
SAVE = """\
from tablevault.builders.python.capture.function import capture
_ = open("captured.py", "w").write(capture(f).source)
"""
NOTEBOOK = """\
import json, sys
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
for cell in json.loads(sys.argv[1]):
    shell.run_cell(cell, store_history=True)
"""


@pytest.fixture
def python(tmp_path):
    def python(*arguments, **options):
        (tmp_path / "captured.py").unlink(missing_ok=True)
        return subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env={**os.environ, "HOME": str(tmp_path), "IPYTHONDIR": str(tmp_path), "PYTHON_BASIC_REPL": "1"},
            capture_output=True,
            text=True,
            timeout=60,
            **options,
        )

    return python


def saved(tmp_path, done, expected=3):
    assert (tmp_path / "captured.py").exists(), done.stdout + done.stderr
    source = (tmp_path / "captured.py").read_text()
    assert "# known words only" in source, done.stdout + done.stderr
    loader = ModuleLoader({"m": source})
    assert loader.function("m", "f")("a b z") == expected
    loader.close()
    return source


def test_a_script_a_command_and_redirected_input_give_one_text(python, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(DEFINITIONS + SAVE)
    expected = saved(tmp_path, python("script.py"))
    assert saved(tmp_path, python("-c", DEFINITIONS + SAVE, "argument")) == expected
    if hasattr(os, "pread"):
        with script.open() as stream:
            assert saved(tmp_path, python("-", stdin=stream)) == expected


def test_a_piped_program_gets_a_clear_error(python):
    assert (
        "Python kept no source for it (<stdin>). Define it in a file"
        in python(input=DEFINITIONS + SAVE).stderr
    )


def test_the_prompt_uses_the_definition_that_is_live(python, tmp_path):
    pytest.importorskip("readline")
    pty = pytest.importorskip("pty")
    typed = (
        "def f(text):\n    return 0\n\n" + DEFINITIONS + "def f(text):\n    return (]\n\n" + SAVE + "exit()\n"
    )
    keyboard, terminal = pty.openpty()
    os.write(keyboard, typed.encode())
    try:
        # Python keeps a history only when it also writes to a terminal.
        done = subprocess.Popen(
            [sys.executable, "-q"],
            cwd=tmp_path,
            env={**os.environ, "HOME": str(tmp_path), "PYTHON_BASIC_REPL": "1", "TERM": "dumb"},
            stdin=terminal,
            stdout=terminal,
            stderr=subprocess.PIPE,
            text=True,
        )
        errors = done.communicate(timeout=60)[1]
    finally:
        done.kill()
        os.close(keyboard)
        os.close(terminal)
    assert "class Count" in saved(tmp_path, subprocess.CompletedProcess([], 0, "", errors))


def test_a_notebook_gives_one_text_whatever_else_was_run(python, tmp_path):
    def notebook(*cells, expected=3):
        return saved(tmp_path, python("-c", NOTEBOOK, json.dumps(cells)), expected)

    first = notebook(DEFINITIONS, SAVE)
    other = DEFINITIONS.replace("= 1", "= 5")
    edited = f"%env A=1\nimport asyncio\nawait asyncio.sleep(0)\n{DEFINITIONS}print(f('a'))"
    assert notebook(other, SAVE, edited, "1 / 0\n" + other, SAVE) == first
    assert notebook(DEFINITIONS, SAVE, other, SAVE, expected=7) != first


def test_a_library_changed_in_an_earlier_cell_is_refused(python, tmp_path):
    cells = ["import re as regex\nregex.split = regex.split", DEFINITIONS, SAVE]
    assert (
        "a library that your code changes with re.split" in python("-c", NOTEBOOK, json.dumps(cells)).stdout
    )
