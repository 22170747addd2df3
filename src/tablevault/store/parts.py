"""The files of a column: its parts, the patches over them, the list of both, and a key's filters.

A filter tells whether a part may have a key. It is a Bloom filter in which all of a key's bits lie in one
64-bit word, so one read answers. Nothing trusts it: a key that it points to is compared, and one that it
misses is looked for in every part.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from zlib import crc32

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tablevault.store.objects import Objects
from tablevault.store.parquet import PathOf, put_table, read_ranges, read_stored
from tablevault.store.records import ColumnInfo
from tablevault.values import hashing, slices
from tablevault.values.column import Column
from tablevault.values.records import Record

_SAMPLE = 4096
_BULK_BYTES = 512 << 10
SHORTEST_FILTERED = 2048
"""A part of a key with fewer rows has no filter, and is read instead."""
_KEYS_PER_WORD = 4

Hashes = NDArray[np.uint64]


class Part(Record, frozen=True, kw_only=True, omit_defaults=True):
    """Some consecutive cells, in one Parquet file."""

    file: str
    rows: int
    size: int
    """About how many bytes they take in memory."""
    has_blanks: bool = False
    """Whether a cell may be null, or text with nothing but white space."""
    manifest: str | None = None
    """The checksum of the list of its artifacts."""
    filter: str | None = None
    """The checksum of its key filter."""

    @property
    def files(self) -> Iterator[str]:
        return filter(None, (self.file, self.manifest, self.filter))


class Patch(Record, frozen=True):
    """Cells that stand in place of the parts' own."""

    cells: Part
    rows: tuple[int, ...]
    """The row of each, or -1 for one that no longer counts. No row is in two patches."""


class PartList(Record, frozen=True, kw_only=True, omit_defaults=True):
    field: str
    """The name of the one column in each file."""
    schema: bytes
    """The Arrow schema of that column, serialized."""
    pandas: str = ""
    parts: tuple[Part, ...]
    patches: tuple[Patch, ...] = ()

    @property
    def pieces(self) -> list[Part]:
        return [*self.parts, *(patch.cells for patch in self.patches)]


def schema_of(cells: pa.Array | pa.ChunkedArray) -> bytes:
    return pa.schema({"": cells.type}).serialize().to_pybytes()  # type: ignore[no-any-return]


def put_part(objects: Objects, field: str, cells: Column, size: int, *, is_key: bool = False) -> Part:
    array = cells.flat
    facts: dict[str, str] = {"tablevault.encoding": cells.encoding}
    if cells.pandas:
        facts["tablevault.pandas"] = cells.pandas
    if cells.encoding == "vector" and array.null_count:
        facts["tablevault.size"] = str(array.type.list_size)
        array = slices.as_lists(array)
    if array.type == pa.large_string() and size < 2**31:
        array = pa.concat_arrays([array]) if array.get_total_buffer_size() >= 2**31 else array
        array = array.cast(pa.string())
    table = pa.Table.from_arrays([array], schema=pa.schema([pa.field(field, array.type, metadata=facts)]))
    # For short cells in bulk, time counts more than space.
    compression = "snappy" if size >= _BULK_BYTES and len(array) >= _SAMPLE else "zstd"
    file = put_table(objects, table, compression, use_dictionary=_repeats(array), write_statistics=False)
    part = Part(file=file, rows=len(cells), size=size, has_blanks=bool(cells.blanks().any()))
    if cells.encoding == "artifact":
        listed = msgspec.json.encode(cells.artifacts, order="sorted")
        part = part.but(manifest=objects.put_bytes(msgspec.json.format(listed)))
    hashes = hashes_of(cells.flat) if is_key and len(cells) >= SHORTEST_FILTERED else None
    return part if hashes is None else part.but(filter=objects.put_bytes(make_filter(hashes)))


def _repeats(array: pa.Array) -> bool:
    """Whether a dictionary is worth trying. Giving one up costs time."""
    if pa.types.is_nested(array.type) or pa.types.is_null(array.type) or array.type == pa.float16():
        return False
    sample = array[: min(_SAMPLE, len(array) // 8 + 8)]
    return 2 * len(sample.unique()) <= len(sample)


def cells_in(table: pa.Table) -> pa.Array:
    """The cells of a part's file, in the type that they have in memory."""
    column, facts = table.column(0), table.schema.field(0).metadata or {}
    column = column.cast(pa.large_string()) if column.type == pa.string() else column
    array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return slices.as_vectors(array, int(size)) if (size := facts.get(b"tablevault.size")) else array


def read_manifest(checksum: str, path_of: PathOf) -> dict[str, str]:
    """The checksum of each of a part's artifacts, by name."""
    return read_stored(checksum, path_of, dict[str, str])


def own_files(info: ColumnInfo) -> Iterator[str]:
    """The files of a column that an instance's folder has."""
    return filter(None, (info.checksum, info.manifest, info.marks))


def listed_parts(checksum: str, path_of: PathOf) -> Iterator[str]:
    return (file for part in read_stored(checksum, path_of, PartList).pieces for file in part.files)


def listed_ranges(checksum: str | None, path_of: PathOf) -> Iterator[str]:
    return (file for file in read_ranges(checksum, path_of).files.values() if file != checksum)


def manifests(info: ColumnInfo, path_of: PathOf) -> list[str]:
    if info.parts and info.encoding == "artifact":
        pieces = read_stored(info.checksum, path_of, PartList).pieces
        return [part.manifest for part in pieces if part.manifest]
    return [info.manifest] if info.manifest else []


def column_objects(info: ColumnInfo, path_of: PathOf) -> Iterator[str]:
    """Every object that a column is made of. Each comes after the file that lists it."""
    yield from own_files(info)
    if info.parts:
        yield from listed_parts(info.checksum, path_of)
    yield from listed_ranges(info.marks, path_of)
    for manifest in manifests(info, path_of):
        yield from read_manifest(manifest, path_of).values()


def hashes_of(keys: pa.Array) -> Hashes | None:
    """None unless they are whole numbers or text, with no null."""
    if keys.null_count:
        return None
    if pa.types.is_integer(keys.type):
        numbers = keys.to_numpy().astype(np.uint64)
    elif hashing.is_bytes(keys.type):
        numbers = np.fromiter(map(crc32, keys.cast(pa.large_binary()).to_pylist()), np.uint64, len(keys))
    else:
        return None
    for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        numbers = (numbers ^ (numbers >> 31)) * np.uint64(factor)
    return np.asarray(numbers ^ (numbers >> 31))


def _bits(hashes: Hashes) -> Hashes:
    return np.bitwise_or.reduce([np.uint64(1) << ((hashes >> shift) & 63) for shift in (0, 6, 12, 18, 24)])  # type: ignore[no-any-return]


def make_filter(hashes: Hashes) -> bytes:
    words = np.zeros(len(hashes) // _KEYS_PER_WORD + 1, "<u8")
    np.bitwise_or.at(words, (hashes >> 32) % len(words), _bits(hashes))
    return words.tobytes()


def may_hold(paths: list[str | Path], wanted: Hashes) -> list[bool]:
    """For each filter: whether its part may have the one key that is `wanted`."""
    place, bits, answers = int(wanted[0]) >> 32, int(_bits(wanted)[0]), []
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            file.seek(place % max(file.seek(0, os.SEEK_END) // 8, 1) * 8)
            answers.append(int.from_bytes(file.read(8), "little") & bits == bits)
    return answers
