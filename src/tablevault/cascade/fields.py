"""Where a builder file names a cascade's features, which are resolved for each row."""

from typing import Any

FEATURES = ("cascade", "features")
"""The place in a builder file of what the classifier sees."""
FEATURES_FIELD = ".".join(FEATURES)


def split_off(value: Any, key: str | None) -> tuple[Any, dict[str, Any]]:
    """A field's value without one key, and a mapping of that key alone. Any other value stays whole."""
    if not isinstance(value, dict) or key is None or key not in value:
        return value, {}
    return {name: each for name, each in value.items() if name != key}, {key: value[key]}
