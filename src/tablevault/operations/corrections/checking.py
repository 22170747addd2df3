"""Check an author's value against what its builder allows."""

from typing import Any

from tablevault.errors import suggest
from tablevault.store.records import BuilderInfo
from tablevault.values.text import as_json, shorten


def objection(builder: BuilderInfo | None, column: str, value: Any) -> str | None:
    """Why the builder could never have given this value, if it is outside its `choices` or `schema`."""
    settings = builder.settings if builder and value is not None else {}
    if (choices := settings.get("choices")) and value not in choices:
        return f'{shorten(value)} is not among the choices of "{column}".{suggest(value, map(str, choices))}'
    if not isinstance(schema := settings.get("schema"), dict):
        return None
    import jsonschema

    validator = jsonschema.Draft202012Validator(schema)
    if column in schema.get("properties", {}):
        validator = validator.evolve(schema=schema["properties"][column])
    elif builder and len(builder.columns) > 1:
        return None
    error = jsonschema.exceptions.best_match(validator.iter_errors(as_json(value)))
    return (
        f'{shorten(value)} does not fit the schema of "{column}": {error.message[:300]}.' if error else None
    )
