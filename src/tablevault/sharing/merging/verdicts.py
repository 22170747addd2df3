"""Bring an instance's cells in line with its table's corrections, without running any builder."""

from collections.abc import Sequence

import numpy as np

from tablevault.engine.corrections import placed
from tablevault.provenance.sources import source_of
from tablevault.store.corrections import correction_history, standing_corrections
from tablevault.store.marks import Mark
from tablevault.store.records import Correction
from tablevault.values import tagged
from tablevault.values.plain import Artifact
from tablevault.writes.corrections.correcting import restore
from tablevault.writes.corrections.editing import Edit
from tablevault.writes.corrections.judging import judged_cells


def follow_corrections(edit: Edit) -> None:
    """`edit.corrections` gains those that took effect or ended. They are on record already."""
    base = edit.base
    standing = standing_corrections(base.layout, base.table, None, base.info.renames)
    history = {each.id: each for each in correction_history(base.layout, base.table, None, base.info.renames)}
    order = [name for builder in base.info.builders for name in builder.columns if name in base.info.columns]
    own = source_of(base)
    for column in dict.fromkeys([*order, *base.info.columns]):
        marks = {row: mark for row, mark in base.marks(column) if mark.is_correction}
        predicted = base.predictions(column) if standing else {}
        wanted = {row: each for each, row in placed(standing, [column], own)}
        due = {row: each for row, each in wanted.items() if row not in marks or marks[row].note != each.id}
        holding = dict(zip(due, _hold(edit, column, due, marks, history), strict=True))
        for row, mark in marks.items():
            if (row not in wanted or holding.get(row) is False) and mark.note in history:
                edit.marks[column][row] = None
                edit.corrections.append(history[mark.note])
                if mark.holds:
                    restore(edit, column, row, mark)
        for row, correction in due.items():
            edit.corrections.append(correction)
            if holding[row]:
                edit.cells[column][row], edit.marks[column][row] = _value(correction), Mark.of(correction)
            elif (
                not edit.marks[column].get(row)
                and row not in base.stored(column).failed
                and row not in predicted
            ):
                edit.marks[column][row] = Mark("lapsed", correction.id)


def _value(correction: Correction) -> object:
    return tagged.decode(correction.value.encode())


def _hold(
    edit: Edit,
    column: str,
    due: dict[int, Correction],
    marks: dict[int, Mark],
    history: dict[str, Correction],
) -> Sequence[bool]:
    """Whether the cells that each was based on are as they were."""
    base, objects = edit.base, edit.operation.workspace.objects
    if not due:
        return []
    rows, builder = np.array(list(due), np.int64), base.info.builder(base.column_info(column).builder)
    if builder and not builder.index:
        judged = judged_cells(edit.operation.store, base, column, rows, edit.source())
        holds = [set(cells) == set(each.judged) for cells, each in zip(judged, due.values(), strict=True)]
    else:
        cells = dict(
            zip(due, (tagged.encode(each).decode() for each in base.stored(column).values(rows)), strict=True)
        )
        cells |= {
            row: history[mark.note].replaced
            for row, mark in marks.items()
            if mark.holds and mark.note in history
        }
        holds = [cells[row] == each.replaced for row, each in due.items()]
    values = map(_value, due.values())
    return [
        ok and (type(value) is not Artifact or objects.adopt(value.checksum))
        for ok, value in zip(holds, values, strict=True)
    ]
