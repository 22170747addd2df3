"""Decide what to do when a provider refuses a request, or does not answer."""

import json
import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from tablevault.builders.context import CallError, Then, record_detail
from tablevault.models.services import Address


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


# Servers agree on few codes, so each of these is looked for in an error's codes and in its message.
_NO_MONEY_CODE = _any_of("insufficient_quota", "billing", "spend_limit", "credit_balance", "budget_exceeded")
_NO_MONEY = _any_of(
    r"credit balance|usage limits?\b|spend(ing)? limit|key limit exceeded",
    "budget has been exceeded|exceeded ?budget",
)
_NO_MODEL = _any_of(
    r"\bmodel\b.{0,200}(not found|(does )?not exist)",
    "(unknown|invalid) model|not a valid model|model identifier is invalid|model_decommissioned",
)
_BAD_KEY = _any_of("api.key.(not.valid|invalid|expired)", r"(invalid|incorrect|\bvalid).api.key")
_BAD_PARAMETER = _any_of(
    "(unknown|unsupported|unrecognized).(parameter|field|request argument)|unknown name",
    r"unsupported_value|property \S+ is unsupported|extra inputs are not permitted|extra_forbidden",
)
_BAD_FORMAT = _any_of(
    r"response.format|json_schema|response_schema|output_config(\.format|: extra)|text\.format",
    "structured.output|output format|schema is too (complex|large)|grammar is too large",
)
_BAD_JSON = _any_of("json_validate_failed", "failed to (generate|validate) json")
_FLAGGED = _any_of("flagged", "moderation", "content.(filter|policy|management)", "invalid_prompt")
_TOO_LONG = _any_of(
    "context.(length|size|window)|too (long|many (input )?tokens)|request.too.large|maximum number of tokens"
)
_BAD_FILE = _any_of(
    "invalid.(image|pdf|file)|could not process (image|pdf)|image_parse_error",
    r"\b(image|pdf|document)s?\b.{0,40}\b(exceeds?|too large|not valid|corrupt|password)",
    r"maximum of \d+ (pdf pages|images)|too (many (images|pages)|much media)",
    # Anthropic names the part that it cannot read.
    r"content\.\d+\.(image|pdf|document)\.source(?!\S*: extra inputs)",
)
_BAD_CACHE_MARKER = _any_of("cache_control", "prompt_cache_(breakpoint|options)", "prompt caching")
_ONLY_RESPONSES = _any_of("(supported in|use the) v1/responses", "not a chat model")
_STATUSES = {
    "invalid_request_error": 400,
    **dict.fromkeys(("invalid_prompt", "invalid_image", "validationException"), 400),
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    **dict.fromkeys(("rate_limit_error", "rate_limit_exceeded", "throttlingException"), 429),
    "overloaded_error": 529,
}
_LONGEST_MESSAGE = 600


class RowError(CallError):
    """A failure that is known to come from one row's own content, and says nothing of the other rows."""

    def __init__(self, message: str) -> None:
        super().__init__(message, "fail_row")


@dataclass(eq=False)
class Refusal(CallError):
    """A request that got no answer. With no `status` it may have reached the server all the same."""

    message: str
    then: Then
    status: int | None = None
    body: Any = None
    retry_after: float | None = None
    timed_out: bool = False
    wrong_address: str | None = None
    """Set if the address may be at fault: the message that fails the run if no request has been answered."""

    def __str__(self) -> str:
        return self.message

    @property
    def is_transient(self) -> bool:
        return self.then in ("retry", "wait")


class RowRefusal(Refusal):
    """The server said that this input is at fault: it is too long, flagged or unreadable."""


class FormatRefusal(Refusal):
    """The server does not take structured output, or not this schema."""


class MarkerRefusal(Refusal):
    """The server does not take the markers of a prompt cache."""


def record_error_group(error: CallError) -> None:
    """Let the engine count the rows that fail alike, unless the fault is this row's own."""
    if not isinstance(error, RowError | RowRefusal):
        # Request ids and counts differ from row to row.
        record_detail(error_group=re.sub(r"[\w-]*\d[\w-]*", "#", str(error))[:_LONGEST_MESSAGE])


def _error_of(body: Any) -> Any:
    """The error within a reply. Gemini puts the whole reply in a list."""
    body = body[0] if isinstance(body, list) and body else body
    return body.get("error", body) if isinstance(body, dict) else body


def error_in(reply: dict[str, Any]) -> dict[str, Any] | None:
    """The part of a reply with status 200 that is an error, unless tokens were billed for it."""
    usage = reply.get("usage")
    if isinstance(usage, dict) and any(type(count) is int and count for count in usage.values()):
        return None
    choices = reply.get("choices")
    holders = [reply, *(choices[:1] if isinstance(choices, list) else ())]
    return next((each for each in holders if isinstance(each, dict) and each.get("error")), None)


def status_of(body: Any) -> int:
    """The status for an error that came with none of its own: in a stream, a batch or a 200."""
    error = _error_of(body)
    names = [str(error.get(name)) for name in ("code", "status", "type")] if isinstance(error, dict) else []
    for name in names:
        if re.fullmatch("[45][0-9][0-9]", name):
            return int(name)
    return next((_STATUSES[name] for name in names if name in _STATUSES), 500)


def refusal(status: int, body: Any, address: Address, key_hint: str, retry_after: float | None) -> Refusal:
    """Read an error reply in any provider's format."""
    error = _error_of(body)
    fields = error if isinstance(error, dict) else {}
    details = fields.get("details")
    named = (fields.get("type"), fields.get("code"), isinstance(details, dict) and details.get("error_code"))
    codes = " ".join(code for code in named if isinstance(code, str))
    said = fields.get("message") or error or "no reason given"
    text = " ".join((said if isinstance(said, str) else json.dumps(said)).split())[:_LONGEST_MESSAGE]
    kind, then, hint = _classify(status, codes, text, fields.get("param"), key_hint)
    if status == 404 and address.path_hint and "model" not in f"{codes} {text}".lower():
        hint = f"{hint} {address.path_hint}"
    message = f"{address.shown} answered {status}: {text.rstrip('.')}. {hint}".rstrip()
    return kind(message, then, status, body, retry_after)


def _classify(
    status: int, codes: str, text: str, param: Any, key_hint: str
) -> tuple[type[Refusal], Then, str]:
    said, is_bad_request = f"{codes} {text}", status in (400, 422)
    if status in (400, 403) and _FLAGGED.search(said) and not _BAD_PARAMETER.search(said):
        return RowRefusal, "fail_row", ""
    says_no_money = status in (400, 403, 422) and _NO_MONEY.search(text)
    if status == 402 or says_no_money or _NO_MONEY_CODE.search(codes):
        hint = "The account is out of credit or at its spending limit; raise it, then resume."
        return Refusal, "pause", hint
    if is_bad_request and _BAD_CACHE_MARKER.search(f"{said} {param}"):
        return MarkerRefusal, "fail_run", "Check parameters."
    if is_bad_request and _BAD_JSON.search(said):
        return Refusal, "retry", ""
    is_about_input = (_TOO_LONG.search(said) or _BAD_FILE.search(said)) and not _BAD_FORMAT.search(str(param))
    if status == 413 or (is_bad_request and is_about_input):
        return RowRefusal, "fail_row", ""
    if status in (400, 404) and _ONLY_RESPONSES.search(text):
        return Refusal, "fail_run", "Try api: responses."
    if is_bad_request and _BAD_FORMAT.search(f"{said} {param}"):
        return FormatRefusal, "fail_run", "Check parameters and schema, or try structured: prompt."
    if status == 404 or "model_not_found" in codes or (is_bad_request and _NO_MODEL.search(said)):
        return Refusal, "fail_run", "Check model and base_url."
    if status in (401, 403) or (is_bad_request and _BAD_KEY.search(said)):
        return Refusal, "fail_run", key_hint
    if is_bad_request and _BAD_PARAMETER.search(said):
        return Refusal, "fail_run", "Check parameters and schema."
    if status == 429 and text.startswith("Request too large"):  # no wait would make room for it
        return RowRefusal, "fail_row", ""
    if status in (429, 529):
        return Refusal, "wait", ""
    return Refusal, "retry" if status in (408, 409) or status >= 500 else "fail_row", ""


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that a reply's headers ask for."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(ValueError):
            if math.isfinite(seconds := float(headers.get(name, "")) * unit):
                return max(seconds, 0.0)
    date = parsedate_tz(headers.get("retry-after", ""))
    return None if date is None else max(mktime_tz(date) - time.time(), 0.0)
