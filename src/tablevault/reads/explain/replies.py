"""Find the model's own words in a provider's recorded reply, to show them."""

from typing import Any


def words_in(reply: Any) -> str | None:
    """None if the reply holds no text, or is in no known format."""
    match reply:
        case {"choices": [{"message": {"content": str(text)}}, *_]}:
            return text
        case {"choices": [{"message": {"content": list(parts)}}, *_]} | {"content": list(parts)}:
            return _text_of(parts)
        case {"output": list(items)}:
            return _text_of([part for item in items for part in _message_parts(item)])
    return None


def _message_parts(item: Any) -> list[Any]:
    """Commentary is what a model says between its tool calls."""
    match item:
        case {"type": "message", "content": list(parts)} if item.get("phase") != "commentary":
            return parts
    return []


def _text_of(parts: list[Any]) -> str | None:
    texts = []
    for part in parts:
        match part:
            case {"text": str(text)} if part.get("type", "text") in ("text", "output_text"):
                texts.append(text)
    return "".join(texts) if texts else None
