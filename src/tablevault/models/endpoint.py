"""A server that speaks a provider's protocol: send it requests, and keep secrets out of its replies."""

import importlib
import json
import re
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tablevault.builders.context import CallError
from tablevault.models.address import Address
from tablevault.models.clients import is_sign_in_error, new_client, read_key, read_secret
from tablevault.models.refusals import (
    Refusal,
    Unreachable,
    WebPage,
    error_in,
    refusal,
    retry_after,
    status_of,
)

T = TypeVar("T")

_HIDDEN = "[API key]"
_MASKED_KEY = re.compile(r"[\w-]+\*{3,}[\w-]*")
_SECRET_HEADER = re.compile("auth|key|token|secret|cookie", re.IGNORECASE)
# A shorter key is a placeholder such as "ollama", and hiding it would garble ordinary text.
_SHORTEST_SECRET = 8
_SHORTEST_SECRET_IN_ANSWERS = 16


class Endpoint:
    """Threads may share it. The SDK and the key are first needed by the first request."""

    def __init__(self, address: Address, timeout: float, headers_env: Mapping[str, str]) -> None:
        self.address, self._timeout, self._headers_env = address, timeout, headers_env
        self._lock = threading.Lock()
        self._client: Any = None
        self._sdk: Any = None
        self._signs_in = False
        self._secrets: list[str] = []
        """Hidden wherever a server repeats them."""
        self._header_values: list[str] = []
        """Hidden in errors. An answer may well hold the value of a header such as X-Title."""

    def connect(self) -> Any:
        with self._lock:
            if self._client is None:
                key = read_key(self.address)
                headers = {
                    name: read_secret(variable, f"value for the header {name}")
                    for name, variable in self._headers_env.items()
                }
                # The last word, as a server may repeat a token without its "Bearer".
                words = {name: value.split()[-1] for name, value in headers.items()}
                self._secrets = [key or "", *(words[name] for name in words if _SECRET_HEADER.search(name))]
                self._header_values, self._signs_in = list(headers.values()), key is None
                self._sdk = importlib.import_module(self.address.service.sdk)
                self._client = new_client(self.address, key, headers, self._timeout)
            return self._client

    def close(self) -> None:
        if self._client is not None:
            self._client.close()

    def send(self, request: Callable[[Any], T]) -> T:
        """Run `request` with the SDK's client. Raises `CallError`, which never holds the key."""
        client = self.connect()
        failure: CallError
        try:
            return request(client)
        except self._sdk.APIStatusError as error:
            # An error inside a stream comes under the status of its successful start.
            status = error.status_code if error.status_code >= 300 else status_of(error.body)
            body = self._hidden_in_error(json.dumps(error.body))
            body = _MASKED_KEY.sub(_HIDDEN, body) if status in (400, 401) else body
            failure = self.refusal(status, json.loads(body), retry_after(error.response.headers))
        except self._sdk.APITimeoutError:
            message = f"{self.address.shown} did not answer in time; timeout is {self._timeout:g} s."
            failure = Refusal(message, "retry")
        except Exception as error:  # a stream that breaks raises the HTTP library's own errors
            if is_sign_in_error(self.address, error):
                why = self._hidden_in_error(str(error.__cause__ or error))
                failure = CallError(f"cannot sign in to {self.address.service.title}: {why}", "fail_run")
            else:
                cause = self._hidden_in_error(str(error.__cause__ or error))
                failure = Unreachable(f"the connection to {self.address.shown} failed: {cause}", "retry")
        raise failure  # out here, so that the SDK's error and its request headers are not its context

    def ask(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        """Post a request to a model. An error that comes with status 200 is raised like any other."""
        reply = self.post(path, body)
        if refused := self.refusal_within(reply):
            raise refused
        return reply

    def refusal_within(self, reply: dict[str, Any]) -> Refusal | None:
        if (error := error_in(reply)) is None:
            return None
        return self.refusal(status_of(error), json.loads(self._hidden_in_error(json.dumps(error))))

    def delete(self, path: str) -> None:
        self.send(lambda client: client.delete(path, cast_to=bytes))

    def get(self, path: str) -> dict[str, Any]:
        return self.parse(self.download(path))

    def download(self, path: str) -> bytes:
        return self.send(lambda client: bytes(client.get(path, cast_to=bytes)))

    def post(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """The reply as it came: the SDK's own types would drop or refuse what a compatible server sends."""
        return self.parse(self.send(lambda client: client.post(path, cast_to=bytes, body=body)))

    def parse(self, data: bytes) -> dict[str, Any]:
        text = _hidden(data.decode(errors="replace"), self._secrets, _SHORTEST_SECRET_IN_ANSWERS)
        try:
            reply = json.loads(text)
        except (ValueError, RecursionError):
            reply = None
        if not isinstance(reply, dict):
            kind = WebPage if text.lstrip().startswith("<") else Refusal
            what = "answered with a web page" if kind is WebPage else "did not answer with a JSON object"
            message = f"{self.address.shown} {what}; check base_url. {self.address.path_hint}".rstrip()
            raise kind(message, "retry", body=self._hidden_in_error(text)[:2000])
        return reply

    def refusal(self, status: int, body: Any, seconds: float | None = None) -> Refusal:
        if self._signs_in:
            hint = f"Check your credentials for {self.address.service.title}, and their access to this model."
        elif variable := self.address.key_variable:
            hint = f"Check the key in {variable}."
        else:
            hint = "No key was sent: with base_url, name the key's environment variable in api_key_env."
        return refusal(
            status,
            body,
            who=self.address.shown,
            key_hint=hint,
            path_hint=self.address.path_hint,
            retry_after=seconds,
        )

    def _hidden_in_error(self, text: str) -> str:
        return _hidden(text, [*self._header_values, *self._secrets], _SHORTEST_SECRET)


def _hidden(text: str, secrets: list[str], shortest: int) -> str:
    for secret in secrets:
        if len(secret) >= shortest:
            text = text.replace(secret, _HIDDEN)
    return text
