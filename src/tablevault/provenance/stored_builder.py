"""Find what a finished instance's builders read, by resolving their references again."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import takewhile
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tablevault.builders.references import syntax
from tablevault.builders.references.resolve import Resolver, Use
from tablevault.builders.references.resolved import FIRST, Resolved, Selection
from tablevault.builders.references.source import Source
from tablevault.builders.references.syntax import Part, parse_text, parse_value
from tablevault.builders.spec import FEATURES, split_off
from tablevault.errors import NotFoundError, TableReferenceError, counted
from tablevault.formats import yaml_file
from tablevault.formats.yaml_file import BuilderFile
from tablevault.provenance import row_maps
from tablevault.provenance.flows import passes_rows_on
from tablevault.provenance.row_maps import ReferenceMap, RowMap, SourceCells, copy_maps, whole_columns
from tablevault.provenance.sources import InstanceCache, has_cells_read, instance_of
from tablevault.store import records
from tablevault.store.instances import Instance
from tablevault.values.column import Rows, positions
from tablevault.values.records import Record

WHEN_FIELD = "when"
_TABLE_FIELD = "arguments.df"
_MOST_CELLS = 1000
"""An argument made of more cells is described, and not made again."""


class _Input(Record, frozen=True):
    """One input of a builder, as its file has it."""

    name: str
    """The argument's."""
    field: str
    part: Part
    is_in_mapping: bool
    """One reference gives all the arguments, and this is one of them."""


class StoredBuilder:
    """What one builder of a finished instance read. With no builder, what its author declared."""

    def __init__(
        self,
        cache: InstanceCache,
        instance: Instance,
        builder: records.BuilderInfo | None,
        source_of: Callable[[records.Edge], Instance | None] | None = None,
    ) -> None:
        """References are resolved against the instances that were read, unless `source_of` gives others."""
        self._cache, self._instance, self._builder = cache, instance, builder
        self._source_of, self._is_exact = source_of or cache.read_by, source_of is None
        name, info = builder.name if builder else None, instance.info
        self._edges = [e for e in info.lineage if e.builder == name]
        self.text = instance.builder_texts()[name] if name else ""
        self.file = yaml_file.parse(name, f"{name}.yaml", self.text) if name else BuilderFile("", "", {}, {})
        self.file = self.file.but(fields=self.file.fields | (builder.written_out if builder else {}))
        self.fields = dict(self.file.fields)
        """As they are written, without a cascade's features."""
        self.features: Part | None = None
        if builder and FEATURES[0] in builder.settings:
            self.fields[FEATURES[0]], named = split_off(self.fields[FEATURES[0]], FEATURES[1])
            self.features = parse_value(named[FEATURES[1]]) if named else None
        own = cache.source(instance) if builder and not builder.index else None
        earlier = takewhile(lambda each: each.name != name, info.builders)
        known = info.columns
        made_before = [column for each in earlier for column in each.columns if column in known]
        self._resolver = Resolver(self._find, builder.keywords if builder else {}, own, made_before)
        if builder and builder.index:
            parts, key = [each.part for each in self._inputs()], info.primary_key
            self._resolver.avoid_failed_cells(parts, passes_them_on=builder.passes_failures_on, key=key)

    def _find(self, name: str, selector: str | None) -> Source:
        edges = (edge for edge in self._edges if (edge.table, edge.selector) == (name, selector))
        found = [self._source_of(edge) for edge in edges if edge.field != records.READS_FIELD]
        if not found or not all(found) or found[0] is None:
            raise NotFoundError(f'what "{name}" held at the time is not kept')
        return self._cache.source(found[0])

    def _inputs(self) -> Iterator[_Input]:
        for place, is_text in self._builder.inputs.items() if self._builder else ():
            name, _, argument = place.partition(".")
            value = self.file.fields.get(name)
            is_in_mapping = bool(argument) and not isinstance(value, dict)
            if argument and isinstance(value, dict):
                value = value[argument]
            part = parse_text(value) if is_text and isinstance(value, str) else parse_value(value)
            yield _Input(argument or name, name if is_in_mapping else place, part, is_in_mapping)

    @property
    def takes_position(self) -> bool:
        """Whether an argument has the row's position itself, and not just a cell that was found by it."""

        def has(part: Part) -> bool:
            inner = [] if isinstance(part, syntax.Reference) else syntax.children(part)
            return isinstance(part, syntax.Position) or any(map(has, inner))

        return any(has(each.part) for each in self._inputs())

    def uses(self) -> list[Use]:
        """The columns that each of the builder's references names. No cell is read."""
        for each in self._inputs():
            with suppress(TableReferenceError):
                self._resolver.check(each.part)
        return list(self._resolver.uses)

    def own_inputs(self, rows: Rows) -> Iterator[tuple[Part, Resolved | None]]:
        """Each reference that depends on the row, and what it gave for `rows`, if that is still known."""
        for given in self._inputs():
            parts = given.part.items if isinstance(given.part, syntax.Items) else syntax.pieces(given.part)
            for part in parts:
                if syntax.varies(part) and given.name not in (WHEN_FIELD, "validate_with"):
                    yield part, self._resolve(part, rows)

    def selections(self, rows: Rows) -> Iterator[tuple[str, Selection]]:
        return selections_in((each.part for each in self._inputs()), self._resolver, rows)

    def arguments(self, row: int, without: str = "") -> dict[str, Any]:
        """Those of a row's call that can be made again."""
        arguments, rows = {}, np.array([row], np.int64)
        for given in self._inputs():
            if given.field in (WHEN_FIELD, without):
                continue
            cells = self.cells(given.field, given.part, row)
            if (count := sum(each.count for each in cells)) > _MOST_CELLS:
                tables = ", ".join(dict.fromkeys(each.table for each in cells))
                arguments[given.name] = f"<{counted(count, 'cell')} of {tables}>"
            elif (resolved := self._resolve(given.part, rows)) and not resolved.problems:
                if given.is_in_mapping:
                    arguments[given.name] = self._resolver.constant(given.part, unwrap=True)[given.name]
                else:
                    (value,) = resolved.values(FIRST, self._resolver.delivery)
                    arguments[given.name] = _plain(value)
        return arguments

    def cells(self, place: str, part: Part, row: int) -> list[SourceCells]:
        """Those that one field read for one row."""
        maps = self._maps(place, part, np.array([row], np.int64))
        return [cells for each in maps for cells in each.sources(0)]

    def row_maps(self, rows: Rows) -> Iterator[RowMap]:
        """A map for all that it read. What only a verdict looks at is left out."""
        covered = {each.field for each in self._inputs()} | {records.CORRECTIONS_FIELD}
        yield from self.input_maps(rows)
        yield from (traced := list(self.query_maps(rows)))
        for edge in self._edges:
            if edge.field in covered or any(edge in each.edges for each in traced):
                continue
            if edge.field in (records.READS_FIELD, records.QUERY_FIELD):
                yield RowMap(read=whole_columns(self._cache, edge), edges=[edge])
            else:
                yield from self._maps(edge.field, parse_value(edge.reference), rows)

    def input_maps(self, rows: Rows) -> Iterator[RowMap]:
        """For the inputs that are resolved for each call."""
        for given in self._inputs():
            maps = self._maps(given.field, given.part, rows)
            is_table = given.field == _TABLE_FIELD and isinstance(given.part, syntax.Reference)
            if is_table and self._builder and passes_rows_on(self._builder) and (table := next(maps, None)):
                options = self.arguments(0, without=_TABLE_FIELD)
                yield from copy_maps(self._cache, self._instance, self._builder, table, options, rows)
                if isinstance(table, ReferenceMap):
                    maps = self._inner_maps(given.field, given.part, rows)
            yield from maps

    def query_maps(self, rows: Rows) -> Iterator[RowMap]:
        builder, instance = self._builder, self._instance
        if builder is None or (trace := builder.trace) is None:
            return iter(())
        if trace.is_local_to_groups is None:
            from tablevault.builders.sql.running import with_locality

            trace = with_locality(trace, str(self.fields.get(records.QUERY_FIELD, "")))
        numbers = self._cache.source(instance).kept("source rows", lambda: instance.source_rows(builder))
        # With rows added or dropped by hand, or kept from earlier, the stored rows may not be the query's.
        if instance.info.by_hand or builder.settings.get("keep_old") or len(numbers) != instance.info.rows:
            numbers = pa.table({})

        def whole(read: records.Read) -> tuple[records.Edge, SourceCells]:
            edge = row_maps.query_edge(instance.info, builder, read)
            cells, found = whole_columns(self._cache, edge), self._source_of(edge)
            return edge, cells.but(instance=found, rows=positions(found.info.rows)) if found else cells

        wanted = numbers.take(rows) if numbers.num_columns else numbers
        return row_maps.query_maps(trace, instance.info, wanted, whole)

    def dependencies(self) -> list[SourceCells]:
        declared = sorted({edge.reference for edge in self._edges if edge.field == "dependencies"})
        return [cells for text in declared for cells in self.cells("dependencies", parse_value(text), 0)]

    def _maps(self, place: str, part: Part, rows: Rows) -> Iterator[RowMap]:
        """Each reference is resolved by itself, so that one deleted source hides no other."""
        if not isinstance(part, syntax.Reference | syntax.OwnKey):
            yield from self._inner_maps(place, part, rows)
            return
        instance, info = self._instance, self._instance.info
        text = part.text if isinstance(part, syntax.Reference) else "<<self.key>>"
        texts = [each.text for each in syntax.walk(part) if isinstance(each, syntax.Reference)]
        in_field = [edge for edge in self._edges if edge.field == place]
        edges = [e for name in dict.fromkeys([text, *texts]) for e in in_field if e.reference == name]
        builder = self._builder if syntax.varies(part) else None
        facts: dict[str, Any] = {"role": "value", "feeds": builder.columns} if builder else {}
        is_there = all(edge.table == records.SELF or self._source_of(edge) for edge in edges)
        if is_there and (resolved := self._resolve(part, rows)):
            uses = (use for use in self._resolver.uses if use.by_position and use.reference in texts)
            others = [of for use in uses if (of := instance_of(use.source)) and of.info.id != info.id]
            read = SourceCells(place, text, instance.table.name, (), None)
            facts |= {"is_local": not others, "has_moved": bool(info.unsettled or info.by_hand)}
            yield ReferenceMap(read=read, edges=edges, resolved=resolved, positional=others, **facts)
        elif isinstance(part, syntax.Reference):
            for edge in (each for each in edges if each.reference == text):
                # An edge lists the columns that were asked for, and then those that found the row.
                asked = list(edge.columns)[: len(part.columns or edge.columns)]
                read = whole_columns(self._cache, edge).but(columns=asked, rows=None)
                if edge.table == records.SELF:
                    read = read.but(table=instance.table.name, instance=instance)
                facts["key_in"] = None if self._has_changed(part) else _key_in(part, edge)
                yield RowMap(read=read, edges=[edge], is_keyed=syntax.OwnKey() in part.conditions, **facts)
            yield from self._inner_maps(place, part, rows)

    def _inner_maps(self, place: str, part: Part, rows: Rows) -> Iterator[RowMap]:
        for inner in syntax.children(part):
            if not (isinstance(part, syntax.Reference) and isinstance(inner, syntax.OwnKey)):
                yield from self._maps(place, inner, rows)

    def _resolve(self, part: Part, rows: Rows) -> Resolved | None:
        with suppress(TableReferenceError):
            return None if self._is_exact and self._has_changed(part) else self._resolver.resolve(part, rows)
        return None

    def _has_changed(self, part: Part) -> bool:
        """In an edit, own cells and positions may not be those that the builder saw."""
        info = self._instance.info
        if not info.edited:
            return False
        inner = list(syntax.walk(part))
        if info.by_hand and any(isinstance(each, syntax.Position) for each in inner):
            return True
        texts = {each.text for each in inner if isinstance(each, syntax.Reference)}
        own = (edge for edge in self._edges if edge.table == records.SELF and edge.reference in texts)
        return not all(has_cells_read(self._instance, edge) for edge in own)


def _key_in(reference: syntax.Reference, edge: records.Edge) -> str | None:
    """The column `c` of a reference such as `<<people.name[id::<<self.c[index]>>]>>`, if `id` is the key."""
    this_row = ((syntax.OwnKey(),), (syntax.Equal(None, syntax.Position()),))
    match reference.conditions:
        case [syntax.Equal(syntax.Literal(key), syntax.Reference(table=None, columns=[name]) as cell)]:
            is_key = (key,) == edge.primary_key and cell.conditions in this_row
            return name.text if is_key and isinstance(name, syntax.Literal) else None
    return None


def _plain(value: Any) -> Any:
    if isinstance(value, pd.DataFrame):
        return {name: cells.tolist() for name, cells in value.items()}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, pd.Series) else value


def selections_in(parts: Iterable[Part], resolver: Resolver, rows: Rows) -> Iterator[tuple[str, Selection]]:
    """For `VerdictSources.selections`, from a builder's inputs."""
    for part in (inner for each in parts for inner in syntax.walk(each)):
        if isinstance(part, syntax.Reference) and syntax.varies(part):
            with suppress(TableReferenceError):
                if isinstance(found := resolver.resolve(part, rows), Selection):
                    yield part.text, found
