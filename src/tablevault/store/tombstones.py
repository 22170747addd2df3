"""What is kept of forgotten rows: salted hashes of their keys, which keep them out of later writes."""

import hashlib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tablevault.errors import counted
from tablevault.store import names
from tablevault.store.layout import Layout
from tablevault.store.parquet import read_record
from tablevault.store.records import TableInfo
from tablevault.store.store import Store
from tablevault.values.column import AnyColumn, Column, Rows, positions
from tablevault.values.dtypes import categories, without_categories
from tablevault.values.plain import named
from tablevault.values.records import Record
from tablevault.values.slices import Unread
from tablevault.values.text import as_text

ERASED = "[erased by forget]"
_PADDING = re.compile(r"^0+(?=\d+$)")
encode = partial(msgspec.json.encode, order="deterministic")


class HashedKeys(Record, frozen=True, kw_only=True):
    """Some rows, by their values in `columns`: the primary key, or all that a table with none was given."""

    columns: tuple[str, ...]
    is_key: bool = True
    salt: str
    hashes: frozenset[str]
    unpadded: frozenset[str] = frozenset()
    """Of the keys without leading zeros, which a spreadsheet drops. They keep rows out, and erase none."""

    def columns_in(self, present: Collection[str], primary_key: Sequence[str]) -> Sequence[str] | None:
        """Where a table has these values. If the columns are gone, a key of their number was renamed."""
        if all(name in present for name in self.columns):
            return self.columns
        return primary_key if self.is_key and len(primary_key) == len(self.columns) else None

    def has(self, parts: Sequence[Any]) -> bool:
        return key_hash(self.salt, parts) in self.hashes

    def keeps_out(self, parts: Sequence[Any]) -> bool:
        if (hashed := key_hash(self.salt, parts)) in self.hashes or hashed in self.unpadded:
            return True
        is_padded = self.unpadded and any(type(part) is str and part.startswith("0") for part in parts)
        return bool(is_padded) and key_hash(self.salt, without_zeros(parts)) in self.unpadded

    def among(self, columns: Sequence[AnyColumn], rows: Rows) -> NDArray[np.bool_]:
        return np.fromiter(map(self.has, keys_at(columns, rows)), bool, len(rows))


class Tombstone(Record, frozen=True, kw_only=True):
    id: str
    table_id: str
    table: str
    author: str
    created: str
    keys: tuple[HashedKeys, ...]


def key_part(value: Any) -> str:
    """As text, so that `7`, `7.0` and `"7"` are one key."""
    if type(value) is str:
        return value
    return as_text(int(value) if type(value) is float and value.is_integer() else named(value))


def without_zeros(parts: Sequence[Any]) -> tuple[str, ...]:
    return tuple(_PADDING.sub("", key_part(part)) for part in parts)


def key_hash(salt: str, parts: Sequence[Any]) -> str:
    text = "\0".join([salt, *map(key_part, parts)])
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def keys_at(columns: Sequence[AnyColumn], rows: Rows) -> Iterable[tuple[Any, ...]]:
    def values(column: AnyColumn) -> Iterable[Any]:
        return (value for batch in column.batches(rows) for value in column.values(batch))

    return zip(*map(values, columns), strict=True)


def all_tombstones(layout: Layout) -> list[Tombstone]:
    return [read_record(path, Tombstone) for path in sorted(layout.tombstones.glob("[!.]*.json"))]


def covered_tables(tables: Sequence[TableInfo], tombstone: Tombstone) -> list[TableInfo]:
    """Its own table, and each of that name if one of the two is deleted. `tables` includes those."""
    own = sorted((each for each in tables if tombstone.table_id in each.ids), key=lambda each: each.deleted)
    name, is_gone = (own[0].name, own[0].deleted) if own else (tombstone.table, True)
    return [*own, *(t for t in namesakes(tables, name) if t not in own and (is_gone or t.deleted))]


def namesakes(tables: Iterable[TableInfo], name: str) -> list[TableInfo]:
    return [each for each in tables if names.normal(each.name) == names.normal(name)]


def forgotten_keys(store: Store, table: TableInfo) -> list[HashedKeys]:
    if not (tombstones := all_tombstones(store.layout)):
        return []
    tables = [table, *(each for each in store.catalog.tables(deleted_too=True) if each.id != table.id)]
    return [keys for each in tombstones if table in covered_tables(tables, each) for keys in each.keys]


def unapplied(layout: Layout) -> list[Tombstone]:
    """Those that an earlier release applied, which may have missed rows, or that were copied in by hand."""
    path = layout.applied_tombstones
    applied = set(path.read_text("utf-8").split()) if path.exists() else set()
    return [each for each in all_tombstones(layout) if each.id not in applied]


def files_when_applied(layout: Layout, tombstones: Sequence[Tombstone]) -> dict[Path, bytes]:
    """What to write, in this order, once the vault has nothing that they cover."""
    left = {each.id for each in unapplied(layout)} - {each.id for each in tombstones}
    applied = {each.id for each in (*all_tombstones(layout), *tombstones)} - left
    files = {layout.tombstones / f"{each.id}.json": encode(each) for each in tombstones}
    return files | {layout.applied_tombstones: "".join(f"{each}\n" for each in sorted(applied)).encode()}


def forgotten_rows(
    forgotten: Iterable[HashedKeys], columns: Mapping[str, AnyColumn | Unread], primary_key: Sequence[str]
) -> Rows:
    """Which of the rows that are about to be written must be left out."""
    found = positions(0)
    for keys in forgotten:
        if held := [columns[name] for name in keys.columns_in(columns, primary_key) or ()]:
            cells = [each.whole() if isinstance(each, Unread) else each for each in held]
            is_out = map(keys.keeps_out, keys_at(cells, positions(len(cells[0]))))
            found = np.union1d(found, np.flatnonzero(np.fromiter(is_out, bool)))
    return found


def without_rows(cells: Column, rows: Rows) -> Column:
    """Nor do the categories name a value that only those rows had."""
    kept = cells.take(np.delete(positions(len(cells)), rows))
    if not categories(cells.pandas):
        return kept
    gone = set(map(key_part, cells.values(rows))).difference(map(key_part, kept.values()))
    return kept.but(pandas=without_categories(cells.pandas, lambda each: key_part(each) in gone))


def without_rows_of(cells: Column | Unread, rows: Rows) -> Column | Unread:
    """As `without_rows`, and a column that is too long to hold stays unread."""
    if isinstance(cells, Column):
        return without_rows(cells, rows)

    def read() -> Iterator[Column]:
        start = 0
        for each in cells.read():
            yield without_rows(each, rows[(rows >= start) & (rows < start + len(each))] - start)
            start += len(each)

    return Unread(len(cells) - len(rows), read)


def left_out_text(count: int) -> str:
    return f"left out {counted(count, 'forgotten row')}"
