"""Name an instance and its columns in SQL. Values from a request are always bound parameters."""

import re
from dataclasses import dataclass
from typing import Any

from tablevault.web.instances import GridColumn, InstanceView


@dataclass(frozen=True)
class Condition:
    text: str
    parameters: tuple[Any, ...] = ()

    @classmethod
    def joined(cls, word: str, parts: list["Condition"], otherwise: str) -> "Condition":
        text = f" {word} ".join(f"({each.text})" for each in parts)
        return cls(text or otherwise, tuple(value for each in parts for value in each.parameters))


def table_sql(shown: InstanceView) -> str:
    table = _quoted(f"{shown.table}({shown.id})")
    if aliases := ", ".join(each.alias for each in shown.columns if each.alias):
        return f"(SELECT row_number() OVER () - 1 AS _row, {aliases} FROM {table} AS stored({aliases}))"
    return table


def cell_sql(column: GridColumn) -> str:
    return column.alias or _quoted(column.name)


def local_sql(column: GridColumn) -> str:
    """The cell, and for a zoned time the time on its zone's clocks, which is what the grid shows."""
    cell = cell_sql(column)
    if not (zone := re.fullmatch(r"timestamp\[\w+, tz=([\w/+:-]+)\]", column.type)):
        return cell
    if offset := re.fullmatch(r"([+-])(\d\d):?(\d\d)", zone[1]):
        return f"(timezone('UTC', {cell}) {offset[1]} INTERVAL {int(offset[2]) * 60 + int(offset[3])} MINUTE)"
    return f"timezone('{zone[1]}', {cell})"


def text_sql(column: GridColumn) -> str:
    return f"CAST({local_sql(column)} AS VARCHAR)"


def _quoted(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))
