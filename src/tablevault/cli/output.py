"""Print results. Whatever comes from a vault is printed as text, never as markup or escapes."""

import io
import json
import sys
import textwrap
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from tablevault.cli.options import Vault
from tablevault.values.wording import UNSAFE, one_line, visible

FAILED, BLOCKED, INTERRUPTED = 1, 3, 130
"""The exit codes."""


def say(text: object) -> None:
    print(visible(str(text)), flush=True)


def plain_data(value: Any) -> Any:
    """A value in JSON's own types. A dataframe is a list of rows, and a Series a list."""
    import pandas as pd

    from tablevault.values.text import as_json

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
    text = json.dumps(plain_data(value), ensure_ascii=False, indent=2)
    return UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def say_yaml(value: Any) -> None:
    from ruamel.yaml import YAML

    yaml, out = YAML(), io.StringIO()
    yaml.width = 1_000_000
    yaml.dump(value, out)
    say(out.getvalue().rstrip("\n"))


def say_result(result: Any, as_json: bool) -> None:
    """Print a result object: its `str`, or its `to_dict()` as JSON."""
    if as_json:
        say_json(result.to_dict())
    else:
        say(result)


def say_names(names: Sequence[str], as_json: bool) -> None:
    if as_json:
        say_json(names)
    elif names:
        say("\n".join(names))


def say_done(tv: Vault, process_id: str, line: str, as_json: bool) -> None:
    """The outcome of a write that makes no call."""
    if as_json:
        say_json(tv.get_process(process_id).to_dict())
    else:
        say("; ".join([line, *tv.get_process(process_id).notes]))


def say_all_executed(tv: Vault, process_ids: list[str], if_none: str, as_json: bool) -> None:
    if as_json:
        say_json([tv.get_process(each).to_dict() for each in process_ids])
    elif not process_ids:
        say(if_none)
    else:
        for each in process_ids:
            say_executed(tv, each, as_json)


def say_executed(tv: Vault, process_id: str, as_json: bool) -> None:
    """The summary of an execution, unless the vault has just shown it on the same screen."""
    from tablevault.progress import is_watched

    process = tv.get_process(process_id)
    if as_json:
        say_json(process.to_dict())
    elif not (is_watched() and sys.stdout.isatty()):
        say(process.summary())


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
    """Print a dataframe: whole and tab-separated in a pipe, or fitted to a terminal.

    In a terminal, the columns in `whole` keep their width, those in `wrapped` wrap, and others are cut.
    """
    if as_json or full or not sys.stdout.isatty():
        say_frames([frame], as_json=as_json, full=full)
        return
    numeric = [dtype.kind in "iuf" for dtype in frame.dtypes]
    _say_fitted(*_texts(frame), numeric, whole, wrapped)


def say_frames(frames: Iterable["pd.DataFrame"], *, as_json: bool = False, full: bool = False) -> None:
    """One table that comes in pieces, as it is printed in a pipe."""
    if as_json:
        _say_json_list(frames)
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
    from tablevault.values.text import as_text

    names = [one_line(str(name)) for name in frame.columns]
    return names, [[as_text(cell) for cell in plain_data(series)] for _, series in frame.items()]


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
