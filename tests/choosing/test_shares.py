from datetime import date

import numpy as np
import pandas as pd
import pytest

from tablevault.values import statistics

GOLD = "<<docs.gold[self.key]>>"


def estimate(said, others, right, wrong, missed, rest):
    """From how many rows got the label and how many did not, and the sample's four counts."""
    return statistics.stratified([(said, right + wrong, right, 1), (others, missed + rest, missed, 0)])


def simulate(share, accuracy, sample, rows=20_000):
    """The interval's coverage, and its mean width over that of the sample alone."""
    parts = [share * accuracy, (1 - share) * (1 - accuracy), share * (1 - accuracy), (1 - share) * accuracy]
    table = np.rint(np.array(parts) * rows).astype(int)
    samples = np.random.default_rng(0).multivariate_hypergeometric(table, sample, 2000).tolist()
    _, low, high = np.array([estimate(table[:2].sum(), table[2:].sum(), *each) for each in samples]).T
    alone = np.diff([statistics.interval(each[0] + each[2], sample) for each in samples]).mean()
    true = (table[0] + table[2]) / table.sum()
    return ((low <= true) & (true <= high)).mean(), (high - low).mean() / alone


@pytest.mark.parametrize("share", [0.02, 0.1, 0.3, 0.5])
@pytest.mark.parametrize("accuracy", [0.6, 0.95, 0.995])
@pytest.mark.parametrize(("sample", "rows"), [(30, 20_000), (100, 20_000), (100, 200)])
def test_coverage(share, accuracy, sample, rows):
    assert simulate(share, accuracy, sample, rows)[0] >= 0.94


@pytest.mark.parametrize(("share", "sample"), [(0.3, 100), (0.5, 100), (0.3, 300)])
def test_a_good_model_narrows_the_interval(share, sample):
    assert simulate(share, 0.95, sample)[1] <= 0.6


@pytest.mark.parametrize(
    ("counts", "theirs"),
    [
        ((3300, 6700, 58, 8, 4, 130), (0.31, 0.2766975, 0.3433025)),
        ((5000, 5000, 140, 15, 9, 136), (0.48266436, 0.45093839, 0.51439034)),
        ((1200, 8800, 40, 22, 11, 427), (0.09944904, 0.07948174, 0.11941634)),
    ],
)
def test_against_ppi_python(counts, theirs):
    """The figures are those of ppi_mean_pointestimate and ppi_mean_ci, in ppi-python 0.2.3."""
    share, *ends = estimate(*counts)
    assert share == pytest.approx(theirs[0], abs=0.001) and ends == pytest.approx(theirs[1:], abs=0.01)


def test_the_sample_corrects_the_models_share(tv, build):
    build("base", 30)
    score = tv.score("labels", gold=GOLD, sample=50)
    big = score.shares["big"]
    assert big["model"] == 0.7 and big["interval"][0] < 0.5 < big["interval"][1] < 0.7
    assert big["share"] + score.shares["small"]["share"] == pytest.approx(1)
    assert f"Share of big: {big['share']:.1%} (" in repr(score) and "the model says 70.0%" in repr(score)
    assert score.to_dict()["shares"]["big"]["interval"] == list(big["interval"])
    assert tv.score("labels", gold=GOLD).shares["big"]["interval"] == pytest.approx((0.5, 0.5))


def test_a_draft_with_no_other_answers_has_the_samples_own_share(tv, build):
    build("base", 30, execute=False)
    score = tv.score("labels", gold=GOLD, sample=20)
    assert score.shares["big"]["share"] == score.labels["big"]["count"] / 20
    assert score.shares["big"]["model"] is None and "by the sample alone" in repr(score)


def test_verdicts_give_shares_only_in_the_samples_order(tv, build):
    build("base", 30)
    tv.correct("labels", 31, "size", "small", reason="read it")
    assert tv.score("labels").shares["big"] == {"share": None, "interval": None, "model": 0.7}
    assert "Share of" not in repr(tv.score("labels"))
    keys = tv.preview("labels", sample=12).id
    for key in keys[keys.between(30, 49)]:
        tv.correct("labels", key, "size", "small", reason="read it")
    tv.confirm("labels", list(keys[~keys.between(30, 49)]), "size")
    shares = tv.get_verdicts("labels", "size", sample=12).attrs["shares"]
    assert shares == tv.score("labels", sample=12).shares and shares["big"]["model"] == 0.7
    aside = tv.get_verdicts("labels", "size", sample=13, set_aside=[tv.preview("labels", sample=13).id[12]])
    assert aside.attrs["shares"]["big"]["interval"][0] < shares["big"]["interval"][0]


def test_free_text_has_no_shares(tv, build):
    tv.build("names", rows="docs", columns={"name": lambda n: f"number {n}"})
    assert tv.score("names", gold=GOLD, sample=10).shares == {}


@pytest.mark.parametrize(
    "pair", [(True, False), (1.5, 2.0), (date(2020, 1, 1), date(2021, 1, 1)), ("a", None)]
)
def test_labels_of_other_types(tv, build, pair):
    tv.ingest(
        "due", pd.DataFrame({"id": range(100), "value": [pair[0]] * 25 + [pair[1]] * 75}), primary_key="id"
    )
    tv.build("copies", rows="due", columns={"copy": "{value}"})
    shares = tv.score("copies", gold="{value}", sample=40).shares.values()
    assert [each["share"] for each in shares if each["model"] == 0.25] == [0.25]
