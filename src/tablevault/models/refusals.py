"""Decide what to do when a provider refuses a request, or does not answer."""

import json
import math
import re
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from tablevault.builders.context import CallError, Then

_NO_MONEY_CODE = re.compile("insufficient_quota|billing|spend_limit|credit_balance")
_NO_MONEY_TEXT = re.compile("credit balance|usage limits?\\b|spend(ing)? limit", re.IGNORECASE)
_NO_MODEL_TEXT = re.compile(
    r"\bmodel\b.{0,200}(not found|does not exist)|(unknown|invalid) model", re.IGNORECASE
)
_SAME_FOR_ALL_ROWS = frozenset(
    {"unknown_parameter", "unsupported_parameter", "unsupported_value", "invalid_json_schema"}
)
_LONGEST_MESSAGE = 600


class Refusal(CallError):
    """A request that got no answer. With no `status` it may have reached the server all the same."""

    def __init__(
        self,
        message: str,
        then: Then,
        status: int | None = None,
        body: Any = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message, then)
        self.status, self.body, self.retry_after = status, body, retry_after

    @property
    def is_transient(self) -> bool:
        return self.then in ("retry", "wait")


class Unreachable(Refusal):
    """The connection failed."""


def refusal(status: int, body: Any, *, who: str, key_hint: str, retry_after: float | None = None) -> Refusal:
    """Read an error reply in either provider's format."""
    error = body.get("error", body) if isinstance(body, dict) else body
    fields = error if isinstance(error, dict) else {}
    details = fields.get("details")
    named = (fields.get("type"), fields.get("code"), isinstance(details, dict) and details.get("error_code"))
    codes = {code for code in named if isinstance(code, str)}
    said = fields.get("message") or error or "no reason given"
    text = " ".join((said if isinstance(said, str) else json.dumps(said)).split())[:_LONGEST_MESSAGE]

    then: Then
    hint = ""
    if (
        status == 402
        or _NO_MONEY_CODE.search(" ".join(codes))
        or (status == 400 and _NO_MONEY_TEXT.search(text))
    ):
        then, hint = "pause", "The account is out of credit or at its spending limit; raise it, then resume."
    elif status == 404 or "model_not_found" in codes or (status == 400 and _NO_MODEL_TEXT.search(text)):
        then, hint = "fail_run", "Check model and base_url."
    elif status in (401, 403):
        then, hint = "fail_run", key_hint
    elif codes & _SAME_FOR_ALL_ROWS or fields.get("param") == "response_format":
        then, hint = "fail_run", "Check parameters and schema."
    elif status == 429 and text.startswith("Request too large"):  # no wait would make room for it
        then = "fail_row"
    elif status in (429, 529):
        then = "wait"
    else:
        then = "retry" if status in (408, 409) or status >= 500 else "fail_row"
    message = f"{who} answered {status}: {text.rstrip('.')}. {hint}".rstrip()
    return Refusal(message, then, status, body, retry_after)


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that a reply's headers ask for."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        try:
            seconds = float(headers.get(name, "")) * unit
        except ValueError:
            continue
        if math.isfinite(seconds):
            return max(seconds, 0.0)
    date = parsedate_tz(headers.get("retry-after", ""))
    return None if date is None else max(mktime_tz(date) - time.time(), 0.0)
