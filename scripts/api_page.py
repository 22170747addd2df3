"""Fill in each signature in docs/api.md from the code. To list a new name there, write `name()`."""

import inspect
import re
from pathlib import Path

import tablevault

PAGE = Path(__file__).resolve().parents[1] / "docs" / "api.md"


def signature(name: str) -> str:
    """With defaults, and without types."""
    owner = tablevault if name in tablevault.__all__ else tablevault.TableVault
    parameters = inspect.signature(getattr(owner, name)).parameters.values()
    shown = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return f"{name}{inspect.Signature(shown)}"


def with_signatures(page: str) -> str:
    return re.sub(r"`(?!help\()(\w+)\([^`]*\)`", lambda found: f"`{signature(found[1])}`", page)


if __name__ == "__main__":
    PAGE.write_text(with_signatures(PAGE.read_text("utf-8")), "utf-8")
