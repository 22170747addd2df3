"""Take in a source's recorded calls, and order them so that of two answers the first pushed holds."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tablevault.sharing.items import refused
from tablevault.sharing.receiving.download import Parcel
from tablevault.sharing.receiving.tables import TableMatch
from tablevault.sharing.sending.offer import FULLER
from tablevault.store import calls, disk
from tablevault.store.calls import segment_objects
from tablevault.store.erase import calls_used, is_claimed, outcomes
from tablevault.store.instances import Instance
from tablevault.store.records import SegmentInfo
from tablevault.store.shared import Item, RemoteState
from tablevault.store.store import Store, Transaction
from tablevault.store.workspace import Workspace

Mask = NDArray[np.bool_]
_UNPUSHED = 2**62


class JoinedCalls:
    def __init__(
        self, store: Store, workspace: Workspace, parcel: Parcel, tables: TableMatch, live: Iterable[Instance]
    ) -> None:
        """`live` are the instances that the vault will have."""
        self._store, self._workspace, catalog = store, workspace, store.catalog
        self.infos: dict[str, SegmentInfo] = {}
        """Those that are new here, have other content, or move in the order."""
        self.files: dict[str, Path] = {}
        self.stamps: dict[str, str] = {}
        self.new: list[SegmentInfo] = []
        self.erases = False
        differing = {}
        for name, theirs in parcel.segments.items():
            self.stamps[f"segment/{name}"] = theirs.checksum
            if (ours := catalog.segment(name)) is None:
                self.new.append(info := theirs.but(table_id=tables.of(theirs.table_id).id, sequence=0))
                self.infos[name], self.files[name] = info, self._staged(theirs)
            elif ours.checksum != theirs.checksum:
                differing[name] = ours
        used = calls_used(store, live, differing) if differing else {}
        for name, ours in differing.items():
            needed = used.get(name, np.zeros(ours.calls, bool))
            self._reconcile(ours, parcel.segments[name], needed)
        first = max((each.sequence for each in catalog.segments()), default=0) + 1 if self.new else 0
        by_table = defaultdict(list)
        for sequence, info in enumerate(self.new, first):
            by_table[info.table_id].append(info.but(sequence=sequence))
        for table_id, new in by_table.items():
            every = {each.id: self.infos.get(each.id, each) for each in catalog.segments(table_id=table_id)}
            every |= {each.id: each for each in new}
            places = sorted(each.sequence for each in every.values())
            for name, sequence in zip(_in_order(list(every), parcel.state), places, strict=True):
                if name in self.infos or every[name].sequence != sequence:
                    self.infos[name] = every[name].but(sequence=sequence)

    def _staged(self, info: SegmentInfo) -> Path:
        path = Path(self._workspace.objects.path(info.checksum))
        if calls.count_in(path) != info.calls:
            raise refused(f"call records, {info.id}, that are not as it describes them")
        disk.link(path, staged := self._workspace.scratch())
        return staged

    def _reconcile(self, ours: SegmentInfo, theirs: SegmentInfo, needed: Mask) -> None:
        """One side has erased calls. Those that an instance here needs stay or return, and the others go."""
        own, other = self._store.layout.segment(ours.id), self._staged(theirs)
        if ours.calls != theirs.calls:
            raise refused(f"other calls under the name {ours.id}")
        here, there = outcomes(own)[2], outcomes(other)[2]
        kept = (here & there) | (needed & (here | there)) | (here & is_claimed(self._store, ours))
        if (needed & here & ~there).any():
            self.stamps[f"segment/{ours.id}"] = FULLER
        self.erases |= bool((here & ~kept).any())
        if np.array_equal(kept, there):
            info, path = theirs.but(table_id=ours.table_id), other
        elif np.array_equal(kept, here):
            return
        else:
            path = self._workspace.scratch()
            info = calls.write_segment(path, ours, _mixed(own, other, kept & here, kept & ~here)) or ours
        self.infos[ours.id], self.files[ours.id] = info.but(sequence=ours.sequence), path

    def commit(self, transaction: Transaction) -> None:
        for name, staged in self.files.items():
            if self.infos[name].has_objects:
                self._workspace.objects.publish(segment_objects(staged))
            transaction.replace(staged, transaction.layout.segment(name))
        for info in self.infos.values():
            transaction.catalog.put_segment(info)


def _mixed(own: Path, other: Path, from_own: Mask, from_other: Mask) -> Iterator[pa.Table]:
    start = 0
    for group in calls.read_groups(own):
        numbers = np.arange(start, start := start + len(group))
        both = pa.concat_tables([group, calls.read_calls(other, numbers)])
        rows = np.arange(len(group)) + np.where(from_other[numbers], len(group), 0)
        content = pa.array(rows, mask=~(from_own | from_other)[numbers])
        yield pa.table({n: both[n].take(content if n in calls.CONTENT else rows) for n in both.column_names})


def _in_order(names: Sequence[str], state: RemoteState) -> list[str]:
    """The newest answer to a call is reused. So a segment goes before all that its maker had not seen."""
    present = set(names)
    pushed = [each for each in state.items.values() if each.kind == "segment" and each.id in present]
    own = {name: state.seen.get(name, 0) for name in names if f"segment/{name}" not in state.items}
    unpushed = [Item(kind="segment", id=name, record=None, entry=_UNPUSHED, seen=own[name]) for name in own]
    order: list[Item] = []
    entry = after = newest = 0
    for item in (*pushed, *unpushed):
        if item.entry != entry:
            newest, entry, after = entry, item.entry, 0
        place = len(order)
        if item.seen < newest:
            place = next((at for at in range(after, len(order)) if order[at].entry > item.seen), place)
        order.insert(place, item)
        after = place + 1
    return [each.id for each in order]
