"""`recorded`: make the requests of an OpenAI or Anthropic SDK client into steps."""

import copy
import datetime as dt
import inspect
import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, TypeVar, cast

from tablevault.builders.context import CallError, record_detail, report_usage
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
    packages = (kind.__module__.partition(".")[0] for kind in type(client).__mro__)
    sdk = next((name for name in packages if name in ("openai", "anthropic")), None)
    if sdk is None or not hasattr(given, "_client"):
        kind = type(client).__name__
        raise ArgumentError(f"recorded() takes an OpenAI or Anthropic client, and not {kind}")
    http, original = copy.copy(given._client), given._client
    exchange = partial(_Exchange, sdk, str(given.base_url).rstrip("/"), price)

    def send(request: Any, **options: Any) -> Any:
        if not _is_recorded(request):
            return original.send(request, **options)
        found = exchange(request)

        def work() -> Any:
            return found.recorded(original.send(request, **options | {"stream": False}))

        try:
            return found.response(found.step.run(work, estimate=found.estimate))
        except _Unanswered as error:
            return error.response

    async def send_async(request: Any, **options: Any) -> Any:
        if not _is_recorded(request):
            return await original.send(request, **options)
        found = exchange(request)

        async def work() -> Any:
            return found.recorded(await original.send(request, **options | {"stream": False}))

        try:
            return found.response(await found.step.run_async(work, estimate=found.estimate))
        except _Unanswered as error:
            return error.response

    # The SDK closes its HTTP client when it is collected, so the copy must keep the first one alive.
    http.send, http.copied_from = send_async if inspect.iscoroutinefunction(original.send) else send, client
    return cast(Client, given.copy(http_client=http))


def _is_recorded(request: Any) -> bool:
    return is_in_run() and request.method == "POST" and request.url.path.endswith(_MODEL_PATHS)


class _Exchange:
    """One request of the SDK, with its step."""

    def __init__(self, sdk: str, url: str, price: Mapping[str, float] | None, request: Any) -> None:
        path, body = request.url.path, json.loads(request.content)
        self.request, self.body = request, body
        self.step = step = PendingStep([request.url.host, request.url.port, path, json.dumps(body)])
        if body.get("stream"):
            step.log.refuse("recorded(client) cannot record a streamed request; ask without stream=True")
        model, api = f"{sdk}/{body.get('model')}", "responses" if path.endswith("/responses") else "chat"
        self.spec = spec = _spec(model, url, api if sdk == "openai" else None, json.dumps(price))
        self.estimate = None
        if not step.found and step.log.is_capped() and not spec.is_free():
            if spec.unpriced():
                why = f'"{model}" has no known price; give recorded() a price'
                step.log.refuse(f"max_cost cannot be enforced, as {why}", for_cost=True)
            self.estimate = spec.estimate({"prompt": request.content.decode()})

    def recorded(self, response: Any) -> Json:
        record_detail(requested_model=self.spec.model, request=self.body, status=response.status_code)
        with suppress(LookupError, TypeError):
            if isinstance(said := (self.body.get("messages") or self.body["input"])[-1]["content"], str):
                record_detail(prompt=said)
        if response.status_code >= 300:
            report_usage(0.0)
            raise _Unanswered(response)
        answer = self.spec.protocol.read(reply := response.json(), self.body)
        without_vectors = {name: each for name, each in reply.items() if name != "data"}
        record_detail(model=answer.model, reply=without_vectors)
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
    return LLMBuilder.without_table(fields)
