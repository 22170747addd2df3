"""`refresh`: execute what is stale, upstream first."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import takewhile

from tablevault.builders.folders import read_builders
from tablevault.errors import (
    ArgumentError,
    BuilderError,
    CheckError,
    ExecutionError,
    NotFoundError,
    TableReferenceError,
    TableVaultError,
    warn,
)
from tablevault.provenance.actor import Actor
from tablevault.reads.staleness import Inspector
from tablevault.store import names, tables
from tablevault.store.instances import Instance, attachments, instance_by_id
from tablevault.store.lookup import current_instance, find_instance, find_table, last_instance
from tablevault.store.records import Status, TableInfo
from tablevault.store.store import Store
from tablevault.store.unfinished import Options
from tablevault.values.records import Record
from tablevault.writes.build.index_builder import tables_read
from tablevault.writes.protocol import begin, rolled_back_on_error
from tablevault.writes.running import execution
from tablevault.writes.running.jobs import Request, spent_by

Requests = Callable[[Actor], Iterator[Request]]
"""Gives each request when its turn comes. It may write as the actor that will execute them."""

_FROM_A_SOURCE = (ArgumentError, BuilderError, ExecutionError, NotFoundError, TableReferenceError)
"""What a missing table or file can raise. A cap, a lock or a request to stop is never passed over."""


class LostSources:
    """The tables whose source is gone. Each is tried first, since its code may no longer read the source."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lines: list[str] = []
        self._first: TableVaultError | None = None

    def explains(self, request: Request, error: TableVaultError) -> bool:
        """Whether the table that failed has lost a source. If so, it is kept for the report."""
        table = self._store.catalog.table_named(request.table)
        instance = last_instance(self._store, table, request.version) if table else None
        if instance is None or not isinstance(error, _FROM_A_SOURCE):
            return False
        unread = ["its database could not be read"] if instance.info.reads_database else []
        if not (gone := Inspector(self._store).inspect(instance).doubts or unread):
            return False
        self._lines.append(f'"{request.table}" cannot be refreshed: {"; ".join(gone)} ({error}).')
        self._first = self._first or error
        return True

    def text(self) -> str:
        """Empty if no table was passed over."""
        way_out = "Bring the source back, make the table from another one, or delete the table."
        return "\n".join([*self._lines, way_out]) if self._lines else ""

    def raise_any(self, added: Sequence[str]) -> None:
        """`added` are the other tables that got a new instance. The error has the first failure's type."""
        if self._first:
            listed = ", ".join(f'"{name}"' for name in dict.fromkeys(added))
            rest = f"The rest were refreshed: {listed}." if added else "No other table changed."
            raise type(self._first)(f"{self.text()} {rest}") from self._first


class ExecutionSeries(Record, frozen=True):
    """Executions one after another, under one `max_cost`."""

    actor: Actor
    options: Options
    keeps_on_error: bool
    """No `on_error` was given, so each table has the one that it was last executed with."""
    background: bool

    def carry_out(self, kind: str, requests: Requests, *, passes_lost_sources: bool = False) -> list[str]:
        """Gives the ids of the operations that added an instance, or in the background, of their parent.

        With `passes_lost_sources`, a table that fails because its source is gone does not stop the others,
        and is reported after them.
        """
        if not self.background:
            return self._execute(self.actor, requests(self.actor), passes_lost_sources)
        operation = begin(self.actor, kind, None)
        with rolled_back_on_error(operation):
            operation.lock([])
        actor = Actor(self.actor.store, operation.id, resources=self.actor.resources)

        def work() -> None:
            with rolled_back_on_error(operation):
                until_halted = takewhile(lambda _: not operation.current().request, requests(actor))
                try:
                    self._execute(actor, until_halted, passes_lost_sources)
                except TableVaultError:
                    if not operation.current().request:
                        raise
                now = operation.current()
                status: Status = "stopped" if now.request else "succeeded"
                with operation.ending(status, now.decided_by or now.author):
                    pass
            operation.release()

        execution.in_background(operation, work)
        return [operation.id]

    def _execute(self, actor: Actor, requests: Iterable[Request], passes_lost_sources: bool) -> list[str]:
        store, left, lost = actor.store, self.options.max_cost, LostSources(actor.store)
        added, rejections = dict[str, str](), list[str]()
        for request in requests:
            before, operation_id = store.catalog.last_sequence(), names.new_id("op")
            capped = request.but(options=request.options.but(max_cost=left))
            try:
                execution.start(actor, capped, operation_id)
            except CheckError as error:  # its readers go on with its last good instance
                rejections.append(str(error))
            except TableVaultError as error:
                if not (passes_lost_sources and lost.explains(request, error)):
                    raise
            done = store.catalog.operation(operation_id)
            assert done is not None
            if (made := instance_by_id(store, done.instance_id or "")) and made.info.sequence > before:
                added[done.id] = request.table
            if left is not None:
                left = max(0.0, left - spent_by(actor, done.id))
        if rejections:
            raise CheckError("\n".join(filter(None, [*rejections, lost.text()]))).advising("skip_checks")
        lost.raise_any(list(added.values()))
        return list(added)

    def options_for(self, instance: Instance | None) -> Options:
        store = self.actor.store
        while instance and instance.info.edited and instance.info.origin:
            instance = instance_by_id(store, instance.info.origin)
        if instance and self.keeps_on_error and (made_by := store.catalog.operation(instance.info.operation)):
            return self.options.but(on_error=made_by.arguments.get("on_error", "fail"))
        return self.options


def is_current(inspector: Inspector, instance: Instance, builders: Mapping[str, str]) -> bool:
    """Whether an instance has these builders, and is neither retired nor stale. No code runs."""
    stored = {each.owner: each.checksum for each in attachments(instance.info) if each.folder == "builders"}
    is_same = stored == {name: hashlib.sha256(text.encode()).hexdigest() for name, text in builders.items()}
    return is_same and instance.info.sequence > instance.table.retired and not _is_stale(inspector, instance)


def _is_stale(inspector: Inspector, instance: Instance) -> bool:
    """A damaged instance counts too, since executing it again mends it. Warns where it cannot be told."""
    if instance.info.reads_database:  # only running the query tells
        return True
    found = inspector.inspect(instance)
    if found.reasons or instance.damaged_files():
        return True
    if found.doubts:
        warn(f'"{instance.table.name}" is left as it is, and may be out of date: {"; ".join(found.doubts)}.')
    return False


def refresh(series: ExecutionSeries, name: str | None, version: str | None) -> list[str]:
    store = series.actor.store
    candidates = refresh_requests(store, name, version)

    def requests(actor: Actor) -> Iterator[Request]:
        inspector = Inspector(store, may_write=True)
        for instance, request in candidates:
            if instance is None or series.options.force_execute or _is_stale(inspector, instance):
                yield request.but(options=series.options_for(instance))
                inspector = Inspector(store, may_write=True)  # an execution may have saved modules

    return series.carry_out("refresh", requests, passes_lost_sources=name is None)


def refresh_requests(
    store: Store, name: str | None, version: str | None
) -> Iterator[tuple[Instance | None, Request]]:
    """What a refresh looks at, upstream first: all tables, or one and its sources. The order is fixed now.

    Gives each version's last instance, as it is when its turn comes, and the request that executes it again.
    A draft that is to be executed has no instance.
    """
    chosen = [find_table(store, name)] if name is not None else store.catalog.tables()
    drafts = _drafts(store, names.check_version(version)) if name is None and version is not None else {}
    targets = [each for table in chosen if (each := current_instance(store, table, version))]
    if name is not None and not targets:
        find_instance(store, chosen[0], version=version)
    if version is not None and not (targets or drafts):
        raise NotFoundError(f'no table has a version "{version}"')
    inspector, order, seen = Inspector(store), list[tuple[str, str]](), set()

    def sources(table: TableInfo, own: str) -> Iterator[tuple[str, str | None]]:
        if own == version and table.id in drafts:
            yield from tables_read(table.name, drafts[table.id])
        elif instance := last_instance(store, table, own):
            yield from ((edge.table, edge.selector) for edge, _ in inspector.upstream(instance))

    def visit(table: TableInfo, own: str) -> None:
        if (table.id, own) in seen:
            return
        seen.add((table.id, own))
        for written, selector in dict.fromkeys(sources(table, own)):
            if (source := store.catalog.table_named(written)) is None:
                continue
            if source.id in drafts and (selector or own) == version:
                visit(source, selector or own)
            elif found := current_instance(store.for_reader(own), source, selector):
                visit(source, found.info.version)
        order.append((table.id, own))

    def in_turn() -> Iterator[tuple[Instance | None, Request]]:
        for table_id, each in order:
            if (table := store.catalog.table(table_id)) and each == version and table_id in drafts:
                yield None, Request(table.name, each)
            elif table and (instance := last_instance(store, table, each)) and instance.info.builders:
                yield instance, Request(table.name, each, kind="refresh")

    for table in chosen:
        if version and table.id in drafts:
            visit(table, version)
    # A table on the vault's activity comes last, since the others add to that.
    for target in sorted(targets, key=lambda each: each.table.id in inspector.observers):
        visit(target.table, target.info.version)
    return in_turn()


def _drafts(store: Store, version: str) -> dict[str, dict[str, str]]:
    """The builders of a version's drafts, by table id."""
    found = {
        table.id: read_builders(tables.draft_builders(store.layout, table, version), table.name)
        for table in store.catalog.tables()
        if (draft := tables.read_draft(store.layout, table, version)) and not draft.external
    }
    return {table_id: builders for table_id, builders in found.items() if builders}
