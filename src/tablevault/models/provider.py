"""What a provider's protocol must supply, and the records that cross that boundary."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from tablevault.builders.context import CallError
from tablevault.models.attachments import Attachment
from tablevault.models.endpoint import Endpoint
from tablevault.models.prices import Usage
from tablevault.models.refusals import Refusal, RowError
from tablevault.models.schemas import Schema
from tablevault.values.text import shorten

Json = dict[str, Any]


@dataclass(frozen=True)
class Answer:
    model: str | None
    usage: Usage | None
    text: str | CallError
    """The complete text, or why there is none."""
    reasoning: str | None = None
    """Empty if the model reasoned and its words are withheld; None if it did not."""


@dataclass(frozen=True)
class BatchState:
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

    def takes(self, schema: Schema) -> bool:
        """Whether a request can carry this schema in a field of its own."""

    def settings(self, model: str, parameters: Mapping[str, Any], schema: Schema | None) -> Json:
        """The part of a request that is the same for every row."""

    def output_limit(self, parameters: Mapping[str, Any]) -> int | None: ...

    def part(self, file: Attachment) -> Json: ...

    def request(self, settings: Json, system: str, messages: list[Json]) -> Json: ...

    def text_part(self, text: str) -> Json: ...

    def send(self, endpoint: Endpoint, request: Json) -> Json: ...

    def read(self, reply: Json, parameters: Mapping[str, Any]) -> Answer: ...

    def batch_line(self, custom_id: str, request: Json) -> Json: ...

    def upload(self, endpoint: Endpoint, lines: list[bytes]) -> str | None:
        """Upload the requests, if the provider needs a file. It is free. Returns the file's id, if any."""

    def create_batch(self, endpoint: Endpoint, lines: list[bytes], file: str | None) -> str: ...

    def find_batch(
        self, endpoint: Endpoint, file: str | None, count: int, time: float, others: Collection[str]
    ) -> str | None:
        """The batch that was being created at `time`, if it was. With no `file` this is only a guess."""

    def batch_state(self, endpoint: Endpoint, batch: str) -> BatchState: ...

    def batch_result(self, endpoint: Endpoint, line: Json) -> Json | Refusal | None:
        """A request's reply, or its refusal, or None if it never ran."""

    def cancel_batch(self, endpoint: Endpoint, batch: str) -> None: ...

    def delete_file(self, endpoint: Endpoint, file: str) -> None: ...


CLOCK_SKEW = 900.0
"""Seconds by which this machine's clock may differ from the provider's."""


def listed(endpoint: Endpoint, path: str, after: str) -> Iterator[Json]:
    """Every item of a paged list, newest first. `after` is the name of its cursor."""
    page = endpoint.get(f"{path}?limit=100")
    while items := page.get("data"):
        yield from items
        if not page.get("has_more"):
            return
        page = endpoint.get(f"{path}?limit=100&{after}={items[-1]['id']}")


def id_of(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError("the reply holds no id")
    return value


def text_of(value: Any) -> str | None:
    return value if isinstance(value, str) else None


def refused(reason: Any = None) -> CallError:
    return RowError(f"the model refused: {shorten(reason, 300)}" if reason else "the model refused")


def called_a_tool() -> CallError:
    return CallError("the model called a tool, and a builder runs none", "fail_row")


def no_answer(reply: Json) -> CallError:
    return CallError(f"the reply holds no answer: {shorten(reply, 300)}")


def cut_off(parameter: str, limit: int | None) -> CallError:
    """The error for a truncated answer. It is not retried: a repeat would be cut off and billed again."""
    at = "the server's own token limit" if limit is None else f"{limit} tokens"
    return CallError(f"the answer was cut off at {at}; raise {parameter} in parameters", "fail_row")
