"""The files of a column: its parts, the patches over them, and the list of both."""

from collections.abc import Iterator

import msgspec
import pyarrow as pa

from tablevault.store import key_hints
from tablevault.store.objects import Objects
from tablevault.store.parquet import PathOf, put_table, read_ranges, read_stored
from tablevault.store.records import ColumnInfo, Record
from tablevault.values import slices
from tablevault.values.column import Column

_SAMPLE = 4096
_BULK_BYTES = 512 << 10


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


def schema_of(kind: pa.DataType) -> bytes:
    return pa.schema({"": kind}).serialize().to_pybytes()  # type: ignore[no-any-return]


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
    file = put_table(
        objects,
        pa.Table.from_arrays([array], schema=pa.schema([pa.field(field, array.type, metadata=facts)])),
        # For short cells in bulk, time counts more than space.
        "snappy" if size >= _BULK_BYTES and len(array) >= _SAMPLE else "zstd",
        use_dictionary=_repeats(array),
        write_statistics=False,
    )
    manifest = None
    if cells.encoding == "artifact":
        listed = msgspec.json.encode(cells.artifacts, order="sorted")
        manifest = objects.put_bytes(msgspec.json.format(listed))
    hashes = key_hints.hashes_of(cells.flat) if is_key and len(cells) >= key_hints.SHORTEST else None
    return Part(
        file=file,
        rows=len(cells),
        size=size,
        has_blanks=bool(cells.blanks().any()),
        manifest=manifest,
        filter=None if hashes is None else objects.put_bytes(key_hints.make_filter(hashes)),
    )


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
        return [
            part.manifest for part in read_stored(info.checksum, path_of, PartList).pieces if part.manifest
        ]
    return [info.manifest] if info.manifest else []


def column_objects(info: ColumnInfo, path_of: PathOf) -> Iterator[str]:
    """Every object that a column is made of. Each comes after the file that lists it."""
    yield from own_files(info)
    if info.parts:
        yield from listed_parts(info.checksum, path_of)
    yield from listed_ranges(info.marks, path_of)
    for manifest in manifests(info, path_of):
        yield from read_manifest(manifest, path_of).values()
