"""The parsed form of text that holds references."""

from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Literal:
    text: str
    quoted: bool = False

    def is_word(self, word: str) -> bool:
        """Whether this is the reserved `word`, in any letter case and with no quotes."""
        return not self.quoted and self.text.lower() == word


@dataclass(frozen=True)
class Keyword:
    name: str


@dataclass(frozen=True)
class Position:
    """`self.index`, plus an offset."""

    offset: int = 0


@dataclass(frozen=True)
class OwnKey:
    """`self.key`: the current row's primary key."""


@dataclass(frozen=True)
class Text:
    """Parts that are written one after another."""

    parts: tuple["Part", ...]


@dataclass(frozen=True)
class Equal:
    """`column::value`. With no column, it is about the row's position."""

    column: "Part | None"
    value: "Part"


@dataclass(frozen=True)
class Range:
    """`column::low:high`, half-open. With no column, it is about the row's position."""

    column: "Part | None"
    low: "Part | None"
    high: "Part | None"


@dataclass(frozen=True)
class Reference:
    text: str
    table: "Part | None"
    """None for `self`."""
    instance: "Part | None" = None
    columns: tuple["Part", ...] | None = None
    braces: bool = False
    conditions: tuple[Equal | Range | OwnKey, ...] = ()

    @property
    def names(self) -> list["Part"]:
        """The parts that name a table, an instance or a column."""
        heads = [c.column for c in self.conditions if not isinstance(c, OwnKey)]
        return [part for part in (self.table, self.instance, *(self.columns or ()), *heads) if part]

    @property
    def operands(self) -> list["Part"]:
        """The values that conditions compare with."""
        return [part for condition in self.conditions for part in operands_of(condition)]


@dataclass(frozen=True)
class Value:
    """A value with no reference in it."""

    value: object


@dataclass(frozen=True)
class Items:
    """A list that holds references."""

    items: tuple["Part", ...]


@dataclass(frozen=True)
class Entries:
    """A mapping whose values hold references."""

    entries: tuple[tuple[object, "Part"], ...]


Part = Literal | Keyword | Position | OwnKey | Text | Reference | Value | Items | Entries


def operands_of(condition: Equal | Range | OwnKey) -> list[Part]:
    if isinstance(condition, Range):
        return [part for part in (condition.low, condition.high) if part]
    return [condition.value if isinstance(condition, Equal) else condition]


def children(part: Part) -> list[Part]:
    match part:
        case Text(parts) | Items(parts):
            return list(parts)
        case Entries(entries):
            return [value for _, value in entries]
        case Reference():
            return [*part.names, *part.operands]
    return []


def pieces(part: Part) -> tuple[Part, ...]:
    """The parts of a text, or else the part alone."""
    return part.parts if isinstance(part, Text) else (part,)


def walk(part: Part) -> Iterator[Part]:
    """`part` and everything in it, inner parts first."""
    for child in children(part):
        yield from walk(child)
    yield part


def varies(part: Part) -> bool:
    """Whether the value depends on the current row."""
    return any(isinstance(inner, Position | OwnKey) for inner in walk(part))


def reads_self(part: Part) -> bool:
    """Whether the value is unknown until the instance's rows exist."""
    return varies(part) or any(isinstance(inner, Reference) and inner.table is None for inner in walk(part))
