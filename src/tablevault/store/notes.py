"""The notes that an execution leaves on its instance."""

from enum import StrEnum

from tablevault.errors import counted
from tablevault.values.records import Record


class NoteKind(StrEnum):
    """The values are stored, so they never change."""

    CELLS = "cells"
    """About the cells that a builder made. It holds for as long as they are reused."""
    LEFT_OUT = "left out"
    """As `CELLS`, and the instance is stale: rows are missing, because their source cells failed."""
    LAPSED = "lapsed"
    """Some corrections no longer apply."""
    ORPHANED = "orphaned"
    """Some corrections have lost their column."""
    CONFLICT = "conflict"
    """Two vaults changed the same rows or builders, and it has those that were pushed first."""
    RUN = "run"
    """About this execution alone."""


class Note(Record, frozen=True):
    kind: NoteKind
    text: str
    builder: str | None = None

    def __str__(self) -> str:
        return f"{self.builder}: {self.text}" if self.builder else self.text


def lapse_note(builder: str, count: int) -> Note:
    effect = "it no longer applies" if count == 1 else "they no longer apply"
    cause = f"the cells that {'it was' if count == 1 else 'they were'} based on have changed"
    return Note(NoteKind.LAPSED, f"{counted(count, 'correction')} lapsed: {effect}, because {cause}", builder)


def waiting_note(operation_id: str) -> str:
    return f"waiting for {operation_id}, which is making the same calls"
