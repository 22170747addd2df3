"""Parse the text of a builder field into its parts. Only builder text comes here; data is never parsed."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any

from lark import Lark, Token, Tree, UnexpectedInput

from tablevault.errors import TableReferenceError, suggest
from tablevault.values.records import Record
from tablevault.values.text import shorten

MAX_NESTING = 16
MAX_LENGTH = 10_000
KEYWORDS = ("artifact_folder", "id", "process_id", "table", "builder", "author")

_KEYWORD = f"~(?:{'|'.join(KEYWORDS)})~"
_OUTSIDE = re.compile(rf"\\(?P<escaped><<|{_KEYWORD})|(?P<open><<(?!<(?!<)))|(?P<keyword>{_KEYWORD})", re.I)
# A quote opens only where a part begins, so that `name::O'Brien` needs none.
_INSIDE = re.compile(r"""(?<=[<(.{,\[:])\s*(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|(<<)|(>>)""", re.S)
_POSITION = re.compile(r"index(?:\s*([-+])\s*(\d{1,15}))?", re.I)
_OWN = re.compile(r"self\s*\.\s*(.+)", re.I | re.S)
_ESCAPE_HINT = r"Write \<< for a literal <<."


class Literal(Record, frozen=True):
    text: str
    quoted: bool = False

    def is_word(self, word: str) -> bool:
        """Whether this is the reserved `word`, in any letter case and with no quotes."""
        return not self.quoted and self.text.lower() == word


class Keyword(Record, frozen=True):
    name: str


class Position(Record, frozen=True):
    """`self.index`, plus an offset."""

    offset: int = 0


class OwnKey(Record, frozen=True):
    """`self.key`: the current row's primary key."""


class Text(Record, frozen=True):
    """Parts that are written one after another."""

    parts: tuple["Part", ...]


class Equal(Record, frozen=True):
    """`column::value`. With no column, it is about the row's position."""

    column: "Part | None"
    value: "Part"


class Range(Record, frozen=True):
    """`column::low:high`, half-open. With no column, it is about the row's position."""

    column: "Part | None"
    low: "Part | None"
    high: "Part | None"


class Reference(Record, frozen=True):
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


class Value(Record, frozen=True):
    """A value with no reference in it."""

    value: object


class Items(Record, frozen=True):
    """A list, or with `keys` a mapping, whose values hold references."""

    items: tuple["Part", ...]
    keys: tuple[object, ...] | None = None

    def holding(self, values: list[object]) -> object:
        """The same list or mapping, with `values` in place of its items."""
        return values if self.keys is None else dict(zip(self.keys, values, strict=True))


Part = Literal | Keyword | Position | OwnKey | Text | Reference | Value | Items


def operands_of(condition: Equal | Range | OwnKey) -> list[Part]:
    if isinstance(condition, Range):
        return [part for part in (condition.low, condition.high) if part]
    return [condition.value if isinstance(condition, Equal) else condition]


def children(part: Part) -> list[Part]:
    match part:
        case Text(parts) | Items(parts):
            return list(parts)
        case Reference():
            return [*part.names, *(each for condition in part.conditions for each in operands_of(condition))]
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


def parse_value(value: object) -> Part:
    """Parse any builder value. Text that is one reference gives that reference's own value."""
    if isinstance(value, str):
        text = parse_text(value)
        parts = [part for part in text.parts if not isinstance(part, Literal) or part.text.strip()]
        if len(parts) == 1 and not isinstance(parts[0], Literal):
            return parts[0]
        literals = [part.text for part in text.parts if isinstance(part, Literal)]
        return Value("".join(literals)) if len(literals) == len(text.parts) else text
    if not isinstance(value, list | dict):
        return Value(value)
    keys, items = (tuple(value), value.values()) if isinstance(value, dict) else (None, value)
    whole = Items(tuple(map(parse_value, items)), keys)
    fixed = [item.value for item in whole.items if isinstance(item, Value)]
    return Value(whole.holding(fixed)) if len(fixed) == len(value) else whole


@lru_cache(maxsize=512)
def parse_text(text: str) -> Text:
    """Parse text in which each reference and keyword is to be written out."""
    parts: list[Part] = []
    start = 0
    while found := _OUTSIDE.search(text, start):
        parts.append(Literal(text[start : found.start()] + (found["escaped"] or "")))
        start = found.end()
        if found["open"]:
            start = _end_of_reference(text, found.start())
            parts.append(_parse_reference(text[found.start() : start]))
        elif found["keyword"]:
            parts.append(_keyword(found["keyword"]))
    parts.append(Literal(text[start:]))
    return Text(tuple(part for part in parts if part != Literal("")))


def escape(text: str) -> str:
    """Builder text that stands for exactly `text`."""
    return re.sub(rf"<<|{_KEYWORD}", lambda found: f"\\{found[0]}", text, flags=re.I)


def escape_all(value: Any) -> Any:
    """Data that is about to be parsed as a builder's value, made to stand for itself."""
    if isinstance(value, list):
        return [escape_all(item) for item in value]
    if isinstance(value, Mapping):
        return {key: escape_all(item) for key, item in value.items()}
    return escape(value) if isinstance(value, str) else value


def quote(name: str) -> str:
    """A column name as it is written in a reference."""
    if re.fullmatch(r"\w+", name) and name.lower() not in ("self", "index", "key"):
        return name
    return '"' + name.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _end_of_reference(text: str, start: int) -> int:
    depth = 0
    for found in _INSIDE.finditer(text, start, start + MAX_LENGTH):
        depth += bool(found[1]) - bool(found[2])
        if depth > MAX_NESTING:
            raise TableReferenceError(f"references are nested more than {MAX_NESTING} deep")
        if found[2] and depth == 0:
            return found.end()
    limit = f" within {MAX_LENGTH:,} characters" if len(text) - start > MAX_LENGTH else ""
    shown = shorten(text[start:], 60)
    raise TableReferenceError(f"the reference {shown} has no closing >>{limit}. {_ESCAPE_HINT}")


@cache
def _parser() -> Lark:
    grammar = files(__package__).joinpath("grammar.lark").read_text("utf-8")
    return Lark(grammar, parser="lalr", propagate_positions=True)


def _parse_reference(text: str) -> Part:
    try:
        return _reference(_parser().parse(text), text)
    except UnexpectedInput as error:
        rest = text[error.pos_in_stream or 0 :]
        problem = f"cannot read the reference {shorten(text, 200)} from {shorten(rest, 24)} on"
        form = "<<table(instance).column[column::value]>>, with quotes round unusual names and values"
        raise TableReferenceError(f"{problem}. The form is {form}. {_ESCAPE_HINT}") from None


def _reference(tree: Any, source: str) -> Part:
    text = source[tree.meta.start_pos : tree.meta.end_pos]
    table_tree, instance_tree, columns_tree, conditions_tree = tree.children
    table = _part(table_tree, source)
    own = isinstance(table, Literal) and table.is_word("self")
    if own and instance_tree:
        raise TableReferenceError(f"{text}: self is the instance being built, so it takes no (instance)")
    columns = columns_tree and tuple(_part(child, source) for child in columns_tree.children)
    braces = bool(columns_tree) and columns_tree.data == "braces"
    for column in columns or ():
        if reserved := _reserved(column):
            if own and not braces and not conditions_tree:
                return reserved
            raise TableReferenceError(f"{text}: index and key are reserved; put such a column name in quotes")
    conditions = [_condition(child, source, text) for child in getattr(conditions_tree, "children", ())]
    instance = instance_tree and _part(instance_tree, source)
    return Reference(text, None if own else table, instance, columns, braces, tuple(conditions))


def _reserved(part: Part) -> Position | OwnKey | None:
    if not isinstance(part, Literal) or part.quoted:
        return None
    if found := _POSITION.fullmatch(part.text):
        return Position(int(found[1] + found[2]) if found[1] else 0)
    return OwnKey() if part.is_word("key") else None


def _condition(tree: Any, source: str, text: str) -> Equal | Range | OwnKey:
    head, *rest = tree.children
    column = Literal(head.partition(".")[2].strip()) if isinstance(head, Token) else _part(head, source)
    reserved = _reserved(column)
    if tree.data == "current":
        if reserved is None:
            forms = "column::value, column::low:high, index or self.key"
            raise TableReferenceError(f"{text}: a condition is {forms}")
        return reserved if isinstance(reserved, OwnKey) else Equal(None, reserved)
    values = [child and _operand(_part(child, source)) for child in rest]
    name = None if reserved == Position() else column
    return Equal(name, values[0]) if tree.data == "equal" else Range(name, *values)


def _operand(part: Part) -> Part:
    if not isinstance(part, Literal) or part.quoted or not (own := _OWN.fullmatch(part.text)):
        return part
    column = Literal(own[1])
    own_cell = Reference(part.text, None, columns=(column,), conditions=(Equal(None, Position()),))
    return _reserved(column) or own_cell


def _part(tree: Any, source: str) -> Part:
    parts: list[Part] = []
    for node in tree.children:
        if isinstance(node, Tree):
            parts.append(_reference(node, source))
        elif node.type == "QUOTED":
            parts.append(Literal(re.sub(r"""\\(["'\\])""", r"\1", node[1:-1]), quoted=True))
        elif node.type == "KEYWORD":
            parts.append(_keyword(node))
        elif node[0] in "“”‘’„":
            raise TableReferenceError(f"{source}: {node} has typographic quotes; use straight ones (\" or ')")
        elif parts and isinstance(parts[-1], Literal):
            parts[-1] = Literal(f"{parts[-1].text} {node}")
        else:
            parts.append(Literal(str(node)))
    return parts[0] if len(parts) == 1 else Text(tuple(parts))


def _keyword(text: str) -> Keyword:
    name = text.strip("~").lower()
    if name not in KEYWORDS:
        raise TableReferenceError(f"{text} is not a keyword.{suggest(name, KEYWORDS)}")
    return Keyword("id" if name == "process_id" else name)


def outside_references(text: str, change: Callable[[str], str]) -> str:
    """The text, with `change` applied to each stretch of it that is no reference."""
    done, start, at = [], 0, 0
    while found := _OUTSIDE.search(text, at):
        at = _end_of_reference(text, found.start()) if found["open"] else found.end()
        if found["open"]:
            done += [change(text[start : found.start()]), text[found.start() : at]]
            start = at
    return "".join([*done, change(text[start:])])
