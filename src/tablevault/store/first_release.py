"""Recover what the first release stored only as English text.

This is the one place that parses our own messages. The wordings here are that release's, and stay
as they are when today's messages change.
"""

import re

from tablevault.store.notes import Note, NoteKind
from tablevault.values.plain import FailureKind

_BUILDER_NOTE = re.compile(r"([\w-]+): (.*)", re.S)
_LAPSED = re.compile(r"[\d,]+ corrections? lapsed, ")


def failure_kind(cause: str) -> FailureKind:
    if cause.startswith("it reads the failed cell "):
        return FailureKind.WAITING if cause.endswith(": not made yet") else FailureKind.INHERITED
    return FailureKind.NOT_MADE if cause == "not made yet" else FailureKind.ERROR


def note(text: str) -> Note:
    if (found := _BUILDER_NOTE.fullmatch(text)) is None:
        return Note(NoteKind.RUN, text)
    return Note(NoteKind.LAPSED if _LAPSED.match(found[2]) else NoteKind.CELLS, found[2], found[1])
