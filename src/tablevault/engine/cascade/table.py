"""What a cascade is given: its settings, the rows, and what is on record about them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from tablevault.errors import ArgumentError

Ids = NDArray[np.bytes_]
"""Hashes of rows' keys. Stored records name rows by these, since positions change."""
Positions = NDArray[np.intp]
Labels = NDArray[np.int32]
Floats = NDArray[np.float32]
Flags = NDArray[np.bool_]

UNKNOWN, UNUSABLE = -1, -2
"""In place of a label: there is no answer, and the answer is not one of the choices."""
_ID_BYTES = 16


@dataclass(frozen=True)
class Settings:
    agreement: float
    confidence: float = 0.95
    seed: int = 0
    """Draws the rows to train on, and apart from those, the rows to audit."""

    @property
    def terms(self) -> tuple[float, float]:
        return self.agreement, self.confidence

    def __post_init__(self) -> None:
        for name, share in (("agreement", self.agreement), ("confidence", self.confidence)):
            if not 0 < share < 1:
                raise ArgumentError(
                    f"a cascade's {name} must be above 0 and below 1, such as 0.95, not {share}"
                )


@dataclass(frozen=True, eq=False)
class Table:
    """Rows are named by their positions in `keys`, and labels by their positions in the choices."""

    keys: Sequence[bytes]
    """Different for each row. A row's key must change whenever its question or its vector does."""
    choices: int
    """How many labels there are."""
    vectors: Callable[[Positions], Floats]
    """Gives these rows' vectors. It is called only to train or to predict, and often for the same rows."""
    answers: Mapping[int, int | None] = field(default_factory=dict)
    """The model's, and never a prediction. None is an answer that is not one of the choices."""
    corrections: Mapping[int, int | None] = field(default_factory=dict)
    failed: Collection[int] = ()
    """Rows whose call failed and is not to be made again for now."""

    @cached_property
    def answered(self) -> Labels:
        """Each row's answer from the model."""
        return self._with(np.full(len(self.keys), UNKNOWN, np.int32), self.answers)

    @cached_property
    def labels(self) -> Labels:
        """Each row's correction, or else its answer."""
        return self._with(self.answered.copy(), self.corrections)

    @cached_property
    def is_open(self) -> Flags:
        """Whether a row still needs a call or a prediction."""
        is_open: Flags = self.labels == UNKNOWN
        is_open[list(self.failed)] = False
        return is_open

    @cached_property
    def ids(self) -> Ids:
        digests = b"".join(blake2b(key, digest_size=_ID_BYTES).digest() for key in self.keys)
        return np.frombuffer(digests, f"S{_ID_BYTES}")

    @cached_property
    def _by_id(self) -> Positions:
        order = np.argsort(self.ids)
        if (self.ids[order[1:]] == self.ids[order[:-1]]).any():
            raise ArgumentError("each row of a cascade needs a key of its own, and two rows share one")
        return order

    def where(self, flags: Flags) -> Positions:
        """The flagged rows in the order of their ids, so that nothing depends on the table's order."""
        return self._by_id[flags[self._by_id]]

    def find(self, ids: Ids) -> Positions:
        """Each id's position, or -1 if the row is gone."""
        if not len(self.keys):
            return np.full(len(ids), -1, np.intp)
        places = np.searchsorted(self.ids[self._by_id], ids).clip(max=len(self.keys) - 1)
        rows = self._by_id[places]
        return np.where(self.ids[rows] == ids, rows, -1)

    def present(self, ids: Ids) -> Positions:
        """The positions of those rows that are still there."""
        rows = self.find(ids)
        return rows[rows >= 0]

    def still_open(self, ids: Ids) -> Positions:
        rows = self.present(ids)
        return rows[self.is_open[rows]]

    def pick(self, labels: Labels, ids: Ids) -> Labels:
        """These rows' entries of `answered` or `labels`. That of a row that is gone is unknown."""
        return np.append(labels, np.int32(UNKNOWN))[self.find(ids)]

    def _with(self, labels: Labels, given: Mapping[int, int | None]) -> Labels:
        for label in set(given.values()):
            if label is not None and not 0 <= label < self.choices:
                raise ArgumentError(f"{label} is not a position among a cascade's {self.choices} choices")
        labels[list(given)] = [UNUSABLE if label is None else label for label in given.values()]
        return labels


def no_ids() -> Ids:
    return np.empty(0, f"S{_ID_BYTES}")


def draws(salt: bytes, ids: Ids) -> NDArray[np.float64]:
    """For each row, a number from 0 up to 1 that is random, yet the same for the same salt."""
    data = ids.tobytes()
    digests = b"".join(
        blake2b(salt + data[start : start + _ID_BYTES], digest_size=8).digest()
        for start in range(0, len(data), _ID_BYTES)
    )
    return np.asarray((np.frombuffer(digests, "<u8") >> 11) / 2**53, np.float64)
