"""The ledger, estimates and `max_cost`."""

import itertools
import threading

import pytest
from model_server import Error, Reply

from tablevault import BudgetError, ExecutionError, call, llm, report_usage

PER_TOKEN = {"input": 1e6, "output": 1e6}


def billed(lab):
    return sum(map(sum, lab.server.billed))


def test_each_attempt_is_on_record(both):
    answers = [
        Error(429, headers={"retry-after": "0"}),
        Reply("maybe", model="m-1"),
        Reply("yes", model="m-1"),
    ]
    both.docs(1)
    both.server.answer = lambda request: answers.pop(0)
    both.build(choices=["yes", "no"], price=PER_TOKEN)
    calls = both.ledger()
    assert calls["cost"].tolist() == [0, *map(sum, both.server.billed)]
    assert calls["error"].notna().tolist() == [True, True, False]
    assert calls["model"].tolist()[1:] == ["m-1", "m-1"]
    assert list(zip(calls["input_tokens"], calls["output_tokens"], strict=True))[1:] == both.server.billed
    for detail, request in zip(calls["detail"], both.server.requests, strict=True):
        assert (detail["request"], detail["prompt"]) == (request.body, "doc 0")
        assert detail["requested_model"] == both.fields["model"]
        assert detail["latency"] > 0
    assert "maybe" in str(calls["detail"][1]["reply"])


def test_the_ledger_counts_previewed_failed_and_stopped_runs(lab):
    lab.docs(12)
    lab.draft(price=PER_TOKEN, nthreads=1, choices=["yes"], retries=1)
    lab.tv.preview("out", rows=2)
    lab.server.answer = lambda request: "no" if request.prompt == "doc 4" else None
    with pytest.raises(ExecutionError):
        lab.tv.execute_instance("out")
    no_credit = Error(429, code="insufficient_quota")
    lab.server.answer = lambda request: no_credit if request.prompt == "doc 8" else None
    with pytest.raises(ExecutionError):
        lab.tv.execute_instance("out", process_id=(process_id := lab.tv.generate_process_id()))
    lab.tv.stop_process(process_id)
    lab.server.answer = lambda request: None
    lab.tv.execute_instance("out")
    assert len(lab.server.billed) == 14
    assert (len(lab.ledger()), lab.ledger()["cost"].sum()) == (len(lab.server.requests), billed(lab))


def test_list_prices_count_cached_tokens(both, provider):
    both.docs(1)
    both.server.answer = lambda request: Reply("", input_tokens=1000, cached_tokens=400, output_tokens=100)
    expected = {"openai": 600 * 0.15 + 400 * 0.075 + 100 * 0.6, "anthropic": 600 * 1 + 400 * 0.1 + 100 * 5}
    assert both.build().cost == pytest.approx(expected[provider] / 1e6)
    assert both.ledger()["input_tokens"].tolist() == [1000]


def test_an_unknown_cost_is_null_and_is_refused_under_a_cap(lab):
    lab.docs(2)
    with pytest.raises(BudgetError, match="price"):
        lab.build(model="openai/homemade", max_cost=1)
    assert not lab.server.requests
    assert lab.build(model="openai/homemade").cost is None
    assert lab.ledger()["cost"].isna().all()
    assert lab.build(model="openai/free", price={"input": 0, "output": 0}, max_cost=0).cost == 0


def own_model(text):
    report_usage(cost=10, input_tokens=1, output_tokens=1)
    return text


def test_a_functions_own_usage_joins_the_ledger(lab):
    lab.docs(2)
    columns = {"a": llm(**lab.fields, price=PER_TOKEN), "b": call(own_model, text="<<docs.text[self.key]>>")}
    process = lab.tv.get_process(lab.tv.build("out", rows="docs", columns=columns))
    assert process.cost == billed(lab) + 20 == lab.tv.sql("select sum(cost) as cost from _calls")["cost"][0]


def test_plan_estimates_before_anything_is_spent(lab):
    lab.docs(["word " * 400] * 10)
    lab.draft(price=PER_TOKEN, choices=["yes", "no"], api_key_env="NO_SUCH_KEY")
    plan = lab.tv.plan("out")
    assert not lab.server.requests
    lab.build(price=PER_TOKEN, choices=["yes", "no"])
    assert plan.cost == pytest.approx(billed(lab), rel=0.2)


def test_max_cost_is_overshot_by_one_call_at_most_with_16_in_flight(both):
    count, together, first_peak = itertools.count(), threading.Barrier(16), []

    def answer(request):
        turn = next(count)
        if turn == 0:
            first_peak.append(both.server.peak)
        elif turn <= 16:
            together.wait(60)
        # The early calls are cheap, so going by them would let far too many dear ones start.
        return Reply("", input_tokens=1, output_tokens=1 if turn <= 16 else 100)

    both.docs(80)
    both.server.answer, both.server.delay = answer, 0.01
    price = {"input": 0, "output": 1e6}
    with pytest.raises(BudgetError, match="max_cost"):
        both.build(nthreads=16, price=price, parameters={"max_tokens": 100}, max_cost=2000)
    assert (both.process.status, first_peak, both.server.peak) == ("paused", [1], 16)
    assert 2000 <= both.process.cost == sum(made for _, made in both.server.billed) <= 2100
    both.tv.resume_process(both.id, max_cost=10_000)
    assert (both.process.status, len(both.server.requests)) == ("succeeded", 80)


@pytest.mark.parametrize("fields", [{}, {"choices": ["yes"]}])
def test_max_cost_holds_with_no_output_limit(lab, fields):
    lab.docs(100)
    lab.server.answer, lab.server.delay = lambda request: Reply("yes", input_tokens=5, output_tokens=5), 0.005
    with pytest.raises(BudgetError):
        lab.build(nthreads=16, price=PER_TOKEN, max_cost=255, **fields)
    assert lab.process.cost == billed(lab) == 260


def test_a_cheap_first_label_does_not_let_dear_ones_start_together(lab):
    lab.docs(20)
    lab.server.delay = 0.02
    lab.server.answer = lambda request: Reply("yes", output_tokens=20 if request.prompt == "doc 0" else 1000)
    with pytest.raises(BudgetError):
        lab.build(nthreads=16, choices=["yes"], price={"input": 0, "output": 1000}, max_cost=2)
    assert lab.process.cost <= 3
