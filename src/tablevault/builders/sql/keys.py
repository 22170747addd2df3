"""Tell which output columns make a query's rows unique."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field


@dataclass
class Dependencies:
    """Which columns determine which others. A *row name* stands for one row of a source or a step."""

    identity: list[str] = field(default_factory=list)
    """The row names that together tell one row of the relation from another."""
    rules: list[tuple[frozenset[str], frozenset[str]]] = field(default_factory=list)

    def add(self, known: Iterable[str], determined: Iterable[str]) -> None:
        self.rules.append((frozenset(known), frozenset(determined)))

    def equate(self, one: str, other: str) -> None:
        self.add([one], [other])
        self.add([other], [one])

    def joined(self, other: "Dependencies") -> "Dependencies":
        return Dependencies(self.identity + other.identity, self.rules + other.rules)

    def _is_unique(self, columns: Iterable[str]) -> bool:
        known, size = set(columns), -1
        while size < len(known):
            size = len(known)
            for given, determined in self.rules:
                if given <= known:
                    known |= determined
        return known.issuperset(self.identity)

    def key(self, columns: Sequence[str]) -> list[int] | None:
        """The positions of some of `columns` that are unique, with none to spare. Earlier ones are kept."""
        kept = [at for at, name in enumerate(columns) if any(name in given for given, _ in self.rules)]
        if not self._is_unique(columns[at] for at in kept):
            return None
        for spare in reversed(kept.copy()):
            if self._is_unique(columns[at] for at in kept if at != spare):
                kept.remove(spare)
        return kept
