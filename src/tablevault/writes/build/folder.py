"""`run`: bring a vault up to date with a workflow folder."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import NoReturn

from tablevault.builders.folders import read_modules
from tablevault.builders.python.statements import uses_name
from tablevault.builders.references.source import Source
from tablevault.builders.spec import ALL_COLUMNS
from tablevault.engine.prepare import load_steps
from tablevault.errors import ArgumentError, BuilderError
from tablevault.provenance.actor import PLANNING, Actor
from tablevault.provenance.sources import NotKnownYet
from tablevault.provenance.staleness import Inspector
from tablevault.store import names
from tablevault.store.lookup import current_instance, find_selected, find_table, last_instance
from tablevault.store.names import refuse_url
from tablevault.writes import drafts
from tablevault.writes.build.build import finder
from tablevault.writes.build.refresh import ExecutionSeries, is_current
from tablevault.writes.build.table_files import TableFiles, read_workflow
from tablevault.writes.running.jobs import Request


@dataclass(frozen=True)
class Workflow:
    root: Path
    modules: dict[str, str]
    tables: dict[str, TableFiles]
    """Upstream first."""


def read_folder(actor: Actor, folder: str | os.PathLike[str], version: str) -> Workflow:
    """Raises for whatever can be told to be wrong before any table runs."""
    if not isinstance(folder, str | os.PathLike):
        raise ArgumentError(f"folder is the path of a workflow folder, not {type(folder).__name__}")
    refuse_url(folder, "the workflow folder")
    store, root = actor.store, Path(os.path.abspath(os.path.expanduser(folder)))
    workflow = read_workflow(root, lambda name: store.catalog.table_named(name) is not None)
    modules = {name: text for name, text in read_modules(root).items() if name.isidentifier()}
    drafts.check_modules(modules)
    order = _upstream_first(workflow)
    names.check_version(version)
    check(actor, {name: workflow[name] for name in order}, Inspector(store).modules | modules, version)
    return Workflow(root, modules, {name: workflow[name] for name in order})


def run(
    series: ExecutionSeries, folder: str | os.PathLike[str], version: str, *, background: bool
) -> list[str]:
    store, found = series.actor.store, read_folder(series.actor, folder, version)
    root, modules, workflow = found.root, found.modules, found.tables

    def requests(series: ExecutionSeries) -> Iterator[Request]:
        if not modules.items() <= Inspector(store).modules.items():
            drafts.write_modules(series.actor, modules)
        for name in workflow:
            table = store.catalog.table_named(name)
            instance = last_instance(store, table, version) if table else None
            builders = workflow[name].builders(store, version, finder(store))
            is_same = (
                instance
                and instance.info.working_directory == store.layout.stored_path(str(root))
                and is_current(store, instance, builders)
            )
            if series.options.force_execute or not is_same:
                request = Request(
                    name, version, series.options_for(instance), "run", builders, only_if_changed=True
                )
                yield replace(request, working_directory=str(root), new_table_id=names.new_table_id())

    return series.carry_out("run", requests, background=background)


def _upstream_first(workflow: Mapping[str, TableFiles]) -> list[str]:
    known = {names.normal(name): name for name in workflow}
    after: dict[str, list[str]] = {}
    for table, files in workflow.items():
        read = set(map(names.normal, files.tables_read()))
        after[table] = [name for normal, name in known.items() if normal in read and name != table]
    try:
        return list(TopologicalSorter(after).static_order())
    except CycleError as error:
        raise BuilderError(
            f"the workflow's tables make a cycle: {' -> '.join(error.args[1][::-1])}"
        ) from None


def check(actor: Actor, workflow: Mapping[str, TableFiles], modules: Mapping[str, str], version: str) -> None:
    """Raise for a fault that no earlier table's rows could mend. `workflow` is upstream first."""
    store = actor.store
    coming: dict[str, Source | None] = {}
    """Each table as its builders will make it; None where its columns depend on data."""
    makes_tables = any(uses_name(name, text, "current_vault") for name, text in modules.items())

    def find(name: str, selector: str | None) -> Source:
        if name.startswith("_"):
            raise NotKnownYet
        if selector in (None, version) and names.normal(name) in coming:
            return coming[names.normal(name)] or _not_known()
        if makes_tables:
            raise NotKnownYet
        info = find_selected(store, find_table(store, name), selector).info
        return _outline(name, list(info.columns), info.primary_key)

    for name, files in workflow.items():
        try:
            texts = files.builders(store, version, find)
            steps = load_steps(name, texts, modules, find, {"id": PLANNING, "author": actor.author})
        except NotKnownYet:
            coming[names.normal(name)] = None
            continue
        columns = [column for step in steps for column in step.builder.columns]
        table = store.catalog.table_named(name)
        own, latest = (current_instance(store, table, each) if table else None for each in (version, None))
        if own and latest and store.reading(own.builder_texts) == texts:
            columns += latest.info.columns  # it may not run, and then its latest instance is what is read
        coming[names.normal(name)] = (
            None
            if ALL_COLUMNS in columns
            else _outline(name, list(dict.fromkeys(columns)), steps[0].builder.spec.primary_key)
        )


def _outline(name: str, columns: Sequence[str], primary_key: Sequence[str]) -> Source:
    return Source(name, 0, columns, primary_key, lambda column: _not_known())


def _not_known() -> NoReturn:
    raise NotKnownYet
