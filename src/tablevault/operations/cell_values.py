"""Turn what an author gives into a row's position and a cell's value."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tablevault.errors import ArgumentError, ArtifactError, NotFoundError, suggest
from tablevault.store.instances import Instance
from tablevault.store.layout import Layout
from tablevault.store.objects import Objects
from tablevault.values.column import Column, positions
from tablevault.values.dtypes import convert
from tablevault.values.keys import find_rows
from tablevault.values.plain import Artifact, UnstorableError, plain
from tablevault.values.text import as_text, shorten


def find_row(instance: Instance, key: Any) -> int:
    """The position of the row with a key: one value, or a tuple. In a table with no key, its position."""
    names, table = instance.info.primary_key, instance.table.name
    try:
        value = plain(key)
    except UnstorableError as error:
        raise ArgumentError(f"{shorten(key)} cannot be a key: {error}") from None
    if not names:
        place = int(value) if type(value) is str and value.isdecimal() and len(value) < 19 else value
        if type(place) is not int or not 0 <= place < instance.info.rows:
            raise NotFoundError(
                f'table "{table}" has no primary key, so give a position '
                f"from 0 to {instance.info.rows - 1}, not {shorten(key)}"
            )
        return place
    parts = value if isinstance(key, tuple) or (len(names) > 1 and type(value) is list) else [value]
    if len(parts) != len(names):
        raise ArgumentError(
            f'the key of "{table}" is ({", ".join(names)}), '
            f"so it takes {len(names)} value(s), not {shorten(key)}"
        )
    columns = instance.key()
    if (row := int(find_rows(columns, [Column.of([part]) for part in parts])[0])) < 0:
        known = (
            map(as_text, columns[0].values(positions(min(instance.info.rows, 5000))))
            if len(names) == 1
            else ()
        )
        raise NotFoundError(f'table "{table}" has no row with the key {shorten(key)}.{suggest(key, known)}')
    return row


def fit_cell(column: Column, value: Any) -> Any:
    """A plain value in a column's stored type. Raises `UnstorableError` if it is of another kind."""
    kind = column.array.type
    if value is None or column.encoding == "json" or pa.types.is_null(kind):
        return value
    try:
        if column.encoding == "vector":
            return np.asarray(value, kind.value_type.to_pandas_dtype()).reshape(kind.list_size)
        if (kind == pa.large_string() and type(value) is not str) or (
            type(value) is bool and kind != pa.bool_()
        ):
            raise TypeError
        if kind == pa.large_string() or pa.types.is_struct(kind):
            if pa.types.is_struct(kind) and type(value) is not dict:
                raise TypeError
            return value
        return convert(value, kind)
    except (ValueError, TypeError, ArithmeticError):
        raise UnstorableError(f"{shorten(value)} is not of the column's type, {column.type_name}") from None


def stored_name(layout: Layout, path: str) -> str | None:
    """The artifact's name, if `path` is one that a read of this vault gave."""
    if not path.startswith(f"{layout.tables}{os.sep}"):
        return None
    parts = Path(path).relative_to(layout.tables).parts
    if len(parts) < 4 or parts[2] != "artifacts":
        return None
    return "/".join(parts[4:] if parts[3].startswith(".") and len(parts) > 4 else parts[3:])


def take_file(layout: Layout, objects: Objects, value: Any) -> Artifact | None:
    """Copy in the file at a path."""
    if value is None:
        return None
    if type(value) is not str or "\0" in value or not os.path.isfile(value):
        raise ArtifactError(
            f"an artifact cell takes the path of a file, but there is none at {shorten(value, 200)}"
        )
    if not os.access(value, os.R_OK):
        raise ArtifactError(f"the file {value} cannot be read")
    return Artifact(
        stored_name(layout, os.path.normpath(value)) or os.path.basename(value), objects.put_file(value)
    )
