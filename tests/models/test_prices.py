import genai_prices
import pytest

from tablevault.models.prices import Pricing, Usage

MODELS = [
    "openai/gpt-4o-mini",
    "openai/text-embedding-3-small",
    "anthropic/claude-haiku-4-5",
    "anthropic/claude-sonnet-4-5",
]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("counts", [(0, 0), (53, 7), (199_999, 4096), (600_000, 1)])
def test_costs_equal_the_price_lists_also_where_long_prompts_cost_more(name, counts):
    provider, model = name.split("/")
    usage = genai_prices.Usage(input_tokens=counts[0], output_tokens=counts[1])
    listed = genai_prices.calc_price(usage, model, provider_id=provider).total_price
    assert Pricing(provider, model, "http://127.0.0.1", None).cost(Usage(*counts)) == float(listed)
