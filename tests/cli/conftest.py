import contextlib
import io
import json
import os
import re
import struct
import subprocess
import sys
import threading
from dataclasses import dataclass

import pytest
from support import wait_until

from tablevault.cli.main import main


@dataclass
class Outcome:
    code: int
    out: str
    err: str


class Shell:
    """Runs commands in this process, with pipes for their streams."""

    def __init__(self, capsys, monkeypatch):
        self._capsys, self._monkeypatch = capsys, monkeypatch

    def attempt(self, *arguments, stdin=""):
        self._monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        with pytest.raises(SystemExit) as ended:
            main([str(each) for each in arguments])
        return Outcome(ended.value.code, *self._capsys.readouterr())

    def __call__(self, *arguments, stdin=""):
        """What a command that must succeed in silence on stderr has printed."""
        outcome = self.attempt(*arguments, stdin=stdin)
        assert (outcome.code, outcome.err) == (0, "")
        return outcome.out

    def json(self, *arguments):
        return json.loads(self(*arguments, "--json"))

    def error(self, *arguments, code=1, stdin=""):
        outcome = self.attempt(*arguments, stdin=stdin)
        assert (outcome.code, outcome.out) == (code, "")
        assert "Traceback" not in outcome.err and "unexpected" not in outcome.err
        return outcome.err


class Terminal:
    """One command in a process of its own, on a pseudo-terminal."""

    def __init__(self, arguments, columns):
        fcntl, pty, termios = (
            pytest.importorskip(name, reason="Windows has no pseudo-terminals")
            for name in ("fcntl", "pty", "termios")
        )
        self._keyboard, screen = pty.openpty()
        fcntl.ioctl(screen, termios.TIOCSWINSZ, struct.pack("HHHH", 40, columns, 0, 0))
        self.process = subprocess.Popen(
            [sys.executable, "-m", "tablevault", *map(str, arguments)],
            stdin=screen,
            stdout=screen,
            stderr=screen,
            env={**os.environ, "TERM": "xterm", "COLUMNS": str(columns)},
        )
        os.close(screen)
        self.raw = b""
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with contextlib.suppress(OSError):  # how Linux says that the other end has closed
            while data := os.read(self._keyboard, 65536):
                self.raw += data

    @property
    def text(self):
        return re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", self.raw.decode(errors="replace")).replace("\r\n", "\n")

    def expect(self, pattern):
        return wait_until(lambda: re.search(pattern, self.text))

    def type(self, text):
        os.write(self._keyboard, text.encode())

    def finish(self):
        code = self.process.wait(60)
        self._reader.join(60)
        return code

    def close(self):
        self.process.kill()
        self.finish()
        os.close(self._keyboard)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    """So the `tv` fixture's vault is the default one, ./vault."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TABLEVAULT_AUTHOR", "alice")


@pytest.fixture
def cli(capsys, monkeypatch):
    return Shell(capsys, monkeypatch)


@pytest.fixture
def terminal():
    with contextlib.ExitStack() as cleanup:
        yield lambda *arguments, columns=80: cleanup.enter_context(
            contextlib.closing(Terminal(arguments, columns))
        )
