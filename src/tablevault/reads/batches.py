"""Read a table as Arrow record batches, a few parts at a time."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa

from tablevault.errors import NotFoundError
from tablevault.reads import ledger, metadata
from tablevault.reads.contents import check_no_instance, columns_of, wanted_columns
from tablevault.reads.recorded import edge_to, edge_to_metadata, frame_content, is_recording, saw
from tablevault.store import scanning
from tablevault.store.artifacts import in_whole_folder
from tablevault.store.instances import Instance
from tablevault.store.lookup import find_instance, find_table, instance_by_id
from tablevault.store.store import Store
from tablevault.values import convert
from tablevault.values.column import Column, Frame, Rows


def read_batches(
    store: Store, name: str, instance_id: str | None, version: str | None, columns: str | Sequence[str] | None
) -> pa.RecordBatchReader:
    """The instance is chosen, and the read is recorded, before the first batch is asked for."""
    wanted = wanted_columns(columns)
    if isinstance(name, str) and name.startswith("_"):
        check_no_instance(name, instance_id or version)
        return _reader(*_metadata(store, metadata.metadata_name(name), wanted))

    def begin() -> _Scan:
        return _Scan(store, find_instance(store, find_table(store, name), instance_id, version), wanted)

    scan = store.reading(begin)
    digests = [[each, column.info.digest] for each, column in scan.columns.items()]
    saw([edge_to(scan.instance, wanted, instance_id or version)], lambda: digests)
    return _reader(scan.blank, scan.frames())


def _metadata(store: Store, name: str, wanted: list[str] | None) -> tuple[Frame, Iterator[Frame]]:
    blank = columns_of(metadata.blank_frame(name), name, wanted)
    if name == "_calls" and not is_recording():
        return blank, store.reading(lambda: ledger.Ledger(store, blank.columns)).frames()
    frame = columns_of(metadata.metadata_frame(store, name, wanted), name, wanted)
    saw([edge_to_metadata(name, frame)], lambda: frame_content(frame))
    return blank, (cells for _, cells in scanning.scan(frame.columns, frame.length))


class _Scan:
    """A reader takes no lock, so before each batch it looks at what has become of its instance."""

    def __init__(self, store: Store, instance: Instance, wanted: list[str] | None) -> None:
        self._store, self.instance = store, instance
        names = instance.info.columns if wanted is None else wanted
        self.columns = {name: instance.stored(name) for name in names}
        self.blank = Frame({name: column.blank for name, column in self.columns.items()}, 0)
        self._spans = list(scanning.spans(self.columns.values(), instance.info.rows))

    def frames(self) -> Iterator[Frame]:
        return (self._store.reading(partial(self._read, np.arange(*span))) for span in self._spans)

    def _read(self, rows: Rows) -> Frame:
        then = self.instance
        now = instance_by_id(self._store, then.info.id)
        if now is None or now.archived or now.info.checksums != then.info.checksums:
            raise NotFoundError(
                f'instance {then.info.id} of "{then.table.name}" was deleted, or had rows erased, while it '
                f"was being read; the batches so far have {rows[0]:,} of its {then.info.rows:,} rows"
            )
        if now.folder != then.folder:  # the table was renamed
            self.instance, self.columns = now, {name: now.stored(name) for name in self.columns}
        return in_whole_folder(now, scanning.read_rows(self.columns, rows))


def _reader(blank: Frame, frames: Iterator[Frame]) -> pa.RecordBatchReader:
    schema = convert.to_arrow(blank).schema

    def batch(frame: Frame) -> pa.RecordBatch:
        table = convert.to_arrow(frame)
        arrays = [table[name] for name in schema.names]
        arrays = [each.chunk(0) if each.num_chunks == 1 else each.combine_chunks() for each in arrays]
        return pa.RecordBatch.from_arrays(arrays, schema=schema)

    def batches() -> Iterator[pa.RecordBatch]:
        yield batch(next(frames, blank))
        yield from map(batch, frames)

    return pa.RecordBatchReader.from_batches(schema, batches())


def as_dataframe(batch: pa.RecordBatch) -> pd.DataFrame:
    """One of these batches, with the values that `get_dataframe` gives."""
    columns = {
        field.name: Column(pa.chunked_array([array.cast(pa.large_string())]), "json")
        if field.metadata[b"tablevault.encoding"] == b"json"
        else convert.to_column(array)
        for field, array in zip(batch.schema, batch.columns, strict=True)
    }
    return convert.to_pandas(Frame(columns, len(batch)))
