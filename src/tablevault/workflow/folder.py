"""`run`: bring a vault up to date with a workflow folder."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from tablevault.engine.prepare import builder_label
from tablevault.errors import ArgumentError, BuilderError, TableReferenceError
from tablevault.files import yaml_file
from tablevault.lineage.staleness import Inspector
from tablevault.operations import drafts
from tablevault.operations.running.jobs import Request
from tablevault.references import syntax
from tablevault.references.parse import parse_value
from tablevault.store import names
from tablevault.store.layout import is_vault
from tablevault.store.locations import refuse_url
from tablevault.store.lookup import last_instance
from tablevault.workflow import outline
from tablevault.workflow.refresh import ExecutionSeries, is_current


def run(
    series: ExecutionSeries, folder: str | os.PathLike[str], version: str, *, background: bool
) -> list[str]:
    if not isinstance(folder, str | os.PathLike):
        raise ArgumentError(f"folder is the path of a workflow folder, not {type(folder).__name__}")
    refuse_url(folder, "the workflow folder")
    store, root = series.actor.store, Path(os.path.abspath(os.path.expanduser(folder)))
    workflow = _read_workflow(root)
    modules = {name: text for name, text in drafts.read_modules(root).items() if name.isidentifier()}
    drafts.check_modules(modules)
    order = _upstream_first(workflow)
    names.check_version(version)
    outline.check(
        series.actor, {name: workflow[name] for name in order}, Inspector(store).modules | modules, version
    )

    def requests(series: ExecutionSeries) -> Iterator[Request]:
        if not modules.items() <= Inspector(store).modules.items():
            drafts.write_modules(series.actor, modules)
        for name in order:
            table = store.catalog.table_named(name)
            instance = last_instance(store, table, version) if table else None
            is_same = (
                instance
                and instance.info.working_directory == store.layout.stored_path(str(root))
                and is_current(store, instance, workflow[name])
            )
            if series.options.force_execute or not is_same:
                request = Request(
                    name, version, series.options_for(instance), "run", workflow[name], only_if_changed=True
                )
                yield replace(request, working_directory=str(root), new_table_id=names.new_table_id())

    return series.carry_out("run", requests, background=background)


def _read_workflow(root: Path) -> dict[str, dict[str, str]]:
    """Each table's builders. Sub-folders that are vaults, or that hold no builder, are not tables."""
    if not os.path.isdir(root):
        raise ArgumentError(f"there is no workflow folder {root}")
    workflow = {}
    for path in sorted(root.iterdir()):
        if path.is_dir() and not path.name.startswith((".", "_")) and not is_vault(path):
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
