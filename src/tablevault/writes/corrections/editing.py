"""Make a new instance from a finished one, with some cells set by an author."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import numpy as np

from tablevault.builders.references.source import Source
from tablevault.provenance.inputs import BuilderInputs
from tablevault.provenance.rows import key_texts
from tablevault.provenance.sources import InstanceCache
from tablevault.store import names
from tablevault.store.arrivals import arrivals_at
from tablevault.store.column_writer import put_column
from tablevault.store.columns import Marked, StoredColumn
from tablevault.store.corrections import find_corrections
from tablevault.store.instances import Instance
from tablevault.store.marks import Fact, Mark, as_mark
from tablevault.store.origins import with_origins
from tablevault.store.patching import patched
from tablevault.store.records import SELF, Correction, Edge, InstanceInfo
from tablevault.store.staging import StagedInstance, stage
from tablevault.values import tagged
from tablevault.values.column import AnyColumn, Rows
from tablevault.values.plain import Failure
from tablevault.writes.corrections.judging import judged_cells
from tablevault.writes.protocol import Operation


@dataclass
class Edit:
    """Changes to `base`. Rows count in the new instance."""

    operation: Operation
    base: Instance
    rows: Rows | None = None
    """Each row's position in the base, or -1 for a new row. None if the rows are the same."""
    order: Sequence[str] | None = None
    """The columns, if they differ."""
    cells: dict[str, dict[int, Any]] = field(default_factory=lambda: defaultdict(dict))
    marks: dict[str, dict[int, Mark | None]] = field(default_factory=lambda: defaultdict(dict))
    added: dict[str, Marked] = field(default_factory=dict)
    corrections: list[Correction] = field(default_factory=list)

    def correct(
        self, values: Mapping[str, Mapping[int, Any]], reason: str, *, confirms: bool = False
    ) -> None:
        """Correct cells that the base has, by column and row. With `confirms`, no value changes."""
        base, operation = self.base, self.operation
        for column, cells in () if confirms else values.items():
            self.cells[column].update(cells)
        edited = self.source()
        stamp = self.corrections[0].id.rpartition("-")[0] if self.corrections else names.new_id("fix")
        created = names.now()
        for column, cells in values.items():
            rows = np.array(list(cells), np.int64)
            then = rows if self.rows is None else self.rows[rows]
            stored = base.stored(column)
            marks = {at: as_mark(fact) for at, fact in stored.marks.at(then).items()}
            earlier = find_corrections(
                base.layout, base.table, [mark.note for mark in marks.values() if mark.holds]
            )
            for row, at, key, old, judged in zip(
                cells,
                range(len(rows)),
                key_texts(edited, rows),
                stored.values(then),
                judged_cells(operation.store, base, column, then, edited),
                strict=True,
            ):
                mark = marks.get(at)
                again = earlier.get(mark.note) if mark else None
                correction = Correction(
                    id=f"{stamp}-{len(self.corrections)}",
                    key=key,
                    column=column,
                    value=tagged.encode(cells[row]).decode(),
                    replaced=again.replaced if again else tagged.encode(old).decode(),
                    author=operation.info.author,
                    reason=reason,
                    created=created,
                    operation=operation.id,
                    instance_id=base.info.id,
                    judged=judged,
                    confirmed=confirms,
                    failure=again.failure
                    if again
                    else mark.note
                    if mark and mark.state == "failed"
                    else None,
                    prediction=again.prediction
                    if again
                    else mark.note
                    if mark and mark.state == "predicted"
                    else None,
                )
                self.corrections.append(correction)
                self.marks[column][row] = Mark.of(correction)

    def source(self) -> Source:
        """The new instance, as it is so far."""
        info = self.base.info
        return Source(
            self.base.table.name,
            self.length,
            list(self.order or info.columns),
            info.primary_key,
            self._column,
        )

    @property
    def length(self) -> int:
        return self.base.info.rows if self.rows is None else len(self.rows)

    def _column(self, name: str) -> AnyColumn:
        if name not in self.added and self.rows is None and not self.cells.get(name):
            return self.base.stored(name)
        return (self.added[name] if name in self.added else self._edited(name)).column

    def stage(self, **changes: Any) -> StagedInstance:
        base, objects = self.base, self.operation.workspace.objects
        kept = [name for name in self.order or base.info.columns if name not in self.added]
        base.require_linked(objects, [base.column_info(name) for name in kept], base.info.builders)
        schema = {
            name: put_column(objects, name, marked, base.lend(objects, name))
            for name, marked in self.added.items()
        }
        for name in kept:
            schema[name] = before = base.column_info(name)
            stored, is_key = StoredColumn(before, objects.find), name in base.info.primary_key
            if self.rows is not None:
                written = put_column(
                    objects, name, self._edited(name), stored, moved=self._moved, is_key=is_key
                )
                schema[name] = written.but(builder=before.builder, former_names=before.former_names)
            elif self.cells.get(name) or self.marks.get(name):
                facts = {row: _fact(mark) for row, mark in self.marks[name].items()}
                schema[name] = patched(objects, stored, self.cells[name], facts).info
        builders = []
        for builder in base.info.builders:
            if self.rows is not None:
                builder = with_origins(
                    objects, builder.but(blocks=None), base.origins(builder).take(self.rows)
                )
            is_same = self.rows is None and all(
                schema.get(name) == base.info.columns.get(name) for name in builder.columns
            )
            builders.append(
                builder if is_same and set(builder.columns) <= set(kept) else builder.but(signature=None)
            )
        is_current = base.info.corrections == base.table.corrections
        info: InstanceInfo = base.info.but(
            origin=base.info.id,
            edited=True,
            aside=msgspec.UNSET,
            unedited=base.info.unedited or (None if base.info.edited else base.info.id),
            rows=self.length,
            schema=tuple(schema[name] for name in self.order or base.info.columns),
            builders=tuple(builders),
            arrivals=arrivals_at(base, objects, self.rows),
            lineage=self._lineage({name: schema[name].digest for name in kept}),
            corrections=base.info.corrections + (is_current and bool(self.corrections)),
        ).with_notes([])
        return stage(
            self.operation.workspace, info.but(**changes), base.builder_texts(), base.module_texts(), base
        )

    def _moved(self, rows: Rows) -> Rows:
        assert self.rows is not None
        places = np.full(self.base.info.rows + 1, -1, np.int64)
        places[self.rows] = np.arange(len(self.rows))
        return places[rows]

    def _lineage(self, digests: Mapping[str, str]) -> tuple[Edge, ...]:
        """Only a corrected cell makes what read it stale. Rows that were added or dropped do not."""
        base, corrected = self.base, {each.column for each in self.corrections}
        moved = {base.column_info(name).digest: now for name, now in digests.items() if name not in corrected}
        # A builder that reads its own earlier rows could record no digest of a column that it was making.
        own_reads: dict[tuple[str | None, str], dict[str, str]] = defaultdict(dict)
        cache = InstanceCache(self.operation.store)
        for builder in base.info.builders:
            mine = corrected.intersection(builder.columns, base.info.columns)
            if builder.index or not mine:
                continue
            for use in BuilderInputs(cache, base, builder, latest_if_deleted=True).uses():
                for name in mine.intersection(use.columns) if use.source is cache.source(base) else ():
                    own_reads[builder.name, use.reference][name] = base.column_info(name).digest

        def carried(edge: Edge) -> Edge:
            columns = {name: moved.get(digest, digest) for name, digest in edge.columns.items()}
            return edge.but(columns=own_reads[edge.builder, edge.reference] | columns)

        return tuple(carried(edge) if edge.table == SELF else edge for edge in base.info.lineage)

    def _edited(self, name: str) -> Marked:
        marked = self.base.marked(name)
        column, marks = marked.column, dict(marked.marks)
        if self.rows is not None:
            column = column.take(self.rows)
            marks = {row: marks[before] for row, before in enumerate(self.rows.tolist()) if before in marks}
        if self.cells.get(name):
            column = column.with_cells(self.cells[name])
        changed = {**marks, **self.marks.get(name, {})}
        failed = {row: Failure(mark.note) for row, mark in changed.items() if mark and mark.state == "failed"}
        column = replace(column, failed={**column.failed, **failed})
        return Marked(column, {row: mark for row, mark in changed.items() if mark and row not in failed})


def _fact(mark: Mark | None) -> Fact | None:
    return Failure(mark.note) if mark and mark.state == "failed" else mark
