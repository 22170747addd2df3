"""OpenAI's chat completions and batches, which compatible servers speak too."""

from collections.abc import Collection, Mapping
from typing import Any

from tablevault.builders.context import CallError
from tablevault.models import schemas
from tablevault.models.attachments import PDF, TEXT, Attachment
from tablevault.models.endpoint import Endpoint
from tablevault.models.prices import Usage, token_count
from tablevault.models.provider import CLOCK_SKEW, Answer, BatchState, Json, cut_off, id_of, listed, text_of
from tablevault.models.refusals import Refusal
from tablevault.values.text import shorten

_BATCH_URL = "/v1/chat/completions"
_COMPLETE = ("stop", "eos", "eos_token")  # the last two from compatible servers


class OpenAIProtocol:
    request_bytes = 50_000_000
    batch_requests = 50_000
    batch_bytes = 200_000_000

    def settings(self, model: str, parameters: Mapping[str, Any], schema: schemas.Schema | None) -> Json:
        settings = {"model": model, **parameters}
        if schema is not None:
            is_strict = schemas.can_be_strict(schema)
            sent = schemas.strict(schema) if is_strict else schema
            settings["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "answer", "strict": is_strict, "schema": sent},
            }
        return settings

    def output_limit(self, parameters: Mapping[str, Any]) -> int | None:
        return token_count(parameters, _limit_name(parameters))

    def part(self, file: Attachment) -> Json:
        if file.media_type == TEXT:
            return {"type": "text", "text": file.as_text()}
        url = f"data:{file.media_type};base64,{file.base64()}"
        if file.media_type == PDF:
            return {"type": "file", "file": {"filename": file.name, "file_data": url}}
        return {"type": "image_url", "image_url": {"url": url}}

    def request(self, settings: Json, system: str, content: str | list[Json]) -> Json:
        lead = [{"role": "system", "content": system}] if system else []
        return {**settings, "messages": [*lead, {"role": "user", "content": content}]}

    def send(self, endpoint: Endpoint, request: Json) -> Json:
        return endpoint.post("/chat/completions", request)

    def read(self, reply: Json, parameters: Mapping[str, Any]) -> Answer:
        counts, usage = reply.get("usage"), None
        given, made = token_count(counts, "prompt_tokens"), token_count(counts, "completion_tokens")
        if counts and given is not None and made is not None:
            cached = token_count(counts.get("prompt_tokens_details"), "cached_tokens") or 0
            usage = Usage(given, made, cached, tier=text_of(reply.get("service_tier")))
        return Answer(text_of(reply.get("model")), usage, self._text(reply, parameters))

    def _text(self, reply: Json, parameters: Mapping[str, Any]) -> str | CallError:
        try:
            choice = reply["choices"][0]
            reason, message = choice.get("finish_reason"), choice["message"]
            content, refusal = message.get("content"), message.get("refusal")
        except (AttributeError, LookupError, TypeError):
            return CallError(f"the reply holds no answer: {shorten(reply, 300)}")
        if reason == "length":
            return cut_off(_limit_name(parameters), self.output_limit(parameters))
        if refusal or reason == "content_filter":
            return CallError(f"the model refused: {shorten(refusal or reason, 300)}", "fail_row")
        if reason in ("tool_calls", "function_call"):
            return CallError("the model called a tool, and a builder runs none", "fail_row")
        if reason not in _COMPLETE or not isinstance(content, str):
            return CallError(f"the answer is not complete: its finish_reason is {shorten(reason)}")
        return content

    def batch_line(self, custom_id: str, request: Json) -> Json:
        return {"custom_id": custom_id, "method": "POST", "url": _BATCH_URL, "body": request}

    def upload(self, endpoint: Endpoint, lines: list[bytes]) -> str | None:
        file = ("batch.jsonl", b"\n".join([*lines, b""]))
        reply = endpoint.send(
            lambda client: client.files.with_raw_response.create(file=file, purpose="batch").http_response
        )
        return id_of(endpoint.parse(reply.content)["id"])

    def create_batch(self, endpoint: Endpoint, lines: list[bytes], file: str | None) -> str:
        body = {"input_file_id": file, "endpoint": _BATCH_URL, "completion_window": "24h"}
        return id_of(endpoint.post("/batches", body)["id"])

    def find_batch(
        self, endpoint: Endpoint, file: str | None, count: int, time: float, others: Collection[str]
    ) -> str | None:
        for batch in listed(endpoint, "/batches", "after"):
            if batch["input_file_id"] == file:
                return id_of(batch["id"])
            if batch["created_at"] < time - CLOCK_SKEW:
                break
        return None

    def batch_state(self, endpoint: Endpoint, batch: str) -> BatchState:
        found = endpoint.get(f"/batches/{batch}")
        status = found["status"]
        files = (found.get("output_file_id"), found.get("error_file_id"))
        errors = (found.get("errors") or {}).get("data") or [{}]
        return BatchState(
            is_over=status in ("completed", "failed", "expired", "cancelled"),
            was_cancelled=status in ("cancelling", "cancelled"),
            results=tuple(f"/files/{file}/content" for file in files if file),
            failure=endpoint.refusal(400, errors[0]) if status == "failed" else None,
            was_too_large=errors[0].get("code") == "token_limit_exceeded",
        )

    def batch_result(self, endpoint: Endpoint, line: Json) -> Json | Refusal | None:
        if response := line.get("response"):
            status, body = response["status_code"], response.get("body") or {}
            return dict(body) if status == 200 else endpoint.refusal(status, body)
        error = line.get("error") or {}
        never_ran = error.get("code") in ("batch_expired", "batch_cancelled")
        return None if never_ran else endpoint.refusal(500, error)

    def cancel_batch(self, endpoint: Endpoint, batch: str) -> None:
        endpoint.post(f"/batches/{batch}/cancel")


def _limit_name(parameters: Mapping[str, Any]) -> str:
    """Some compatible servers know only the older name."""
    is_old = "max_tokens" in parameters and "max_completion_tokens" not in parameters
    return "max_tokens" if is_old else "max_completion_tokens"
