"""Read the result of a query from SQLite or PostgreSQL, a batch at a time."""

import json
import os
import re
import sqlite3
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from decimal import Decimal
from functools import partial, reduce
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

import pyarrow as pa

from tablevault.errors import ArgumentError
from tablevault.formats import limits
from tablevault.store.names import url_scheme
from tablevault.values import slices
from tablevault.values.column import Column
from tablevault.values.convert import check_column_names, to_column
from tablevault.values.lazy import pc
from tablevault.values.plain import UnstorableError

_Batches = Generator[list[tuple[str, Column]], None, None]
_SQLITE = "sqlite:///"
_QUOTED = re.compile(r"""'[^']*'|--.*|/\*(?s:.*?)\*/|`[^`]*`|\[[^\]]*\]|"([^"`]+)"(?!")|"(?:[^"]|"")*\"""")
_PASSWORD = re.compile(r"^\w+://[^/@]*:.*@|password\s*=", re.I | re.S)
_BATCH_BYTES, _MOST_ROWS = 4 << 20, 8192
_PARSERS: dict[str, Callable[[Any], Any]] = {"numeric": Decimal, "arrow.json": json.loads, "arrow.uuid": str}


def is_database(source: object) -> bool:
    return (url_scheme(source) or "").lower().startswith(("sqlite", "postgres"))


def database_address(source: str) -> str:
    """What is stored for a database: an SQLite file's absolute path, or a URL that has no password."""
    if source.startswith(_SQLITE) or not url_scheme(source):
        return os.path.abspath(os.path.expanduser(source.removeprefix(_SQLITE)))
    if not source.startswith(("postgresql://", "postgres://")):
        raise ArgumentError(f"a database's URL starts with {_SQLITE} or postgresql://")
    if _PASSWORD.search(unquote(source)):
        remedy = "Take it out, and put it in the environment variable PGPASSWORD or in ~/.pgpass."
        raise ArgumentError(f"the URL has a password, which would be stored in the vault. {remedy}")
    return source


def read_query(address: str, query: str, spool: IO[bytes]) -> dict[str, slices.Unread]:
    """Run the query once, with no right to write. Its rows wait in the file `spool` until they are read."""
    held: dict[str, list[tuple[Column, int, int]]] = {}
    rows = 0
    with closing((_postgresql if url_scheme(address) else _sqlite)(address, query)) as batches:
        for batch in batches:
            try:
                check_column_names([name for name, _ in batch])
            except UnstorableError as error:
                raise ArgumentError(f"in the query's result, {error}") from None
            if not batch:
                raise ArgumentError("the query gives no columns; it must be a select")
            for name, cells in batch:
                blank = cells.but(array=pa.chunked_array([], cells.array.type))
                start, size = spool.tell(), spool.write(pa.record_batch([cells.flat], ["cells"]).serialize())
                held.setdefault(name, []).append((blank, start, size))
            rows += len(cells)
            limits.check_shape("the query's result", rows, len(batch))
            limits.check_size("the query's result", spool.tell(), limits.MAX_PARQUET_BYTES, "bytes or more")
    return {name: slices.Unread(rows, partial(_spooled, spool, pieces)) for name, pieces in held.items()}


def _spooled(spool: IO[bytes], pieces: list[tuple[Column, int, int]]) -> Iterator[Column]:
    """One column's batches, in the type that holds them all."""
    common = reduce(slices.common_type, (blank for blank, _, _ in pieces))
    for blank, start, size in pieces:
        spool.seek(start)
        batch = pa.ipc.read_record_batch(spool.read(size), pa.schema({"cells": blank.array.type}))
        yield slices.in_type(blank.but(array=pa.chunked_array(batch.columns)), common)


def _sqlite(path: str, query: str) -> _Batches:
    """ADBC's driver is not used: it types a column by its first rows, and then fails or rounds numbers."""
    if not os.path.isfile(path):
        raise ArgumentError(f"there is no database {path}; if it has moved, give its new place")
    try:
        with closing(sqlite3.connect(f"{Path(path).as_uri()}?mode=ro", uri=True)) as connection:
            connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)  # `attach` and `vacuum into` make files
            # SQLite reads an unknown name in double quotes as text, and refuses one in backticks.
            strict = _QUOTED.sub(lambda m: m[0] if m[1] is None else f"`{m[1]}`", query)
            connection.execute(f"explain {strict}").close()
            cursor, count, rows = connection.execute(query), 16, [()]
            names = [each[0] for each in cursor.description or ()]
            while rows:
                rows = cursor.fetchmany(count)
                batch = [(name, to_column([row[at] for row in rows])) for at, name in enumerate(names)]
                yield batch
                size = sum(cells.array.nbytes for _, cells in batch) or 1
                count = max(1, min(2 * count, _MOST_ROWS, count * _BATCH_BYTES // size))
    except sqlite3.Error as error:
        raise ArgumentError(f"the query of {path} failed: {error}") from None


def _postgresql(url: str, query: str) -> _Batches:
    try:
        from adbc_driver_postgresql import StatementOptions, dbapi
    except ImportError:
        message = 'PostgreSQL needs the extra "db": run pip install ".[db]" in a clone of TableVault'
        raise ArgumentError(message) from None
    try:
        with dbapi.connect(url) as connection, connection.cursor() as cursor:
            cursor.execute("set transaction read only")
            cursor.adbc_statement.set_options(**{StatementOptions.BATCH_SIZE_HINT_BYTES.value: _BATCH_BYTES})
            # The driver puts the query in brackets, which a comment on its last line would swallow.
            cursor.execute(query.rstrip("; \t\r\n") + "\n/**/")
            reader = cursor.fetch_record_batch()
            yield [(field.name, _converted(field, pa.nulls(0, field.type))) for field in reader.schema]
            for batch in reader:
                yield [(field.name, _converted(field, batch[field.name])) for field in reader.schema]
    except (dbapi.Error, pa.ArrowException, OSError) as error:
        raise ArgumentError(f"the query of {url} failed: {str(error).strip()}") from None


def _converted(field: pa.Field, cells: pa.Array) -> Column:
    """The driver gives `numeric` and `json` as text, `money` as cents, and unknown types as bytes."""
    kind, name = field.type, (field.metadata or {}).get(b"POSTGRESQL:type", b"").decode()
    item = kind.value_type if pa.types.is_list(kind) else kind
    extension = getattr(item, "type_name", getattr(item, "extension_name", ""))
    if parse := _PARSERS.get(extension):
        return to_column(_parsed(cells.to_pylist(), parse))
    if extension or name.lstrip("_") in ("money", "interval"):
        remedy = "Cast it in the query, to text or to a number."
        raise ArgumentError(f'column "{field.name}" has the type {name}, which cannot be stored. {remedy}')
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        try:
            pc.min_max(cells).as_py()
        except (OverflowError, ValueError):
            problem = f'column "{field.name}" has a date such as infinity, outside the years 1 to 9999'
            raise ArgumentError(f"{problem}. Cast it to text in the query, or make that date null.") from None
    return to_column(cells)


def _parsed(value: Any, parse: Callable[[Any], Any]) -> Any:
    if isinstance(value, list):
        return [_parsed(item, parse) for item in value]
    return None if value is None else parse(value)
