"""Carry out a plan, in one transaction."""

from tablevault.store import tables, tombstones
from tablevault.store.erase import FORGOTTEN
from tablevault.store.tombstones import Tombstone
from tablevault.writes.forget.deciding.plan import Plan
from tablevault.writes.forget.erasing.instances import stage_revisions
from tablevault.writes.forget.erasing.records import stage_log, stage_segments, stage_table
from tablevault.writes.protocol import Operation


def erase(operation: Operation, plan: Plan, tombstone: Tombstone | None, summary: str) -> None:
    """The caller blocks other commits. Files that are then unused go as the operation is released."""
    workspace, layout, catalog = operation.workspace, operation.store.layout, operation.store.catalog
    revisions = list(stage_revisions(plan, workspace))
    segments = list(stage_segments(plan, workspace))
    staged_tables = [(each, *stage_table(plan, workspace, each)) for each in catalog.tables(deleted_too=True)]
    files = [*(pair for _, pair in segments), *(pair for _, _, pairs in staged_tables for pair in pairs)]
    if tombstone:
        files.append(
            (workspace.stage(tombstones.encode(tombstone)), layout.tombstones / f"{tombstone.id}.json")
        )
    staged_log = stage_log(plan, workspace)
    notes = [summary]
    if staged_log.is_chained_anew:
        notes.append("the log was chained anew, with its free text outside the hashes")
    with operation.commit(notes=tuple(notes)) as transaction:
        transaction.replace_log(staged_log.path, staged_log.head)
        for staged, target in files:
            transaction.replace(staged, target)
        for revision in revisions:
            revision.revise(transaction)
        for info, _ in segments:
            catalog.put_segment(info)
        for before, after, _ in staged_tables:
            if after != before:
                tables.save(transaction, workspace, after)
        for each in catalog.operations():
            if (kept := plan.operation(each)) != each:
                catalog.put_operation(kept)
        for table_id in plan.tables:  # a batch would bring the rows' answers back, and a classifier has them
            for path in layout.unfinished_work(table_id):
                transaction.replace(path, workspace.scratch())
        catalog.add_erasure(*FORGOTTEN)
