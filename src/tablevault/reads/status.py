"""A line for each table of a vault. It loads little, so that the command starts quickly."""

from collections.abc import Iterable
from typing import Any

from tablevault.errors import counted
from tablevault.reads.staleness import Inspector, Staleness
from tablevault.store import tables
from tablevault.store.corrections import open_conflicts
from tablevault.store.disputes import conflicts_text
from tablevault.store.ending import unfinished_operations
from tablevault.store.instances import Instance
from tablevault.store.lookup import current_instance, last_rejected
from tablevault.store.marks import COUNTED
from tablevault.store.notes import NoteKind, lapse_note
from tablevault.store.records import InstanceInfo, TableInfo
from tablevault.store.shared import default_remote, remote_state
from tablevault.store.store import Store

Row = dict[str, Any]
_EXECUTIONS = ("ingest", "refresh", "run", "execute_instance")


def status_rows(store: Store, chosen: Iterable[TableInfo] | None = None) -> list[Row]:
    """One for each table, about the instance that readers get."""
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

    return [row(each, current_instance(store, each)) for each in chosen or store.catalog.tables()]


def _last_read(store: Store, info: InstanceInfo | None) -> list[str]:
    """When its database was last queried. A query that finds no change adds no instance."""
    if info is None or not info.reads_database:
        return []
    made = (info.id, info.unedited or info.id)
    done = (each for each in store.catalog.operations() if each.status == "succeeded")
    starts = (each.started for each in done if each.kind in _EXECUTIONS and each.instance_id in made)
    time = max(starts, default=info.created)
    return [f"its database was last read at {time}, and refresh reads it again"]


def in_brief(rows: Iterable[Row]) -> list[Row]:
    """As people read them: a word for each table's state, and the details in one text."""
    own = ("table", "version", "rows")
    return [{n: row[n] for n in own} | {"state": _state(row), "details": _details(row)} for row in rows]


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
