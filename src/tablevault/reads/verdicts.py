"""Set a column's corrections and confirmations beside the answers on record. No code runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from tablevault.provenance.computed import NOT_COMPUTED, computed_cells, prediction_under
from tablevault.provenance.keys import check_sample, key_texts, rows_with_keys, sample_of, unbroken_start
from tablevault.provenance.sources import InstanceSource
from tablevault.reads.recorded import edge_to, saw
from tablevault.store.corrections import correction_history
from tablevault.store.instances import Instance
from tablevault.store.lookup import find_instance, find_table
from tablevault.store.marks import as_mark
from tablevault.store.records import Correction
from tablevault.store.store import Store
from tablevault.values import statistics
from tablevault.values.column import Rows
from tablevault.values.equality import same_cell, same_number
from tablevault.values.plain import Failure, named

_FEWEST_ORDERED = 10_000


@dataclass(frozen=True)
class _Keys:
    """Compares by content, so the instances that corrections make share one order of the sample."""

    digests: tuple[str, ...]
    rows: int
    instance: Instance = field(compare=False)


@lru_cache(maxsize=8)
def _sample(keys: _Keys, count: int, seed: int) -> Rows:
    return sample_of(InstanceSource(keys.instance), count, seed)


def verdicts(
    store: Store,
    name: str,
    column: str,
    instance_id: str | None,
    sample: int | None,
    seed: int,
    against: str | None,
) -> pd.DataFrame:
    check_sample(sample, seed)
    table = find_table(store, name)
    latest = find_instance(store, table)
    instance = latest if instance_id is None else find_instance(store, table, instance_id)
    other = None if against is None else find_instance(store, table, against)
    instance.column_info(column)
    states = {row: mark.state for row, mark in latest.marks(column) if mark.kind.holds}
    if sample is None:
        rows = sorted(states)
    else:
        digests = tuple(latest.column_info(each).digest for each in latest.info.primary_key)
        rows = _sample(_Keys(digests, latest.info.rows, latest), max(sample, _FEWEST_ORDERED), seed)[
            :sample
        ].tolist()
    checked = np.array([row for row in rows if row in states], np.int64)
    truth = (
        dict(zip(checked.tolist(), latest.stored(column).values(checked), strict=True))
        if len(checked)
        else {}
    )
    history = {each.id: each for each in correction_history(store.layout, latest.table)} if truth else {}
    answers = _answers(store, instance, column, latest, checked, history)
    agrees = _agreement(answers, truth)
    counted = list(agrees) if sample is None else unbroken_start(rows, agrees)
    agreed = sum(agrees[row] for row in counted)
    result = pd.DataFrame(
        {
            "row": np.array(rows, np.int64),
            "state": pd.Series([states.get(row, "unchecked") for row in rows], dtype=object),
            "verdict": _objects([truth.get(row) for row in rows]),
            "answer": _objects([answers.get(row) for row in rows]),
            "agrees": pd.array([agrees.get(row) for row in rows], dtype="boolean"),
        }
    )
    interval = statistics.interval(agreed, len(counted)) if sample is not None and counted else None
    result.attrs.update(instance_id=latest.info.id, agreed=agreed, total=len(counted), interval=interval)
    if interval and _is_skewed(instance, column, latest, counted, history):
        result.attrs.update(interval=None, skewed=True)
    if other:
        other.column_info(column)
        theirs = _agreement(_answers(store, other, column, latest, checked, history), truth)
        leads = [agrees[row] - theirs[row] for row in counted if row in theirs]
        wins, losses = leads.count(1), leads.count(-1)
        result.attrs.update(
            paired=len(leads), wins=wins, losses=losses, p_value=statistics.mcnemar(wins, losses)
        )
    saw([edge_to(latest, [column])], lambda: [rows, list(map(str, result["agrees"])), result.attrs])
    return result


def _is_skewed(
    instance: Instance, column: str, latest: Instance, rows: list[int], history: Mapping[str, Correction]
) -> bool:
    """Whether far fewer of these rows of `latest` were predicted in `instance` than of all its rows."""
    info = instance.column_info(column)
    if not info.predicted:
        return False
    own, builder = _rows_in(instance, latest, np.array(rows, np.int64)), instance.info.builder(info.builder)
    marks = map(as_mark, instance.stored(column).marks.at(own).values())
    count = sum(
        bool(prediction_under(builder, history[mark.note])) if mark.kind.holds else mark.state == "predicted"
        for mark in marks
    )
    return statistics.is_too_few(count, len(rows), info.predicted / instance.info.rows)


def _rows_in(instance: Instance, latest: Instance, rows: Rows) -> Rows:
    """Where some rows of `latest` are in `instance`, or -1."""
    return (
        rows
        if instance is latest
        else rows_with_keys(InstanceSource(instance), key_texts(InstanceSource(latest), rows))
    )


def _answers(
    store: Store,
    instance: Instance,
    column: str,
    latest: Instance,
    rows: Rows,
    history: Mapping[str, Correction],
) -> dict[int, Any]:
    """What the builder of `instance` gave for some rows of `latest`. One that it never saw is left out."""
    if not len(rows):
        return {}
    own = _rows_in(instance, latest, rows)
    present, marks = own[own >= 0], dict(instance.marks(column))
    cells = dict(zip(present.tolist(), instance.stored(column).values(present), strict=True))
    marks = {row: marks[row] for row in cells if row in marks}
    cells |= {row: Failure(mark.note) for row, mark in marks.items() if mark.state == "failed"}
    held = {row: history[mark.note] for row, mark in marks.items() if mark.kind.holds}
    cells |= computed_cells(store, instance, column, held)
    pairs = zip(rows.tolist(), own.tolist(), strict=True)
    return {row: cells[at] for row, at in pairs if at >= 0 and cells[at] is not NOT_COMPUTED}


def _agreement(answers: Mapping[int, Any], truth: Mapping[int, Any]) -> dict[int, bool]:
    return {
        row: not isinstance(got, Failure) and bool(same_cell(got, truth[row]) or same_number(got, truth[row]))
        for row, got in answers.items()
    }


def _objects(values: Sequence[Any]) -> pd.Series:
    plain = (None if isinstance(each, Failure) else named(each) for each in values)
    return pd.Series(np.fromiter(plain, object, len(values)), dtype=object)
