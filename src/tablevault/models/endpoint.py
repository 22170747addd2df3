"""A server that speaks a provider's protocol: its address, its key, and the SDK's client for it."""

import importlib
import json
import os
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import urlsplit

from tablevault.builders.context import CallError
from tablevault.models.refusals import Refusal, Unreachable, refusal, retry_after

T = TypeVar("T")

_OFFICIAL_URLS = {"openai": "https://api.openai.com/v1", "anthropic": "https://api.anthropic.com"}
_NO_KEY = "none"
_CONNECT_SECONDS = 10.0
_HIDDEN = "[API key]"
_MASKED_KEY = re.compile(r"[\w-]+\*{3,}[\w-]*")
# A shorter key is a placeholder such as "ollama", and hiding it would garble ordinary text.
_SHORTEST_SECRET = 8
_SHORTEST_SECRET_IN_ANSWERS = 16


@dataclass(frozen=True)
class Address:
    provider: str
    url: str
    key_variable: str | None
    """None where no key is sent."""

    @staticmethod
    def of(provider: str, base_url: str | None, api_key_env: str | None) -> "Address":
        """The default key is not sent to a third-party `base_url`, unless `api_key_env` names it."""
        prefix = provider.upper()
        url = (base_url or os.environ.get(f"{prefix}_BASE_URL") or _OFFICIAL_URLS[provider]).rstrip("/")
        if provider == "anthropic":
            url = url.removesuffix("/v1")  # its SDK adds that
        is_third_party = base_url is not None and url != _OFFICIAL_URLS[provider]
        variable = api_key_env or (None if is_third_party else f"{prefix}_API_KEY")
        return Address(provider, url, variable)

    @property
    def is_official(self) -> bool:
        return self.url == _OFFICIAL_URLS[self.provider]

    @property
    def shown(self) -> str:
        """The address without any password or query that the environment put in it."""
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


class Endpoint:
    """Threads may share it. The SDK and the key are first needed by the first request."""

    def __init__(self, address: Address, timeout: float) -> None:
        self.address, self._timeout = address, timeout
        self._lock = threading.Lock()
        self._client: Any = None
        self._sdk: Any = None
        self._key = ""

    def connect(self) -> Any:
        with self._lock:
            if self._client is None:
                self._key = self._read_key()
                self._sdk = importlib.import_module(self.address.provider)
                self._client = self._new_client()
            return self._client

    def close(self) -> None:
        if self._client is not None:
            self._client.close()

    def _read_key(self) -> str:
        if (variable := self.address.key_variable) is None:
            return _NO_KEY
        key = os.environ.get(variable, "").strip()
        if not key:
            raise CallError(f"there is no API key: set the environment variable {variable}.", "fail_run")
        if not (key.isascii() and key.isprintable()):
            raise CallError(f"{variable} holds characters that no API key has; set it again.", "fail_run")
        return key

    def _new_client(self) -> Any:
        options = {
            "api_key": self._key,
            "base_url": self.address.url,
            "max_retries": 0,  # the SDK's own retries would go unrecorded
            "timeout": self._sdk.Timeout(self._timeout, connect=min(self._timeout, _CONNECT_SECONDS)),
        }
        # Given as headers too, so that none from the environment can take their place.
        headers = {"Authorization": f"Bearer {self._key}"}
        if self.address.provider == "anthropic":
            given = None if self.address.is_official else {**headers, "X-Api-Key": self._key}
            return self._sdk.Anthropic(**options, default_headers=given, open_telemetry=False)
        client = self._sdk.OpenAI(**options, default_headers=headers)
        client.admin_api_key = None
        if self.address.key_variable != "OPENAI_API_KEY" and not self.address.is_official:
            client.organization = client.project = None
        return client

    def send(self, request: Callable[[Any], T]) -> T:
        """Run `request` with the SDK's client. Raises `Refusal`, which never holds the key."""
        client = self.connect()
        try:
            return request(client)
        except self._sdk.APIStatusError as error:
            # An error inside a stream comes under the status of its successful start.
            status = error.status_code if error.status_code >= 300 else 500
            body = self._hidden(json.dumps(error.body), _SHORTEST_SECRET)
            body = _MASKED_KEY.sub(_HIDDEN, body) if status == 401 else body
            failure = self.refusal(status, json.loads(body), retry_after(error.response.headers))
        except self._sdk.APITimeoutError:
            message = f"{self.address.shown} did not answer in time; timeout is {self._timeout:g} s."
            failure = Refusal(message, "retry")
        except Exception as error:  # a stream that breaks raises the HTTP library's own errors
            cause = self._hidden(str(error.__cause__ or error), _SHORTEST_SECRET)
            failure = Unreachable(f"the connection to {self.address.shown} failed: {cause}", "retry")
        raise failure  # out here, so that the SDK's error and its request headers are not its context

    def get(self, path: str) -> dict[str, Any]:
        return self.parse(self.download(path))

    def download(self, path: str) -> bytes:
        return self.send(lambda client: bytes(client.get(path, cast_to=bytes)))

    def post(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """The reply as it came: the SDK's own types would drop or refuse what a compatible server sends."""
        return self.parse(self.send(lambda client: client.post(path, cast_to=bytes, body=body)))

    def parse(self, data: bytes) -> dict[str, Any]:
        text = self._hidden(data.decode(errors="replace"), _SHORTEST_SECRET_IN_ANSWERS)
        try:
            reply = json.loads(text)
        except (ValueError, RecursionError):
            reply = None
        if not isinstance(reply, dict):
            message = f"{self.address.shown} did not answer with a JSON object; check base_url."
            raise Refusal(message, "retry", body=self._hidden(text, _SHORTEST_SECRET)[:2000])
        return reply

    def refusal(self, status: int, body: Any, seconds: float | None = None) -> Refusal:
        variable = self.address.key_variable
        hint = (
            f"Check the key in {variable}."
            if variable
            else "No key was sent: with base_url, name the key's environment variable in api_key_env."
        )
        return refusal(status, body, who=self.address.shown, key_hint=hint, retry_after=seconds)

    def _hidden(self, text: str, shortest: int) -> str:
        return text.replace(self._key, _HIDDEN) if len(self._key) >= shortest else text
