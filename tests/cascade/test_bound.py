"""The bound's arithmetic, and simulations of the walks with classifiers that do their worst."""

import numpy as np
import pytest
from scipy import stats

from tablevault.builders.spec import CascadeOptions
from tablevault.engine.cascade import steps
from tablevault.engine.cascade.classifier import Classifier, Training, Trial
from tablevault.engine.cascade.steps import State, advance
from tablevault.engine.cascade.table import UNKNOWN, Table, draws, row_ids
from tablevault.engine.cascade.walk import (
    audit_rate,
    choose_tolerance,
    error_budget,
    standing,
    table_tolerance,
)

TOLERANCE, RUNS = 3, 300
IDS = row_ids(b"%d" % row for row in range(600))
HISTORIES = {
    "one build": [range(200)],
    "appends": [range(200), range(330), range(460), range(600)],
    "removals": [range(250), range(205)],
    "edits": [range(400), range(90, 490)],
    "appends, then removals": [range(250), range(400), range(40, 380), range(40, 200)],
}
"""The rows of each instance. To a cascade, an edit removes one row and adds another."""


@pytest.mark.parametrize(
    ("budget", "tolerance", "rate"), [(50, 7, 0.21477), (654, 26, 0.05258), (5000, 71, 0.01703)]
)
def test_the_audit_rate_has_its_known_values(budget, tolerance, rate):
    assert audit_rate(budget, tolerance, 0.95) == pytest.approx(rate, abs=5e-6)


@pytest.mark.parametrize(
    ("budget", "tolerance", "confidence"), [(0, 2, 0.95), (3, 50, 0.5), (10**6, 8, 0.999)]
)
def test_the_audit_rate_is_a_quantile_of_the_beta_distribution(budget, tolerance, confidence):
    wanted = stats.beta.ppf(confidence, tolerance + 1, budget + 1)
    assert audit_rate(budget, tolerance, confidence) == pytest.approx(wanted, rel=1e-6)


def test_the_budget_is_rounded_down_without_floating_point_error():
    cases = [(0.9, 1000), (0.95, 13_083), (0.95, 19), (0.95, 20)]
    assert [error_budget(*case) for case in cases] == [100, 654, 0, 1]


def test_more_disagreements_are_tolerated_when_more_errors_are_forecast():
    assert choose_tolerance(500, 0.95, np.zeros(10_000)) == 2
    assert choose_tolerance(500, 0.95, np.cumsum(np.full(10_000, 0.04))) >= 20


@pytest.mark.parametrize("rows", [200, 1000, 13_083])
@pytest.mark.parametrize("confidence", [0.8, 0.95])
def test_the_tolerance_is_the_most_whose_exact_chance_of_a_miss_is_within_the_risk(rows, confidence):
    """An always wrong classifier passes a negative binomial number of rows before the walks stop."""
    rate, options = (
        audit_rate(20, TOLERANCE, confidence),
        CascadeOptions(agreement=0.9, confidence=confidence),
    )
    tolerance = table_tolerance(rate, rows, options)
    within, beyond = stats.nbinom.sf(rows // 10, [tolerance + 1, tolerance + 2], rate)
    assert within <= 1 - confidence + 1e-9 < beyond
    assert rows > 200 or (tolerance, within) == (TOLERANCE, pytest.approx(1 - confidence))


@pytest.fixture
def misses(monkeypatch):
    """Counts the runs in which an instance has too many wrong cells, and gives the worst instance's count.

    The real steps run, with a trained classifier that says 0 for every row and forecasts no error.
    """
    monkeypatch.setattr(steps, "choose_tolerance", lambda *_: TOLERANCE)
    monkeypatch.setattr(Training, "can_improve", lambda *_: False)
    monkeypatch.setattr(Training, "forecast", lambda _, margins: np.zeros(len(margins)))
    classifier = Classifier(np.zeros(1, np.int32), np.zeros((1, 2), np.float32))
    training = Training(classifier, trials=(Trial(np.ones(1), np.zeros(1, bool)),))

    def vectors(rows):
        return np.ones((len(rows), 1), np.float32)

    def run(history, is_wrong, options, failing):
        state, answered, failed = (
            State(training),
            np.full(len(IDS), UNKNOWN, np.int32),
            np.zeros(len(IDS), bool),
        )
        for rows in map(np.array, history):
            while True:
                table = Table(
                    IDS[rows], vectors, answered[rows], answered[rows], list(np.flatnonzero(failed[rows]))
                )
                state, asked = advance(state, table, options)
                if not len(asked := rows[asked]):
                    break
                failed[asked] = is_wrong[asked] & failing
                answered[asked] = np.where(failed[asked], UNKNOWN, is_wrong[asked])
            kept = (rows[table.find(walk.ids[places])] for walk, places in standing(state.walks, table))
            yield sum(is_wrong[each].sum() for each in kept) > len(rows) // 10

    def count(history, share_wrong, confidence=0.95, failing=False):
        draw, missed, last = np.random.default_rng(0), 0, np.array(HISTORIES[history][-1])
        for seed in range(RUNS):
            options = CascadeOptions(agreement=0.9, confidence=confidence, seed=seed)
            is_wrong = np.zeros(len(IDS), bool)  # at worst, only right predictions are removed
            is_wrong[last] = draw.random(len(last)) < share_wrong
            missed += np.array(list(run(HISTORIES[history], is_wrong, options, failing)))
        return missed.max()

    return count


def most_misses(risk):
    """The bound is tight, so a count of misses may pass `risk * RUNS` by its sampling error."""
    return stats.binom.ppf(0.999, RUNS, risk)


@pytest.mark.parametrize("share_wrong", [0.5, 1])
def test_the_miss_rate_is_within_the_risk_whatever_the_classifier(misses, share_wrong):
    assert misses("one build", share_wrong) <= most_misses(0.05)


@pytest.mark.parametrize("history", ["appends", "removals", "edits", "appends, then removals"])
def test_each_instance_keeps_the_confidence_whatever_came_before(misses, history):
    assert 0 < misses(history, 0.4) <= most_misses(0.05)


def test_the_miss_rate_follows_the_confidence(misses):
    assert most_misses(0.05) < misses("one build", 1, confidence=0.8) <= most_misses(0.2)


def test_the_bound_holds_when_just_the_calls_that_would_disagree_fail(misses):
    assert misses("one build", 0.5, failing=True) <= most_misses(0.05)


def test_the_simulation_catches_a_walk_that_audits_too_little(misses, monkeypatch):
    monkeypatch.setattr(steps, "draws", lambda *given: draws(*given) / 0.75)
    assert misses("one build", 0.5) > most_misses(0.05)


def test_the_simulation_catches_walks_that_are_not_cut_when_rows_are_removed(misses, monkeypatch):
    monkeypatch.setattr(steps, "within", lambda walks, _: walks)
    assert misses("removals", 0.4) > most_misses(0.05)
