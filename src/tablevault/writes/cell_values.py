"""Turn what an author gives into a cell's value."""

import os
from typing import Any

import numpy as np
import pyarrow as pa

from tablevault.errors import ArtifactError
from tablevault.store.layout import Layout
from tablevault.store.objects import Objects
from tablevault.values.column import Column
from tablevault.values.dtypes import convert
from tablevault.values.plain import Artifact, UnstorableError, plain
from tablevault.values.text import shorten
from tablevault.values.wording import type_wanted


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
        raise ArtifactError(
            f"an artifact cell takes the path of a file, but there is none at {shorten(value, 200)}"
        )
    if not os.access(value, os.R_OK):
        raise ArtifactError(f"the file {value} cannot be read")
    return Artifact(
        layout.artifact_name(os.path.normpath(value)) or os.path.basename(value), objects.put_file(value)
    )
