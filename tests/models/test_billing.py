"""All that a provider bills is in the ledger, and counts towards the cap."""

import pytest
from model_server import Reply

from tablevault import BudgetError, BuilderError, TableVaultWarning

SEARCHED = [
    {"type": "web_search_call", "action": {"type": "search"}},
    {"type": "web_search_call", "action": {"type": "open_page"}},
    {"type": "message", "content": [{"type": "output_text", "text": "Found."}]},
]
THINKING_APART = {"total_tokens": 1510, "completion_tokens_details": {"reasoning_tokens": 500}}
BYOK = {"cost": 0.01, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.2}}


# Each reply has 1,000 tokens in and 10 out. The costs are in millionths of a USD, from the list prices.
@pytest.mark.parametrize(
    ("fields", "reply", "made", "cost"),
    [
        ({"model": "gemini/gemini-2.5-flash"}, {"usage": {"total_tokens": 1510}}, 510, 300 + 510 * 2.5),
        ({"model": "xai/grok-3-mini"}, {"usage": THINKING_APART}, 510, 300 + 510 * 0.5),
        ({}, {"usage": {"completion_tokens_details": {"reasoning_tokens": 8}}}, 10, 150 + 6),
        (
            {"model": "openai/gpt-6-luna"},
            {"usage": {"prompt_tokens_details": {"cache_write_tokens": 1000}}},
            10,
            125 + 5,
        ),
        ({"model": "anthropic/claude-opus-5"}, {"usage": {"speed": "fast"}}, 10, 2 * (5000 + 250)),
        (
            {"model": "anthropic/claude-haiku-4-5"},
            {"usage": {"server_tool_use": {"web_search_requests": 2}}},
            10,
            1050 + 20_000,
        ),
        ({"api": "responses"}, {"extra": {"output": SEARCHED}}, 10, 156 + 10_000),
        ({"model": "openrouter/un/listed"}, {"usage": {"cost": 0.25}}, 10, 250_000),
        ({"model": "openrouter/un/listed"}, {"usage": BYOK}, 10, 210_000),
        ({"model": "xai/unlisted"}, {"usage": {"cost_in_usd_ticks": 30_000}}, 10, 3),
        ({}, {"usage": {"cost": 0}}, 10, 156),
        ({"provider_batch": True}, {"cached_tokens": 1000}, 10, 75 + 3),  # its cache reads are not halved
    ],
)
def test_all_that_is_billed_counts(lab, fields, reply, made, cost):
    lab.docs(1)
    lab.server.answer = lambda request: Reply("Yes.", input_tokens=1000, output_tokens=10, **reply)
    process = lab.build(**fields, max_cost=5)
    assert (lab.ledger()["output_tokens"][0], process.cost * 1e6) == (made, pytest.approx(cost))


def test_fast_mode_with_no_listed_price_has_an_unknown_cost(lab):
    lab.docs(1)
    lab.server.answer = lambda request: Reply("Yes.", usage={"speed": "fast"})
    lab.build(model="anthropic/claude-haiku-4-5")
    assert lab.ledger()["cost"].isna().all()


def test_a_cap_holds_when_thinking_is_only_in_the_total(lab):
    lab.docs(100)
    lab.server.answer = lambda request: Reply("Yes.", usage={"total_tokens": 2003})
    with pytest.raises(BudgetError):
        lab.build(model="gemini/gemini-2.5-flash", max_cost=0.01)
    assert len(lab.server.billed) <= 3
    assert lab.process.cost == pytest.approx(0.005 * len(lab.server.billed), rel=0.01)


def test_several_answers_for_one_call_are_refused_with_a_pointer_to_samples(lab):
    lab.docs(1)
    with pytest.raises(BuilderError, match="samples=4"):
        lab.build(parameters={"n": 4})
    assert lab.server.requests == []


def test_batch_files_get_an_expiry_and_are_deleted_once_collected(lab):
    kept = []

    def finish(batch):
        batch.finish(1)
        kept.append(len(lab.server.files))

    lab.docs(2)
    lab.server.on_batch = finish
    lab.build(provider_batch=True)
    assert (kept, lab.server.files, lab.answers()) == ([3, 2], {}, ["echo: doc 0", "echo: doc 1"])
    assert all(b"expires_after[seconds]" in form for form in lab.server.uploads)
    assert all(batch.results_expire["seconds"] for batch in lab.server.batches)


def test_a_batch_file_that_cannot_be_deleted_is_only_a_warning(lab):
    lab.docs(1)
    lab.server.other_routes["/v1/files/file-0"] = lambda body: (403, {"error": "Not allowed."})
    with pytest.warns(TableVaultWarning, match="file-0 stays at the provider until it expires"):
        assert lab.build(provider_batch=True).computed == 1
