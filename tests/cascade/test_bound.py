"""The bound's arithmetic, and simulations of the walk with classifiers that do their worst."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from tablevault.engine.cascade import walk as walks
from tablevault.engine.cascade.classifier import Predictions
from tablevault.engine.cascade.table import UNKNOWN, Settings, Table, no_ids
from tablevault.engine.cascade.walk import audit_rate, choose_tolerance, error_budget

ROWS, BUDGET, TOLERANCE, RUNS = 120, 20, 3, 1000
IDS = Table([b"%d" % row for row in range(ROWS)], 2, None).ids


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
    assert choose_tolerance(500, 0.95, np.full(10_000, 0.04)) >= 20


def misses(is_wrong, confidence=0.95, failing=False):
    """In how many runs the budget is broken. The classifier is sure of every row, and forecasts no error."""
    margins = np.linspace(30, 20, ROWS, dtype=np.float32)
    predictions = Predictions(np.zeros(ROWS, np.int32), np.ones(ROWS, np.float32), margins)
    settings, draw, missed = Settings(0.9, confidence), np.random.default_rng(0), 0
    for _ in range(RUNS):
        truth = is_wrong(draw).astype(np.int32)
        walk = walks.start_walk(
            IDS,
            predictions,
            np.zeros(ROWS),
            trained_on=no_ids(),
            budget=BUDGET,
            settings=settings,
            salt=draw.bytes(16),
        )
        answers = truth[walk.audits]
        walk = replace(walk, answers=np.where(answers == 1, UNKNOWN, answers) if failing else answers)
        missed += truth[walk.kept()].sum() > BUDGET
    return missed


def useless(draw):
    return draw.random(ROWS) < 0.5


def always_wrong(draw):
    return np.ones(ROWS, bool)


def wrong_just_too_often(draw):
    return np.arange(ROWS) < BUDGET + 1 + TOLERANCE


def most_misses(risk):
    """The bound is tight, so a count of misses may pass `risk * RUNS` by its sampling error."""
    return stats.binom.ppf(0.99, RUNS, risk)


@pytest.fixture(autouse=True)
def _quick_choice(monkeypatch):
    monkeypatch.setattr(walks, "choose_tolerance", lambda *_: TOLERANCE)


@pytest.mark.parametrize("classifier", [useless, always_wrong, wrong_just_too_often])
def test_the_miss_rate_is_within_the_risk_whatever_the_classifier(classifier):
    assert misses(classifier) <= most_misses(0.05)


def test_the_miss_rate_follows_the_confidence():
    assert most_misses(0.05) < misses(always_wrong, confidence=0.8) <= most_misses(0.2)


def test_the_bound_holds_when_just_the_calls_that_would_disagree_fail():
    assert misses(useless, failing=True) <= most_misses(0.05)


@pytest.mark.parametrize("classifier", [useless, always_wrong])
def test_the_simulation_catches_a_walk_that_audits_too_little(classifier, monkeypatch):
    monkeypatch.setattr(walks, "audit_rate", lambda *given: 0.8 * audit_rate(*given))
    assert misses(classifier) > most_misses(0.05)


@pytest.mark.parametrize("confidence", [0.8, 0.95])
def test_the_exact_chance_of_a_miss_is_the_risk(confidence):
    """An always wrong classifier passes a negative binomial number of rows before the walk stops."""
    walk = walks.start_walk(
        IDS,
        Predictions(np.zeros(ROWS, np.int32), np.ones(ROWS, np.float32), np.ones(ROWS, np.float32)),
        np.zeros(ROWS),
        trained_on=no_ids(),
        budget=BUDGET,
        settings=Settings(0.9, confidence),
        salt=b"salt",
    )
    last = walk.audits[walk.tolerance]
    assert len(replace(walk, answers=np.ones_like(walk.answers)).kept()) == last - walk.tolerance
    assert stats.nbinom.sf(BUDGET, walk.tolerance + 1, walk.rate) == pytest.approx(1 - confidence)
