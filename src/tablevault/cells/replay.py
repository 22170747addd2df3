"""Resolve a finished instance's inputs again, against the very instances that it read. No code runs."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile

from tablevault.engine.inputs import source_of
from tablevault.errors import NotFoundError, TableReferenceError
from tablevault.files import yaml_file
from tablevault.references import syntax
from tablevault.references.parse import parse_text, parse_value
from tablevault.references.resolve import Resolver, Use
from tablevault.references.resolved import Resolved
from tablevault.references.source import Source
from tablevault.store.instances import Instance
from tablevault.store.lookup import instance_by_id, last_instance
from tablevault.store.records import BuilderInfo
from tablevault.store.store import Store
from tablevault.values.column import Rows
from tablevault.values.keys import find_rows


def as_executed(store: Store, instance: Instance, rows: Rows) -> tuple[Instance, Rows]:
    """The instance as it was before its rows or columns were changed by hand, and where `rows` were there.

    A reference by position means the position that the builder saw. A row added by hand gets -1.
    """
    earlier = instance
    while earlier.info.by_hand and earlier.info.origin:
        if (origin := instance_by_id(store, earlier.info.origin)) is None:
            break
        earlier = origin
    if earlier is instance or earlier.archived:
        return instance, rows
    return earlier, find_rows(earlier.key(), [column.take(rows) for column in instance.key()])


class Replay:
    def __init__(self, store: Store, instance: Instance, *, latest_if_deleted: bool = False) -> None:
        self._store = store
        self._instance = instance
        self._latest_if_deleted = latest_if_deleted
        self._sources: dict[tuple[str, str | None], Source] = {}
        self.own = source_of(instance)
        self.instances = {self.own: instance}
        """The instance behind each source."""

    def inputs(
        self, builder: BuilderInfo, rows: Rows
    ) -> Iterator[tuple[str, Resolved | TableReferenceError]]:
        """Each input field's values for `rows`, or why they can no longer be had."""
        resolver = self._resolver(builder)
        for field, part in self._parts(builder):
            try:
                yield field, resolver.resolve(part, rows)
            except TableReferenceError as error:
                yield field, error

    def references(self, builder: BuilderInfo, rows: Rows) -> Iterator[Resolved]:
        """The inputs' values. Of a field that can no longer be had whole, each reference that can."""
        resolver = self._resolver(builder)
        for _, part in self._parts(builder):
            try:
                yield resolver.resolve(part, rows)
            except TableReferenceError:
                for inner in syntax.walk(part):
                    if isinstance(inner, syntax.Reference):
                        with suppress(TableReferenceError):
                            yield resolver.resolve(inner, rows)

    def uses(self, builder: BuilderInfo) -> list[Use]:
        """The columns that each of a builder's references names. No cell is read."""
        resolver = self._resolver(builder)
        for _, part in self._parts(builder):
            with suppress(TableReferenceError):
                resolver.check(part)
        return list(resolver.uses)

    def _resolver(self, builder: BuilderInfo) -> Resolver:
        earlier = takewhile(lambda each: each.name != builder.name, self._instance.info.builders)
        self.own.whole = [name for each in earlier for name in each.columns if name in self.own.names]
        return Resolver(self._find, builder.keywords, None if builder.index else self.own)

    def _parts(self, builder: BuilderInfo) -> Iterator[tuple[str, syntax.Part]]:
        text = self._instance.builder_texts()[builder.name]
        fields = yaml_file.parse(builder.name, builder.name, text).fields
        for field, is_text in builder.inputs.items():
            name, _, argument = field.partition(".")
            value = fields.get(name)
            if argument and isinstance(value, dict):
                value = value[argument]
            yield field, parse_text(value) if is_text and isinstance(value, str) else parse_value(value)

    def _find(self, name: str, selector: str | None) -> Source:
        if (name, selector) not in self._sources:
            edges = (e for e in self._instance.info.lineage if (e.table, e.selector) == (name, selector))
            if (edge := next(edges, None)) is None or edge.instance_id is None:
                raise NotFoundError(f'what "{name}" held at the time is not kept')
            found = instance_by_id(self._store, edge.instance_id)
            if found and found.archived:
                found = last_instance(self._store, found.table) if self._latest_if_deleted else None
            if found is None:
                raise NotFoundError(f'instance {edge.instance_id} of "{name}" was deleted')
            self.instances[source := source_of(found)] = found
            self._sources[name, selector] = source
        return self._sources[name, selector]
