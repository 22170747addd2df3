"""Set a column's corrections and confirmations beside the answers on record. No code runs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tablevault.provenance.computed import NOT_COMPUTED, computed_cells, prediction_under
from tablevault.provenance.keys import key_texts, rows_with_keys, sample_of, unbroken_start
from tablevault.provenance.sources import InstanceCache, InstanceSource
from tablevault.provenance.verdicts import holds, verdict_sources
from tablevault.reads.recorded import edge_to, saw
from tablevault.store.columns import StoredColumn
from tablevault.store.corrections import correction_history
from tablevault.store.instances import Instance
from tablevault.store.marks import as_mark
from tablevault.store.records import Correction
from tablevault.store.store import Store
from tablevault.values import statistics
from tablevault.values.column import Rows
from tablevault.values.equality import Mask, same_cell, same_number
from tablevault.values.lazy import pc
from tablevault.values.plain import Failure, FailureKind, named
from tablevault.values.text import as_text

_FEWEST_ORDERED = 10_000
_MOST_LABELS = 200
NEGLIGIBLE = 0.02
"""The part of a table, or of a sample, that may lack a fair answer before the answers are not used."""


@dataclass(frozen=True)
class _Keys:
    """Compares by content, so the instances that corrections make share one order of the sample."""

    digests: tuple[str, ...]
    rows: int
    instance: Instance = field(compare=False)


@lru_cache(maxsize=8)
def _sample(keys: _Keys, count: int, seed: int) -> Rows:
    return sample_of(InstanceSource(keys.instance), count, seed)


class ColumnVerdicts:
    """The verdicts on a column in a table's latest instance. All `rows` here are rows of that instance."""

    def __init__(self, store: Store, latest: Instance, column: str) -> None:
        self._store, self._latest, self._column = store, latest, column

    @cached_property
    def _history(self) -> dict[str, Correction]:
        return {each.id: each for each in correction_history(self._store.layout, self._latest.table)}

    def beside(
        self, instance: Instance, other: Instance | None, sample: int | None, seed: int, aside: Sequence[int]
    ) -> pd.DataFrame:
        """As `get_verdicts` gives them: beside the answers of `instance`, compared with those of `other`."""
        latest, column = self._latest, self._column
        instance.column_info(column)
        states = {row: mark.state for row, mark in latest.marks(column) if mark.kind.holds}
        if sample is None:
            rows = sorted(states)
        else:
            digests = tuple(latest.column_info(each).digest for each in latest.info.primary_key)
            order = _sample(_Keys(digests, latest.info.rows, latest), max(sample, _FEWEST_ORDERED), seed)
            rows = order[:sample].tolist()
        checked = np.array([row for row in rows if row in states], np.int64)
        truth = dict(zip(checked.tolist(), latest.stored(column).values(checked), strict=True))
        answers = self._answers(instance, checked)
        agrees = _agreement(answers, truth)
        reached = list(agrees) if sample is None else unbroken_start(rows, dict.fromkeys([*agrees, *aside]))
        counted = [row for row in reached if row in agrees]
        agreed = sum(agrees[row] for row in counted)
        result = pd.DataFrame({"row": np.array(rows, np.int64)})
        result["state"] = pd.Series([states.get(row, "unchecked") for row in rows], dtype=object)
        result["verdict"] = _objects([truth.get(row) for row in rows])
        result["answer"] = _objects([answers.get(row) for row in rows])
        result["agrees"] = pd.array([agrees.get(row) for row in rows], dtype="boolean")
        interval, unread = None, len(reached) - len(counted)
        if sample is not None and counted:  # the rows set aside may all be wrong, or all be right
            low, high = (statistics.interval(right, len(reached)) for right in (agreed, agreed + unread))
            interval = low[0], high[1]
        if aside:
            result.attrs.update(set_aside=unread)
        result.attrs.update(instance_id=latest.info.id, agreed=agreed, total=len(counted), interval=interval)
        if interval and self._is_skewed(instance, np.array(counted, np.int64)):
            result.attrs.update(interval=None, skewed=True)
        if sample is not None and counted:
            held = [row for row, mark in instance.marks(column) if mark.kind.holds]
            result.attrs["shares"] = label_shares(
                instance.stored(column),
                [(truth[row], answers[row]) for row in counted],
                under_verdicts=self._own_cells(instance, np.array(held, np.int64)),
                uses_answers="skewed" not in result.attrs,
                doubt=unread / len(reached),
            )
        if other:
            other.column_info(column)
            theirs = _agreement(self._answers(other, checked), truth)
            leads = [agrees[row] - theirs[row] for row in counted if row in theirs]
            wins, losses = leads.count(1), leads.count(-1)
            p_value = statistics.mcnemar(wins, losses)
            result.attrs.update(paired=len(leads), wins=wins, losses=losses, p_value=p_value)
        saw([edge_to(latest, [column])], lambda: [rows, list(map(str, result["agrees"])), result.attrs])
        return result

    def _is_skewed(self, instance: Instance, rows: Rows) -> bool:
        """Whether far fewer of `rows` were predicted in `instance` than of all its rows."""
        info = instance.column_info(self._column)
        if not info.predicted:
            return False
        count, builder = 0, instance.info.builder(info.builder)
        for mark in map(as_mark, instance.stored(info.name).marks.at(self._rows_in(instance, rows)).values()):
            replaced = prediction_under(builder, self._history[mark.note]) if mark.kind.holds else None
            count += (replaced or mark).state == "predicted"
        return statistics.is_too_few(count, len(rows), info.predicted / instance.info.rows)

    def _rows_in(self, instance: Instance, rows: Rows) -> Rows:
        """Where `rows` are in `instance`, or -1."""
        if instance is self._latest:
            return rows
        return rows_with_keys(InstanceSource(instance), key_texts(InstanceSource(self._latest), rows))

    def _has_same_sources(self, instance: Instance, rows: Rows) -> Mask:
        """Whether `instance` read, for each of `rows`, the source cells on which its verdict was given."""
        cache, marks = InstanceCache(self._store), dict(self._latest.marks(self._column))
        sources = verdict_sources(cache, instance, instance.info.maker(self._column), cache.source(instance))
        there = np.maximum(self._rows_in(instance, rows), 0).tolist()
        cases = [(self._history[marks[row].note], at) for row, at in zip(rows.tolist(), there, strict=True)]
        if sources.is_given or not instance.info.rows:
            return np.ones(len(rows), bool)
        return np.array(holds(cases, sources))

    def _answers(self, instance: Instance, rows: Rows) -> dict[int, Any]:
        """What the builder of `instance` gave for `rows`.

        A row is left out if the builder never saw it, or read other source cells than its verdict judged.
        """
        if not len(rows):
            return {}
        own = self._rows_in(instance, rows)
        if instance is not self._latest:
            own[~self._has_same_sources(instance, rows)] = -1
        cells = self._own_cells(instance, own[own >= 0])
        pairs = zip(rows.tolist(), own.tolist(), strict=True)
        return {row: cells[at] for row, at in pairs if at >= 0 and cells[at] is not NOT_COMPUTED}

    def _own_cells(self, instance: Instance, present: Rows) -> dict[int, Any]:
        """The cells in these rows of `instance`, without its verdicts."""
        cells = dict(zip(present.tolist(), instance.stored(self._column).values(present), strict=True))
        marks = {row: mark for row, mark in instance.marks(self._column) if row in cells}
        cells |= {row: Failure(mark.note) for row, mark in marks.items() if mark.state == "failed"}
        held = {row: self._history[mark.note] for row, mark in marks.items() if mark.kind.holds}
        return cells | computed_cells(self._store, instance, self._column, held)


def agrees_with(got: Any, due: Any) -> bool:
    """Whether an answer counts as right. Lists of labels may be in any order."""
    if type(got) is type(due) is list and all(type(each) is str for each in (*got, *due)):
        return sorted(got) == sorted(due)
    return not isinstance(got, Failure) and bool(same_cell(got, due) or same_number(got, due))


def as_label(value: Any) -> Any:
    """A cell as a key of a dict. A failed one is None."""
    value = None if isinstance(value, Failure) else value
    return value if isinstance(value, str | int | float | None) else as_text(value)


def label_shares(
    column: StoredColumn,
    checked: Sequence[tuple[Any, Any]],
    *,
    under_verdicts: Mapping[int, Any] = {},
    is_random: bool = True,
    uses_answers: bool = True,
    doubt: float = 0.0,
) -> dict[Any, dict[str, Any]]:
    """Each label's share of a column, as in `Score.shares`. Empty if the cells are not labels.

    `checked` has each sampled row's truth and answer, and `doubt` is the part of the sample with no truth.
    The sample corrects the rows that got the label and the others apart, which is prediction-powered
    inference with the best weight.
    """
    rows, said = len(column), Counter[Any]()
    for part in column.slices():
        if part.encoding != "plain" or pa.types.is_nested(part.array.type):
            return {}
        if len(counts := pc.value_counts(part.array)) > _MOST_LABELS:
            return {}
        said.update({as_label(each["values"]): each["counts"] for each in counts.to_pylist()})
    said.subtract(map(as_label, column.values(np.array(list(under_verdicts), np.int64))))
    said.update(map(as_label, under_verdicts.values()))
    failures = (*column.failed.values(), *under_verdicts.values())
    unasked = sum(isinstance(each, Failure) and each.kind is FailureKind.NOT_MADE for each in failures) / rows
    pairs = Counter((as_label(due), as_label(got)) for due, got in checked)
    due, got = (Counter(pair[side] for pair in pairs.elements()) for side in (0, 1))
    labels, size, found = [each for each in due | +said if each is not None], len(checked), {}
    if len(labels) > min(_MOST_LABELS, (rows - said[None]) / 2 + 1):  # such as free text
        return {}
    has_answers = unasked <= NEGLIGIBLE
    for label in labels:
        groups, margin, right = [(rows, size, due[label], 0.0)], doubt, pairs[label, label]
        if has_answers and uses_answers:
            others = (rows - said[label], size - got[label], due[label] - right, 0.0)
            groups, margin = [(said[label], got[label], right, 1.0), others], doubt + unasked
        share, low, high = statistics.stratified(groups)
        found[label] = {
            "share": share if is_random else None,
            "interval": (max(0.0, low - margin), min(1.0, high + margin)) if is_random else None,
            "model": said[label] / rows if has_answers else None,
        }
    return dict(sorted(found.items(), key=lambda item: -due[item[0]]))


def _agreement(answers: Mapping[int, Any], truth: Mapping[int, Any]) -> dict[int, bool]:
    return {row: agrees_with(got, truth[row]) for row, got in answers.items()}


def _objects(values: Sequence[Any]) -> pd.Series:
    plain = (None if isinstance(each, Failure) else named(each) for each in values)
    return pd.Series(np.fromiter(plain, object, len(values)), dtype=object)
