"""What the engine is given by the layers above it."""

from collections.abc import Callable
from dataclasses import dataclass

from tablevault.store.records import RecordedRead
from tablevault.values.column import Frame


@dataclass(frozen=True)
class Host:
    metadata: Callable[[str], Frame]
    """A metadata table by name."""
    reread: Callable[[RecordedRead], RecordedRead | None]
    """The same read, made now. None if it can no longer be made."""
