"""Which rows are to be forgotten: those that `keys` or `where` name, in each of a table's instances.

An earlier instance may have them under another key, or under another file's name.
"""

import secrets
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from tablevault.engine.ingest.upsert import same_rows
from tablevault.errors import ArgumentError, NotFoundError, counted
from tablevault.formats.incoming import FILE_NAME
from tablevault.provenance.keys import key_parts
from tablevault.reads.export.selection import RunSql, positions_query
from tablevault.store.columns import StoredColumn
from tablevault.store.disputes import disputes
from tablevault.store.erase import calls_used
from tablevault.store.instances import Instance
from tablevault.store.lookup import current_instance
from tablevault.store.records import TableInfo
from tablevault.store.store import Store
from tablevault.store.tombstones import (
    HashedKeys,
    forgotten_keys,
    key_hash,
    key_part,
    keys_at,
    namesakes,
    without_zeros,
)
from tablevault.values.column import Column, Rows, positions
from tablevault.values.keys import find_rows, key_at
from tablevault.values.plain import Artifact
from tablevault.values.text import shorten
from tablevault.writes.forget.losses import Losses, digests, row_edges, union
from tablevault.writes.forget.quotes import is_telling

Key = tuple[Any, ...]


class ChosenRows:
    """The rows that one `forget` names."""

    def __init__(self, store: Store, table: TableInfo, keys: Any, where: str | None, run_sql: RunSql) -> None:
        if (keys is None) == (where is None):
            raise ArgumentError("forget takes either keys, a list, or where, an SQL condition")
        self.hashed: list[HashedKeys] = []
        self.keys: list[Key] = []
        """The keys themselves, where they are known. They are never stored."""
        self.notes: list[str] = []
        self._store, self._table, self._where, self._run_sql = store, table, where, run_sql
        self._salt, self._is_condition = secrets.token_hex(16), False
        self._instances = [Instance(store.layout, table, e) for e in store.catalog.instances(table.id)][::-1]
        deleted = store.catalog.instances(table.id, archived=True)
        current = current_instance(store, table) or next(iter(self._instances), None)
        if current is None and not (deleted and deleted[-1].primary_key and where is None):
            raise NotFoundError(f'table "{table.name}" has no instance, so it has no rows to forget')
        names = current.info.primary_key if current else deleted[-1].primary_key
        if current and not names:
            self._add_by_content(current)
        elif current and where is not None:
            self.keys = self._keys_where(current, names, self.notes)
            self._add(names, self.keys, is_key=True)
            self._add_under_earlier_keys(current)
        else:
            self.keys = self._known_keys(names, _listed(keys))
            self._add(names, self.keys, is_key=True)

    def _add(self, names: tuple[str, ...], keys: Iterable[Key], *, is_key: bool = False) -> None:
        keys = list(keys)
        if hashes := frozenset(key_hash(self._salt, key) for key in keys):
            hashed = HashedKeys(columns=names, is_key=is_key, salt=self._salt, hashes=hashes)
            self.hashed.append(hashed.but(unpadded=self._unpadded(hashed, keys)))

    def _unpadded(self, hashed: HashedKeys, keys: Sequence[Key]) -> frozenset[str]:
        """Not of a key that differs from another row's only in its zeros."""
        wanted = {each for each in map(without_zeros, keys) if any(map(str.isdigit, each))}
        for instance in self._instances[:1] if wanted else ():
            columns = self._key_columns(instance, hashed.columns)
            if any(each.info.type != "int64" for each in columns):
                rows = keys_at(columns, positions(instance.info.rows))
                wanted -= {
                    own for key in rows if (own := without_zeros(key)) in wanted and not hashed.has(key)
                }
        return frozenset(key_hash(self._salt, each) for each in wanted)

    def _key_columns(self, instance: Instance, names: tuple[str, ...]) -> list[StoredColumn]:
        probe = HashedKeys(columns=names, salt="", hashes=frozenset())
        return [instance.stored(name) for name in key_columns(probe, instance, self._instances)]

    def _known_keys(self, names: tuple[str, ...], listed: list[Any]) -> list[Key]:
        table, instances, found = self._table, self._instances, list[Key]()
        keys = [tuple(key_parts(table.name, names, key)) for key in listed]
        may_be_null = any(each.info.index and each.info.index.trace for each in instances)  # as a query's can
        if not may_be_null and any(part is None for key in keys for part in key):
            raise ArgumentError("a key cannot be null")
        for instance in instances:
            stored = _stored_keys(self._key_columns(instance, names), keys) if keys else {}
            found += stored.values()
            keys = [key for at, key in enumerate(keys) if at not in stored]
        earlier = forgotten_keys(self._store, table)
        if unknown := [key for key in keys if not any(each.has(key) for each in earlier)]:
            if not self._may_have_had_others():
                key = unknown[0] if len(names) > 1 else unknown[0][0]
                advice = f"Its key is ({', '.join(names)}). If a colleague added the row, pull first"
                fact = f'no instance of "{table.name}" has a row with the key {shorten(key)}'
                raise NotFoundError(f"{fact}. {advice}")
            self.notes.append(
                f'no instance of "{table.name}" has {len(unknown):,} of the keys, so check their spelling; '
                "what deleted instances and failed runs left of them is erased"
            )
        elif keys:
            self.notes.append(f"{counted(len(keys), 'key')} had been forgotten already")
        return found + keys

    def _may_have_had_others(self) -> bool:
        catalog, table = self._store.catalog, self._table
        tables = namesakes(catalog.tables(deleted_too=True), table.name)
        if any(catalog.instance_ids(each.id, archived=True) for each in tables):
            return True
        used = calls_used(self._store, self._instances)
        return any(each.reusable and each.id not in used for each in catalog.segments(table_id=table.id))

    def _rows_where(self, instance: Instance, *, must_run: bool = False) -> Rows | None:
        """None if the condition does not fit this instance's columns."""
        assert self._where is not None
        try:
            found = self._run_sql(positions_query(instance, self._where)[0])
        except (ArgumentError, NotFoundError):
            if must_run:
                raise
            return None
        if len(found) and not self._is_condition:  # to SQL, every number but 0 is true
            if len(self._run_sql(positions_query(instance, f"typeof(\n{self._where}\n) <> 'BOOLEAN'")[0])):
                raise ArgumentError('where is a value, and not true or false. Write a condition, as "id = 7"')
            self._is_condition = True
        return np.sort(found.iloc[:, 0].to_numpy(np.int64))

    def _keys_where(self, current: Instance, names: tuple[str, ...], notes: list[str]) -> list[Key]:
        """Each row is judged as it last stood, so that `not consent` spares one who has since agreed."""
        judges, spared = list[list[StoredColumn]](), set[tuple[str, ...]]()
        found: dict[tuple[str, ...], Key] = {}
        matches: dict[str, Collection[tuple[str, ...]]] = {}
        for instance in [current, *(each for each in self._instances if each.info.id != current.info.id)]:
            columns = self._key_columns(instance, names)
            if not columns or (rows := self._rows_where(instance)) is None:
                continue
            matches[instance.info.id] = met = {tuple(map(key_part, k)): k for k in keys_at(columns, rows)}
            new = {text: each for text, each in met.items() if text not in found and text not in spared}
            for newer in judges:
                texts = list(new)
                for at in _stored_keys(newer, list(new.values())):
                    spared.add(texts[at])
                    del new[texts[at]]
            found |= new
            judges.append(columns)
        if not matches:
            self._rows_where(current, must_run=True)
        if unfit := len(self._instances) - len(matches):
            way_out = "for rows that only those have, forget again with the columns as they are named there"
            notes.append(f"the condition does not fit the columns of {counted(unfit, 'instance')}; {way_out}")
        _refuse_split_conflicts(current, matches)
        if spared:
            kept = f"kept {counted(len(spared), 'row')} that met the condition only in an earlier instance"
            notes.append(f"{kept}; to forget such rows, give their keys")
        return list(found.values())

    def _add_under_earlier_keys(self, current: Instance) -> None:
        """The rows that meet the condition, and that the table had lost by the time that its key changed."""
        key = current.info.primary_key
        for names in {each.info.primary_key for each in self._instances} - {key, ()}:
            last = next(each for each in self._instances if each.info.primary_key == names)
            if not self._key_columns(last, key) and set(names) <= current.info.columns.keys():
                self._add(names, self._keys_where(current, names, []))

    def _add_by_content(self, current: Instance) -> None:
        """A position means nothing in another instance, so a row with no key is known by its cells."""
        name, edges = self._table.name, row_edges(current.info)
        if source := next((edge.table for edge in edges if edge.builder and edge.table_id), None):
            origin = f'its rows come from "{source}"'
            raise ArgumentError(f'"{name}" has no primary key, and {origin}; forget them there')
        if self._where is None:  # a position is easily taken for an id, and names the next row afterwards
            raise ArgumentError(f'"{name}" has no primary key, so choose its rows with where, by their cells')
        chosen = [(e, self._rows_where(e, must_run=e.info == current.info)) for e in self._instances]
        for names in {each.info.given_columns for each in self._instances}:
            cells = list[Key]()
            for instance, rows in chosen:
                if rows is not None and len(rows) and set(names) <= set(instance.info.given_columns):
                    cells += keys_at([instance.stored(name) for name in names], rows)
            self._add(names, cells)


def _listed(keys: Any) -> list[Any]:
    if isinstance(keys, str | bytes | tuple | dict) or not isinstance(keys, Iterable):
        raise ArgumentError(f"keys is a list, even of one key: [{shorten(keys)}]")
    return list(keys)


def _stored_keys(columns: Sequence[StoredColumn], keys: Sequence[Key]) -> dict[int, Key]:
    """Those of `keys` that an instance has, as it has them, by their place in the list."""
    if not (columns and keys and len(columns[0])):
        return {}
    rows = find_rows(columns, [Column.of(list(parts)) for parts in zip(*keys, strict=True)])
    return dict(zip(np.flatnonzero(rows >= 0).tolist(), keys_at(columns, rows[rows >= 0]), strict=True))


def _refuse_split_conflicts(current: Instance, matches: Mapping[str, Collection[tuple[str, ...]]]) -> None:
    """Rows are erased by key, and the two sides of a conflict may be two people with one key."""
    key = current.stored_key()
    for row, mark in disputes(key[0]).items():
        (value,) = keys_at(key, np.array([row], np.int64))
        sides = [matches[name] for name in (current.info.id, mark.note) if name in matches]
        if len({tuple(map(key_part, value)) in each for each in sides}) > 1:
            raise ArgumentError(
                f"two vaults wrote different rows with the key {shorten(key_at(key, row))}, and "
                f"only one meets the condition. The other side's is in {mark.note}. Both would be erased, "
                "so first append the one that should stay under a new key, and then forget this key."
            )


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


def _contents(instance: Instance, names: Sequence[str]) -> list[tuple[str, ...]]:
    """Of each row. A file counts by what it holds, and not by its name."""
    rows = keys_at([instance.stored(name) for name in names], positions(instance.info.rows))
    return [tuple(v.checksum if type(v) is Artifact else key_part(v) for v in row) for row in rows]


def twins(one: Instance, lost: Rows, other: Instance, names: Iterable[str] | None = None) -> Rows:
    """The rows of `other` that have the cells of lost rows of `one`, and of no row that stays there."""
    pairs = {name: name for name in (_shared_columns(one, other) if names is None else names)}
    if not pairs and names is None:  # then the columns that have the same place under other names
        own, theirs = one.info.given_columns, other.info.given_columns
        pairs = {a: b for a, b in zip(own, theirs, strict=False) if a not in theirs and b not in own}
    if not pairs or not len(lost):
        return positions(0)
    contents, is_lost = _contents(one, list(pairs)), set(lost.tolist())
    wanted = {contents[row] for row in is_lost}
    wanted.difference_update(each for row, each in enumerate(contents) if row not in is_lost)
    return np.flatnonzero([each in wanted for each in _contents(other, list(pairs.values()))])


def rows_named(losses: Losses, instances: Sequence[Instance], keys: Sequence[HashedKeys]) -> dict[str, Rows]:
    """By the id of each of a table's instances: the rows that have one of the keys."""
    found = {}
    for instance in instances:
        places = ((each, key_columns(each, instance, instances)) for each in keys)
        found[instance.info.id] = union(losses.matching(instance, e, names) for e, names in places if names)
    return found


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


def _edited(one: Instance, lost: Rows, other: Instance) -> Rows:
    """Lost rows that are in `other` with some cells changed: a column that is the same in both tells them."""
    found = []
    for name in _shared_columns(one, other):
        if digests(one, [name]) == digests(other, [name]):
            rows = twins(one, lost, one, [name])
            found.append(rows[[is_telling(key_part(v)) for v in one.stored(name).values(rows)]])
    return union(found)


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
                yield other, names, _edited(one, rows, other)
            elif key == one.info.primary_key:
                if key == (FILE_NAME,) and len(rows) > len(lost[other.info.id]):
                    files = {each.name for each in one.artifact_columns}
                    found = twins(one, rows, other, files.intersection(_shared_columns(one, other)))
                    # A file that `one` has under the same name is another one, whatever it once held.
                    places = find_rows(one.stored_key(), [each.take(found) for each in other.stored_key()])
                    yield other, key, found[places < 0]
                elif any(one.column_info(name).type != other.column_info(name).type for name in key):
                    # Codes that became numbers have lost their leading zeros.
                    found = twins(one, rows, other, set(_shared_columns(one, other)) - set(key))
                    own = set(map(without_zeros, keys_at(one.stored_key(), rows)))
                    theirs = map(without_zeros, keys_at(other.stored_key(), found))
                    yield other, key, found[[each in own for each in theirs]]
            elif set(key) <= one.info.columns.keys():
                yield one, key, twins(one, rows, one, key)
                yield other, key, lost[other.info.id]
            else:
                yield other, key, lost[other.info.id] if len(lost[other.info.id]) else twins(one, rows, other)
