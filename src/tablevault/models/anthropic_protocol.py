"""Anthropic's messages and message batches."""

import asyncio
import json
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any

from tablevault.builders.context import CallError
from tablevault.models import provider, schemas
from tablevault.models.endpoint import Endpoint
from tablevault.models.prices import Usage, reported_cost, token_count
from tablevault.models.prompt_files import PDF, PromptFile
from tablevault.models.provider import CLOCK_SKEW, Answer, BatchState, Content, Json, PendingBatch, Provider
from tablevault.models.refusals import Refusal, RowError, status_of
from tablevault.values.text import shorten

_DEFAULT_MAX_TOKENS = 4096
_STREAM_ABOVE = 8192
"""A longer answer may take so long that an idle connection would be dropped."""
_MOST_UNIONS, _MOST_OPTIONAL = 16, 24


class AnthropicProtocol(Provider):
    request_bytes = 32_000_000
    batch_requests = 100_000
    batch_bytes = 256_000_000
    limit_name = "max_tokens"
    path = "/v1/messages"
    batches_path = "/v1/messages/batches"

    def takes(self, schema: schemas.Schema) -> bool:
        return _structured(schema) is not None

    def settings(self, model: str, parameters: Mapping[str, Any], schema: schemas.Schema | None) -> Json:
        settings = {"model": model, "max_tokens": _DEFAULT_MAX_TOKENS, **parameters}
        if schema is not None:
            form = {"type": "json_schema", "schema": _structured(schema)}
            settings["output_config"] = {**parameters.get("output_config", {}), "format": form}
        return settings

    def output_limit(self, parameters: Mapping[str, Any]) -> int:
        return token_count(parameters, "max_tokens") or _DEFAULT_MAX_TOKENS

    def media_part(self, file: PromptFile) -> Json:
        source = {"type": "base64", "media_type": file.media_type, "data": file.base64()}
        return {"type": "document" if file.media_type == PDF else "image", "source": source}

    def request(self, settings: Json, system: Content, messages: list[Json]) -> Json:
        return {**settings, **({"system": system} if system else {}), "messages": messages}

    async def send(self, endpoint: Endpoint, request: Json) -> Json:
        if self.output_limit(request) <= _STREAM_ABOVE:
            return await endpoint.ask(self.path, request)
        events = await endpoint.exchange(self.path, {**request, "stream": True})
        return endpoint.parse(await asyncio.to_thread(endpoint.send, partial(_final_message, events)))

    def read(self, reply: Json, parameters: Mapping[str, Any]) -> Answer:
        counts, usage = reply.get("usage"), None
        given, made = token_count(counts, "input_tokens"), token_count(counts, "output_tokens")
        if counts and given is not None and made is not None:
            read = token_count(counts, "cache_read_input_tokens") or 0
            written = token_count(counts, "cache_creation_input_tokens") or 0
            for_an_hour = token_count(counts.get("cache_creation"), "ephemeral_1h_input_tokens") or 0
            searches = token_count(counts.get("server_tool_use"), "web_search_requests") or 0
            tokens = (given + read + written, made, read, written, for_an_hour)
            is_fast, cost = counts.get("speed") == "fast", reported_cost(counts)
            usage = Usage(*tokens, is_fast=is_fast, web_searches=searches, reported_cost=cost)
        reasoning = provider.thoughts_in(reply.get("content"))
        return Answer(provider.text_of(reply.get("model")), usage, self._text(reply, parameters), reasoning)

    def _text(self, reply: Json, parameters: Mapping[str, Any]) -> str | CallError:
        reason = reply.get("stop_reason")
        if reason == "max_tokens":
            return provider.cut_off("max_tokens", self.output_limit(parameters))
        if reason == "model_context_window_exceeded":
            return RowError("the answer was cut off by the context window; shorten the prompt")
        if reason == "refusal":
            return provider.refused()
        if reason in ("tool_use", "pause_turn"):
            return provider.CalledATool()
        if reason not in ("end_turn", "stop_sequence"):
            return CallError(f"the answer is not complete: its stop_reason is {shorten(reason)}")
        try:
            texts = [block["text"] for block in reply["content"] if block["type"] == "text"]
            return "".join(texts) if texts else CallError("the answer holds no text")
        except (KeyError, TypeError):
            return provider.no_answer(reply)

    def tool_settings(self, tools: Sequence[Json]) -> Json:
        names = {"name": "name", "description": "description", "input_schema": "parameters"}
        return {"tools": [{own: each[name] for own, name in names.items()} for each in tools]}

    def tool_uses(self, reply: Json) -> tuple[list[provider.ToolUse], list[Json]]:
        calls = (each for each in reply["content"] if each["type"] == "tool_use")
        uses = [provider.ToolUse(each["id"], each["name"], json.dumps(each["input"])) for each in calls]
        return uses, [{"role": "assistant", "content": reply["content"]}]

    def tool_results(self, results: Sequence[tuple[str, str, bool]]) -> list[Json]:
        parts = [
            {"type": "tool_result", "tool_use_id": use, "content": text, "is_error": has_failed}
            for use, text, has_failed in results
        ]
        return [{"role": "user", "content": parts}]

    def batch_line(self, custom_id: str, request: Json) -> Json:
        return {"custom_id": custom_id, "params": request}

    def create_batch(self, endpoint: Endpoint, lines: list[bytes], file: str | None) -> str:
        body = b'{"requests":[' + b",".join(lines) + b"]}"
        reply = endpoint.send(lambda client: client.post(self.batches_path, cast_to=bytes, content=body))
        return provider.id_of(endpoint.parse(reply)["id"])

    def find_batch(self, endpoint: Endpoint, note: PendingBatch, others: Collection[str]) -> str | None:
        """A batch here has no label, so take the one of the right size that is nearest in time."""
        gaps: dict[str, float] = {}
        for batch in self.list_batches(endpoint, "after_id"):
            gap = datetime.fromisoformat(batch["created_at"]).timestamp() - note.time
            if gap < -CLOCK_SKEW:
                break
            fits = gap < 2 * CLOCK_SKEW and sum(batch["request_counts"].values()) == len(note.calls)
            if fits and batch["id"] not in others:
                gaps[batch["id"]] = abs(gap)
        return min(gaps, key=gaps.__getitem__, default=None)

    def batch_state(self, endpoint: Endpoint, batch: str) -> BatchState:
        found = endpoint.get(f"{self.batches_path}/{batch}")
        # Not its results_url: the key goes to this endpoint and to no address that a reply names.
        results = (f"{self.batches_path}/{batch}/results",)
        is_over = found["processing_status"] == "ended"
        return BatchState(is_over, bool(found.get("cancel_initiated_at")), results)

    def batch_result(self, endpoint: Endpoint, line: Json) -> Json | Refusal | None:
        result = line["result"]
        if result["type"] == "errored":
            return endpoint.refusal(status_of(result["error"]), result["error"])
        return dict(result["message"]) if result["type"] == "succeeded" else None


def _final_message(events: bytes, client: Any) -> bytes:
    """The message that a whole stream adds up to. The client knows how its cloud frames the events."""
    import httpx2
    from anthropic import NOT_GIVEN, Stream
    from anthropic.lib.streaming import MessageStream
    from anthropic.types import RawMessageStreamEvent

    response = httpx2.Response(200, content=events, request=httpx2.Request("POST", client.base_url))
    kind: Any = RawMessageStreamEvent
    stream: Any = MessageStream(Stream(cast_to=kind, response=response, client=client), NOT_GIVEN)
    return str(stream.get_final_message().to_json(warnings=False)).encode()


def _structured(schema: schemas.Schema) -> schemas.Schema | None:
    """The schema as structured output takes it, with its limits moved into descriptions; else None."""
    from anthropic import transform_schema

    if not schemas.can_be_strict(schema) or schemas.is_recursive(schema):
        return None
    parts = list(schemas.parts(schema))
    unions = sum("anyOf" in part or "oneOf" in part or isinstance(part.get("type"), list) for part in parts)
    optional = sum(len(part.get("properties", {}).keys() - set(part.get("required", ()))) for part in parts)
    if unions > _MOST_UNIONS or optional > _MOST_OPTIONAL:
        return None
    try:
        return transform_schema(schema)
    except ValueError:
        return None
