"""OpenAI's Responses API, which is the only one that some models have. Its batches are those of chat."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tablevault.builders.context import CallError
from tablevault.models import schemas
from tablevault.models.attachments import PDF, TEXT, Attachment
from tablevault.models.openai_protocol import OpenAIProtocol, named_schema, read_usage
from tablevault.models.provider import Answer, Json, called_a_tool, cut_off, no_answer, refused, text_of
from tablevault.models.reasoning import thoughts_in
from tablevault.values.text import shorten

_ONLY_RESPONSES = re.compile(
    r"computer-use|codex-|(gpt|o\d)(-.*)?-"
    r"(pro|codex|deep-research|cyber|daybreak|rosalind|law|healthcare)(-|$)"
)
_CALLS_FOR_THE_CLIENT = ("function_call", "custom_tool_call", "computer_call", "local_shell_call")


def has_only_responses(model: str) -> bool:
    """By its name, so that planning need not load the SDK. A test holds this to the SDK's list."""
    return _ONLY_RESPONSES.match(model) is not None


class ResponsesProtocol(OpenAIProtocol):
    limit_name = "max_output_tokens"
    path = "/responses"

    def settings(self, model: str, parameters: Mapping[str, Any], schema: schemas.Schema | None) -> Json:
        # Unlike chat, this API keeps each request unless it is told not to.
        settings = {"model": model, "store": False, **parameters}
        if schema is not None:
            form = {"type": "json_schema", **named_schema(schema)}
            settings["text"] = {**parameters.get("text", {}), "format": form}
        return settings

    def _limit_in(self, parameters: Mapping[str, Any]) -> str:
        return self.limit_name

    def part(self, file: Attachment) -> Json:
        if file.media_type == TEXT:
            return self.text_part(file.as_text())
        if file.media_type == PDF:
            return {"type": "input_file", "filename": file.name, "file_data": file.data_url()}
        return {"type": "input_image", "image_url": file.data_url(), "detail": "auto"}

    def text_part(self, text: str) -> Json:
        return {"type": "input_text", "text": text}

    def request(self, settings: Json, system: str, messages: list[Json]) -> Json:
        items = [{"type": "message", **each} for each in messages]  # llama.cpp needs the type
        return {**settings, **({"instructions": system} if system else {}), "input": items}

    def read(self, reply: Json, parameters: Mapping[str, Any]) -> Answer:
        model = text_of(reply.get("model"))
        usage, has_reasoned = read_usage(reply, "input_tokens", "output_tokens")
        try:
            items = reply["output"]
            if usage:
                files = sum(item["type"] == "file_search_call" for item in items)
                usage = replace(usage, web_searches=sum(map(_is_web_search, items)), file_searches=files)
            reasoning = thoughts_in(items) or ("" if has_reasoned else None)
            return Answer(model, usage, self._output(reply, parameters), reasoning)
        except (AttributeError, LookupError, TypeError):
            return Answer(model, usage, no_answer(reply))

    def _output(self, reply: Json, parameters: Mapping[str, Any]) -> str | CallError:
        reason = (reply.get("incomplete_details") or {}).get("reason")
        # Commentary is what a model says between its tool calls.
        messages = [
            item
            for item in reply["output"]
            if item["type"] == "message" and item.get("phase") != "commentary"
        ]
        parts = [part for message in messages for part in message["content"]]
        refusal = next((part["refusal"] for part in parts if part["type"] == "refusal"), None)
        if reason == "max_output_tokens":
            return cut_off(self.limit_name, self.output_limit(parameters))
        if refusal or reason == "content_filter":
            return refused(refusal or reason)
        if any(item["type"] in _CALLS_FOR_THE_CLIENT for item in reply["output"]):
            return called_a_tool()
        if reply.get("status") != "completed":
            why = reason or reply.get("error") or reply.get("status")
            return CallError(f"the answer is not complete: {shorten(why, 300)}")
        if not messages:
            return CallError("the answer holds no text")
        return "".join(part["text"] for part in parts if part["type"] == "output_text")


def _is_web_search(item: Json) -> bool:
    """Opening a page and looking within it have no fee."""
    return bool(
        item["type"] == "web_search_call" and (item.get("action") or {}).get("type") in ("search", None)
    )
