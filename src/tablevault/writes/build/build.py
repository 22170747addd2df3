"""`build`: write the builders and modules for a table, and execute them."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tablevault.builders.builder import INDEX_PREFIX
from tablevault.builders.references.syntax import Reference, escape, parse_value
from tablevault.builders.spec import ALL_COLUMNS
from tablevault.builders.this_row import required_parameters
from tablevault.errors import ArgumentError, TableReferenceError
from tablevault.formats.yaml_file import builder_text
from tablevault.provenance.actor import ResourceKey
from tablevault.provenance.sources import finder
from tablevault.store import names, tables
from tablevault.store.instances import Instance
from tablevault.store.lookup import previous_instance, version_meant
from tablevault.store.records import DraftInfo
from tablevault.values import hashing
from tablevault.values.records import Mutable
from tablevault.values.text import shorten
from tablevault.writes.build.index_builder import Find, RowOptions, index_fields
from tablevault.writes.build.recipes import Recipe, call
from tablevault.writes.checking import save_checks
from tablevault.writes.drafts import check_builders, save_modules
from tablevault.writes.protocol import Writes
from tablevault.writes.running import execution
from tablevault.writes.running.jobs import Request, make_options

INDEX_BUILDER = "rows"
TOLD_BY_FIELD = {"prompt": "LLMBuilder", "python_function": "ColumnBuilder", "text": "EmbeddingBuilder"}
"""The type of a column that is given as fields, and names none."""
Columns = Mapping[Any, Recipe | Callable[..., Any] | Mapping[str, Any] | str]


class Building(Writes):
    def build(
        self,
        table_name: str,
        *,
        rows: str | Recipe,
        columns: Columns | None = None,
        version: str | None = None,
        where: str | None = None,
        primary_key: str | Sequence[str] | None = None,
        explode: str | Sequence[str] | None = None,
        spread: bool = False,
        samples: int | None = None,
        timeout: float | None = None,
        memory_limit: str | None = None,
        checks: str | Sequence[str] | None = None,
        skip_checks: str | None = None,
        description: str = "",
        execute: bool = True,
        force_execute: bool = False,
        background: bool = False,
        on_error: str = "fail",
        max_cost: float | None = None,
        executor: str | None = None,
        process_id: str | None = None,
    ) -> str:
        """Make a table from the rows of a table or an SQL query, with more columns.

        `where` is an SQL condition on the table `rows`. `explode` names columns of lists, and gives a row
        for each item; with `spread`, a column for each field of the items. `samples` gives that many rows
        for each. `primary_key` defaults to the source's key, a group's columns, or a join's keys.
        `timeout` and `memory_limit` replace a query's limits of 3,600 seconds and 2GB.

        A key of `columns` is a name, or a tuple of names for a builder that makes several. A value is a
        function, a `call`, `llm` or `embed`, or a cell to copy. `{name}` in a text, and a function's
        parameter `name`, is this row's cell of that name. With no `columns`, the table has all of its
        source's. With `execute=False` the builders become the version's draft, to plan or preview.
        `checks` are SQL, and are kept with the table: an instance that fails one raises `CheckError`, and is
        not published unless `skip_checks` gives a reason.
        The other options are those of `execute_instance`. Adds no instance if nothing changed.
        """
        store = self._store
        options = make_options(force_execute, on_error, max_cost, executor, checks, skip_checks)
        version = version_meant(store, table_name, version)
        names.check_text("description", description)
        index = RowOptions(rows, where, primary_key, explode, spread, samples, timeout, memory_limit)
        found = store.catalog.table_named(names.check_table_name(table_name))
        if not isinstance(columns, Mapping | None):
            kinds = "call(...), llm(...), embed(...) or a reference"
            raise ArgumentError(f"columns takes a dict from each column's name to {kinds}")
        for name, selector in index.tables_read():
            if found and selector is None and store.catalog.table_named(name) == found:
                why = "the new columns would replace its own; build a table with another name"
                raise ArgumentError(f'"{found.name}" cannot take its rows from itself, as {why}')
        previous = previous_instance(store, found, names.check_version(version)) if found else None
        written = Written(found.id if found else names.new_table_id(), version, previous)
        columns = columns and {key: _checked(key, each)[1] for key, each in columns.items()}
        written.add_rows(index, columns, finder(store, version), alone=True)
        written.add_columns(columns or {})
        self._actor.resources.update(written.resources)
        request = Request(table_name, version, options, "build", written.builders, written.modules)
        request = request.but(description=description, new_table_id=written.table_id)
        if execute:
            return execution.start(self._actor, request, process_id, background=background)
        logged = {"table": table_name, "description": description, "checks": options.checks}
        with self._operate("create_instance", process_id, **logged) as operation:
            check_builders(table_name, written.builders)
            table = execution.lock_version(operation, request)
            draft = DraftInfo(version=version, description=description, **operation.stamp())
            with operation.commit() as transaction:
                tables.save_draft(transaction, operation.workspace, table, draft, written.builders)
                save_modules(operation, transaction, written.modules)
                save_checks(operation, transaction, table.id)
        return operation.id


class Written(Mutable):
    table_id: str
    version: str
    previous: Instance | None
    builders: dict[str, str] = {}
    modules: dict[str, str] = {}
    resources: dict[ResourceKey, Any] = {}

    def add_rows(self, rows: RowOptions, columns: Columns | None, find: Find, *, alone: bool) -> None:
        fields = index_fields(rows, find, all_columns=columns is None, alone=alone)
        given = [name for key, each in (columns or {}).items() for name in _checked(key, each)[0]]
        recipe = rows.rows if isinstance(rows.rows, Recipe) else Recipe({})
        self._add(INDEX_BUILDER, _with_order(fields, given, self.previous), recipe, [ALL_COLUMNS])

    def add_columns(self, columns: Columns) -> None:
        for key, given in columns.items():
            made, recipe = _checked(key, given)
            fields = {**recipe.fields, "changed_columns": [escape(each) for each in made]}
            self._add(_builder_name(made, self.builders), fields, recipe, made)

    def _add(self, name: str, fields: dict[str, Any], recipe: Recipe, made: list[str]) -> None:
        def module_for(source: str, role: str) -> str:
            # Named for the table's id, so that no other table or version can ever overwrite it.
            module = f"{name}{role}_{hashing.digest([self.table_id, self.version, made])[:8]}"
            module = module if module.isidentifier() else f"column_{module}"
            self.modules[module] = source
            return module

        if recipe.function:
            fields["code_module"] = module_for(recipe.function.source, "")
        for role in fields.keys() & {"tools", "validate"}:
            functions = list(fields[role]) if isinstance(fields[role], list | tuple) else [fields[role]]
            for at, function in enumerate(functions):
                if callable(function):
                    from tablevault.builders.python.capture.function import capture

                    captured = capture(function)
                    functions[at] = f"{module_for(captured.source, f'_{role}{at + 1}')}.{captured.name}"
                    if role == "validate" and (cells := required_parameters(function)[1:]):
                        by_name = {each: f"{{{each}}}" for each in cells}
                        fields["validate_with"] = by_name | fields.get("validate_with", {})
            fields[role] = functions
        self.builders[name] = builder_text(fields)
        for argument, each in recipe.resources.items():
            self.resources[ResourceKey(self.table_id, name, argument, each.version)] = each.live


def _with_order(index: dict[str, Any], given: list[str], previous: Instance | None) -> dict[str, Any]:
    """The index builder, with the columns in the order given. Those that the table has keep theirs."""
    if previous:
        had = [name for each in previous.info.builders if not each.index for name in each.columns]
        was_ordered = any("column_order" in each.settings for each in previous.info.builders)
        if not was_ordered and sorted(had) == sorted(given):
            return index  # as it was, so that building it again adds no instance
        kept = iter([name for name in previous.info.columns if name in given])
        given = [next(kept, name) if name in previous.info.columns else name for name in given]
    return {**index, "column_order": [escape(name) for name in given]} if len(given) > 1 else index


def _checked(key: Any, recipe: object) -> tuple[list[str], Recipe]:
    made = list(key) if isinstance(key, tuple) else [key]
    if not made or not all(isinstance(name, str) for name in made):
        raise ArgumentError(f"a key of columns is a name or a tuple of names, not {key!r}")
    if isinstance(recipe, Mapping):
        kind = next((kind for name, kind in TOLD_BY_FIELD.items() if name in recipe), None)
        return made, Recipe({"builder_type": kind, **recipe} if kind else recipe)
    if callable(recipe):
        return made, call(recipe)
    if isinstance(recipe, str) and names_a_cell(recipe):
        with suppress(TableReferenceError):  # checking the builder says what is wrong, and where
            part, whole = parse_value(recipe), recipe.strip()
            if isinstance(part, Reference) and part.columns and not (part.conditions or part.braces):
                raise ArgumentError(
                    f'column "{made[0]}" would hold all of {whole} in every row. For this row\'s cell, '
                    f"write {whole.removesuffix('>>')}[self.key]>>; for the whole list, add [index::0:]"
                )
        return made, Recipe({"builder_type": "CopyBuilder", "value": recipe})
    if not isinstance(recipe, Recipe):
        given = shorten(recipe) if isinstance(recipe, str) else type(recipe).__name__
        wanted = 'a function, call(...), llm(...) or embed(...), or a cell to copy, such as "{text}"'
        raise ArgumentError(f'column "{made[0]}" needs {wanted}, not {given}')
    return made, recipe


def names_a_cell(text: str) -> bool:
    return "<<" in text or bool(re.search(r"\{[^{}]+\}", text))


def _builder_name(columns: list[str], taken: Collection[str]) -> str:
    """The columns' own names, unless that file name is taken or means something else."""
    name = names.slug("_".join(columns))
    is_free = name.lower() not in map(str.lower, taken) and not name.startswith(INDEX_PREFIX)
    return name if is_free and names.is_legal(name) else f"column{len(taken)}_{name}"
