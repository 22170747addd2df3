"""Read the files of a workflow folder's tables."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from tablevault.builders.folders import builder_label, read_builders
from tablevault.builders.references import syntax
from tablevault.builders.references.syntax import parse_value
from tablevault.errors import ArgumentError, BuilderError, TableReferenceError, suggest, warn
from tablevault.formats import yaml_file
from tablevault.formats.yaml_file import BuilderFile
from tablevault.store import disk, names
from tablevault.store.layout import is_vault
from tablevault.store.lookup import previous_instance
from tablevault.store.store import Store
from tablevault.store.tables import BUILDER_SUFFIXES
from tablevault.writes import drafts
from tablevault.writes.build.build import Written
from tablevault.writes.build.index_builder import LIMITS, Find, RowOptions, is_query, tables_in_query

OPTIONS = tuple(each.name for each in fields(RowOptions))


@dataclass(frozen=True)
class ShortFile:
    file: BuilderFile
    options: dict[str, Any]
    """Those of `RowOptions` that it gives."""
    columns: dict[str | tuple[str, ...], Any] | None


def _is_column(value: Any) -> bool:
    return (
        "builder_type" in value
        if isinstance(value, dict)
        else isinstance(value, str) and value.lstrip().startswith("<<")
    )


def has_columns(file: BuilderFile) -> bool:
    """Whether it is a short file, and not one builder or some other YAML."""
    nested = file.fields.get("columns")
    values = [*file.fields.values(), *(nested.values() if isinstance(nested, dict) else ())]
    return (
        "builder_type" not in file.fields
        and "changed_columns" not in file.fields
        and any(map(_is_column, values))
    )


def has_rows(file: BuilderFile) -> bool:
    rows = file.fields.get("rows")
    has_more = has_columns(file) or any(name in file.fields for name in OPTIONS[1:] if name not in LIMITS)
    return "builder_type" not in file.fields and isinstance(rows, str) and (has_more or is_query(rows))


def read_short_file(file: BuilderFile) -> ShortFile:
    """Columns stand at the top, beside `rows` and its options, or else under `columns`."""
    options, given = {}, dict[tuple[str, ...], Any]()
    for name, value in file.fields.items():
        if name in OPTIONS and not isinstance(value, dict) and not _is_column(value):
            options[name] = value
        elif name == "columns" and isinstance(value, dict) and not _is_column(value):
            given |= {("columns", inner): each for inner, each in value.items()}
        else:
            given[(name,)] = value
    columns: dict[str | tuple[str, ...], Any] = {}
    for place, value in given.items():
        name = place[-1]
        if not isinstance(value, dict) and not (isinstance(value, str) and "<<" in value):
            message = (
                f'"{name}" must be a column, with the fields of its builder below it or a reference to copy.'
            )
            raise file.error(message + suggest(name, OPTIONS), *place)
        made = value.get("changed_columns", name) if isinstance(value, dict) else name
        columns[tuple(map(str, made)) if isinstance(made, list) else str(made)] = value
    return ShortFile(file, options, columns if given or "columns" in file.fields else None)


_OURS = re.compile(r"builder_type|changed_columns|^rows\s*:", re.M)
"""Other YAML may lie in the folder too, and need not even parse."""


@dataclass
class TableFiles:
    name: str
    texts: dict[str, str] = field(default_factory=dict)
    """Its ordinary builder files."""
    short: list[ShortFile] = field(default_factory=list)

    def builders(self, store: Store, version: str, find: Find) -> dict[str, str]:
        """A short file's index builder depends on its source's key, so it is written when that is known."""
        written = Written("", version, dict(self.texts))
        table = store.catalog.table_named(self.name)
        previous = previous_instance(store, table, version) if table else None
        alone = len(self.texts) + len(self.short) == 1
        for each in self.short:
            try:
                if each.options:
                    had = previous.info if previous else None
                    written.add_rows(_rows(each), each.columns, find, had, alone=alone)
                written.add_columns(each.columns or {})
            except ArgumentError as error:
                raise each.file.error(str(error), "rows", kind=ArgumentError) from None
        return written.builders

    def tables_read(self) -> Iterator[str]:
        for name, text in self.texts.items():
            file = yaml_file.parse(name, builder_label(self.name, name), text)
            yield from _tables_in(file, file.fields)
        for each in self.short:
            yield from (name for name, _ in (_rows(each).tables_read() if each.options else ()))
            if isinstance(where := each.options.get("where"), str):
                yield from (name for name, _ in tables_in_query(f"select 1 where {where}"))
            yield from _tables_in(each.file, each.options)
            for value in (each.columns or {}).values():
                yield from _tables_in(each.file, value if isinstance(value, dict) else {"value": value})


def _rows(short: ShortFile) -> RowOptions:
    if "rows" not in short.options:
        raise short.file.error(
            "rows is missing: name the table that the rows come from", *list(short.options)[:1]
        )
    try:
        return RowOptions(**short.options)
    except ArgumentError as error:
        raise short.file.error(str(error), "rows", kind=ArgumentError) from None


def _tables_in(file: BuilderFile, fields: dict[str, Any]) -> Iterator[str]:
    """The tables that one builder's fields name."""
    for name, value in fields.items():
        try:
            parts = list(syntax.walk(parse_value(value)))
        except TableReferenceError as error:
            raise file.error(str(error), name, kind=TableReferenceError) from None
        for part in parts:
            if isinstance(part, syntax.Reference) and isinstance(part.table, syntax.Literal):
                yield part.table.text
        if name == "dependencies":
            yield from (
                str(each).partition("(")[0] for each in (value if isinstance(value, list) else [value])
            )
        if name == "query" and isinstance(value, str) and fields.get("builder_type") == "SQLBuilder":
            yield from (table for table, _ in tables_in_query(value))


def read_workflow(root: Path, is_table: Callable[[str], bool]) -> dict[str, TableFiles]:
    """A table is a sub-folder of builders, or one short file. Vaults and other files are passed over."""
    if not os.path.isdir(root):
        raise ArgumentError(f"there is no workflow folder {root}")
    folders = (path for path in sorted(root.iterdir()) if path.is_dir() and not is_vault(path))
    found = [_read_folder(path) for path in folders if not path.name.startswith((".", "_"))]
    in_folders = {names.normal(each.name) for each in found if each}
    found += _read_top(root, lambda name: names.normal(name) in in_folders or is_table(name))
    known: dict[str, TableFiles] = {}
    for table in filter(None, found):
        if (other := known.setdefault(names.normal(names.check_table_name(table.name)), table)) is not table:
            raise ArgumentError(f'"{other.name}" and "{table.name}" name one table; rename or merge them')
    if not known:
        raise ArgumentError(
            f"{root} is not a workflow folder: it needs one sub-folder of builder files for each table, "
            "or a file TABLE.yaml with its rows and columns"
        )
    return {table.name: table for table in known.values()}


def _read_folder(folder: Path) -> TableFiles | None:
    texts = read_builders(folder, folder.name)
    if not any(_OURS.search(text) for text in texts.values()):
        return None
    drafts.check_builders(folder.name, texts)
    table = TableFiles(folder.name)
    for name, text in texts.items():
        file = yaml_file.parse(name, f"{folder.name}/{name}.yaml", text)
        if (
            has_rows(file)
            or has_columns(file)
            or (list(file.fields) == ["rows"] and len(texts) == 1 and isinstance(file.fields["rows"], str))
        ):
            table.short.append(read_short_file(file))
        else:
            table.texts[name] = text
    with_rows = [each for each in table.short if each.options]
    if len(with_rows) > 1 or (with_rows and "rows" in table.texts):
        raise BuilderError(f"{folder.name}: more than one file gives the table's rows; keep one")
    table.short.sort(key=lambda each: not each.options)
    has_builders = any("builder_type" in text or "changed_columns" in text for text in table.texts.values())
    return table if table.short or has_builders else None


def _read_top(root: Path, is_table: Callable[[str], bool]) -> Iterator[TableFiles]:
    """Other YAML may have a field `rows` too, so a file with no other sign must name a table there."""
    files = list(_files_with_rows(root))
    beside = {names.normal(file.name) for file in files}
    for file in files:
        rows = file.fields.get("rows")
        if has_rows(file):
            yield TableFiles(file.name, short=[read_short_file(file)])
        elif isinstance(rows, str) and "builder_type" not in file.fields:
            source = rows.partition("(")[0]
            if not (is_table(source) or names.normal(source) in beside):
                continue
            try:
                short = read_short_file(file)
            except BuilderError as error:
                warn(f'no table "{file.name}" is made. {error}')
            else:
                yield TableFiles(file.name, short=[short])


def _files_with_rows(root: Path) -> Iterator[BuilderFile]:
    for name, data in disk.read_texts(root, *BUILDER_SUFFIXES).items():
        if not name.startswith("_") and re.search(rb"^(\xef\xbb\xbf)?rows\s*:", data, re.M):
            yield yaml_file.parse(Path(name).stem, name, yaml_file.decode(data, name))
