"""Show how far a transfer has come, and say what it moved."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from tablevault.store.records import Tally
from tablevault.values.wording import counted

_WORDS = {"instance": "instance", "segment": "call", "corrections": "correction", "tombstone": "forgetting"}


@dataclass
class Transfer:
    display: Callable[[Tally], None]
    notes: list[str] = field(default_factory=list)
    """What the user should know besides the counts."""

    def show(self, done: int, total: int) -> None:
        self.display(Tally(moved=(done, total)))


@dataclass
class Moved:
    """What went one way."""

    counts: Counter[str] = field(default_factory=Counter)
    """By kind of item, and `deleted` for instances."""
    tables: set[str] = field(default_factory=set)
    modules: set[str] = field(default_factory=set)

    def __bool__(self) -> bool:
        return bool(self.counts.total() or self.tables or self.modules)

    def __str__(self) -> str:
        parts = [counted(self.counts[kind], word) for kind, word in _WORDS.items() if self.counts[kind]]
        parts += [counted(self.counts["deleted"], "deletion")] if self.counts["deleted"] else []
        return " of ".join(filter(None, (", ".join(parts) or "the records", listed(self.tables))))


def listed(names: Iterable[str]) -> str:
    return ", ".join(sorted(names))
