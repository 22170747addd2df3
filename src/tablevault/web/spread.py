"""The distribution of each label or number column, among the rows that the grid has found."""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from tablevault.display.rendering import records
from tablevault.values.records import Record
from tablevault.web.instances import GridColumn, InstanceView
from tablevault.web.query import GridQuery, cell_sql, table_sql

_BINS = 14
_MOST_LABELS = 30
_LONGEST_LABEL = 60
_FIRST_ROWS = 200
_LABELS_SQL = f"""
SELECT {{number}} AS part, left(CAST(v{{number}} AS VARCHAR), {_LONGEST_LABEL + 1}) AS label, count(*) AS size
FROM found WHERE v{{number}} IS NOT NULL GROUP BY ALL LIMIT {_MOST_LABELS + 1}
"""
_FINITE = "(SELECT v{number} AS cell, CAST(cell AS DOUBLE) AS near FROM found WHERE isfinite(near))"
# In halves, whose difference cannot overflow.
_BINS_SQL = f"""
SELECT {{number}} AS part, bins,
    least(floor(if(span = 0, 0, (near / 2 - start) / span) * bins), bins - 1) AS bin,
    count(*) AS size, CAST(min(cell) AS VARCHAR) AS low, CAST(max(cell) AS VARCHAR) AS high
FROM {_FINITE}, (
    SELECT min(near) / 2 AS start, max(near) / 2 - start AS span, least({_BINS}, {{bins}}) AS bins
    FROM {_FINITE}
) GROUP BY ALL
"""


class Spread(Record, frozen=True):
    labels: tuple[tuple[str, int], ...] = ()
    """Each label and its count, the commonest first."""
    bins: tuple[tuple[int, str, str], ...] = ()
    """Each bin's count, and its least and greatest values: a filter between those finds exactly its rows."""


@dataclass(frozen=True)
class _Cells:
    """A cache key that compares by content, so a correction leaves other columns' results cached."""

    digest: str
    column: GridColumn
    shown: InstanceView = field(compare=False)


def spreads(query: GridQuery) -> dict[GridColumn, Spread]:
    shown = query.shown
    whole = {each: spread for each in shown.columns if (spread := spread_of(shown, each))}
    if not query.is_narrowed or not whole:
        return whole
    return _spreads(replace(query, sort=None, order="asc"), tuple(whole))


def spread_of(shown: InstanceView, column: GridColumn) -> Spread | None:
    """Over all rows."""
    if shown.key == (column.name,) or not (column.is_number or column.type in ("string", "bool")):
        return None
    return _whole(_Cells(column.digest, column, shown))


@lru_cache(maxsize=1024)
def _whole(cells: _Cells) -> Spread | None:
    shown, column = cells.shown, cells.column
    if column.type == "string":  # the first rows rule out most free text, which would be slow to count
        first = shown.tv.get_arrow(shown.table, shown.id, columns=[column.name], rows=_FIRST_ROWS).column(0)
        if not _are_labels(first.drop_null().unique().to_pylist()):
            return None
    return _spreads(GridQuery(shown), (column,)).get(column)


def _are_labels(texts: list[str]) -> bool:
    are_short = all(len(text) <= _LONGEST_LABEL and "\n" not in text for text in texts)
    return are_short and len(texts) <= _MOST_LABELS


@lru_cache(maxsize=16)
def _spreads(query: GridQuery, columns: tuple[GridColumn, ...]) -> dict[GridColumn, Spread]:
    """In one query, so that the rows are searched once."""
    where, cells, parts = query.where(), [], []
    for number, column in enumerate(columns):
        bins = "max(near) - min(near) + 1" if column.type.startswith(("int", "uint")) else _BINS
        cells.append(f"{cell_sql(column)} AS v{number}")
        parts.append(f"({_BINS_SQL if column.is_number else _LABELS_SQL})".format(number=number, bins=bins))
    rows = f"SELECT {', '.join(cells)} FROM {table_sql(query.shown)} WHERE {where.text}"
    text = f"WITH found AS ({rows}) {' UNION ALL BY NAME '.join(parts)}"
    groups, found = records(query.shown.tv.sql(text, parameters=where.parameters)), {}
    for number, column in enumerate(columns):
        own = [each for each in groups if each["part"] == number]
        if own and (spread := _histogram(own) if column.is_number else _labels(own)):
            found[column] = spread
    return found


def _labels(groups: list[dict[str, Any]]) -> Spread | None:
    if not _are_labels([each["label"] for each in groups]):
        return None
    labels = ((each["label"], each["size"]) for each in groups)
    return Spread(labels=tuple(sorted(labels, key=lambda each: (-each[1], each[0]))))


def _histogram(groups: list[dict[str, Any]]) -> Spread:
    bins = {int(each["bin"]): (each["size"], each["low"], each["high"]) for each in groups}
    return Spread(bins=tuple(bins.get(number, (0, "", "")) for number in range(int(groups[0]["bins"]))))
