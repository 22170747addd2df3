"""Run one SELECT over the vault's tables.

DuckDB gets a private in-memory database with no access to files, the network or extensions. The
columns that a query names are read here and handed to it, so it never sees a path.
"""

import datetime as dt
import math
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa

from tablevault.errors import ArgumentError, NotFoundError, TableVaultError, suggest
from tablevault.query.parse import Query, parse_query
from tablevault.reading import metadata
from tablevault.reading.recorded import edge_to, edge_to_metadata, frame_content, saw
from tablevault.store import names
from tablevault.store.lookup import Snapshot, find_instance, find_selected, find_table, take_snapshot
from tablevault.store.records import Edge
from tablevault.store.store import Store
from tablevault.values import convert, tagged
from tablevault.values.column import Column, Frame, positions
from tablevault.values.text import printable, shorten

ROW = "_row"
Parameters = Sequence[Any] | Mapping[str, Any] | None

_SEALED: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "allow_community_extensions": False,
    "python_enable_replacements": False,
    "temp_directory": "",
    "arrow_large_buffer_size": True,
}
_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*([KMGT])(i?)B\s*", re.I)
_MISSING_COLUMN = re.compile(r'(?:Referenced column|does not have a column named|Column) "(.+?)"', re.S)
_BATCH = 16_384


@dataclass(frozen=True)
class _Loaded:
    frame: Frame
    """The columns that the query may use."""
    known: list[str]
    edge: Edge


def run_sql(
    store: Store, text: str, parameters: Parameters, timeout: float | None, memory_limit: str
) -> pd.DataFrame:
    _check(text, parameters, timeout)
    limit = _bytes(memory_limit)
    loaded: dict[str, _Loaded] = {}
    with closing(duckdb.connect(config={**_SEALED, "memory_limit": f"{limit}B"})) as connection:
        try:
            connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
            connection.execute("SET lock_configuration = true")
            query = parse_query(connection, text)
            loaded = store.reading(lambda: _load(store, query))
            for name, each in loaded.items():
                connection.register(name, _Scannable(_as_arrow(each, query)))
            with _time_limit(connection, timeout):
                table, kinds = _fetch(connection, text, parameters, limit)
        except (duckdb.Error, pa.ArrowException, OSError, MemoryError) as error:
            raise _translated(error, loaded, memory_limit) from None
        except RuntimeError as error:
            if str(error) == "Query interrupted":  # how DuckDB reports Ctrl-C
                raise KeyboardInterrupt from None
            raise
    result = _as_frame(table, kinds)
    saw([each.edge for each in loaded.values()], lambda: frame_content(result))
    return convert.to_pandas(result)


def _check(text: object, parameters: object, timeout: object) -> None:
    if not isinstance(text, str) or "\0" in text or not tagged.is_utf8(text):
        raise ArgumentError(f"a query is text, such as SELECT * FROM docs, not {shorten(text)}")
    if not isinstance(parameters, list | tuple | Mapping | None):
        raise ArgumentError(f"parameters takes a list for ?, or a dict for $name, not {shorten(parameters)}")
    if timeout is not None and (
        isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout > 0
    ):
        raise ArgumentError(f"timeout is a number of seconds above 0, or None, not {shorten(timeout)}")


def _bytes(size: object) -> int:
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, unit, binary = match.groups()
        count = float(number) * (1024 if binary else 1000) ** ("KMGT".index(unit.upper()) + 1)
        if 1e6 <= count < 2**60:
            return int(count)
    raise ArgumentError(f'memory_limit is a size from 1MB up, such as "2GB", not {shorten(size)}')


def _load(store: Store, query: Query) -> dict[str, _Loaded]:
    snapshot = take_snapshot(store)
    loaded = {name: _load_table(store, snapshot, query, name) for name in query.tables}
    # To DuckDB, names that differ only in case are one table.
    merged: dict[str, _Loaded] = {}
    for name, each in loaded.items():
        first = merged.setdefault(name.lower(), each)
        if first.edge.instance_id != each.edge.instance_id:
            raise ArgumentError(
                f'SQL ignores case, so it cannot tell "{name}" from its twin; use instance ids'
            )
        if first.frame.columns.keys() < each.frame.columns.keys():
            merged[name.lower()] = each
    return merged


def _load_table(store: Store, snapshot: Snapshot, query: Query, name: str) -> _Loaded:
    def used(known: list[str]) -> list[str]:
        return known if query.takes_all(name) else [column for column in known if query.names(column)]

    if name.startswith("_"):
        known = list(metadata.TYPES[own := metadata.metadata_name(name)])
        frame = metadata.metadata_frame(store, own, used(known))
        return _Loaded(frame, known, edge_to_metadata(own, frame))
    match = re.fullmatch(r"([^()]*)\((.+)\)", name)
    table_name, selector = (match[1].strip(), match[2].strip()) if match else (name, None)
    table = find_table(store, table_name, snapshot)
    if selector and names.is_id(selector):
        instance = find_instance(store, table, selector)
    else:
        instance = find_selected(store, table, selector, snapshot)
    stored = _sql_names(list(instance.info.columns))
    wanted = {each: stored[each] for each in used(list(stored))}
    frame = instance.frame(list(wanted.values()))
    edge = edge_to(instance, None if query.takes_all(name) else wanted.values(), selector)
    columns = {each: frame.columns[column] for each, column in wanted.items()}
    return _Loaded(Frame(columns, frame.length), list(stored), edge)


def _sql_names(stored: list[str]) -> dict[str, str]:
    """Each column by its name in SQL, where names that differ only in ASCII case need a number."""
    taken, seen, found = {name.encode().lower() for name in stored}, set[bytes](), {}
    for name in stored:
        unique, number = name, 0
        while unique.encode().lower() in (taken | seen if number else seen):
            unique = f"{name}_{(number := number + 1)}"
        seen.add(unique.encode().lower())
        found[unique] = name
    return found


def _as_arrow(loaded: _Loaded, query: Query) -> pa.Table:
    arrays = {name: _scannable(column) for name, column in loaded.frame.columns.items()}
    # A table needs one column to have a length, as for count(*).
    if not arrays or (query.names(ROW) and ROW not in map(str.lower, arrays)):
        arrays[ROW] = pa.array(positions(loaded.frame.length))
    return pa.table(arrays)


def _scannable(column: Column) -> pa.ChunkedArray:
    array, kind = column.array, column.array.type
    if column.encoding == "json":
        return array.cast(pa.json_(pa.large_string()))
    if pa.types.is_decimal256(kind):
        return array.cast(pa.decimal128(kind.precision, kind.scale) if kind.precision <= 38 else pa.string())
    if column.encoding == "vector" and pa.types.is_float16(kind.value_type):
        return array.cast(pa.list_(pa.float32(), kind.list_size))
    return array.cast(pa.float32()) if pa.types.is_float16(kind) else array


class _Scannable:
    """A table as a bare stream. Given the table itself, DuckDB would leave filters to Arrow's own rules."""

    def __init__(self, table: pa.Table) -> None:
        self._table = table

    def __arrow_c_schema__(self) -> object:
        return self._table.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self._table.to_reader(131_072).__arrow_c_stream__()


@contextmanager
def _time_limit(connection: duckdb.DuckDBPyConnection, timeout: float | None) -> Iterator[None]:
    done, expired = threading.Event(), threading.Event()

    def watch() -> None:
        wait = min(timeout or math.inf, threading.TIMEOUT_MAX)
        while not done.wait(wait):  # again and again, since one that falls between two steps is lost
            expired.set()
            connection.interrupt()
            wait = 0.05

    watcher = threading.Thread(target=watch, name="tablevault-sql", daemon=True)
    watcher.start()
    try:
        yield
    except (duckdb.Error, pa.ArrowException, OSError):
        if expired.is_set():
            raise ArgumentError(
                f"the query ran past its time limit of {timeout:g} s; narrow it, or raise timeout"
            ) from None
        raise
    finally:
        done.set()
        watcher.join()


def _fetch(
    connection: duckdb.DuckDBPyConnection, text: str, parameters: Parameters, limit: int
) -> tuple[pa.Table, list[str]]:
    """The result and its SQL types. It comes in pieces, since DuckDB's limit does not cover it."""
    try:
        given = dict(parameters) if isinstance(parameters, Mapping) else parameters
        relation = connection.sql(text, params=given)
    except (TypeError, ValueError, UnicodeError) as error:
        raise ArgumentError(f"the query's parameters cannot be used: {error}") from None
    kinds = [str(each) for each in relation.types]
    reader = relation.to_arrow_reader(_BATCH)
    batches, size = [], 0
    for batch in reader:
        batches.append(batch)
        if (size := size + batch.nbytes) > limit:
            raise MemoryError
    return pa.Table.from_batches(batches, reader.schema), kinds


def _translated(error: Exception, loaded: Mapping[str, _Loaded], memory_limit: str) -> TableVaultError:
    message = printable(str(error)).strip()
    if isinstance(error, duckdb.OutOfMemoryException | MemoryError) or "Out of Memory" in message:
        return ArgumentError(
            f"the query needs more than its memory limit of {memory_limit}; narrow it, or raise memory_limit"
        )
    if isinstance(error, duckdb.BinderException) and loaded and (missing := _MISSING_COLUMN.search(message)):
        known = dict.fromkeys(name for each in loaded.values() for name in each.known)
        if missing[1].lower() not in map(str.lower, known) and ("not " in message.partition("\n")[0]):
            where = " or ".join(f'"{each.edge.table}"' for each in loaded.values())
            return NotFoundError(f'table {where} has no column "{missing[1]}".{suggest(missing[1], known)}')
    return ArgumentError(f"the query cannot be run. {message}")


def _as_frame(table: pa.Table, kinds: Sequence[str]) -> Frame:
    columns: dict[str, Column] = {}
    for name, array, kind in zip(table.column_names, table.columns, kinds, strict=True):
        if name == ROW and name in columns and columns[name].array.equals(array):
            continue  # as in SELECT _row, *
        unique, number = name, 0
        while unique in columns:
            unique = f"{name}_{(number := number + 1)}"
        try:
            columns[unique] = _exact(array, kind)
        except (ValueError, OverflowError, pa.ArrowException) as error:
            raise ArgumentError(f'column "{name}" has no Python value ({error}); cast it to text') from None
    return Frame(columns, len(table))


def _exact(array: pa.ChunkedArray, kind: str) -> Column:
    if kind in ("HUGEINT", "UHUGEINT"):  # the type of every sum of whole numbers
        with suppress(pa.ArrowInvalid):
            return Column(array.cast(pa.int64()))
        return Column.of([None if each is None else int(each) for each in array.to_pylist()])
    if kind == "JSON":
        with suppress(ValueError, TypeError, LookupError, ArithmeticError):  # its $ keys are not our tags
            return Column.of([each and tagged.decode(each.encode()) for each in array.to_pylist()])
    if kind == "INTERVAL":
        return Column.of([each and _duration(*each) for each in array.to_pylist()])
    if "MAP(" in kind:
        return convert.to_column(array.to_pylist(maps_as_pydicts="lossy"))
    column = convert.to_column(array)
    if "DATE" in kind or "TIME" in kind:
        _check_range(column)
    return column


def _duration(months: int, days: int, nanoseconds: int) -> dt.timedelta:
    return dt.timedelta(days=30 * months + days, microseconds=nanoseconds // 1000)


def _check_range(column: Column) -> None:
    """SQL has dates that Python lacks, such as infinity, and the time 24:00. This raises for those."""
    if pa.types.is_temporal(column.array.type):
        numbers = column.array.drop_null().cast(f"int{column.array.type.bit_width}").to_numpy()
        if len(numbers):
            column.array.drop_null().take(np.array([numbers.argmin(), numbers.argmax()])).to_pylist()
        if pa.types.is_time(column.array.type):
            column.array.to_pandas()  # to_pylist would wrap 24:00 round to 00:00
