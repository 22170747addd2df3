"""Find rows by their keys, and name them by their keys."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from tablevault.builders.references.source import Source
from tablevault.errors import ArgumentError, KeyLengthError, NotFoundError, suggest
from tablevault.provenance.sources import InstanceSource
from tablevault.store.instances import Instance, instance_by_id
from tablevault.store.store import Store
from tablevault.values import hashing, tagged
from tablevault.values.column import Column, Rows, chunks, positions
from tablevault.values.keys import find_rows, key_text
from tablevault.values.plain import NOT_MADE, UnstorableError, named, plain
from tablevault.values.text import as_text, shorten


def find_row(instance: Instance, key: Any) -> int:
    """The position of the row with a key: one value, or a tuple. In a table with no key, its position."""
    names, table, count = instance.info.primary_key, instance.table.name, instance.info.rows
    if not names:
        value = _plain_key(key)
        place = int(value) if type(value) is str and value.isdecimal() and len(value) < 19 else value
        if type(place) is not int or not 0 <= place < count:
            needed = f"a position from 0 to {count - 1}"
            raise NotFoundError(f'table "{table}" has no primary key, so give {needed}, not {shorten(key)}')
        return place
    columns, wanted = instance.stored_key(), [Column.of([part]) for part in key_parts(table, names, key)]
    if (row := int(find_rows(columns, wanted)[0])) < 0:
        known = map(as_text, columns[0].values(positions(min(count, 5000)))) if len(names) == 1 else ()
        raise NotFoundError(f'table "{table}" has no row with the key {shorten(key)}.{suggest(key, known)}')
    return row


def find_rows_by_key(instance: Instance, keys: Any) -> list[int]:
    """As `find_row`, for one key or a list of them."""
    if isinstance(keys, tuple | str | bytes | dict) or not isinstance(keys, Iterable):
        return [find_row(instance, keys)]
    listed = list(keys)
    try:
        rows = rows_with_keys(InstanceSource(instance), [key_text(plain(key)) for key in listed]).tolist()
    except UnstorableError:
        rows = [-1 for _ in listed]
    return [row if row >= 0 else find_row(instance, key) for row, key in zip(rows, listed, strict=True)]


def sample_of(source: Source, count: int | None, seed: int) -> Rows:
    """The first `count` rows of *the sample*: all rows, in the order of a hash of the seed and their key.

    So a larger sample holds a smaller one, and new rows do not reshuffle it.
    """
    key = [source.column(name) for name in source.primary_key]
    parts = [np.zeros((0, hashing.KEY_BYTES), np.uint8)]
    for rows in chunks(positions(source.length)):
        tokens = [column.tokens(rows) for column in key] or [rows.tolist()]
        parts.append(hashing.digest_each(zip(repeat(seed, len(rows)), *tokens, strict=True)))
    ranks = np.ascontiguousarray(np.concatenate(parts)[:, :8]).view(">u8").ravel()
    return np.argsort(ranks, kind="stable")[:count].astype(np.int64)


def rows_with_keys(source: Source, keys: Sequence[str]) -> Rows:
    """The position of each key, given as tagged JSON; -1 where there is none."""
    if source.primary_key:
        return find_rows(source.key_columns, key_cells(keys, len(source.primary_key)))
    values = tagged.decode_all(key.encode() for key in keys)
    return np.array([v if type(v) is int and 0 <= v < source.length else -1 for v in values], np.int64)


def key_cells(keys: Sequence[str], width: int) -> list[Column]:
    """Keys, given as tagged JSON, as `width` columns. One of another width is failed, so it finds no row."""
    values = tagged.decode_all(key.encode() for key in keys)
    keyed = [[value] if width == 1 else value for value in values]
    failed = {at: NOT_MADE for at, each in enumerate(keyed) if type(each) is not list or len(each) != width}
    parts = [[None] * width if at in failed else each for at, each in enumerate(keyed)]
    return [Column.of([part[number] for part in parts]).but(failed=failed) for number in range(width)]


def key_texts(source: Source, rows: Rows) -> list[str]:
    """The key of each row as tagged JSON: the reverse of `rows_with_keys`."""
    parts = [[named(value) for value in column.values(rows)] for column in source.key_columns]
    keys = zip(*parts, strict=True) if len(parts) > 1 else parts[0] if parts else rows.tolist()
    return [key_text(key) for key in keys]


def as_executed(store: Store, instance: Instance, rows: Rows) -> tuple[Instance, Rows]:
    """The instance as it was before its rows or columns were changed by hand, and where `rows` were there.

    A reference by position means the position that the builder saw. A row added by hand gets -1.
    """
    earlier = instance
    while earlier.info.by_hand and earlier.info.origin:
        if (origin := instance_by_id(store, earlier.info.origin)) is None:
            break
        earlier = origin
    if earlier is instance or earlier.archived:
        return instance, rows
    return earlier, find_rows(earlier.key(), [column.take(rows) for column in instance.stored_key()])


def check_sample(sample: object, seed: object) -> None:
    if sample is not None and (type(sample) is not int or sample < 1):
        raise ArgumentError(f"sample is a whole number of rows, from 1 up, not {shorten(sample)}")
    if type(seed) is not int or not 0 <= seed < 2**63:
        raise ArgumentError(f"seed is a whole number from 0 up, not {shorten(seed)}")


def unbroken_start(order: list[int], checked: Mapping[int, Any]) -> list[int]:
    """Only these rows of the sample stand for the table: a row that was passed over may be a hard one."""
    return order[: next((at for at, row in enumerate(order) if row not in checked), len(order))]


def key_parts(table: str, names: Sequence[str], key: Any) -> list[Any]:
    """A key as a user gives it, as one value for each of the key's columns."""
    value = _plain_key(key)
    parts = value if isinstance(key, tuple) or (len(names) > 1 and type(value) is list) else [value]
    if len(parts) != len(names):
        fact = f'the key of "{table}" is ({", ".join(names)})'
        raise KeyLengthError(f"{fact}, so it takes {len(names)} value(s), not {shorten(key)}")
    return [None if type(part) is float and part != part else part for part in parts]  # pandas' null is NaN


def _plain_key(key: Any) -> Any:
    try:
        return plain(key)
    except UnstorableError as error:
        raise ArgumentError(f"{shorten(key)} cannot be a key: {error}") from None
