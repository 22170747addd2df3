"""Check an author's value against what its builder allows, and for signs of a slip."""

from typing import Any

import pyarrow.compute as pc

from tablevault.errors import nearest, suggest
from tablevault.store.columns import StoredColumn
from tablevault.store.records import BuilderInfo
from tablevault.values.column import positions
from tablevault.values.text import as_json, shorten

_FIRST_ROWS, _LONGEST_LABEL = 2000, 60


def likely_slip(
    builder: BuilderInfo | None, name: str, column: StoredColumn, row: int, value: Any
) -> str | None:
    """Why a text that is allowed may not be meant: it is blank, or nearly one of the column's labels."""
    if (
        type(value) is not str
        or column.blank.type_name != "string"
        or (builder and builder.settings.get("choices"))
    ):
        return None
    if not value.strip():
        return None if value == column.value(row) else f'The value for "{name}" is blank.'
    if len(value) > _LONGEST_LABEL:
        return None
    first = [each for each in column.values(positions(min(len(column), _FIRST_ROWS))) if each]
    labels = sorted(set(first))
    near = nearest(value, labels) if 2 * len(labels) <= len(first) else None  # free text does not repeat
    if (
        near is None
        or value in labels
        or any(pc.index(each.array, value).as_py() >= 0 for each in column.slices())
    ):
        return None
    return f'No cell of "{name}" is {shorten(value)} yet. Did you mean "{near}"?'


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
