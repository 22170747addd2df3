"""Explain one cell, and follow its sources upstream."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from tablevault.builders.references import syntax
from tablevault.builders.references.syntax import parse_value
from tablevault.builders.spec import FEATURES_FIELD
from tablevault.errors import ArgumentError
from tablevault.provenance.computed import prediction_under
from tablevault.provenance.keys import find_row
from tablevault.provenance.row_maps import CONDITION_FIELD, SourceCells, whole_columns
from tablevault.provenance.sources import InstanceCache
from tablevault.provenance.stored_builder import WHEN_FIELD, StoredBuilder
from tablevault.reads.explain.calls import Attempts, explain_prediction, read_attempts
from tablevault.reads.explain.explanation import CellCorrection, Code, Explanation, Setting
from tablevault.reads.explain.made_by import (
    MadeBy,
    delivered_file,
    find_made_by,
    same_row,
    source_file,
    unedited,
)
from tablevault.reads.listing import json_text
from tablevault.reads.recorded import edge_to, saw
from tablevault.store.arrivals import delivery_of
from tablevault.store.corrections import find_correction, open_conflicts
from tablevault.store.instances import Instance
from tablevault.store.lookup import find_instance, find_table
from tablevault.store.marks import Mark
from tablevault.store.records import BuilderInfo, Correction
from tablevault.store.store import Store
from tablevault.values import tagged
from tablevault.values.column import Rows
from tablevault.values.plain import Artifact, named
from tablevault.values.text import shorten

MOST_CELLS = 200
"""In one explanation, besides the direct sources of the cell that was asked about."""
MAX_DEPTH = 100

_OPTIONS = {"on_error": "fail", "force_execute": False, "max_cost": None, "executor": None}


@dataclass
class _Node:
    """A cell on its way to being explained."""

    instance: Instance
    row: int
    column: str
    read: SourceCells | None = None
    own: Explanation | None = None
    inputs: list["_Node | Explanation"] = field(default_factory=list)
    settings: dict[str, list["_Node | Explanation"]] = field(default_factory=dict)
    omitted: int = 0


def explain(
    store: Store, name: str, key: Any, column: str, instance_id: str | None, depth: int, width: int
) -> Explanation:
    if type(depth) is not int or not 0 <= depth <= MAX_DEPTH:
        raise ArgumentError(f"depth is a whole number from 0 to {MAX_DEPTH}, not {shorten(depth)}")
    if type(width) is not int or width < 1:
        raise ArgumentError(f"width is a whole number from 1 up, not {shorten(width)}")
    if not isinstance(column, str):
        raise ArgumentError(f"a column's name is text, not {shorten(column)}")
    instance = find_instance(store, find_table(store, name), instance_id)
    instance.column_info(column)
    result = _Explainer(store, width).explain(_Node(instance, find_row(instance, key), column), depth)
    saw([edge_to(instance, [column], instance_id)], lambda: store.layout.scrub(json_text(result.to_dict())))
    return result


class _Explainer:
    def __init__(self, store: Store, width: int) -> None:
        self._store, self._cache, self._width = store, InstanceCache(store), width
        self._left = MOST_CELLS

    def explain(self, root: _Node, depth: int) -> Explanation:
        """Level by level, so that near sources are never crowded out by far ones."""
        level = [root]
        for distance in range(depth + 1):
            makers = [
                find_made_by(self._cache, node.instance, node.row, node.column, self._mark(node))
                for node in level
            ]
            attempts = read_attempts(self._store, filter(None, (each.origin for each in makers)))
            for node, made_by in zip(level, makers, strict=True):
                node.own, reads, settings = self._describe(
                    node, made_by, attempts.get(made_by.origin or ("", 0))
                )
                if distance < depth:
                    node.inputs, node.omitted = self._follow(node, reads, is_bounded=node is not root)
                    for name, cells in settings.items():
                        node.settings[name], _ = self._follow(node, cells, is_bounded=node is not root)
                else:
                    node.omitted = sum(each.count for each in _distinct(reads))
            below = (
                each for node in level for part in (node.inputs, *node.settings.values()) for each in part
            )
            level = [each for each in below if isinstance(each, _Node)]
        return _finished(root)

    def _follow(
        self, node: _Node, reads: Sequence[SourceCells], *, is_bounded: bool
    ) -> tuple[list[_Node | Explanation], int]:
        found: list[_Node | Explanation] = []
        omitted = 0
        for read in _distinct(reads):
            room = min(self._width, self._left) if is_bounded else self._width
            shown = list(islice(self._cells(node, read), room))
            if is_bounded:
                self._left -= len(shown)
            omitted += read.count - len(shown)
            found += shown
        return found, omitted

    def _cells(self, node: _Node, read: SourceCells) -> Iterator[_Node | Explanation]:
        if read.instance and read.rows is not None:
            for row in self._own_row_first(node, read.instance, read.rows, len(read.columns)):
                yield from (_Node(read.instance, row, name, read) for name in read.columns)
            return
        for name in read.columns:
            yield Explanation(
                table=read.table,
                instance_id=read.instance.info.id if read.instance else None,
                column=name,
                state="metadata" if not read.instance else "deleted" if read.instance.archived else "unknown",
                field=read.field,
                reference=read.reference,
            )

    def _own_row_first(self, node: _Node, source: Instance, rows: Rows, columns: int) -> list[int]:
        """Of a selection that is cut short, the row with the cell's own key is the one to show."""
        shown: list[int] = rows[: self._width].tolist()
        key = source.info.primary_key
        if len(rows) < 2 or not key or not set(key) <= set(node.instance.info.primary_key):
            return shown
        own = same_row(self._cache, node.instance, node.row, source)
        is_cut_off = own in rows[self._width // columns :]
        return [own, *(row for row in shown if row != own)] if is_cut_off else shown

    def _mark(self, node: _Node) -> Mark | None:
        source = self._cache.source(node.instance)
        return source.kept(("marks", node.column), lambda: node.instance.stored(node.column)).mark(node.row)

    def _inputs(self, made_by: MadeBy) -> StoredBuilder:
        name = made_by.builder.name if made_by.builder else None
        return self._cache.source(made_by.instance).kept(
            ("inputs", name), lambda: StoredBuilder(self._cache, made_by.instance, made_by.builder)
        )

    def _describe(
        self, node: _Node, made_by: MadeBy, attempts: Attempts | None
    ) -> tuple[Explanation, list[SourceCells], dict[str, list[SourceCells]]]:
        """A cell's own facts, the cells that it was made from, and those that each setting was."""
        source, mark, made = self._cache.source(node.instance), self._mark(node), made_by.instance.info
        cell = Explanation(
            table=node.instance.table.name,
            instance_id=node.instance.info.id,
            key=source.key(node.row),
            row=node.row,
            column=node.column,
            value=_openable(source.stored(node.column).value(node.row)),
            state="written",
            author=made.author,
            process_id=made.operation,
            time=made.created,
            made_in=made.id,
            description=made.description,
            field=node.read.field if node.read else None,
            reference=node.read.reference if node.read else None,
        )
        settings: dict[str, list[SourceCells]] = {}
        if made_by.builder:
            cell, reads = self._computed(cell, made_by, made_by.builder, attempts, mark is not None)
            settings = dict(self._setting_cells(made_by, cell))
            if mark and not attempts and (predicted := self._predicted(node, made_by.builder, mark)):
                prediction = explain_prediction(
                    self._cache, made_by, *predicted, lists_keys=node.read is None
                )
                cell, inputs = replace(cell, prediction=prediction), self._inputs(made_by)
                reads += inputs.cells(FEATURES_FIELD, inputs.features, made_by.row) if inputs.features else []
        else:
            reads = self._inputs(made_by).dependencies()
        cell = self._as_delivered(cell, node)
        return self._marked(cell, node.instance, mark) if mark else cell, reads, settings

    def _predicted(self, node: _Node, builder: BuilderInfo, mark: Mark) -> tuple[Mark, Any] | None:
        """The mark and the label of a cell's prediction, also of one under an author's value."""
        if mark.state == "predicted":
            return mark, self._cache.source(node.instance).stored(node.column).value(node.row)
        if not (mark.kind.holds and builder.cascade):
            return None
        correction = find_correction(node.instance.layout, node.instance.table, mark.note)
        under = prediction_under(builder, correction)
        return (under, tagged.decode(correction.replaced.encode())) if under else None

    def _as_delivered(self, cell: Explanation, node: _Node) -> Explanation:
        """An ingested cell names what brought its row, which need not be the table's last ingest."""
        info = node.instance.info
        maker = info.builder(node.instance.column_info(node.column).builder)
        is_ingested = maker.index if maker else not info.builders
        if not is_ingested or (delivery := delivery_of(node.instance, node.row)) is None:
            return cell
        if file := delivered_file(self._cache, node.instance, delivery, node.row):
            cell = replace(cell, state="ingested", file=file)
        brought = self._store.catalog.operation(delivery.operation)
        if brought is None or brought.id == cell.process_id:
            return cell
        made = self._cache.instance(brought.instance_id)
        return replace(
            cell,
            author=brought.author,
            process_id=brought.id,
            time=made.info.created if made else brought.ended,
            made_in=brought.instance_id,
            description=made.info.description if made else brought.arguments.get("description", ""),
            call=None,
        )

    def _computed(
        self,
        cell: Explanation,
        made_by: MadeBy,
        builder: BuilderInfo,
        attempts: Attempts | None,
        is_marked: bool,
    ) -> tuple[Explanation, list[SourceCells]]:
        instance, inputs, executed = (
            made_by.instance,
            self._inputs(made_by),
            unedited(self._cache, made_by.instance),
        )
        rows = np.array([made_by.row], np.int64)
        maps = (each for each in inputs.input_maps(rows) if not each.feeds or cell.column in each.feeds)
        reads = [*(cells for each in maps for cells in each.sources(0)), *inputs.dependencies()]
        if builder.trace:
            reads += self._traced(made_by, cell.column)
        elif WHEN_FIELD in builder.inputs and not attempts and cell.value is None and not is_marked:
            reads = [each for each in reads if each.field == WHEN_FIELD]  # that alone left it null
        if cell.field is None and not builder.index:
            reads += self._conditions(made_by, reads)
        file = source_file(self._cache, instance, builder, made_by.row)
        cell = replace(
            cell,
            state="ingested" if file else "computed",
            author=executed.info.author,
            process_id=executed.info.operation,
            time=executed.info.created,
            made_in=executed.info.id,
            description=executed.info.description,
            builder=builder.name,
            builder_type=builder.type,
            builder_text=inputs.text,
            code=self._code(instance, builder),
            settings=self._settings(executed, builder, inputs),
            file=file,
            traced_by_column=builder.trace.reason if builder.trace else None,
        )
        if attempts:
            call = attempts.call(inputs.arguments(made_by.row), executed.info.operation)
            cell = replace(cell, call=call, author=call.author, process_id=call.process_id, time=call.time)
            reads += [whole_columns(self._cache, edge) for read in attempts.reads for edge in read.edges]
        return cell, reads

    def _conditions(self, made_by: MadeBy, reads: Sequence[SourceCells]) -> list[SourceCells]:
        """The cells that let a computed cell's row through the query, unless its sources show them."""
        index = next((each for each in made_by.instance.info.builders if each.trace), None)
        own = (each for each in reads if each.instance and each.instance.info.id == made_by.instance.info.id)
        if index is None or any(name in index.columns for each in own for name in each.columns):
            return []
        return self._traced(replace(made_by, builder=index), None)

    def _traced(self, made_by: MadeBy, column: str | None) -> list[SourceCells]:
        """Of a query: the cells that gave a cell its value, and then those that let its row through."""
        maps = self._inputs(made_by).query_maps(np.array([made_by.row], np.int64))
        found = (
            cells for each in maps if not each.feeds or column in each.feeds for cells in each.sources(0)
        )
        return sorted(found, key=lambda cells: cells.field == CONDITION_FIELD)

    def _code(self, instance: Instance, builder: BuilderInfo) -> Code | None:
        if (code := builder.code) is None:
            return None
        modules = self._cache.source(instance).kept("modules", instance.module_texts)
        return Code(
            module=code.module,
            function=code.function,
            built_in=code.built_in,
            fingerprint=code.fingerprint,
            text=None if code.built_in else modules.get(code.module),
        )

    def _settings(
        self, executed: Instance, builder: BuilderInfo, inputs: StoredBuilder
    ) -> dict[str, Setting]:
        settings = {
            "cache": Setting(value=builder.cache, source="default"),
            "return_type": Setting(value=builder.return_type, source="default"),
        }
        for written, given in inputs.fields.items():
            name = "nthreads" if written == "n_threads" else written
            has_reference = any(
                isinstance(each, syntax.Reference) for each in syntax.walk(parse_value(given))
            )
            is_input = any(place.partition(".")[0] == name for place in builder.inputs)
            if not is_input and (name in builder.settings or has_reference):
                settings[name] = Setting(
                    value=builder.settings.get(name, builder.columns if name == "changed_columns" else None),
                    source=inputs.file.where(written),
                    reference=(given if isinstance(given, str) else json_text(given))
                    if has_reference
                    else None,
                )
        if operation := self._store.catalog.operation(executed.info.operation):
            for name, default in _OPTIONS.items():
                value = operation.arguments.get(name, default)
                settings[name] = Setting(
                    value=value, source="default" if value == default else operation.kind
                )
        return settings

    def _setting_cells(self, made_by: MadeBy, cell: Explanation) -> Iterator[tuple[str, list[SourceCells]]]:
        inputs = self._inputs(made_by)
        for name, setting in cell.settings.items():
            if setting.reference and name != "dependencies":
                given = inputs.fields.get(name, inputs.fields.get("n_threads"))
                yield name, inputs.cells(name, parse_value(given), 0)

    def _marked(self, cell: Explanation, instance: Instance, mark: Mark) -> Explanation:
        if mark.state == "written":
            if (write := self._store.catalog.operation(mark.note)) is None:
                return cell
            return replace(
                cell,
                author=write.author,
                process_id=write.id,
                time=write.ended,
                made_in=write.instance_id,
                description=write.arguments.get("description", ""),
            )
        if not mark.kind.is_verdict:
            return replace(cell, state=mark.state, error=mark.note if mark.state == "failed" else None)
        found = find_correction(instance.layout, instance.table, mark.note)
        rivals = open_conflicts(instance.layout, instance.table).get(found.id, ())
        correction = replace(
            _correction(found), lapsed=not mark.kind.holds, rivals=tuple(map(_correction, rivals))
        )
        if correction.lapsed:
            return replace(cell, correction=correction)
        by: dict[str, Any] = {"author": found.author, "process_id": found.operation, "time": found.created}
        return replace(cell, state=mark.state, correction=correction, **by)


def _correction(found: Correction) -> CellCorrection:
    return CellCorrection(
        id=found.id,
        value=named(tagged.decode(found.value.encode())),
        replaced=named(tagged.decode(found.replaced.encode())),
        reason=found.reason,
        author=found.author,
        process_id=found.operation,
        time=found.created,
        lapsed=False,
    )


def _openable(value: Any) -> Any:
    return value.path if type(value) is Artifact else value


def _distinct(reads: Sequence[SourceCells]) -> list[SourceCells]:
    """Without the repeats, as when a prompt quotes one cell twice."""
    first: dict[Any, SourceCells] = {}
    for read in reads:
        rows = None if read.rows is None else read.rows.tobytes()
        first.setdefault((read.instance.info.id if read.instance else read.table, *read.columns, rows), read)
    return list(first.values())


def _finished(node: _Node | Explanation) -> Explanation:
    if isinstance(node, Explanation):
        return node
    assert node.own is not None
    settings = {
        name: replace(each, inputs=tuple(map(_finished, node.settings.get(name, ()))))
        for name, each in node.own.settings.items()
    }
    return replace(
        node.own, inputs=tuple(map(_finished, node.inputs)), omitted=node.omitted, settings=settings
    )
