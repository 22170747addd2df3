"""Columns as files: the cells in plain Parquet, and beside them the artifacts' list and the marks."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from tablevault.store import disk, first_release
from tablevault.store.objects import Objects
from tablevault.store.records import ColumnInfo, Correction
from tablevault.values.column import Column
from tablevault.values.failure import Failure, FailureKind
from tablevault.values.text import printable

State = Literal["failed", "corrected", "confirmed", "lapsed", "written"]
_ROW_GROUP = 131_072
_SAMPLE = 4096
_KINDS = b"tablevault.failures"
"""In a marks file: the kinds of its failed cells in row order, as `[kind, how many in a row]`."""


@dataclass(frozen=True)
class Mark:
    """A fact about one cell. The note is a failure's cause, or a correction's or operation's id."""

    state: State
    note: str

    @property
    def holds(self) -> bool:
        """Whether an author's value stands in the cell, by a correction or a confirmation."""
        return self.state in ("corrected", "confirmed")

    @property
    def is_correction(self) -> bool:
        return self.holds or self.state == "lapsed"

    @staticmethod
    def of(correction: Correction) -> "Mark":
        return Mark("confirmed" if correction.confirmed else "corrected", correction.id)


@dataclass(frozen=True)
class Marked:
    """A column with its marks. Failed cells are in the column itself."""

    column: Column
    marks: Mapping[int, Mark] = field(default_factory=dict)


def put_column(objects: Objects, name: str, marked: Marked, like: ColumnInfo | None = None) -> ColumnInfo:
    """Store a column. If it has the cells of `like`, that file is taken and nothing is written."""
    column = marked.column
    if like and like.digest == column.digest and objects.adopt(like.checksum):
        checksum = like.checksum
    else:
        with ThreadPoolExecutor(1) as beside:
            if len(column) > _ROW_GROUP:
                beside.submit(lambda: column.digest)
            checksum = objects.put_written(
                lambda path: _write_cells(path, name, column), is_long=len(column) > _ROW_GROUP
            )
    manifest = None
    if column.encoding == "artifact":
        manifest = objects.put_bytes(
            msgspec.json.format(msgspec.json.encode(column.artifacts, order="sorted"))
        )
    notes = [(row, mark.state, mark.note) for row, mark in marked.marks.items()]
    notes += [(row, "failed", printable(why.cause)) for row, why in column.failed.items()]
    marks = None
    if notes:
        table = pa.table(
            dict(zip(("row", "state", "note"), map(list, zip(*sorted(notes), strict=True)), strict=True))
        )
        if column.failed:
            table = table.replace_schema_metadata({_KINDS: _kind_runs(column.failed)})
        marks = put_table(objects, table)
    return ColumnInfo(
        name=name,
        type=column.type_name,
        encoding=column.encoding,
        digest=column.digest,
        checksum=checksum,
        manifest=manifest,
        marks=marks,
        failed=len(column.failed),
        confirmed=sum(mark.state == "confirmed" for mark in marked.marks.values()),
        corrected=sum(mark.state == "corrected" for mark in marked.marks.values()),
    )


def put_table(objects: Objects, table: pa.Table, **options: Any) -> str:
    return objects.put_written(lambda path: pq.write_table(table, path, compression="zstd", **options))


def put_source_rows(objects: Objects, rows: pa.Table) -> str:
    return put_table(
        objects, rows, use_dictionary=False, column_encoding="DELTA_BINARY_PACKED", write_statistics=False
    )


def _write_cells(path: str, name: str, column: Column) -> None:
    array = column.array
    facts: dict[str, str] = {"tablevault.encoding": column.encoding}
    if column.pandas:
        facts["tablevault.pandas"] = column.pandas
    # Not every Parquet reader takes a null in a column of fixed-size lists.
    if column.encoding == "vector" and array.null_count:
        facts["tablevault.size"] = str(array.type.list_size)
        array = pa.array(column.values(), pa.list_(array.type.value_type))
    if array.type == pa.large_string() and array.get_total_buffer_size() < 2**31:
        array = array.cast(pa.string())
    table = pa.Table.from_arrays([array], schema=pa.schema([pa.field(name, array.type, metadata=facts)]))
    pq.write_table(
        table,
        path,
        compression="snappy" if len(array) > _ROW_GROUP else "zstd",  # for long columns, time counts more
        use_dictionary=len(array) <= _ROW_GROUP or _repeats(array),
        row_group_size=_ROW_GROUP,
        write_statistics=False,  # the file is always read whole
    )


def _repeats(array: pa.ChunkedArray) -> bool:
    """Whether a dictionary is worth trying. Giving one up costs time in every row group."""
    if pa.types.is_nested(array.type) or pa.types.is_null(array.type) or array.type == pa.float16():
        return False
    return len(array[:_SAMPLE].unique()) < _SAMPLE // 2


@contextmanager
def readable(path: str | Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise
    except (pa.ArrowException, OSError, msgspec.DecodeError) as error:
        raise disk.damaged(path, error) from None


def read_table(path: str | Path, checksum: str) -> pa.Table:
    """Raises `FormatError` unless the file has this checksum. It is checked before anything parses it."""
    if disk.checksum(path) != checksum:
        raise disk.damaged(path, "its content does not match its checksum")
    with readable(path), pq.ParquetFile(path) as file:
        return file.read()


def read_column(info: ColumnInfo, path_of: Callable[[str], str | Path], folder: str) -> Marked:
    """Load a column. `path_of` gives the file with a checksum, and `folder` holds the artifacts."""
    table = read_table(path_of(info.checksum), info.checksum)
    facts = table.schema.field(0).metadata or {}
    array = table.column(0)
    if array.type == pa.string():
        array = array.cast(pa.large_string())
    if size := facts.get(b"tablevault.size"):
        array = pa.chunked_array([pa.array(array.to_pylist(), pa.list_(array.type.value_type, int(size)))])
    marks, failed = _read_marks(info, path_of)
    pandas = facts.get(b"tablevault.pandas", b"").decode()
    column = Column(array, info.encoding, pandas, read_manifest(info, path_of), folder, failed)
    return Marked(column, {row: mark for row, mark in marks if mark.state != "failed"})


def read_marks(info: ColumnInfo, path_of: Callable[[str], str | Path]) -> list[tuple[int, Mark]]:
    return _read_marks(info, path_of)[0]


def _read_marks(
    info: ColumnInfo, path_of: Callable[[str], str | Path]
) -> tuple[list[tuple[int, Mark]], dict[int, Failure]]:
    """All the marks, and the failures among them."""
    if not info.marks:
        return [], {}
    table = read_table(path_of(info.marks), info.marks)
    marks = [(row, Mark(state, note)) for row, state, note in zip(*table.to_pydict().values(), strict=True)]
    causes = {row: mark.note for row, mark in marks if mark.state == "failed"}
    if runs := (table.schema.metadata or {}).get(_KINDS):
        decoded = msgspec.json.decode(runs, type=list[tuple[FailureKind, int]])
        kinds = [kind for kind, count in decoded for _ in range(count)]
    else:
        kinds = [first_release.failure_kind(cause) for cause in causes.values()]
    return marks, {
        row: Failure(cause, kind) for (row, cause), kind in zip(causes.items(), kinds, strict=True)
    }


def _kind_runs(failed: Mapping[int, Failure]) -> bytes:
    kinds = (failed[row].kind for row in sorted(failed))
    return msgspec.json.encode([(kind, len(list(run))) for kind, run in groupby(kinds)])


def read_manifest(info: ColumnInfo, path_of: Callable[[str], str | Path]) -> dict[str, str]:
    """The checksum of each of a column's artifacts, by name."""
    if not info.manifest:
        return {}
    with readable(path := path_of(info.manifest)):
        return msgspec.json.decode(disk.read_checked(path, info.manifest), type=dict[str, str])


def column_objects(info: ColumnInfo, path_of: Callable[[str], str | Path]) -> Iterator[str]:
    """Every object that a column is made of. Its own files come first."""
    yield from filter(None, (info.checksum, info.manifest, info.marks))
    yield from read_manifest(info, path_of).values()
