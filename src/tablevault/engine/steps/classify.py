"""Classify a row-wise builder's rows: corrected, kept, failed, reused, or missing a call."""

import operator
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property, reduce
from itertools import chain, repeat
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tablevault.builders.context import CURRENT, CallContext
from tablevault.builders.references.resolve import Use
from tablevault.builders.references.resolved import CallPlace
from tablevault.builders.references.source import Source
from tablevault.builders.shape import Shape
from tablevault.engine.calls.dispatch import Dispatcher
from tablevault.engine.plan import estimate_calls
from tablevault.engine.run import BuilderRun, Demand, Run, added
from tablevault.engine.steps.arguments import Arguments, CallKeys
from tablevault.engine.steps.unchanged_rows import UnchangedRows
from tablevault.errors import TableReferenceError, counted
from tablevault.provenance.keys import as_executed, key_texts, rows_with_keys
from tablevault.provenance.sources import InstanceCache
from tablevault.provenance.stored_builder import StoredBuilder
from tablevault.store.building import Made
from tablevault.store.calls import Keys, Origins, index_in, key_array
from tablevault.store.columns import StoredColumn
from tablevault.store.marks import Mark
from tablevault.store.notes import Note, NoteKind
from tablevault.store.records import Tally
from tablevault.values import hashing, tagged
from tablevault.values.column import Column, Rows, positions
from tablevault.values.keys import find_rows
from tablevault.values.plain import NOT_MADE, Failure
from tablevault.values.records import Mutable
from tablevault.values.slices import Pieces


class SortedRows(Mutable):
    """Some rows of the instance. All positions here count among those rows."""

    keys: Keys
    """Of the `missing` rows."""
    origins: Origins
    carried: dict[int, int]
    """Rows that `keep_old` keeps and whose sources are gone, with their earlier positions."""
    skipped: dict[int, Failure]
    """Rows whose arguments cannot be made."""
    failed: dict[int, Failure]
    """Those, and the rows that a preview or a score leaves out."""
    missing: Rows
    leaders: Rows
    """For each missing row, the row whose call answers it: itself, unless the cache is shared."""

    def only(self, rows: Rows) -> "SortedRows":
        """With just these rows missing, and those that share their calls. Answers to them reach both."""
        mask = np.isin(self.leaders, self.leaders[np.isin(self.missing, rows)])
        return self.but(keys=self.keys[mask], missing=self.missing[mask], leaders=self.leaders[mask])

    def release(self) -> None:
        """Once the calls are made: free the keys, which are as large as all that is still needed."""
        self.keys, self.missing, self.leaders = self.keys[:0].copy(), positions(0), positions(0)

    @property
    def calls(self) -> Rows:
        return self.missing if self.leaders is self.missing else self.missing[self.leaders == self.missing]

    @property
    def call_keys(self) -> Keys:
        return self.keys if self.leaders is self.missing else self.keys[self.leaders == self.missing]


class RowSorter:
    """Sorts all of a builder's rows at once, or one after another."""

    def __init__(self, run: BuilderRun, own: Source, chosen: Rows | None) -> None:
        """`chosen` are the only rows to make calls for."""
        self._run, self._builder, self.keys = run, run.builder, CallKeys(run, own)
        self._shape = Shape(run.builder.columns, run.builder.spec.dtypes)
        self.records = run.records.reusable(run.builder, self.keys.pools)
        self._is_chosen = np.full(run.info.rows, chosen is None)
        self._is_chosen[positions(0) if chosen is None else chosen] = True
        self.uses: dict[tuple[str, Use], None] = {}
        self.marks: dict[int, Mark] = {}
        """Of the rows that keep their answers."""
        self._judge = run.builder.spec.judge(run.step.setup) if run.step.setup else None
        self.counts = Demand()
        self._calls: list[Rows] = [positions(0)]
        self._skipped: dict[int, Failure] = {}
        self._made_before = self._null_prompts = self._empty_prompts = 0

    @cached_property
    def earlier(self) -> tuple[list[Column], Origins] | None:
        """The builder's cells in the previous instance, for the carried rows."""
        previous, names = self._run.previous, self._builder.columns
        if previous is None or not set(names) <= set(previous.info.columns):
            return None
        previous.require_linked(self._run.workspace.objects, previous.info.part(names))
        maker = previous.info.maker(names[0])
        origins = previous.origins(maker) if maker else Origins.none(previous.info.rows)
        return [previous.column(name) for name in names], origins

    def sort(
        self, arguments: Arguments, corrected: Collection[int], unchanged: UnchangedRows | None = None
    ) -> SortedRows:
        """`corrected` are the rows, among those of `arguments`, that need no call."""
        rows = arguments.rows
        among = positions(len(rows)) if unchanged is None else np.flatnonzero(~unchanged.mask)
        arguments.apply_when(among)
        self.uses |= dict.fromkeys(arguments.uses)
        problems = {at: why for at, why in arguments.problems.items() if at not in corrected}
        carried = self._carried(rows, problems)
        failed = {at: why for at, why in problems.items() if at not in carried}
        keys, origins = self._look_up(arguments, among)
        made_before = self.records.count_own(origins)  # by this operation, before a resume
        needed = origins.segment < 0
        if unchanged:
            origins = unchanged.origins.with_rows(among, origins)
            arguments.blank.update(np.flatnonzero(unchanged.mask & (origins.segment < 0)).tolist())
        needed[np.searchsorted(among, [*problems, *corrected])] = False
        needed[np.isin(among, list(arguments.blank))] = False
        if self._builder.spec.keep_answers and needed.any():
            needed[np.flatnonzero(needed)[self._keep(arguments, origins, among[needed])]] = False
        found, chosen = origins.segment >= 0, self._is_chosen[rows]
        skipped = {at: why for at, why in failed.items() if chosen[at]}
        failed |= dict.fromkeys(among[needed & ~chosen[among]].tolist(), NOT_MADE)
        needed &= chosen[among]
        missing, keys = (among, keys) if needed.all() else (among[needed], keys[needed])
        leaders = self._leaders(missing, keys)
        result = SortedRows(keys, origins, carried, skipped, failed, missing, leaders)
        self._made_before += made_before
        self.counts.reuse += int((found & chosen).sum()) - made_before + len(missing) - len(result.calls)
        self.counts.make += len(result.calls)
        if self._run.mode.dry:
            self._calls.append(rows[result.calls])
        self._skipped |= {int(rows[at]): why for at, why in skipped.items()}
        self.counts.corrected += len(corrected)
        self.counts.blank += len(arguments.blank)
        nulls, empty = arguments.null_prompts()
        self._null_prompts += nulls
        self._empty_prompts += empty
        return result

    def _carried(self, rows: Rows, problems: dict[int, Failure]) -> dict[int, int]:
        before = self._run.instance.carried
        own = (at for at, why in problems.items() if not why.is_inherited)
        kept = {at: before[row] for at in own if (row := int(rows[at])) in before}
        return kept if kept and self.earlier else {}

    def _look_up(self, arguments: Arguments, among: Rows) -> tuple[Keys, Origins]:
        keys, places = self.keys.look_up(arguments, among, self.records)
        places[np.isin(among, [*arguments.problems, *arguments.blank])] = -1
        if (self._shape.can_misfit or self._judge) and (places >= 0).any():
            places[self._misfits(self.records.origins_at(places), arguments, among)] = -1
        return keys, self.records.origins_at(places)

    def _misfits(
        self, origins: Origins, arguments: Arguments, among: Rows, *, are_kept: bool = False
    ) -> list[int]:
        """The places of the recorded results that do not suit today's columns, dtypes or validators."""
        places, found = [], np.flatnonzero(origins.segment >= 0)
        if len(origins.segment) == len(found) == 1 and origins.segments == self.records.segment_ids:
            results: Iterable[Any] = [tagged.decode(self.records.value(origins))]
        else:
            results = chain.from_iterable(decoded(*self._run.records.results(origins.take(found))))
        given = arguments.resolved.get(self._builder.spec.judging_input or "")
        cells = given.values(among[found], CallPlace()) if given else repeat({}, len(found))
        # With no log for its steps, a validator that asks a model fails here, and judges within the call.
        token = CURRENT.set(CallContext(None, None, bool))
        try:
            for place, result, row in zip(found.tolist(), results, cells, strict=True):
                try:
                    self._shape.split(result)
                    if are_kept and not self._builder.spec.can_give(result):
                        places.append(place)
                    elif self._judge:
                        self._judge(result, row)
                except Exception:
                    places.append(place)
        finally:
            CURRENT.reset(token)
        return places

    def _keep(self, arguments: Arguments, origins: Origins, needed: Rows) -> NDArray[np.bool_]:
        """Give those of the `needed` rows whose own inputs are unchanged the answers that they have."""
        found, marks = _kept_answers(self._run, arguments.rows[needed])
        found.segment[self._misfits(found, arguments, needed, are_kept=True)] = -1
        for segment, at in found.rows_by_segment().items():
            origins.point(needed[at], segment, found.number[at])
            self.marks |= {int(arguments.rows[needed[each]]): marks[each] for each in at.tolist()}
        return np.asarray(found.segment >= 0)

    def leave_out(self, rows: SortedRows, predicted: Rows) -> None:
        """Some of all the instance's rows turned out to need no call. Any that shared theirs still does."""
        stays, calls = ~np.isin(rows.missing, predicted), len(rows.calls)
        rows.keys, rows.missing = rows.keys[stays], rows.missing[stays]
        rows.leaders = self._leaders(rows.missing, rows.keys)
        spared, self._calls = calls - len(rows.calls), [rows.calls]
        self.counts.make -= spared
        self.counts.reuse -= int((~stays).sum()) - spared

    def _leaders(self, missing: Rows, keys: Keys) -> Rows:
        return missing[index_in(*[key_array(keys)] * 2)] if self._builder.cache == "shared" else missing

    def tally(self, *dispatchers: Dispatcher) -> Tally:
        now = reduce(added, (each.tally() for each in dispatchers))
        faults = {row for each in dispatchers for row in list(each.faults)}
        return now.but(
            computed=now.computed + self._made_before,
            reused=self.counts.reuse,
            failed=len(faults.union(self._skipped)),
            total=self._made_before + self.counts.reuse + self.counts.make + len(self._skipped),
            builder=self._builder.name,
        )

    def estimate(self, arguments: Arguments | None) -> Demand:
        """For a plan. `arguments` are those of all rows, where they are known."""
        calls = np.concatenate(self._calls)
        waiting = np.array([row for row, why in self._skipped.items() if why.is_pending], np.int64)
        demand = self.counts.but(
            make=len(calls) + len(waiting),
            waiting=len(waiting),
            new_rows=_new_rows(self._run, calls),
            skipped=len(self._skipped) - len(waiting),
            kept=len(self.marks),
        )
        return estimate_calls(self._run, arguments, np.union1d(calls, waiting), demand)

    def made(
        self, columns: Mapping[str, Column | StoredColumn], origins: Origins, dispatcher: Dispatcher | None
    ) -> Made:
        """The builder's result, with the lineage of all its rows. A plan has no `dispatcher`."""
        run, reads, repeatable = self._run, self.records.edges, self.records.repeatable
        if dispatcher:
            if count := self._null_prompts + self._empty_prompts:
                empty = " or only empty text," if self._empty_prompts else ""
                text = f"{count:,} of {run.info.rows:,} rows had a null in their prompt,{empty}"
                run.instance.note(Note(NoteKind.CELLS, f"{text} written as nothing", run.builder.name))
            dispatcher.warn_if_cap_was_escaped(run)
            if count := dispatcher.watch.empty_answers:
                run.warn(f"the model gave {counted(count, 'empty answer')}, kept as empty text")
            for phrase, count in dispatcher.watch.tallies.items():
                run.warn(f"{phrase}: {count:,}")
            reads, repeatable = reads | dispatcher.edges, repeatable and dispatcher.repeatable
        edges, marks = run.edges(self.uses, reads.values()), dict.fromkeys(columns, self.marks)
        return Made(dict(columns), origins, edges, marks, repeatable=repeatable)


def decoded(results: Pieces, places: Rows) -> Iterator[list[Any]]:
    """The results at these places, a batch at a time; None for -1."""
    for batch in results.batches(places):
        yield tagged.decode_all(results.take(batch).cast(pa.large_binary()).to_pylist())


def _new_rows(run: Run, rows: Rows) -> int:
    """How many of `rows` the previous instance did not have."""
    previous, key = run.previous, run.info.primary_key
    if previous is None or not len(rows):
        return len(rows)
    if not key or previous.info.primary_key != key:
        return int((rows >= previous.info.rows).sum())
    wanted = [run.instance.stored(name).take(rows) for name in key]
    return int((find_rows(previous.stored_key(), wanted) < 0).sum())


def _kept_answers(run: BuilderRun, rows: Rows) -> tuple[Origins, list[Mark]]:
    """For `keep_answers`: each row's earlier call, if its own inputs are as they were, and its mark."""
    previous, column, own = run.previous, run.builder.columns[0], run.instance.source()
    before = previous.info.maker(column) if previous and column in previous.info.columns else None
    if previous is None or before is None or before.index or run.job.options.force_execute:
        return Origins.none(len(rows)), []
    if set(before.columns) != set(run.builder.columns) or before.return_type not in ("row-wise", "batch"):
        return Origins.none(len(rows)), []
    cache = InstanceCache(run.records.store)
    then = rows_with_keys(cache.source(previous), key_texts(own, rows))
    then[np.isin(then, list(previous.stored(column).failed))] = -1
    executed, there = as_executed(cache.store, previous, then)
    at = np.flatnonzero((then >= 0) & (there >= 0))
    is_same = np.ones(len(at), bool)
    for part, earlier in StoredBuilder(cache, executed, before).own_inputs(there[at]):
        try:
            now = run.resolver(run.step, own).resolve(part, rows[at])
        except TableReferenceError:
            earlier = None
        if earlier is None:  # what it read is gone, so there is no telling
            return Origins.none(len(rows)), []
        tokens = (map(hashing.pack, each.tokens(positions(len(at)))) for each in (earlier, now))
        is_same &= np.fromiter(map(operator.eq, *tokens), bool, len(at))
    then[np.setdiff1d(positions(len(rows)), at[is_same])] = -1
    fresh, had = Mark("kept", previous.info.unedited or previous.info.id), previous.stored(column).marks.all()
    kept = {row: mark for row, mark in had.items() if isinstance(mark, Mark) and mark.state == "kept"}
    return previous.origins(before).take(then), [kept.get(row, fresh) for row in then.tolist()]
