"""What tokens cost: the builder's own `price`, else what the provider reports, else genai-prices."""

import math
import time
from collections.abc import Mapping
from decimal import Decimal
from functools import cached_property, lru_cache
from typing import Any

from pydantic import BaseModel, Field

from tablevault.builders.context import report_usage
from tablevault.models.services import REPORT_COST, SERVICES
from tablevault.values.records import Record

BATCH_SHARE = 0.5
"""The part of the list price that a batch costs, for a model that has no batch prices listed."""
_CACHE_WRITE_SHARE = 1.25
_TICKS_PER_USD = 10**10
_SHORT_PROMPT = 2**14


class Price(BaseModel, extra="forbid", frozen=True):
    """USD per million tokens."""

    input: float = Field(ge=0, allow_inf_nan=False)
    output: float = Field(0, ge=0, allow_inf_nan=False)

    @property
    def is_zero(self) -> bool:
        return not self.input and not self.output


class Usage(Record, frozen=True):
    input: int
    """All input tokens, those read from or written to the provider's cache included."""
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0
    """The part of `cache_write` that is kept for an hour."""
    tier: str | None = None
    is_fast: bool = False
    web_searches: int = 0
    file_searches: int = 0
    reported_cost: float | None = None
    """USD, as the provider itself gave it."""


def token_count(counts: Any, name: str) -> int | None:
    """A counter of a reply, or None where the server left it out or garbled it."""
    value = counts.get(name) if isinstance(counts, dict) else None
    return value if type(value) is int and 0 <= value < 2**48 else None


def reported_cost(counts: Any) -> float | None:
    """What a reply's usage says that the call cost: xAI's ticks, or the USD of OpenRouter and its like."""
    if (ticks := token_count(counts, "cost_in_usd_ticks")) is not None:
        return ticks / _TICKS_PER_USD
    if (cost := _amount(counts, "cost")) is None or not counts.get("is_byok"):
        return cost
    # With a key of one's own, the cost is only the router's fee.
    upstream = _amount(counts.get("cost_details"), "upstream_inference_cost")
    return None if upstream is None else cost + upstream


def _amount(fields: Any, name: str) -> float | None:
    value: Any = fields.get(name) if isinstance(fields, dict) else None
    return float(value) if type(value) in (int, float) and 0 <= value < 2**48 else None


class Pricing(Record, frozen=True, dict=True):
    """Computes what one model's token usage costs."""

    provider: str
    model: str
    url: str
    price: Price | None
    is_batch: bool = False

    def cost(self, usage: Usage, answered: str | None = None) -> float | None:
        """USD, or None if the model has no known price. A builder's own `price` is never discounted."""
        if self.price:
            return (usage.input * self.price.input + usage.output * self.price.output) / 1e6
        # A gateway may say 0 for a model whose price it does not know.
        if usage.reported_cost or (usage.reported_cost == 0 and self.provider in REPORT_COST):
            return usage.reported_cost
        # Bedrock's price depends on the region, which only the name that was asked for has.
        names = (self.model, answered) if self.provider == "bedrock" else (answered, self.model)
        for model in dict.fromkeys(name.removeprefix("models/") for name in names if name):
            if (cost := self._listed(usage, model)) is not None:
                return cost
        return None

    def expected(
        self, given: int, made: int, parameters: Mapping[str, Any], read: int = 0, written: int = 0
    ) -> float | None:
        """USD for a call that is yet to be made, at the tier and speed that its parameters ask for."""
        tier, is_fast = parameters.get("service_tier"), parameters.get("speed") == "fast"
        tier = tier if isinstance(tier, str) else None
        return self.cost(Usage(given, made, read, written, tier=tier, is_fast=is_fast))

    def ceiling(self, given: int, made: int, parameters: Mapping[str, Any]) -> float | None:
        """As `expected`, if all the input is written to the provider's cache, which some do unasked."""
        return self.expected(given if self.price else math.ceil(given * _CACHE_WRITE_SHARE), made, parameters)

    def report(self, usage: Usage | None, answered: str | None) -> None:
        """Enter a reply in the ledger."""
        if usage is None:
            report_usage(0.0 if self.price and self.price.is_zero else None)
        else:
            report_usage(self.cost(usage, answered), usage.input, usage.output)

    @cached_property
    def context(self) -> int | None:
        """The tokens that the model's context holds, if the price list says."""
        from genai_prices.data_snapshot import get_snapshot

        name, listed = self.model.removeprefix("models/"), self._price_list or ""
        try:
            return get_snapshot().find_provider_model(name, None, listed, None)[1].context_window
        except LookupError:
            return None

    @cached_property
    def _price_list(self) -> str | None:
        """Whose price list applies: that of the service at the address, if it is a known one."""
        from genai_prices.data_snapshot import get_snapshot

        try:
            return get_snapshot().find_provider(None, None, self.url).id
        except LookupError:
            return SERVICES[self.provider].price_list

    def _listed(self, usage: Usage, model: str) -> float | None:
        minute, context = int(time.time() // 60), dict[str, str]()
        share = 1.0
        if self.is_batch and _has_variant(self, model, "processing", "batch", minute):
            context["processing"] = "batch"
        elif self.is_batch:
            share = BATCH_SHARE
        elif usage.tier:
            context["service_tier"] = usage.tier
        if usage.is_fast:
            if not _has_variant(self, model, "speed", "fast", minute):
                return None  # it is several times the usual price
            context["speed"] = "fast"
        # Looking a price up takes as long as the request does, so flat rates are kept for a minute.
        uncached = usage.input - usage.cache_read - usage.cache_write
        is_plain = uncached >= 0 and not (usage.cache_write_1h or usage.web_searches or usage.file_searches)
        most = max(_SHORT_PROMPT, 2 ** usage.input.bit_length())
        if is_plain and (rates := _flat_rates(self, model, tuple(context.items()), most, minute)):
            given, made, read, written = rates
            cached = usage.cache_read * read + usage.cache_write * written
            return share * float(uncached * given + usage.output * made + cached)
        cost = self.looked_up(usage, model, context)
        return None if cost is None else share * float(cost)

    def looked_up(self, usage: Usage, model: str, context: dict[str, str]) -> Decimal | None:
        import genai_prices

        # Cache counters that exceed the input cannot be right, and the price list would refuse them.
        if usage.cache_read + usage.cache_write > usage.input:
            usage = usage.but(cache_read=0, cache_write=0)
        others = {
            "cache_read_tokens": usage.cache_read,
            "cache_write_tokens": usage.cache_write,
            "cache_write_1h_tokens": min(usage.cache_write_1h, usage.cache_write),
            "web_searches": usage.web_searches,
            "storage_searches": usage.file_searches,
        }
        used = {name: count for name, count in others.items() if count}
        counts = genai_prices.Usage(input_tokens=usage.input, output_tokens=usage.output, **used)
        try:
            listed = self._price_list
            found = genai_prices.calc_price(counts, model, provider_id=listed, price_context=context or None)
        except (LookupError, ValueError):
            return None
        return found.total_price


@lru_cache(maxsize=64)
def _has_variant(pricing: Pricing, model: str, name: str, value: str, minute: int) -> bool:
    """Whether the list has other prices for the model under this condition."""
    probe = Usage(1, 1)
    return pricing.looked_up(probe, model, {name: value}) != pricing.looked_up(probe, model, {})


@lru_cache(maxsize=64)
def _flat_rates(
    pricing: Pricing, model: str, context: tuple[tuple[str, str], ...], most: int, minute: int
) -> list[Decimal] | None:
    """USD for a token of input, output, cache read and cache write.

    None if there is a fee, or if the rates change for prompts of up to `most` tokens.
    """
    quarter = most // 4
    single_tokens = (Usage(1, 0), Usage(0, 1), Usage(1, 0, 1), Usage(1, 0, 0, 1))
    probes = (*single_tokens, Usage(most, most, quarter, quarter))
    costs = [cost for usage in probes if (cost := pricing.looked_up(usage, model, dict(context))) is not None]
    if len(costs) < len(probes):
        return None
    given, made, read, written, total = costs
    return costs[:4] if total == quarter * (2 * given + 4 * made + read + written) else None
