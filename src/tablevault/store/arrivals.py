"""Which file and which operation brought each row of an ingested table.

Two columns say so, stored as any other, so that a change costs what it changed. `deliveries` has one entry
for each file, folder or dataframe that was taken in. `rows` has the number of each row's entry.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from tablevault.store import packing
from tablevault.store.catalog import Catalog
from tablevault.store.column_writer import ColumnWriter, RowOrder, put_slices, taken
from tablevault.store.columns import StoredColumn
from tablevault.store.instances import Instance
from tablevault.store.layout import Layout
from tablevault.store.objects import Objects
from tablevault.store.parquet import PathOf
from tablevault.store.records import Arrivals, ColumnInfo
from tablevault.store.tombstones import ERASED
from tablevault.values import hashing
from tablevault.values.column import Column, Rows, as_rows
from tablevault.values.records import Record


class Delivery(Record, frozen=True, kw_only=True, omit_defaults=True):
    operation: str
    path: str | None = None
    """A file, a folder, a database, a URL, or `-` for standard input. None for a dataframe."""
    checksum: str | None = None
    """Of a file. Each row of a folder has its file's checksum in its artifact."""
    folder: bool = False
    query: str | None = None
    """Of a database."""
    options: dict[str, Any] = {}
    """Of a table file: the options with which it was read."""
    way: str | None = None
    """In a table with no key: the file's path from the vault, which holds when both move together."""
    modified: int | None = None
    """In a table with no key: the file's time of modification, which holds when the file is renamed."""

    @property
    def source(self) -> tuple[object, ...]:
        return self.path, self.checksum, self.folder, self.query, repr(sorted(self.options.items()))

    def placed(self, layout: Layout, *, is_tracked: bool) -> "Delivery":
        """With its path as the vault keeps it. A tracked file can be known again after a move."""
        if not self.path or not os.path.isabs(self.path):
            return self
        placed = self.but(path=layout.stored_path(self.path))
        if is_tracked and self.checksum:
            with suppress(OSError, ValueError):  # on Windows, there is no way to another drive
                placed = placed.but(modified=os.stat(self.path).st_mtime_ns)
                placed = placed.but(way=os.path.relpath(self.path, layout.root).replace(os.sep, "/"))
        return placed

    def without(self, is_quote: Callable[[str], bool]) -> "Delivery":
        """With each text that quotes a forgotten row erased. Its file is still known by a hash."""
        texts = {"path": self.path, "way": self.way, "query": self.query}
        return self.but(**{name: hidden(text) for name, text in texts.items() if text and is_quote(text)})

    def has_place_of(self, earlier: "Delivery") -> bool:
        has_same_way = self.way is not None and hidden(self.way) == hidden(earlier.way)
        return has_same_way or hidden(self.path) == hidden(earlier.path)

    def is_same_file(self, earlier: "Delivery") -> bool:
        """For two with equal content: whether this is that file again, and not another day's."""
        if self.has_place_of(earlier):
            return True
        if not (self.path and earlier.path and os.path.isabs(earlier.path)):
            return False
        if earlier.modified is None:  # an earlier release recorded only the path
            return os.path.basename(self.path) == os.path.basename(earlier.path)
        return self.modified == earlier.modified and not os.path.exists(earlier.path)


@lru_cache(4096)
def hidden(text: str | None) -> str | None:
    """The same for a text before and after `forget` has erased it."""
    return text if not text or text.startswith(ERASED) else f"{ERASED} {hashing.digest(text)[:16]}"


_decode = msgspec.json.Decoder(Delivery).decode


def read_deliveries(arrivals: Arrivals, path_of: PathOf) -> list[Delivery]:
    """In the order in which they came. Later ones may have replaced all the rows of some."""
    return [_decode(each) for each in StoredColumn(arrivals.deliveries, path_of).whole().values()]


def delivery_of(instance: Instance, row: int) -> Delivery | None:
    """None if the instance was not ingested, or was by the first release."""
    arrivals = instance.info.arrivals
    if not arrivals or (number := int(earlier_numbers(instance, np.array([row], np.int64))[0])) < 0:
        return None
    return _decode(StoredColumn(arrivals.deliveries, instance.path_of).value(number))


def ingested_files(instance: Instance) -> list[tuple[str, str | None]]:
    """The path and checksum of each file or folder that an instance follows, or that brought it a row."""
    sources = instance.info.sources
    found = [(each.path, each.checksum or None) for each in sources if not each.files]
    if (arrivals := instance.info.arrivals) and not instance.archived:
        followed = {path for path, _ in found}
        delivered = enumerate(read_deliveries(arrivals, instance.path_of))
        others = {at: (e.path, e.checksum) for at, e in delivered if e.path and e.path not in followed}
        cells = StoredColumn(arrivals.rows, instance.path_of).slices() if others else ()
        used = {number for each in cells for number in np.unique(as_rows(each.array)).tolist()}
        found += [file for number, file in others.items() if number in used]
    return list(dict.fromkeys(found)) or [(each.path, each.checksum) for each in sources]


def as_cells(numbers: Rows) -> Iterator[Column]:
    """Numbers of deliveries, as slices of the column `rows`."""
    for start in range(0, max(len(numbers), 1), packing.PART_ROWS):
        yield Column(pa.chunked_array([pa.array(numbers[start : start + packing.PART_ROWS], pa.int64())]))


def put_deliveries(
    objects: Objects, deliveries: Sequence[Delivery], after: StoredColumn | None = None
) -> ColumnInfo:
    with ColumnWriter(objects, "delivery", after) as writer:
        if after:
            writer.keep(0, len(after))
        if deliveries or not after:
            writer.add(Column.of([msgspec.json.encode(each).decode() for each in deliveries]))
        return writer.finish().info


def lend_arrivals(instance: Instance, objects: Objects) -> tuple[StoredColumn, StoredColumn] | None:
    """An instance's `rows` and `deliveries`, whose files an operation may then share."""
    if not (arrivals := instance.info.arrivals):
        return None
    instance.require_linked(objects, instance.info.part(()).but(arrivals=arrivals))
    return StoredColumn(arrivals.rows, objects.find), StoredColumn(arrivals.deliveries, objects.find)


def recorded_arrivals(catalog: Catalog, instance: Instance, objects: Objects) -> Arrivals:
    """Among an operation's objects, also for an instance that has no record of them."""
    if lent := lend_arrivals(instance, objects):
        return Arrivals(lent[0].info, lent[1].info, remembered_dtypes(instance))
    rows = put_slices(objects, "row", as_cells(np.zeros(instance.info.rows, np.int64)))
    return Arrivals(rows.info, put_deliveries(objects, earlier_deliveries(catalog, instance)))


def arrivals_at(objects: Objects, own: Arrivals, order: RowOrder, other: Arrivals | None) -> Arrivals:
    """For rows that were taken from one instance, or from two. Their files are among the objects."""
    rows, deliveries = (StoredColumn(each, objects.find) for each in own.columns)
    if other is None:
        return own.but(rows=taken(objects, rows, order).info)
    numbers, theirs = (StoredColumn(each, objects.find).whole() for each in other.columns)
    places = {text: at for at, text in enumerate(deliveries.whole().values())}
    more = [text for text in dict.fromkeys(theirs.values()) if text not in places]
    places |= {text: at for at, text in enumerate(more, len(deliveries))}
    renumbered = np.array([*map(places.__getitem__, theirs.values()), -1], np.int64)[as_rows(numbers.array)]
    rows = taken(objects, rows, order, put_slices(objects, "row", as_cells(renumbered)))
    joined = put_deliveries(objects, list(map(_decode, more)), deliveries)
    return Arrivals(rows.info, joined, other.dtypes | own.dtypes)


def remembered_dtypes(instance: Instance | None) -> dict[str, str]:
    """The types that earlier ingests declared. They hold for the next, which need not have those columns."""
    return instance.info.arrivals.dtypes if instance and instance.info.arrivals else {}


def earlier_deliveries(catalog: Catalog, previous: Instance) -> list[Delivery]:
    """An instance with no record of them, such as the first release's, had one: the write that made it."""
    if previous.info.arrivals:
        return read_deliveries(previous.info.arrivals, previous.path_of)
    made = previous.info.unedited or ""
    info = catalog.instance(made) or catalog.instance(made, archived=True) or previous.info
    for source in info.sources[:1]:
        checksum = None if source.folder else source.checksum
        return [Delivery(operation=info.operation, path=source.path, checksum=checksum, folder=source.folder)]
    return [Delivery(operation=info.operation)]


def earlier_numbers(previous: Instance, rows: Rows) -> Rows:
    """The place of each row's delivery in `earlier_deliveries`; -1 for a row that an author added by hand."""
    if not previous.info.arrivals:
        return np.zeros(len(rows), np.int64)
    return as_rows(StoredColumn(previous.info.arrivals.rows, previous.path_of).take(rows).array)
