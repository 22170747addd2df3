"""Which corrections and confirmations hold a lost row, and what the others become."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from tablevault.provenance.keys import rows_with_keys
from tablevault.provenance.sources import InstanceSource
from tablevault.store.corrections import correction_history
from tablevault.store.marks import Mark
from tablevault.store.records import Correction, Judged, TableInfo
from tablevault.writes.forget.deciding.losses import Losses
from tablevault.writes.forget.deciding.quotes import ERASED, Quotes


def lost_corrections(losses: Losses, operations: Collection[str]) -> dict[str, Correction]:
    """By id. If one of a cell's goes they all do, as each has the value that the one before it replaced."""
    found: dict[str, Correction] = {}
    for table in losses.store.catalog.tables():
        history = correction_history(losses.store.layout, table)
        lost = {each.id for each in history if each.operation in operations}
        if history and table.id in losses.tables:
            lost |= {*_on_lost_cells(losses, table), *_made_on_lost_cells(losses, table, history)}
        cells = {(each.key, each.column) for each in history if each.id in lost}
        found |= {each.id: each for each in history if (each.key, each.column) in cells}
        losses.tables.update([table.id] if cells else [])
    return found


def _on_lost_cells(losses: Losses, table: TableInfo) -> Iterator[str]:
    for name, loss in losses.of.items():
        instance = losses.live[name]
        for column in instance.info.schema if instance.table.id == table.id else ():
            if column.marks and len(rows := loss.holding([column.name])):
                marks = instance.stored(column.name).marks.at(rows).values()
                yield from (mark.note for mark in marks if isinstance(mark, Mark) and mark.kind.is_verdict)


def _made_on_lost_cells(losses: Losses, table: TableInfo, history: Sequence[Correction]) -> Iterator[str]:
    by_base: dict[str, list[Correction]] = defaultdict(list)
    for each in history:
        by_base[each.instance_id].append(each)
    tests = {name: losses.key_test(name) for name in losses.tables}
    own = (loss for name, loss in losses.of.items() if losses.live[name].table.id == table.id)
    erased = {
        name for loss in own for name, rows in loss.erased.items() if len(np.setdiff1d(rows, loss.dropped))
    }
    for name, made in by_base.items():
        if name in losses.of:
            rows = rows_with_keys(InstanceSource(losses.live[name]), [each.key for each in made]).tolist()
            lost = {column: losses.of[name].holding([column]) for column in {each.column for each in made}}
            yield from (each.id for each, row in zip(made, rows, strict=True) if row in lost[each.column])
        for each in made:
            is_unknown = name not in losses.live
            if any(cell.table_id in tests and tests[cell.table_id](cell.key) for cell in each.judged) or (
                is_unknown and (tests[table.id](each.key) or each.column in erased)
            ):
                yield each.id


def as_kept(losses: Losses, quotes: Quotes, lost: Mapping[str, Correction], each: Correction) -> Correction:
    if each.id in lost:
        facts = {
            name: getattr(each, name) for name in ("id", "author", "created", "operation", "instance_id")
        }
        return Correction(key="null", column=each.column, withdrawn=True, erased=True, **facts)
    return each.but(
        reason=ERASED if quotes.has_text(each.reason) else each.reason,
        failure=ERASED if quotes.in_error(each.failure or "") else each.failure,
        judged=tuple(_moved(losses, each, cell) for cell in each.judged),
    )


def _moved(losses: Losses, correction: Correction, cell: Judged) -> Judged:
    """A row of a table with no key is named by its position, which the dropped rows change."""
    base = losses.live.get(correction.instance_id)
    info = base.info if base else losses.store.catalog.instance(correction.instance_id, archived=True)
    edge = next((each for each in info.lineage if each.table_id == cell.table_id), None) if info else None
    if info is None or edge is None or edge.primary_key or not cell.key.isdecimal():
        return cell
    row = int(cell.key)
    return cell.but(key=str(row - int(np.searchsorted(losses.dropped(info, edge), row))))
