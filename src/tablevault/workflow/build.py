"""`build`: write the builders and modules for some columns, and execute them."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from tablevault.builders.builder import INDEX_PREFIX
from tablevault.engine.host import Host
from tablevault.errors import ArgumentError, suggest
from tablevault.operations.actor import Actor
from tablevault.operations.drafts import check_builders, new_draft, save_modules
from tablevault.operations.protocol import operate
from tablevault.operations.running import execution
from tablevault.operations.running.jobs import Request
from tablevault.references.parse import escape, quote
from tablevault.store import names, tables
from tablevault.store.instances import Instance
from tablevault.store.lookup import find_selected, find_table, previous_instance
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
    index = _index(actor, table_id, rows, explode)
    previous = previous_instance(actor.store, found, names.check_version(request.version)) if found else None
    given_order = [name for key, given in columns.items() for name in _checked(key, given)[0]]
    builders = {INDEX_BUILDER: builder_text(_with_order(index, given_order, previous))}
    modules = {}
    for key, given in columns.items():
        made, recipe = _checked(key, given)
        name = _builder_name(made, builders)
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


def _with_order(index: dict[str, Any], given: list[str], previous: Instance | None) -> dict[str, Any]:
    """The index builder, with the columns in the order given. Those that the table has keep theirs."""
    order = [*index["changed_columns"], *map(escape, given)]
    if previous:
        had = [escape(name) for name in previous.info.columns]
        was_ordered = any("column_order" in each.settings for each in previous.info.builders)
        if not was_ordered and sorted(had) == sorted(order):
            return index  # as it was, so that building it again adds no instance
        kept = iter([name for name in had if name in order])
        order = [next(kept, name) if name in had else name for name in order]
    return {**index, "column_order": order} if len(given) > 1 else index


def _checked(key: Any, recipe: object) -> tuple[list[str], Recipe]:
    made = list(key) if isinstance(key, tuple) else [key]
    if not made or not all(isinstance(name, str) for name in made):
        raise ArgumentError(f"a key of columns is a name or a tuple of names, not {key!r}")
    if isinstance(recipe, Mapping):
        return made, Recipe(recipe)
    if not isinstance(recipe, Recipe):
        raise ArgumentError(
            f'column "{made[0]}" needs call(function, ...), llm(...) or embed(...), '
            f"not {type(recipe).__name__}"
        )
    return made, recipe


def _builder_name(columns: list[str], taken: Collection[str]) -> str:
    """The columns' own names, unless that file name is taken or means something else."""
    name = names.slug("_".join(columns))
    is_free = name.lower() not in map(str.lower, taken) and not name.startswith(INDEX_PREFIX)
    return name if is_free and names.is_legal(name) else f"column{len(taken)}_{name}"


def _index(actor: Actor, table_id: str, rows: str, explode: str | None) -> dict[str, Any]:
    if not isinstance(rows, str):
        raise ArgumentError("rows takes the name of a table; ingest a dataframe first")
    name, _, selector = rows.removesuffix(")").partition("(")
    table = find_table(actor.store, name)
    if table.id == table_id and not selector:
        raise ArgumentError(
            f'"{table.name}" cannot take its rows from itself, as the new columns would replace its own; '
            "build a table with another name"
        )
    source = find_selected(actor.store, table, selector or None).info
    key = list(source.primary_key)
    if explode is None:
        function, arguments = "create_data_table_from_table", {}
        read = made = key or [source.schema[0].name]
    elif explode in source.columns and explode not in key:
        position = "position" if "position" not in (*key, explode) else f"{explode}_position"
        function, arguments = "explode", {"position": position}
        read, made, key = [*key, explode], [*key, position, explode], [*key, position] if key else []
    else:
        others = [each for each in source.columns if each not in key]
        raise ArgumentError(f'table "{name}" has no column of lists "{explode}".{suggest(explode, others)}')
    return {
        "builder_type": "IndexBuilder",
        "changed_columns": [escape(each) for each in made],
        **({"primary_key": [escape(each) for each in key]} if key else {}),
        "code_module": "table_generation",
        "python_function": function,
        "is_custom": False,
        "arguments": {"df": f"<<{rows}.{{{', '.join(map(quote, read))}}}>>", **arguments},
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
