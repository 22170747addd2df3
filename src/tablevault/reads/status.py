"""`status`: one line for each table."""

from typing import Any

import pandas as pd

from tablevault.provenance.staleness import Inspector, Staleness
from tablevault.store import tables
from tablevault.store.corrections import open_conflicts
from tablevault.store.ending import unfinished_operations
from tablevault.store.lookup import current_instance
from tablevault.store.marks import COUNTED
from tablevault.store.notes import NoteKind
from tablevault.store.shared import default_remote, remote_state
from tablevault.store.store import Store
from tablevault.values.wording import counted

_STATUS_COLUMNS = [
    "table",
    "stale",
    "reason",
    "stale_upstream",
    "version",
    "instance_id",
    "rows",
    "failed",
    "corrected",
    "drafts",
    "operation",
    "confirmed",
    "current",
    "other_versions",
    "conflicts",
    "unpushed",
]


def status(store: Store) -> pd.DataFrame:
    """One row for each table, about the instance that readers get."""
    inspector = Inspector(store)
    store.finish_commit()
    rows: list[dict[str, Any]] = []
    pushed = remote_state(store.layout, address) if (address := default_remote(store.layout)) else None
    running = {each.table_id: each for each in unfinished_operations(store)}
    for table in store.catalog.tables():
        instance, operation = current_instance(store, table), running.get(table.id)
        found = inspector.staleness(instance) if instance else Staleness(doubts=["it has no instance yet"])
        notes = instance.info.typed_notes if instance else ()
        lapses = [str(note) for note in notes if note.kind in (NoteKind.LAPSED, NoteKind.ORPHANED)]
        conflicts = [str(note) for note in notes if note.kind is NoteKind.CONFLICT]
        cells = len(open_conflicts(store.layout, table))
        lapses += [*conflicts, f"{counted(cells, 'cell')} in conflict"] if cells else conflicts
        rows.append(
            {
                "table": table.name,
                "stale": bool(found.reasons),
                "reason": "; ".join([*found.reasons, *found.doubts, *lapses]),
                "stale_upstream": inspector.stale_above(instance) if instance else [],
                "version": instance and instance.info.version,
                "instance_id": instance and instance.info.id,
                "rows": instance and instance.info.rows,
                **{state: instance.info.count(state) if instance else 0 for state in COUNTED},
                "drafts": tables.draft_versions(store.layout, table),
                "current": table.current or None,
                "other_versions": [
                    each
                    for each in store.catalog.versions(table.id)
                    if instance and each != instance.info.version
                ],
                "conflicts": cells + len(conflicts),
                "unpushed": pushed
                and sum(
                    f"instance/{each}" not in pushed.items for each in store.catalog.instance_ids(table.id)
                ),
                "operation": operation and f"{operation.id} ({operation.status})",
            }
        )
    return pd.DataFrame(rows, columns=list(dict.fromkeys([*_STATUS_COLUMNS, *COUNTED]))).astype(
        {"stale": bool, "rows": "Int64", "unpushed": "Int64"}
    )
