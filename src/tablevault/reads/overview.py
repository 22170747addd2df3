"""Reports on the state of a vault: a line for each table, an instance's marked cells, a folder's files."""

import os
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from tablevault.display.rendering import records
from tablevault.reads.listing import COUNT, TEXT, Row, Types, frame_of
from tablevault.reads.staleness import Inspector, Staleness
from tablevault.store import tables
from tablevault.store.corrections import open_conflicts
from tablevault.store.disputes import conflicts_text
from tablevault.store.ending import unfinished_operations
from tablevault.store.instances import Instance
from tablevault.store.layout import Layout
from tablevault.store.lookup import current_instance, last_rejected
from tablevault.store.marks import COUNTED
from tablevault.store.notes import NoteKind, lapse_note
from tablevault.store.records import InstanceInfo, TableInfo
from tablevault.store.shared import default_remote, remote_state
from tablevault.store.store import Store
from tablevault.values.column import Frame
from tablevault.values.wording import Branch, counted, draw

_MARKS: Types = {"row": COUNT, "column": TEXT, "state": TEXT, "note": TEXT}
_TREE_WIDTH = 20
_EXECUTIONS = ("ingest", "refresh", "run", "execute_instance")


def status(store: Store) -> pd.DataFrame:
    """One row for each table, about the instance that readers get."""
    inspector = Inspector(store)
    pushed = remote_state(store.layout, address) if (address := default_remote(store.layout)) else None
    running = {each.table_id: f"{each.id} ({each.status})" for each in unfinished_operations(store)}

    def row(table: TableInfo, instance: Instance | None) -> Row:
        info = instance.info if instance else None
        found = inspector.staleness(instance) if instance else Staleness(doubts=["it has no instance yet"])
        notes = info.typed_notes if info else ()
        lapses = [str(note) for note in notes if note.kind in (NoteKind.LAPSED, NoteKind.ORPHANED)]
        conflicts = [str(note) for note in notes if note.kind is NoteKind.CONFLICT]
        cells = len(open_conflicts(store.layout, table))
        counts = {state: info.count(state) if info else 0 for state in COUNTED}
        if counts["lapsed"] and all(note.kind is not NoteKind.LAPSED for note in notes):
            lapses.append(lapse_note(table.name, counts["lapsed"]).text)
        lapses += [*conflicts, *(conflicts_text(instance) if instance else ())]
        lapses += [f"{counted(cells, 'cell')} in conflict"] if cells else []
        rejected = last_rejected(store, table)
        judged = rejected.info if rejected else info
        broken = [each for each in table.checks or () if judged and each in (judged.failed_checks or ())]
        whose = "it"
        if rejected:
            whose = f'its last write was kept from readers, as version "{rejected.info.version}"; it'
        lapses += [f"{whose} fails the check {', and '.join(broken)}"] if broken else []
        versions = store.catalog.versions(table.id)
        items = (f"instance/{each}" for each in store.catalog.instance_ids(table.id))
        return {
            "table": table.name,
            "stale": bool(found.reasons),
            "reason": "; ".join([*found.reasons, *found.doubts, *_last_read(store, info), *lapses]),
            "stale_upstream": inspector.stale_above(instance) if instance else [],
            "version": info and info.version,
            "instance_id": info and info.id,
            "rows": info and info.rows,
            "failed": counts["failed"],
            "corrected": counts["corrected"],
            "drafts": tables.draft_versions(store.layout, table),
            "operation": running.get(table.id),
            "confirmed": counts["confirmed"],
            "current": tables.current_version(store.catalog, table),
            "other_versions": [each for each in versions if info and each != info.version],
            "conflicts": cells + len(conflicts) + counts["disputed"],
            "unpushed": pushed and sum(each not in pushed.items for each in items),
            **counts,
            "doubts": found.doubts,
            "failed_checks": broken,
        }

    rows = [row(table, current_instance(store, table)) for table in store.catalog.tables()]
    # The row of a made-up table names the columns, so that a vault with no table has them too.
    columns = list(row(TableInfo(id="-", name="-", author="", operation="", created=""), None))
    return pd.DataFrame(rows, columns=columns).astype({"stale": bool, "rows": "Int64", "unpushed": "Int64"})


def _last_read(store: Store, info: InstanceInfo | None) -> list[str]:
    """When its database was last queried. A query that finds no change adds no instance."""
    if info is None or not info.reads_database:
        return []
    made = (info.id, info.unedited or info.id)
    done = (each for each in store.catalog.operations() if each.status == "succeeded")
    starts = (each.started for each in done if each.kind in _EXECUTIONS and each.instance_id in made)
    time = max(starts, default=info.created)
    return [f"its database was last read at {time}, and refresh reads it again"]


def marks(instance: Instance) -> Frame:
    conflicts = open_conflicts(instance.layout, instance.table)
    rows: list[Row] = []
    for column in instance.info.columns:
        for row, mark in instance.marks(column):
            state = "conflict" if mark.kind.holds and mark.note in conflicts else mark.state
            rows.append({"row": row, "column": column, "state": state, "note": mark.note})
    return frame_of(_MARKS, sorted(rows, key=lambda each: each["row"]))


class FileTree(str):
    """Text that a notebook shows as it is, and not in quotes."""

    def __repr__(self) -> str:
        return str(self)


def file_tree(layout: Layout, root: Path) -> FileTree:
    """A long list is cut short, unless all the rest are folders. Internal folders are not opened."""
    internal = {layout.objects, layout.calls, layout.work, layout.locks}

    def branches(folder: Path) -> Iterator[Branch]:
        entries = sorted(os.scandir(folder), key=lambda entry: (entry.is_dir(), entry.name))
        is_cut = not all(entry.is_dir() for entry in entries[_TREE_WIDTH:])
        for entry in entries[:_TREE_WIDTH] if is_cut else entries:
            is_opened = entry.is_dir(follow_symlinks=False) and Path(entry) not in internal
            name = f"{entry.name}/" if entry.is_dir() else entry.name
            yield Branch(name, list(branches(Path(entry))) if is_opened else ())
        if is_cut:
            yield Branch(f"... and {len(entries) - _TREE_WIDTH:,} more")

    return FileTree(draw(Branch(f"{root.name}/", list(branches(root)))))


def in_brief(status: pd.DataFrame) -> pd.DataFrame:
    """What `status` gives, as people read it: a word for each table's state, and the details in one text."""
    rows, brief = records(status), status[["table", "version", "rows"]]
    return brief.assign(state=list(map(_state, rows)), details=list(map(_details, rows)))


def _state(row: Row) -> str:
    if row["instance_id"] is None:
        return "empty"
    return "stale" if row["stale"] else "waiting" if row["stale_upstream"] else "current"


def _details(row: Row) -> str:
    parts = [
        row["reason"],
        row["stale_upstream"] and f"stale upstream: {', '.join(row['stale_upstream'])}",
        row["corrected"] and f"{row['corrected']:,} corrected",
        row["unpushed"] and f"{counted(row['unpushed'], 'instance')} not pushed",
        row["confirmed"] and f"{row['confirmed']:,} confirmed",
        row["kept"] and f"{row['kept']:,} kept",
        row["other_versions"] and f"other versions: {', '.join(row['other_versions'])}",
        row["drafts"] and f"draft: {', '.join(row['drafts'])}",
        row["operation"],
    ]
    return "; ".join(filter(None, parts))
