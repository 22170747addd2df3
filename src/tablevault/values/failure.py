"""Why a cell, or a row's arguments, has no value."""

from dataclasses import dataclass
from enum import StrEnum


class FailureKind(StrEnum):
    """The values are stored, so they never change."""

    ERROR = "error"
    """Its own call or lookup failed."""
    NOT_MADE = "not made"
    """No call was made for it: the run was a plan or a preview, or was stopped."""
    INHERITED = "inherited"
    """It reads a failed cell."""
    WAITING = "waiting"
    """It reads a cell that is not made yet."""


@dataclass(frozen=True)
class Failure:
    """A built-in function may put one in its result, for a cell that it could not make."""

    cause: str
    kind: FailureKind = FailureKind.ERROR

    def __str__(self) -> str:
        return self.cause

    @property
    def is_inherited(self) -> bool:
        """The fault lies in another cell."""
        return self.kind in (FailureKind.INHERITED, FailureKind.WAITING)

    @property
    def is_pending(self) -> bool:
        """Nothing went wrong: making the missing calls would give it a value."""
        return self.kind in (FailureKind.NOT_MADE, FailureKind.WAITING)

    def passed_on(self, cell: str) -> "Failure":
        """The failure of whatever reads this one. `cell` says where this one is."""
        kind = FailureKind.WAITING if self.is_pending else FailureKind.INHERITED
        return Failure(f"it reads the failed cell {cell}: {self.cause}", kind)


NOT_MADE = Failure("not made yet", FailureKind.NOT_MADE)
