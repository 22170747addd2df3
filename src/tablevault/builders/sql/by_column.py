"""Run a query that row numbers cannot be carried through.

It runs as written, on one thread, over sources sorted by their keys, which makes it repeatable.
"""

from collections.abc import Mapping, Sequence

import pyarrow as pa

from tablevault.builders.references.source import Source
from tablevault.builders.sql.convert import Arrays, as_column, numbered, scannable, sql_names
from tablevault.builders.sql.parse import Query, split_name
from tablevault.builders.sql.records import Result, Table, TableUse
from tablevault.builders.sql.sandbox import Sandbox
from tablevault.builders.sql.syntax import Printer
from tablevault.errors import ExecutionError
from tablevault.store.scanning import batches_of
from tablevault.store.traces import Read, Trace
from tablevault.values.column import Frame, Rows
from tablevault.values.text import shorten
from tablevault.values.wording import counted


def named_columns(query: Query, sources: Mapping[Table, Source]) -> dict[Table, TableUse]:
    """Every column whose name the query mentions, whichever table it meant."""
    found = {}
    for table, source in sources.items():
        everything = takes_all(query, table)
        names = sql_names(source.names).items()
        used = [own for name, own in names if everything or query.names(name) or own in source.primary_key]
        found[table] = TableUse(used, everything)
    return found


def takes_all(query: Query, table: Table) -> bool:
    return any(query.takes_all(name) for name in query.tables if split_name(name) == table)


def run_by_column(
    box: Sandbox,
    query: Query,
    sources: Mapping[Table, Source],
    uses: Mapping[Table, TableUse],
    key: Sequence[str],
    reason: str,
) -> Result:
    for name in query.tables:
        table = split_name(name)
        _refuse_failed(sources[table], uses[table].columns, reason)
        _register_sorted(box, name, sources[table], uses[table].columns)
    printer = Printer(box.connection)
    names = numbered(box.connection.sql(printer.statement(query.tree)).columns)
    places = [*(names.index(name) for name in key), *range(len(names))]
    ties = printer.modifiers(f"ORDER BY {', '.join(str(at + 1) for at in dict.fromkeys(places))}")[0]
    modifiers = list(query.tree["modifiers"])
    kinds = [each["type"] for each in modifiers]
    if "ORDER_MODIFIER" not in kinds:
        modifiers.insert(kinds.count("DISTINCT_MODIFIER"), ties)
    elif (own := modifiers[at := kinds.index("ORDER_MODIFIER")])["orders"][0]["expression"][
        "class"
    ] != "STAR":
        modifiers[at] = {**own, "orders": own["orders"] + ties["orders"]}
    result, types = box.fetch(printer.statement({**query.tree, "modifiers": modifiers}))
    columns = {name: as_column(name, *each) for name, *each in zip(names, result.columns, types, strict=True)}
    reads = [Read(table, use.columns, selector) for (table, selector), use in uses.items()]
    return Result(columns, Trace({name: list(reads) for name in names}, [], reason), pa.table({}), {})


def _refuse_failed(source: Source, names: Sequence[str], reason: str) -> None:
    for name in names:
        if failed := source.finished(name).failed:
            row = min(failed)
            raise ExecutionError(
                f'column "{name}" of "{source.name}" has {counted(len(failed), "failed cell")}, as in row '
                f"{shorten(source.key(row))}: {failed[row]}. Which results depend on them cannot be told, "
                f"because {reason}. Mend those cells, or select the other rows into a table first."
            )


def _register_sorted(box: Sandbox, table: str, source: Source, names: Sequence[str]) -> None:
    in_sql = {own: name for name, own in sql_names(source.names).items()}
    columns = {in_sql[name]: source.finished(name) for name in names}

    def arrays(rows: Rows, frame: Frame) -> Arrays:
        return _scannable(frame) or {in_sql[source.names[0]]: pa.nulls(len(rows))}

    if not source.primary_key:
        box.register_columns(table, columns, source.length, arrays)
        return
    keys = {f"key{at}": column for at, column in enumerate(source.key_columns)}
    box.register_columns(
        "_keys", keys, source.length, lambda rows, frame: {**_scannable(frame), "position": rows}
    )
    order = box.fetch(f"SELECT position FROM _keys ORDER BY {', '.join(keys)}")[0].column(0).to_numpy()

    def at(rows: Rows) -> Arrays:
        return {name: scannable(column.take(rows)) for name, column in columns.items()}

    wanted = [(column, order) for column in columns.values()]
    box.register(table, at(order[:0]), lambda: (at(order[batch]) for batch in batches_of(wanted)))


def _scannable(frame: Frame) -> Arrays:
    return {name: scannable(column) for name, column in frame.columns.items()}
