"""Turn the `keys` or `where` of a `forget` into hashed keys."""

import secrets
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tablevault.errors import ArgumentError, NotFoundError
from tablevault.provenance.keys import find_row, key_parts
from tablevault.reads.export.selection import RunSql, positions_query
from tablevault.store.columns import StoredColumn
from tablevault.store.disputes import disputes
from tablevault.store.erase import calls_used
from tablevault.store.instances import Instance
from tablevault.store.lookup import current_instance
from tablevault.store.names import normal
from tablevault.store.records import TableInfo
from tablevault.store.store import Store
from tablevault.store.tombstones import HashedKeys, forgotten_keys, key_hash, key_part, keys_at
from tablevault.values.column import Column, Rows
from tablevault.values.keys import find_rows, key_at
from tablevault.values.text import shorten
from tablevault.values.wording import counted
from tablevault.writes.forget.identity import key_columns

Key = tuple[Any, ...]


@dataclass(frozen=True)
class Chosen:
    hashed: tuple[HashedKeys, ...]
    keys: Sequence[Key] = ()
    """The keys themselves, where they are known. They are never stored."""
    notes: list[str] = field(default_factory=list)


def choose(store: Store, table: TableInfo, keys: Any, where: str | None, run_sql: RunSql) -> Chosen:
    if (keys is None) == (where is None):
        raise ArgumentError("forget takes either keys, a list, or where, an SQL condition")
    instances = [Instance(store.layout, table, info) for info in store.catalog.instances(table.id)][::-1]
    deleted = store.catalog.instances(table.id, archived=True)
    current = current_instance(store, table) or next(iter(instances), None)
    if current is None and not (deleted and deleted[-1].primary_key and where is None):
        raise NotFoundError(f'table "{table.name}" has no instance, so it has no rows to forget')
    names = current.info.primary_key if current else deleted[-1].primary_key
    salt, notes = secrets.token_hex(16), list[str]()
    if current and not names:
        return _by_content(current, instances, keys, where, run_sql, salt)
    others = list[HashedKeys]()
    if where is not None:
        assert current is not None
        found = _keys_where(current, instances, where, run_sql, notes)
        others += _under_earlier_keys(current, instances, where, run_sql, salt)
    else:
        found = _known_keys(store, table, instances, names, _listed(keys), notes)
    hashed = HashedKeys(columns=names, salt=salt, hashes=frozenset(key_hash(salt, key) for key in found))
    return Chosen((hashed, *others) if found else tuple(others), found, notes)


def _listed(keys: Any) -> list[Any]:
    if isinstance(keys, str | bytes | tuple | dict) or not isinstance(keys, Iterable):
        raise ArgumentError(f"keys is a list, even of one key: [{shorten(keys)}]")
    return list(keys)


def _key_columns(
    instance: Instance, names: tuple[str, ...], others: Sequence[Instance]
) -> list[StoredColumn]:
    probe = HashedKeys(columns=names, salt="", hashes=frozenset())
    return [instance.stored(name) for name in key_columns(probe, instance, others)]


def _stored_keys(columns: Sequence[StoredColumn], keys: Sequence[Key]) -> dict[int, Key]:
    """Those of `keys` that an instance has, as it has them, by their place in the list."""
    if not (columns and keys and len(columns[0])):
        return {}
    rows = find_rows(columns, [Column.of(list(parts)) for parts in zip(*keys, strict=True)])
    return dict(zip(np.flatnonzero(rows >= 0).tolist(), keys_at(columns, rows[rows >= 0]), strict=True))


def _known_keys(
    store: Store,
    table: TableInfo,
    instances: Sequence[Instance],
    names: tuple[str, ...],
    listed: list[Any],
    notes: list[str],
) -> list[Key]:
    keys = [tuple(key_parts(table.name, names, key)) for key in listed]
    may_be_null = any(each.info.index and each.info.index.trace for each in instances)  # as a query's can
    if not may_be_null and any(part is None for key in keys for part in key):
        raise ArgumentError("a key cannot be null")
    found: list[Key] = []
    for instance in instances:
        stored = _stored_keys(_key_columns(instance, names, instances), keys) if keys else {}
        found += stored.values()
        keys = [key for at, key in enumerate(keys) if at not in stored]
    earlier = forgotten_keys(store, table)
    if unknown := [key for key in keys if not any(each.has(key) for each in earlier)]:
        if not _may_have_had_others(store, table, instances):
            key = unknown[0] if len(names) > 1 else unknown[0][0]
            raise NotFoundError(f'no instance of "{table.name}" has a row with the key {shorten(key)}')
        notes.append(
            f'no instance of "{table.name}" has {len(unknown):,} of the keys, so check their spelling; '
            "what deleted instances and failed runs left of them is erased"
        )
    return found + keys


def _may_have_had_others(store: Store, table: TableInfo, instances: Sequence[Instance]) -> bool:
    tables = store.catalog.tables(deleted_too=True)
    namesakes = (each for each in tables if normal(each.name) == normal(table.name))
    if any(store.catalog.instance_ids(each.id, archived=True) for each in (table, *namesakes)):
        return True
    used = calls_used(store, instances)
    return any(each.reusable and each.id not in used for each in store.catalog.segments(table_id=table.id))


def _rows_where(instance: Instance, where: str, run_sql: RunSql, *, must_run: bool) -> Rows | None:
    """None if the condition does not fit this instance's columns."""
    try:
        return np.sort(run_sql(positions_query(instance, where)[0]).iloc[:, 0].to_numpy(np.int64))
    except (ArgumentError, NotFoundError):
        if must_run:
            raise
        return None


def _keys_where(
    current: Instance,
    instances: Sequence[Instance],
    where: str,
    run_sql: RunSql,
    notes: list[str],
    key: tuple[str, ...] = (),
) -> list[Key]:
    """Each row is judged as it last stood, so that `not consent` spares one who has since agreed."""
    names, judges = key or current.info.primary_key, list[list[StoredColumn]]()
    found: dict[tuple[str, ...], Key] = {}
    spared = set[tuple[str, ...]]()
    matches: dict[str, Collection[tuple[str, ...]]] = {}
    for instance in [current, *(each for each in instances if each.info.id != current.info.id)]:
        columns = _key_columns(instance, names, instances)
        if not columns or (rows := _rows_where(instance, where, run_sql, must_run=False)) is None:
            continue
        matches[instance.info.id] = met = {
            tuple(map(key_part, each)): each for each in keys_at(columns, rows)
        }
        new = {text: each for text, each in met.items() if text not in found and text not in spared}
        for newer in judges:
            texts = list(new)
            for at in _stored_keys(newer, list(new.values())):
                spared.add(texts[at])
                del new[texts[at]]
        found |= new
        judges.append(columns)
    if not matches:
        _rows_where(current, where, run_sql, must_run=True)
    if unfit := len(instances) - len(matches):
        notes.append(
            f"the condition does not fit the columns of {counted(unfit, 'instance')}; for rows that "
            "only those have, forget again with the columns as they are named there"
        )
    _refuse_split_conflicts(current, matches)
    if spared:
        notes.append(
            f"kept {counted(len(spared), 'row')} that met the condition only in an earlier instance; "
            "to forget such rows, give their keys"
        )
    return list(found.values())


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


def _under_earlier_keys(
    current: Instance, instances: Sequence[Instance], where: str, run_sql: RunSql, salt: str
) -> Iterator[HashedKeys]:
    """The rows that meet the condition, and that the table had lost by the time that its key changed."""
    for names in {each.info.primary_key for each in instances} - {current.info.primary_key, ()}:
        last = next(each for each in instances if each.info.primary_key == names)
        if (
            not _key_columns(last, current.info.primary_key, instances)
            and set(names) <= current.info.columns.keys()
        ):
            found = _keys_where(current, instances, where, run_sql, [], names)
            if hashes := frozenset(key_hash(salt, key) for key in found):
                yield HashedKeys(columns=names, is_key=False, salt=salt, hashes=hashes)


def _by_content(
    current: Instance, instances: Sequence[Instance], keys: Any, where: str | None, run_sql: RunSql, salt: str
) -> Chosen:
    """A position means nothing in another instance, so a row with no key is known by its cells."""
    index = {each.name for each in current.info.builders if each.index}
    if source := next((e.table for e in current.info.lineage if e.builder in index and e.table_id), None):
        raise ArgumentError(
            f'"{current.table.name}" has no primary key, and its rows come from "{source}"; forget them there'
        )
    layouts = {each.info.given_columns for each in instances}
    hashes: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for instance in instances if where is not None else [current]:
        if where is None:
            rows: Rows | None = np.array([find_row(current, key) for key in _listed(keys)], np.int64)
        else:
            rows = _rows_where(instance, where, run_sql, must_run=instance.info.id == current.info.id)
        own = instance.info.given_columns
        for names in layouts:
            if rows is not None and len(rows) and set(names) <= set(own):
                cells = keys_at([instance.stored(name) for name in names], rows)
                hashes[names].update(key_hash(salt, each) for each in cells)
    return Chosen(
        tuple(
            HashedKeys(columns=names, is_key=False, salt=salt, hashes=frozenset(found))
            for names, found in hashes.items()
        )
    )
