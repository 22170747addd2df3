"""Which recorded calls hold a lost row."""

import datetime as dt
from collections import defaultdict
from collections.abc import Callable, Iterator

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tablevault.store import calls, log
from tablevault.store.erase import outcomes
from tablevault.store.records import SegmentInfo
from tablevault.store.store import Store
from tablevault.values.lazy import pc
from tablevault.values.plain import FailureKind
from tablevault.values.records import Mutable, Record
from tablevault.writes.forget.losses import Loss, Losses
from tablevault.writes.forget.quotes import Quotes

Mask = NDArray[np.bool_]
_WHOLE = ("dataframe", "generator")


class SegmentLoss(Record, frozen=True):
    info: SegmentInfo
    erased: Mask
    """These lose all their content."""
    unused: int
    """How many of them no instance used."""
    trimmed: dict[str, Mask]
    """By column: what goes of calls that other rows still use."""


class CallLosses(Mutable):
    segments: list[SegmentLoss] = []
    writes: dict[str, list[tuple[int, int, bool]]] = msgspec.field(default_factory=lambda: defaultdict(list))
    """By operation: the start and end of each call that wrote, and whether it held a lost row."""
    errors: set[str] = set()


class _Uses(Mutable):
    """Of one segment's calls."""

    kept: Mask
    lost: Mask
    whole: Mask
    """One call made both lost and kept cells, and its record names them all."""
    is_shared: bool = False
    is_batched: bool = False


def find_calls(losses: Losses, quotes: Quotes) -> CallLosses:
    store, found = losses.store, CallLosses()
    uses = _uses(losses)
    pools = {builder.pool for made in losses.infos for builder in made.builders}
    held = {e.operation.id: e.tables for e, _ in log.read(store.layout.log) if e and e.tables}
    unfinished = {each.id for each in store.catalog.unfinished()}
    for info in store.catalog.segments():
        use = uses.get(info.id) or _no_uses(info)
        if not (is_reached := info.table_id in losses.tables) and use.kept.all():
            continue
        # The first release did not log what a run read, so one with no instance may have read anything.
        if info.operation in held:
            may_have_read = not losses.tables.isdisjoint(held[info.operation])
        else:
            may_have_read = info.pool not in pools and info.operation not in unfinished
        if not losses.scope.has(info.id):  # its unused calls were made since, or looked at then
            use.kept |= ~use.lost
        doubts_unused = (is_reached or may_have_read) and not losses.scope.is_check
        if loss := _of_segment(losses, quotes, info, use, doubts_unused, found):
            found.segments.append(loss)
    return found


def _no_uses(info: SegmentInfo) -> _Uses:
    kept, lost, whole = np.zeros((3, info.calls), bool)
    return _Uses(kept, lost, whole)


def _uses(losses: Losses) -> dict[str, _Uses]:
    uses: dict[str, _Uses] = {}
    seen = set()
    for name, instance in losses.live.items():
        for builder in instance.info.builders:
            rows = losses.of.get(name, Loss()).with_spared(builder.columns)
            if (state := (builder.calls, rows.tobytes())) in seen:
                continue
            seen.add(state)
            origins, is_lost = instance.origins(builder), np.zeros(instance.info.rows, bool)
            # The record of a built-in row maker has only checksums, and keeps no file in the vault.
            is_lost[rows] = not (builder.index and builder.passes_failures_on)
            for column in builder.columns if instance.info.revision and not builder.index else ():
                if column in instance.info.columns and instance.column_info(column).failed:
                    failed = instance.stored(column).failed.items()  # 0.2.0 left them their erased calls
                    is_lost[[row for row, why in failed if why.kind is FailureKind.NOT_MADE]] = True
            for segment, made in origins.rows_by_segment().items():
                if segment not in uses and (info := losses.store.catalog.segment(segment)):
                    uses[segment] = _no_uses(info)
                if use := uses.get(segment):
                    numbers = origins.number[made]
                    use.is_shared |= builder.cache == "shared"
                    use.is_batched |= builder.return_type == "batch"
                    use.kept[numbers[~is_lost[made]]] = use.lost[numbers[is_lost[made]]] = True
                    use.whole[numbers[is_lost[made]]] |= builder.index or builder.return_type in _WHOLE
    for segment, use in list(uses.items()):
        _add_steps(losses.store, segment, use, uses)
    return uses


def _add_steps(store: Store, segment: str, use: _Uses, uses: dict[str, _Uses]) -> None:
    """A step goes with the calls that used it. One of a batch may hold any of its rows."""
    if not ((info := store.catalog.segment(segment)) and info.has_steps):
        return
    masks = {"kept": use.kept & ~use.whole, "lost": use.lost, "whole": use.lost & use.is_batched}
    for name, mask in masks.items():
        steps = calls.steps_of({segment: np.flatnonzero(mask)}, store.layout.segment)
        for of_steps, numbers in steps.items():
            if found := store.catalog.segment(of_steps):
                getattr(uses.setdefault(of_steps, _no_uses(found)), name)[numbers] = True
                uses[of_steps].is_shared |= use.is_shared


def _of_segment(
    losses: Losses, quotes: Quotes, info: SegmentInfo, use: _Uses, may_have_read: bool, found: CallLosses
) -> SegmentLoss | None:
    path, kept = losses.store.layout.segment(info.id), use.kept & ~use.whole
    keys, has_failed, has_content = outcomes(path)
    # A failed call stays if a kept one has its inputs. A key is blank where inputs were not hashed.
    if has_failed.any() and info.reusable:
        kept |= has_failed & ~use.lost & pc.is_in(keys, keys.filter(kept)).to_numpy(zero_copy_only=False)
    lost, unused = use.lost & ~kept, ~use.lost & ~kept & has_content
    names_gone, is_gone = np.zeros(info.calls, bool), losses.key_test(info.table_id)
    times = np.zeros(info.calls, np.int64)
    for at, table in _groups(losses, info, every=bool(unused.any() and not may_have_read)):
        times[at] = table["time"].cast(pa.int64()).to_numpy()
        if not may_have_read and unused[at].any():
            unused[at] &= _holding(losses, quotes, table, unused[at], is_gone)
        has_written = table["wrote"].is_valid().to_numpy()
        asked = np.flatnonzero((has_written | use.is_shared) & table["row"].is_valid().to_numpy())
        names_gone[at[asked]] = list(map(is_gone, table["row"].take(asked).to_pylist()))
        for place in np.flatnonzero(has_written).tolist():
            start, is_lost = int(times[at[place]]), bool(lost[at[place]] or names_gone[at[place]])
            found.writes[info.operation].append((start, start + table["duration"][place].as_py(), is_lost))
        found.errors.update(table["error"].filter(lost[at]).drop_null().to_pylist())
        found.errors.difference_update(table["error"].filter(kept[at]).drop_null().to_pylist())
    erased = (lost | unused) & has_content
    trimmed = {"row": kept & (names_gone | (use.lost & use.is_shared))}
    if use.is_batched:  # its rows share one request and one reply
        mates = kept & np.isin(times, times[erased])
        trimmed["detail"] = mates
        erased |= mates & has_failed
    trimmed = {name: mask for name, mask in trimmed.items() if mask.any()}
    return SegmentLoss(info, erased, int(unused.sum()), trimmed) if erased.any() or trimmed else None


def _groups(losses: Losses, info: SegmentInfo, *, every: bool) -> Iterator[tuple[np.ndarray, pa.Table]]:
    columns, start = ["time", "duration", "wrote", "row", "error"], 0
    columns += ["value", "detail", "reads"] if every else []
    for table in calls.read_groups(losses.store.layout.segment(info.id), columns):
        yield np.arange(start, start := start + len(table)), table


def _holding(
    losses: Losses, quotes: Quotes, table: pa.Table, among: Mask, is_gone: Callable[[str], bool]
) -> Mask:
    """Those that are for a lost row, quote one, or read a reached table through the vault."""
    found = np.zeros(len(table), bool)
    for at in np.flatnonzero(among).tolist():
        texts = [table[name][at].as_py() or "" for name in ("reads", "value", "error", "row", "detail")]
        has_read = not losses.scope.is_check and any(name in texts[0] for name in losses.tables)
        found[at] = has_read or any(map(quotes.has_key, texts)) or bool(texts[3] and is_gone(texts[3]))
    return found


def written_instances(losses: Losses, found: CallLosses) -> tuple[dict[str, bool], set[str]]:
    """What lost calls wrote: instances, with whether no kept call ran at that time; and operations."""
    catalog, instances, operations = losses.store.catalog, {}, set()
    for parent, writes in found.writes.items():
        for child in catalog.descendants(parent):
            started = dt.datetime.fromisoformat(child.started).timestamp() * 1e6
            during = [is_lost for start, end, is_lost in writes if start <= started <= end]
            if not any(during):
                continue
            operations.update([child.id] if all(during) else [])
            made = losses.live.get(child.instance_id or "")
            if made and made.info.operation == child.id and not made.info.edited:
                index = {each.name for each in made.info.builders if each.index}
                if not any(edge.builder in index for edge in made.info.lineage):
                    instances[made.info.id] = all(during)
    return instances, operations
