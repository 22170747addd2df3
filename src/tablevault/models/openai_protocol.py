"""OpenAI's chat completions, Responses API and batches, which compatible servers speak too."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tablevault.builders.context import CallError
from tablevault.models import provider, schemas
from tablevault.models.endpoint import Endpoint
from tablevault.models.prices import Usage, reported_cost, token_count
from tablevault.models.prompt_files import PDF, PromptFile
from tablevault.models.provider import Answer, Content, Json, PendingBatch, Provider, ToolUse, text_of
from tablevault.models.refusals import Refusal
from tablevault.models.services import KNOW_ONLY_MAX_TOKENS, TAKE_PDF_AS_IMAGE
from tablevault.values.text import shorten

_COMPLETE = ("stop", "eos", "eos_token")  # the last two from compatible servers
_MOST_ENUM_VALUES = 1000
_LONG_ENUM, _MOST_LONG_ENUM_CHARACTERS = 250, 15_000
_DAY = 86_400
# The least that Azure takes, and the most: results are paid for, and may be collected late.
_REQUESTS_EXPIRE = {"anchor": "created_at", "seconds": 14 * _DAY}
_RESULTS_EXPIRE = {"anchor": "created_at", "seconds": 30 * _DAY}

_ONLY_RESPONSES = re.compile(
    r"computer-use|codex-|(gpt|o\d)(-.*)?-"
    r"(pro|codex|deep-research|cyber|daybreak|rosalind|law|healthcare)(-|$)"
)
_CALLS_FOR_THE_CLIENT = ("function_call", "custom_tool_call", "computer_call", "local_shell_call")


class OpenAIProtocol(Provider):
    request_bytes = 50_000_000
    batch_requests = 50_000
    batch_bytes = 200_000_000
    limit_name = "max_completion_tokens"
    path = "/chat/completions"
    batches_path = "/batches"

    def __init__(self, service: str) -> None:
        self._service = service

    def settings(self, model: str, parameters: Mapping[str, Any], schema: schemas.Schema | None) -> Json:
        settings = {"model": model, **parameters}
        if self._service in KNOW_ONLY_MAX_TOKENS and self.limit_name in settings:
            settings["max_tokens"] = settings.pop(self.limit_name)
        if schema is not None:
            settings["response_format"] = {"type": "json_schema", "json_schema": _named_schema(schema)}
        return settings

    def output_limit(self, parameters: Mapping[str, Any]) -> int | None:
        return token_count(parameters, self._limit_in(parameters))

    def _limit_in(self, parameters: Mapping[str, Any]) -> str:
        """Some compatible servers know only the older name."""
        is_old = "max_tokens" in parameters and self.limit_name not in parameters
        return "max_tokens" if is_old else self.limit_name

    def media_part(self, file: PromptFile) -> Json:
        if file.media_type == PDF and self._service not in TAKE_PDF_AS_IMAGE:
            return {"type": "file", "file": {"filename": file.name, "file_data": file.data_url()}}
        return {"type": "image_url", "image_url": {"url": file.data_url()}}

    def request(self, settings: Json, system: Content, messages: list[Json]) -> Json:
        lead = [{"role": "system", "content": system}] if system else []
        return {**settings, "messages": [*lead, *messages]}

    def read(self, reply: Json, parameters: Mapping[str, Any]) -> Answer:
        model = text_of(reply.get("model"))
        usage, has_reasoned = _read_usage(reply, "prompt_tokens", "completion_tokens")
        if usage and "web_search_options" in parameters:
            usage = usage.but(web_searches=1)
        try:
            choice = reply["choices"][0]
            reason, message = choice.get("finish_reason"), choice["message"]
            said = text_of(message.get("reasoning_content")) or text_of(message.get("reasoning"))
            reasoning = said or provider.thoughts_in(message.get("content")) or ("" if has_reasoned else None)
            return Answer(model, usage, self._text(reason, message, parameters), reasoning)
        except (AttributeError, LookupError, TypeError):
            return Answer(model, usage, provider.no_answer(reply))

    def _text(self, reason: Any, message: Json, parameters: Mapping[str, Any]) -> str | CallError:
        content, refusal = message.get("content"), message.get("refusal")
        if reason == "length":
            return provider.cut_off(self._limit_in(parameters), self.output_limit(parameters))
        if refusal or str(reason).startswith("content_filter"):  # Gemini adds the category
            return provider.refused(refusal or reason)
        if reason in ("tool_calls", "function_call"):
            return provider.CalledATool()
        if reason not in _COMPLETE:
            return CallError(f"the answer is not complete: its finish_reason is {shorten(reason)}")
        if isinstance(content, list):
            return "".join(part["text"] for part in content if part["type"] == "text")
        return content if isinstance(content, str) else CallError("the answer holds no text")

    def tool_settings(self, tools: Sequence[Json]) -> Json:
        return {"tools": [{"type": "function", "function": each} for each in tools]}

    def tool_uses(self, reply: Json) -> tuple[list[ToolUse], list[Json]]:
        message = reply["choices"][0]["message"]
        calls = [(each["id"], each["function"]) for each in message.get("tool_calls") or ()]
        uses = [ToolUse(use, function["name"], function["arguments"]) for use, function in calls]
        # Reasoning models want their reasoning back with a tool's result.
        names = ("content", "tool_calls", "reasoning_content", "reasoning_details")
        kept = {name: message[name] for name in names if message.get(name)}
        return uses, [{"role": "assistant", "content": "", **kept}]

    def tool_results(self, results: Sequence[tuple[str, str, bool]]) -> list[Json]:
        return [{"role": "tool", "tool_call_id": use, "content": text} for use, text, _ in results]

    def batch_line(self, custom_id: str, request: Json) -> Json:
        return {"custom_id": custom_id, "method": "POST", "url": f"/v1{self.path}", "body": request}

    def upload(self, endpoint: Endpoint, lines: list[bytes]) -> str | None:
        file = ("batch.jsonl", b"\n".join([*lines, b""]))
        fields = {"file": file, "purpose": "batch", "expires_after": _REQUESTS_EXPIRE}
        reply = endpoint.send(lambda client: client.files.with_raw_response.create(**fields).http_response)
        return provider.id_of(endpoint.parse(reply.content)["id"])

    def create_batch(self, endpoint: Endpoint, lines: list[bytes], file: str | None) -> str:
        body: Json = {"input_file_id": file, "endpoint": f"/v1{self.path}", "completion_window": "24h"}
        body["output_expires_after"] = _RESULTS_EXPIRE
        return provider.id_of(endpoint.post(self.batches_path, body)["id"])

    def find_batch(self, endpoint: Endpoint, note: PendingBatch, others: Collection[str]) -> str | None:
        for batch in self.list_batches(endpoint, "after"):
            if batch["input_file_id"] == note.file:
                return provider.id_of(batch["id"])
            if batch["created_at"] < note.time - provider.CLOCK_SKEW:
                break
        return None

    def batch_state(self, endpoint: Endpoint, batch: str) -> provider.BatchState:
        found = endpoint.get(f"{self.batches_path}/{batch}")
        status, errors = found["status"], (found.get("errors") or {}).get("data") or [{}]
        is_over = status in ("completed", "failed", "expired", "cancelled")
        was_cancelled = status in ("cancelling", "cancelled")
        files = tuple(filter(None, (found.get("output_file_id"), found.get("error_file_id"))))
        results = tuple(f"/files/{file}/content" for file in files)
        failure = endpoint.refusal(400, errors[0]) if status == "failed" else None
        was_too_large = errors[0].get("code") == "token_limit_exceeded"
        return provider.BatchState(is_over, was_cancelled, results, failure, was_too_large, files)

    def batch_result(self, endpoint: Endpoint, line: Json) -> Json | Refusal | None:
        if response := line.get("response"):
            status, body = response["status_code"], response.get("body") or {}
            if status != 200:
                return endpoint.refusal(status, body)
            return endpoint.refusal_within(body) or dict(body)
        error = line.get("error") or {}
        never_ran = error.get("code") in ("batch_expired", "batch_cancelled")
        return None if never_ran else endpoint.refusal(500, error)


def _named_schema(schema: schemas.Schema) -> Json:
    """The schema as a request carries it: strict, unless strict mode would refuse or change it."""
    is_strict = schemas.can_be_strict(schema) and _has_plain_enums(schema)
    return {"name": "answer", "strict": is_strict, "schema": schemas.strict(schema) if is_strict else schema}


def _has_plain_enums(schema: schemas.Schema) -> bool:
    count = 0
    for part in schemas.parts(schema):
        values = [part["const"]] if "const" in part else part.get("enum", ())
        text = "".join(each for each in values if isinstance(each, str))
        is_too_long = len(values) > _LONG_ENUM and len(text) > _MOST_LONG_ENUM_CHARACTERS
        if is_too_long or '"' in text or "\n" in text:
            return False
        count += len(values)
    return count <= _MOST_ENUM_VALUES


def _read_usage(reply: Json, input_name: str, output_name: str) -> tuple[Usage | None, bool]:
    """All that was billed, and whether some of it was reasoning."""
    counts: Any = reply.get("usage")
    given, shown, total = (token_count(counts, name) for name in (input_name, output_name, "total_tokens"))
    if given is None or (shown is None and total is None):
        return None, False
    shown = shown or 0
    reasoning = token_count(counts.get(f"{output_name}_details"), "reasoning_tokens") or 0
    # Gemini and xAI leave reasoning out of the output's count, and have it in the total.
    made = max(shown, (total or 0) - given)
    if reasoning > made:
        made += reasoning
    details = counts.get(f"{input_name}_details")
    read = token_count(details, "cached_tokens") or token_count(counts, "prompt_cache_hit_tokens") or 0
    written, tier = token_count(details, "cache_write_tokens") or 0, text_of(reply.get("service_tier"))
    usage = Usage(given, made, read, written, tier=tier, reported_cost=reported_cost(counts))
    return usage, bool(reasoning) or made > shown


def has_only_responses(model: str) -> bool:
    """By its name, so that planning need not load the SDK. A test holds this to the SDK's list."""
    return _ONLY_RESPONSES.match(model) is not None


class ResponsesProtocol(OpenAIProtocol):
    """The only API that some models have. Its batches are those of chat."""

    limit_name = "max_output_tokens"
    path = "/responses"
    can_mark_answers = False

    def settings(self, model: str, parameters: Mapping[str, Any], schema: schemas.Schema | None) -> Json:
        # Unlike chat, this API keeps each request unless it is told not to.
        settings = {"model": model, "store": False, **parameters}
        if schema is not None:
            form = {"type": "json_schema", **_named_schema(schema)}
            settings["text"] = {**parameters.get("text", {}), "format": form}
        return settings

    def _limit_in(self, parameters: Mapping[str, Any]) -> str:
        return self.limit_name

    def media_part(self, file: PromptFile) -> Json:
        if file.media_type == PDF:
            return {"type": "input_file", "filename": file.name, "file_data": file.data_url()}
        return {"type": "input_image", "image_url": file.data_url(), "detail": "auto"}

    def text_part(self, text: str) -> Json:
        return {"type": "input_text", "text": text}

    def request(self, settings: Json, system: Content, messages: list[Json]) -> Json:
        if isinstance(system, list):  # `instructions` is plain text, and can hold no cache marker
            system, messages = "", [{"role": "developer", "content": system}, *messages]
        items = [{"type": "message", **each} for each in messages]  # llama.cpp needs the type
        return {**settings, **({"instructions": system} if system else {}), "input": items}

    def read(self, reply: Json, parameters: Mapping[str, Any]) -> Answer:
        model = text_of(reply.get("model"))
        usage, has_reasoned = _read_usage(reply, "input_tokens", "output_tokens")
        try:
            items = reply["output"]
            if usage:
                files = sum(item["type"] == "file_search_call" for item in items)
                usage = usage.but(web_searches=sum(map(_is_web_search, items)), file_searches=files)
            reasoning = provider.thoughts_in(items) or ("" if has_reasoned else None)
            return Answer(model, usage, self._output(reply, parameters), reasoning)
        except (AttributeError, LookupError, TypeError):
            return Answer(model, usage, provider.no_answer(reply))

    def _output(self, reply: Json, parameters: Mapping[str, Any]) -> str | CallError:
        items, reason = reply["output"], (reply.get("incomplete_details") or {}).get("reason")
        # Commentary is what a model says between its tool calls.
        messages = [item for item in items if item["type"] == "message" and item.get("phase") != "commentary"]
        parts = [part for message in messages for part in message["content"]]
        refusal = next((part["refusal"] for part in parts if part["type"] == "refusal"), None)
        if reason == "max_output_tokens":
            return provider.cut_off(self.limit_name, self.output_limit(parameters))
        if refusal or reason == "content_filter":
            return provider.refused(refusal or reason)
        if any(item["type"] in _CALLS_FOR_THE_CLIENT for item in items):
            return provider.CalledATool()
        if reply.get("status") != "completed":
            why = reason or reply.get("error") or reply.get("status")
            return CallError(f"the answer is not complete: {shorten(why, 300)}")
        if not messages:
            return CallError("the answer holds no text")
        return "".join(part["text"] for part in parts if part["type"] == "output_text")

    def tool_settings(self, tools: Sequence[Json]) -> Json:
        listed = [{"type": "function", **each, "strict": False} for each in tools]
        return {"tools": listed, "include": ["reasoning.encrypted_content"]}

    def tool_uses(self, reply: Json) -> tuple[list[ToolUse], list[Json]]:
        calls = (each for each in reply["output"] if each["type"] == "function_call")
        return [ToolUse(each["call_id"], each["name"], each["arguments"]) for each in calls], reply["output"]

    def tool_results(self, results: Sequence[tuple[str, str, bool]]) -> list[Json]:
        return [{"type": "function_call_output", "call_id": use, "output": text} for use, text, _ in results]


def _is_web_search(item: Json) -> bool:
    """Opening a page and looking within it have no fee."""
    return item["type"] == "web_search_call" and (item.get("action") or {}).get("type") in ("search", None)
