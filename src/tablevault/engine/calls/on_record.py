"""The call records that one operation reads and adds to."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tablevault.builders.builder import Builder
from tablevault.builders.earlier_releases import earlier_code
from tablevault.builders.references import syntax
from tablevault.engine.calls.budget import Budget
from tablevault.engine.control import Control
from tablevault.engine.prepare import Step
from tablevault.engine.steps.reuse import Reread, ReusableCalls, Segment
from tablevault.errors import FormatError
from tablevault.store import disk, names
from tablevault.store.calls import Origins, Results, read_segment
from tablevault.store.earlier_releases import first_seen
from tablevault.store.journal import Journal
from tablevault.store.layout import Layout
from tablevault.store.lookup import last_instance
from tablevault.store.records import BuilderInfo, SegmentInfo, TableInfo
from tablevault.store.store import Store
from tablevault.store.unfinished import Job
from tablevault.store.workspace import Workspace
from tablevault.values import hashing
from tablevault.values.column import Rows, positions
from tablevault.values.lazy import pc
from tablevault.values.records import Record
from tablevault.values.slices import Pieces
from tablevault.values.text import printable


class CallRecords(Record, frozen=True):
    store: Store
    workspace: Workspace
    table: TableInfo
    operation: str | None
    """None while only planning."""
    author: str
    reread: Reread
    only_from: tuple[str, ...] | None = None
    """With `force_execute`: the only other operations whose calls may be reused."""
    _sound: set[str] = set()

    def _segments(self, **which: str) -> list[tuple[SegmentInfo, Path]]:
        ((name, value),) = which.items()
        fresh = [info for info in self.workspace.sealed.values() if getattr(info, name) == value]
        sealed = self.store.catalog.segments(**which)
        self.store.finish_commit()  # another operation may have committed one, and not yet moved its file
        return [(info, self.workspace.segment_path(info.id)) for info in [*sealed, *fresh]]

    def pool_size(self, pool: str) -> int:
        fresh = sum(info.pool == pool for info in self.workspace.sealed.values())
        return self.store.catalog.pool_size(pool) + fresh

    def failed_keys(self, builder: Builder) -> set[bytes]:
        """Of the recorded calls of `builder` that failed."""
        keys = set[bytes]()
        for info, path in self._segments(pool=builder.pool(self.table.id)):
            if info.errors:
                calls = read_segment(path, ["key", "error"])
                keys.update(calls["key"].filter(calls["error"].is_valid()).to_pylist())
        return keys

    def pools(self, step: Step, steps: Sequence[Step]) -> list[str]:
        """A builder's pool, then the others that hold its calls: under other ids, names or spellings."""
        builder, own = step.builder, step.builder.pool(self.table.id)
        if self.table.has_side_effects or builder.cache == "never":
            return [own]
        former = product(self.table.ids, (builder.columns, *step.past.columns))
        found = (pool for each, columns in former for pool in builder.equivalent_pools(each, columns))
        others = [pool for pool in dict.fromkeys(found) if pool != own and self.pool_size(pool)]
        if others and builder.cache == "row":
            # A new column that took a former name is asked anew, as any two columns are.
            taken = {each.builder.pool(name) for each in steps if each is not step for name in self.table.ids}
            others = [pool for pool in others if pool not in taken]
        return [own, *others]

    def earlier_pools(self, step: Step, steps: Sequence[Step]) -> list[str]:
        """The pools in which earlier releases recorded a builder's calls to read documents."""
        if (code := earlier_code(step.builder.code)) is None:
            return []
        pools = self.pools(step.but(builder=step.builder.but(code=code)), steps)
        return list(filter(self.pool_size, pools))

    def _allowed(self, pools: Sequence[str], only_from: Collection[str] | None) -> Iterator[Segment]:
        """Oldest first: this operation's segments in these pools, and those of others that it may reuse."""
        segments = [each for pool in pools for each in self._segments(pool=pool)]
        for info, path in sorted(segments, key=lambda each: each[0].sequence or math.inf):
            is_own = info.operation == (self.operation or "")
            if is_own or (info.reusable and (only_from is None or info.operation in only_from)):
                yield Segment(info, path, is_own)

    def reusable(self, builder: Builder, pools: Sequence[str]) -> ReusableCalls:
        """The recorded calls that `builder` may reuse."""
        allowed = list(self._allowed(pools, () if builder.cache == "never" else self.only_from))
        standing = self._unsuperseded(builder.columns) if self.table.has_side_effects else None
        found, written = [], written_of(builder)
        for each in allowed:
            if self._has_same_packages(builder, each.info) and may_share_calls(written, each.info.written):
                if standing is not None and not each.is_own:
                    each = each.but(standing=standing.get(each.info.id, np.zeros(each.info.calls, bool)))
                found.append(each)
        # Columns are read next, so damage must show now. An artifact is checked when a call is given it.
        adopt = partial(self.workspace.objects.adopt, quick=not builder.is_whole)
        return ReusableCalls(found, self.reread, adopt, self._check)

    def reusable_steps(self, builder: Builder, pools: Sequence[str]) -> ReusableCalls:
        """A step has its own code in its key. One that changed the world outside is only this operation's."""
        is_private = builder.spec.cache == "never" or self.table.has_side_effects
        found = list(self._allowed(pools, () if is_private else self.only_from))
        return ReusableCalls(found, self.reread, self.workspace.objects.adopt, self._check)

    def has_newer(self, builder: Builder, before: BuilderInfo) -> bool:
        """Whether calls that `builder` might reuse were recorded since it ran as `before`."""
        newer, written = self._segments(pool=before.pool)[before.pool_size :], written_of(builder)
        return any(may_share_calls(written, info.written) for info, _ in newer)

    def results(self, origins: Origins) -> tuple[Pieces, Rows]:
        """The results of some rows' calls, and each row's place among them, or -1."""
        used = {name: at for at, name in enumerate(origins.used())}
        paths = [self.workspace.segment_path(name) for name in used]
        for name, path in zip(used, paths, strict=True):
            if name not in self.workspace.sealed and (info := self.store.catalog.segment(name)):
                self._check(info, path)
        results = Results(paths)
        starts = [results.starts[used[name]] if name in used else -1 for name in origins.segments]
        places = np.array([*starts, -1], np.int64)[origins.segment]
        np.add(places, origins.number, out=places, where=places >= 0)
        return results.pieces, places

    def _has_same_packages(self, builder: Builder, segment: SegmentInfo) -> bool:
        keyed = builder.code or next((code for code, counts in builder.helpers if counts), None)
        if keyed is None or builder.own_packages is None:
            return True
        fingerprint, digest = keyed.info.fingerprint, builder.own_packages.digest
        path, may_write = self.store.layout.first_seen(fingerprint), self.operation is not None
        return digest == (segment.own_code or first_seen(path, digest, remember=may_write))

    def _check(self, info: SegmentInfo, path: Path) -> None:
        """A changed bit in a recorded result would be served as the answer."""
        if info.checksum in self._sound or disk.checksum(path) == info.checksum:
            self._sound.add(info.checksum)
        # An erasure rewrites a segment, and holds no lock against a plan.
        elif (self.store.catalog.segment(info.id) or info).checksum == info.checksum:
            raise FormatError(
                f"the call records {path} are damaged. Restore the file from a backup, or call "
                "rebuild_catalog(), after which those calls are made again."
            )

    def publish(self) -> None:
        """Let other operations reuse the calls that are sealed so far."""
        if self.operation and any(each.reusable for each in self.workspace.sealed.values()):
            self.workspace.objects.sync()
            with self.store.transaction() as transaction:
                self.workspace.commit_segments(transaction)
            self.workspace.sealed.clear()

    def _unsuperseded(self, columns: Sequence[str]) -> dict[str, NDArray[np.bool_]]:
        """For a table with side effects: a call stands only if no later one was made for its row and columns.

        Gives the calls that stand, by segment. Of those up to the last instance, only the ones that it uses.
        """
        segments, last = self._segments(table_id=self.table.id), last_instance(self.store, self.table)
        used: dict[str, Rows] = {}
        for origins in map(last.origins, last.info.builders) if last else ():
            used |= {name: origins.number[rows] for name, rows in origins.rows_by_segment().items()}
        masks, later = {}, set[str | None]()
        for info, path in reversed(segments):
            if set(columns).isdisjoint(info.columns) or info.of_steps or None in later:
                continue
            mask = masks[info.id] = np.zeros(info.calls, bool)
            is_newer = last is None or self.store.catalog.began_after(info.operation, last.info.operation)
            calls = read_segment(path, ["row", "value", "error"])
            rows = calls["row"].to_pylist()
            is_kept = pc.or_(calls["value"].is_valid(), calls["error"].is_valid()).to_numpy()
            # An erased call no longer names its row. The last instance's run has weighed those before it.
            for number in np.flatnonzero(is_kept | is_newer)[::-1].tolist():
                mask[number] = rows[number] not in later and (rows[number] is not None or not later)
                later.add(rows[number])
            if not is_newer:
                mask &= np.isin(positions(info.calls), used.get(info.id, ()))
        return masks

    def open_journal(self, builder: Builder, step_pool: str = "") -> Journal:
        info = SegmentInfo(
            id=names.new_id("calls"),
            pool=builder.pool(self.table.id),
            table_id=self.table.id,
            builder=builder.name,
            columns=tuple(builder.columns),
            operation=self.operation or "",
            author=self.author,
            created=names.now(),
            reusable=builder.cache != "never",
            index=builder.is_index,
            own_code=builder.own_packages.digest if builder.own_packages else "",
            written=written_of(builder) if builder.cache != "never" else {},
        )
        if step_pool:
            info = info.but(pool=step_pool, of_steps=True, reusable=builder.spec.cache != "never", written={})
        return self.workspace.open_journal(info)


Written = Mapping[str, tuple[str, str]]
"""How each argument starts and ends in every row. It holds nothing of any table's cells."""

_START, _END = 2000, 500


def written_of(builder: Builder) -> dict[str, tuple[str, str]]:
    ends = {each.name: _ends(each.part) for each in builder.inputs}
    return {name: (printable(a)[:_START], printable(b)[-_END:]) for name, (a, b) in ends.items() if a or b}


def _ends(part: syntax.Part) -> tuple[str, str]:
    match part:
        case syntax.Value(str(text)) | syntax.Literal(text):
            return text, text
        case syntax.Value(value):
            return (f"\0{hashing.digest(value)}",) * 2
        case syntax.Text(parts) if parts:
            texts = [each.text if isinstance(each, syntax.Literal) else "" for each in parts]
            return texts[0], texts[-1]
    return "", ""


def may_share_calls(one: Written, other: Written) -> bool:
    pairs = ((one[name], other[name]) for name in one.keys() & other.keys())
    return all(
        (a.startswith(b) or b.startswith(a)) and (y.endswith(z) or z.endswith(y)) for (a, y), (b, z) in pairs
    )


class Caller(Record, frozen=True):
    job: Job
    records: CallRecords
    control: Control
    budget: Budget
    is_running: Callable[[str], bool]
    """Whether another operation is. If its process has died, this recovers its calls."""

    @property
    def layout(self) -> Layout:
        return self.records.store.layout
