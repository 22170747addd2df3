"""Make a new instance from a finished one, with some cells set by an author."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tablevault.engine.corrections import cell_digests
from tablevault.engine.replay import Replay
from tablevault.operations.protocol import Operation
from tablevault.references.resolved import Resolved
from tablevault.store import instances, names
from tablevault.store.calls import put_origins
from tablevault.store.columns import Mark, Marked, put_column
from tablevault.store.instances import Instance, StagedInstance
from tablevault.store.records import Correction, InstanceInfo, Judged
from tablevault.values import tagged
from tablevault.values.column import Column, Rows
from tablevault.values.keys import key_text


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
    added: dict[str, Column] = field(default_factory=dict)
    corrections: list[Correction] = field(default_factory=list)

    def correct(
        self, column: str, values: Mapping[int, Any], reason: str, standing: Sequence[Correction]
    ) -> None:
        """Set cells that the base has, as corrections."""
        base, operation = self.base, self.operation
        then = np.array([row if self.rows is None else self.rows[row] for row in values], np.int64)
        replay = Replay(operation.store, base, latest_if_deleted=True)
        marks, earlier = dict(base.marks(column)), {each.id: each for each in standing}
        stamp = names.new_id("fix")
        olds, judged = replay.own.column(column).values(then), _judged(replay, base, column, then)
        for (row, value), before, old, cells in zip(values.items(), then.tolist(), olds, judged, strict=True):
            mark = marks.get(before)
            again = earlier.get(mark.note) if mark and mark.state == "corrected" else None
            correction = Correction(
                id=f"{stamp}-{len(self.corrections)}",
                key=key_text(replay.own.key(before)),
                column=column,
                value=tagged.encode(value).decode(),
                replaced=again.replaced if again else tagged.encode(old).decode(),
                author=operation.info.author,
                reason=reason,
                created=names.now(),
                operation=operation.id,
                instance_id=base.info.id,
                judged=cells,
            )
            self.corrections.append(correction)
            self.cells[column][row] = value
            self.marks[column][row] = Mark("corrected", correction.id)

    def stage(self, **changes: Any) -> StagedInstance:
        base, objects = self.base, self.operation.workspace.objects
        kept = [name for name in self.order or base.info.columns if name not in self.added]
        base.require_lent(objects, [base.column_info(name) for name in kept], base.info.builders)
        schema = {name: put_column(objects, name, Marked(column)) for name, column in self.added.items()}
        for name in kept:
            schema[name] = before = base.column_info(name)
            if self.rows is not None or self.cells.get(name) or self.marks.get(name):
                schema[name] = put_column(objects, name, self._edited(name), before).but(
                    builder=before.builder
                )
        builders = []
        for builder in base.info.builders:
            if self.rows is not None:
                origins = base.origins(builder).take(self.rows)
                builder = builder.but(calls=put_origins(objects, origins), segments=origins.used())
            is_same = self.rows is None and all(
                schema.get(name) == base.info.columns.get(name) for name in builder.columns
            )
            builders.append(
                builder if is_same and set(builder.columns) <= set(kept) else builder.but(signature=None)
            )
        # Only a corrected cell makes what read it stale. Rows that were added or dropped do not.
        corrected = {each.column for each in self.corrections}
        moved = {base.column_info(name).digest: schema[name].digest for name in kept if name not in corrected}
        lineage = [
            edge.but(columns={name: moved.get(digest, digest) for name, digest in edge.columns.items()})
            if edge.table == "self"
            else edge
            for edge in base.info.lineage
        ]
        is_current = base.info.corrections == base.table.corrections
        info: InstanceInfo = base.info.but(
            origin=base.info.id,
            edited=True,
            rows=base.info.rows if self.rows is None else len(self.rows),
            schema=tuple(schema[name] for name in self.order or base.info.columns),
            builders=tuple(builders),
            lineage=tuple(lineage),
            corrections=base.info.corrections + (is_current and bool(self.corrections)),
            notes=(),
        )
        return instances.stage(
            self.operation.workspace, info.but(**changes), base.builder_texts(), base.module_texts()
        )

    def _edited(self, name: str) -> Marked:
        marked = self.base.marked(name)
        column, marks = marked.column, dict(marked.marks)
        if self.rows is not None:
            column = column.take(self.rows)
            marks = {row: marks[before] for row, before in enumerate(self.rows.tolist()) if before in marks}
        if self.cells.get(name):
            column = column.with_cells(self.cells[name])
        changed = {**marks, **self.marks.get(name, {})}
        failed = {row: mark.note for row, mark in changed.items() if mark and mark.state == "failed"}
        column = replace(column, failed={**column.failed, **failed})
        return Marked(column, {row: mark for row, mark in changed.items() if mark and row not in failed})


def _judged(replay: Replay, base: Instance, column: str, rows: Rows) -> list[tuple[Judged, ...]]:
    """For each row, the source cells that the column's row-dependent arguments read."""
    builder = base.info.builder(base.column_info(column).builder)
    if builder is None or builder.index:
        return [()] * len(rows)
    inputs = [each for _, each in replay.inputs(builder, rows) if isinstance(each, Resolved)]
    found = []
    for at in range(len(rows)):
        cells = []
        for read in (read for each in inputs for read in each.reads(at) if read.varies):
            table_id, keys = (
                replay.instances[read.source].table.id,
                [key_text(read.source.key(row)) for row in read.rows.tolist()],
            )
            for name in read.columns:
                digests = cell_digests(read.source, name, read.rows)
                cells += [
                    Judged(table_id, key, name, digest or "")
                    for key, digest in zip(keys, digests, strict=True)
                ]
        found.append(tuple(dict.fromkeys(cells)))
    return found
