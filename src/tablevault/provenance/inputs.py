"""Find what a finished instance's builders read, by resolving their references again."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np
import pandas as pd

from tablevault.builders.references import syntax
from tablevault.builders.references.parse import parse_text, parse_value
from tablevault.builders.references.resolve import Resolver, Use
from tablevault.builders.references.resolved import Delivery, Resolved
from tablevault.builders.references.source import Source
from tablevault.builders.spec import FEATURES, split_off
from tablevault.errors import NotFoundError, TableReferenceError
from tablevault.formats import yaml_file
from tablevault.formats.yaml_file import BuilderFile
from tablevault.provenance.sources import InstanceCache
from tablevault.store.instances import Instance
from tablevault.store.lookup import current_instance
from tablevault.store.records import READS_FIELD, SELF, BuilderInfo, Edge
from tablevault.store.traces import sources_of
from tablevault.values.column import Rows, positions
from tablevault.values.wording import counted

QUERY_FIELD, CONDITION_FIELD, WHEN_FIELD = "query", "condition", "when"
_ONE = positions(1)
_MOST_CELLS = 1000
"""An argument made of more cells is described, and not made again."""


@dataclass(frozen=True)
class SourceCells:
    """Some cells that one reference read."""

    field: str
    reference: str
    table: str
    columns: Sequence[str]
    instance: Instance | None
    """None for a metadata table."""
    rows: Rows | None = None
    """None if they can no longer be told."""

    @property
    def count(self) -> int:
        return len(self.columns) * (1 if self.rows is None else len(self.rows))


def whole_columns(cache: InstanceCache, edge: Edge) -> SourceCells:
    """All that an edge may have read."""
    found = cache.instance(edge.instance_id)
    rows = positions(found.info.rows) if found and not found.archived else None
    table = found.table.name if found else edge.table
    return SourceCells(edge.field, edge.reference, table, list(edge.columns), found, rows)


@dataclass(frozen=True)
class _Input:
    """One input of a builder, as its file has it."""

    name: str
    """The argument's."""
    field: str
    part: syntax.Part
    is_in_mapping: bool
    """One reference gives all the arguments, and this is one of them."""


class BuilderInputs:
    """What one builder of a finished instance read. With no builder, what its author declared.

    References are resolved against the very instances that were read. Where one of those was deleted,
    `latest_if_deleted` takes its table's latest instance in its place.
    """

    def __init__(
        self,
        cache: InstanceCache,
        instance: Instance,
        builder: BuilderInfo | None,
        *,
        latest_if_deleted: bool = False,
    ) -> None:
        self._cache, self._instance, self._builder = cache, instance, builder
        self._latest_if_deleted = latest_if_deleted
        name, info = builder.name if builder else None, instance.info
        self._edges = [e for e in info.lineage if e.builder == name and e.field != READS_FIELD]
        self.text = instance.builder_texts()[name] if name else ""
        self.file = yaml_file.parse(name, f"{name}.yaml", self.text) if name else BuilderFile("", "", {}, {})
        self.fields = dict(self.file.fields)
        """As they are written, without a cascade's features."""
        self.features: syntax.Part | None = None
        if builder and FEATURES[0] in builder.settings:
            self.fields[FEATURES[0]], named = split_off(self.fields[FEATURES[0]], FEATURES[1])
            self.features = parse_value(named[FEATURES[1]]) if named else None
        own = cache.source(instance) if builder and not builder.index else None
        earlier = takewhile(lambda each: each.name != name, info.builders)
        known = info.columns
        made_before = [column for each in earlier for column in each.columns if column in known]
        self._resolver = Resolver(self._find, builder.keywords if builder else {}, own, made_before)
        if builder and builder.index:
            parts = [each.part for each in self._inputs()]
            self._resolver.avoid_failed_cells(
                parts, passes_them_on=builder.passes_failures_on, key=info.primary_key
            )

    def _find(self, name: str, selector: str | None) -> Source:
        edge = next((e for e in self._edges if (e.table, e.selector) == (name, selector)), None)
        found = self._cache.instance(edge.instance_id) if edge else None
        if found and found.archived:
            found = current_instance(self._cache.store, found.table) if self._latest_if_deleted else None
        if found is None:
            raise NotFoundError(f'what "{name}" held at the time is not kept')
        return self._cache.source(found)

    def _inputs(self) -> Iterator[_Input]:
        for place, is_text in self._builder.inputs.items() if self._builder else ():
            name, _, argument = place.partition(".")
            value = self.file.fields.get(name)
            is_in_mapping = bool(argument) and not isinstance(value, dict)
            if argument and isinstance(value, dict):
                value = value[argument]
            part = parse_text(value) if is_text and isinstance(value, str) else parse_value(value)
            yield _Input(argument or name, name if is_in_mapping else place, part, is_in_mapping)

    def references(self, rows: Rows) -> Iterator[Resolved]:
        """The inputs' values for `rows`. Of one that cannot be resolved, each reference that can."""
        for each in self._inputs():
            try:
                yield self._resolver.resolve(each.part, rows)
            except TableReferenceError:
                for inner in syntax.walk(each.part):
                    if isinstance(inner, syntax.Reference):
                        with suppress(TableReferenceError):
                            yield self._resolver.resolve(inner, rows)

    def resolved_features(self, rows: Rows) -> Resolved | None:
        """None if its cascade names none, or they can no longer be told."""
        with suppress(TableReferenceError):
            return self._resolver.resolve(self.features, rows) if self.features else None
        return None

    @property
    def takes_position(self) -> bool:
        """Whether an argument has the row's position itself, and not just a cell that was found by it."""

        def has(part: syntax.Part) -> bool:
            if isinstance(part, syntax.Reference):
                return False
            return isinstance(part, syntax.Position) or any(map(has, syntax.children(part)))

        return any(has(each.part) for each in self._inputs())

    @property
    def resolved_references(self) -> set[str]:
        """The text of each reference that has been resolved so far."""
        return {use.reference for use in self._resolver.uses}

    def is_input(self, edge: Edge) -> bool:
        """Whether `references` covers an edge. Others come from fields, or from reads through the vault."""
        return any(each.field == edge.field for each in self._inputs())

    def rows_read(self, edge: Edge) -> Rows | None:
        """The source rows of a reference that is the same for all rows. None if they cannot be told."""
        if edge.field in (READS_FIELD, "dependencies", QUERY_FIELD):
            return None
        part = parse_value(edge.reference)
        if syntax.varies(part) or (resolved := self._resolve(part, 0)) is None:
            return None
        source = self._find(edge.table, edge.selector)
        return np.concatenate([positions(0), *(e.rows for e in resolved.reads(0) if e.source is source)])

    def uses(self) -> list[Use]:
        """The columns that each of the builder's references names. No cell is read."""
        for each in self._inputs():
            with suppress(TableReferenceError):
                self._resolver.check(each.part)
        return list(self._resolver.uses)

    def of_row(self, row: int) -> tuple[dict[str, Any], list[SourceCells]]:
        """A row's arguments, and the cells that they were made from."""
        arguments, found = {}, list[SourceCells]()
        for given in self._inputs():
            name, part = given.name, given.part
            cells = self.cells(given.field, part, row)
            found += cells
            if given.field == WHEN_FIELD:
                continue
            if (count := sum(each.count for each in cells)) > _MOST_CELLS:
                tables = ", ".join(dict.fromkeys(each.table for each in cells))
                arguments[name] = f"<{counted(count, 'cell')} of {tables}>"
            elif (resolved := self._resolve(part, row)) and not resolved.problems:
                if given.is_in_mapping:
                    arguments[name] = self._resolver.constant(part, unwrap=True)[name]
                else:
                    delivery = Delivery(operation=self._resolver.keywords.get("id", "~id~"))
                    arguments[name] = _plain(next(iter(resolved.values(_ONE, delivery))))
        return arguments, found + self.dependencies()

    def traced(self, row: int, column: str | None) -> list[SourceCells]:
        """For a query: the cells that one of its cells was made from, and those that let its row through.

        With no `column`, only the latter.
        """
        builder, instance = self._builder, self._instance
        if builder is None or builder.trace is None:
            return []
        rows = self._cache.source(instance).kept("source rows", lambda: instance.source_rows(builder))
        found = []
        # Once rows were added or dropped by hand, the stored rows are no longer the query's.
        for read in sources_of(builder.trace, rows, None if instance.info.by_hand else row, column):
            edge = next(
                each for each in self._edges if (each.table, each.selector) == (read.table, read.selector)
            )
            field = QUERY_FIELD if read.role == "value" else CONDITION_FIELD
            cells = replace(whole_columns(self._cache, edge), field=field, columns=read.columns)
            is_known = read.rows is not None and cells.rows is not None
            found.append(replace(cells, rows=np.array(read.rows, np.int64)) if is_known else cells)
        return found

    def dependencies(self) -> list[SourceCells]:
        declared = {edge.reference for edge in self._edges if edge.field == "dependencies"}
        return [
            cells for text in sorted(declared) for cells in self.cells("dependencies", parse_value(text), 0)
        ]

    def cells(self, place: str, part: syntax.Part, row: int) -> list[SourceCells]:
        """Each reference is resolved by itself, so that one deleted source hides no other."""
        if isinstance(part, syntax.Text | syntax.Items | syntax.Entries):
            return [cells for inner in syntax.children(part) for cells in self.cells(place, inner, row)]
        text = part.text if isinstance(part, syntax.Reference) else "<<self.key>>"
        if (resolved := self._resolve(part, row)) is None:
            if not isinstance(part, syntax.Reference):
                return []
            nested = (each for each in syntax.children(part) if not isinstance(each, syntax.OwnKey))
            return [*self._lost(place, part), *(c for each in nested for c in self.cells(place, each, row))]
        reads = [(self._cache.owner(read.source), read) for read in resolved.reads(0)]
        # The cell that a lookup found comes before the cells that it was looked up by.
        return [
            SourceCells(place, text, of.table.name, read.columns, of, read.rows) for of, read in reads[::-1]
        ]

    def _resolve(self, part: syntax.Part, row: int) -> Resolved | None:
        if self._has_changed(part):
            return None
        try:
            return self._resolver.resolve(part, np.array([row], np.int64))
        except TableReferenceError:
            return None

    def _has_changed(self, part: syntax.Part) -> bool:
        """In an edit, own cells and positions may not be those that the builder saw."""
        info = self._instance.info
        if not info.edited:
            return False
        inner = list(syntax.walk(part))
        if info.by_hand and any(isinstance(each, syntax.Position) for each in inner):
            return True
        texts = {each.text for each in inner if isinstance(each, syntax.Reference)}
        now = {column.name: column.digest for column in info.schema}
        own = (edge for edge in self._edges if edge.table == SELF and edge.reference in texts)
        return any(now.get(name) != digest for edge in own for name, digest in edge.columns.items())

    def _lost(self, place: str, reference: syntax.Reference) -> Iterator[SourceCells]:
        """The columns of a reference whose rows can no longer be told."""
        for edge in self._edges:
            if (edge.field, edge.reference) == (place, reference.text):
                # An edge lists the columns that were asked for, and then those that found the row.
                asked = list(edge.columns)[: len(reference.columns or edge.columns)]
                cells = replace(whole_columns(self._cache, edge), columns=asked, rows=None)
                if edge.table == SELF:
                    cells = replace(cells, table=self._instance.table.name, instance=self._instance)
                yield cells


def _plain(value: Any) -> Any:
    if isinstance(value, pd.DataFrame):
        return {name: cells.tolist() for name, cells in value.items()}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, pd.Series) else value
