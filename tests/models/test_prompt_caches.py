"""The providers' prompt caches, against the mock's copy of their rules."""

import json

import pytest
from model_server import Error, PromptCache

from tablevault import TableVaultWarning
from tablevault.builders.spec import BuilderSpec
from tablevault.models.prices import Pricing, Usage
from tablevault.models.spec import ModelSpec

CLAUDE, GPT = "anthropic/claude-sonnet-5", "openai/gpt-6-luna"
GUIDE = "Sort it by the rules.\n" * 727  # 4,000 tokens
ROW = "<<docs.text[self.key]>>"
PLACES = {
    "system": {"system": GUIDE},
    "start of system": {"system": GUIDE + ROW, "prompt": "Go."},
    "examples": {"examples": [{"input": GUIDE, "output": "yes"}]},
    "prompt": {"prompt": f"{GUIDE}Text: {ROW}"},
}


@pytest.fixture
def cached(lab):
    lab.server.cache, lab.server.answer = PromptCache(), lambda request: "yes"
    return lab


def rows(count):
    return [f"{n} ".ljust(800, "x") for n in range(count)]  # 200 tokens


def full_price(lab, model, *, is_batch=False):
    pricing = Pricing(*model.split("/"), lab.server.url, None, is_batch)
    return sum(pricing.cost(Usage(*counts)) for counts in lab.server.billed)


def reads(lab):
    usages = (detail["reply"]["usage"] for detail in lab.ledger()["detail"])
    return [
        each.get("cache_read_input_tokens")
        or each.get("prompt_tokens_details", each.get("input_tokens_details", {})).get("cached_tokens", 0)
        for each in usages
    ]


@pytest.mark.parametrize("model", [CLAUDE, GPT])
def test_a_shared_start_takes_85_percent_off_as_planned_and_under_a_cap(cached, model):
    cached.docs(rows(400))
    cached.draft(model=model, system=GUIDE, choices=["yes"], parameters={"max_tokens": 2})
    plan = cached.tv.plan("out")
    process = cached.tv.get_process(cached.tv.execute_instance("out", max_cost=1.1 * plan.cost))
    assert process.computed == 400
    assert process.cost <= 0.15 * full_price(cached, model)
    assert plan.cost == pytest.approx(process.cost, rel=0.1)
    assert "the prompt cache saves about $" in repr(plan)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("fields", [{"model": CLAUDE}, {"model": GPT}, {"model": GPT, "api": "responses"}])
def test_one_call_fills_the_cache_and_the_model_reads_the_same_text(cached, fields, place):
    cached.docs(rows(4))
    cached.server.delay = 0.02
    cached.build(**fields, **PLACES[place])
    assert sorted(read >= 3990 for read in reads(cached)) == [False, True, True, True]
    sent = {"".join(part["text"] for _, part in request.parts) for request in cached.server.requests}
    written = {"system": GUIDE + "{}", "start of system": GUIDE + "{}Go.", "examples": GUIDE + "yes{}"}
    assert sent == {written.get(place, GUIDE + "Text: {}").format(text) for text in rows(4)}


def test_a_file_that_all_rows_send_is_cached(cached, tmp_path):
    (tmp_path / "guide").mkdir()
    (tmp_path / "guide" / "guide.txt").write_text(GUIDE)
    cached.tv.ingest("guide", tmp_path / "guide")
    cached.docs(rows(3))
    cached.build(model=CLAUDE, files="<<guide.artifact_name>>")
    assert sorted(read >= 3990 for read in reads(cached)) == [False, True, True]


@pytest.mark.parametrize("model", [CLAUDE, GPT])
def test_a_batch_of_one_fills_the_cache_for_the_rest(cached, model):
    cached.docs(rows(20))
    process = cached.build(model=model, system=GUIDE, provider_batch=True)
    assert [len(batch.requests) for batch in cached.server.batches] == [1, 19]
    assert process.cost < 0.25 * full_price(cached, model, is_batch=True)


def test_an_earlier_gpt_gets_no_marker_and_still_reads_its_cache(cached):
    cached.docs(rows(4))
    cached.server.delay = 0.02
    cached.build(system=GUIDE)
    assert "cache" not in json.dumps([request.body for request in cached.server.requests])
    assert sum(read > 3800 for read in reads(cached)) == 3


@pytest.mark.parametrize("model", [CLAUDE, GPT])
@pytest.mark.parametrize("texts", [[GUIDE], [f"1 {GUIDE}", f"2 {GUIDE}"]])
def test_nothing_is_written_that_no_call_would_read(cached, model, texts):
    cached.docs(texts)
    assert cached.build(model=model).cost == pytest.approx(full_price(cached, model))


@pytest.mark.parametrize("provider_batch", [False, True])
def test_a_gateway_that_refuses_markers_gets_none(cached, provider_batch):
    refusal = Error(400, "Unknown parameter: 'prompt_cache_options'.")
    cached.server.answer = lambda request: refusal if "prompt_cache" in json.dumps(request.body) else "yes"
    cached.docs(rows(3))
    with pytest.warns(TableVaultWarning, match="refused the markers"):
        assert cached.build(model=GPT, system=GUIDE, provider_batch=provider_batch, nthreads=1).computed == 3
    assert len(cached.server.requests) == 4


def test_parameters_that_cannot_change_an_answer_cost_no_calls(lab, monkeypatch):
    def as_in_0_2(spec):
        fields = [item for item in BuilderSpec.fingerprint(spec) if item[0] != "base_url"]
        return [*fields, ("base_url", spec.address.server)]

    old = {"temperature": 0, "service_tier": "flex"}
    lab.docs(1)
    with monkeypatch.context() as patch:
        patch.setattr(ModelSpec, "fingerprint", as_in_0_2)
        lab.build(parameters=old, choices=["a"])
    lab.docs(2)
    assert lab.build(parameters=old, choices=["a"]).computed == 1
    assert lab.server.requests[-1].body["service_tier"] == "flex"
    for parameters in ({"temperature": 0}, {"temperature": 0.0, "service_tier": "priority", "user": "ada"}):
        assert lab.build(parameters=parameters, choices=["a"]).computed == 0
    assert lab.build(parameters={**old, "temperature": 1}, choices=["a"]).computed == 2
