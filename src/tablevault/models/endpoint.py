"""A provider's server: sign in, send it requests, and keep secrets out of its replies."""

import asyncio
import importlib
import json
import os
import re
import threading
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from tablevault.builders.context import CallError
from tablevault.models.connections import Connections, connect_seconds
from tablevault.models.refusals import Refusal, error_in, refusal, retry_after, status_of
from tablevault.models.services import Address

T = TypeVar("T")

_HIDDEN = "[API key]"
_MASKED_KEY = re.compile(r"[\w-]+\*{3,}[\w-]*")
_USER_IN_URL = re.compile(r"//[^/\s]*@")
_SECRET_HEADER = re.compile("auth|key|token|secret|cookie", re.IGNORECASE)
# A shorter key is a placeholder such as "ollama", and hiding it would garble ordinary text.
_SHORTEST_SECRET = 8
_SHORTEST_SECRET_IN_ANSWERS = 16

_NO_KEY = "none"
_AZURE_SCOPE = "https://cognitiveservices.azure.com/.default"
_SIGN_IN_PACKAGES = {"azure": "azure.identity", "bedrock": "boto3", "vertex": "google.auth"}
"""What fetches each cloud's tokens, and fetches them again when they expire. Each has an extra."""
_HEADERS_OF_THE_SDK = ("host", "content-length", "connection", "accept-encoding", "x-stainless-")

_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_is_preparing = ContextVar("is_preparing", default=False)


class _Prepared(BaseException):
    """Carries a request out of the SDK, which has addressed and signed it and was about to send it."""


def _intercept(request: Any) -> None:
    if _is_preparing.get():
        raise _Prepared(request)


class Endpoint:
    """Threads and event loops may share it. The SDK and the key are first needed by the first request.

    The SDK addresses and signs a request to a model, and `Connections` carries it. The SDK itself sends
    the few other requests, such as those about batches.
    """

    def __init__(self, address: Address, timeout: float, headers_env: Mapping[str, str]) -> None:
        self.address, self._timeout, self._headers_env = address, timeout, headers_env
        self._lock = threading.Lock()
        self._client: Any = None
        self._sdk: Any = None
        self._key: str | None = _NO_KEY
        """None to sign in with the cloud's own credentials."""
        self._secrets: list[str] = []
        """Hidden wherever a server repeats them."""
        self._headers: dict[str, str] = {}
        """Their values are hidden only in errors. An answer may well hold that of one such as X-Title."""
        self._connections = Connections(timeout)
        self._routes: dict[str, tuple[Any, dict[str, str]]] = {}
        """The URL and the headers for each path, where they are the same for every request."""

    def connect(self) -> Any:
        """The SDK's client, with only the credentials that may go to the address. Raises `CallError`."""
        with self._lock:
            if self._client is None:
                self._read_credentials()
                self._sdk = importlib.import_module(self.address.service.sdk)
                self._client = self._new_client()
            return self._client

    async def connect_async(self) -> None:
        if self._client is None:
            await asyncio.to_thread(self.connect)

    def close(self) -> None:
        self._connections.close()
        if self._client is not None:
            self._client.close()

    def send(self, request: Callable[[Any], T]) -> T:
        """Run `request` with the SDK's client. Raises `CallError`, which never holds the key."""
        client = self.connect()
        try:
            return request(client)
        except Exception as error:
            failure = self._failure(error)
        raise failure  # out here, so that the SDK's error and its request headers are not its context

    def _failure(self, error: Exception) -> CallError:
        if isinstance(error, self._sdk.APIStatusError):
            # An error inside a stream comes under the status of its successful start.
            status = error.status_code if error.status_code >= 300 else status_of(error.body)
            return self._refusal_in(status, error.body, error.response.headers)
        if isinstance(error, self._sdk.APITimeoutError | TimeoutError):
            message = f"{self.address.shown} did not answer in time; timeout is {self._timeout:g} s."
            return Refusal(message, "retry", timed_out=True)
        cause = self._hidden_in_error(str(error.__cause__ or error) or type(error).__name__)
        cause = _USER_IN_URL.sub("//", cause)  # a proxy's address may hold a password
        if _is_sign_in_error(self.address, error):
            return CallError(f"cannot sign in to {self.address.service.title}: {cause}", "fail_run")
        message = f"the connection to {self.address.shown} failed: {cause}"
        advice = f"{message}. Check base_url, and that the server is running."
        return Refusal(message, "retry", wrong_address=advice)

    def _refusal_in(self, status: int, body: Any, headers: Mapping[str, str]) -> Refusal:
        text = self._hidden_in_error(json.dumps(body))
        text = _MASKED_KEY.sub(_HIDDEN, text) if status in (400, 401) else text
        return self.refusal(status, json.loads(text), retry_after(headers))

    async def ask(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        """Post a request to a model. An error that comes with status 200 is raised like any other."""
        reply = self.parse(await self.exchange(path, body))
        if refused := self.refusal_within(reply):
            raise refused
        return reply

    async def exchange(self, path: str, body: dict[str, Any]) -> bytes:
        """Post a request to a model, and give the reply's bytes. Raises `CallError`, as `send` does."""
        if route := self._routes.get(path):
            content = _to_json(body).encode(errors="backslashreplace")
        else:
            route, content = await asyncio.to_thread(self._prepare, path, body)
        try:
            status, headers, data = await self._connections.post(*route, content)
        except Exception as error:
            failure = self._failure(error)
        else:
            if status < 300:
                return data
            failure = self._refusal_in(status, _error_body(data, self.address), headers)
        raise failure

    def _prepare(self, path: str, body: dict[str, Any]) -> tuple[tuple[Any, dict[str, str]], bytes]:
        """The URL, the headers and the content that the SDK would send. It may have to fetch a token."""
        from yarl import URL

        _is_preparing.set(True)  # only in this thread's copy of the context
        try:
            self.post(path, body)
        except _Prepared as prepared:
            (request,) = prepared.args
        url, headers = URL(str(request.url), encoded=True).with_user(None), dict(request.headers)
        # A cloud's token expires, and Bedrock and Vertex take another form of the request.
        if self._key is not None and self.address.provider not in ("bedrock", "vertex"):
            headers = {name: headers[name] for name in headers if not name.startswith(_HEADERS_OF_THE_SDK)}
            self._routes[path] = url, headers
        return (url, headers), request.content

    def refusal_within(self, reply: dict[str, Any]) -> Refusal | None:
        if (error := error_in(reply)) is None:
            return None
        return self.refusal(status_of(error), json.loads(self._hidden_in_error(json.dumps(error))))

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
            is_page = text.lstrip().startswith("<")  # as from a site that has its API under another path
            what = "answered with a web page" if is_page else "did not answer with a JSON object"
            message = f"{self.address.shown} {what}; check base_url. {self.address.path_hint}".rstrip()
            body = self._hidden_in_error(text)[:2000]
            raise Refusal(message, "retry", body=body, wrong_address=message if is_page else None)
        return reply

    def refusal(self, status: int, body: Any, seconds: float | None = None) -> Refusal:
        if self._key is None:
            hint = f"Check your credentials for {self.address.service.title}, and their access to this model."
        elif variable := self.address.key_variable:
            hint = f"Check the key in {variable}."
        else:
            hint = "No key was sent: with base_url, name the key's environment variable in api_key_env."
        return refusal(status, body, self.address, hint, seconds)

    def _hidden_in_error(self, text: str) -> str:
        return _hidden(text, [*self._headers.values(), *self._secrets], _SHORTEST_SECRET)

    def _read_credentials(self) -> None:
        address, variable = self.address, self.address.key_variable
        may_sign_in = address.provider in _SIGN_IN_PACKAGES and not address.is_third_party
        if may_sign_in and variable == address.service.key_variable and not os.environ.get(variable or ""):
            self._key = None
        else:
            self._key = _NO_KEY if variable is None else _read_secret(variable, "API key")
        self._secrets = [self._key or ""]
        for name, variable in self._headers_env.items():
            value = self._headers[name] = _read_secret(variable, f"value for the header {name}")
            if _SECRET_HEADER.search(name):  # a server may repeat a token without its "Bearer"
                self._secrets.append(value.split()[-1])

    def _new_client(self) -> Any:
        address = self.address
        if address.provider == "azure" and not address.url:
            raise CallError("there is no address: set AZURE_OPENAI_ENDPOINT, or give base_url.", "fail_run")
        make = self._openai_client if address.service.sdk == "openai" else self._anthropic_client
        try:
            return make(
                http_client=self._sdk.DefaultHttpxClient(event_hooks={"request": [_intercept]}),
                base_url=address.url or None,
                max_retries=0,  # the SDK's own retries would go unrecorded
                timeout=self._sdk.Timeout(self._timeout, connect=connect_seconds(self._timeout)),
                default_query={"api-version": address.api_version} if address.api_version else None,
            )
        except ValueError as error:  # such as a missing region
            raise CallError(f"{address.service.title} is not set up: {error}", "fail_run") from None

    def _openai_client(self, **options: Any) -> Any:
        sdk, address, key, tokens = self._sdk, self.address, self._key, None
        if key is None:
            identity = self._sign_in_package()
            tokens = identity.get_bearer_token_provider(identity.DefaultAzureCredential(), _AZURE_SCOPE)
        if address.provider == "azure" and address.api_version and not address.url.endswith("/v1"):
            headers = self._all_headers({"api-key": key} if key else {})
            options |= {"api_key": key} if key else {"azure_ad_token_provider": tokens}
            client = sdk.AzureOpenAI(**options, api_version=address.api_version, default_headers=headers)
        else:
            key = key or _NO_KEY
            headers = self._all_headers({"Authorization": f"Bearer {key}"})
            if tokens:  # a token is put in last, for the same reason that a key is given as a header
                options["http_client"].auth = partial(_with_token, tokens)
            client = sdk.OpenAI(**options, api_key=key, default_headers=headers)
        client.admin_api_key = None
        if not self._gets_sdk_settings():
            client.organization = client.project = None
        return client

    def _anthropic_client(self, **options: Any) -> Any:
        sdk, address, key = self._sdk, self.address, self._key
        options["open_telemetry"] = False
        if address.provider == "anthropic":
            keys = {} if address.is_official else {"Authorization": f"Bearer {key}", "X-Api-Key": key or ""}
            return sdk.Anthropic(**options, api_key=key, default_headers=self._all_headers(keys))
        options["default_headers"] = self._all_headers({})
        if key is None or address.provider == "bedrock":  # Bedrock's streams need its package too
            self._sign_in_package()
        if address.provider == "bedrock":
            return sdk.AnthropicBedrock(**options, api_key=key)
        return sdk.AnthropicVertex(**options, access_token=key)

    def _gets_sdk_settings(self) -> bool:
        """Whether the SDK's other environment variables apply. They go where its key does."""
        address, variable = self.address, self.address.key_variable
        if address.service.sdk == "openai" and address.provider != "openai":
            return False
        has_usual_key = variable == address.service.key_variable if variable else not address.is_third_party
        return address.is_official or has_usual_key

    def _all_headers(self, keys: Mapping[str, str]) -> dict[str, Any]:
        """The key is given as a header too, so that none from the environment can take its place."""
        lines = os.environ.get(f"{self.address.service.sdk.upper()}_CUSTOM_HEADERS", "").split("\n")
        ambient = [line.partition(":")[0].strip() for line in lines if ":" in line]
        withheld = [] if self._gets_sdk_settings() else ambient
        given = {name.lower(): value for name, value in (*keys.items(), *self._headers.items())}
        # Under the ambient spelling too, since the SDK merges these by exact name.
        replaced = {name: given[name.lower()] for name in ambient if name.lower() in given}
        return {**dict.fromkeys(withheld, self._sdk.Omit()), **replaced, **given}

    def _sign_in_package(self) -> Any:
        address, provider = self.address, self.address.provider
        try:
            return importlib.import_module(_SIGN_IN_PACKAGES[provider])
        except ImportError:
            other = f" Or set a key in {address.key_variable}." if provider == "azure" else ""
            why = f'signing in to {address.service.title} needs the extra "{provider}"'
            advice = f'run pip install ".[{provider}]" in a clone of TableVault.{other}'
            raise CallError(f"{why}: {advice}", "fail_run") from None


def _error_body(data: bytes, address: Address) -> Any:
    """As the SDK gives it, so that the record of a refusal has one form."""
    text = data.decode(errors="replace").strip()
    try:
        body = json.loads(text)
    except (ValueError, RecursionError):
        return text
    return body.get("error", body) if isinstance(body, dict) and address.service.sdk == "openai" else body


def _hidden(text: str, secrets: list[str], shortest: int) -> str:
    for secret in secrets:
        if len(secret) >= shortest:
            text = text.replace(secret, _HIDDEN)
    return text


def _read_secret(variable: str, what: str) -> str:
    value = os.environ.get(variable, "").strip()
    if not value:
        raise CallError(f"there is no {what}: set the environment variable {variable}.", "fail_run")
    if not (value.isascii() and value.isprintable()):
        raise CallError(f"{variable} holds characters that no {what} has; set it again.", "fail_run")
    return value


def _is_sign_in_error(address: Address, error: BaseException) -> bool:
    """Whether a request failed for want of the cloud's credentials, and not on the way."""
    if type(error).__module__.startswith("openai"):  # it wraps what goes wrong with Azure's token
        error = error.__cause__ or error
    package, kind = type(error).__module__.partition(".")[0], type(error)
    is_from_sign_in = package in ("azure", "botocore", "google") or kind is RuntimeError
    return address.provider in _SIGN_IN_PACKAGES and is_from_sign_in and kind.__name__ != "TransportError"


def _with_token(tokens: Callable[[], str], request: Any) -> Any:
    request.headers["Authorization"] = f"Bearer {tokens()}"
    return request
