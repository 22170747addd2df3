"""What tokens cost: from the builder's own `price`, or else from genai-prices, which works offline."""

import time
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property, lru_cache
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from tablevault.builders.context import report_usage

BATCH_SHARE = 0.5
"""Both providers charge half of the list price for a batch."""


class Price(BaseModel):
    """USD per million tokens."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    input: float = Field(ge=0, allow_inf_nan=False)
    output: float = Field(0, ge=0, allow_inf_nan=False)

    @property
    def is_zero(self) -> bool:
        return not self.input and not self.output


@dataclass(frozen=True)
class Usage:
    input: int
    """All input tokens, those read from or written to the provider's cache included."""
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0
    """The part of `cache_write` that is kept for an hour."""
    tier: str | None = None


def token_count(counts: Any, name: str) -> int | None:
    """A counter of a reply, or None where the server left it out or garbled it."""
    value = counts.get(name) if isinstance(counts, dict) else None
    return value if type(value) is int and 0 <= value < 2**48 else None


@dataclass(frozen=True)
class Pricing:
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
        for model in dict.fromkeys((answered or self.model, self.model)):
            if (cost := self._listed(usage, model)) is not None:
                return cost * (BATCH_SHARE if self.is_batch else 1)
        return None

    def report(self, usage: Usage | None, answered: str | None) -> None:
        """Enter a reply in the ledger."""
        if usage is None:
            report_usage(0.0 if self.price and self.price.is_zero else None)
        else:
            report_usage(self.cost(usage, answered), usage.input, usage.output)

    @cached_property
    def _price_list(self) -> str:
        """Whose price list applies: that of the service at the address, if it is a known one."""
        from genai_prices.data_snapshot import get_snapshot

        try:
            return get_snapshot().find_provider(None, None, self.url).id
        except LookupError:
            return self.provider

    def _listed(self, usage: Usage, model: str) -> float | None:
        # Looking a price up takes a fifth as long as the request does, so flat rates are kept for a minute.
        is_plain = not (usage.cache_read or usage.cache_write)
        if is_plain and (rates := _flat_rates(self, model, usage.tier, int(time.time() // 60))):
            return float(usage.input * rates[0] + usage.output * rates[1])
        cost = self.looked_up(usage, model)
        return None if cost is None else float(cost)

    def looked_up(self, usage: Usage, model: str) -> Decimal | None:
        import genai_prices

        # Cache counters that exceed the input cannot be right, and the price list would refuse them.
        adds_up = usage.cache_read + usage.cache_write <= usage.input
        cached = {
            "cache_read_tokens": usage.cache_read,
            "cache_write_tokens": usage.cache_write,
            "cache_write_1h_tokens": min(usage.cache_write_1h, usage.cache_write),
        }
        counts = genai_prices.Usage(
            input_tokens=usage.input,
            output_tokens=usage.output,
            **{name: count for name, count in cached.items() if count and adds_up},
        )
        context = {"service_tier": usage.tier} if usage.tier and not self.is_batch else None
        try:
            found = genai_prices.calc_price(
                counts, model, provider_id=self._price_list, price_context=context
            )
        except (LookupError, ValueError):
            return None
        return found.total_price


@lru_cache(maxsize=64)
def _flat_rates(
    pricing: Pricing, model: str, tier: str | None, minute: int
) -> tuple[Decimal, Decimal] | None:
    """USD for one input and one output token, unless there is a fee or long prompts cost more."""
    many = 10**8
    probes = (Usage(1, 0, tier=tier), Usage(0, 1, tier=tier), Usage(many, many, tier=tier))
    one_in, one_out, both = (pricing.looked_up(usage, model) for usage in probes)
    if one_in is None or one_out is None or both != many * (one_in + one_out):
        return None
    return one_in, one_out
