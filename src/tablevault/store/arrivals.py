"""Which file and which operation brought each row of an ingested table.

Two columns say so, stored as any other, so that a change costs what it changed. `deliveries` has one entry
for each file, folder or dataframe that was taken in. `rows` has the number of each row's entry.
"""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
import pyarrow as pa

from tablevault.errors import FormatError
from tablevault.store import packing, parts
from tablevault.store.column_writer import ColumnWriter, put_slices
from tablevault.store.columns import StoredColumn
from tablevault.store.instances import Instance
from tablevault.store.objects import Objects
from tablevault.store.records import Arrivals, ColumnInfo, Record
from tablevault.values.column import Column, Rows


class Delivery(Record, frozen=True, kw_only=True, omit_defaults=True):
    operation: str
    path: str | None = None
    """A file, a folder, a URL, or `-` for standard input. None for a dataframe."""
    checksum: str | None = None
    """Of a file. Each row of a folder has its file's checksum in its artifact."""
    folder: bool = False


_decode = msgspec.json.Decoder(Delivery).decode


def read_deliveries(instance: Instance) -> list[Delivery]:
    """In the order in which they came. Later ones may have replaced all the rows of some."""
    if not (arrivals := instance.info.arrivals):
        return []
    return [_decode(each) for each in StoredColumn(arrivals.deliveries, instance.path_of).whole().values()]


def delivery_numbers(instance: Instance, rows: Rows) -> Rows:
    """The place in `read_deliveries` of each row's; -1 for a row that an author added by hand."""
    assert instance.info.arrivals
    return _numbers(StoredColumn(instance.info.arrivals.rows, instance.path_of).take(rows))


def delivery_of(instance: Instance, row: int) -> Delivery | None:
    """None if the instance was not ingested, or was by the first release."""
    arrivals = instance.info.arrivals
    if not arrivals or (number := int(delivery_numbers(instance, np.array([row], np.int64))[0])) < 0:
        return None
    return _decode(StoredColumn(arrivals.deliveries, instance.path_of).value(number))


def ingested_files(instance: Instance) -> list[tuple[str, str | None]]:
    """The path and checksum of each file or folder that it follows, or that brought one of its rows."""
    found: dict[tuple[str, str | None], None] = {
        (each.path, each.checksum): None for each in instance.info.sources if not each.files
    }
    if (arrivals := instance.info.arrivals) and not instance.archived:
        followed, deliveries = {path for path, _ in found}, read_deliveries(instance)
        others = {
            n: (each.path, each.checksum)
            for n, each in enumerate(deliveries)
            if each.path and each.path not in followed
        }
        cells = StoredColumn(arrivals.rows, instance.path_of).slices() if others else ()
        used = {number for each in cells for number in np.unique(_numbers(each)).tolist()}
        found |= dict.fromkeys(file for number, file in others.items() if number in used)
    return list(found) or [(each.path, each.checksum) for each in instance.info.sources]


def _numbers(cells: Column) -> Rows:
    return np.asarray(cells.array.cast(pa.int64()).fill_null(-1).to_numpy(), np.int64)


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
    """Its `rows` and `deliveries`, whose files an operation may then share."""
    if not (arrivals := instance.info.arrivals):
        return None
    files = (file for info in arrivals.columns for file in parts.own_files(info))
    if not instance.pin(objects) or not all(objects.adopt(each, instance.path_of(each)) for each in files):
        raise FormatError(
            f'instance {instance.info.id} of "{instance.table.name}" is damaged; verify() names the files'
        )
    return StoredColumn(arrivals.rows, objects.find), StoredColumn(arrivals.deliveries, objects.find)


def arrivals_at(instance: Instance, objects: Objects, rows: Rows | None) -> Arrivals | msgspec.UnsetType:
    """For an instance that has these of its rows, or all for None. -1 stands for a row from elsewhere."""
    if (lent := lend_arrivals(instance, objects)) is None or rows is None:
        return instance.info.arrivals
    numbers = put_slices(objects, "row", as_cells(_numbers(lent[0].take(rows))), lent[0])
    return Arrivals(numbers.info, lent[1].info)
