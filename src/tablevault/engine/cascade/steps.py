"""Decide which rows to ask next, from a state that is kept between steps and runs."""

from hashlib import blake2b

import msgspec
import numpy as np

from tablevault.builders.spec import CascadeOptions
from tablevault.engine.cascade import walk
from tablevault.engine.cascade.classifier import Training, load_libraries, predict_rows, round_size
from tablevault.engine.cascade.table import UNKNOWN, Ids, Positions, Table, draws, row_ids
from tablevault.engine.cascade.walk import Walk, choose_tolerance, error_budget, table_tolerance, within
from tablevault.values.records import Record

_LEAST_GAIN = 50
"""Rows go straight to the model if a perfect classifier would be expected to avoid fewer calls than this."""
_MOST_GROWTH = 4
"""The walks start afresh once the table is this many times as large, since a lower rate then suffices."""
_MOST_TURNOVER = 1.25
"""And once they have seen this many times its rows, since the disagreements of lost rows still count."""
_RESERVE = 4
"""With tolerance for n more disagreements, a later walk plans for n / (n + this) of them."""


class State(Record, frozen=True, eq=False):
    """It belongs to one prompt, model, list of choices and kind of vector. For another, start a new one."""

    training: Training = msgspec.field(default_factory=Training)
    walks: tuple[Walk, ...] = ()
    """A row is in two of them only after a merge. The first that predicts it holds."""
    walks_started: int = 0
    rows_seen: int = 0
    """The table's rows at the first of the walks, and all that have been added since."""
    bought: Ids = msgspec.field(default_factory=row_ids)
    """The rows that finished trainings asked for, and those that trained the walks of an earlier sequence."""
    too_few: Ids = msgspec.field(default_factory=row_ids)
    """The rows that were sent to the model because they were too few, or too unsure, for a walk."""
    failed: Ids = msgspec.field(default_factory=row_ids)
    """The rows whose calls have failed. They are asked again, and never predicted."""

    @property
    def named_rows(self) -> Ids:
        """Every row that it holds something of. Some come twice."""
        walked = (ids for each in self.walks for ids in (each.ids, each.trained_on))
        return np.concatenate([self.training.trained_on, self.bought, self.too_few, self.failed, *walked])


def advance(state: State, table: Table, options: CascadeOptions) -> tuple[State, Positions]:
    """The next state, and the rows to ask in any order. Call it again with their answers until none is left.

    If the state is not the object that was given, store it durably **before asking any row**, and
    give it to every later run, also after one that failed or was cancelled. Starting afresh instead would
    take the audits so far as free answers, and reset their count.

    Equal arguments give equal steps. No row with an answer, a correction or a failure is asked.
    """
    state = up_to_date(state, table, options)
    if len(failed := np.union1d(state.failed, table.ids[table.failed])) > len(state.failed):
        state = state.but(failed=failed)
    while True:
        for ids in _promised(state):
            if len(rows := table.still_open(ids)):
                return state, rows
        if not len(rows := _new_rows(state, table)):
            return _end_training(state), rows
        if not state.training.rounds:
            state = state.but(rows_seen=state.rows_seen + len(rows))
        if _go_to_model(state, table, options, len(rows)):
            state = state.but(too_few=np.union1d(state.too_few, table.ids[rows]))
        else:
            state = _train_or_walk(state, table, options, rows)


def call_range(state: State, table: Table, options: CascadeOptions) -> tuple[int, int]:
    """The fewest and the most rows that can be asked before the cascade is done, whatever the answers.

    It needs no vectors and no extra.
    """
    state = up_to_date(state, table, options)
    certain = {row for ids in _promised(state, hopeful=True) for row in table.still_open(ids).tolist()}
    possible = {row for ids in _promised(state) for row in table.still_open(ids).tolist()}
    new = len(set(_new_rows(state, table).tolist()) - possible)
    if possible or state.training.rounds:  # the answers to come may make more training needless
        least = 0
    elif _go_to_model(state, table, options, new):
        least = new
    else:
        least = state.training.least_rounds(table, new) * round_size(new)
    return len(certain) + least, len(possible) + new


def joined(state: State, other: State) -> State:
    """With the walks that another vault added to the same first walk."""
    salts = [each.salt for each in state.walks]
    if salts and other.walks and other.walks[0].salt != salts[0]:
        return state
    added = [each for each in other.walks if each.salt not in salts]
    return state.but(walks=(*state.walks, *added), walks_started=state.walks_started + len(added))


def up_to_date(state: State, table: Table, options: CascadeOptions) -> State:
    """Count the audits that have been answered, and cut the walks to the table's tolerance."""
    if not state.walks:
        return state
    if _starts_afresh(state, table, options):
        return state.but(walks=(), bought=np.union1d(state.bought, state.training.trained_on))
    rate = state.walks[0].rate  # release 0.2.0 gave each walk a rate, and a risk, of its own
    answered = [each.with_answers(table) for each in state.walks if each.rate == rate]
    walks = tuple(within(answered, table_tolerance(rate, len(table.ids), options)))
    return state if walks == state.walks else state.but(walks=walks)


def _starts_afresh(state: State, table: Table, options: CascadeOptions) -> bool:
    """This must never depend on what the audits found, or unlucky draws would be replaced by lucky ones."""
    first, rows = state.walks[0], len(table.ids)
    uncounted = 0 if state.training.rounds else len(_new_rows(state, table))
    is_stricter = options.agreement > first.agreement or options.confidence > first.confidence
    has_grown = error_budget(first.agreement, rows) > _MOST_GROWTH * first.budget
    return is_stricter or has_grown or state.rows_seen + uncounted > _MOST_TURNOVER * rows


def _promised(state: State, *, hopeful: bool = False) -> list[Ids]:
    """The rows that the state sends to the model. Where a walk stops is known once its audits are in."""
    audits = [each.ids[each.audits] for each in state.walks]
    after_stops = [each.ids[each.stop(hopeful=hopeful) :] for each in state.walks]
    last_round = [each.ids for each in state.training.rounds[-1:]]
    return [*audits, *after_stops, *last_round, state.too_few, state.failed]


def _new_rows(state: State, table: Table) -> Positions:
    is_new = table.is_open.copy()
    for ids in (state.too_few, state.failed, *(each.ids for each in state.walks)):
        is_new[table.present(ids)] = False
    return table.where(is_new)


def _tolerance_left(state: State, table: Table, options: CascadeOptions) -> int:
    """For a walk after the state's. It is negative if there can be none."""
    spent = sum(each.disagreements for each in state.walks)
    return table_tolerance(state.walks[0].rate, len(table.ids), options) - spent


def _go_to_model(state: State, table: Table, options: CascadeOptions, rows: int) -> bool:
    """Whether so many new rows are to be asked, with no walk."""
    if not state.walks:
        budget = error_budget(options.agreement, len(table.ids))
        rate = walk.audit_rate(budget, min(walk.TOLERANCES), options.confidence)
    elif _tolerance_left(state, table, options) < 0:
        return True
    else:
        rate = state.walks[0].rate
    walked = rows - state.training.least_rounds(table, rows) * round_size(rows)
    return not state.training.rounds and walked * (1 - rate) < _LEAST_GAIN


def _train_or_walk(state: State, table: Table, options: CascadeOptions, rows: Positions) -> State:
    load_libraries()
    training, ids = state.training, table.ids[rows]
    total = len(np.union1d(rows, table.present(training.bought)))
    is_training = bool(training.rounds) or training.can_improve(table, total)
    if training.rounds:
        training = training.with_trial(table).refitted(table)
    elif is_training and training.can_predict(table, total):
        training = training.refitted(table)

    if training.classifier is None:
        size = len(rows) if training.is_spent(total) else round_size(total)
        return state.but(training=training.with_round(ids, None, size, options.seed))

    predictions = predict_rows(training.classifier, table, rows)
    order = np.argsort(-predictions.margins, kind="stable")
    errors = np.cumsum(training.forecast(predictions.margins)[order])
    budget = error_budget(options.agreement, len(table.ids))
    if state.walks:
        rate, tolerance = state.walks[0].rate, _tolerance_left(state, table, options)
        passable = (tolerance + 1) ** 2 / (tolerance + 1 + _RESERVE) / rate
    else:
        tolerance = choose_tolerance(budget, options.confidence, errors)
        rate = walk.audit_rate(budget, tolerance, options.confidence)
        passable = walk.passable_errors(budget, options.confidence)
    is_enough = bool(training.trials) and errors[-1] <= passable
    if is_training and not is_enough and not training.is_spent(total):
        training = training.with_round(ids, predictions, round_size(total), options.seed)
        return state.but(training=training)

    if state.walks:  # the tolerance saves more calls on the surer rows of later appends
        order, unsure = np.split(order, [max(1, int(np.searchsorted(errors, passable)))])
        state = state.but(too_few=np.union1d(state.too_few, ids[unsure]))
    else:
        state = state.but(rows_seen=len(table.ids))
    # With the rows in it, a salt never serves again once one of its audits has been answered.
    seed = b"walk %d %d " % (options.seed, state.walks_started)
    salt = blake2b(seed + ids.tobytes(), digest_size=16).digest()
    audits = np.flatnonzero(draws(salt, ids[order]) < rate).astype(np.int64)
    started = Walk(
        ids=ids[order],
        predicted=predictions.labels[order],
        confidences=predictions.confidences[order],
        trained_on=training.trained_on,
        agreement=options.agreement,
        confidence=options.confidence,
        budget=budget,
        tolerance=tolerance,
        rate=rate,
        salt=salt,
        audits=audits,
        answers=np.full(len(audits), UNKNOWN, np.int32),
    )
    state = state.but(training=training, walks=(*state.walks, started), walks_started=state.walks_started + 1)
    return _end_training(state)


def _end_training(state: State) -> State:
    if not state.training.rounds:
        return state
    bought = np.union1d(state.bought, state.training.bought)
    return state.but(training=state.training.but(rounds=()), bought=bought)
