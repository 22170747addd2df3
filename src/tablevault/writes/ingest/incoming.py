"""Check a table that an author hands in, and copy in the files that it points to."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from tablevault.engine.ingest.admitting import admit
from tablevault.engine.steps.tabulate import with_dtypes
from tablevault.errors import ArgumentError, ArtifactError, suggest
from tablevault.formats.incoming import Batch
from tablevault.store.instances import Instance
from tablevault.store.records import TableInfo
from tablevault.store.tombstones import forgotten_keys, forgotten_rows, left_out_text
from tablevault.values.column import Column, Frame
from tablevault.values.convert import is_table, to_frame
from tablevault.values.dtypes import parse_dtype
from tablevault.values.plain import UnstorableError
from tablevault.writes.cell_values import take_file
from tablevault.writes.protocol import Operation


def frame_of(data: Any, table: str) -> Frame:
    if not is_table(data):
        raise ArgumentError(f"the data must be a pandas, Polars or Arrow table, not {type(data).__name__}")
    try:
        frame = to_frame(data)
    except UnstorableError as error:
        raise ArgumentError(f'cannot write "{table}": {error}') from None
    if not frame.columns:
        raise ArgumentError(f'cannot write "{table}": the table has no columns')
    return frame


def dtype_names(dtypes: Mapping[str, Any] | None) -> dict[str, str]:
    """Types given as names, or as classes such as `str`, as names."""
    if not isinstance(dtypes, Mapping | None) and not hasattr(dtypes, "items"):
        raise ArgumentError(f"dtypes takes a dict from column names to types, not {dtypes!r}")
    given = () if dtypes is None else dtypes.items()
    return {name: getattr(kind, "__name__", str(kind)) for name, kind in given}


def typed(
    operation: Operation,
    table: str,
    frame: Frame,
    primary_key: list[str] | None,
    dtypes: Mapping[str, Any] | None,
    base: Instance | None,
) -> tuple[Frame, list[str]]:
    """The frame with its artifacts copied in and its dtypes applied, and its key: by default, the base's.

    Its cells and keys are checked later, once it is known which rows were forgotten.
    """
    kinds = dtype_names(dtypes)
    try:
        with_files = {name for name, kind in kinds.items() if parse_dtype(kind).is_artifact}
    except (ValueError, TypeError) as error:
        raise ArgumentError(f"dtypes: {error}") from None
    before = base.info.schema if base else ()
    with_files |= {info.name for info in before if info.encoding == "artifact" and info.name not in kinds}
    key = list(base.info.primary_key if base else ()) if primary_key is None else primary_key
    try:
        columns = {
            name: _artifacts(operation, name, column)
            if name in with_files or _has_stored_paths(operation, column)
            else column
            for name, column in frame.columns.items()
        }
        columns = with_dtypes(columns, kinds)
        for name in key:
            if name not in columns:
                way_out = " Pass primary_key=[] for none." if primary_key is None else suggest(name, columns)
                raise UnstorableError(f'the primary key column "{name}" is missing.{way_out}')
    except UnstorableError as error:
        raise ArgumentError(f'cannot write "{table}": {error}') from None
    except ArtifactError as error:
        raise ArtifactError(f'cannot write "{table}": {error}') from None
    return Frame(columns, frame.length), key


def admitted(operation: Operation, table: TableInfo, frame: Frame, key: list[str]) -> Frame:
    """The rows that were not forgotten, checked. Call it once the table is locked against a `forget`."""
    leave_out = partial(forgotten_rows, forgotten_keys(operation.store, table), primary_key=key)
    try:
        rows = admit(Batch(lambda: frame.columns, is_typed=True), key, {}, leave_out, keeps_failed=False)
    except UnstorableError as error:
        raise ArgumentError(f'cannot write "{table.name}": {error}') from None
    operation.update(notes=(left_out_text(rows.left_out),) if rows.left_out else ())
    return Frame({name: cells.whole() for name, cells in rows.columns.items()}, rows.length)


def _has_stored_paths(operation: Operation, column: Column) -> bool:
    """A path that a read of this vault gave is an artifact, whatever column it has been put in."""
    first = column.array.drop_null()[:1].to_pylist() if column.type_name == "string" else []
    return bool(first and operation.store.layout.artifact_name(first[0]))


def _artifacts(operation: Operation, name: str, column: Column) -> Column:
    files = []
    for row, value in enumerate(column.values()):
        try:
            files.append(take_file(operation.store.layout, operation.workspace.objects, value))
        except ArtifactError as error:
            raise ArtifactError(f'column "{name}", row {row}: {error}') from None
    return Column.of_artifacts(files)
