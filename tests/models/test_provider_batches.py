"""`provider_batch: true`."""

import itertools
import threading

import pytest
from model_server import Error, Reply

from tablevault import BudgetError, ExecutionError, TableVaultWarning


def echoes(count):
    return [f"echo: doc {n}" for n in range(count)]


def sizes(lab):
    return [len(batch.requests) for batch in lab.server.batches]


def first_batch(lab, action):
    lab.server.on_batch = lambda batch: action(batch) if batch is lab.server.batches[0] else batch.finish()


def start_and_wait(lab):
    """Leave a batch out, with its process waiting for it."""
    first_batch(lab, lambda batch: None)
    lab.draft(provider_batch=True)
    lab.id = lab.tv.generate_process_id()

    def execute():
        with pytest.raises(Exception, match=r"stopped|paused"):
            lab.tv.execute_instance("out", process_id=lab.id)

    thread = threading.Thread(target=execute, daemon=True)
    thread.start()
    lab.server.wait_until(lambda: lab.server.batches and lab.server.batches[0].polls)
    return thread


def test_a_batch_gives_each_row_its_answer_at_half_the_price(both):
    both.docs(10)
    batched = both.build(provider_batch=True)
    assert (both.answers(), sizes(both)) == (echoes(10), [10])
    assert {detail["batch"] for detail in both.ledger()["detail"]} == {"batch_0"}
    assert batched.cost == pytest.approx(both.build(force_execute=True).cost / 2)


def test_an_expired_batch_keeps_60_and_resubmits_40(both):
    both.docs(100)
    first_batch(both, lambda batch: batch.finish(60))
    both.build(provider_batch=True, retries=0)
    assert (both.answers(), sizes(both), len(both.ledger())) == (echoes(100), [100, 40], 100)


def test_batches_are_split_by_count_and_by_bytes(both):
    both.docs(["x" * 4000] * 5 + ["small"] * 10 + ["x" * 20_000])
    both.build(provider_batch=True, max_batch_requests=6, max_batch_bytes=10_000, on_error="continue")
    assert sizes(both) == [2, 2, 6, 5]
    assert max(batch.size for batch in both.server.batches) <= 10_000
    assert both.process.failed == 1


def test_invalid_answers_and_errors_go_into_another_batch(both):
    bad = {"doc 0": "maybe", "doc 1": Error(500), "doc 2": Error(400), "doc 3": Reply("ye", finish="length")}
    both.docs(5)
    both.server.answer = lambda request: bad.pop(request.prompt, "yes")
    both.build(provider_batch=True, choices=["yes", "no"], on_error="continue")
    assert (both.answers(), sizes(both), len(both.ledger())) == (["yes", "yes", None, None, "yes"], [5, 2], 7)


def test_a_killed_process_picks_up_the_same_batch(lab):
    lab.docs(10)
    first_batch(lab, lambda batch: None)
    child = lab.spawn(provider_batch=True)
    lab.server.wait_until(lambda: lab.server.batches and lab.server.batches[0].polls)
    child.kill()
    child.wait()
    lab.server.batches[0].finish()
    lab.build(provider_batch=True)
    assert (lab.answers(), sizes(lab), len(lab.ledger())) == (echoes(10), [10], 10)


def test_a_process_killed_before_it_learns_the_batch_id_finds_the_batch(lab):
    def kill(batch):
        lab.children[0].kill()
        batch.finish()

    lab.docs(10)
    first_batch(lab, kill)
    lab.spawn(provider_batch=True, model="anthropic/claude-haiku-4-5").wait(60)
    lab.tv.resume_process(lab.id)
    assert (lab.answers(), sizes(lab)) == (echoes(10), [10])


def test_a_batch_whose_creation_seemed_to_fail_is_not_sent_twice(both):
    both.docs(3)
    first_batch(both, lambda batch: batch.finish() or Error(502))
    both.build(provider_batch=True)
    assert (both.answers(), sizes(both)) == (echoes(3), [3])


def test_another_batch_of_the_same_size_is_not_taken_for_a_lost_one(both):
    count, turns = itertools.count(), itertools.count()
    both.docs(3)
    both.server.answer = lambda request: str(next(count) // 3)
    both.build(provider_batch=True)
    lose = lambda batch: both.server.batches.pop() and Error(502)  # noqa: E731
    both.server.on_batch = lambda batch: batch.finish() if next(turns) else lose(batch)
    both.build(provider_batch=True, force_execute=True)
    assert both.answers() == ["1"] * 3


@pytest.mark.parametrize("is_paused", [False, True])
def test_a_stop_cancels_the_batch_and_keeps_what_finished(both, is_paused):
    both.docs(10)
    thread = start_and_wait(both)
    both.server.batches[0].done_when_cancelled = 6
    if is_paused:
        both.tv.pause_process(both.id)
        thread.join(60)
        assert both.server.batches[0].status == "in_progress"
    both.tv.stop_process(both.id)
    thread.join(60)
    assert (both.process.status, both.server.batches[0].status) == ("stopped", "cancelled")
    assert len(both.ledger()) == 6
    both.tv.execute_instance("out")
    assert (both.answers(), sizes(both)) == (echoes(10), [10, 4])


def test_a_stop_that_cannot_cancel_says_so_and_the_batch_is_collected_later(lab):
    lab.docs(3)
    thread = start_and_wait(lab)
    lab.tv.pause_process(lab.id)
    thread.join(60)
    lab.server.key = "another"
    with pytest.warns(TableVaultWarning, match="batch_0"):
        lab.tv.stop_process(lab.id)
    lab.server.key = None
    lab.server.batches[0].finish()
    lab.tv.execute_instance("out")
    assert (lab.answers(), sizes(lab)) == (echoes(3), [3])


def test_a_batch_cancelled_at_the_provider_pauses_the_run(both):
    both.docs(5)
    first_batch(both, lambda batch: batch.finish(2, "cancelled"))
    with pytest.raises(ExecutionError, match="cancelled at the provider"):
        both.build(provider_batch=True)
    both.tv.resume_process(both.id)
    assert (both.answers(), sizes(both)) == (echoes(5), [5, 3])


def test_a_batch_that_is_turned_down_fails_the_run(lab):
    lab.docs(5)
    lab.server.on_batch = lambda batch: batch.finish(0, "failed", "model_not_found")
    with pytest.raises(ExecutionError, match="batch_0 failed"):
        lab.build(provider_batch=True)
    assert (lab.process.status, sizes(lab)) == ("failed", [5])


def test_a_batch_over_the_accounts_queue_limit_is_halved(lab):
    lab.docs(8)
    first_batch(lab, lambda batch: batch.finish(0, "failed", "token_limit_exceeded"))
    lab.build(provider_batch=True)
    assert (lab.answers(), sizes(lab)) == (echoes(8), [8, 4, 4])


def test_batches_that_keep_expiring_pause_the_run(lab):
    lab.docs(2)
    lab.server.on_batch = lambda batch: batch.finish(0)
    with pytest.raises(ExecutionError, match="nothing done"):
        lab.build(provider_batch=True)
    assert (lab.process.status, sizes(lab)) == ("paused", [2, 2, 2])


def test_max_cost_bounds_what_is_submitted(lab):
    lab.docs(30)
    lab.server.answer = lambda request: Reply("", output_tokens=8)
    fields = {"price": {"input": 0, "output": 1e6}, "parameters": {"max_tokens": 10}}
    with pytest.raises(BudgetError):
        lab.build(provider_batch=True, max_cost=100, **fields)
    assert (lab.process.cost, sizes(lab)) == (104, [10, 2, 1])
    lab.tv.resume_process(lab.id, max_cost=1000)
    assert len(lab.answers()) == len(lab.server.billed) == 30


def test_turning_batches_off_cancels_and_collects_the_one_that_is_out(both):
    both.docs(5)
    thread = start_and_wait(both)
    both.tv.pause_process(both.id)
    thread.join(60)
    both.server.batches[0].done_when_cancelled = 3
    both.server.key = "another"
    with pytest.warns(TableVaultWarning, match="batch_0"), pytest.raises(ExecutionError, match="twice"):
        both.build()
    both.server.key = None
    both.tv.resume_process(both.id)
    assert (both.answers(), both.server.batches[0].status) == (echoes(5), "cancelled")
    costs = both.ledger()["cost"].tolist()
    assert (len(both.server.billed), both.process.cost) == (5, pytest.approx(sum(costs)))
    assert costs == pytest.approx([costs[-1] / 2] * 3 + [costs[-1]] * 2)


def test_a_server_with_no_batch_api_is_named_as_such(both, monkeypatch):
    both.docs(1)
    for reply in ({"error": "Unexpected endpoint"}, b"<html>", Error(404)):
        monkeypatch.setattr(both.server, "_manage", lambda *request, reply=reply: reply)
        with pytest.raises(ExecutionError, match="no batch API"):
            both.build(provider_batch=True)
    assert both.build().status == "succeeded"
