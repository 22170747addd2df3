"""Lists the texts in which a function or class may have been defined. The caller verifies each."""

import ast
import linecache
import os
import re
import sys
import tokenize
from collections.abc import Iterator
from contextlib import suppress

_HISTORY_LINES = 5000
_MAY_DEFINE = re.compile(r"@|(async\s+)?def\s|class\s|\S.*\blambda\b")


def candidate_texts(file: str | None, namespace: dict[str, object]) -> Iterator[str]:
    """The likeliest first: the file as it is now, then as it was cached, then what was typed."""
    if file:
        with suppress(OSError, SyntaxError, ValueError), tokenize.open(file) as stream:
            yield stream.read()
        yield "".join(linecache.getlines(file, namespace))
    if file and os.path.isfile(file) and namespace.get("__name__") != "__main__":
        return
    yield from _cells()
    yield from _command()
    yield from _history()


def _cells() -> Iterator[str]:
    """IPython, and the REPL from Python 3.13, register each input with `linecache`."""
    entries = [*linecache.cache.items(), *getattr(linecache, "_interactive_cache", {}).items()]
    for key, entry in reversed(entries):
        # The module loader's entries have keys of their own type, and hold earlier copies.
        if type(key) in (str, tuple) and len(entry) == 4 and entry[1] is None:
            yield "".join(entry[2])


def _command() -> Iterator[str]:
    """The program of `python -c`, or of `python < file`. A pipe cannot be read twice."""
    position = len(sys.orig_argv) - len(sys.argv)
    if sys.argv[:1] == ["-c"] and position > 0:
        yield sys.orig_argv[position]
    elif sys.argv[:1] in (["-"], [""]) and hasattr(os, "pread"):
        with suppress(OSError, ValueError):
            yield os.pread(0, os.fstat(0).st_size, 0).decode()


def _history() -> Iterator[str]:
    """The statements typed at the prompt, newest first. The history does not mark where one ends."""
    readline = sys.modules.get("readline")
    if readline is None:
        return
    length = readline.get_current_history_length()
    items = (readline.get_history_item(index + 1) for index in range(max(0, length - _HISTORY_LINES), length))
    lines = "\n".join(item or "" for item in items).split("\n")
    starts = [index for index, line in enumerate(lines) if line[:1].strip()]
    ends = [*starts[1:], len(lines)]
    for position, start in reversed(list(enumerate(starts))):
        if not _MAY_DEFINE.match(lines[start]) or (start and lines[start - 1].startswith("@")):
            continue
        for end in ends[position : position + 100]:
            text = "\n".join(lines[start:end]) + "\n"
            with suppress(SyntaxError, ValueError):
                ast.parse(text)
                yield text
                break
