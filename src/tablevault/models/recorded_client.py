"""`recorded`: make the requests of an OpenAI or Anthropic SDK client into steps."""

import copy
import datetime as dt
import inspect
import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Self, TypeVar, cast

from tablevault.builders.context import CallError, record_detail, report_usage
from tablevault.builders.spec import Estimate
from tablevault.builders.steps import PendingStep, is_in_run
from tablevault.errors import ArgumentError
from tablevault.models.chat import LLMBuilder
from tablevault.models.provider import Json

Client = TypeVar("Client")

_MODEL_PATHS = ("/chat/completions", "/responses", "/messages", "/embeddings")


class _Unanswered(CallError):
    """The SDK gets the response all the same, and retries or raises as it would."""

    def __init__(self, response: Any) -> None:
        super().__init__(f"the server answered {response.status_code}")
        self.response = response


def recorded(client: Client, *, price: Mapping[str, float] | None = None) -> Client:
    """A copy of an SDK client, plain or async, whose model requests are steps of the running call.

    It is for agent frameworks that take a client. `price` is USD per million `input` and `output` tokens, for
    a model with no list price. A streamed request is refused. Outside a run, requests just go through.
    """
    given: Any = client
    sdk = next(
        (
            e
            for kind in type(client).__mro__
            if (e := kind.__module__.partition(".")[0]) in ("openai", "anthropic")
        ),
        None,
    )
    if sdk is None or not hasattr(given, "_client"):
        raise ArgumentError(
            f"recorded() takes an OpenAI or Anthropic client, and not {type(client).__name__}"
        )
    http, original = copy.copy(given._client), given._client
    exchange = partial(_Exchange.of, sdk, str(given.base_url).rstrip("/"), price)

    def send(request: Any, **options: Any) -> Any:
        if (found := exchange(request)) is None:
            return original.send(request, **options)

        def work() -> Any:
            return found.recorded(original.send(request, **options | {"stream": False}))

        try:
            return found.response(found.step.run(work, estimate=found.estimate))
        except _Unanswered as error:
            return error.response

    async def send_async(request: Any, **options: Any) -> Any:
        if (found := exchange(request)) is None:
            return await original.send(request, **options)

        async def work() -> Any:
            return found.recorded(await original.send(request, **options | {"stream": False}))

        try:
            return found.response(await found.step.run_async(work, estimate=found.estimate))
        except _Unanswered as error:
            return error.response

    # The SDK closes its HTTP client when it is collected, so the copy must keep the first one alive.
    http.send, http.copied_from = send_async if inspect.iscoroutinefunction(original.send) else send, client
    return cast(Client, given.copy(http_client=http))


@dataclass
class _Exchange:
    request: Any
    body: Json
    spec: LLMBuilder
    step: PendingStep
    estimate: Estimate | None = None

    @classmethod
    def of(cls, sdk: str, url: str, price: Mapping[str, float] | None, request: Any) -> Self | None:
        """None for a request that is not recorded."""
        path = request.url.path
        if not is_in_run() or request.method != "POST" or not path.endswith(_MODEL_PATHS):
            return None
        body = json.loads(request.content)
        step = PendingStep([request.url.host, request.url.port, path, json.dumps(body)])
        if body.get("stream"):
            step.log.refuse("recorded(client) cannot record a streamed request; ask without stream=True")
        model, api = f"{sdk}/{body.get('model')}", "responses" if path.endswith("/responses") else "chat"
        found = cls(
            request, body, _spec(model, url, api if sdk == "openai" else None, json.dumps(price)), step
        )
        if not step.found and step.log.is_capped() and not found.spec.is_free():
            if found.spec.unpriced():
                step.log.refuse(
                    f'max_cost cannot be enforced, as "{model}" has no known price; give recorded() a price',
                    for_cost=True,
                )
            found.estimate = found.spec.estimate({"prompt": request.content.decode()})
        return found

    def recorded(self, response: Any) -> Json:
        record_detail(requested_model=self.spec.model, request=self.body, status=response.status_code)
        with suppress(LookupError, TypeError):
            if isinstance(said := (self.body.get("messages") or self.body["input"])[-1]["content"], str):
                record_detail(prompt=said)
        if response.status_code >= 300:
            report_usage(0.0)
            raise _Unanswered(response)
        answer = self.spec.protocol.read(reply := response.json(), self.body)
        record_detail(
            model=answer.model, reply={name: each for name, each in reply.items() if name != "data"}
        )
        self.spec.pricing.report(answer.usage, answer.model)
        return dict(reply)

    def response(self, reply: Json) -> Any:
        http = sys.modules[type(self.request).__module__.partition(".")[0]]
        response = http.Response(200, json=reply, request=self.request)
        response.elapsed = dt.timedelta()
        return response


@lru_cache(maxsize=64)
def _spec(model: str, url: str, api: str | None, price: str) -> LLMBuilder:
    """Only for its prices, and to read its replies."""
    fields = {"model": model, "base_url": url, "api": api, "price": json.loads(price), "prompt": ""}
    return LLMBuilder.model_validate({"builder_type": "LLMBuilder", "changed_columns": "answer", **fields})
