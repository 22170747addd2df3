import pytest
from support import module, write_docs

from tablevault import call


def test_verdicts_on_the_sample_give_the_figures_of_a_score_with_no_call(tv, build, calls):
    build("base", 70)
    order = tv.preview("labels", sample=30)["id"].tolist()
    for key in [*order[:20], order[25]]:
        if 50 <= key < 70:
            tv.correct("labels", key, "size", "big")
        else:
            tv.confirm("labels", key, "size")
    logged, _ = len(tv.get_log()), calls.take()
    found = tv.get_verdicts("labels", "size", sample=30)
    assert (calls.take(), len(tv.get_log())) == ([], logged)
    assert found["row"].tolist() == order
    assert (found["state"] == "unchecked").tolist() == [at >= 20 and at != 25 for at in range(30)]
    score = tv.score("labels", sample=30)
    assert 0 < score.agreed < score.total == 20
    assert [found.attrs[name] for name in ("agreed", "total", "interval")] == [
        score.agreed,
        20,
        score.interval,
    ]
    assert tv.get_verdicts("labels", "size").attrs["interval"] is None


def test_two_instances_are_paired_on_their_own_answers(tv, build):
    build("old", 52)
    tv.correct("labels", 10, "size", "checked before the new prompt ran")
    build("new", 49, broken=51, on_error="continue")
    tv.promote("labels", "new")
    old, *_, new = tv.get_table_instances("labels")
    tv.confirm("labels", [50, 60], "size")
    tv.correct("labels", 49, "size", "small")
    tv.correct("labels", 51, "size", "big")
    found = tv.get_verdicts("labels", "size", new, against=old)
    assert found["answer"].tolist() == [None, "big", "big", None, "big"]
    assert found["agrees"].isna().tolist() == [True, False, False, False, False]
    assert [found.attrs[name] for name in ("paired", "wins", "losses", "p_value")] == [4, 1, 1, 1]


def test_the_cost_behind_a_column_counts_reused_calls(tv):
    write_docs(tv, 4)
    module(tv, "import tablevault\ndef ask(text, price):\n    tablevault.report_usage(cost=price)\n")
    for version, price in (("one", 1), ("two", 2)):
        prices = {"kept": 5, "tried": price}
        columns = {
            name: call("work.ask", text="<<docs.text[self.key]>>", price=prices[name]) for name in prices
        }
        run = tv.build("t", rows="docs", columns=columns, version=version)
    costs = tv.get_costs("t", tv.get_process(run).instance_id).set_index("builder").loc[["kept", "tried"]]
    assert (tv.get_process(run).cost, costs["calls"].tolist()) == (8, [4, 4])
    assert costs["cost"].tolist() == pytest.approx([20, 8])
