"""All that a cascade remembers between steps and between runs: arrays and numbers, as MessagePack."""

from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from tablevault.cascade.table import Ids, no_ids
from tablevault.cascade.training import Training
from tablevault.cascade.walk import Walk
from tablevault.errors import FormatError


@dataclass(frozen=True, eq=False)
class State:
    """It belongs to one prompt, model, list of choices and kind of vector. For another, start a new one."""

    training: Training = field(default_factory=Training)
    walks: tuple[Walk, ...] = ()
    """No row is in two of them."""
    walks_started: int = 0
    bought: Ids = field(default_factory=no_ids)
    """The rows that finished trainings asked for."""
    too_few: Ids = field(default_factory=no_ids)
    """The rows that were sent to the model because they were too few to gain from a walk."""

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode(self, enc_hook=_from_array)

    @classmethod
    def from_bytes(cls, data: bytes) -> "State":
        """Raises `FormatError` if the bytes are not a state."""
        try:
            return msgspec.msgpack.decode(data, type=cls, dec_hook=_to_array)
        except msgspec.DecodeError as error:
            raise FormatError(f"the stored state of a cascade is damaged: {error}") from None


def _from_array(array: Any) -> tuple[str, tuple[int, ...], bytes]:
    return array.dtype.str, array.shape, array.tobytes()


def _to_array(_: type, stored: Any) -> Any:
    dtype, shape, data = stored
    return np.frombuffer(data, dtype).reshape(shape)
