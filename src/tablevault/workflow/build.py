"""`build`: write the builders and modules for some columns, and execute them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tablevault.engine.job import Host
from tablevault.errors import ArgumentError, suggest
from tablevault.operations import execution
from tablevault.operations.actor import Actor
from tablevault.operations.drafts import check_builders, new_draft, save_modules
from tablevault.operations.jobs import Request
from tablevault.operations.protocol import operate
from tablevault.references.parse import escape, quote
from tablevault.store import names, tables
from tablevault.store.lookup import find_selected, find_table
from tablevault.values import hashing
from tablevault.workflow.recipes import Recipe, builder_text

INDEX_BUILDER = "rows"
Columns = Mapping[str | tuple[str, ...], Recipe | Mapping[str, Any]] | Mapping[str, Recipe]


def build(
    actor: Actor,
    host: Host,
    request: Request,
    rows: str,
    columns: Columns,
    explode: str | None,
    *,
    execute: bool,
    background: bool,
    process_id: str | None,
) -> str:
    found = actor.store.catalog.table_named(names.check_table_name(request.table))
    table_id = found.id if found else names.new_table_id()
    if not isinstance(columns, Mapping):
        raise ArgumentError(
            "columns takes a dict from each column's name to call(...), llm(...) or embed(...)"
        )
    builders = {INDEX_BUILDER: builder_text(_index(actor, rows, explode))}
    modules = {}
    for key, recipe in columns.items():
        made = list(key) if isinstance(key, tuple) else [key]
        recipe = Recipe(recipe) if isinstance(recipe, Mapping) else recipe
        if not made or not all(isinstance(name, str) for name in made):
            raise ArgumentError(f"a key of columns is a name or a tuple of names, not {key!r}")
        if not isinstance(recipe, Recipe):
            raise ArgumentError(
                f'column "{made[0]}" needs call(function, ...), llm(...) or embed(...), not {type(recipe).__name__}'
            )
        name = names.slug("_".join(made))
        if (
            name.lower() in map(str.lower, builders)
            or name.startswith("gen_")
            or (len(name) < 4 and name.lower() in ("con", "prn", "aux", "nul"))
        ):
            name = f"column{len(builders)}_{name}"
        fields = {**recipe.fields, "changed_columns": [escape(each) for each in made]}
        if recipe.function:
            # Named for the table's id, so that no other table or version can ever overwrite it.
            module = f"{name}_{hashing.digest([table_id, request.version, made])[:8]}"
            fields["code_module"] = module = module if module.isidentifier() else f"column_{module}"
            modules[module] = recipe.function.source
        builders[name] = builder_text(fields)
    request = replace(
        request, kind="build", builders=builders, modules=modules, only_if_changed=True, new_table_id=table_id
    )
    if execute:
        return execution.start(actor, host, request, process_id, background=background)
    return _write_draft(actor, request, builders, process_id)


def _index(actor: Actor, rows: str, explode: str | None) -> dict[str, Any]:
    if not isinstance(rows, str):
        raise ArgumentError("rows takes the name of a table; ingest a dataframe first")
    name, _, selector = rows.removesuffix(")").partition("(")
    source = find_selected(actor.store, find_table(actor.store, name), selector or None).info
    key = list(source.primary_key)
    read, fields = (
        key or [source.schema[0].name],
        {"python_function": "create_data_table_from_table", "arguments": {}},
    )
    made = read
    if explode is not None:
        if explode not in source.columns or explode in key:
            raise ArgumentError(
                f'table "{name}" has no column of lists "{explode}".{suggest(explode, source.columns)}'
            )
        position = "position" if "position" not in (*key, explode) else f"{explode}_position"
        read, made, key = [*key, explode], [*key, position, explode], [*key, position] if key else []
        fields = {"python_function": "explode", "arguments": {"position": position}}
    return {
        "builder_type": "IndexBuilder",
        "changed_columns": [escape(each) for each in made],
        **({"primary_key": [escape(each) for each in key]} if key else {}),
        "code_module": "table_generation",
        "python_function": fields["python_function"],
        "is_custom": False,
        "arguments": {"df": f"<<{rows}.{{{', '.join(map(quote, read))}}}>>", **dict(fields["arguments"])},  # type: ignore[arg-type]
    }


def _write_draft(actor: Actor, request: Request, builders: dict[str, str], process_id: str | None) -> str:
    with operate(
        actor, "create_instance", process_id, table=request.table, description=request.description
    ) as operation:
        check_builders(request.table, builders)
        table = execution.lock_version(operation, request)
        with operation.commit() as transaction:
            tables.save_draft(
                transaction,
                operation.workspace,
                table,
                new_draft(operation, request.version, request.description),
                builders,
            )
            save_modules(operation, transaction, request.modules)
    return operation.id
