"""A private in-memory DuckDB with no access to files or the network, and how columns enter and leave it."""

import datetime as dt
import math
import os
import re
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache, partial
from itertools import starmap
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
from duckdb.sqltypes import DuckDBPyType

from tablevault.errors import ArgumentError, NotFoundError, TableVaultError, nearest, suggest
from tablevault.store import packing
from tablevault.store.columns import scan
from tablevault.values import tagged
from tablevault.values.column import AnyColumn, Column, Frame, Rows, positions
from tablevault.values.convert import to_column, typed
from tablevault.values.lazy import pc
from tablevault.values.records import Mutable
from tablevault.values.text import printable, shorten

Arrays = Mapping[str, pa.Array | pa.ChunkedArray]
_Columns = Mapping[str, AnyColumn]
Parameters = Sequence[Any] | Mapping[str, Any] | None
_SEALED: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "allow_community_extensions": False,
    "python_enable_replacements": False,
    "arrow_large_buffer_size": True,
    "disabled_optimizers": "join_elimination",  # it crashes on a correlated count whose rows are traced
}
_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*([KMGT])(i?)B\s*", re.I)
_MISSING_COLUMN = re.compile(r'(?:Referenced column|does not have a column named|Column) "(.+?)"', re.S)
_REWRITTEN = re.compile(r" when casting from source column _q\d+|\s+LINE \d+: [^\n]*\b_q\d+\b.*", re.S)
"""The parts of an error that speak of the rewritten query, which the user never saw."""
_GIVEN_JSON = re.compile(r"No function matches .*? '(\S+?)\([^']*\bJSON\b")
_JSON = pa.json_(pa.large_string())
NO_VALUES = pa.json_(pa.string())
"""For a JSON column with only nulls, as after a filter. SQL can take any field or item of it."""
_DEFAULT_MEMORY = "1GB"
_BATCH = 2048
_BATCHES_IN_LIMIT = 32
"""Each thread holds a batch of each table that it is scanning."""
_THREAD_BYTES = 125_000_000
"""Each thread needs memory that cannot spill, so a low limit allows only a few."""


def sql_names(stored: list[str]) -> dict[str, str]:
    """Each column by its name in SQL, where names that differ only in ASCII case need a number."""
    return dict(zip(numbered(stored, reserved=stored), stored, strict=True))


def numbered(names: list[str], reserved: Iterable[str] = ()) -> list[str]:
    """A name that is used again gains a number, which makes it none of the `reserved` names either."""
    taken, seen, unique = {name.encode().lower() for name in reserved}, set[bytes](), []
    for name in names:
        candidate, number = name, 0
        while (lower := candidate.encode().lower()) in seen or (number and lower in taken):
            candidate = f"{name}_{(number := number + 1)}"
        seen.add(lower)
        unique.append(candidate)
    return unique


def scannable(column: Column, whole: AnyColumn) -> pa.ChunkedArray:
    """Some cells of the column `whole`, as DuckDB takes them."""
    array, kind = column.array, column.array.type
    if column.encoding == "json":
        array = typed(column, whole, _JSON)
        return array.cast(pa.string()).cast(NO_VALUES) if pa.types.is_null(array.type) else array
    if _has_clashing_fields(kind):  # in JSON, the case of a key counts
        return Column.of_json(column.values()).array.cast(_JSON)
    if pa.types.is_decimal256(kind):
        return array.cast(pa.decimal128(kind.precision, kind.scale) if kind.precision <= 38 else pa.string())
    if column.encoding == "vector" and pa.types.is_float16(kind.value_type):
        return array.cast(pa.list_(pa.float32(), kind.list_size))
    return array.cast(pa.float32()) if pa.types.is_float16(kind) else array


def _has_clashing_fields(kind: pa.DataType) -> bool:
    fields = [kind.field(at) for at in range(kind.num_fields)]
    is_clash = len({each.name.lower() for each in fields}) < len(fields)
    return is_clash or any(_has_clashing_fields(each.type) for each in fields)


class Stream(Mutable, eq=False):
    """A table as a bare stream. Given the table itself, DuckDB would leave filters to Arrow's own rules.

    Each scan calls `read` anew, and may do so in any thread. DuckDB keeps only the text of what that
    raises, so the error itself is added to `errors`.
    """

    schema: pa.Schema
    read: Callable[[], Iterable[Arrays]]
    errors: list[BaseException]

    def __arrow_c_schema__(self) -> object:
        return self.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return pa.RecordBatchReader.from_batches(self.schema, self._batches()).__arrow_c_stream__()

    def _batches(self) -> Iterator[pa.RecordBatch]:
        try:
            for arrays in self.read():
                yield from pa.table(arrays, self.schema).to_batches()
        except (Exception, KeyboardInterrupt) as error:
            self.errors.append(error)
            raise


def as_column(name: str, array: pa.ChunkedArray, kind: DuckDBPyType) -> Column:
    """One column of a result, whose SQL type is `kind`."""
    try:
        return _exact(array, kind)
    except (ValueError, OverflowError, pa.ArrowException) as error:
        raise ArgumentError(f'column "{name}" has no Python value ({error}); cast it to text') from None


def _exact(array: pa.ChunkedArray, sql_type: DuckDBPyType) -> Column:
    kind = str(sql_type)
    if kind in ("HUGEINT", "UHUGEINT"):  # the type of every sum of whole numbers
        with suppress(pa.ArrowInvalid):
            return Column(array.cast(pa.int64()))
        return Column.of([None if each is None else int(each) for each in array.to_pylist()])
    if "JSON" in kind:
        with suppress(ValueError, TypeError, LookupError, ArithmeticError):  # its $ keys are not our tags
            return to_column(list(map(_decoder(sql_type), array.to_pylist(maps_as_pydicts="lossy"))))
    if kind == "INTERVAL":
        return Column.of([each and _duration(*each) for each in array.to_pylist()])
    if "MAP(" in kind:
        return to_column(array.to_pylist(maps_as_pydicts="lossy"))
    column = to_column(array)
    if ("DATE" in kind or "TIME" in kind) and pa.types.is_temporal(column.array.type):
        # SQL has dates that Python lacks, such as infinity, and the time 24:00. These calls raise for those.
        pc.min_max(column.array).as_py()
        if pa.types.is_time(column.array.type):
            column.array.to_pandas()  # to_pylist would wrap 24:00 round to 00:00
    return column


def _decoder(kind: DuckDBPyType) -> Callable[[Any], Any]:
    """What turns the JSON texts in a value of this type into plain values."""
    if str(kind) == "JSON":
        return lambda text: text and tagged.decode(text.encode())
    if kind.id not in ("list", "array", "struct", "map"):
        return lambda value: value
    inner = {name: _decoder(each) for name, each in kind.children if isinstance(each, DuckDBPyType)}
    if kind.id in ("list", "array"):
        return lambda items: items and list(map(inner["child"], items))
    is_map = kind.id == "map"
    return lambda cell: cell and {key: inner["value" if is_map else key](each) for key, each in cell.items()}


def _duration(months: int, days: int, nanoseconds: int) -> dt.timedelta:
    return dt.timedelta(days=30 * months + days, microseconds=nanoseconds // 1000)


class Sandbox(Mutable, eq=False):
    connection: duckdb.DuckDBPyConnection
    memory: int
    """The memory limit, in bytes."""
    known: dict[str, list[str]] = {}
    """The columns of each table, from which an error suggests a near name."""
    blanks: dict[str, Arrays] = {}
    """Each table that is registered, with no rows."""
    read_errors: list[BaseException] = []
    """What went wrong while DuckDB was being given a table's cells."""

    @contextmanager
    def reading(self) -> Iterator[None]:
        """A file that goes missing in this block is reported as the vault's error, and not as the query's."""
        try:
            yield
        except FileNotFoundError as error:
            self.read_errors.append(error)
            raise

    def register(self, name: str, blank: Arrays, read: Callable[[], Iterable[Arrays]] = tuple) -> None:
        """`blank` has the types. `read` gives the cells, a batch at a time, as often as they are scanned."""
        self.blanks[name] = blank
        self.connection.register(name, Stream(pa.table(blank).schema, read, self.read_errors))

    def register_columns(
        self, name: str, columns: _Columns, length: int, arrays: Callable[[Rows, Frame], Arrays]
    ) -> None:
        """`arrays` makes what DuckDB sees of a batch. No part is read until a scan comes to it."""
        with self.reading():
            empty = Frame({each: cells.sliced(0, 0) for each, cells in columns.items()}, 0)
            blank = arrays(positions(0), empty)
        if packing.least_memory(columns.values()) > self.memory:
            raise MemoryError
        read = partial(scan, columns, length, most_bytes=self.memory // _BATCHES_IN_LIMIT)
        self.register(name, blank, lambda: starmap(arrays, read()))

    def fetch(
        self, text: str, parameters: Parameters = None, *, max_bytes: float = math.inf
    ) -> tuple[pa.Table, list[DuckDBPyType]]:
        """The result and its SQL types. It comes in pieces, since DuckDB's limit does not cover it."""
        try:
            given = dict(parameters) if isinstance(parameters, Mapping) else parameters
            relation = self.connection.sql(text, params=given)
        except (TypeError, ValueError, UnicodeError) as error:
            raise ArgumentError(f"the query's parameters cannot be used: {error}") from None
        kinds = relation.types
        reader = relation.to_arrow_reader(_BATCH)
        batches, size = [], 0
        for batch in reader:
            batches.append(batch)
            if (size := size + batch.nbytes) > max_bytes:
                raise MemoryError
        return pa.Table.from_batches(batches, reader.schema), kinds


@contextmanager
def sandbox(
    memory_limit: str = _DEFAULT_MEMORY, spill_folder: str | Path | None = None, *, one_thread: bool = False
) -> Iterator[Sandbox]:
    """DuckDB's errors leave the block as ours. It spills into a folder of its own, which is then removed."""
    memory = _bytes(memory_limit)
    with ExitStack() as stack:
        spill = ""
        if spill_folder is not None:
            Path(spill_folder).mkdir(parents=True, exist_ok=True)
            spill = stack.enter_context(tempfile.TemporaryDirectory(prefix="query-", dir=spill_folder))
        config = {**_SEALED, "memory_limit": f"{memory}B", "temp_directory": spill}
        threads = 1 if one_thread else max(1, memory // _THREAD_BYTES)
        if one_thread or threads < (os.cpu_count() or 1):
            config["threads"] = threads
        box = Sandbox(stack.enter_context(closing(duckdb.connect(config=config))), memory)
        with _our_errors(box, memory_limit):
            _seal(box.connection)
            yield box


@contextmanager
def planning_sandbox() -> Iterator[Sandbox]:
    """For parsing and binding only. Opening a database costs more than either, so these share one.

    Each has its own connection, and the tables that it registers are seen by no other.
    """
    with closing(_planning_database(os.getpid()).cursor()) as connection:
        box = Sandbox(connection, _bytes(_DEFAULT_MEMORY))
        with _our_errors(box, _DEFAULT_MEMORY):
            try:
                yield box
            except (duckdb.FatalException, duckdb.InternalException):  # these leave the database unusable
                _planning_database.cache_clear()
                raise


@cache
def _planning_database(process: int) -> duckdb.DuckDBPyConnection:
    """A forked process opens its own. With one thread, it leaves none running."""
    limits: dict[str, Any] = {"memory_limit": _DEFAULT_MEMORY, "temp_directory": "", "threads": 1}
    connection = duckdb.connect(config={**_SEALED, **limits})
    _seal(connection)
    return connection


def _seal(connection: duckdb.DuckDBPyConnection) -> None:
    connection.execute("SET enable_external_access = false")
    connection.execute("SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false")
    connection.execute("SET lock_configuration = true")


@contextmanager
def _our_errors(box: Sandbox, memory_limit: str) -> Iterator[None]:
    try:
        yield
    except (duckdb.Error, pa.ArrowException, OSError, MemoryError) as error:
        raise (box.read_errors[0] if box.read_errors else _translated(error, box, memory_limit)) from None
    except RuntimeError as error:
        if str(error) == "Query interrupted":  # how DuckDB reports Ctrl-C
            raise KeyboardInterrupt from None
        raise


def check_text(text: object) -> None:
    if not isinstance(text, str) or "\0" in text or not tagged.is_utf8(text):
        raise ArgumentError(f"a query is text, such as SELECT * FROM docs, not {shorten(text)}")


def check_timeout(timeout: object) -> None:
    is_positive = isinstance(timeout, int | float) and not isinstance(timeout, bool) and timeout > 0
    if timeout is not None and not is_positive:
        raise ArgumentError(f"timeout is a number of seconds above 0, or None, not {shorten(timeout)}")


def _bytes(size: object) -> int:
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, unit, binary = match.groups()
        count = float(number) * (1024 if binary else 1000) ** ("KMGT".index(unit.upper()) + 1)
        if 1e6 <= count < 2**60:
            return int(count)
    raise ArgumentError(f'memory_limit is a size from 1MB up, such as "2GB", not {shorten(size)}')


@contextmanager
def time_limit(connection: duckdb.DuckDBPyConnection, timeout: float | None) -> Iterator[None]:
    done, expired = threading.Event(), threading.Event()

    def watch() -> None:
        wait = min(timeout or math.inf, threading.TIMEOUT_MAX)
        while not done.wait(wait):  # repeated, since an interrupt between two statements is lost
            expired.set()
            connection.interrupt()
            wait = 0.05

    watcher = threading.Thread(target=watch, name="tablevault-sql", daemon=True)
    watcher.start()
    try:
        yield
    except (duckdb.Error, pa.ArrowException, OSError):
        if expired.is_set():
            problem = f"the query ran past its time limit of {timeout:g} s"
            raise ArgumentError(f"{problem}; narrow it, or raise timeout") from None
        raise
    finally:
        done.set()
        watcher.join()


def _translated(error: Exception, box: Sandbox, memory_limit: str) -> TableVaultError:
    message = printable(str(error)).partition("\nStack Trace:")[0].strip()
    if isinstance(error, duckdb.OutOfMemoryException | MemoryError) or "Out of Memory" in message:
        problem = f"the query needs more than its memory limit of {memory_limit}"
        return ArgumentError(f"{problem}; narrow it, or raise memory_limit").advising("memory_limit")
    missing = _MISSING_COLUMN.search(message)
    if missing and box.known and isinstance(error, duckdb.BinderException):
        names = [name for columns in box.known.values() for name in columns]
        if missing[1].lower() not in map(str.lower, names) and ("not " in message.partition("\n")[0]):
            return no_column(missing[1], box.known, names)
    mixed = [name for blank in box.blanks.values() for name, cells in blank.items() if cells.type == _JSON]
    if mixed and (misused := _GIVEN_JSON.search(message)):
        problem = f"{misused[1]} cannot take values of mixed types, such as numbers beside empty text"
        advice = f"Write try_cast({mixed[0]} AS double), or declare it in dtypes"
        return ArgumentError(f'{problem}, which "{mixed[0]}" has. {advice}')
    return ArgumentError(f"the query cannot be run. {_REWRITTEN.sub('', message)}")


def no_column(name: str, tables: Iterable[str], known: Iterable[str]) -> NotFoundError:
    where = " or ".join(f'"{table}"' for table in tables)
    subject = f"table {where}" if where else "the query"
    hint = suggest(name, names := dict.fromkeys(known))
    if nearest(name, names) is None:
        hint += f" If it is text, it takes single quotes: '{name}'."
    return NotFoundError(f'{subject} has no column "{name}".{hint}')
