"""The distribution of a label or number column."""

from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import pyarrow as pa

from tablevault.vault import TableVault
from tablevault.web.instances import GridColumn, InstanceView

_BINS = 14
_MOST_LABELS = 30
_LONGEST_LABEL = 60
_SAMPLE = 2000


@dataclass(frozen=True)
class Bin:
    count: int = 0
    low: str = ""
    high: str = ""
    """The least and greatest values in it, so a filter between them finds exactly its rows."""


@dataclass(frozen=True)
class Spread:
    labels: tuple[tuple[str, int], ...] = ()
    """Each label and its count, the commonest first."""
    bins: tuple[Bin, ...] = ()
    ends: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Cells:
    """A cache key that compares by content, so a correction leaves other columns' distributions cached."""

    digest: str
    column: GridColumn
    shown: InstanceView = field(compare=False)


def spread_of(tv: TableVault, shown: InstanceView, column: GridColumn) -> Spread | None:
    if shown.key == (column.name,) or not (column.is_number or column.type in ("string", "bool")):
        return None
    return _spread(tv, _Cells(column.digest, column, shown))


@lru_cache(maxsize=1024)
def _spread(tv: TableVault, cells: _Cells) -> Spread | None:
    shown, column = cells.shown, cells.column
    values = tv.get_arrow(shown.table, shown.id, columns=[column.name]).column(0).drop_null()
    return _histogram(values) if column.is_number else _labels(values)


def _labels(values: pa.ChunkedArray) -> Spread | None:
    # The first rows rule out most columns of free text, which would be slow to count.
    if (
        len(values[:_SAMPLE].unique()) > _MOST_LABELS
        or not 0 < len(counts := values.value_counts()) <= _MOST_LABELS
    ):
        return None
    texts = counts.field("values").cast(pa.large_string()).to_pylist()
    if any(len(text) > _LONGEST_LABEL or "\n" in text for text in texts):
        return None
    labels = zip(texts, counts.field("counts").to_pylist(), strict=True)
    return Spread(labels=tuple(sorted(labels, key=lambda each: (-each[1], each[0]))))


def _histogram(values: pa.ChunkedArray) -> Spread | None:
    near = values.cast(pa.float64(), safe=False).to_numpy()
    if not (is_finite := np.isfinite(near)).any():
        return None
    near, values = near[is_finite], values.filter(is_finite)
    low, high = float(near.min()), float(near.max())
    count = int(min(_BINS, high - low + 1)) if pa.types.is_integer(values.type) else _BINS
    shares = (near / 2 - low / 2) / (high / 2 - low / 2 or 1)  # halves cannot overflow
    places = pa.table({"bin": np.minimum((shares * count).astype(int), count - 1), "value": values})
    found = places.group_by("bin").aggregate([("value", each) for each in ("count", "min", "max")])
    bins = {
        each["bin"]: Bin(each["value_count"], str(each["value_min"]), str(each["value_max"]))
        for each in found.to_pylist()
    }
    ends = [f"{end:,.0f}" if 100 <= abs(end) < 1e8 else f"{end:.3g}" for end in dict.fromkeys([low, high])]
    return Spread(bins=tuple(bins.get(number, Bin()) for number in range(count)), ends=tuple(ends))
