"""The rows and columns of an instance that an export takes."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cached_property

import duckdb
import numpy as np
import pandas as pd

from tablevault.builders.sql.syntax import parse_query
from tablevault.errors import ArgumentError, counted, warn
from tablevault.reads.staleness import Inspector
from tablevault.store.columns import StoredColumn
from tablevault.store.instances import Instance
from tablevault.store.names import as_names
from tablevault.store.records import CORRECTIONS_FIELD, SELF, BuilderInfo, Edge
from tablevault.store.store import Store
from tablevault.values.equality import Mask
from tablevault.values.records import Record
from tablevault.values.text import shorten

RunSql = Callable[[str], pd.DataFrame]


class ExportedRows(Record, frozen=True, dict=True):
    instance: Instance
    columns: list[str]
    chosen: Mask
    """For each row of the instance, whether it is exported."""
    where: str | None

    @cached_property
    def count(self) -> int:
        return int(np.count_nonzero(self.chosen))

    @cached_property
    def stored(self) -> dict[str, StoredColumn]:
        return {name: self.instance.stored(name) for name in self.columns}

    @property
    def has_all_columns(self) -> bool:
        return len(self.columns) == len(self.instance.info.schema)

    @property
    def primary_key(self) -> tuple[str, ...]:
        """The table's key, unless some of it is left out."""
        key = self.instance.info.primary_key
        return key if set(key) <= set(self.columns) else ()

    @cached_property
    def builders(self) -> list[BuilderInfo]:
        """The builders of the rows, of the columns, and of the other columns that these were made from."""
        info = self.instance.info
        needed = {info.columns[name].builder for name in self.columns}
        needed |= {each.name for each in info.builders if each.index or self.has_all_columns}
        own = [edge for edge in info.lineage if edge.table == SELF and edge.field != CORRECTIONS_FIELD]
        while True:
            read = {name for edge in own if edge.builder in needed for name in edge.columns}
            makers = {each.name for each in info.builders if not read.isdisjoint(each.columns)}
            if makers <= needed:
                return [each for each in info.builders if each.name in needed]
            needed |= makers

    @property
    def lineage(self) -> tuple[Edge, ...]:
        """What those builders read, and what the instance's author named as its sources."""
        names = {None, *(builder.name for builder in self.builders)}
        edges = self.instance.info.lineage
        return tuple(edge for edge in edges if self.has_all_columns or edge.builder in names)

    def why_stale(self, store: Store) -> list[str]:
        """Empty if it is up to date. Other columns count only with `where`, which may have read them."""
        instance, info, inspector = self.instance, self.instance.info, Inspector(store)
        if self.where is None:
            made = {name for builder in self.builders for name in builder.columns}
            schema = tuple(each for each in info.schema if each.name in made or each.name in self.columns)
            part = info.but(schema=schema, builders=tuple(self.builders), lineage=self.lineage)
            instance = instance.but(info=part)
        above = (f'it is made from "{name}", which is stale' for name in inspector.stale_above(instance))
        return [*inspector.inspect(instance).reasons, *above]


def select(
    instance: Instance, columns: str | Sequence[str] | None, where: str | None, run_sql: RunSql
) -> ExportedRows:
    names = list(instance.info.columns) if columns is None else as_names("columns", columns)
    if columns is not None and not names:
        raise ArgumentError("columns is empty; name some, or leave it out to export them all")
    for name in names:
        instance.column_info(name)
        if columns is not None and names.count(name) > 1:
            raise ArgumentError(f'columns names "{name}" twice')
    chosen = np.ones(instance.info.rows, bool) if where is None else _rows_where(instance, where, run_sql)
    return ExportedRows(instance, names, chosen, where)


def positions_query(instance: Instance, where: str) -> tuple[str, str]:
    """SQL for the positions of the rows that meet a condition, and the name of its one column."""
    if not isinstance(where, str) or not where.strip():
        raise ArgumentError(f'where is an SQL condition, such as "score >= 3", not {shorten(where)}')
    source, position = f'"{instance.table.name}({instance.info.id})"', "_row"
    taken = {name.lower() for name in instance.info.columns}
    if position in taken:  # the table's own column hides the one that SQL adds
        while position in taken:
            position += "_"
        source = f"(SELECT row_number() OVER () - 1 AS {position}, * FROM {source})"
    # The condition has lines of its own, so that it may end in a comment, and errors quote it alone.
    return f'SELECT {position} FROM {source} AS "{instance.table.name}" WHERE (\n{where}\n)', position


def _rows_where(instance: Instance, where: str, run_sql: RunSql) -> Mask:
    query, position = positions_query(instance, where)
    # A bit for each row, where a list of them would take 64.
    bits = f"bit_or(1::BIGINT << ({position} % 32))"
    packed = run_sql(f"SELECT {position} // 32, {bits} FROM ({query}) GROUP BY 1")
    words = np.zeros(instance.info.rows // 32 + 1, "<u4")
    packed = packed[packed.iloc[:, 0].isin(range(len(words)))]
    words[packed.iloc[:, 0].to_numpy(np.int64)] = packed.iloc[:, 1].to_numpy(np.int64)
    chosen = np.unpackbits(words.view(np.uint8), count=instance.info.rows, bitorder="little").view(bool)
    _warn_of_failed_cells(instance, query, chosen)
    return chosen


def _warn_of_failed_cells(instance: Instance, query: str, chosen: Mask) -> None:
    """To SQL a failed cell is null, so its row drops out as though it had been judged."""
    if not instance.info.failed:
        return
    with closing(duckdb.connect()) as connection:
        parsed = parse_query(connection, query)
    for name in filter(parsed.names, instance.info.columns):
        if count := int(np.count_nonzero(~chosen[list(instance.stored(name).failed)])):
            rows = f'{counted(count, "row")} whose cell in "{name}" failed'
            warn(f"the export leaves out {rows}; the condition sees a failed cell as null")
