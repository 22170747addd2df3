"""Decide which corrections hold in an instance that is being built, and apply them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tablevault.builders.builder import Builder
from tablevault.engine.run import Made, Run
from tablevault.engine.steps.shape import Shape
from tablevault.errors import NotFoundError
from tablevault.references.resolve import Use
from tablevault.references.source import Source
from tablevault.store.columns import Mark
from tablevault.store.records import Correction, Edge
from tablevault.text.wording import counted
from tablevault.values import hashing, tagged
from tablevault.values.column import Column, Rows
from tablevault.values.keys import find_rows, key_text
from tablevault.values.plain import Artifact, UnstorableError, named

FIELD = "corrections"
"""The field that lineage names for cells that only a correction looks at."""


def rows_with_keys(source: Source, keys: Sequence[str]) -> Rows:
    """The position of each key, given as tagged JSON; -1 where there is none."""
    values = tagged.decode_all(key.encode() for key in keys)
    width = len(source.primary_key)
    if not width:
        return np.array([v if type(v) is int and 0 <= v < source.length else -1 for v in values], np.int64)
    parts = [
        [v] if width == 1 else v if type(v) is list and len(v) == width else [None] * width for v in values
    ]
    wanted = [Column.of([part[number] for part in parts]) for number in range(width)]
    return find_rows([source.column(name) for name in source.primary_key], wanted)


def key_texts(source: Source, rows: Rows) -> list[str]:
    """The key of each row as tagged JSON: the reverse of `rows_with_keys`."""
    parts = [[named(value) for value in source.column(name).values(rows)] for name in source.primary_key]
    keys = zip(*parts, strict=True) if len(parts) > 1 else parts[0] if parts else rows.tolist()
    return [key_text(key) for key in keys]


def cell_digests(source: Source, column: str, rows: Rows) -> list[str | None]:
    """What a correction keeps of each cell. None for a row that is not there."""
    cells = source.cells(column)
    return [
        None if row < 0 else "failed" if row in cells.failed else hashing.digest(value)
        for row, value in zip(rows.tolist(), cells.values(rows), strict=True)
    ]


def lapse_note(name: str, count: int) -> str:
    return f"{name}: {counted(count, 'correction')} lapsed, as what was judged has changed"


@dataclass
class AppliedCorrections:
    """For one builder's columns: the values that corrections set, and the marks that they leave."""

    cells: dict[str, dict[int, Any]] = field(default_factory=lambda: defaultdict(dict))
    marks: dict[str, dict[int, Mark]] = field(default_factory=lambda: defaultdict(dict))
    edges: list[Edge] = field(default_factory=list)

    def add(self, correction: Correction, row: int, value: Any, *, holds: bool) -> None:
        self.marks[correction.column][row] = Mark("corrected" if holds else "lapsed", correction.id)
        if holds:
            self.cells[correction.column][row] = value

    def fully_corrected_rows(self, columns: Sequence[str]) -> set[int]:
        """The rows that need no call, since all their cells are corrected."""
        return set.intersection(*(set(self.cells[name]) for name in columns))

    def summary(self) -> list[Any]:
        return sorted(
            [name, row, mark.state, mark.note]
            for name in self.marks
            for row, mark in self.marks[name].items()
        )

    def apply(self, made: Made) -> None:
        for name, cells in self.cells.items():
            if cells:
                made.columns[name] = made.columns[name].with_cells(cells)
        made.marks = {name: marks for name, marks in self.marks.items() if marks}
        made.edges += self.edges


def placed(run: Run, columns: Sequence[str], own: Source) -> list[tuple[Correction, int]]:
    """The corrections of these columns, each with its row. One whose row is gone waits for its return."""
    mine = [each for each in run.corrections if each.column in columns and each.column not in own.primary_key]
    if not mine or not own.primary_key:
        return []
    rows = rows_with_keys(own, [each.key for each in mine]).tolist()
    return [(each, row) for each, row in zip(mine, rows, strict=True) if row >= 0]


def judge(
    run: Run,
    builder: Builder,
    uses: Sequence[Use],
    own: Source,
    cases: Sequence[tuple[Correction, int]],
    applied: AppliedCorrections,
) -> None:
    """A correction of a computed cell holds while every cell that it judged is as it was."""
    asked: dict[tuple[str, str], set[str]] = defaultdict(set)
    for correction, _ in cases:
        for cell in correction.judged:
            asked[cell.table_id, cell.column].add(cell.key)
    now: dict[tuple[str, str, str], set[str | None]] = defaultdict(set)
    for (table_id, column), keys in asked.items():
        for source in _sources(run, table_id, uses, own):
            if column in source.names:
                rows = rows_with_keys(source, ordered := sorted(keys))
                if growing := source.growing.get(column):
                    rows[rows >= len(growing.cells)] = -1
                for key, digest in zip(ordered, cell_digests(source, column, rows), strict=True):
                    now[table_id, column, key].add(digest)
                use = Use(f"<<{'self' if source is own else source.name}>>", source, (column,), False)
                applied.edges.append(run.edge(builder, FIELD, use))
    for correction, row in cases:
        fits, value = _value(run, builder, correction)
        holds = all(cell.digest in now[cell.table_id, cell.column, cell.key] for cell in correction.judged)
        applied.add(correction, row, value, holds=fits and holds)


def judge_index(run: Run, builder: Builder, made: Made, own: Source) -> AppliedCorrections:
    """A correction of an index column holds while the value that it replaced is the same."""
    applied = AppliedCorrections()
    for correction, row in placed(run, list(made.columns), own):
        fits, value = _value(run, builder, correction)
        now = tagged.encode(made.columns[correction.column].value(row)).decode()
        is_carried = row in run.carried and now == correction.value
        applied.add(correction, row, value, holds=fits and (now == correction.replaced or is_carried))
    return applied


def _sources(run: Run, table_id: str, uses: Sequence[Use], own: Source) -> list[Source]:
    """The instances of a table that the builder reads, or else its latest."""
    read = [
        use.source
        for use in uses
        if (found := run.inputs.instance(use.source)) and found.table.id == table_id
    ]
    if table_id == run.table.id:
        return [own, *dict.fromkeys(read)]
    if read:
        return list(dict.fromkeys(read))
    try:
        return [
            run.inputs.find(table.name, None) for table in run.job.snapshot.tables if table.id == table_id
        ]
    except NotFoundError:
        return []


def _value(run: Run, builder: Builder, correction: Correction) -> tuple[bool, Any]:
    """Whether a correction's value still fits its column, and that value."""
    value = tagged.decode(correction.value.encode())
    if type(value) is Artifact:
        return run.workspace.objects.adopt(value.checksum), value
    try:
        (dtype,) = Shape([correction.column], builder.spec.dtypes).dtypes
        return value is None or not dtype.is_artifact, dtype.fit(value)
    except UnstorableError:
        return False, None
