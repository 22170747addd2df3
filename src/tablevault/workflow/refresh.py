"""`refresh` and `run`: execute what is stale, upstream first."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from tablevault.builders import yaml_file
from tablevault.engine.job import Host, Options
from tablevault.engine.prepare import builder_label
from tablevault.engine.state import stored_path
from tablevault.errors import ArgumentError, BuilderError, TableReferenceError, TableVaultError
from tablevault.lineage.staleness import Inspector
from tablevault.operations import drafts, execution
from tablevault.operations.actor import Actor
from tablevault.operations.jobs import Request, spent_by
from tablevault.operations.protocol import begin, rolled_back_on_error
from tablevault.references import syntax
from tablevault.references.parse import parse_value
from tablevault.store import names
from tablevault.store.instances import Instance
from tablevault.store.lookup import find_instance, find_table, instance_by_id, last_instance
from tablevault.store.records import TableInfo


@dataclass(frozen=True)
class Sweep:
    """Executions one after another, under one `max_cost`."""

    actor: Actor
    host: Host
    options: Options
    keeps_on_error: bool
    """No `on_error` was given, so each table has the one that it was last executed with."""

    def carry_out(
        self, kind: str, requests: Callable[["Sweep"], Iterator[Request]], *, background: bool
    ) -> list[str]:
        if background:
            return [self._in_background(kind, requests)]
        ids, options = [], self.options
        for request in requests(self):
            before = self.actor.store.catalog.last_sequence()
            request = replace(request, options=request.options.but(max_cost=options.max_cost))
            done = self.actor.store.catalog.operation(execution.start(self.actor, self.host, request))
            assert done is not None
            if (
                made := instance_by_id(self.actor.store, done.instance_id or "")
            ) and made.info.sequence > before:
                ids.append(done.id)
            if options.max_cost is not None:
                options = options.but(max_cost=max(0.0, options.max_cost - spent_by(self.actor, done.id)))
        return ids

    def _in_background(self, kind: str, requests: Callable[["Sweep"], Iterator[Request]]) -> str:
        """One operation, whose children are the executions."""
        operation = begin(self.actor, kind, None)
        with rolled_back_on_error(operation):
            operation.lock([])

        def heeding(sweep: Sweep) -> Iterator[Request]:
            for request in requests(sweep):
                if operation.current().request:
                    return
                yield request

        def work() -> None:
            with suppress(TableVaultError), rolled_back_on_error(operation):  # get_process has the outcome
                try:
                    replace(self, actor=Actor(self.actor.store, operation.id)).carry_out(
                        kind, heeding, background=False
                    )
                except TableVaultError:
                    if not operation.current().request:
                        raise
                now = operation.current()
                with operation.ending(
                    "stopped" if now.request else "succeeded", now.decided_by or now.author
                ):
                    pass
            operation.release()

        threading.Thread(target=work, name=f"tablevault-{operation.id}").start()
        return operation.id

    def options_for(self, instance: Instance | None) -> Options:
        store = self.actor.store
        while instance and instance.info.edited and instance.info.origin:
            instance = instance_by_id(store, instance.info.origin)
        made_by = (
            store.catalog.operation(instance.info.operation) if instance and self.keeps_on_error else None
        )
        return (
            self.options.but(on_error=made_by.arguments.get("on_error", "fail")) if made_by else self.options
        )

    def is_due(self, instance: Instance) -> bool:
        return self.options.force_execute or bool(Inspector(self.actor.store).inspect(instance).reasons)


def refresh(sweep: Sweep, name: str | None, version: str | None, *, background: bool) -> list[str]:
    store = sweep.actor.store
    if name is None and version is not None:
        raise ArgumentError("a version needs its table_name")
    targets = [
        last_instance(store, table, version)
        for table in ([find_table(store, name)] if name is not None else store.catalog.tables())
    ]
    if name is not None and targets == [None]:
        find_instance(store, find_table(store, name), version=version)
    inspector = Inspector(store)
    order: dict[tuple[str, str], TableInfo] = {}
    seen = set()

    def visit(instance: Instance) -> None:
        place = (instance.table.id, instance.info.version)
        if place not in seen:
            seen.add(place)
            for edge, source in inspector.upstream(instance):
                if isinstance(source, Instance) and edge.selector != source.info.id:
                    visit(source)
            order[place] = instance.table

    for target in filter(None, targets):
        visit(target)

    def requests(sweep: Sweep) -> Iterator[Request]:
        for (table_id, due), table in order.items():
            table = store.catalog.table(table_id) or table
            instance, latest = last_instance(store, table, due), last_instance(store, table)
            if instance is None or latest is None or not instance.info.builders or not sweep.is_due(instance):
                continue
            request = Request(
                table.name, due, sweep.options_for(instance), "refresh", use_draft=False, only_if_changed=True
            )
            yield request
            # A version that was refreshed only because another table reads it must not become the latest.
            now = last_instance(store, table)
            if (
                latest.info.version != due != version
                and now
                and now.info.version == due
                and latest.info.builders
            ):
                yield replace(
                    request,
                    version=latest.info.version,
                    options=sweep.options_for(latest),
                    only_if_changed=False,
                )

    return sweep.carry_out("refresh", requests, background=background)


def run(sweep: Sweep, folder: str | os.PathLike[str], version: str, *, background: bool) -> list[str]:
    if not isinstance(folder, str | os.PathLike):
        raise ArgumentError(f"folder is the path of a workflow folder, not {type(folder).__name__}")
    store, root = sweep.actor.store, Path(os.path.abspath(os.path.expanduser(folder)))
    workflow = _read_workflow(root)
    modules = {name: text for name, text in drafts.read_modules(root).items() if name.isidentifier()}
    drafts.check_modules(modules)
    order = _upstream_first(workflow)
    names.check_version(version)

    def requests(sweep: Sweep) -> Iterator[Request]:
        if not modules.items() <= Inspector(store).modules.items():
            drafts.write_modules(sweep.actor, modules)
        for name in order:
            table = store.catalog.table_named(name)
            instance = last_instance(store, table, version) if table else None
            is_same = (
                instance
                and instance.info.working_directory == stored_path(store, str(root))
                and store.reading(instance.builder_texts) == workflow[name]
            )
            if not instance or not is_same or sweep.is_due(instance):
                request = Request(
                    name, version, sweep.options_for(instance), "run", workflow[name], only_if_changed=True
                )
                yield replace(request, working_directory=str(root), new_table_id=names.new_table_id())

    return sweep.carry_out("run", requests, background=background)


def _read_workflow(root: Path) -> dict[str, dict[str, str]]:
    """Each table's builders. Sub-folders that are vaults, or that hold no builder, are not tables."""
    if not os.path.isdir(root):
        raise ArgumentError(f"there is no workflow folder {root}")
    workflow = {}
    for path in sorted(root.iterdir()):
        if path.is_dir() and not path.name.startswith((".", "_")) and not (path / "metadata").is_dir():
            texts = drafts.read_builders(path, path.name)
            if any("builder_type" in text or "changed_columns" in text for text in texts.values()):
                workflow[path.name] = texts
    if not workflow:
        raise ArgumentError(
            f"{root} is not a workflow folder: it needs one sub-folder of builder files for each table"
        )
    return workflow


def _upstream_first(workflow: Mapping[str, Mapping[str, str]]) -> list[str]:
    known: dict[str, str] = {}
    for name in workflow:
        if (other := known.setdefault(names.normal(names.check_table_name(name)), name)) != name:
            raise ArgumentError(f'the folders "{other}" and "{name}" name one table; rename or merge them')
    after: dict[str, list[str]] = {}
    for table, texts in workflow.items():
        drafts.check_builders(table, texts)
        read = {
            names.normal(each) for name, text in texts.items() for each in _tables_read(table, name, text)
        }
        after[table] = [name for normal, name in known.items() if normal in read and name != table]
    try:
        return list(TopologicalSorter(after).static_order())
    except CycleError as error:
        raise BuilderError(
            f"the workflow's tables make a cycle: {' -> '.join(error.args[1][::-1])}"
        ) from None


def _tables_read(table: str, name: str, text: str) -> Iterator[str]:
    file = yaml_file.parse(name, builder_label(table, name), text)
    for field, value in file.fields.items():
        try:
            parts = list(syntax.walk(parse_value(value)))
        except TableReferenceError as error:
            raise file.error(str(error), field, kind=TableReferenceError) from None
        yield from (
            part.table.text
            for part in parts
            if isinstance(part, syntax.Reference) and isinstance(part.table, syntax.Literal)
        )
        if field == "dependencies":
            yield from (
                str(each).partition("(")[0] for each in (value if isinstance(value, list) else [value])
            )
