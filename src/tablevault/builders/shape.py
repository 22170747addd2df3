"""Match a call's result to a builder's columns and types."""

from collections.abc import Mapping, Sequence
from typing import Any

from tablevault.errors import counted, suggest
from tablevault.values.column import Column
from tablevault.values.dtypes import parse_dtype
from tablevault.values.plain import Artifact, Failure, UnstorableError
from tablevault.values.text import shorten


def match_names(wanted: Sequence[str], given: Sequence[Any]) -> list[Any]:
    """Which of the given names fills each column: by name, else by position when the counts agree."""
    if all(name in given for name in wanted):
        return list(wanted)
    misplaced = any(name in given and name != other for name, other in zip(wanted, given, strict=False))
    if len(given) == len(wanted) and not misplaced:
        return list(given)
    missing = next(name for name in wanted if name not in given)
    raise UnstorableError(f'its result has no "{missing}".{suggest(missing, map(str, given))}')


class Shape:
    """The columns of one builder."""

    def __init__(self, columns: Sequence[str], dtypes: Mapping[str, str]) -> None:
        self.columns = list(columns)
        self.dtypes = [parse_dtype(dtypes.get(name, "object")) for name in columns]
        self.can_misfit = len(columns) > 1 or bool(dtypes)

    def slots(self, result: Any) -> list[Any] | None:
        """The key or position in `result` of each column's value; None if it is the one value itself."""
        if len(self.columns) == 1:
            return self.columns if type(result) is dict and self.columns[0] in result else None
        if type(result) is dict:
            return match_names(self.columns, list(result))
        count = len(result) if type(result) is list or getattr(result, "ndim", 0) == 1 else 1
        if count != len(self.columns):
            columns = f"the {len(self.columns)} columns {', '.join(self.columns)}"
            raise UnstorableError(f"it gave {counted(count, 'value')} for {columns}: {shorten(result)}")
        return list(range(count))

    def split(self, result: Any) -> list[Any]:
        """One value for each column, in its dtype. Raises `UnstorableError`."""
        if getattr(result, "ndim", 0) == 1 and len(self.columns) > 1:
            result = result.tolist()
        slots = self.slots(result)
        values = [result] if slots is None else [result[slot] for slot in slots]
        for name, dtype, value in zip(self.columns, self.dtypes, values, strict=True):
            if dtype.is_artifact and value is not None and type(value) is not Artifact:
                raise UnstorableError(f'column "{name}" holds artifacts, but {shorten(value)} is not one')
        return [dtype.fit(value) for dtype, value in zip(self.dtypes, values, strict=True)]

    def columns_of(
        self, results: list[Any], failed: Mapping[int, Failure], absent: set[int]
    ) -> dict[str, Column]:
        """The columns for every row's result. The rows in `absent` have none."""
        if self.can_misfit:
            blank = [None] * len(self.columns)
            rows = [blank if row in absent else self.split(result) for row, result in enumerate(results)]
            cells = [[row[number] for row in rows] for number in range(len(self.columns))]
        else:
            name = self.columns[0]
            cells = [[each[name] if type(each) is dict and name in each else each for each in results]]
        typed = zip(self.columns, self.dtypes, cells, strict=True)
        return {name: dtype.column(values).but(failed=failed) for name, dtype, values in typed}
