"""Embed texts on a server, and find the text at fault when it refuses a request."""

import base64
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tablevault.builders.context import CallError, Halted, record_detail
from tablevault.models.prices import Usage, reported_cost, token_count
from tablevault.models.refusals import Refusal, RowRefusal, record_error_group
from tablevault.models.sender import Sender
from tablevault.models.spec import ModelSpec, likely_tokens

Results = list[NDArray[np.float32] | CallError]

_MOST_WAITS = 100
_HARMLESS_TEXT = "test"


class ServedEncoder:
    """Threads may share it."""

    def __init__(self, spec: ModelSpec, sender: Sender) -> None:
        self._spec, self._sender = spec, sender
        self._lock = threading.Lock()
        self._refuses_all: str | None = None

    def embed(self, texts: list[str]) -> Results:
        try:
            return self._embed(texts)
        except CallError as error:
            record_error_group(error)
            raise

    def _embed(self, texts: list[str]) -> Results:
        if self._refuses_all:
            raise CallError(self._refuses_all, "fail_run")
        try:
            return self._request(texts)
        except Refusal as refusal:
            if refusal.then != "fail_row":
                raise
            if len(texts) == 1 or not isinstance(refusal, RowRefusal):
                self._check_that_some_text_passes()
            if len(texts) == 1:
                return [refusal]
        # One text that is too long gets the whole request refused; find it, and keep the others.
        middle = len(texts) // 2
        return self._embed_part(texts[:middle]) + self._embed_part(texts[middle:])

    def _check_that_some_text_passes(self) -> None:
        """Until the server has answered once, the fault may be in the request and not in any text."""
        with self._lock:
            if not self._sender.has_answered and not self._refuses_all:
                try:
                    self._request([_HARMLESS_TEXT])
                except Refusal as refusal:
                    if refusal.then != "fail_row":
                        raise
                    self._refuses_all = (
                        f"{refusal} It refuses even a text of one word, so check model and parameters."
                    )
        if self._refuses_all:
            raise CallError(self._refuses_all, "fail_run")

    def _request(self, texts: list[str]) -> Results:
        spec, sender = self._spec, self._sender
        body = {"model": spec.model_name, "input": texts, **spec.parameters}
        expected = sum(map(likely_tokens, texts))
        record_detail(endpoint=spec.address.shown)
        reply = sender.send(lambda endpoint: endpoint.ask("/embeddings", body), expected)
        answered = reply["model"] if isinstance(reply.get("model"), str) else None
        counts = reply.get("usage")
        tokens = token_count(counts, "prompt_tokens")
        tokens = token_count(counts, "total_tokens") if tokens is None else tokens
        usage = None if tokens is None else Usage(tokens, reported_cost=reported_cost(counts))
        kept = {name: value for name, value in reply.items() if name != "data"}
        record_detail(model=answered, status=200, reply=kept)
        spec.pricing.report(usage, answered)
        sender.used(usage, expected)
        return _read_vectors(reply, len(texts))

    def _embed_part(self, texts: list[str]) -> Results:
        """Retries by itself and never raises, as that would throw away the parts that are paid for."""
        left = {"retry": self._spec.retries, "wait": _MOST_WAITS}
        while True:
            try:
                return self._embed(texts)
            except Halted:
                return [CallError("the operation was paused or stopped first", "pause")] * len(texts)
            except CallError as error:
                if not left.get(error.then):
                    return [error] * len(texts)
                left[error.then] -= 1


def _read_vectors(reply: dict[str, Any], count: int) -> Results:
    try:
        found = {item.get("index", at): item["embedding"] for at, item in enumerate(reply["data"])}
        ordered = [found[at] for at in range(count)]
        rows = [
            np.frombuffer(base64.b64decode(row), "<f4") if isinstance(row, str) else row for row in ordered
        ]
        matrix = np.array(rows, np.float32)
    except (AttributeError, KeyError, TypeError, ValueError):
        matrix = np.zeros(0, np.float32)
    if matrix.ndim != 2 or not matrix.size or not np.isfinite(matrix).all():
        raise CallError(f"the reply does not hold {count} vectors of numbers, all of one length")
    return list(matrix)
