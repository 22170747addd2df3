"""`run`: read and check a workflow folder, and bring a vault up to date with it."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, NoReturn

from tablevault.builders.folders import read_builders, read_modules
from tablevault.builders.python.statements import uses_name
from tablevault.builders.references.source import Source
from tablevault.builders.spec import ALL_COLUMNS
from tablevault.engine.prepare import load_steps
from tablevault.errors import ArgumentError, BuilderError, TableVaultError, suggest, warn
from tablevault.formats import yaml_file
from tablevault.provenance.actor import PLANNING, Actor
from tablevault.provenance.sources import NotKnownYet, finder
from tablevault.reads.staleness import Inspector
from tablevault.store import disk, lookup, names
from tablevault.store.layout import is_vault
from tablevault.store.store import Store
from tablevault.store.tables import BUILDER_SUFFIXES
from tablevault.values.records import Mutable, Record
from tablevault.writes import drafts
from tablevault.writes.build import index_builder
from tablevault.writes.build.build import Written, names_a_cell
from tablevault.writes.build.index_builder import LIMITS, Find, RowOptions, is_query
from tablevault.writes.build.refresh import ExecutionSeries, is_current
from tablevault.writes.checking import given_checks
from tablevault.writes.protocol import AnyPath, operate
from tablevault.writes.running.jobs import Request

OPTIONS = tuple(each.name for each in fields(RowOptions))


class ShortFile(Record, frozen=True):
    file: yaml_file.BuilderFile
    options: dict[str, Any]
    """Those of `RowOptions` that it gives."""
    columns: dict[str | tuple[str, ...], Any] | None
    checks: Any = None


def _is_column(value: Any) -> bool:
    if isinstance(value, dict):
        return "builder_type" in value or "python_function" in value or ("model" in value and len(value) > 1)
    return isinstance(value, str) and bool(re.match(r"\s*<<|\{[^{}]+\}$", value))


def _has_columns(file: yaml_file.BuilderFile) -> bool:
    """Whether it is a short file, and not one builder or some other YAML."""
    nested = file.fields.get("columns")
    values = [*file.fields.values(), *(nested.values() if isinstance(nested, dict) else ())]
    return file.fields.keys().isdisjoint(("builder_type", "changed_columns")) and any(map(_is_column, values))


def _has_rows(file: yaml_file.BuilderFile) -> bool:
    rows = file.fields.get("rows")
    has_more = _has_columns(file) or any(name in file.fields for name in OPTIONS[1:] if name not in LIMITS)
    return "builder_type" not in file.fields and isinstance(rows, str) and (has_more or is_query(rows))


def read_short_file(file: yaml_file.BuilderFile) -> ShortFile:
    """Columns stand at the top, beside `rows` and its options, or else under `columns`."""
    options, given, checks = {}, dict[tuple[str, ...], Any](), None
    for name, value in file.fields.items():
        if name == "checks" and not _is_column(value):
            checks = value or []
        elif name in OPTIONS and not isinstance(value, dict) and not _is_column(value):
            options[name] = value
        elif name == "columns" and isinstance(value, dict) and not _is_column(value):
            given |= {("columns", inner): each for inner, each in value.items()}
        else:
            given[(name,)] = value
    columns: dict[str | tuple[str, ...], Any] = {}
    for place, value in given.items():
        name = place[-1]
        if isinstance(value, dict) and list(value.values()) == [None]:  # YAML's reading of {name}
            value = f"{{{next(iter(value))}}}"
        if not isinstance(value, dict) and not (isinstance(value, str) and names_a_cell(value)):
            wanted = "a column, with the fields of its builder below it or a reference to copy"
            raise file.error(f'"{name}" must be {wanted}.{suggest(name, (*OPTIONS, "checks"))}', *place)
        made = value.get("changed_columns", name) if isinstance(value, dict) else name
        columns[tuple(map(str, made)) if isinstance(made, list) else str(made)] = value
    return ShortFile(file, options, columns if given or "columns" in file.fields else None, checks)


_OURS = re.compile(r"builder_type|changed_columns|^rows\s*:", re.M)
"""Other YAML may lie in the folder too, and need not even parse."""


class TableFiles(Mutable):
    name: str
    texts: dict[str, str] = {}
    """Its ordinary builder files."""
    short: list[ShortFile] = []

    def builders(self, store: Store, version: str, find: Find) -> dict[str, str]:
        """A short file's index builder depends on its source's key, so it is written when that is known."""
        table = store.catalog.table_named(self.name)
        previous = lookup.previous_instance(store, table, version) if table else None
        written = Written("", version, previous, dict(self.texts))
        alone = len(self.texts) + len(self.short) == 1
        for each in self.short:
            try:
                if each.options:
                    written.add_rows(_rows(each), each.columns, find, alone=alone)
                written.add_columns(each.columns or {})
            except ArgumentError as error:
                raise each.file.error(str(error), "rows", kind=ArgumentError) from None
        return written.builders

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Name the short file, and not a place in the builders that were written from it."""
        try:
            yield
        except TableVaultError as error:
            if error.without_place and len(self.short) == 1 and not self.texts:
                error.args = (f"{self.short[0].file.label}: {error.without_place}",)
            raise

    def tables_read(self) -> Iterator[tuple[str, str | None]]:
        yield from index_builder.tables_read(self.name, self.texts)
        for each in self.short:
            if each.options:
                yield from _rows(each).tables_read()
            if isinstance(where := each.options.get("where"), str):
                yield from index_builder.tables_in_query(f"select 1 where {where}")
            yield from index_builder.tables_in_fields(each.file, each.options)
            for value in (each.columns or {}).values():
                given = value if isinstance(value, dict) else {"value": value}
                yield from index_builder.tables_in_fields(each.file, given)


def _rows(short: ShortFile) -> RowOptions:
    if "rows" not in short.options:
        place = list(short.options)[:1]
        raise short.file.error("rows is missing: name the table that the rows come from", *place)
    try:
        return RowOptions(**short.options)
    except ArgumentError as error:
        raise short.file.error(str(error), "rows", kind=ArgumentError) from None


def _read_folder(folder: Path) -> TableFiles | None:
    texts = read_builders(folder, folder.name)
    if not any(_OURS.search(text) for text in texts.values()):
        return None
    drafts.check_builders(folder.name, texts)
    table = TableFiles(folder.name)
    for name, text in texts.items():
        file = yaml_file.parse(name, f"{folder.name}/{name}.yaml", text)
        is_only_rows = len(texts) == len(file.fields) == 1 and isinstance(file.fields.get("rows"), str)
        if _has_rows(file) or _has_columns(file) or is_only_rows:
            table.short.append(read_short_file(file))
        else:
            table.texts[name] = text
    with_rows = [each for each in table.short if each.options]
    if len(with_rows) > 1 or (with_rows and "rows" in table.texts):
        raise BuilderError(f"{folder.name}: more than one file gives the table's rows; keep one")
    table.short.sort(key=lambda each: not each.options)
    has_builders = any("builder_type" in text or "changed_columns" in text for text in table.texts.values())
    return table if table.short or has_builders else None


def _read_top(root: Path, store: Store, in_folders: set[str]) -> Iterator[TableFiles]:
    """Other YAML may have a field `rows` too, so a file with no other sign must name a table there."""
    files = [
        yaml_file.parse(Path(name).stem, name, yaml_file.decode(data, name))
        for name, data in disk.read_texts(root, *BUILDER_SUFFIXES).items()
        if not name.startswith("_") and re.search(rb"^(\xef\xbb\xbf)?rows\s*:", data, re.M)
    ]
    beside = in_folders | {names.normal(file.name) for file in files}
    for file in files:
        rows = file.fields.get("rows")
        if _has_rows(file):
            yield TableFiles(file.name, short=[read_short_file(file)])
        elif isinstance(rows, str) and "builder_type" not in file.fields:
            source = rows.partition("(")[0]
            if names.normal(source) in beside or store.catalog.table_named(source):
                try:
                    yield TableFiles(file.name, short=[read_short_file(file)])
                except BuilderError as error:
                    warn(f'no table "{file.name}" is made. {error}')


class Workflow(Record, frozen=True):
    root: str
    modules: dict[str, str]
    tables: dict[str, TableFiles]
    """Upstream first."""


def read_folder(actor: Actor, folder: AnyPath, version: str | None) -> Workflow:
    """A table is a sub-folder of builders, or one short file. Vaults and other files are passed over.

    Raises for whatever can be told to be wrong before any table runs.
    """
    if not isinstance(folder, str | os.PathLike):
        raise ArgumentError(f"folder is the path of a workflow folder, not {type(folder).__name__}")
    names.refuse_url(folder, "the workflow folder")
    store, root = actor.store, Path(os.path.abspath(os.path.expanduser(folder)))
    if not os.path.isdir(root):
        raise ArgumentError(f"there is no workflow folder {root}")
    folders = (path for path in sorted(root.iterdir()) if path.is_dir() and not is_vault(path))
    found = [_read_folder(path) for path in folders if not path.name.startswith((".", "_"))]
    in_folders = {names.normal(each.name) for each in found if each}
    found += _read_top(root, store, in_folders)
    known: dict[str, TableFiles] = {}
    for table in filter(None, found):
        if (other := known.setdefault(names.normal(names.check_table_name(table.name)), table)) is not table:
            raise ArgumentError(f'"{other.name}" and "{table.name}" name one table; rename or merge them')
    if not known:
        raise ArgumentError(
            f"{root} is not a workflow folder: it needs one sub-folder of builder files for each table, "
            "or a file TABLE.yaml with its rows and columns"
        )
    modules = {name: text for name, text in read_modules(root).items() if name.isidentifier()}
    drafts.check_modules(modules)
    workflow = Workflow(str(root), modules, _upstream_first(known))
    _check(actor, workflow, version)
    return workflow


def run(series: ExecutionSeries, folder: AnyPath, version: str | None) -> list[str]:
    store, workflow = series.actor.store, read_folder(series.actor, folder, version)

    def requests(actor: Actor) -> Iterator[Request]:
        if not workflow.modules.items() <= Inspector(store).modules.items():
            with operate(actor, "create_code_module", None) as operation:
                drafts.commit_modules(operation, workflow.modules)
        inspector = Inspector(store, may_write=True)
        for name, files in workflow.tables.items():
            table = store.catalog.table_named(name)
            own = lookup.version_meant(store, name, version)
            instance = lookup.last_instance(store, table, own) if table else None
            builders = files.builders(store, own, finder(store, own))
            listed = next((each.checks for each in files.short if each.checks is not None), None)
            checks = given_checks(listed, None)["checks"]
            is_same = (
                instance
                and checks in (None, instance.table.checks or ())
                and instance.info.working_directory == store.layout.stored_path(workflow.root)
                and is_current(inspector, instance, builders)
            )
            if series.options.force_execute or not is_same:
                request = Request(name, own, series.options_for(instance).but(checks=checks), "run", builders)
                yield request.but(working_directory=workflow.root, new_table_id=names.new_table_id())
                inspector = Inspector(store, may_write=True)

    return series.carry_out("run", requests)


def _upstream_first(known: Mapping[str, TableFiles]) -> dict[str, TableFiles]:
    """The tables by name. `known` has them by the form in which names are compared."""
    after: dict[str, list[str]] = {}
    for files in known.values():
        read = {names.normal(name) for name, _ in files.tables_read()}
        after[files.name] = [each.name for name, each in known.items() if name in read and each is not files]
    try:
        return {name: known[names.normal(name)] for name in TopologicalSorter(after).static_order()}
    except CycleError as error:
        cycle = " -> ".join(error.args[1][::-1])
        raise BuilderError(f"the workflow's tables make a cycle: {cycle}") from None


def _check(actor: Actor, workflow: Workflow, version: str | None) -> None:
    """Raise for a fault that no earlier table's rows could mend."""
    store, modules = actor.store, Inspector(actor.store).modules | workflow.modules
    coming: dict[str, Source | None] = {}
    """Each table as its builders will make it; None where its columns depend on data."""
    makes_tables = any(uses_name(name, text, "current_vault") for name, text in modules.items())

    def find(name: str, selector: str | None) -> Source:
        if name.startswith("_"):
            raise NotKnownYet
        if selector in (None, lookup.version_meant(store, name, version)) and names.normal(name) in coming:
            return coming[names.normal(name)] or _not_known()
        if makes_tables:
            raise NotKnownYet
        source = finder(store, version)(name, selector)
        return _outline(name, source.names, source.primary_key)

    for name, files in workflow.tables.items():
        try:
            texts = files.builders(store, lookup.version_meant(store, name, version), find)
            with files.naming_errors():
                steps = load_steps(name, texts, modules, find, {"id": PLANNING, "author": actor.author})
        except NotKnownYet:
            coming[names.normal(name)] = None
            continue
        columns = [column for step in steps for column in step.builder.columns]
        outline = _outline(name, list(dict.fromkeys(columns)), steps[0].builder.spec.primary_key)
        coming[names.normal(name)] = None if ALL_COLUMNS in columns else outline


def _outline(name: str, columns: Sequence[str], primary_key: Sequence[str]) -> Source:
    return Source(name, 0, columns, primary_key, lambda column: _not_known())


def _not_known() -> NoReturn:
    raise NotKnownYet
