"""Columns and frames: cells in Arrow form, with what it takes to give back the exact values."""

import datetime as dt
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from functools import cached_property
from itertools import chain
from pathlib import PurePosixPath
from typing import Any, Literal, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tablevault.values import hashing, tagged
from tablevault.values.lazy import pc
from tablevault.values.plain import Artifact, Failure, named, plain, zone_name
from tablevault.values.records import Record
from tablevault.values.tagged import is_utf8

Encoding = Literal["plain", "json", "vector", "artifact"]
Rows = NDArray[np.int64]

CHUNK = 16_384
"""How many rows become Python objects at a time."""
_MAX_NESTING = 6
SIMPLE_TYPES = {bool: pa.bool_(), str: pa.large_string(), bytes: pa.large_binary(), dt.date: pa.date32()}
_SIMPLE = {**SIMPLE_TYPES, int: pa.int64(), float: pa.float64(), dt.timedelta: pa.duration("us")}


def chunks(rows: Rows) -> Iterator[Rows]:
    return (rows[start : start + CHUNK] for start in range(0, len(rows), CHUNK))


def folded(file_name: str) -> str:
    """The form in which macOS and Windows compare the names of files."""
    return unicodedata.normalize("NFD", file_name).casefold()


def positions(count: int) -> Rows:
    return np.arange(count, dtype=np.int64)


def as_rows(numbers: pa.Array | pa.ChunkedArray) -> Rows:
    """Whole numbers as positions, with -1 for null."""
    return np.asarray(numbers.cast(pa.int64()).fill_null(-1).to_numpy(), np.int64)


def offsets_of(counts: Any) -> Rows:
    """Where each of some runs of these lengths starts, and then where the last one ends."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def take_from(array: pa.Array, rows: Rows) -> pa.Array:
    """A negative position gives null. Consecutive rows are not copied."""
    if not len(rows):
        return array.slice(0, 0)
    if rows[0] >= 0 and is_consecutive(rows):
        return array.slice(int(rows[0]), len(rows))
    return array.take(pa.array(rows, mask=rows < 0))


def is_consecutive(rows: Rows) -> bool:
    return len(rows) < 2 or bool(rows[-1] - rows[0] == len(rows) - 1 and (rows[1:] > rows[:-1]).all())


def failures_at(failed: Mapping[int, Failure], rows: Rows) -> dict[int, Failure]:
    """The failures of `rows`, by their place among those."""
    if len(failed) > len(rows):
        return {at: failed[row] for at, row in enumerate(rows.tolist()) if row in failed}
    hits = np.flatnonzero(np.isin(rows, list(failed))).tolist() if failed else []
    return {hit: failed[int(rows[hit])] for hit in hits}


class AnyColumn(Protocol):
    """A column in memory, or one that is read from its files as it is needed. See `Column`."""

    @property
    def failed(self) -> Mapping[int, Failure]: ...
    def __len__(self) -> int: ...
    def whole(self) -> "Column": ...
    def take(self, rows: Rows) -> "Column": ...
    def sliced(self, start: int, stop: int) -> "Column": ...
    def values(self, rows: Rows) -> list[Any]: ...
    def value(self, row: int) -> Any: ...
    def tokens(self, rows: Rows) -> list[Any]: ...
    def batches(self, rows: Rows) -> Iterator[Rows]: ...
    def nulls(self) -> NDArray[np.bool_]: ...
    def blanks(self) -> NDArray[np.bool_]: ...

    def identity(self, rows: Rows) -> bytes | None:
        """Equal only for equal cells, and found without reading them. None where there is no such thing."""

    def likely_rows(self, value: "Column") -> Rows | None:
        """Rows that probably include all those with this value. None where there is no quick way to tell."""


class Column(Record, frozen=True, eq=False, dict=True, weakref=True):
    """The cells of one column. Columns never change; methods return new ones."""

    array: pa.ChunkedArray
    encoding: Encoding = "plain"
    pandas: str = ""
    """The dtype that the column had in pandas, where the Arrow type does not imply it."""
    artifacts: Mapping[str, str] = {}
    """The checksum of each artifact, by name."""
    folder: str = ""
    """Where the artifacts lie now."""
    failed: Mapping[int, Failure] = {}
    """Why each failed cell failed, by position. A failed cell holds null."""
    elsewhere: Mapping[str, str] = {}
    """The folder of each artifact that does not lie in `folder`, by name."""

    @staticmethod
    def of(values: Sequence[Any]) -> "Column":
        """A column that gives these plain values back exactly."""
        if (array := _faithful_array(values)) is not None:
            return Column(pa.chunked_array([array]))
        present = [value for value in values if value is not None]
        if all(type(value) is Artifact for value in present):
            return Column.of_artifacts(values)
        first = present[0]
        if type(first) is np.ndarray and first.ndim == 1 and first.size:
            shape = (first.shape, first.dtype)
            if all(type(value) is np.ndarray and (value.shape, value.dtype) == shape for value in present):
                return _vectors(values, first)
        return Column.of_json(values)

    @staticmethod
    def of_json(values: Sequence[Any]) -> "Column":
        """The values as tagged JSON. An artifact among other values is kept as its name."""
        texts = [None if value is None else tagged.encode(value) for value in map(named, values)]
        return Column(pa.chunked_array([pa.array(texts, pa.large_string())]), "json")

    @staticmethod
    def of_artifacts(values: Sequence[Artifact | None]) -> "Column":
        """A column of artifacts. Of two files with one name, the later moves to a sub-folder."""
        files: dict[str, str] = {}
        taken: dict[str, str] = {}
        names: list[str | None] = []
        nested = (folded(value.name) for value in values if value and "/" in value.name)
        folders = {str(parent) for name in nested for parent in PurePosixPath(name).parents}
        for value in values:
            if value is None:
                names.append(None)
                continue
            key = folded(value.name)
            clashes = key in folders or taken.setdefault(key, value.checksum) != value.checksum
            name = f"{value.checksum[:12]}/{value.name}" if clashes else value.name
            files[name] = value.checksum
            names.append(name)
        return Column(pa.chunked_array([pa.array(names, pa.large_string())]), "artifact", artifacts=files)

    def __len__(self) -> int:
        return len(self.array)

    @cached_property
    def flat(self) -> pa.Array:
        """The cells as one Arrow array, for taking rows at random."""
        return self.array.chunk(0) if self.array.num_chunks == 1 else self.array.combine_chunks()

    @property
    def digest(self) -> str:
        """A hash of the type, the cells and which of them failed. Artifacts count by name and content."""
        # Not a cached_property: on Python 3.11 that takes one lock for all columns.
        if "_digest" not in self.__dict__:
            label = [self.encoding, self.pandas, sorted(self.artifacts.items()), sorted(self.failed)]
            self.__dict__["_digest"] = hashing.array_digest(self.array, hashing.digest(label))
        return str(self.__dict__["_digest"])

    @property
    def type_name(self) -> str:
        if self.encoding == "vector":
            kind = self.array.type
            return f"vector<{kind.value_type.to_pandas_dtype().__name__}>[{kind.list_size}]"
        if self.encoding != "plain":
            return "json" if self.encoding == "json" else "artifact_string"
        return str(self.array.type).replace("large_", "").replace("element: ", "").replace("item: ", "")

    @property
    def is_atomic(self) -> bool:
        """Whether Arrow's own Python values are plain, immutable, and their own hash tokens."""
        kind = self.array.type
        is_simple = kind in (pa.large_string(), pa.large_binary(), pa.bool_(), pa.null())
        return self.encoding == "plain" and (is_simple or (pa.types.is_integer(kind) and kind != pa.uint64()))

    def whole(self) -> "Column":
        return self

    def batches(self, rows: Rows) -> Iterator[Rows]:
        """`rows` in runs that are small enough to be held as Python objects."""
        return chunks(rows)

    def identity(self, rows: Rows) -> bytes | None:
        return None

    def likely_rows(self, value: "Column") -> Rows | None:
        return None

    def artifact(self, name: str) -> Artifact:
        return Artifact(name, self.artifacts[name], self.elsewhere.get(name, self.folder))

    def checksums(self) -> pa.Array:
        """Of each cell's artifact."""
        return pa.array([name and self.artifacts[name] for name in self.array.to_pylist()], pa.large_string())

    def nulls(self) -> NDArray[np.bool_]:
        return np.asarray(self.array.is_null().to_numpy(), bool)

    def blanks(self) -> NDArray[np.bool_]:
        """The cells that are null, or text with nothing but white space."""
        mask = self.array.is_null()
        if self.encoding == "plain" and self.array.type == pa.large_string():
            is_empty = pc.or_(pc.equal(self.array, ""), pc.utf8_is_space(self.array))
            mask = pc.or_kleene(mask, is_empty)
        return np.asarray(mask.to_numpy(), bool)

    def values(self, rows: Rows | None = None) -> list[Any]:
        """Fresh plain values of all cells, or of those at `rows`; a negative position gives None."""
        array = self.flat if rows is None else take_from(self.flat, rows)
        if self.encoding == "json":
            return tagged.decode_all(array.cast(pa.large_binary()).to_pylist())
        if self.encoding == "vector":
            matrix = array.drop_null().flatten().to_numpy(zero_copy_only=False)
            vectors = iter(matrix.reshape(-1, array.type.list_size).copy())
            return [next(vectors) if valid else None for valid in array.is_valid().to_pylist()]
        if pa.types.is_integer(array.type) and not array.null_count:
            return array.to_numpy().tolist()  # type: ignore[no-any-return]
        values: list[Any] = array.to_pylist()
        if self.encoding == "artifact":
            return [name and self.artifact(name) for name in values]
        if self.is_atomic or not any(word in str(array.type) for word in ("time", "duration", "half")):
            return values
        return [plain(value) for value in values]

    def value(self, row: int) -> Any:
        return self.values(np.array([row]))[0]

    def tokens(self, rows: Rows) -> list[Any]:
        """The hash token of each cell at `rows`."""
        values = self.values(rows)
        return values if self.is_atomic else [hashing.token(value) for value in values]

    def take(self, rows: Rows) -> "Column":
        """The cells at `rows`; a negative position gives null."""
        return self._of(pa.chunked_array([take_from(self.flat, rows)]), failures_at(self.failed, rows))

    def sliced(self, start: int, stop: int) -> "Column":
        """The cells from `start` up to `stop`, which are not copied."""
        failed = failures_at(self.failed, np.arange(start, min(stop, len(self)))) if self.failed else {}
        return self._of(self.array[start:stop], failed)

    def _of(self, array: pa.ChunkedArray, failed: Mapping[int, Failure]) -> "Column":
        names = array.drop_null().to_pylist() if self.artifacts else ()
        artifacts = {name: self.artifacts[name] for name in names}
        return self.but(array=array, artifacts=artifacts, failed=failed)

    def with_cells(self, cells: Mapping[int, Any]) -> "Column":
        """This column with some cells set, which are then no longer failed."""
        failed = {row: why for row, why in self.failed.items() if row not in cells}
        rows = sorted(cells)
        patch = Column.of([cells[row] for row in rows])
        if self.encoding == patch.encoding == "plain" and patch.array.type in (self.array.type, pa.null()):
            order = positions(len(self))
            order[rows] = len(self) + positions(len(rows))
            both = pa.concat_arrays([self.flat, patch.flat.cast(self.array.type)])
            hint = self.pandas.partition(":")[0]  # a new value need not be among the old categories
            return Column(pa.chunked_array([both.take(order)]), pandas=hint, failed=failed)
        values = self.values()
        for row, value in cells.items():
            values[row] = value
        result = Column.of(values)
        if self.encoding == result.encoding == "plain":
            result = _narrowed(result, self.array.type)
        return result.but(folder=self.folder, elsewhere=self.elsewhere, failed=failed)


def _narrowed(column: Column, kind: pa.DataType) -> Column:
    """The column in the type `kind`, if that gives the same values back."""
    try:
        cast = Column(pc.cast(column.array, kind))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError):
        return column
    before, after = (hashing.pack(each.tokens(positions(len(column)))) for each in (column, cast))
    return cast if before == after else column


def _vectors(values: Sequence[Any], like: Any) -> Column:
    blank = np.zeros_like(like)
    numbers = pa.array(np.concatenate([blank if value is None else value for value in values]))
    nulls = pa.array([value is None for value in values])
    array = pa.FixedSizeListArray.from_arrays(numbers, like.size, mask=nulls if nulls.true_count else None)
    return Column(pa.chunked_array([array]), "vector")


class Frame(Record, frozen=True, eq=False):
    """Named columns of one length."""

    columns: dict[str, Column]
    length: int

    def take(self, rows: Rows) -> "Frame":
        return Frame({name: column.take(rows) for name, column in self.columns.items()}, len(rows))


def _faithful_array(values: Sequence[Any]) -> pa.Array | None:
    """The values as an Arrow array, or None where Arrow would change one of them."""
    if (kind := _type_of(values, 0)) is None:
        return None
    try:
        array = pa.array(values, kind)
    except (OverflowError, UnicodeError, pa.ArrowInvalid):  # a huge number, or a lone surrogate
        return None
    has_wrapped = pa.types.is_duration(kind) and array.to_pylist() != list(values)  # Arrow does so silently
    return None if has_wrapped else array


def _type_of(values: Sequence[Any], depth: int) -> pa.DataType | None:
    if not (kinds := set(map(type, values)) - {type(None)}):
        return pa.null()
    kind, *others = kinds
    if others or depth > _MAX_NESTING:
        return None
    if kind in _SIMPLE:
        return None if depth and kind is dt.timedelta else _SIMPLE[kind]
    present = [value for value in values if value is not None]
    if kind is list:
        item = _type_of(list(chain.from_iterable(present)), depth + 1)
        return None if item is None else pa.list_(item)
    if kind is dict:
        return _struct_type(present, depth)
    if kind is dt.datetime:
        return _timestamp_type(present)
    if kind is Decimal:
        return _decimal_type(present)
    if kind is dt.time and all(value.tzinfo is None for value in present):
        return pa.time64("us")
    return None


def _struct_type(dicts: list[dict[Any, Any]], depth: int) -> pa.DataType | None:
    keys, *others = {tuple(value) for value in dicts}
    if others or not keys or not all(type(key) is str and is_utf8(key) and "\0" not in key for key in keys):
        return None
    fields = [(key, _type_of([value[key] for value in dicts], depth + 1)) for key in keys]
    return None if any(kind is None for _, kind in fields) else pa.struct(fields)


def _timestamp_type(moments: list[dt.datetime]) -> pa.DataType | None:
    zone, *others = {zone_name(moment) or moment.utcoffset() for moment in moments}
    if others:
        return None
    if zone is not None and not all(1 < moment.year < 9999 for moment in moments):
        return None  # the same instant in UTC may lie outside what Python can hold
    if not isinstance(zone, dt.timedelta):
        return pa.timestamp("us", zone)
    minutes, rest = divmod(abs(zone), dt.timedelta(minutes=1))
    if rest:
        return None
    sign = "-" if zone < dt.timedelta(0) else "+"
    return pa.timestamp("us", f"{sign}{minutes // 60:02}:{minutes % 60:02}" if minutes else "UTC")


def _decimal_type(numbers: list[Decimal]) -> pa.DataType | None:
    parts = [number.as_tuple() for number in numbers]
    exponent, *others = {part.exponent for part in parts}
    if others or not isinstance(exponent, int) or not -38 <= exponent <= 0:
        return None
    if any(len(part.digits) > 38 or (part.sign and not any(part.digits)) for part in parts):
        return None
    return pa.decimal128(38, -exponent)
