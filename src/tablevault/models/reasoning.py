"""Tell a model's reasoning from its answer."""

import re
from typing import Any

_LEADING = re.compile(r"\s*<(think|thought)>(.*?)(?:</\1>\s*|\Z)", re.DOTALL)
_END_TAG = "</think>"
_END_LINE = re.compile(rf"^{_END_TAG}[ \t]*$\s*", re.MULTILINE)


def split_reasoning(text: str, prompt: str) -> tuple[str | None, str]:
    """The reasoning that the text starts with, or None; and the rest."""
    if found := _LEADING.match(text):
        return found[2].strip(), text[found.end() :]
    # Some chat templates write the opening tag themselves. A tag from the prompt is only being quoted.
    if (end := _END_LINE.search(text)) and _END_TAG not in prompt and "<think>" not in text[: end.start()]:
        return text[: end.start()].strip(), text[end.end() :]
    return None, text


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
    text = value.get("text") if isinstance(value, dict) else value
    return text if isinstance(text, str) else ""
