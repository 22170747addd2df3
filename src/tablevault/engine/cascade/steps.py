"""Decide which rows to ask next, from a state that is kept between steps and runs as MessagePack."""

from dataclasses import dataclass, field, replace
from hashlib import blake2b
from typing import Any, Literal, TypeVar

import msgspec
import numpy as np

from tablevault.engine.cascade.classifier import Training, predict_rows, require_extra, round_size
from tablevault.engine.cascade.result import CascadeResult, guarantee, summarize
from tablevault.engine.cascade.table import UNKNOWN, Ids, Positions, Settings, Table, no_ids
from tablevault.engine.cascade.walk import (
    TOLERANCES,
    Walk,
    audit_rate,
    error_budget,
    passable_errors,
    standing,
    start_walk,
)
from tablevault.errors import FormatError

T = TypeVar("T", "State", Walk)
Purpose = Literal["training", "audit", "after_stop", "too_few", "retry"]

_LEAST_GAIN = 50
"""Rows go straight to the model if a perfect classifier would be expected to avoid fewer calls than this."""


@dataclass(frozen=True, eq=False)
class State:
    """It belongs to one prompt, model, list of choices and kind of vector. For another, start a new one."""

    training: Training = field(default_factory=Training)
    walks: tuple[Walk, ...] = ()
    """A row is in two of them only after a merge. The first that predicts it holds."""
    walks_started: int = 0
    terms: tuple[float, float] = (0.0, 0.0)
    """The agreement and the confidence that were last asked for."""
    bought: Ids = field(default_factory=no_ids)
    """The rows that finished trainings asked for."""
    too_few: Ids = field(default_factory=no_ids)
    """The rows that were sent to the model because they were too few to gain from a walk."""
    failed: Ids = field(default_factory=no_ids)
    """The rows whose calls have failed. They are asked again, and never predicted."""

    @property
    def named_rows(self) -> Ids:
        """Every row that it holds something of. Some come twice."""
        walked = (ids for walk in self.walks for ids in (walk.ids, walk.trained_on))
        return np.concatenate([self.training.trained_on, self.bought, self.too_few, self.failed, *walked])

    def result(self, table: Table, settings: Settings) -> CascadeResult:
        return summarize(self.walks, np.setdiff1d(self.too_few, self.bought), table, settings)


def encode(record: State | Walk) -> bytes:
    return msgspec.msgpack.encode(record, enc_hook=_from_array)


def decode(data: bytes, kind: type[T]) -> T:
    """Raises `FormatError` if the bytes are not of that kind."""
    try:
        return msgspec.msgpack.decode(data, type=kind, dec_hook=_to_array)
    except msgspec.DecodeError as error:
        raise FormatError(f"the stored state of a cascade is damaged: {error}") from None


def _from_array(array: Any) -> tuple[str, tuple[int, ...], bytes]:
    return array.dtype.str, array.shape, array.tobytes()


def _to_array(_: type, stored: Any) -> Any:
    dtype, shape, data = stored
    return np.frombuffer(data, dtype).reshape(shape)


@dataclass(frozen=True, eq=False)
class Ask:
    state: State
    rows: Positions
    """Not empty. Ask any of them, in any order or all at once."""
    purpose: Purpose


@dataclass(frozen=True, eq=False)
class Done:
    state: State
    result: CascadeResult


def advance(state: State, table: Table, settings: Settings) -> Ask | Done:
    """The next step. Call it again, with the step's state and the new answers, until it is done.

    If the step's state is not the object that was given, store it durably **before asking any row**, and
    give it to every later run, also after one that failed or was cancelled. Starting afresh instead would
    take the audits so far as free answers, and reset their count.

    Equal arguments give equal steps. No row with an answer, a correction or a failure is asked.
    """
    state = _up_to_date(state, table, settings)
    if len(failed := np.union1d(state.failed, table.ids[list(table.failed)])) > len(state.failed):
        state = replace(state, failed=failed)
    while True:
        for purpose, ids in _promised(state):
            if len(rows := table.still_open(ids)):
                return Ask(state, rows, purpose)
        if not len(rows := _new_rows(state, table)):
            state = _end_training(state)
            return Done(state, state.result(table, settings))
        if not state.training.rounds and _are_too_few(state, table, settings, len(rows)):
            state = replace(state, too_few=np.union1d(state.too_few, table.ids[rows]))
        else:
            state = _train_or_walk(state, table, settings, rows)


def call_range(state: State, table: Table, settings: Settings) -> tuple[int, int]:
    """The fewest and the most rows that can be asked before the cascade is done, whatever the answers.

    It needs no vectors and no extra.
    """
    state = _up_to_date(state, table, settings)
    certain = {row for _, ids in _promised(state, hopeful=True) for row in table.still_open(ids).tolist()}
    possible = {row for _, ids in _promised(state) for row in table.still_open(ids).tolist()}
    new = len(set(_new_rows(state, table).tolist()) - possible)
    if possible or state.training.rounds:  # the answers to come may make more training needless
        least = 0
    elif _are_too_few(state, table, settings, new):
        least = new
    else:
        least = state.training.least_rounds(table, new) * round_size(new)
    return len(certain) + least, len(possible) + new


def so_far(state: State, table: Table, settings: Settings) -> CascadeResult:
    """The result with only the predictions that stand, whatever the open audits turn out to say."""
    return _up_to_date(state, table, settings).result(table, settings)


def joined(state: State, other: State, table: Table) -> State:
    """With those walks of a state from elsewhere that predict rows which are new to this one."""
    for walk in other.walks:
        if np.isin(table.present(walk.ids[walk.kept()]), _new_rows(state, table)).any():
            state = replace(state, walks=(*state.walks, walk), walks_started=state.walks_started + 1)
    return state


def _up_to_date(state: State, table: Table, settings: Settings) -> State:
    """Count the audits that have been answered. Drop all walks if more is asked than they promise.

    All, so that one new walk gives just what was asked, however many risks had added up.
    """
    walks = tuple(walk.with_answers(table) for walk in state.walks)
    is_raised = settings.agreement > state.terms[0] or settings.confidence > state.terms[1]
    if not all(walk.satisfies(settings) for walk in walks) or (
        is_raised and not guarantee(walks, table).meets(settings)
    ):
        walks = ()
    is_same = (walks, settings.terms) == (state.walks, state.terms)
    return state if is_same else replace(state, walks=walks, terms=settings.terms)


def _promised(state: State, *, hopeful: bool = False) -> list[tuple[Purpose, Ids]]:
    """The rows that the state sends to the model. Where a walk stops is known once its audits are in."""
    promised: list[tuple[Purpose, Ids]] = [("audit", walk.ids[walk.audits]) for walk in state.walks]
    for walk in state.walks:
        stop = walk.stop(walk.disagrees & (walk.answers != UNKNOWN) if hopeful else None)
        promised.append(("after_stop", walk.ids[stop:]))
    promised += [("training", each.ids) for each in state.training.rounds[-1:]]
    return [*promised, ("too_few", state.too_few), ("retry", state.failed)]


def _new_rows(state: State, table: Table) -> Positions:
    is_new = table.is_open.copy()
    for walk in state.walks:
        is_new[table.present(walk.ids)] = False
    return table.where(is_new)


def _budget(state: State, table: Table, settings: Settings, rows: int) -> int:
    """A walk has the whole table's budget if no other has predictions standing, and else its own rows'."""
    is_alone = not any(map(len, standing(state.walks, table)))
    return error_budget(settings.agreement, len(table.keys) if is_alone else rows)


def _are_too_few(state: State, table: Table, settings: Settings, rows: int) -> bool:
    walked = rows - state.training.least_rounds(table, rows) * round_size(rows)
    rate = audit_rate(_budget(state, table, settings, rows), min(TOLERANCES), settings.confidence)
    return walked * (1 - rate) < _LEAST_GAIN


def _train_or_walk(state: State, table: Table, settings: Settings, rows: Positions) -> State:
    require_extra()
    training, ids = state.training, table.ids[rows]
    total = len(np.union1d(rows, table.present(training.bought)))
    is_training = bool(training.rounds) or training.can_improve(table, total)
    if training.rounds:
        training = training.with_trial(table).refitted(table)
    elif is_training and training.can_predict(table, total):
        training = training.refitted(table)

    if training.classifier is None:
        size = len(rows) if training.is_spent(total) else round_size(total)
        return replace(state, training=training.with_round(ids, None, size, settings.seed))

    predictions = predict_rows(training.classifier, table, rows)
    chances, budget = training.forecast(predictions.margins), _budget(state, table, settings, total)
    is_enough = bool(training.trials) and chances.sum() <= passable_errors(budget, settings.confidence)
    if is_training and not is_enough and not training.is_spent(total):
        training = training.with_round(ids, predictions, round_size(total), settings.seed)
        return replace(state, training=training)

    # With the rows in it, a salt never serves again once one of its audits has been answered.
    seed = b"walk %d %d " % (settings.seed, state.walks_started)
    salt = blake2b(seed + ids.tobytes(), digest_size=16).digest()
    walk = start_walk(
        ids, predictions, chances, trained_on=training.trained_on, budget=budget, settings=settings, salt=salt
    )
    earlier = (each for each in state.walks if len(table.present(each.ids)))
    state = replace(state, training=training, walks=(*earlier, walk), walks_started=state.walks_started + 1)
    return _end_training(state)


def _end_training(state: State) -> State:
    if not state.training.rounds:
        return state
    bought = np.union1d(state.bought, state.training.bought)
    return replace(state, training=replace(state.training, rounds=()), bought=bought)
