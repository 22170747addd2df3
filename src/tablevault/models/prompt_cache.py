"""Mark the start that a builder's requests share, so that the provider charges a fraction for it."""

import re
from collections.abc import Sequence
from os.path import commonprefix
from typing import Literal

from tablevault.models.provider import Content, Json, Provider
from tablevault.models.spec import ModelSpec
from tablevault.values.records import Record

SHORTEST_MARKED = 512
"""Estimated tokens. No provider caches under 1,024, but the estimate may be low, and a marker is free."""
_FEWEST_CACHED = {"haiku-4-5|opus-4-[56]": 4096, "haiku-3|3-haiku|3-5-haiku|sonnet-4-6": 2048}
_GPT = re.compile(r"(?:openai/)?gpt-(\d)(?:\.(\d+))?(?!\d)")
_FIRST_WITH_BREAKPOINTS = (5, 6)

Style = Literal["cache_control", "breakpoint", "automatic"]


def cache_style(spec: ModelSpec) -> Style | None:
    """How the model's prompt cache is used. None where no saving can be counted on."""
    if "claude" in spec.model_name and spec.provider in ("anthropic", "bedrock", "vertex", "openrouter"):
        return "cache_control"
    if spec.provider in ("openai", "azure", "openrouter") and (gpt := _GPT.match(spec.model_name)):
        return "breakpoint" if (int(gpt[1]), int(gpt[2] or 0)) >= _FIRST_WITH_BREAKPOINTS else "automatic"
    return "automatic" if spec.provider in ("openai", "azure", "deepseek") else None


def fewest_cached(model: str) -> int:
    """The provider ignores a marker with fewer tokens before it."""
    name = model.replace(".", "-")
    return next((tokens for names, tokens in _FEWEST_CACHED.items() if re.search(names, name)), 1024)


def common_start(texts: Sequence[str]) -> str:
    """The whole of equal texts. Else it ends with a line, or before a space, so that no word is split."""
    start = commonprefix(list(texts))  # noqa: RUF071 (these are not paths)
    if len(set(texts)) > 1:
        line_end = start.rfind("\n") + 1
        start = start[: line_end if line_end > len(start) - 200 and line_end else max(start.rfind(" "), 0)]
    return start if start.strip() else ""


class SharedStart(Record, frozen=True):
    """A request holds, in this order, the system text, the examples, the files and the prompt."""

    ends_in: Literal["system", "examples", "files", "prompt"]
    text: str
    """The shared start of the system text or of the prompt, if it ends in one of those."""
    tokens: int

    def marked(
        self, provider: Provider, marker: Json, system: str, messages: list[Json]
    ) -> tuple[Content, list[Json]]:
        """The same system text and messages, with the marker's fields on the last shared part."""

        def split(text: str, start: str) -> list[Json]:
            if not start or not text.startswith(start):  # the sample missed this row
                return [provider.text_part(text)]
            if not (rest := text[len(start) :]).strip():  # a blank part is refused
                return [provider.text_part(text) | marker]
            return [provider.text_part(start) | marker, provider.text_part(rest)]

        if self.ends_in == "system":
            return system and split(system, self.text), messages
        if self.ends_in == "examples":
            at = len(messages) - (2 if provider.can_mark_answers else 3)
            parts = split(messages[at]["content"], messages[at]["content"])
        else:
            at, content = len(messages) - 1, messages[-1]["content"]
            *parts, last = [provider.text_part(content)] if isinstance(content, str) else content
            if self.ends_in == "prompt" and "text" in last:
                parts += split(last["text"], self.text)
            else:
                parts = [*parts[:-1], parts[-1] | marker, last] if parts else [last]
        return system, [*messages[:at], {**messages[at], "content": parts}, *messages[at + 1 :]]
