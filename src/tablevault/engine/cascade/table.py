"""What a cascade is given: the rows, and what is on record about them."""

from collections.abc import Callable, Iterable
from functools import cached_property
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from tablevault.values.records import Record

Ids = NDArray[np.bytes_]
"""Hashes of rows' keys. Stored records name rows by these, since positions change."""
Positions = NDArray[np.intp]
Labels = NDArray[np.int32]
Floats = NDArray[np.float32]
Flags = NDArray[np.bool_]

UNKNOWN, UNUSABLE = -1, -2
"""In place of a label: there is no answer, and the answer is not one of the choices."""
_ID_BYTES = 16


class Table(Record, frozen=True, eq=False, dict=True):
    """Rows are named by their positions in `ids`, and labels by their positions in the choices."""

    ids: Ids
    """Different for each row. A row's id must change whenever its question or its vector does."""
    vectors: Callable[[Positions], Floats]
    """Gives these rows' vectors. It is called only to train or to predict, and often for the same rows."""
    answered: Labels
    """Each row's answer from the model, and never a prediction."""
    labels: Labels
    """Each row's correction, or else its answer."""
    failed: list[int]
    """Rows whose call failed and is not to be made again for now."""

    @cached_property
    def is_open(self) -> Flags:
        """Whether a row still needs a call or a prediction."""
        is_open: Flags = self.labels == UNKNOWN
        is_open[self.failed] = False
        return is_open

    @cached_property
    def _by_id(self) -> Positions:
        return np.argsort(self.ids)

    def where(self, flags: Flags) -> Positions:
        """The flagged rows in the order of their ids, so that nothing depends on the table's order."""
        return self._by_id[flags[self._by_id]]

    def find(self, ids: Ids) -> Positions:
        """Each id's position, or -1 if the row is gone."""
        if not len(self.ids):
            return np.full(len(ids), -1, np.intp)
        places = np.searchsorted(self.ids[self._by_id], ids).clip(max=len(self.ids) - 1)
        rows = self._by_id[places]
        return np.where(self.ids[rows] == ids, rows, -1)

    def present(self, ids: Ids) -> Positions:
        """The positions of those rows that are still there."""
        rows = self.find(ids)
        return rows[rows >= 0]

    def still_open(self, ids: Ids) -> Positions:
        rows = self.present(ids)
        return rows[self.is_open[rows]]

    def answers_of(self, ids: Ids) -> Labels:
        """These rows' answers from the model. That of a row that is gone is unknown."""
        return np.append(self.answered, np.int32(UNKNOWN))[self.find(ids)]


def row_ids(keys: Iterable[bytes] = ()) -> Ids:
    digests = b"".join(blake2b(key, digest_size=_ID_BYTES).digest() for key in keys)
    return np.frombuffer(digests, f"S{_ID_BYTES}")


def draws(salt: bytes, ids: Ids) -> NDArray[np.float64]:
    """For each row, a number from 0 up to 1 that is random, yet the same for the same salt."""
    data = ids.tobytes()
    starts = range(0, len(data), _ID_BYTES)
    digests = b"".join(blake2b(salt + data[at : at + _ID_BYTES], digest_size=8).digest() for at in starts)
    return np.asarray((np.frombuffer(digests, "<u8") >> 11) / 2**53, np.float64)
