"""What differs between the services that a model's prefix names. It is light, so that help can import it."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

EXAMPLE_MODEL = "openai/gpt-6-luna"
"""The chat model that help names. A test holds the manual and the examples to it."""


class Structure(Enum):
    """How a model is told the labels or the schema."""

    NATIVE = auto()
    PROMPT = auto()
    BOTH = auto()


@dataclass(frozen=True)
class Service:
    title: str
    url: str
    """Empty where each account or region has its own."""
    key_variable: str | None
    price_list: str | None
    """Its id in genai-prices. None where calls are free."""
    sdk: Literal["openai", "anthropic"] = "openai"
    url_variable: str | None = None
    structure: Structure = Structure.NATIVE
    has_json_mode: bool = False
    """It can be told to write JSON, though not which."""
    has_embeddings: bool = False
    has_batches: bool = False
    knows_only_max_tokens: bool = False
    """It refuses or ignores `max_completion_tokens`."""
    limit_omits_reasoning: bool = False
    reports_cost: bool = False


SERVICES = {
    "openai": Service(
        "OpenAI",
        "https://api.openai.com/v1",
        "OPENAI_API_KEY",
        "openai",
        url_variable="OPENAI_BASE_URL",
        has_embeddings=True,
        has_batches=True,
    ),
    "anthropic": Service(
        "Anthropic",
        "https://api.anthropic.com",
        "ANTHROPIC_API_KEY",
        "anthropic",
        sdk="anthropic",
        url_variable="ANTHROPIC_BASE_URL",
        has_batches=True,
    ),
    "gemini": Service(
        "Gemini",
        "https://generativelanguage.googleapis.com/v1beta/openai",
        "GEMINI_API_KEY",
        "google",
        has_embeddings=True,
    ),
    "azure": Service(
        "Azure OpenAI",
        "",
        "AZURE_OPENAI_API_KEY",
        "azure",
        url_variable="AZURE_OPENAI_ENDPOINT",
        has_embeddings=True,
        has_batches=True,
    ),
    "openrouter": Service(
        "OpenRouter",
        "https://openrouter.ai/api/v1",
        "OPENROUTER_API_KEY",
        "openrouter",
        structure=Structure.BOTH,  # it drops a schema that the model behind it cannot take
        has_embeddings=True,
        reports_cost=True,
    ),
    "groq": Service("Groq", "https://api.groq.com/openai/v1", "GROQ_API_KEY", "groq"),
    "mistral": Service(
        "Mistral",
        "https://api.mistral.ai/v1",
        "MISTRAL_API_KEY",
        "mistral",
        has_embeddings=True,
        knows_only_max_tokens=True,
    ),
    "deepseek": Service(
        "DeepSeek",
        "https://api.deepseek.com/v1",
        "DEEPSEEK_API_KEY",
        "deepseek",
        structure=Structure.PROMPT,
        has_json_mode=True,
        knows_only_max_tokens=True,
    ),
    "together": Service(
        "Together",
        "https://api.together.xyz/v1",
        "TOGETHER_API_KEY",
        "together",
        structure=Structure.BOTH,
        has_embeddings=True,
        knows_only_max_tokens=True,
    ),
    "xai": Service(
        "xAI", "https://api.x.ai/v1", "XAI_API_KEY", "x-ai", limit_omits_reasoning=True, reports_cost=True
    ),
    "ollama": Service(
        "Ollama",
        "http://127.0.0.1:11434/v1",
        None,
        None,
        url_variable="OLLAMA_HOST",
        structure=Structure.BOTH,  # a schema only constrains its sampling, and the model never sees it
        has_embeddings=True,
        knows_only_max_tokens=True,
    ),
    "bedrock": Service(
        "Amazon Bedrock",
        "",
        "AWS_BEARER_TOKEN_BEDROCK",
        "aws",
        sdk="anthropic",
        url_variable="ANTHROPIC_BEDROCK_BASE_URL",
    ),
    "vertex": Service(
        "Vertex AI", "", None, "google", sdk="anthropic", url_variable="ANTHROPIC_VERTEX_BASE_URL"
    ),
}
