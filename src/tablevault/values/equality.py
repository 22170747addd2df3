"""When two cells are equal: for `diff`, for `score`, and for a write over computed cells."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tablevault.values import hashing
from tablevault.values.column import Column, chunks, positions
from tablevault.values.lazy import pc
from tablevault.values.plain import Artifact

Mask = NDArray[np.bool_]


def same_cell(a: Any, b: Any) -> bool:
    """Equal in value and in type. NaN equals NaN, and artifacts count by their content."""
    if type(a) is Artifact and type(b) is Artifact:
        return a.checksum == b.checksum
    return bool(hashing.pack(hashing.token(a)) == hashing.pack(hashing.token(b)))


def same_number(a: Any, b: Any) -> bool:
    """Whether one is a whole number and the other is that number as a float."""
    whole, real = (a, b) if type(a) is int else (b, a)
    return type(whole) is int and type(real) is float and abs(whole) < 2**1000 and float(whole) == real


def differing_cells(old: Column, new: Column) -> Mask:
    """For two columns of one length: where `same_cell` is false, found in bulk."""
    a, b = old.flat, new.flat
    if old.encoding == new.encoding == "artifact":
        return _unequal(old.checksums(), new.checksums())
    if pa.types.is_null(a.type) or pa.types.is_null(b.type):
        return _mask(a.is_valid()) | _mask(b.is_valid())
    if a.type == b.type and old.encoding == new.encoding:
        if old.encoding != "json":
            return _unequal(a, b)
        suspects = np.flatnonzero(_unequal(a, b))
    else:
        suspects = positions(len(a))
    differs = np.zeros(len(a), bool)
    for rows in chunks(suspects):
        pairs = zip(old.values(rows), new.values(rows), strict=True)
        differs[rows] = [not same_cell(left, right) for left, right in pairs]
    return differs


def are_identical(a: Column, b: Column) -> bool:
    """For two columns of one type and length: whether they have the same values and artifact names."""
    kind = a.array.type
    if a.artifacts != b.artifacts:
        return False
    has_floats = pa.types.is_floating(kind) or pa.types.is_nested(kind)  # where Arrow's own rules differ
    return not _unequal(a.flat, b.flat).any() if has_floats else bool(a.array.equals(b.array))


def _mask(flags: pa.Array) -> Mask:
    return np.array(flags.fill_null(False).to_numpy(zero_copy_only=False), bool)


def _unequal(a: pa.Array, b: pa.Array) -> Mask:
    """For arrays of one type. Null equals null, and NaN equals NaN."""
    kind = a.type
    if pa.types.is_null(kind):
        return np.zeros(len(a), bool)
    has_a, has_b = _mask(a.is_valid()), _mask(b.is_valid())
    if pa.types.is_struct(kind):
        differs = np.any([_unequal(*pair) for pair in zip(a.flatten(), b.flatten(), strict=True)], axis=0)
    elif hashing.is_list(kind):
        sizes, others = (pc.list_value_length(each).fill_null(0).to_numpy() for each in (a, b))
        differs = sizes != others
        alike = np.flatnonzero(~differs)
        if differs.any():
            a, b = a.take(alike), b.take(alike)
        items = np.flatnonzero(_unequal(a.flatten(), b.flatten()))
        differs[alike[np.searchsorted(np.cumsum(sizes[alike]), items, side="right")]] = True
    elif pa.types.is_floating(kind):
        x, y = (each.to_numpy(zero_copy_only=False) for each in (a, b))
        differs = ((x != y) | (np.signbit(x) != np.signbit(y))) & ~(np.isnan(x) & np.isnan(y))
    else:
        differs = _mask(pc.not_equal(a, b))
    return np.asarray((has_a != has_b) | (has_a & has_b & differs), bool)


def renamed_artifacts(old: Column, new: Column) -> Mask:
    """Where the same content has another name. The cells are equal, but a function would see the name."""
    if not old.encoding == new.encoding == "artifact":
        return np.zeros(len(old), bool)
    return _unequal(old.flat, new.flat) & ~differing_cells(old, new)
