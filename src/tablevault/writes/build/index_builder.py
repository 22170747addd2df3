"""Write the index builder for the `rows` of a `build` and its options, and find the tables that it reads."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tablevault.builders.folders import builder_label
from tablevault.builders.references import syntax
from tablevault.builders.references.source import Source
from tablevault.builders.references.syntax import Literal, escape, parse_text, parse_value, quote
from tablevault.builders.spec import ALL_COLUMNS
from tablevault.errors import ArgumentError, TableReferenceError, suggest
from tablevault.formats import yaml_file
from tablevault.formats.yaml_file import BuilderFile
from tablevault.store.names import as_names, split_selector
from tablevault.values.text import shorten
from tablevault.writes.build.recipes import Recipe

Find = Callable[[str, str | None], Source]
LIMITS = ("timeout", "memory_limit")


@dataclass(frozen=True)
class RowOptions:
    rows: str | Recipe
    where: str | None = None
    primary_key: str | Sequence[str] | None = None
    explode: str | Sequence[str] | None = None
    spread: bool = False
    samples: int | None = None
    timeout: float | None = None
    memory_limit: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.rows, str | Recipe):
            raise ArgumentError("rows takes the name of a table, or a query; ingest a dataframe first")
        if self.where is not None and not (isinstance(self.where, str) and self.where.strip()):
            raise ArgumentError(f'where is an SQL condition, such as "score >= 3", not {shorten(self.where)}')
        if self.samples is not None and (type(self.samples) is not int or self.samples < 1):
            raise ArgumentError(f"samples is a whole number from 1 up, not {shorten(self.samples)}")
        if self.spread and not self.exploded:
            raise ArgumentError("spread needs explode, which names the column of records")

    @property
    def exploded(self) -> list[str]:
        return list(dict.fromkeys(as_names("explode", self.explode)))

    @property
    def key(self) -> list[str] | None:
        return None if self.primary_key is None else as_names("primary_key", self.primary_key)

    @property
    def table(self) -> tuple[str, str | None] | None:
        """The table that `rows` names, and its version or instance. None for a query or a function."""
        if not isinstance(self.rows, str) or is_query(self.rows):
            return None
        return split_selector(self.rows)

    def tables_read(self) -> list[tuple[str, str | None]]:
        if self.table:
            return [self.table]
        return tables_in_query(self.rows) if isinstance(self.rows, str) else []


def tables_in_query(query: str) -> list[tuple[str, str | None]]:
    """The tables that it names. Any references in it are taken for plain values."""
    from tablevault.builders.sql.running import tables_named

    parts = parse_text(query).parts
    text = "".join(part.text if isinstance(part, Literal) else "0" for part in parts)
    with suppress(ArgumentError):  # checking the builder says what is wrong, and where
        return tables_named(text)
    return []


def is_query(rows: str) -> bool:
    """A table's name has no spaces. Two words are more likely a name that is wrong."""
    words = rows.lower().split()
    return len(words) > 2 or (len(words) == 2 and words[0] in ("select", "from"))


def index_fields(options: RowOptions, find: Find, *, all_columns: bool, alone: bool) -> dict[str, Any]:
    """With `all_columns`, the table takes all of its source's columns, and not just the key.

    If the builder is `alone` in its table too, it need not list them.
    """
    if isinstance(options.rows, Recipe):
        return _from_function(options, options.rows)
    if options.table is None:
        query = options.rows.strip().rstrip(";")
        if options.where:
            query = _filtered(f"select * from (\n{query}\n)", options.where)
        return _from_query(options, query, options.key)
    source, name = find(*options.table), options.table[0]
    key, exploded = list(source.primary_key), options.exploded
    for each in exploded:
        if each not in source.names or each in key:
            others = [column for column in source.names if column not in key]
            raise ArgumentError(f'table "{name}" has no column of lists "{each}".{suggest(each, others)}')
    for each in options.key or ():
        if each not in source.names and not (exploded or options.samples):  # these two add columns
            hint = suggest(each, source.names)
            raise ArgumentError(f'primary_key: table "{name}" has no column "{each}".{hint}')
    if (options.where or options.samples) and not key and not options.key:
        raise ArgumentError(
            f"{'where' if options.where else 'samples'} needs a source with a primary key, as positions "
            f'would not line up. Give "{name}" one, with ingest(..., primary_key=...).'
        )
    kept = [each for each in dict.fromkeys([*key, *(options.key or ())]) if each in source.names]
    kept = [each for each in (source.names if all_columns else kept) if each not in exploded]
    if options.where or options.samples or options.spread or len(exploded) > 1:
        selected = "*" if all_columns else ", ".join(map(_sql_name, [*kept, *exploded]))
        query = _filtered(escape(f"select {selected} from {_sql_name(options.rows)}"), options.where)
        return _from_query(options, query, options.key if key or options.key else [])
    return _from_table(options, source, kept, follows_all=all_columns and alone)


def _from_table(options: RowOptions, source: Source, kept: list[str], *, follows_all: bool) -> dict[str, Any]:
    """The built-in functions keep the source's order. With `follows_all`, a new source column comes too."""
    key = list(source.primary_key)
    if options.exploded:
        (explode,) = options.exploded
        position = "position" if "position" not in (*kept, explode) else f"{explode}_position"
        function, arguments = "explode", {"position": position}
        arguments |= {"column": escape(explode)} if follows_all else {}
        read, made, key = [*kept, explode], [*kept, position, explode], [*key, position] if key else []
    else:
        function, arguments = "create_data_table_from_table", {}
        read = made = kept or source.names[:1]
    key = key if options.key is None else options.key
    for name in key:
        if name not in made:
            raise ArgumentError(f'primary_key: the rows have no column "{name}".{suggest(name, made)}')
    selection = "" if follows_all else f".{{{', '.join(map(quote, read))}}}"
    return {
        "builder_type": "IndexBuilder",
        "changed_columns": [ALL_COLUMNS] if follows_all else [escape(each) for each in made],
        **({"primary_key": [escape(each) for each in key]} if key else {}),
        "code_module": "table_generation",
        "python_function": function,
        "is_custom": False,
        "arguments": {"df": f"<<{options.rows}{selection}>>", **arguments},
    }


def _from_query(options: RowOptions, query: str, key: list[str] | None) -> dict[str, Any]:
    fields = {
        "builder_type": "SQLBuilder",
        "primary_key": None if key is None else [escape(each) for each in key],
        "query": query,
        "explode": [escape(each) for each in options.exploded] or None,
        "spread": True if options.spread else None,
        "samples": options.samples,
        **{name: getattr(options, name) for name in LIMITS},
    }
    return {name: value for name, value in fields.items() if value is not None}


def _from_function(options: RowOptions, recipe: Recipe) -> dict[str, Any]:
    is_call = recipe.fields["builder_type"] == "ColumnBuilder"
    if options.where or options.exploded or options.samples or not is_call:
        raise ArgumentError("rows takes a call(...) only by itself; build that table, then another from it")
    key = {"primary_key": [escape(each) for each in options.key]} if options.key else {}
    return {"changed_columns": [ALL_COLUMNS], **recipe.fields, "builder_type": "IndexBuilder", **key}


def _filtered(query: str, where: str | None) -> str:
    return f"{query}\nwhere {where.strip()}" if where else query


def _sql_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def tables_read(table: str, builders: Mapping[str, str]) -> Iterator[tuple[str, str | None]]:
    """The tables that some builder files name, each with its version or instance."""
    for name, text in builders.items():
        file = yaml_file.parse(name, builder_label(table, name), text)
        yield from tables_in_fields(file, file.fields)


def tables_in_fields(file: BuilderFile, fields: Mapping[str, Any]) -> Iterator[tuple[str, str | None]]:
    for name, value in fields.items():
        try:
            parts = list(syntax.walk(parse_value(value)))
        except TableReferenceError as error:
            raise file.error(str(error), name, kind=TableReferenceError) from None
        for part in parts:
            if isinstance(part, syntax.Reference) and isinstance(part.table, Literal):
                yield part.table.text, part.instance.text if isinstance(part.instance, Literal) else None
        if name in ("prompt", "system", "text", "files", "when", "value"):
            yield from map(split_selector, re.findall(r"\{([\w()-]+)\.", str(value)))
        if name == "dependencies":
            yield from map(split_selector, map(str, value if isinstance(value, list) else [value]))
        if name == "query" and isinstance(value, str) and fields.get("builder_type") == "SQLBuilder":
            yield from tables_in_query(value)
