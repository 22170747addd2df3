"""Print results. Whatever comes from a vault is printed as text, never as markup or escapes."""

import codecs
import io
import json
import sys
import textwrap
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import typer

from tablevault.errors import ArgumentError
from tablevault.values.wording import UNSAFE, one_line, visible

if TYPE_CHECKING:
    import pandas as pd

Table: TypeAlias = "pd.DataFrame | list[dict[str, Any]]"
"""A dataframe, or some rows that have the same columns."""
FAILED, BLOCKED, INTERRUPTED = 1, 3, 130
"""The exit codes."""
SCREENFUL = 20
"""The rows that a terminal shows by default."""

_GAP = 2
_NARROWEST = 12
_LONGEST = 1000
"""No terminal is wider, so no more of a cell need be measured."""


def say(text: object) -> None:
    print(visible(str(text)), flush=True)


def say_error(text: str) -> None:
    print(visible(text), file=sys.stderr, flush=True)


def ask_to_confirm(question: str) -> None:
    """Go on only if a person agrees."""
    if not sys.stdin.isatty():
        raise ArgumentError(f"{question} There is no terminal to ask in; pass --yes to agree.")
    typer.confirm(visible(question), abort=True, err=True)


def plain_data(value: Any) -> Any:
    """A value in JSON's own types. A dataframe is a list of rows, and a Series a list."""
    from tablevault.values.text import as_json

    if (pd := sys.modules.get("pandas")) is None:
        return as_json(value)
    if isinstance(value, pd.DataFrame):
        columns = [plain_data(series) for _, series in value.items()]
        return [dict(zip(value.columns, row, strict=True)) for row in zip(*columns, strict=True)]
    if isinstance(value, pd.Series):
        return as_json(value.astype(object).where(value.notna(), None).tolist())
    return as_json(value)


def say_json(value: Any) -> None:
    print(_json_text(value))


def _say_json_list(pieces: Iterable[Any]) -> None:
    """As `say_json`, for one list that comes in pieces."""
    has_items = False
    for piece in pieces:
        if items := _json_text(piece)[2:-2]:
            print(",\n" if has_items else "[\n", items, sep="", end="")
            has_items = True
    print("\n]" if has_items else "[]")


def _json_text(value: Any) -> str:
    is_utf8 = codecs.lookup(sys.stdout.encoding or "utf-8").name == "utf-8"
    text = json.dumps(plain_data(value), ensure_ascii=not is_utf8, indent=2)
    return UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


@dataclass(frozen=True)
class Output:
    """Prints a command's result in the form that --json and --full ask for."""

    as_json: bool
    full: bool
    get_process: Callable[[str], Any]

    def value(self, value: Any, text: str | None = None) -> None:
        """Print a value as JSON, or else as `text`, which is by default its `str`."""
        if self.as_json:
            say_json(value)
        else:
            say(value if text is None else text)

    def result(self, result: Any) -> None:
        """Print a result object: its `str`, or its `to_dict()` as JSON."""
        self.value(result.to_dict() if self.as_json else result)

    def names(self, names: Sequence[object]) -> None:
        if names or self.as_json:
            self.value(names, "\n".join(map(str, names)))

    def yaml(self, value: Any) -> None:
        if self.as_json:
            say_json(value)
            return
        from ruamel.yaml import YAML

        yaml, text = YAML(), io.StringIO()
        yaml.width = 1_000_000
        yaml.dump(value, text)
        say(text.getvalue().rstrip("\n"))

    def done(self, process_id: str, line: str) -> None:
        """The outcome of a write that makes no call."""
        process = self.get_process(process_id)
        self.value(process.to_dict(), "; ".join([line, *process.notes]))

    def executed(self, process_id: str) -> None:
        """The summary of an execution, unless the vault has just shown it on the same screen."""
        from tablevault.progress import is_watched

        if self.as_json or not (is_watched() and sys.stdout.isatty()):
            process = self.get_process(process_id)
            self.value(process.to_dict(), process.summary())

    def all_executed(self, process_ids: list[str], if_none: str) -> None:
        if self.as_json or not process_ids:
            self.value([self.get_process(each).to_dict() for each in process_ids], if_none)
        else:
            for each in process_ids:
                self.executed(each)

    def frame(self, frame: Table, whole: Collection[str] = (), wrapped: Collection[str] = ()) -> None:
        """Print a dataframe: whole and tab-separated in a pipe, or fitted to a terminal.

        In a terminal, the columns in `whole` keep their width, those in `wrapped` wrap, and others are cut.
        """
        if self.as_json or self.full or not sys.stdout.isatty():
            self.frames([frame])
        else:
            _say_fitted(frame, whole, wrapped)

    def frames(self, frames: Iterable[Table]) -> None:
        """One table that comes in pieces, as it is printed in a pipe."""
        if self.as_json:
            _say_json_list(frames)
        elif self.full:
            _say_records(frames)
        else:
            for number, (names, columns) in enumerate(map(_texts, frames)):
                if not number:
                    print("\t".join(names))
                for row in zip(*columns, strict=True):
                    print("\t".join(one_line(cell.replace("\\", "\\\\")) for cell in row))


def _texts(frame: Table) -> tuple[list[str], list[list[str]]]:
    from tablevault.values.text import as_text

    columns = _columns(frame)
    return [one_line(str(n)) for n, _ in columns], [list(map(as_text, plain_data(c))) for _, c in columns]


def _columns(frame: Table) -> list[tuple[Any, Any]]:
    if isinstance(frame, list):
        return [(name, [row[name] for row in frame]) for name in frame[0]]
    return list(frame.items())


def _say_records(frames: Iterable[Table]) -> None:
    """Each cell whole, after its column's name, with an empty line between rows."""
    separator = ""
    for names, columns in map(_texts, frames):
        width = max(map(len, names), default=0) + _GAP
        for row in zip(*columns, strict=True):
            cells = [textwrap.indent(visible(cell), " " * width).lstrip(" ") for cell in row]
            lines = [f"{name:<{width}}{cell}".rstrip() for name, cell in zip(names, cells, strict=True)]
            say(separator + "\n".join(lines))
            separator = "\n"


def _fit(wanted: list[int], least: list[int], room: int) -> list[int]:
    """The widths of as many columns as fit. The widest columns are narrowed first."""
    while len(least) > 1 and sum(least) + _GAP * (len(least) - 1) > room:
        least = least[:-1]
    for cap in range(room, 0, -1):
        widths = [max(low, min(high, cap)) for low, high in zip(least, wanted, strict=False)]
        if sum(widths) + _GAP * (len(widths) - 1) <= room:
            return widths
    return [room] * len(least)


def _say_fitted(frame: Table, whole: Collection[str], wrapped: Collection[str]) -> None:
    from rich.cells import cell_len
    from rich.console import Console
    from rich.table import Table as Grid
    from rich.text import Text

    console = Console(markup=False, emoji=False, highlight=False)
    names, columns = _texts(frame)
    numeric = [int in map(type, c) if type(c) is list else c.dtype.kind in "iuf" for _, c in _columns(frame)]
    columns = [
        [one_line(" ".join((cell if name in wrapped else cell[:_LONGEST]).split())) for cell in cells]
        for name, cells in zip(names, columns, strict=True)
    ]
    wanted = [max(map(cell_len, [name, *cells])) for name, cells in zip(names, columns, strict=True)]
    uncut = [name in whole or is_number for name, is_number in zip(names, numeric, strict=True)]
    least = [width if keeps else min(width, _NARROWEST) for width, keeps in zip(wanted, uncut, strict=True)]
    widths = _fit(wanted, least, console.width)
    table = Grid(box=None, padding=(0, _GAP, 0, 0), pad_edge=False, header_style="bold")
    for name, width, is_number in zip(names, widths, numeric, strict=False):
        fitting: Any = {"overflow": "fold"} if name in wrapped else {"overflow": "ellipsis", "no_wrap": True}
        table.add_column(Text(name), width=width, justify="right" if is_number else "left", **fitting)
    for row in zip(*columns[: len(widths)], strict=True):
        table.add_row(*map(Text, row))
    console.print(table)
    if hidden := names[len(widths) :]:
        say(textwrap.shorten(f"Too wide to show (--json has all): {', '.join(hidden)}", 3 * console.width))
