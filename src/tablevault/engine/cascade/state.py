"""All that a cascade remembers between steps and between runs: arrays and numbers, as MessagePack."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec
import numpy as np

from tablevault.engine.cascade.table import Ids, no_ids
from tablevault.engine.cascade.training import Training
from tablevault.engine.cascade.walk import Walk
from tablevault.errors import FormatError

T = TypeVar("T", "State", Walk)


@dataclass(frozen=True, eq=False)
class State:
    """It belongs to one prompt, model, list of choices and kind of vector. For another, start a new one."""

    training: Training = field(default_factory=Training)
    walks: tuple[Walk, ...] = ()
    """A row is in two of them only after a merge. The first that predicts it holds."""
    walks_started: int = 0
    terms: tuple[float, float] = (0.0, 0.0)
    """The agreement and the confidence that were last asked for."""
    bought: Ids = field(default_factory=no_ids)
    """The rows that finished trainings asked for."""
    too_few: Ids = field(default_factory=no_ids)
    """The rows that were sent to the model because they were too few to gain from a walk."""
    failed: Ids = field(default_factory=no_ids)
    """The rows whose calls have failed. They are asked again, and never predicted."""

    @property
    def named_rows(self) -> Ids:
        """Every row that it holds something of. Some come twice."""
        walked = (ids for walk in self.walks for ids in (walk.ids, walk.trained_on))
        return np.concatenate([self.training.trained_on, self.bought, self.too_few, self.failed, *walked])


def encode(record: State | Walk) -> bytes:
    return msgspec.msgpack.encode(record, enc_hook=_from_array)


def decode(data: bytes, kind: type[T]) -> T:
    """Raises `FormatError` if the bytes are not of that kind."""
    try:
        return msgspec.msgpack.decode(data, type=kind, dec_hook=_to_array)
    except msgspec.DecodeError as error:
        raise FormatError(f"the stored state of a cascade is damaged: {error}") from None


def _from_array(array: Any) -> tuple[str, tuple[int, ...], bytes]:
    return array.dtype.str, array.shape, array.tobytes()


def _to_array(_: type, stored: Any) -> Any:
    dtype, shape, data = stored
    return np.frombuffer(data, dtype).reshape(shape)
