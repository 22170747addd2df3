"""The services that a model's prefix names: how they differ, and the address and key that each gets.

This module is light, so that the command line's help can import it.
"""

import os
import re
from functools import partial
from typing import Literal
from urllib.parse import urlsplit

from tablevault.values.records import Record

EXAMPLE_MODEL = "openai/gpt-6-luna"
"""The chat model that help names. A test holds the manual and the examples to it."""

Structure = Literal["native", "prompt", "both"]
"""Where a model is told the labels or the schema: in a field of the request, the system message, or both."""


class Service(Record, frozen=True):
    title: str
    url: str
    """Empty where each account or region has its own."""
    key_variable: str | None
    price_list: str | None
    """Its id in genai-prices. None where calls are free."""
    url_variable: str | None = None
    sdk: Literal["openai", "anthropic"] = "openai"


_with_anthropic_sdk = partial(Service, sdk="anthropic")
SERVICES = {
    "openai": Service("OpenAI", "https://api.openai.com/v1", "OPENAI_API_KEY", "openai", "OPENAI_BASE_URL"),
    "anthropic": _with_anthropic_sdk(
        "Anthropic", "https://api.anthropic.com", "ANTHROPIC_API_KEY", "anthropic", "ANTHROPIC_BASE_URL"
    ),
    "gemini": Service(
        "Gemini", "https://generativelanguage.googleapis.com/v1beta/openai", "GEMINI_API_KEY", "google"
    ),
    "azure": Service("Azure OpenAI", "", "AZURE_OPENAI_API_KEY", "azure", "AZURE_OPENAI_ENDPOINT"),
    "openrouter": Service("OpenRouter", "https://openrouter.ai/api/v1", "OPENROUTER_API_KEY", "openrouter"),
    "groq": Service("Groq", "https://api.groq.com/openai/v1", "GROQ_API_KEY", "groq"),
    "mistral": Service("Mistral", "https://api.mistral.ai/v1", "MISTRAL_API_KEY", "mistral"),
    "deepseek": Service("DeepSeek", "https://api.deepseek.com/v1", "DEEPSEEK_API_KEY", "deepseek"),
    "together": Service("Together", "https://api.together.xyz/v1", "TOGETHER_API_KEY", "together"),
    "xai": Service("xAI", "https://api.x.ai/v1", "XAI_API_KEY", "x-ai"),
    "ollama": Service("Ollama", "http://127.0.0.1:11434/v1", None, None, "OLLAMA_HOST"),
    "bedrock": _with_anthropic_sdk(
        "Amazon Bedrock", "", "AWS_BEARER_TOKEN_BEDROCK", "aws", "ANTHROPIC_BEDROCK_BASE_URL"
    ),
    "vertex": _with_anthropic_sdk("Vertex AI", "", None, "google", "ANTHROPIC_VERTEX_BASE_URL"),
    "local": Service("this machine", "", None, None),
}

STRUCTURES: dict[str, Structure] = {
    "openrouter": "both",  # it drops a schema that the model behind it cannot take
    "deepseek": "prompt",
    "together": "both",
    "ollama": "both",  # a schema only constrains its sampling, and the model never sees it
    "local": "both",
}
"""For any other service it is `native`."""
WITH_EMBEDDINGS = ("openai", "gemini", "azure", "openrouter", "mistral", "together", "ollama")
WITH_BATCHES = ("openai", "anthropic", "azure")
WITH_JSON_MODE = ("deepseek",)
"""It can be told to write JSON, though not which."""
KNOW_ONLY_MAX_TOKENS = ("mistral", "deepseek", "together", "ollama")
"""They refuse or ignore `max_completion_tokens`."""
LIMIT_OMITS_REASONING = ("xai",)
REPORT_COST = ("openrouter", "xai")
TAKE_PDF_AS_IMAGE = ("gemini",)
"""It refuses a `file` part, and reads a PDF in an `image_url`."""


API_VERSION = re.compile(r"api-version=([\w.-]+)")
"""The one query that an address may have."""

_AZURE_HOSTS = (".openai.azure.com", ".cognitiveservices.azure.com", ".services.ai.azure.com")
_AZURE_ROUTE = re.compile(r"(/openai(/v1)?)?(/chat/completions|/responses|/embeddings)?$")
_REQUEST_ROUTE = re.compile(r"/(chat/completions|responses|embeddings|messages)$")
_OLLAMA_PORT = 11434


class Address(Record, frozen=True):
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
        is_at_azure = False
        if provider == "anthropic":
            url = url.removesuffix("/v1")  # its SDK adds that
        elif provider == "ollama":
            url = _ollama_url(url)
        elif provider == "azure" and url:
            url, version = _azure_route(url, version)
            parts = urlsplit(url)
            is_at_azure = parts.scheme == "https" and (parts.hostname or "").endswith(_AZURE_HOSTS)
        is_third_party = base_url is not None and url != service.url and not is_at_azure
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
        return "" if path.endswith(usual) else f"{self.service.title}'s own address ends in {usual}."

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
