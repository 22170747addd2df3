"""Find the recorded calls that can stand in for new ones, in bulk."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tablevault.store.calls import Origins, read_segment
from tablevault.store.records import Edge, RecordedRead, SegmentInfo
from tablevault.values.column import Rows, positions
from tablevault.values.hashing import KEY_BYTES

Keys = NDArray[np.uint8]
"""One call key in each row."""

_COLUMNS = ["key", "value", "reads", "wrote", "objects"]


def key_array(keys: Keys) -> pa.Array:
    data = pa.py_buffer(np.ascontiguousarray(keys).reshape(-1))
    return pa.FixedSizeBinaryArray.from_buffers(pa.binary(KEY_BYTES), len(keys), [None, data])


def index_in(wanted: pa.Array, among: pa.Array) -> Rows:
    """The first position of each wanted key, or -1."""
    return pc.index_in(wanted, value_set=among).fill_null(-1).to_numpy().astype(np.int64)  # type: ignore[no-any-return]


@dataclass
class ReusableCalls:
    """Recorded calls that have a result, newest first."""

    table: pa.Table
    origins: Origins
    own: NDArray[np.bool_]
    """Made by the operation that is asking."""
    reread: Callable[[RecordedRead], RecordedRead | None]
    adopt: Callable[[str], bool]
    """Takes hold of a stored file, and says whether it is still there."""
    edges: dict[str, Edge] = field(default_factory=dict)
    """The lineage of what reused calls read."""
    _checked: dict[str, RecordedRead | None] = field(default_factory=dict)
    _places: dict[bytes, list[int]] | None = None

    def origins_at(self, places: Rows) -> Origins:
        """Where the calls at these positions are recorded; nowhere for -1."""
        origins, found = Origins.none(len(places)), places >= 0
        origins.segments = list(self.origins.segments)
        origins.segment[found] = self.origins.segment[places[found]]
        origins.number[found] = self.origins.number[places[found]]
        return origins

    @property
    def used_the_vault(self) -> bool:
        return any(self.table[name].null_count < len(self.table) for name in ("reads", "wrote"))

    def find(self, keys: Keys) -> Rows:
        """For each key, the position of its newest call that still holds, or -1."""
        recorded = self.table["key"]
        if not len(recorded):
            return np.full(len(keys), -1, np.int64)
        if len(keys) == 1:  # asked for row after row, where a pass over all records each time would be slow
            return np.array([self.find_one(keys.tobytes())], np.int64)
        wanted = key_array(keys)
        usable = np.ones(len(recorded), bool)
        doubtful = pc.or_(self.table["reads"].is_valid(), self.table["objects"].is_valid())
        if pc.any(doubtful).as_py():
            answered = set()
            for place in np.flatnonzero(pc.and_(doubtful, pc.is_in(recorded, wanted)).to_numpy()).tolist():
                key = recorded[place].as_py()
                usable[place] = key not in answered and self._holds(place)
                if usable[place]:
                    answered.add(key)
        if usable.all():
            return index_in(wanted, recorded.combine_chunks())
        return np.append(np.flatnonzero(usable), -1)[
            index_in(wanted, recorded.filter(usable).combine_chunks())
        ]

    def find_one(self, key: bytes) -> int:
        if self._places is None:
            self._places = {}
            for place, recorded in enumerate(self.table["key"].to_pylist()):
                self._places.setdefault(recorded, []).append(place)
        return next((place for place in self._places.get(key, ()) if self._holds(place)), -1)

    def _holds(self, place: int) -> bool:
        """Whether its files are still there, and what it read through the vault is still the same."""
        if not all(map(self.adopt, self.table["objects"][place].as_py() or ())):
            return False
        if (text := self.table["reads"][place].as_py()) is None:
            return True
        then = msgspec.json.decode(text, type=list[RecordedRead])
        # A call that wrote has changed what it read, and only its own operation reuses it.
        now = then if self.table["wrote"][place].as_py() else [self._again(read) for read in then]
        if any(new is None or new.digest != old.digest for new, old in zip(now, then, strict=True)):
            return False
        self.edges |= {repr(edge): edge for read in now if read for edge in read.edges}
        return True

    def _again(self, read: RecordedRead) -> RecordedRead | None:
        if (name := read.method + read.arguments) not in self._checked:
            self._checked[name] = self.reread(read)
        return self._checked[name]

    def values(self, places: Rows) -> pa.Array:
        """The results at these positions, as tagged JSON; null for -1."""
        if len(places) == 1:
            return pa.array(
                [self.table["value"][places[0]].as_py() if places[0] >= 0 else None], pa.large_string()
            )
        return self.table["value"].take(pa.array(places, mask=places < 0)).combine_chunks()


def load_records(
    segments: Sequence[tuple[SegmentInfo, Path]],
    own_operations: Collection[str],
    reread: Callable[[RecordedRead], RecordedRead | None],
    adopt: Callable[[str], bool],
    standing: Callable[[SegmentInfo], NDArray[np.bool_]] | None = None,
) -> ReusableCalls:
    """Read segments, given oldest first. `standing` says which of another operation's calls may be reused."""
    tables, origins, own = [], Origins([], positions(0), positions(0)), [np.zeros(0, bool)]
    indices, numbers = [origins.segment], [origins.number]
    for info, path in reversed(segments):
        table = read_segment(path, _COLUMNS)
        usable = table["value"].is_valid().to_numpy()
        if info.operation not in own_operations:
            usable = usable & table["wrote"].is_null().to_numpy() & (standing(info) if standing else True)
        kept = np.flatnonzero(usable)
        if table["reads"].null_count < len(table) or not usable.all():  # a key may be there twice
            kept = kept[::-1]
            table = table.take(kept)
        tables.append(table)
        indices.append(np.full(len(kept), origins.index_of(info.id), np.int64))
        numbers.append(kept)
        own.append(np.full(len(kept), info.operation in own_operations))
    origins.segment, origins.number = np.concatenate(indices), np.concatenate(numbers)
    whole = (
        pa.concat_tables(tables)
        if tables
        else pa.table({name: pa.array([], pa.large_string()) for name in _COLUMNS})
    )
    return ReusableCalls(whole, origins, np.concatenate(own), reread, adopt)


def unsuperseded(
    segments: Sequence[tuple[SegmentInfo, Path]],
    columns: Sequence[str],
    in_force: Callable[[SegmentInfo], Rows | None],
) -> Callable[[SegmentInfo], NDArray[np.bool_]]:
    """For a table with side effects: a call stands only if no later one was made for its row and columns.

    `segments` are all of the table's, oldest first. `in_force` gives the calls of a segment that the
    last instance uses, or None for a segment that is newer than that instance.
    """
    masks, later = {}, set[str | None]()
    for info, path in reversed(segments):
        mask = masks[info.id] = np.zeros(info.calls, bool)
        if set(columns).isdisjoint(info.columns):
            continue
        if None in later:
            continue
        calls, used = read_segment(path, ["row", "value", "error"]), in_force(info)
        rows = calls["row"].to_pylist()
        is_kept = pc.or_(calls["value"].is_valid(), calls["error"].is_valid()).to_numpy()
        # An erased call no longer names its row. The last instance's run has weighed those before it.
        for number in np.flatnonzero(is_kept | (used is None))[::-1].tolist():
            mask[number] = rows[number] not in later and (rows[number] is not None or not later)
            later.add(rows[number])
        if used is not None:
            mask &= np.isin(positions(info.calls), used)
    return lambda info: masks.get(info.id, np.zeros(info.calls, bool))
