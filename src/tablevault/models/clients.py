"""Make the SDK's client for an address, with the credentials that may go there and no others."""

import importlib
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tablevault.builders.context import CallError
from tablevault.models.address import Address

_NO_KEY = "none"
_CONNECT_SECONDS = 10.0
_AZURE_SCOPE = "https://cognitiveservices.azure.com/.default"
_SIGN_IN_PACKAGES = {"azure": "azure.identity", "bedrock": "boto3", "vertex": "google.auth"}
"""What fetches each cloud's tokens, and fetches them again when they expire. Each has an extra."""


def read_secret(variable: str, what: str) -> str:
    value = os.environ.get(variable, "").strip()
    if not value:
        raise CallError(f"there is no {what}: set the environment variable {variable}.", "fail_run")
    if not (value.isascii() and value.isprintable()):
        raise CallError(f"{variable} holds characters that no {what} has; set it again.", "fail_run")
    return value


def read_key(address: Address) -> str | None:
    """The key to send, or None to sign in with the cloud's own credentials."""
    variable = address.key_variable
    may_sign_in = address.provider in _SIGN_IN_PACKAGES and not address.is_third_party
    if may_sign_in and variable == address.service.key_variable and not os.environ.get(variable or ""):
        return None
    return _NO_KEY if variable is None else read_secret(variable, "API key")


def new_client(address: Address, key: str | None, headers: Mapping[str, str], timeout: float) -> Any:
    """Raises `CallError` if a setting or a package is missing."""
    if address.provider == "azure" and not address.url:
        raise CallError("there is no address: set AZURE_OPENAI_ENDPOINT, or give base_url.", "fail_run")
    sdk = importlib.import_module(address.service.sdk)
    options = {
        "base_url": address.url or None,
        "max_retries": 0,  # the SDK's own retries would go unrecorded
        "timeout": sdk.Timeout(timeout, connect=min(timeout, _CONNECT_SECONDS)),
        "default_query": {"api-version": address.api_version} if address.api_version else None,
    }
    make = _openai_client if address.service.sdk == "openai" else _anthropic_client
    try:
        return make(sdk, address, key, headers, options)
    except ValueError as error:  # such as a missing region
        raise CallError(f"{address.service.title} is not set up: {error}", "fail_run") from None


def is_sign_in_error(address: Address, error: BaseException) -> bool:
    """Whether a request failed for want of the cloud's credentials, and not on the way."""
    if type(error).__module__.startswith("openai"):  # it wraps what goes wrong with Azure's token
        error = error.__cause__ or error
    package, kind = type(error).__module__.partition(".")[0], type(error)
    is_from_sign_in = package in ("azure", "botocore", "google") or kind is RuntimeError
    return address.provider in _SIGN_IN_PACKAGES and is_from_sign_in and kind.__name__ != "TransportError"


def _openai_client(
    sdk: Any, address: Address, key: str | None, headers: Mapping[str, str], options: dict[str, Any]
) -> Any:
    tokens = _azure_tokens(address) if key is None else None
    if address.provider == "azure" and address.api_version and not address.url.endswith("/v1"):
        given = _headers(sdk, address, {"api-key": key} if key else {}, headers)
        credential = {"api_key": key} if key else {"azure_ad_token_provider": tokens}
        client = sdk.AzureOpenAI(
            **options, **credential, api_version=address.api_version, default_headers=given
        )
    else:
        key = key or _NO_KEY
        given = _headers(sdk, address, {"Authorization": f"Bearer {key}"}, headers)
        # A token is put in last, for the same reason that a key is given as a header.
        http = sdk.DefaultHttpxClient(auth=partial(_with_token, tokens)) if tokens else None
        client = sdk.OpenAI(**options, api_key=key, default_headers=given, http_client=http)
    client.admin_api_key = None
    if not _gets_sdk_settings(address):
        client.organization = client.project = None
    return client


def _anthropic_client(
    sdk: Any, address: Address, key: str | None, headers: Mapping[str, str], options: dict[str, Any]
) -> Any:
    options = {**options, "open_telemetry": False}
    if address.provider == "anthropic":
        keys = {} if address.is_official else {"Authorization": f"Bearer {key}", "X-Api-Key": key or ""}
        return sdk.Anthropic(**options, api_key=key, default_headers=_headers(sdk, address, keys, headers))
    options["default_headers"] = _headers(sdk, address, {}, headers)
    if key is None or address.provider == "bedrock":  # Bedrock's streams need its package too
        _sign_in_package(address)
    if address.provider == "bedrock":
        return sdk.AnthropicBedrock(**options, api_key=key)
    return sdk.AnthropicVertex(**options, access_token=key)


def _gets_sdk_settings(address: Address) -> bool:
    """Whether the SDK's other environment variables apply. They go where its key does."""
    if address.service.sdk == "openai" and address.provider != "openai":
        return False
    has_default_key = address.key_variable and address.key_variable == address.service.key_variable
    return (
        address.is_official or bool(has_default_key) or not (address.is_third_party or address.key_variable)
    )


def _headers(sdk: Any, address: Address, keys: Mapping[str, str], named: Mapping[str, str]) -> dict[str, Any]:
    """The key is given as a header too, so that none from the environment can take its place."""
    lines = os.environ.get(f"{address.service.sdk.upper()}_CUSTOM_HEADERS", "").split("\n")
    ambient = [line.partition(":")[0].strip() for line in lines if ":" in line]
    withheld = [] if _gets_sdk_settings(address) else ambient
    given = {name.lower(): value for name, value in (*keys.items(), *named.items())}
    # Under the ambient spelling too, since the SDK merges these by exact name.
    replaced = {name: given[name.lower()] for name in ambient if name.lower() in given}
    return {**dict.fromkeys(withheld, sdk.Omit()), **replaced, **given}


def _with_token(tokens: Callable[[], str], request: Any) -> Any:
    request.headers["Authorization"] = f"Bearer {tokens()}"
    return request


def _azure_tokens(address: Address) -> Callable[[], str]:
    identity = _sign_in_package(address)
    tokens: Callable[[], str] = identity.get_bearer_token_provider(
        identity.DefaultAzureCredential(), _AZURE_SCOPE
    )
    return tokens


def _sign_in_package(address: Address) -> Any:
    provider = address.provider
    try:
        return importlib.import_module(_SIGN_IN_PACKAGES[provider])
    except ImportError:
        other = f" Or set a key in {address.key_variable}." if provider == "azure" else ""
        raise CallError(
            f'signing in to {address.service.title} needs the extra "{provider}": run '
            f'pip install ".[{provider}]" in a clone of TableVault.{other}',
            "fail_run",
        ) from None
