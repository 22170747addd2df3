"""Resolved values that are made of others: repeated, joined into text, collected, or chosen by row."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np

from tablevault.builders.references import resolved
from tablevault.builders.references.resolved import FIRST, CallPlace, CellsRead, Resolved, any_of
from tablevault.values import hashing
from tablevault.values.column import Column, Rows, positions
from tablevault.values.equality import Mask
from tablevault.values.plain import IMMUTABLE


class Same(Resolved):
    """A reference that does not depend on the row: resolved once, and the same for all."""

    def __init__(self, count: int, one: Resolved) -> None:
        super().__init__(count)
        self.one = one
        self._spread_problem()

    def _spread_problem(self) -> None:
        if self.one.problems:
            self.problems = dict.fromkeys(range(self.count), self.one.problems[0])

    @property
    def has_paths(self) -> bool:
        return self.one.has_paths

    @cached_property
    def _token(self) -> Any:
        return next(iter(self.one.tokens(FIRST)))

    def values(self, at: Rows, delivery: CallPlace) -> Iterable[Any]:
        if not len(at):
            return
        (first,) = self.one.values(FIRST, delivery)
        yield first
        for _ in range(len(at) - 1):
            yield first if type(first) in IMMUTABLE else next(iter(self.one.values(FIRST, delivery)))

    def tokens(self, at: Rows) -> Iterable[Any]:
        return repeat(self._token, len(at))

    @cached_property
    def _identity(self) -> Any:
        return self.one.identity(FIRST)

    def identity(self, at: Rows) -> Any:
        return self._identity and ["same", self._identity]

    def texts(self, at: Rows, delivery: CallPlace) -> Iterable[str]:
        return repeat(next(iter(self.one.texts(FIRST, delivery))), len(at))

    def column(self, delivery: CallPlace) -> Column:
        column = self.one.column(delivery)
        self._spread_problem()
        return column

    def reads(self, at: int) -> Iterator[CellsRead]:
        return (read.but(varies=False) for read in self.one.reads(0))

    def reads_any(self, marked: resolved.Marked) -> Mask:
        return np.full(self.count, self.one.reads_any(marked)[0])

    def nulls(self) -> Mask:
        return np.full(self.count, self.one.nulls()[0])

    def blanks(self) -> Mask:
        return np.ones(self.count, bool)


class _Compound(Resolved):
    _keys: Sequence[Any] | None = None

    def identity(self, at: Rows) -> Any:
        parts = [part.identity(at) for part in self.inner]
        return [type(self).__name__, hashing.token(self._keys), parts] if all(parts) else None

    def nulls(self) -> Mask:
        return any_of(self.count, (part.nulls() for part in self.inner))

    def blanks(self) -> Mask:
        return ~any_of(self.count, (~part.blanks() for part in self.inner))


class Joined(_Compound):
    """Text with values written into it."""

    _has_only_names = False

    def name_artifacts(self) -> list[Resolved]:
        """From now on, write each artifact as its name. Gives the parts that are artifacts."""
        found = [part for part in self.inner if part.has_paths and not isinstance(part, resolved.Delivered)]
        self._has_only_names = bool(found)
        return found

    def values(self, at: Rows, delivery: CallPlace) -> Iterable[Any]:
        if not self.inner:
            return repeat("", len(at))
        if self._has_only_names:
            delivery = delivery.but(locate=lambda artifact: artifact.name)
        return map("".join, zip(*(part.texts(at, delivery) for part in self.inner), strict=True))

    texts = values

    def tokens(self, at: Rows) -> Iterable[Any]:
        tokens = map(hashing.token, self.values(at, resolved.FOR_HASH))
        return map(hashing.opaque_token, tokens) if self.has_paths else tokens

    def column(self, delivery: CallPlace) -> Column:
        return super().column(CallPlace(lambda artifact: artifact.name, operation=delivery.operation))


class Collection(_Compound):
    """A list, or with `keys` a dict."""

    def __init__(self, count: int, inner: Sequence[Resolved], keys: Sequence[Any] | None = None) -> None:
        super().__init__(count, inner)
        self._keys = keys

    def _gather(self, parts: Iterable[Iterable[Any]]) -> Iterator[Any]:
        for row in zip(*parts, strict=True):
            yield list(row) if self._keys is None else dict(zip(self._keys, row, strict=True))

    def values(self, at: Rows, delivery: CallPlace) -> Iterable[Any]:
        return self._gather(part.values(at, delivery) for part in self.inner)

    def tokens(self, at: Rows) -> Iterable[Any]:
        return self._gather(part.tokens(at) for part in self.inner)


class Switch(Resolved):
    """A reference whose table, instance or column is named by each row's data."""

    def __init__(self, count: int, names: Sequence[Resolved], cases: Sequence[tuple[Rows, Resolved]]) -> None:
        super().__init__(count, names)
        self._cases = [case for _, case in cases]
        self._where: list[tuple[Resolved, Rows] | None] = [None] * count
        for members, case in cases:
            for place, member in enumerate(members.tolist()):
                self._where[member] = case, np.array([place])
                if place in case.problems:
                    self.problems.setdefault(member, case.problems[place])

    @property
    def has_paths(self) -> bool:
        return any(case.has_paths for case in self._cases)

    def _each(
        self, at: Rows, get: Callable[[Resolved, Rows], Iterable[Any]], blank: Any = None
    ) -> Iterator[Any]:
        for row in at.tolist():
            where = self._where[row]
            yield blank if where is None else next(iter(get(*where)))

    def values(self, at: Rows, delivery: CallPlace) -> Iterable[Any]:
        return self._each(at, lambda case, place: case.values(place, delivery))

    def tokens(self, at: Rows) -> Iterable[Any]:
        return self._each(at, lambda case, place: case.tokens(place))

    def texts(self, at: Rows, delivery: CallPlace) -> Iterable[str]:
        return self._each(at, lambda case, place: case.texts(place, delivery), "")

    def column(self, delivery: CallPlace) -> Column:
        cells = {case: case.column(delivery).values() for case in self._cases}
        for row, where in enumerate(self._where):
            if where and (problem := where[0].problems.get(int(where[1][0]))):
                self.problems.setdefault(row, problem)
        everyone = positions(self.count)
        return Column.of(list(self._each(everyone, lambda case, at: [cells[case][at[0] % len(cells[case])]])))

    def reads(self, at: int) -> Iterator[CellsRead]:
        yield from super().reads(at)
        if where := self._where[at]:
            yield from where[0].reads(int(where[1][0]))

    def reads_any(self, marked: resolved.Marked) -> Mask:
        return super().reads_any(marked) | self._by_case(lambda case: case.reads_any(marked))

    def nulls(self) -> Mask:
        return self._by_case(lambda case: case.nulls())

    def blanks(self) -> Mask:
        return self._by_case(lambda case: case.blanks())

    def _by_case(self, mask_of: Callable[[Resolved], Mask]) -> Mask:
        masks = {case: mask_of(case) for case in self._cases}
        return np.fromiter(self._each(positions(self.count), lambda case, at: masks[case][at], False), bool)
