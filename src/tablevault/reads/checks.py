"""Run a table's checks on an instance: conditions on each row or on the whole table, and queries."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import pandas as pd

from tablevault.builders.references.source import Source
from tablevault.builders.sql.classify import is_aggregate
from tablevault.builders.sql.sandbox import planning_sandbox
from tablevault.builders.sql.syntax import Query, find_all, parse_query, walk
from tablevault.errors import ArgumentError, NotFoundError, counted
from tablevault.provenance.sources import InstanceSource
from tablevault.reads.sql import ROW, run_sql
from tablevault.store.instances import Instance
from tablevault.store.records import SELF
from tablevault.store.store import Store
from tablevault.store.tables import current_version
from tablevault.values.column import Column, Rows
from tablevault.values.records import Record
from tablevault.values.text import as_json, shorten

PREVIOUS = "previous"
_SHOWN_ROWS = 20
_TIMEOUT, _MEMORY = 3600.0, "2GB"
_NULL_TESTS = ["OPERATOR_IS_NULL", "OPERATOR_IS_NOT_NULL", "OPERATOR_COALESCE"]
_NULL_TESTS += ["COMPARE_DISTINCT_FROM", "COMPARE_NOT_DISTINCT_FROM"]


class BrokenCheck(Record, frozen=True):
    check: str
    count: int
    """Rows at fault. 0 for a condition on the whole table."""
    rows: list[dict[str, Any]]
    """The first of them."""
    cause: str = ""
    """Where it is not simply false."""

    def __str__(self) -> str:
        extent = f"for {counted(self.count, 'row')}" if self.count else "for the table as a whole"
        such = f", such as {'; '.join(shorten(each, 120) for each in self.rows[:3])}" if self.rows else ""
        return f"{' '.join(self.check.split())} fails {extent}{self.cause and f' ({self.cause})'}{such}"


class _Check(Record, frozen=True):
    text: str
    kind: Literal["row", "table", "query"]
    sql: str
    """For a condition, a query that gives its value for each row or for the table."""
    query: Query


@lru_cache(256)
def _parsed(text: str) -> _Check:
    sql = f"SELECT (\n{text}\n) AS passes FROM self"
    with suppress(ArgumentError):
        return _Check(text, "query", text, _query(text))
    try:
        query = _query(sql)
    except ArgumentError as error:
        raise ArgumentError(f"it is neither a SELECT nor a condition, as {error}") from None
    condition = query.tree["select_list"]
    is_by_row = find_all(condition, lambda node: node["class"] in ("COLUMN_REF", "STAR", "WINDOW"))
    is_whole = find_all(condition, is_aggregate) or not is_by_row
    return _Check(text, "table" if is_whole else "row", sql, query)


def _query(text: str) -> Query:
    with planning_sandbox() as box:
        return parse_query(box.connection, text)


def _asks_about_nulls(check: _Check, column: str) -> bool:
    nodes = walk(check.query.tree)
    tests = (n for n in nodes if n.get("type") in _NULL_TESTS or n.get("function_name") == "count")
    named = (node.get("column_names", [""])[-1] for test in tests for node in walk(test))
    return column.lower() in map(str.lower, named)


def broken_checks(
    store: Store, checks: Iterable[str], own: Source, previous: Source | None, *, raises: bool = False
) -> list[BrokenCheck]:
    """A check that cannot be run is broken too, or with `raises` an `ArgumentError`."""
    found = []
    for text in checks:
        try:
            found.append(_run(store, _parsed(text), own, previous))
        except (ArgumentError, NotFoundError) as error:
            if raises:
                raise ArgumentError(f"the check {shorten(text, 200)} cannot be run: {error}") from None
            found.append(BrokenCheck(text, 0, [], f"it cannot be run: {error}"))
    return list(filter(None, found))


def _run(store: Store, check: _Check, own: Source, previous: Source | None) -> BrokenCheck | None:
    named = [name for name in own.names if check.query.names(name)]
    if previous is None and PREVIOUS in map(str.lower, check.query.tables):
        _run(store, check, _without_rows(own), _without_rows(own))  # only for its errors
        return None

    def at_fault(rows: Rows, cause: str = "") -> BrokenCheck:
        first, shown = rows[:_SHOWN_ROWS], dict.fromkeys([*own.primary_key, *named])
        cells = {name: own.stored(name).values(first) for name in shown}
        cells = cells if own.primary_key else {ROW: first.tolist(), **cells}
        listed = [{name: as_json(values[at]) for name, values in cells.items()} for at in range(len(first))]
        return BrokenCheck(check.text, len(rows), listed, cause)

    given = {SELF: own, PREVIOUS: previous or own}
    result = run_sql(store, check.sql, None, _TIMEOUT, _MEMORY, given)
    if check.kind != "query" and (result["passes"].dtype.kind in "iuf" or result["passes"].dtype == "str"):
        raise ArgumentError("a condition must be true or false")
    if failed := sorted({row for name in named for row in own.stored(name).failed}):
        return at_fault(np.array(failed, np.int64), "a cell that it reads is failed")
    if check.kind == "query":
        rows = [as_json(each) for each in result.head(_SHOWN_ROWS).to_dict("records")]
        return BrokenCheck(check.text, len(result), rows) if len(result) else None
    passes = result["passes"].astype("boolean").fillna(False).to_numpy(bool)
    if check.kind == "row":
        return None if passes.all() else at_fault(np.flatnonzero(~passes))
    unseen = [own.stored(name).nulls() for name in named if not _asks_about_nulls(check, name)]
    if len(nulls := np.flatnonzero(np.any(unseen, axis=0))):
        return at_fault(nulls, "it would pass over a null; use coalesce, or is null")
    return None if passes.all() else BrokenCheck(check.text, 0, [])


def _without_rows(source: Source) -> Source:
    return Source(source.name, 0, source.names, (), lambda name: source.stored(name).sliced(0, 0))


def try_checks(
    store: Store, checks: Iterable[str], known: Source, coming: Mapping[str, Column | None]
) -> None:
    """Before any call: raise `ArgumentError` for a check that would fail to run, whatever the cells.

    `coming` has a column of the type of each that is still to be made. For None, any type will do.
    """
    cells = {name: known.stored(name).sliced(0, 0) for name in known.names}
    untyped = {name.lower() for name, column in coming.items() if column is None}
    for check in checks:
        errors = []
        for sample in (None, "", 0.0, [""]) if untyped else (None,):
            cells |= {n: (Column.of([sample]) if c is None else c).sliced(0, 0) for n, c in coming.items()}
            try:
                empty = Source(known.name, 0, list(cells), (), cells.__getitem__)
                broken_checks(store, [check], empty, None, raises=True)
                break
            except ArgumentError as error:
                errors.append(error)
        else:
            if untyped.isdisjoint(_taken_apart(check)):  # none of the samples is a record
                raise errors[0]


def _taken_apart(check: str) -> Iterator[str]:
    """The columns of which a check takes a field or an item, in lower case."""
    with suppress(ArgumentError):
        for node in walk(_parsed(check).query.tree):
            yield from map(str.lower, node.get("column_names", ())[:-1])
            if node.get("type") in ("ARRAY_EXTRACT", "STRUCT_EXTRACT"):
                yield from map(str.lower, node["children"][0].get("column_names", ())[-1:])


def checks_report(store: Store, instance: Instance) -> pd.DataFrame:
    """As `get_checks` gives it."""
    table, checks = instance.table, instance.table.checks or ()
    current = current_version(store.catalog, table)
    before = store.catalog.latest(table.id, current, until=instance.info.sequence - 1)
    previous = InstanceSource(Instance(store.layout, table, before)) if before else None
    found = broken_checks(store, checks, InstanceSource(instance), previous)
    broken = {each.check: (False, each.count, each.rows, each.cause) for each in found}
    rows = [(check, *broken.get(check, (True, 0, [], ""))) for check in checks]
    result = pd.DataFrame(rows, columns=["check", "passes", "offending", "rows", "cause"])
    result.attrs.update(instance_id=instance.info.id, rejected=instance.info.is_rejected)
    return result
