"""Classify a row-wise builder's rows: corrected, kept, failed, reused, or missing a call."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tablevault.builders.references.resolve import Use
from tablevault.builders.references.source import Source
from tablevault.builders.shape import Shape
from tablevault.engine.calls.attempt import Fault
from tablevault.engine.calls.dispatch import Dispatcher
from tablevault.engine.plan import estimate_calls
from tablevault.engine.prepare import Step
from tablevault.engine.progress import Demand, added
from tablevault.engine.run import Run
from tablevault.engine.steps.arguments import Arguments, CallKeys
from tablevault.engine.steps.cautions import report_uncovered
from tablevault.engine.steps.index import earlier_cells
from tablevault.engine.steps.unchanged_rows import UnchangedRows, block_hashes, unchanged_rows
from tablevault.engine.turns import Turn
from tablevault.provenance.verdicts import Verdicts
from tablevault.store.building import Made
from tablevault.store.calls import Keys, index_in, key_array
from tablevault.store.columns import StoredColumn
from tablevault.store.notes import Note, NoteKind
from tablevault.store.origins import Origins
from tablevault.store.records import Tally
from tablevault.values import tagged
from tablevault.values.column import Column, Rows, positions
from tablevault.values.keys import find_rows
from tablevault.values.plain import NOT_MADE, Failure, UnstorableError
from tablevault.values.slices import Pieces


@dataclass
class SortedRows:
    """Some rows of the instance. All positions here count among those rows."""

    keys: Keys
    """Of the `missing` rows."""
    origins: Origins
    found: NDArray[np.bool_]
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
        return replace(self, keys=self.keys[mask], missing=self.missing[mask], leaders=self.leaders[mask])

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

    def __init__(self, run: Run, step: Step, own: Source, chosen: Rows | None) -> None:
        """`chosen` are the only rows to make calls for."""
        builder = self._builder = step.builder
        self._run, self._step, self._own = run, step, own
        self._keys = CallKeys(run, step, own)
        self._shape = Shape(builder.columns, builder.spec.dtypes)
        self.pools = self._keys.pools
        self.records = run.caller.records.reusable(builder, self.pools)
        self._is_chosen = np.full(run.info.rows, chosen is None)
        self._is_chosen[positions(0) if chosen is None else chosen] = True
        self._uses: dict[tuple[str, Use], None] = {}
        self._calls: list[Rows] = [positions(0)]
        self._waiting: list[int] = []
        self._skipped: set[int] = set()
        self._reused = self._made_before = self._to_make = self._corrected = self._blank = 0
        self._null_prompts = self._empty_prompts = 0

    @cached_property
    def earlier(self) -> tuple[list[Column], Origins] | None:
        """The builder's cells in the previous instance, for the carried rows."""
        return earlier_cells(self._run, self._builder)

    @property
    def uses(self) -> list[Use]:
        return [use for _, use in self._uses]

    def note_uses(self, uses: Iterable[tuple[str, Use]]) -> None:
        self._uses.update(dict.fromkeys(uses))

    def sort(
        self, arguments: Arguments, corrected: Collection[int], unchanged: UnchangedRows | None = None
    ) -> SortedRows:
        """`corrected` are the rows, among those of `arguments`, that need no call."""
        rows = arguments.rows
        among = positions(len(rows)) if unchanged is None else np.flatnonzero(~unchanged.mask)
        arguments.apply_when(among)
        self.note_uses(arguments.uses)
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
        found, chosen = origins.segment >= 0, self._is_chosen[rows]
        skipped = {at: why for at, why in failed.items() if chosen[at]}
        failed |= dict.fromkeys(among[needed & ~chosen[among]].tolist(), NOT_MADE)
        needed &= chosen[among]
        missing, keys = (among, keys) if needed.all() else (among[needed], keys[needed])
        leaders = self._leaders(missing, keys)
        result = SortedRows(keys, origins, found, carried, skipped, failed, missing, leaders)
        self._made_before += made_before
        self._reused += int((found & chosen).sum()) - made_before + len(missing) - len(result.calls)
        self._to_make += len(result.calls)
        if self._run.mode.dry:
            self._calls.append(rows[result.calls])
        self._waiting += [int(rows[at]) for at, why in skipped.items() if why.is_pending]
        self._skipped.update(int(rows[at]) for at in skipped)
        self._corrected += len(corrected)
        self._blank += len(arguments.blank)
        nulls, empty = arguments.null_prompts()
        self._null_prompts += nulls
        self._empty_prompts += empty
        return result

    def _carried(self, rows: Rows, problems: dict[int, Failure]) -> dict[int, int]:
        before = self._run.instance.carried
        kept = {
            at: before[row]
            for at, why in problems.items()
            if (row := int(rows[at])) in before and not why.is_inherited
        }
        return kept if kept and self.earlier else {}

    def _look_up(self, arguments: Arguments, among: Rows) -> tuple[Keys, Origins]:
        keys, places = self._keys.look_up(arguments, among, self.records)
        places[np.isin(among, [*arguments.problems, *arguments.blank])] = -1
        if self._shape.can_misfit and (places >= 0).any():
            places[self._misfits(self.records.origins_at(places))] = -1
        return keys, self.records.origins_at(places)

    def _misfits(self, origins: Origins) -> list[int]:
        """The rows whose recorded result does not fit today's columns and dtypes."""
        rows, found = [], np.flatnonzero(origins.segment >= 0)
        if len(origins.segment) == 1:
            results: Iterable[Any] = [tagged.decode(self.records.value(origins))]
        else:
            results = chain.from_iterable(decoded(*self._run.caller.records.results(origins.take(found))))
        for row, result in zip(found.tolist(), results, strict=True):
            try:
                self._shape.split(result)
            except UnstorableError:
                rows.append(row)
        return rows

    def count_as_reused(self) -> None:
        """A missing row turned out to be answered by a call that this run made for another."""
        self._to_make -= 1
        self._reused += 1

    def leave_out(self, rows: SortedRows, predicted: Rows) -> None:
        """Some of all the instance's rows turned out to need no call. Any that shared theirs still does."""
        stays, calls, followers = (
            ~np.isin(rows.missing, predicted),
            len(rows.calls),
            len(rows.missing) - len(rows.calls),
        )
        rows.keys, rows.missing = rows.keys[stays], rows.missing[stays]
        rows.leaders = self._leaders(rows.missing, rows.keys)
        self._to_make -= calls - len(rows.calls)
        self._reused -= followers - len(rows.missing) + len(rows.calls)
        self._calls = [rows.calls]

    def _leaders(self, missing: Rows, keys: Keys) -> Rows:
        return missing[index_in(*[key_array(keys)] * 2)] if self._builder.cache == "shared" else missing

    def tally(self, *dispatchers: Dispatcher) -> Tally:
        now = reduce(added, (each.tally() for each in dispatchers))
        faults = {row for each in dispatchers for row in list(each.faults)}
        return now.but(
            computed=now.computed + self._made_before,
            reused=self._reused,
            failed=len(self._skipped | faults),
            total=self._made_before + self._reused + self._to_make + len(self._skipped),
            builder=self._builder.name,
        )

    def estimate(self, arguments: Arguments | None, cautions: Sequence[str]) -> Demand:
        """For a plan. `arguments` are those of all rows, where they are known."""
        run, calls, waiting = self._run, np.concatenate(self._calls), self._waiting
        demand = Demand(
            make=len(calls) + len(waiting),
            reuse=self._reused,
            waiting=len(waiting),
            new_rows=_new_rows(run, calls),
            corrected=self._corrected,
            blank=self._blank,
            cautions=tuple(cautions),
            skipped=len(self._skipped) - len(waiting),
        )
        rows = np.union1d(calls, np.array(waiting, np.int64))
        return estimate_calls(run, self._step, arguments, rows, demand)

    def made(
        self, columns: Mapping[str, Column | StoredColumn], origins: Origins, dispatcher: Dispatcher | None
    ) -> Made:
        """The builder's result, with the lineage of all its rows. A plan has no `dispatcher`."""
        run, builder = self._run, self._builder
        if dispatcher and (count := self._null_prompts + self._empty_prompts):
            empty = " or only empty text," if self._empty_prompts else ""
            text = (
                f"{count:,} of {run.info.rows:,} rows had a null in their prompt,{empty} written as nothing"
            )
            run.instance.note(Note(NoteKind.CELLS, text, builder.name))
        if dispatcher:
            report_uncovered(run, dispatcher)
        if dispatcher and (note := dispatcher.watch.warn_of_empty_answers()):
            run.instance.note(note)
        reads = self.records.edges | (dispatcher.edges if dispatcher else {})
        edges = [run.edge(builder, *use) for use in self._uses]
        edges += [edge.but(builder=builder.name) for edge in reads.values()]
        repeatable = not self.records.used_the_vault and (dispatcher is None or dispatcher.repeatable)
        return Made(dict(columns), origins, edges, repeatable=repeatable)


def fail_skipped(dispatcher: Dispatcher, rows: Rows, skipped: dict[int, Failure]) -> None:
    """Apply `on_error` to the rows whose own lookups failed. An inherited failure was dealt with upstream."""
    for at, why in skipped.items():
        if not why.is_inherited:
            dispatcher.fail([int(rows[at])], Fault(why.cause))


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
    return int(
        (find_rows(previous.stored_key(), [run.instance.stored(name).take(rows) for name in key]) < 0).sum()
    )


@dataclass(frozen=True)
class Classified:
    """All the rows of an instance, for one builder."""

    arguments: Arguments
    sorter: RowSorter
    rows: SortedRows
    hashes: list[bytes | None]
    """Of the inputs of each block of rows."""
    unchanged: UnchangedRows | None


def classify(run: Run, step: Step, verdicts: Verdicts) -> Classified:
    """Waits for any other run that is making the missing calls, and then claims those that are left."""
    builder, own = step.builder, run.instance.source()
    arguments = Arguments(step, run.resolver(step, own), positions(run.info.rows))
    corrected = verdicts.fully_corrected_rows(builder.columns)
    hashes = block_hashes(run, step, arguments)
    while True:
        turn, unchanged = Turn(run, step), unchanged_rows(run, step, arguments, verdicts, hashes)
        sorter = RowSorter(run, step, own, run.mode.choose_rows(run) if run.mode.choose_rows else None)
        rows = sorter.sort(arguments, corrected, unchanged)
        # A cascade learns only round by round which of the rows it will ask.
        claimed = None if builder.cascade and run.mode.is_execution else rows.call_keys
        if not len(rows.calls) or turn.take(claimed):
            return Classified(arguments, sorter, rows, hashes, unchanged)
