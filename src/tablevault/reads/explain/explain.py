"""Explain one cell, and follow its sources upstream."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from tablevault.builders.references import syntax
from tablevault.builders.references.syntax import parse_value
from tablevault.builders.spec import FEATURES_FIELD
from tablevault.errors import ArgumentError
from tablevault.provenance.computed import prediction_under
from tablevault.provenance.keys import find_row
from tablevault.provenance.row_maps import CONDITION_FIELD, RowMap, SourceCells, whole_columns
from tablevault.provenance.sources import InstanceCache
from tablevault.provenance.stored_builder import WHEN_FIELD, StoredBuilder
from tablevault.reads.explain import made_by
from tablevault.reads.explain.explanation import CellCorrection, Code, Explanation, Setting
from tablevault.reads.listing import fields_of, json_text, shown_as
from tablevault.reads.recorded import edge_to, saw
from tablevault.store.arrivals import delivery_of
from tablevault.store.corrections import find_correction, open_conflicts
from tablevault.store.instances import Instance
from tablevault.store.lookup import find_instance, find_table
from tablevault.store.marks import Mark
from tablevault.store.parquet import keeping_reads
from tablevault.store.records import BuilderInfo, Correction, InstanceInfo, OperationInfo
from tablevault.store.store import Store
from tablevault.values import tagged
from tablevault.values.column import Rows
from tablevault.values.plain import Artifact, named
from tablevault.values.text import shorten

MOST_CELLS = 200
"""In one explanation, besides the direct sources of the cell that was asked about."""
MAX_DEPTH = 100

_OPTIONS = {"on_error": "fail", "force_execute": False, "max_cost": None, "executor": None}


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
    root = _Cell(InstanceCache(store), instance, find_row(instance, key), column)
    with keeping_reads():
        _follow_sources(store, root, depth, width)
    result = _finished(root)
    edge = edge_to(instance, [column], instance_id)
    saw([edge], lambda: store.layout.scrub(json_text(result.to_dict(vectors=True))))
    return result


class _Cell:
    """A cell on its way to being explained. `read` is how the cell downstream read it."""

    own: Explanation
    """Without its sources. `describe` makes it."""

    def __init__(
        self, cache: InstanceCache, instance: Instance, row: int, column: str, read: SourceCells | None = None
    ) -> None:
        self._cache, self._catalog, self._source = cache, cache.store.catalog, cache.source(instance)
        self._instance, self._row, self._column, self._read = instance, row, column, read
        self._mark = self._source.kept(("marks", column), lambda: instance.stored(column)).mark(row)
        self.made_by = made_by.find_made_by(cache, instance, row, column, self._mark)
        self.reads: list[SourceCells] = []
        self.setting_reads: dict[str, list[SourceCells]] = {}
        self.sources: dict[str | None, list[_Cell | Explanation]] = {}
        """The cells that are shown of `setting_reads`, by setting, and of `reads`, under None."""

    def cells_of(self, read: SourceCells, width: int) -> Iterator["_Cell | Explanation"]:
        """The cells of one of its reads. One that cannot be followed is explained at once."""
        if read.instance and read.rows is not None:
            for row in self._own_row_first(read.instance, read.rows, len(read.columns), width):
                yield from (_Cell(self._cache, read.instance, row, name, read) for name in read.columns)
            return
        instance_id = read.instance.info.id if read.instance else None
        state = "metadata" if not read.instance else "deleted" if read.instance.archived else "unknown"
        cell = partial(Explanation, table=read.table, field=read.field, reference=read.reference)
        yield from (cell(instance_id=instance_id, column=name, state=state) for name in read.columns)

    def _own_row_first(self, source: Instance, rows: Rows, columns: int, width: int) -> list[int]:
        """Of a selection that is cut short, the row with the cell's own key is the one to show."""
        shown: list[int] = rows[:width].tolist()
        key = source.info.primary_key
        if len(rows) < 2 or not key or not set(key) <= set(self._instance.info.primary_key):
            return shown
        own = made_by.same_row(self._cache, self._instance, self._row, source)
        return [own, *(row for row in shown if row != own)] if own in rows[width // columns :] else shown

    def describe(self, attempts: made_by.Attempts | None) -> None:
        """Find the cell's own facts, and what it and its settings read."""
        value = self._source.stored(self._column).value(self._row)
        self.own = Explanation(
            table=self._instance.table.name,
            instance_id=self._instance.info.id,
            key=self._source.key(self._row),
            row=self._row,
            column=self._column,
            value=value.path if type(value) is Artifact else value,
            state="written",
            **_made_in(self.made_by.instance.info),
            field=self._read.field if self._read else None,
            reference=self._read.reference if self._read else None,
        )
        if builder := self.made_by.builder:
            self._add_builder(builder, attempts)
            if self._mark and not attempts:
                self._add_prediction(builder, self._mark, value)
        else:
            self.reads += self._inputs(None).dependencies()
        self._add_delivery()
        if self._mark:
            self._add_mark(self._mark)

    def _set(self, **facts: Any) -> None:
        self.own = replace(self.own, **facts)

    def _inputs(self, builder: BuilderInfo | None) -> StoredBuilder:
        made, key = self.made_by.instance, ("inputs", builder.name if builder else None)
        return self._cache.source(made).kept(key, lambda: StoredBuilder(self._cache, made, builder))

    def _add_builder(self, builder: BuilderInfo, attempts: made_by.Attempts | None) -> None:
        made, row, inputs = self.made_by.instance, self.made_by.row, self._inputs(builder)
        executed = made_by.unedited(self._cache, made).info
        self.reads += _sources(inputs.input_maps(np.array([row], np.int64)), self._column)
        self.reads += inputs.dependencies()
        if builder.trace:
            self.reads += self._traced(builder, self._column)
        elif WHEN_FIELD in builder.inputs and not attempts and self.own.value is None and not self._mark:
            self.reads = [each for each in self.reads if each.field == WHEN_FIELD]  # that alone left it null
        if self.own.field is None and not builder.index:
            self.reads += self._conditions()
        settings = self._settings(builder, self._catalog.operation(executed.operation))
        self._set(state="computed", **_made_in(executed), settings=settings)
        self._set(builder=builder.name, builder_type=builder.type, builder_text=inputs.text)
        self._set(traced_by_column=builder.trace.reason if builder.trace else None)
        if code := builder.code:
            modules = self._cache.source(made).kept("modules", made.module_texts)
            text = None if code.built_in else modules.get(code.module)
            self._set(code=shown_as(Code, fields_of(code), text=text))
        if watched := next((each for each in made.info.sources if each.builder == builder.name), None):
            self._set(state="ingested", file=made_by.source_file(self._cache, self.made_by, watched))
        if attempts:
            call, steps = attempts.explained(self._cache.store, inputs.arguments(row), executed.operation)
            self._set(call=call, steps=steps, author=call.author, process_id=call.process_id, time=call.time)
            self.reads += [whole_columns(self._cache, edge) for read in attempts.reads for edge in read.edges]

    def _conditions(self) -> list[SourceCells]:
        """The cells that let a computed cell's row through the query, unless its sources show them."""
        info = self.made_by.instance.info
        index = next((each for each in info.builders if each.trace), None)
        own = (each for each in self.reads if each.instance and each.instance.info.id == info.id)
        if index is None or any(name in index.columns for each in own for name in each.columns):
            return []
        return self._traced(index, None)

    def _traced(self, query: BuilderInfo, column: str | None) -> list[SourceCells]:
        """The cells that gave a query's column its value, and then those that let the row through."""
        maps = self._inputs(query).query_maps(np.array([self.made_by.row], np.int64))
        return sorted(_sources(maps, column), key=lambda cells: cells.field == CONDITION_FIELD)

    def _settings(self, builder: BuilderInfo, run: OperationInfo | None) -> dict[str, Setting]:
        inputs, defaults = self._inputs(builder), {"cache": builder.cache, "return_type": builder.return_type}
        settings = {name: Setting(value=value, source="default") for name, value in defaults.items()}
        for written, given in inputs.fields.items():
            name, parsed = "nthreads" if written == "n_threads" else written, parse_value(given)
            has_reference = any(isinstance(each, syntax.Reference) for each in syntax.walk(parsed))
            is_input = any(place.partition(".")[0] == name for place in builder.inputs)
            if not is_input and (name in builder.settings or has_reference):
                value = builder.settings.get(name, builder.columns if name == "changed_columns" else None)
                reference = (given if isinstance(given, str) else json_text(given)) if has_reference else None
                settings[name] = Setting(value=value, source=inputs.file.where(written), reference=reference)
                if has_reference and name != "dependencies":
                    self.setting_reads[name] = inputs.cells(name, parsed, 0)
        if run:
            for name, default in _OPTIONS.items():
                value = run.arguments.get(name, default)
                settings[name] = Setting(value=value, source="default" if value == default else run.kind)
                self.setting_reads.pop(name, None)
        return settings

    def _add_prediction(self, builder: BuilderInfo, mark: Mark, label: Any) -> None:
        """If the cell was predicted, also where an author's value now stands over the prediction."""
        if mark.kind.holds and builder.cascade:
            correction = find_correction(self._instance.layout, self._instance.table, mark.note)
            mark = prediction_under(builder, correction) or mark
            label = tagged.decode(correction.replaced.encode())
        if mark.state == "predicted":
            is_root = self._read is None
            found = made_by.explain_prediction(self._cache, self.made_by, mark, label, lists_keys=is_root)
            self._set(prediction=found)
            if (inputs := self._inputs(builder)).features:
                self.reads += inputs.cells(FEATURES_FIELD, inputs.features, self.made_by.row)

    def _add_delivery(self) -> None:
        """An ingested cell names what brought its row, which need not be the table's last ingest."""
        maker = self._instance.info.maker(self._column)
        is_ingested = maker.index if maker else not self._instance.info.builders
        if not is_ingested or (delivery := delivery_of(self._instance, self._row)) is None:
            return
        if file := made_by.source_file(self._cache, made_by.MadeBy(self._instance, self._row), delivery):
            self._set(state="ingested", file=file)
        brought = self._catalog.operation(delivery.operation)
        if brought and brought.id != self.own.process_id:
            self._add_write(brought)
            self._set(call=None)
            if made := self._cache.instance(brought.instance_id):
                self._set(time=made.info.created, description=made.info.description)

    def _add_write(self, write: OperationInfo) -> None:
        self._set(author=write.author, process_id=write.id, time=write.ended, made_in=write.instance_id)
        self._set(description=write.arguments.get("description", ""))

    def _add_mark(self, mark: Mark) -> None:
        if mark.kind.is_verdict:
            layout, table = self._instance.layout, self._instance.table
            fix = find_correction(layout, table, mark.note)
            rivals = tuple(map(_correction, open_conflicts(layout, table).get(fix.id, ())))
            self._set(correction=replace(_correction(fix), lapsed=not mark.kind.holds, rivals=rivals))
            if mark.kind.holds:
                self._set(state=mark.state, author=fix.author, process_id=fix.operation, time=fix.created)
        elif mark.state != "written":
            self._set(state=mark.state, error=mark.note if mark.state == "failed" else None)
        elif write := self._catalog.operation(mark.note):
            self._add_write(write)


def _follow_sources(store: Store, root: _Cell, depth: int, width: int) -> None:
    """Level by level, so that near sources are never crowded out by far ones."""
    level, left = [root], MOST_CELLS
    for distance in range(depth + 1):
        attempts = made_by.read_attempts(store, filter(None, (cell.made_by.origin for cell in level)))
        for cell in level:
            cell.describe(attempts.get(cell.made_by.origin) if cell.made_by.origin else None)
            if distance == depth:
                continue
            for name, reads in [(None, cell.reads), *cell.setting_reads.items()]:
                cell.sources[name] = []
                for read in _distinct(reads):
                    room = width if cell is root else min(width, left)
                    shown = list(islice(cell.cells_of(read, width), room))
                    cell.sources[name] += shown
                    if cell is not root:
                        left -= len(shown)
        below = (each for cell in level for shown in cell.sources.values() for each in shown)
        level = [each for each in below if isinstance(each, _Cell)]


def _finished(cell: _Cell | Explanation) -> Explanation:
    if isinstance(cell, Explanation):
        return cell
    sources = {name: tuple(map(_finished, shown)) for name, shown in cell.sources.items()}
    settings = {name: replace(each, inputs=sources.get(name, ())) for name, each in cell.own.settings.items()}
    inputs = sources.get(None, ())
    omitted = sum(each.count for each in _distinct(cell.reads)) - len(inputs)
    return replace(cell.own, inputs=inputs, omitted=omitted, settings=settings)


def _made_in(info: InstanceInfo) -> dict[str, Any]:
    """The fields of an `Explanation` that say who made a cell and when, for one made in this instance."""
    who = {"author": info.author, "process_id": info.operation}
    return {**who, "time": info.created, "made_in": info.id, "description": info.description}


def _correction(found: Correction) -> CellCorrection:
    value, replaced = (named(tagged.decode(text.encode())) for text in (found.value, found.replaced))
    row = {**fields_of(found), "value": value, "replaced": replaced, "time": found.created}
    return shown_as(CellCorrection, row, lapsed=False)


def _sources(maps: Iterable[RowMap], column: str | None) -> list[SourceCells]:
    """The cells that fed a column, from the maps of one row."""
    return [cells for each in maps if not each.feeds or column in each.feeds for cells in each.sources(0)]


def _distinct(reads: Sequence[SourceCells]) -> list[SourceCells]:
    """Without the repeats, as when a prompt quotes one cell twice."""
    first: dict[Any, SourceCells] = {}
    for read in reads:
        rows = None if read.rows is None else read.rows.tobytes()
        first.setdefault((read.instance.info.id if read.instance else read.table, *read.columns, rows), read)
    return list(first.values())
