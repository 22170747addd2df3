import genai_prices
import pytest

from tablevault.models.prices import Pricing, Usage

MODELS = [
    "openai/gpt-4o-mini",
    "openai/text-embedding-3-small",
    "anthropic/claude-haiku-4-5",
    "anthropic/claude-sonnet-4-5",
    "openai/gpt-6-luna",
]
COUNTERS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("counts", [(0, 0), (53, 7), (199_999, 4096), (600_000, 1), (4200, 3, 3000, 1000)])
def test_costs_equal_the_price_lists_also_where_long_prompts_cost_more(name, counts):
    provider, model = name.split("/")
    usage = genai_prices.Usage(**dict(zip(COUNTERS, counts, strict=False)))
    listed = genai_prices.calc_price(usage, model, provider_id=provider).total_price
    assert Pricing(provider, model, "http://127.0.0.1", None).cost(Usage(*counts)) == float(listed)
