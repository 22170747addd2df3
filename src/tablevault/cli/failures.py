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

from tablevault.errors import BudgetError, KeyLengthError, LockError, TableVaultError, TableVaultWarning
from tablevault.values.wording import one_line, visible

FAILED, BLOCKED, INTERRUPTED = 1, 3, 130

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
_FLAGS = {"instance_id": "--instance", "dtypes": "--dtype", "columns": "--column", "tables": "--table"}
_POSITIONAL = ("table", "key", "column", "value", "source", "name", "path", "file", "folder", "query")


def _print_error(text: str) -> None:
    print(visible(text), file=sys.stderr, flush=True)


def _hint(problem: Exception | str, options: Sequence[str]) -> str:
    """The commands and flags that correspond to the methods and arguments named in a message."""
    if isinstance(problem, BudgetError) and problem.process_id:
        return f"On the command line: tablevault resume {problem.process_id} --max-cost"
    message = str(problem)
    calls = list(dict.fromkeys(re.findall(rf'\b({"|".join(_METHODS)})\b(?:\("([\w-]+)")?', message)))
    commands = [f"tablevault {_METHODS[method]} {argument}".strip() for method, argument in calls]
    flags = []
    for word, equals in re.findall(r"\b(\w+)(=?)", message):
        if word in options and ("_" in word or equals) and word not in _POSITIONAL:
            flags.append(_FLAGS.get(word, f"--{word.replace('_', '-')}"))
    if "json_key" in options and isinstance(problem, KeyLengthError):
        flags.append("--json-key, with KEY as a JSON list")
    flags = list(dict.fromkeys(flags))
    return f"On the command line: {', '.join(commands + flags)}" if commands or flags else ""


@contextmanager
def command_errors(options: Sequence[str]) -> Iterator[None]:
    """Print one command's warnings and errors, and set its exit code. `options` are its parameter names."""

    def show_warning(message: Warning | str, *place: Any, **more: Any) -> None:
        text = " ".join(line.strip() for line in str(message).splitlines())
        _print_error(one_line(f"warning: {text} {_hint(text, options)}".strip()))

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", TableVaultWarning)
            warnings.showwarning = show_warning
            yield
        sys.stdout.flush()
    except TableVaultError as error:
        if os.environ.get("TABLEVAULT_DEBUG"):
            raise
        _print_error(f"error: {error}\n{_hint(error, options)}".strip())
        raise typer.Exit(BLOCKED if isinstance(error, BudgetError | LockError) else FAILED) from None
    except KeyboardInterrupt:
        _print_error("Interrupted. Any finished calls are kept, and the same command continues from them.")
        raise typer.Exit(INTERRUPTED) from None


@contextmanager
def unexpected_errors() -> Iterator[None]:
    """Print any other exception as a short message, so that the program never ends in a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except Exception as error:
        if os.environ.get("TABLEVAULT_DEBUG"):
            raise
        if isinstance(error, OSError):
            _print_error(f"error: {error.strerror or error}{f': {error.filename}' if error.filename else ''}")
        else:
            _print_error(
                f"error: unexpected {type(error).__name__}: {error}\nTABLEVAULT_DEBUG=1 shows where."
            )
        sys.exit(FAILED)
