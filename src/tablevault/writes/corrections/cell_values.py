"""Turn what an author gives into a cell's value, and check it for signs of a slip."""

import os
from typing import Any

import numpy as np
import pyarrow as pa

from tablevault.errors import ArtifactError, nearest, suggest
from tablevault.store.columns import StoredColumn
from tablevault.store.layout import Layout
from tablevault.store.objects import Objects
from tablevault.store.records import BuilderInfo
from tablevault.values.column import Column, positions
from tablevault.values.dtypes import convert
from tablevault.values.lazy import pc
from tablevault.values.plain import Artifact, UnstorableError, plain
from tablevault.values.text import as_json, shorten
from tablevault.values.wording import type_wanted


def fit_cell(column: Column, value: Any) -> Any:
    """A plain value in a column's stored type. Raises `UnstorableError` if it is of another kind."""
    kind = column.array.type
    if value is None or column.encoding == "json" or pa.types.is_null(kind):
        return value
    try:
        if column.encoding == "vector":
            return np.asarray(value, kind.value_type.to_pandas_dtype()).reshape(kind.list_size)
        if kind == pa.large_string() or pa.types.is_struct(kind):
            if type(value) is not (dict if pa.types.is_struct(kind) else str):
                raise TypeError
            return value
        if type(value) is bool and kind != pa.bool_():
            raise TypeError
        value = convert(value, kind)
        if pa.types.is_timestamp(kind) and kind.tz:  # the same moment, in the column's own zone
            return plain(pa.scalar(value, kind).as_py())
        return value
    except (ValueError, TypeError, ArithmeticError):
        wanted = type_wanted(column.type_name)
        raise UnstorableError(f"{shorten(value)} is not of the column's type: it takes {wanted}") from None


def take_file(layout: Layout, objects: Objects, value: Any) -> Artifact | None:
    """Copy in the file at a path."""
    if value is None:
        return None
    if type(value) is not str or "\0" in value or not os.path.isfile(value):
        path = shorten(value, 200)
        raise ArtifactError(f"an artifact cell takes the path of a file, but there is none at {path}")
    if not os.access(value, os.R_OK):
        raise ArtifactError(f"the file {value} cannot be read")
    name = layout.artifact_name(os.path.normpath(value)) or os.path.basename(value)
    return Artifact(name, objects.put_file(value))


_FIRST_ROWS, _LONGEST_LABEL = 2000, 60


def likely_slip(
    builder: BuilderInfo | None, name: str, column: StoredColumn, row: int, value: Any
) -> str | None:
    """Why a text that is allowed may not be meant: it is blank, or nearly one of the column's labels."""
    has_choices = builder and builder.settings.get("choices")
    if type(value) is not str or column.blank.type_name != "string" or has_choices:
        return None
    if not value.strip():
        return None if value == column.value(row) else f'The value for "{name}" is blank.'
    if len(value) > _LONGEST_LABEL:
        return None
    first = [each for each in column.values(positions(min(len(column), _FIRST_ROWS))) if each]
    labels = sorted(set(first))
    near = nearest(value, labels) if 2 * len(labels) <= len(first) else None  # free text does not repeat
    is_in_use = (pc.index(each.array, value).as_py() >= 0 for each in column.slices())
    if near is None or value in labels or any(is_in_use):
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
    if error := jsonschema.exceptions.best_match(validator.iter_errors(as_json(value))):
        return f'{shorten(value)} does not fit the schema of "{column}": {error.message[:300]}.'
    return None


def is_misspelt_choice(builder: BuilderInfo | None, value: Any) -> bool:
    choices = builder.settings.get("choices") if builder and type(value) is str else None
    return bool(choices and nearest(value, [str(each) for each in choices]))
