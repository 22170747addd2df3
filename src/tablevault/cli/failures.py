"""Errors and warnings, as plain lines on stderr and an exit code."""

import io
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import typer

from tablevault.errors import BudgetError, LockError, TableVaultError, TableVaultWarning
from tablevault.text.escaping import one_line, visible

FAILED, HELD_UP, INTERRUPTED = 1, 3, 130

# The library's messages name its methods and keyword arguments.
_METHODS = {
    "resume_process": "resume",
    "stop_process": "stop",
    "wait_process": "wait",
    "create_instance": "create-instance",
    "create_table": "create-table",
    "create_builder_file": "create-builder-file",
    "create_code_module": "create-code-module",
    "write_instance": "write-instance",
}
_FLAGS = {"instance_id": "--instance", "dtypes": "--dtype", "columns": "--column"}
_POSITIONAL = ("table", "key", "column", "value", "source", "name", "path", "file", "folder", "query")


def tell(text: str) -> None:
    print(visible(text), file=sys.stderr, flush=True)


def _hint(message: str, options: Sequence[str]) -> str:
    """How to type what a message advises."""
    forms = [
        f"tablevault {_METHODS[method]} {argument}".strip()
        for method, argument in re.findall(rf'\b({"|".join(_METHODS)})\b(?:\("([\w-]+)")?', message)
    ]
    for word, equals in re.findall(r"\b(\w+)(=?)", message):
        if word in options and ("_" in word or equals) and word not in _POSITIONAL:
            forms.append(_FLAGS.get(word, f"--{word.replace('_', '-')}"))
    if "json_key" in options and re.search(r"the key of .* takes \d+ value", message):
        forms.append("--json-key, with KEY as a JSON list")
    listed = re.sub(r"(tablevault resume \S+), --", r"\1 --", ", ".join(dict.fromkeys(forms)))
    return f"On the command line: {listed}" if forms else ""


@contextmanager
def explaining(options: Sequence[str]) -> Iterator[None]:
    """Around one command, whose options have these names."""

    def show_warning(message: Warning | str, *place: Any, **more: Any) -> None:
        text = " ".join(line.strip() for line in str(message).splitlines())
        tell(one_line(f"warning: {text} {_hint(text, options)}".strip()))

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", TableVaultWarning)
            warnings.showwarning = show_warning
            yield
        sys.stdout.flush()
    except TableVaultError as error:
        if os.environ.get("TABLEVAULT_DEBUG"):
            raise
        tell(f"error: {error}\n{_hint(str(error), options)}".strip())
        raise typer.Exit(HELD_UP if isinstance(error, BudgetError | LockError) else FAILED) from None
    except KeyboardInterrupt:
        tell("Interrupted. Any finished calls are kept, and the same command goes on from them.")
        raise typer.Exit(INTERRUPTED) from None


@contextmanager
def reporting() -> Iterator[None]:
    """Around the whole program, so that nothing ends in a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except Exception as error:
        if os.environ.get("TABLEVAULT_DEBUG"):
            raise
        if isinstance(error, OSError):
            tell(f"error: {error.strerror or error}{f': {error.filename}' if error.filename else ''}")
        else:
            tell(f"error: unexpected {type(error).__name__}: {error}\nTABLEVAULT_DEBUG=1 shows where.")
        sys.exit(FAILED)
