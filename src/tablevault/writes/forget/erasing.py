"""Carry out a plan, in one transaction."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from tablevault.store import calls, descriptions, log, system, tables
from tablevault.store.corrections import chained, read_corrections
from tablevault.store.erase import FORGOTTEN, blanked
from tablevault.store.layout import DESCRIPTION, DRAFT_PREFIX
from tablevault.store.records import DraftInfo, SegmentInfo, TableInfo
from tablevault.store.tables import is_draft
from tablevault.store.tombstones import Tombstone, files_when_applied
from tablevault.store.workspace import Workspace
from tablevault.writes.forget.plan import ForgetPlan
from tablevault.writes.forget.revising import stage_revisions
from tablevault.writes.protocol import Operation


def erase(operation: Operation, plan: ForgetPlan, applied: Sequence[Tombstone], summary: str) -> None:
    """The caller blocks other commits. Files that are then unused go as the operation is released."""
    workspace, layout, catalog = operation.workspace, operation.store.layout, operation.store.catalog
    revisions = list(stage_revisions(plan, workspace))
    segments = list(stage_segments(plan, workspace))
    staged_tables = [(each, *stage_table(plan, workspace, each)) for each in catalog.tables(deleted_too=True)]
    files = [*(pair for _, pair in segments), *(pair for _, _, pairs in staged_tables for pair in pairs)]
    files += [(workspace.stage(data), path) for path, data in files_when_applied(layout, applied).items()]
    staged_log, head, is_chained_anew = stage_log(plan, workspace)
    notes = [summary]
    if is_chained_anew:
        notes.append("the log was chained anew, with its free text outside the hashes")
    with operation.commit(notes=tuple(notes)) as transaction:
        transaction.replace_log(staged_log, head)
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
        # A batch would bring the rows' answers back, and a classifier has them.
        for table_id in plan.tables if plan.losses.scope.only is None else ():
            for path in layout.unfinished_work(table_id):
                transaction.replace(path, workspace.scratch())
        catalog.add_erasure(*FORGOTTEN)


Replacement = tuple[Path, Path]
"""A staged file, and the one whose place it takes."""


def stage_segments(plan: ForgetPlan, workspace: Workspace) -> Iterator[tuple[SegmentInfo, Replacement]]:
    for each in plan.segments:
        path, staged = workspace.layout.segment(each.info.id), workspace.scratch()
        masks = {name: each.erased | each.trimmed.get(name, False) for name in calls.CONTENT}
        yield calls.write_segment(staged, each.info, blanked(path, masks)) or each.info, (staged, path)


def stage_table(
    plan: ForgetPlan, workspace: Workspace, table: TableInfo
) -> tuple[TableInfo, list[Replacement]]:
    """Its record, and its files of corrections and descriptions of drafts that change."""
    layout, files, checksum = workspace.layout, [], ""
    for number in range(1, 1 if table.deleted else table.corrections + 1):
        before = read_corrections(path := layout.correction_file(table, number))
        after = list(map(plan.correction, before))
        data = path.read_bytes() if after == before else msgspec.json.Encoder().encode_lines(after)
        files += [] if after == before else [(workspace.stage(data), path)]
        checksum = chained(checksum, data)
    table = table.but(corrections_checksum=checksum) if files else table
    drafts = [*filter(is_draft, layout.table(table).glob(f"{DRAFT_PREFIX}*/"))]
    for folder in (*drafts, *(layout.archive / table.id).glob("drafts/*/")):
        if (path := folder / DESCRIPTION).is_file():
            draft = descriptions.load(path, DraftInfo)
            if (text := plan.text(draft.description, table.id, draft.operation)) != draft.description:
                files.append((workspace.stage(descriptions.dump(draft.but(description=text))), path))
    return table.but(description=plan.text(table.description, table.id, table.operation)), files


def stage_log(plan: ForgetPlan, workspace: Workspace) -> tuple[Path, str, bool]:
    """Gives the file, the hash of its last line, and whether it was chained anew.

    Only lines of format 1 change their hashes, and those after them. A break in the chain stays one.
    """
    hashes: dict[str, str] = {}
    with open(workspace.layout.log, "rb") as old, open(path := workspace.scratch(), "wb") as new:
        for line in old:
            entry, stated = log.parse(line)
            if entry is None:
                is_quote = plan.quotes.has_text(line.decode(errors="replace"))
                new.write(log.damaged_line(stated) if is_quote else line)
                continue
            kept = entry.but(
                operation=plan.operation(entry.operation), previous=hashes.get(entry.previous, entry.previous)
            )
            if entry.text_hash and kept == entry:
                new.write(line)
                continue
            text, digest = log.line_of(kept if kept.previous == entry.previous else kept.but(text_hash=""))
            if digest != stated:
                hashes[stated] = digest
            new.write(text.encode())
    system.sync([path, path.parent])
    head = plan.losses.store.catalog.fact("log_head", "")
    return path, hashes.get(head, head), bool(hashes)
