"""What a provider's protocol must supply, the records that cross that boundary, and how replies are read."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Protocol

import msgspec

from tablevault.builders.context import CallError
from tablevault.models.endpoint import Endpoint
from tablevault.models.prices import Usage
from tablevault.models.prompt_files import TEXT, PromptFile
from tablevault.models.refusals import Refusal, RowError
from tablevault.models.schemas import Schema
from tablevault.values.records import Record
from tablevault.values.text import shorten

Json = dict[str, Any]
Content = str | list[Json]
"""Of a message: text, or parts."""

CLOCK_SKEW = 900.0
"""Seconds by which this machine's clock may differ from the provider's."""

_TAGS = (("<think>", "</think>"), ("<thought>", "</thought>"), (r"\[THINK\]", r"\[/THINK\]"))
_LEADING = [re.compile(rf"\s*{start}(.*?)(?:{end}\s*|\Z)", re.DOTALL) for start, end in _TAGS]
# gpt-oss writes each message in a channel. Some servers drop the special tokens, and leave only the names.
_CHANNEL = re.compile(
    r"(?:<\|start\|>\w*)?<\|channel\|>(\w+).*?<\|message\|>(.*?)(?=<\|(?:end|return|call|start|channel)\|>|\Z)",
    re.DOTALL,
)
_STARTS_CHANNEL = re.compile(r"\s*(<\|start\|>\w*)?<\|channel\|>")
_BARE_CHANNELS = re.compile(r"analysis(.*?)assistantfinal(.*)", re.DOTALL)
_END_TAG = "</think>"
_END_LINE = re.compile(rf"^{_END_TAG}[ \t]*$\s*", re.MULTILINE)


class Answer(Record, frozen=True):
    model: str | None
    usage: Usage | None
    text: str | CallError
    """The complete text, or why there is none."""
    reasoning: str | None = None
    """Empty if the model reasoned and its words are withheld; None if it did not."""


class ToolUse(msgspec.Struct):
    """A model's request to run a tool."""

    id: str
    name: str
    arguments: str
    """JSON, unless the model has slipped."""


class CalledATool(CallError):
    def __init__(self) -> None:
        super().__init__("the model called a tool, and the builder has none", "fail_row")


class PendingBatch(msgspec.Struct):
    """The saved record of a batch that may exist at the provider."""

    tag: str
    """Starts each request's id, and tells this batch's results from any other's."""
    calls: list[str]
    time: float
    file: str | None
    id: str | None = None
    is_guess: bool = False
    """The id was found after a crash, and only the results can confirm it."""
    wrong_guesses: list[str] = []
    is_cancelled: bool = False


class BatchState(Record, frozen=True):
    is_over: bool
    was_cancelled: bool = False
    results: tuple[str, ...] = ()
    """The paths of its files of results."""
    failure: Refusal | None = None
    """Why the batch as a whole was turned down."""
    was_too_large: bool = False
    files: tuple[str, ...] = ()
    """The ids of the files of results that the provider keeps."""


class Provider(Protocol):
    request_bytes: int
    batch_requests: int
    batch_bytes: int
    limit_name: str
    """The parameter that limits the output."""
    path: str
    batches_path: str
    can_mark_answers: bool = True
    """Whether an assistant's turn can hold a cache marker."""

    def takes(self, schema: Schema) -> bool:
        """Whether a request can carry this schema in a field of its own."""
        return True

    def settings(self, model: str, parameters: Mapping[str, Any], schema: Schema | None) -> Json:
        """The part of a request that is the same for every row."""

    def output_limit(self, parameters: Mapping[str, Any]) -> int | None: ...

    def media_part(self, file: PromptFile) -> Json:
        """A PDF or an image."""

    def request(self, settings: Json, system: Content, messages: list[Json]) -> Json: ...

    def text_part(self, text: str) -> Json:
        return {"type": "text", "text": text}

    def file_part(self, file: PromptFile) -> Json:
        return self.text_part(file.as_text()) if file.media_type == TEXT else self.media_part(file)

    async def send(self, endpoint: Endpoint, request: Json) -> Json:
        return await endpoint.ask(self.path, request)

    def read(self, reply: Json, parameters: Mapping[str, Any]) -> Answer: ...

    def tool_settings(self, tools: Sequence[Json]) -> Json:
        """Each tool has a `name`, a `description` and the schema of its `parameters`."""

    def tool_uses(self, reply: Json) -> tuple[list[ToolUse], list[Json]]:
        """The tools that a reply calls, and the messages that stand for it in the next request."""

    def tool_results(self, results: Sequence[tuple[str, str, bool]]) -> list[Json]:
        """The messages that give, for the id of each use, its result and whether that is an error."""

    def batch_line(self, custom_id: str, request: Json) -> Json: ...

    def upload(self, endpoint: Endpoint, lines: list[bytes]) -> str | None:
        """Upload the requests, if the provider needs a file. It is free. Returns the file's id, if any."""
        return None

    def create_batch(self, endpoint: Endpoint, lines: list[bytes], file: str | None) -> str: ...

    def find_batch(self, endpoint: Endpoint, note: PendingBatch, others: Collection[str]) -> str | None:
        """The id of the note's batch, if that was created. If the note has no file, this is only a guess."""

    def batch_state(self, endpoint: Endpoint, batch: str) -> BatchState: ...

    def batch_result(self, endpoint: Endpoint, line: Json) -> Json | Refusal | None:
        """A request's reply, or its refusal, or None if it never ran."""

    def cancel_batch(self, endpoint: Endpoint, batch: str) -> None:
        endpoint.post(f"{self.batches_path}/{batch}/cancel")

    def delete_file(self, endpoint: Endpoint, file: str) -> None:
        """Only for a provider whose batches have files."""
        endpoint.send(lambda client: client.delete(f"/files/{file}", cast_to=bytes))

    def list_batches(self, endpoint: Endpoint, cursor: str) -> Iterator[Json]:
        """Every batch, newest first. `cursor` names the parameter that gives the next page."""
        page = endpoint.get(f"{self.batches_path}?limit=100")
        while items := page.get("data"):
            yield from items
            if not page.get("has_more"):
                return
            page = endpoint.get(f"{self.batches_path}?limit=100&{cursor}={items[-1]['id']}")


def id_of(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError("the reply holds no id")
    return value


def text_of(value: Any) -> str | None:
    return value if isinstance(value, str) else None


def refused(reason: Any = None) -> CallError:
    return RowError(f"the model refused: {shorten(reason, 300)}" if reason else "the model refused")


def no_answer(reply: Json) -> CallError:
    return CallError(f"the reply holds no answer: {shorten(reply, 300)}")


def cut_off(parameter: str, limit: int | None) -> CallError:
    """The error for a truncated answer. It is not retried: a repeat would be cut off and billed again."""
    at = "the server's own token limit" if limit is None else f"{limit} tokens"
    return CallError(f"the answer was cut off at {at}; raise {parameter} in parameters", "fail_row")


def split_reasoning(text: str, prompt: str) -> tuple[str | None, str]:
    """The reasoning that the text starts with, or None; and the rest."""
    for leading in _LEADING:
        if found := leading.match(text):
            return found[1].strip(), text[found.end() :]
    if _STARTS_CHANNEL.match(text):
        said = _CHANNEL.findall(text)
        thought = "\n".join(words for channel, words in said if channel != "final")
        return thought.strip(), "".join(words for channel, words in said if channel == "final")
    if found := _BARE_CHANNELS.match(text):
        return found[1].strip(), found[2]
    # Some chat templates write the opening tag themselves. A tag from the prompt is only being quoted.
    if (end := _END_LINE.search(text)) and _END_TAG not in prompt and "<think>" not in text[: end.start()]:
        return text[: end.start()].strip(), text[end.end() :]
    return None, text


def without_reasoning(text: str) -> str:
    """For answers on record, in which earlier releases left some forms of reasoning."""
    return split_reasoning(text, _END_TAG)[1]


def thoughts_in(parts: Any) -> str | None:
    """The reasoning among a reply's parts: empty if its words are withheld, and None if there is none."""
    thoughts = [
        _words([part.get(name) for name in ("thinking", "text", "summary", "content")])
        for part in (parts if isinstance(parts, list) else ())
        if isinstance(part, dict) and part.get("type") in ("thinking", "redacted_thinking", "reasoning")
    ]
    return "\n".join(filter(None, thoughts)) if thoughts else None


def _words(value: Any) -> str:
    if isinstance(value, list):
        return "".join(map(_words, value))
    return text_of(value.get("text") if isinstance(value, dict) else value) or ""
