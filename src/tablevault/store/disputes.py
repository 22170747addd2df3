"""Rows that two vaults both changed. Each is marked on its key, until someone writes or corrects it."""

from collections.abc import Iterable

from tablevault.errors import counted
from tablevault.store.column_writer import patched
from tablevault.store.columns import StoredColumn
from tablevault.store.instances import Instance
from tablevault.store.marks import Mark
from tablevault.store.notes import Note, NoteKind
from tablevault.store.objects import Objects
from tablevault.store.records import InstanceInfo
from tablevault.values.keys import key_at
from tablevault.values.text import shorten

_SHOWN = 5


def disputes(column: StoredColumn) -> dict[int, Mark]:
    facts = column.marks.all().items() if column.info.count("disputed") else ()
    return {row: fact for row, fact in facts if isinstance(fact, Mark) and fact.state == "disputed"}


def settled(objects: Objects, column: StoredColumn, rows: Iterable[int]) -> StoredColumn:
    """The column with no dispute on these rows."""
    ended = disputes(column).keys() & rows
    return patched(objects, column, {}, dict.fromkeys(ended)) if ended else column


def conflicts_text(instance: Instance) -> list[str]:
    """What is said of an instance's disputed rows."""
    info = instance.info
    found = disputes(instance.stored(info.primary_key[0])) if info.count("disputed") else {}
    if not found:
        return []
    keys = ", ".join(shorten(key_at(instance.stored_key(), row)) for row in list(found)[:_SHOWN])
    others = ", ".join(sorted({mark.note for mark in found.values()}))
    rows = f"{counted(len(found), 'row')} in conflict ({keys}{', ...' if len(found) > _SHOWN else ''})"
    why = "both sides changed them, and the first pushed hold"
    return [f"{rows}: {why}. The others are in {others}. Upsert or correct each to settle it"]


def conflict_notes(info: InstanceInfo) -> list[Note]:
    """The conflicts that are about its whole table."""
    return [each for each in info.typed_notes if each.kind is NoteKind.CONFLICT]
