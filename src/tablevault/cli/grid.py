"""Print a dataframe: fitted to a terminal, or whole and tab-separated in a pipe."""

import sys
import textwrap
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any

from tablevault.cli.output import plain_data, say, say_json, say_json_list
from tablevault.values.wording import one_line, visible

if TYPE_CHECKING:
    import pandas as pd

_GAP = 2
_NARROWEST = 12
_LONGEST = 1000
"""No terminal is wider, so no more of a cell need be measured."""


def say_frame(
    frame: "pd.DataFrame",
    *,
    as_json: bool = False,
    full: bool = False,
    whole: Collection[str] = (),
    wrapped: Collection[str] = (),
) -> None:
    """In a terminal, the columns in `whole` keep their width, those in `wrapped` wrap, and others are cut."""
    if as_json:
        say_json(frame)
        return
    if full or not sys.stdout.isatty():
        say_frames([frame], full=full)
        return
    numeric = [dtype.kind in "iuf" for dtype in frame.dtypes]
    _say_fitted(*_texts(frame), numeric, whole, wrapped)


def say_frames(frames: Iterable["pd.DataFrame"], *, as_json: bool = False, full: bool = False) -> None:
    """One table that comes in pieces, as it is printed in a pipe."""
    if as_json:
        say_json_list(frames)
        return
    has_rows = False
    for number, (names, columns) in enumerate(map(_texts, frames)):
        if full:
            _say_records(names, columns, follows=has_rows)
            has_rows = has_rows or any(columns)
            continue
        if not number:
            print("\t".join(names))
        for row in zip(*columns, strict=True):
            print("\t".join(one_line(cell.replace("\\", "\\\\")) for cell in row))


def _texts(frame: "pd.DataFrame") -> tuple[list[str], list[list[str]]]:
    names = [one_line(str(name)) for name in frame.columns]
    return names, [[_text(cell) for cell in plain_data(series)] for _, series in frame.items()]


def _text(cell: Any) -> str:
    from tablevault.values.text import as_text

    return as_text(cell)


def _say_records(names: list[str], columns: list[list[str]], *, follows: bool) -> None:
    width = max(map(len, names), default=0) + _GAP
    for number, row in enumerate(zip(*columns, strict=True)):
        lines = [
            f"{name:<{width}}{textwrap.indent(visible(cell), ' ' * width).lstrip(' ')}".rstrip()
            for name, cell in zip(names, row, strict=True)
        ]
        if number or follows:
            say("")
        say("\n".join(lines))


def _fit(wanted: list[int], least: list[int], room: int) -> list[int]:
    """The widths of as many columns as fit. The widest columns are narrowed first."""
    while len(least) > 1 and sum(least) + _GAP * (len(least) - 1) > room:
        least = least[:-1]
    for cap in range(room, 0, -1):
        widths = [max(low, min(high, cap)) for low, high in zip(least, wanted, strict=False)]
        if sum(widths) + _GAP * (len(widths) - 1) <= room:
            return widths
    return [room] * len(least)


def _say_fitted(
    names: list[str],
    columns: list[list[str]],
    numeric: list[bool],
    whole: Collection[str],
    wrapped: Collection[str],
) -> None:
    from rich.cells import cell_len
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    console = Console(markup=False, emoji=False, highlight=False)
    columns = [
        [one_line(" ".join((cell if name in wrapped else cell[:_LONGEST]).split())) for cell in cells]
        for name, cells in zip(names, columns, strict=True)
    ]
    wanted = [max(map(cell_len, [name, *cells])) for name, cells in zip(names, columns, strict=True)]
    least = [
        width if name in whole or is_number else min(width, _NARROWEST)
        for name, width, is_number in zip(names, wanted, numeric, strict=True)
    ]
    widths = _fit(wanted, least, console.width)
    table = Table(box=None, padding=(0, _GAP, 0, 0), pad_edge=False, header_style="bold")
    for name, width, is_number in zip(names, widths, numeric, strict=False):
        table.add_column(
            Text(name),
            width=width,
            justify="right" if is_number else "left",
            no_wrap=name not in wrapped,
            overflow="fold" if name in wrapped else "ellipsis",
        )
    for row in zip(*columns[: len(widths)], strict=True):
        table.add_row(*map(Text, row))
    console.print(table)
    if hidden := names[len(widths) :]:
        say(textwrap.shorten(f"Too wide to show (--json has all): {', '.join(hidden)}", 3 * console.width))
