import json

import numpy as np
import pandas as pd
import pytest
from model_server import ModelServer
from scipy import stats

from tablevault import ArgumentError, NotFoundError, TableReferenceError, TableVaultWarning, llm
from tablevault.values import statistics

GOLD = "<<docs.gold[self.key]>>"


def test_a_sample_is_paid_for_once_and_holds_every_smaller_one(tv, build, calls):
    build("base", 50, execute=False)
    small, large = tv.preview("labels", sample=10), tv.preview("labels", sample=30)
    assert list(large.id[:10]) == list(small.id) and set(large["size"]) == {"big", "small"}
    assert tv.score("labels", gold=GOLD, sample=30).computed == 0
    assert sorted(calls.take()) == sorted(large.id)
    assert tv.get_process(tv.execute_instance("labels")).computed == 70
    assert list(tv.preview("labels", sample=10, seed=1).id) != list(small.id)

    tv.ingest("docs", pd.DataFrame({"id": range(150), "n": range(150)})[::-1], primary_key="id")
    assert [key for key in tv.preview("labels", sample=150).id if key < 100][:30] == list(large.id)


def test_the_figures_and_the_report(tv, build):
    build("low", 30, execute=False)
    build("high", 52, broken=7, execute=False)
    score = tv.score("labels", "high", gold=GOLD, against="low")
    assert (score.agreed, score.total, score.wins, score.losses) == (97, 100, 20, 3)
    assert score.interval == pytest.approx(tuple(stats.binomtest(97, 100).proportion_ci()))
    assert score.p_value == pytest.approx(stats.binomtest(3, 23).pvalue)
    assert score.confusion == {"small": {"small": 49, None: 1}, "big": {"big": 48, "small": 2}}
    assert score.labels["big"] == {"precision": 1, "recall": 0.96, "count": 50}
    for words in (
        "95% interval",
        "high is better",
        "1 failed cell counted as wrong",
        "big taken for small (2)",
    ):
        assert words in repr(score)
    assert json.loads(json.dumps(score.to_dict()))["wins"] == 20

    build("near", 51, execute=False)
    assert "could be chance" in repr(tv.score("labels", "near", gold=GOLD, against="high"))


def test_corrections_do_not_improve_a_score(tv, build):
    build("base", 52)
    tv.correct("labels", 50, "size", "big")
    assert tv.score("labels", gold=GOLD).agreed == 98


def test_missing_and_misspelt_gold_labels_are_reported(tv, build):
    gold = pd.DataFrame({"id": range(5), "label": ["small", " Small", None, "", "tiny"]})
    tv.ingest("gold", gold, primary_key="id")
    with ModelServer(lambda request: "small") as server:
        ask = llm(
            "<<docs.n[self.key]>>", model="openai/gpt-4o-mini", base_url=server.url, choices=["big", "small"]
        )
        tv.build("labels", rows="docs", columns={"size": ask}, execute=False)
        with pytest.warns(TableVaultWarning) as said:
            score = tv.score("labels", gold="<<gold.label[self.key]>>")
        assert len(server.requests) == 3
    assert (score.agreed, score.total, score.left_out) == (2, 3, 97)
    assert ["only in case" in str(each.message) for each in said] == [True, False]
    assert "tiny" in repr(score) and "97 rows with no gold label" in repr(score)
    assert score.cost_per_1000 == pytest.approx(score.cost / 3 * 1000) and score.cost > 0
    assert score.table_cost == pytest.approx(score.cost / 3 * 100)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"gold": "gold"}, ArgumentError, "reference to one cell"),
        ({"gold": "<<docs.glod[self.key]>>"}, TableReferenceError, "glod"),
        ({"gold": {"szie": GOLD}}, ArgumentError, "szie"),
        ({"gold": GOLD, "sample": 0.1}, ArgumentError, "whole number"),
        ({"gold": GOLD, "against": "nothing"}, NotFoundError, "nothing"),
    ],
)
def test_a_slip_costs_nothing(tv, build, calls, arguments, error, words):
    build("base", 50, execute=False)
    with pytest.raises(error, match=words):
        tv.score("labels", **arguments)
    assert calls.take() == []


def test_only_a_checked_sample_gives_an_interval(tv, build):
    build("base", 50)
    keys = list(tv.preview("labels", sample=30).id)
    tv.confirm("labels", keys[25], "size")
    assert tv.score("labels").interval is None and "picked by hand" in repr(tv.score("labels"))
    tv.confirm("labels", keys[1:20], "size")
    tv.correct("labels", keys[0], "size", "other")
    score = tv.score("labels", sample=30)
    assert (score.agreed, score.total) == (19, 20) and score.interval == statistics.interval(19, 20)
    assert "first 20 rows" in repr(score)


@pytest.mark.parametrize("trials", [1, 7, 200, 20_000])
def test_the_statistics_equal_scipys(trials):
    for count in {0, 1, trials // 3, trials // 2, trials - 1, trials}:
        test = stats.binomtest(count, trials)
        assert statistics.interval(count, trials) == pytest.approx(tuple(test.proportion_ci()), abs=1e-8)
        assert statistics.mcnemar(count, trials - count) == pytest.approx(test.pvalue, rel=1e-6)


@pytest.mark.parametrize(("trials", "share"), [(20, 0.5), (50, 0.98), (200, 0.8)])
def test_the_intervals_cover_the_truth(trials, share):
    counts, times = np.unique(np.random.default_rng(1).binomial(trials, share, 20_000), return_counts=True)
    covers = [
        low <= share <= high for low, high in (statistics.interval(int(each), trials) for each in counts)
    ]
    assert 0.95 <= times[covers].sum() / 20_000 < 0.99
