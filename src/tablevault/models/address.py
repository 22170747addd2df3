"""Where a builder's requests go, and whether the environment's credentials may go with them."""

import os
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from tablevault.models.services import SERVICES, Service

API_VERSION = re.compile(r"api-version=([\w.-]+)")
"""The one query that an address may have."""

_AZURE_HOSTS = (".openai.azure.com", ".cognitiveservices.azure.com", ".services.ai.azure.com")
_AZURE_ROUTE = re.compile(r"(/openai(/v1)?)?(/chat/completions|/responses|/embeddings)?$")
_REQUEST_ROUTE = re.compile(r"/(chat/completions|responses|embeddings|messages)$")
_OLLAMA_PORT = 11434


@dataclass(frozen=True)
class Address:
    provider: str
    url: str
    """Empty where the SDK finds it from the region, or where it is missing."""
    key_variable: str | None
    """None where no key is sent."""
    is_third_party: bool = False
    """The builder chose it, and it is not the provider's. So it gets no credentials that are not named."""
    api_version: str | None = None

    @staticmethod
    def of(provider: str, base_url: str | None, api_key_env: str | None) -> "Address":
        service = SERVICES[provider]
        url, version = base_url or os.environ.get(service.url_variable or "") or service.url, None
        if found := API_VERSION.fullmatch(url.partition("?")[2]):
            url, version = url.partition("?")[0], found[1]
        url = url.rstrip("/")
        if provider == "anthropic":
            url = url.removesuffix("/v1")  # its SDK adds that
        elif provider == "ollama":
            url = _ollama_url(url)
        elif provider == "azure" and url:
            url, version = _azure_route(url, version)
        is_own = url == service.url or (provider == "azure" and _is_at_azure(url))
        is_third_party = base_url is not None and not is_own
        variable = api_key_env or (None if is_third_party else service.key_variable)
        return Address(provider, url, variable, is_third_party, version)

    @property
    def service(self) -> Service:
        return SERVICES[self.provider]

    @property
    def is_official(self) -> bool:
        return self.url == self.service.url

    @property
    def shown(self) -> str:
        """The address without any password or query that the environment put in it."""
        if not self.url:
            return self.service.title
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    @property
    def path_hint(self) -> str:
        """What looks wrong with the path, for when nothing is found there. Empty if nothing does."""
        path, usual = urlsplit(self.url).path, urlsplit(self.service.url).path
        if route := _REQUEST_ROUTE.search(path):
            return f"Leave {route[0]} off the address: it is added to each request."
        if not path.endswith(usual):
            return f"{self.service.title}'s own address ends in {usual}."
        return ""

    @property
    def server(self) -> str:
        """What counts in the call key. All the routes of an Azure resource lead to the same models."""
        return _AZURE_ROUTE.sub("", self.shown, count=1) if self.provider == "azure" else self.shown


def _ollama_url(url: str) -> str:
    """`OLLAMA_HOST` is often a bare host, or the wildcard on which the server listens."""
    if "://" not in url:
        url = f"http://{url}" if re.search(r":\d+(/|$)", url) else f"http://{url}:{_OLLAMA_PORT}"
    url = re.sub(r"//(localhost|0\.0\.0\.0|)(?=:)", "//127.0.0.1", url, count=1)
    return url.removesuffix("/v1") + "/v1"


def _azure_route(url: str, version: str | None) -> tuple[str, str | None]:
    """`url` is the resource, or any address under it that Azure's portal shows."""
    root = _AZURE_ROUTE.sub("", url, count=1)
    if "/openai/v1" in url:
        return f"{root}/openai/v1", version
    version = version or os.environ.get("OPENAI_API_VERSION") or None
    if "/deployments/" in root:
        return root, version
    return f"{root}/openai" if version else f"{root}/openai/v1", version


def _is_at_azure(url: str) -> bool:
    parts = urlsplit(url)
    return parts.scheme == "https" and (parts.hostname or "").endswith(_AZURE_HOSTS)
