"""A builder's rows as its cascade sees them: their identities, and the labels on record."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, repeat
from typing import Any

import numpy as np

from tablevault.builders.builder import located
from tablevault.builders.context import CallError
from tablevault.builders.references import syntax
from tablevault.builders.references.resolved import CallPlace
from tablevault.builders.spec import FEATURES, FEATURES_FIELD, Cascade
from tablevault.engine.cascade.table import UNKNOWN, UNUSABLE, Floats, Table, row_ids
from tablevault.engine.run import BuilderRun, Run
from tablevault.engine.steps.arguments import Arguments, KeyScope, Repeats, key_bytes
from tablevault.engine.steps.ask import Asking
from tablevault.engine.steps.classify import decoded
from tablevault.errors import ExecutionError
from tablevault.models.local import SMALL_MODEL, SMALL_WEIGHTS, Encoder, ModelLocation
from tablevault.models.spec import sendable
from tablevault.store.tombstones import key_part, keys_at
from tablevault.values import hashing
from tablevault.values.column import Rows, chunks, positions
from tablevault.values.plain import Artifact
from tablevault.values.text import shorten

_BY_NAME = CallPlace(lambda artifact: artifact.name)
_WAY_OUT = "A cascade can also use vectors of your own: make a column with embed(), and name it in features."


class Features:
    """Raises `BuilderError` for cells that are neither all text nor all vectors of one length."""

    def __init__(self, run: BuilderRun, cascade: Cascade) -> None:
        self._run, self._file, count = run, run.builder.file, run.info.rows
        resolver = run.resolver(run.step, run.instance.source())
        with located(self._file, *FEATURES):
            self.resolved = resolver.resolve(cascade.features, positions(count))
        self.uses = [(FEATURES_FIELD, use) for use in resolver.uses if cascade.options.features]
        problems = self.resolved.problems
        self.is_usable = np.ones(count, bool)
        self.is_usable[list(problems)] = False
        self.is_pending = np.zeros(count, bool)
        """In a plan: the cell is not made yet."""
        self.is_pending[[row for row, why in problems.items() if why.is_pending]] = True
        self.width = 0
        """The length of the given vectors, or 0 for text."""
        if cascade.options.features:
            self._check(np.flatnonzero(self.is_usable))
        self._vectors = np.zeros((0, 0), np.float32)
        self._is_read = np.zeros(count, bool)

    def _check(self, rows: Rows) -> None:
        widths = set[int]()
        for row, value in zip(rows.tolist(), self._values(rows, CallPlace(lambda each: each)), strict=True):  # type: ignore[arg-type,return-value]
            if value is None:
                self.is_usable[row] = False
            elif (width := _width(value)) is None or len(widths := widths | {width}) > 1:
                what = f"the file {value.name}" if type(value) is Artifact else shorten(value, 60)
                rule = "all text, or all vectors of one length with only finite numbers"
                key = shorten(self._run.instance.source().key(row))
                message = f"a cascade's features are {rule}, but row {key} has {what}"
                raise self._file.error(message, *FEATURES)
        self.width = max(widths, default=0)

    def _values(self, rows: Rows, delivery: CallPlace) -> Iterator[Any]:
        return chain.from_iterable(self.resolved.values(at, delivery) for at in chunks(rows))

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
            raise ExecutionError.at(self._file.where("cascade"), f"{error} {_WAY_OUT}") from None
        return encoder

    def vectors(self, rows: Rows) -> Floats:
        """Each row's vector is made once in a run."""
        new = np.sort(rows[~self._is_read[rows]])
        for row, value in zip(new.tolist(), self._values(new, _BY_NAME), strict=True):
            self._run.control.raise_if_halted()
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


class CascadeRows:
    def __init__(self, run: BuilderRun, cascade: Cascade, asking: Asking) -> None:
        arguments, verdicts, column = asking.arguments, asking.verdicts, run.builder.columns[0]
        self._run, self._sorted = run, asking.rows
        self.features = Features(run, cascade)
        self.question = _question(run, self.features)
        is_member = self.features.is_usable.copy()
        is_member[[*arguments.problems, *arguments.blank]] = False
        # A cell has one mark. The model answers a row whose correction has lapsed, which keeps that one.
        is_member[[row for row, mark in verdicts.marks[column].items() if not mark.kind.holds]] = False
        self.members: Rows = np.flatnonzero(is_member)
        """The instance's rows that the cascade covers. Its own positions count among these."""
        self._ids = row_ids(_identities(run, arguments, self.features, self.members))
        self._labels = {_hashable(choice): place for place, choice in enumerate(cascade.choices)}
        self._places = np.where(is_member, np.cumsum(is_member) - 1, -1)
        self._answered, self._corrected = np.full((2, len(self.members)), UNKNOWN, np.int32)
        for row, value in verdicts.cells[column].items():
            if is_member[row]:
                self._corrected[self._places[row]] = self._label(value)

    def _label(self, value: Any) -> int:
        return self._labels.get(_hashable(value), UNUSABLE)

    def table(self) -> Table:
        """With the answers and the failures so far."""
        origins, places = self._sorted.origins, self._places
        # A preview or a score leaves rows out, which is no failure.
        failed = (row for row, why in self._sorted.failed.items() if not why.is_pending)
        lost = [int(places[row]) for row in failed if places[row] >= 0]
        is_new = (origins.segment[self.members] >= 0) & (self._answered == UNKNOWN)
        is_new[lost] = False
        recorded = self._run.records.results(origins.take(self.members[is_new]))
        self._answered[is_new] = list(map(self._label, chain.from_iterable(decoded(*recorded))))
        labels = np.where(self._corrected == UNKNOWN, self._answered, self._corrected)
        answered = self._answered.copy()
        return Table(self._ids, lambda at: self.features.vectors(self.members[at]), answered, labels, lost)


def _hashable(value: Any) -> Any:
    """`1.0` is the label `1`, and `true` is not."""
    return (type(value) is bool, value) if isinstance(value, str | int | float) else None


def _identities(run: Run, arguments: Arguments, features: Features, rows: Rows) -> Sequence[bytes]:
    """Unlike a call key, an identity stays the same when the column is renamed or the key changes type."""
    columns = run.instance.source().key_columns
    names = (list(map(key_part, key)) for key in keys_at(columns, rows)) if columns else repeat([], len(rows))
    questions = key_bytes(arguments.keys(KeyScope(""), rows))
    tokens = chain.from_iterable(map(features.resolved.tokens, chunks(rows)))
    facts = zip(questions, tokens, map(hashing.token, names), strict=True)
    return key_bytes(Repeats().numbered(hashing.digest_each(facts))) if len(rows) else []


def _question(run: BuilderRun, features: Features) -> str:
    """A hash of the inputs without the row's part. A classifier serves only the question that it learnt."""
    resolver, first = run.resolver(run.step, run.instance.source()), positions(1)

    def shared(part: syntax.Part) -> Any:
        pieces = (syntax.Literal("\0") if syntax.varies(each) else each for each in syntax.pieces(part))
        resolved = resolver.resolve(syntax.Text(tuple(pieces)), first)
        return None if resolved.problems else list(resolved.tokens(first))

    return hashing.digest([[[each.name, shared(each.part)] for each in run.builder.inputs], features.width])
