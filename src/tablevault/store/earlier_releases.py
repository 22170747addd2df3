"""What is needed only to open the vaults of release 0.1. `builders/earlier_releases.py` has its readers.

That release stored some facts only as English text, so this is the one place that parses our own
messages. The wordings here are that release's, and stay as they are when today's messages change.
"""

import re
from contextlib import suppress
from pathlib import Path

from tablevault.store import disk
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


def first_seen(note: Path, digest: str, *, remember: bool) -> str:
    """The digest of a user's own packages when they were first seen, which is kept in the file `note`.

    The first release recorded nothing of them, so its calls and instances count as made with these.
    """
    with suppress(FileNotFoundError):
        return note.read_text("ascii", errors="replace")
    if remember:
        disk.write(note, digest.encode())
    return digest
