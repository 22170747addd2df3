"""The field `cascade`."""

from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

from tablevault.errors import suggest
from tablevault.values.text import shorten


class CascadeOptions(BaseModel):
    """The terms on which a classifier may label rows in a model's place."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    agreement: float
    """The least share of rows that must be as the model would answer, such as 0.95."""
    confidence: float = 0.95
    """The chance that this holds."""
    seed: int = 0
    """Draws the rows to train on and to audit."""
    features: str | None = None
    """A reference to the row's text or vector. Default: the row's text in the prompt."""

    @model_validator(mode="before")
    @classmethod
    def _is_well_formed(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError(f"it is a mapping, such as {{agreement: 0.95}}, and not {shorten(given)}")
        for name, value in given.items():
            if name not in cls.model_fields:
                raise ValueError(f'it has no field "{name}".{suggest(str(name), cls.model_fields)}')
            if name in ("agreement", "confidence") and not (isinstance(value, float) and 0 < value < 1):
                whole = " For all rows, leave the cascade out." if name == "agreement" and value == 1 else ""
                raise ValueError(
                    f"{name} is a share above 0 and below 1, such as 0.95, and not {shorten(value)}.{whole}"
                )
        if "agreement" not in given:
            raise ValueError("it needs agreement, the least share of rows that the model would agree with")
        if type(given.get("seed", 0)) is not int:
            raise ValueError(f"seed is a whole number, and not {shorten(given['seed'])}")
        if not isinstance(given.get("features"), str | None):
            raise ValueError("features is a reference, such as <<docs.text[self.key]>>")
        return given


FEATURES = ("cascade", "features")
"""The place in a builder file of what the classifier sees."""
FEATURES_FIELD = ".".join(FEATURES)


def split_off(value: Any, key: str | None) -> tuple[Any, dict[str, Any]]:
    """A field's value without one key, and a mapping of that key alone. Any other value stays whole."""
    if not isinstance(value, dict) or key is None or key not in value:
        return value, {}
    return {name: each for name, each in value.items() if name != key}, {key: value[key]}
