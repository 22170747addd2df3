"""Remove from disk what was deleted, and what nothing uses.

One damaged file must not keep every deletion from reaching the disk, so damage is passed over here.
"""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tablevault.store import calls, disk
from tablevault.store.calls import segment_objects
from tablevault.store.catalog import EVERYTHING
from tablevault.store.corrections import artifacts_of, standing_corrections
from tablevault.store.instances import Instance, archived_files, instance_by_id, live_instances
from tablevault.store.lookup import all_instances
from tablevault.store.records import Lock, SegmentInfo
from tablevault.store.store import Store
from tablevault.store.workspace import Workspace, pinned_instances
from tablevault.values.column import Rows
from tablevault.values.lazy import pc

POOLS = "pools"
"""The lock scope in which an operation names the call records that it may reuse."""

FORGOTTEN = ("", "forgotten")
"""The erasure that a `forget` leaves: its unused files, and the catalog's old pages."""

Chosen = dict[str, NDArray[np.bool_]]
"""Some calls: a mask for each segment."""


@dataclass(frozen=True)
class Freed:
    """What `gc` freed, or would free."""

    files: int = 0
    bytes: int = 0
    calls: int = 0
    """Recorded calls whose prompts and results were erased. Their spend stays in the ledger."""


def erase_deleted(store: Store, workspace: Workspace) -> None:
    """Erase the calls and files of deleted instances. What an unfinished operation may use waits for it."""
    with store.exclusive():
        catalog = store.catalog
        if not (erasures := catalog.erasures()):
            return
        chosen: Chosen = {}
        finished, pinned = [], _pinned(store)
        for table_id, instance_id in erasures:
            is_table = instance_id == EVERYTHING
            ids = catalog.instance_ids(table_id, archived=True) if is_table else [instance_id]
            mine = calls_used(store, filter(None, (instance_by_id(store, each) for each in ids)))
            if is_table:
                mine |= {info.id: np.ones(info.calls, bool) for info in catalog.segments(table_id=table_id)}
                for notes in store.layout.unfinished_work(table_id):
                    disk.remove(notes)
            free = {name: mask for name, mask in mine.items() if not is_claimed(store, catalog.segment(name))}
            chosen |= {name: mask | chosen.get(name, False) for name, mask in free.items()}
            if len(free) == len(mine) and pinned.isdisjoint(ids):
                finished.append((table_id, instance_id))
        erase_calls(store, workspace, chosen)
        sweep(store)
        if FORGOTTEN in finished:
            disk.remove(store.layout.damaged_catalog)
            catalog.compact()
        if finished:
            with store.transaction():
                for erasure in finished:
                    catalog.drop_erasure(*erasure)


def idle_calls(store: Store) -> Chosen:
    """All calls that no unfinished operation may reuse."""
    idle = (info for info in store.catalog.segments() if not is_claimed(store, info))
    return {info.id: np.ones(info.calls, bool) for info in idle}


def is_claimed(store: Store, info: SegmentInfo | None) -> bool:
    return bool(info and store.catalog.holders(Lock(POOLS, info.pool)))


def calls_used(store: Store, instances: Iterable[Instance], among: Collection[str] | None = None) -> Chosen:
    """The calls and steps behind the instances' cells. With `among`, only those segments need be covered."""
    used: Chosen = {}
    seen, segment = set(), cache(store.catalog.segment)
    if any(info and info.of_steps for info in map(segment, among or ())):
        among = None  # any call may have replayed a step

    def add(numbers: Mapping[str, Rows | slice]) -> None:
        for name, which in numbers.items():
            if info := segment(name):
                used.setdefault(name, np.zeros(info.calls, bool))[which] = True

    for instance in instances:
        for builder in instance.info.builders:
            is_wanted = among is None or any(name in among for name in builder.segments)
            if builder.calls in seen or not (is_wanted or builder.more_segments):
                continue
            seen.add(builder.calls)
            try:
                origins = instance.origins(builder)
            except disk.DAMAGE:
                others = store.catalog.segments(pool=builder.pool) if builder.more_segments else []
                add(dict.fromkeys([*builder.segments, *(each.id for each in others)], slice(None)))
            else:
                add({name: origins.number[rows] for name, rows in origins.rows_by_segment().items()})
    for name in [name for name in used if (info := segment(name)) and info.has_steps]:
        with suppress(*disk.DAMAGE):
            add(calls.steps_of({name: np.flatnonzero(used[name])}, store.layout.segment))
    return used


def erase_calls(
    store: Store, workspace: Workspace, chosen: Chosen, *, dry_run: bool = False
) -> tuple[int, Chosen]:
    """Erase the chosen calls that no instance uses. Gives how many had content, and which they are."""
    kept = calls_used(store, live_instances(store), chosen)
    erased: Chosen = {}
    for name, mask in chosen.items():
        info, path = store.catalog.segment(name), store.layout.segment(name)
        mask = mask & ~kept[name] if name in kept else mask
        if info is None or not mask.any():
            continue
        try:
            mask = _with_content(path, mask, kept.get(name, np.zeros(info.calls, bool)))
            batches = blanked(path, dict.fromkeys(calls.CONTENT, mask))
        except disk.DAMAGE:
            if not mask.all():
                continue
            batches = iter([calls.blank_calls(info)])
        erased[name] = mask
        if mask.any() and not dry_run:
            info = calls.write_segment(staged := workspace.scratch(), info, batches) or info
            with store.transaction() as transaction:
                store.catalog.put_segment(info)
                transaction.replace(staged, path)
    return sum(int(mask.sum()) for mask in erased.values()), erased


def _with_content(path: Path, mask: NDArray[np.bool_], kept: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The chosen calls that are not erased yet, and the failed tries at them, which hold the same prompts."""
    keys, has_failed, has_content = outcomes(path)
    tries = has_failed & pc.is_in(keys, keys.filter(mask)).to_numpy(zero_copy_only=False)
    return np.asarray((mask | (tries & ~kept)) & has_content)


def outcomes(path: Path) -> tuple[pa.Array, NDArray[np.bool_], NDArray[np.bool_]]:
    """Each call's key, whether it failed, and whether it is not erased. All of the file is checked."""
    keys, errors, values = [], [], []
    for table in calls.read_groups(path):
        keys += table["key"].chunks
        errors.append(table["error"].is_valid().to_numpy())
        values.append(table["value"].is_valid().to_numpy())
    return pa.concat_arrays(keys), (failed := np.concatenate(errors)), failed | np.concatenate(values)


def blanked(path: Path, masks: Mapping[str, NDArray[np.bool_]]) -> Iterator[pa.Table]:
    """A segment's calls, a row group at a time, with the cells that each column's mask chooses left null."""
    start = 0
    for table in calls.read_groups(path):
        stop, columns = start + len(table), {name: table[name] for name in table.column_names}
        for name, mask in masks.items():
            columns[name] = table[name].take(pa.array(np.arange(len(table)), mask=mask[start:stop]))
        yield pa.table(columns)
        start = stop


def sweep(store: Store, *, dry_run: bool = False, erased: Chosen | None = None) -> Freed:
    """Remove the objects that nothing uses. A dry run takes the calls in `erased` as gone."""
    layout = store.layout
    used, shared_paths, unlisted_tables = _held_by_instances(store)
    for info in store.catalog.segments():
        with suppress(*disk.DAMAGE):
            if info.has_objects:
                used.update(segment_objects(layout.segment(info.id), (erased or {}).get(info.id)))
    for table in store.catalog.tables():
        with suppress(*disk.DAMAGE):
            used.update(artifacts_of(standing_corrections(layout, table)))
    unused = [layout.objects / name for name in disk.names_in(layout.objects) if name not in used]
    freed = Freed(files=len(unused), bytes=sum(path.stat().st_size for path in unused))
    if not dry_run:
        for path in unused:
            disk.remove(path)
        for table in store.catalog.tables():
            if table.id not in unlisted_tables:
                for folder in layout.shared_folders(table):
                    _remove_unused(str(folder), shared_paths)
    return freed


def _held_by_instances(store: Store) -> tuple[set[str], set[str], set[str]]:
    """The objects and the paths in shared folders that instances need, and the ids of the tables that have
    an instance whose artifacts cannot be listed."""
    used, paths, unlisted_tables = set[str](), set[str](), set[str]()
    seen, pinned = set(), _pinned(store)
    for instance in (each.but(is_pinned=each.info.id in pinned) for each in all_instances(store)):
        has_data = not instance.archived or instance.is_pinned
        used.update((instance.info.checksums if has_data else archived_files(instance.info)).values())
        try:
            used.update(instance.listed_files())
        except disk.DAMAGE:
            if has_data:  # its parts cannot be told from unused files, and restoring its list would need them
                used.update(os.listdir(store.layout.objects))
        if has_data and instance.artifacts_key not in seen:
            seen.add(instance.artifacts_key)
            try:
                for path, checksum in instance.artifacts():
                    used.add(checksum)
                    paths.update([str(path)] if instance.info.shared_files else ())
            except disk.DAMAGE:  # its folder has a copy of each
                unlisted_tables.add(instance.table.id)
    return used, paths, unlisted_tables


def _remove_unused(folder: str, used: set[str]) -> None:
    for parent, _, files in os.walk(folder, topdown=False):
        for path in (os.path.join(parent, name) for name in files):
            if path not in used:
                disk.remove(path)
        if not os.listdir(parent):
            os.rmdir(parent)


def _pinned(store: Store) -> set[str]:
    return {name for each in store.catalog.unfinished() for name in pinned_instances(store.layout, each.id)}
