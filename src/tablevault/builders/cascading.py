"""A builder's cascade, checked and with its features parsed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tablevault.builders.cascade_options import CascadeOptions
from tablevault.builders.references import syntax
from tablevault.builders.references.parse import parse_value
from tablevault.builders.spec import BuilderSpec, Cache, FieldError
from tablevault.values.text import shorten


@dataclass(frozen=True)
class Cascade:
    options: CascadeOptions
    choices: Sequence[Any]
    features: syntax.Part
    """What the classifier sees of a row."""


def load_cascade(spec: BuilderSpec, texts: Iterable[syntax.Part], cache: Cache) -> Cascade | None:
    """`texts` are the builder's prompts. Raises `FieldError`."""
    if (found := spec.cascade_over()) is None:
        return None
    options, choices = found
    if cache == "never":
        raise FieldError("a cascade learns from recorded answers, so it cannot have cache: never", "cascade")
    if options.features:
        part = parse_value(options.features)
        if not syntax.varies(part):
            raise FieldError(
                "features must give each row's own text or vector, as <<docs.text[self.key]>> does, "
                f"but {shorten(options.features)} is the same for all rows"
            )
    else:
        varying = [part for text in texts for part in syntax.pieces(text) if syntax.varies(part)]
        if not varying:
            raise FieldError(
                "a cascade's classifier reads the row's text in the prompt, and this prompt has none. "
                "Name a text or a vector in features, such as <<docs.text[self.key]>>",
                "cascade",
            )
        part = syntax.Text(tuple(piece for each in varying for piece in (syntax.Literal("\n"), each))[1:])
    return Cascade(options, choices, part)
