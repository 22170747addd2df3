"""Find the same rows in a table's other instances, where their key or their file's name was another."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from tablevault.engine.ingest.upsert import same_rows
from tablevault.formats.incoming import FILE_NAME
from tablevault.store.instances import Instance
from tablevault.store.tombstones import HashedKeys, key_hash, key_part, keys_at
from tablevault.values.column import Rows, positions
from tablevault.values.keys import find_rows
from tablevault.values.plain import Artifact
from tablevault.writes.forget.losses import Losses, union


def key_columns(keys: HashedKeys, instance: Instance, others: Sequence[Instance]) -> Sequence[str]:
    """Where an instance has the values that `keys` name, if it has them. `others` are of its table."""
    names = keys.columns_in(instance.info.columns, instance.info.primary_key) or ()
    named = next((each for each in others if each.info.primary_key == keys.columns), None)
    return names if names in ((), keys.columns) or not named or _has_renamed_key(instance, named) else ()


def _has_renamed_key(one: Instance, other: Instance) -> bool:
    """Whether equal keys mean one row in both, as most of those rows' other cells show."""
    if set(one.info.primary_key) <= other.info.columns.keys():
        return False
    places = find_rows(other.stored_key(), one.key())
    rows, shared = np.flatnonzero(places >= 0), _shared_columns(one, other)
    cells = [{name: each.stored(name) for name in shared} for each in (one, other)]
    return bool(2 * same_rows(cells[0], rows, cells[1], places[rows]).sum() > len(rows))


def _shared_columns(one: Instance, other: Instance) -> list[str]:
    names = (name for name in one.info.given_columns if name in other.info.given_columns)
    return [name for name in names if one.column_info(name).encoding != "vector"]


def _columns_alike(one: Instance, other: Instance) -> dict[str, str]:
    """Those that both have, or else those that have the same place under other names."""
    own, theirs = one.info.given_columns, other.info.given_columns
    renamed = {a: b for a, b in zip(own, theirs, strict=False) if a not in theirs and b not in own}
    return {name: name for name in _shared_columns(one, other)} or renamed


def _contents(instance: Instance, names: Sequence[str]) -> list[tuple[str, ...]]:
    """Of each row. A file counts by what it holds, and not by its name."""
    rows = keys_at([instance.stored(name) for name in names], positions(instance.info.rows))
    return [tuple(v.checksum if type(v) is Artifact else key_part(v) for v in row) for row in rows]


def twins(one: Instance, lost: Rows, other: Instance, names: Iterable[str] | None = None) -> Rows:
    """The rows of `other` that have the cells of lost rows of `one`, and of no row that stays there."""
    pairs = _columns_alike(one, other) if names is None else {name: name for name in names}
    if not pairs or not len(lost):
        return positions(0)
    contents, is_lost = _contents(one, list(pairs)), set(lost.tolist())
    wanted = {contents[row] for row in is_lost}
    wanted.difference_update(each for row, each in enumerate(contents) if row not in is_lost)
    return np.flatnonzero([each in wanted for each in _contents(other, list(pairs.values()))])


def rows_named(losses: Losses, instances: Sequence[Instance], keys: Sequence[HashedKeys]) -> dict[str, Rows]:
    """By the id of each of a table's instances: the rows that have one of the keys."""
    return {
        instance.info.id: union(
            losses.matching(instance, each, names)
            for each in keys
            if (names := key_columns(each, instance, instances))
        )
        for instance in instances
    }


def other_keys(losses: Losses, instances: Sequence[Instance], keys: Sequence[HashedKeys]) -> list[HashedKeys]:
    """More keys that the rows had, or have since been given. `instances` are a table's, oldest first."""
    more: list[HashedKeys] = []
    while True:
        known = [*keys, *more]
        rows = rows_named(losses, instances, known)
        found = {
            (names, tuple(map(key_part, key)))
            for instance, names, some in _same_rows(instances, rows)
            for key in keys_at([instance.stored(name) for name in names], some)
            if not any(each.columns == names and each.has(key) for each in known)
        }
        if not found:
            return more
        for names in sorted({names for names, _ in found}):
            hashes = frozenset(key_hash(losses.salt, key) for own, key in found if own == names)
            more.append(HashedKeys(columns=names, is_key=False, salt=losses.salt, hashes=hashes))


def _same_rows(
    instances: Sequence[Instance], lost: dict[str, Rows]
) -> Iterator[tuple[Instance, tuple[str, ...], Rows]]:
    """Lost rows of an instance, with the columns of a key that the table has had, and that tells them."""
    for pair in pairwise(instances):
        for one, other in (pair, pair[::-1]):
            rows, key = lost[one.info.id], other.info.primary_key
            if not len(rows):
                continue
            if not key:  # its rows are known by all their cells, so other columns make another key
                if (names := other.info.given_columns) != one.info.given_columns:
                    yield other, names, twins(one, rows, other)
                continue
            files = [
                name for name in _shared_columns(one, other) if one.column_info(name).encoding == "artifact"
            ]
            if key == one.info.primary_key:
                if key == (FILE_NAME,) and len(rows) > len(lost[other.info.id]):
                    yield other, key, _without_kept(twins(one, rows, other, files), other, one)
            elif set(key) <= one.info.columns.keys():
                yield one, key, twins(one, rows, one, key)
                yield other, key, lost[other.info.id]
            else:
                yield other, key, lost[other.info.id] if len(lost[other.info.id]) else twins(one, rows, other)


def _without_kept(rows: Rows, instance: Instance, other: Instance) -> Rows:
    """A file that `other` has under the same name is another one, whatever it once held."""
    return np.compress(
        find_rows(other.stored_key(), [each.take(rows) for each in instance.stored_key()]) < 0, rows
    )
