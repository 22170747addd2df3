"""What a cascade's classifier sees of each row: a vector that is given, or that of a text."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from tablevault.builders.builder import Cascade, located
from tablevault.builders.context import CallError
from tablevault.builders.references.resolved import Delivery
from tablevault.builders.spec import FEATURES, FEATURES_FIELD
from tablevault.engine.cascade.table import Floats
from tablevault.engine.control import HaltedRun
from tablevault.engine.prepare import Step
from tablevault.engine.run import Run
from tablevault.errors import ExecutionError
from tablevault.models.local import SMALL_MODEL, SMALL_WEIGHTS, Encoder, ModelLocation
from tablevault.models.spec import sendable
from tablevault.values.column import Rows, chunks, positions
from tablevault.values.plain import Artifact
from tablevault.values.text import shorten

_BY_NAME = Delivery(lambda artifact: artifact.name)
_OWN_VECTORS = (
    "A cascade can also use vectors of your own: make a column with embed(), and name it in features."
)


class Features:
    """Raises `BuilderError` for cells that are neither all text nor all vectors of one length."""

    def __init__(self, run: Run, step: Step, cascade: Cascade) -> None:
        self._run, self._file, count = run, step.builder.file, run.info.rows
        resolver = run.resolver(step, run.instance.source())
        with located(self._file, *FEATURES):
            self._resolved = resolver.resolve(cascade.features, positions(count))
        self.uses = [(FEATURES_FIELD, use) for use in resolver.uses if cascade.options.features]
        problems = self._resolved.problems
        self.is_usable = np.ones(count, bool)
        self.is_usable[list(problems)] = False
        self.is_pending = np.zeros(count, bool)
        """In a plan: the cell is not made yet."""
        self.is_pending[[row for row, why in problems.items() if why.is_pending]] = True
        self.width = 0
        """Of the vectors that are given. 0 for text."""
        if cascade.options.features:
            self._check(np.flatnonzero(self.is_usable))
        self._vectors = np.zeros((0, 0), np.float32)
        self._is_read = np.zeros(count, bool)

    def _check(self, rows: Rows) -> None:
        widths = set[int]()
        for row, value in zip(rows.tolist(), self._values(rows, Delivery(lambda each: each)), strict=True):  # type: ignore[arg-type,return-value]
            if value is None:
                self.is_usable[row] = False
            elif (width := _width(value)) is None or len(widths := widths | {width}) > 1:
                what = f"the file {value.name}" if type(value) is Artifact else shorten(value, 60)
                raise self._file.error(
                    "a cascade's features are all text, or all vectors of one length with only finite "
                    f"numbers, but row {shorten(self._run.instance.source().key(row))} has {what}",
                    *FEATURES,
                )
        self.width = max(widths, default=0)

    def _values(self, rows: Rows, delivery: Delivery) -> Iterator[Any]:
        return chain.from_iterable(self._resolved.values(at, delivery) for at in chunks(rows))

    def tokens(self, rows: Rows) -> Iterable[Any]:
        return chain.from_iterable(map(self._resolved.tokens, chunks(rows)))

    def prepare(self) -> None:
        """Raises now, before any call is paid for, if text could not be embedded."""
        if not self.width:
            _ = self._encoder

    @cached_property
    def _encoder(self) -> Encoder:
        encoder = Encoder(ModelLocation(SMALL_MODEL, SMALL_WEIGHTS, "."), None, None)
        try:
            encoder.load()
        except CallError as error:
            raise ExecutionError.at(self._file.where("cascade"), f"{error} {_OWN_VECTORS}") from None
        return encoder

    def vectors(self, rows: Rows) -> Floats:
        """Each row's is made once in a run."""
        new = np.sort(rows[~self._is_read[rows]])
        for row, value in zip(new.tolist(), self._values(new, _BY_NAME), strict=True):
            if self._run.control.reason:
                raise HaltedRun
            vector = value if self.width else self._encoder.encode(sendable(value))[0]
            if not self._vectors.size:
                self._vectors = np.zeros((len(self._is_read), len(vector)), np.float32)
            self._vectors[row], self._is_read[row] = vector, True
        return self._vectors[rows]


def _width(value: Any) -> int | None:
    """0 for text, and None for what is no vector either."""
    if isinstance(value, str):
        return 0
    if isinstance(value, list) and all(type(each) in (int, float, bool) for each in value):
        value = np.array(value, np.float64)
    if not isinstance(value, np.ndarray) or value.ndim != 1 or value.dtype.kind not in "biuf":
        return None
    return len(value) if len(value) and (np.abs(value) < np.finfo(np.float32).max).all() else None
