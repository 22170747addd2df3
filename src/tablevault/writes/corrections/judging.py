"""Find the source cells that a correction judges: those that its column's row-dependent arguments read."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from tablevault.builders.references.source import Source
from tablevault.engine.corrections import cell_digests
from tablevault.provenance.keys import as_executed, key_texts, rows_with_keys
from tablevault.provenance.sources import InstanceCache, source_of
from tablevault.provenance.stored_builder import BuilderInputs
from tablevault.store.instances import Instance
from tablevault.store.records import Judged
from tablevault.store.store import Store
from tablevault.values.column import Rows

BY_HAND = "by hand"
"""No cell has this digest, so the correction of a row added by hand lapses once a builder yields that row."""

_Cell = tuple[Source, str, int]


def judged_cells(
    store: Store, base: Instance, column: str, rows: Rows, edited: Source
) -> list[tuple[Judged, ...]]:
    """The cells behind each of `rows` of `base`.

    The table's own cells are taken from `edited`, the instance being made: an author who changes two
    cells of a row at once has judged the second by the new value of the first.
    """
    builder = base.info.builder(base.column_info(column).builder)
    if builder is None or builder.index:
        return [()] * len(rows)
    given, (executed, rows) = rows, as_executed(store, base, rows)
    cache = InstanceCache(store)
    inputs = BuilderInputs(cache, executed, builder, latest_if_deleted=True)
    computed = np.flatnonzero(rows >= 0)
    cells: list[list[_Cell]] = [[] for _ in rows]
    for resolved in inputs.references(rows[computed]):
        for at, place in enumerate(computed.tolist()):
            reads = (read for read in resolved.reads(at) if read.varies)
            cells[place] += [
                (read.source, name, row)
                for read in reads
                for name in read.columns
                for row in read.rows.tolist()
            ]
    wanted: dict[tuple[Source, str], set[int]] = defaultdict(set)
    for source, name, row in (cell for listed in cells for cell in listed):
        wanted[source, name].add(row)
    records = _records(cache, cache.source(executed), wanted, edited)
    judged = [tuple(dict.fromkeys(records[cell] for cell in listed)) for listed in cells]
    if len(added := np.flatnonzero(rows < 0)):
        for place, key in zip(added.tolist(), key_texts(source_of(base), given[added]), strict=True):
            judged[place] = (Judged(base.table.id, key, base.info.primary_key[0], BY_HAND),)
    return judged


def _records(
    cache: InstanceCache, own: Source, wanted: Mapping[tuple[Source, str], set[int]], edited: Source
) -> dict[_Cell, Judged]:
    records = {}
    for (source, name), listed in wanted.items():
        rows = np.array(sorted(listed), np.int64)
        keys, digests = key_texts(source, rows), cell_digests(source, name, rows)
        if source is own and name in edited.names:
            now = cell_digests(edited, name, rows_with_keys(edited, keys))
            digests = [new or old for new, old in zip(now, digests, strict=True)]
        table_id = cache.owner(source).table.id
        for row, key, digest in zip(rows.tolist(), keys, digests, strict=True):
            records[source, name, row] = Judged(table_id, key, name, digest or "")
    return records
