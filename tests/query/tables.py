"""Sources made from Python rows, for the tests of queries."""

from collections import namedtuple

from tablevault.builders.references.source import Source
from tablevault.builders.sql.running import run
from tablevault.errors import NotFoundError
from tablevault.values.column import Column
from tablevault.values.plain import Failure

FAILED = Failure("the model refused")


def source(name, key, **cells):
    """A cell that is a `Failure` is failed."""

    def column(values):
        if isinstance(values, Column):
            return values
        failed = {row: each for row, each in enumerate(values) if isinstance(each, Failure)}
        return Column.of([None if row in failed else v for row, v in enumerate(values)]).but(failed=failed)

    columns = {each: column(values) for each, values in cells.items()}
    return Source(name, len(next(iter(columns.values()))), list(columns), key, columns.__getitem__)


def finder(*sources):
    def find(table, selector):
        for each in sources:
            if each.name == (f"{table}({selector})" if selector else table):
                return each
        raise NotFoundError(f"no table {table}")

    return find


def query(text, *sources, key=(), timeout=60, memory_limit="1GB", spill_folder=None):
    return run(
        text, finder(*sources), key, timeout=timeout, memory_limit=memory_limit, spill_folder=spill_folder
    )


def rows_of(result):
    columns = [
        [FAILED if row in column.failed else value for row, value in enumerate(column.values())]
        for column in result.columns.values()
    ]
    return list(zip(*columns, strict=True))


SourceRows = namedtuple("SourceRows", "table selector columns rows role")


def sources_of(trace, rows, row, column):
    """What a trace says that one cell was made from: first its value, then its row's conditions."""
    found = []
    for read in sorted([*trace.columns[column], *trace.conditions], key=lambda each: each.role != "value"):
        numbers = None
        if read.rows is not None:
            cell = rows[read.rows][row].as_py()
            numbers = sorted(set(cell if isinstance(cell, list) else [cell]) - {None})
        source = SourceRows(read.table, read.selector, read.columns, numbers, read.role)
        if numbers != [] and source not in found:
            found.append(source)
    return found
