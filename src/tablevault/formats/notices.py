"""Wording shared by the readers' errors and warnings."""

import json

_SHOWN_CHARACTERS = 40


def quoted(value: object) -> str:
    """A short, one-line form of something from a file, with control characters escaped."""
    text = str(value)
    if len(text) > _SHOWN_CHARACTERS:
        text = text[:_SHOWN_CHARACTERS] + "..."
    return json.dumps(text, ensure_ascii=not text.isprintable())
