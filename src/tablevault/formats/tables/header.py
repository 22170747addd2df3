"""Find the header of a CSV file or a sheet, name its columns, and show a cell in a message."""

import datetime
import json
import re
from collections.abc import Sequence
from typing import Any

from tablevault.errors import ArgumentError, warn
from tablevault.values.records import Record

SAMPLE_ROWS = 50
_SHOWN_CHARACTERS = 40

_NUMBER_OR_DATE = re.compile(r"[-+]?[0-9][0-9.,/:T -]*")
_DATE_MARK = re.compile(r"[0-9][-/:][0-9]|\.[0-9]+\.[0-9]{4}")
_YEAR = re.compile(r"(19|20)[0-9][0-9]")
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?|summe:?|gesamt:?", re.IGNORECASE)


class Row(Record, frozen=True):
    """A row that is not empty."""

    number: int  # its first line in a text file, its row in a sheet
    cells: Sequence[Any]
    after_gap: bool  # whether an empty row comes just before it

    @property
    def filled(self) -> list[Any]:
        return [cell for cell in self.cells if not is_blank(cell)]


def is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def cell_text(cell: object) -> str:
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    if isinstance(cell, datetime.date | datetime.time):
        return cell.isoformat()
    return "" if cell is None else str(cell)


def find_header(rows: Sequence[Row], header_row: int | None, place: str) -> Row | None:
    """The header among a file's first rows, or None if `header_row` is 0.

    `place` is what comes before a row's number in a message, such as `a.csv, line`.
    """
    if header_row == 0:
        return None
    if header_row is not None:
        if header := next((row for row in rows if row.number == header_row), None):
            return header
        raise ArgumentError(f"{place} {header_row}: header_row points here, but there is nothing to read.")
    header = _below_preamble(rows, place) or rows[0]
    if all(map(_is_value, header.filled)):
        doubt = "the first row holds only numbers or dates"
    elif alike := [
        cell
        for row in rows[rows.index(header) + 1 :]
        for cell, below in zip(header.cells, row.cells, strict=False)
        if not is_blank(cell) and not could_be_name(cell) and _kind(cell) == _kind(below)
    ]:
        doubt = f"{quoted(cell_text(alike[0]))} looks like the cells below it, and not like a column name"
    else:
        return header
    choice = f"header_row={header.number} if these are the column names, or header_row=0 if there are none"
    raise ArgumentError(f"{place} {header.number}: {doubt}. Pass {choice}.").advising("header_row")


def _kind(cell: object) -> str:
    """A date above numbers may well be a name, as in a table with a column for each month."""
    if is_blank(cell) or not _is_value(cell):
        return "other"
    return "date" if _DATE_MARK.search(cell_text(cell)) else "number"


def name_columns(
    header: Row | None, has_values: Sequence[bool], place: str, numbers: Sequence[int] = ()
) -> dict[str, int]:
    """Each column's name and position. One with neither a name nor a value is left out.

    `numbers` are the columns' places in the file, from 0, where they differ from their positions.
    """
    numbers = numbers or range(len(has_values))
    written = [cell_text(cell).strip() for cell in header.cells] if header else []
    written += [""] * (len(has_values) - len(written))
    taken = set(written)
    positions: dict[str, int] = {}
    for position, (name, used) in enumerate(zip(written, has_values, strict=True)):
        if header and name in positions:
            raise ArgumentError(
                f"{place} {header.number}: columns {numbers[positions[name]] + 1} and "
                f"{numbers[position] + 1} are both named {quoted(name)}. "
                "Rename one, or pass header_row= with the row of the names (0 for none)."
            ).advising("header_row")
        if name:
            positions[name] = position
        elif used:
            made_up = f"column_{numbers[position] + 1}"
            while made_up in taken:
                made_up += "_"
            positions[made_up] = position
    return positions


def skips_totals(last_row: Sequence[Any], name: str, totals_row: str | None) -> bool:
    """Whether the last row holds totals and is to be left out. Read as data, it would double every sum."""
    filled = [cell for cell in last_row if not is_blank(cell)]
    has_label = len(filled) > 1 and _TOTAL.fullmatch(cell_text(filled[0]).strip())
    if not has_label or not all(map(_is_value, filled[1:])):
        return False
    if totals_row is None:
        problem = f"{name}: the last row, {quoted(filled[0])}, looks like totals"
        remedy = 'Pass totals_row="skip" to leave it out, or totals_row="keep" to read it as data.'
        raise ArgumentError(f"{problem}. {remedy}").advising("totals_row")
    return totals_row == "skip"


def _below_preamble(rows: Sequence[Row], place: str) -> Row | None:
    """The header, if a title or the details of an export come before it."""
    counts = [len(row.filled) for row in rows]
    widest = max(counts)
    for position, row in enumerate(rows[1:], 1):
        above = max(counts[:position])
        # One short of the widest, as the corner above a column of row labels is often empty.
        if counts[position] <= above or counts[position] < widest - 1:
            continue
        if _is_value(row.filled[0]) or not all(map(could_be_name, row.filled[1:])):
            continue
        if above == 1 and row.after_gap:
            return row
        if row.after_gap or (above == 1 and _is_title(rows[0], row, counts[position:])):
            guess = f"{place} {row.number} is read as the header, and what is above it as a title"
            warn(f"{guess}. Pass header_row={row.number} to confirm, or another row's number.", "header_row")
            return row
        if 2 * counts[0] <= counts[position] and _is_padded(rows[0], row) and not _has_corner(rows[0]):
            raise ArgumentError(
                f"{place} {rows[0].number}: this row names few of the columns, so the header may be further "
                f"down. Pass header_row={row.number} or header_row={rows[0].number}."
            ).advising("header_row")
        return None
    return None


def _is_title(first: Row, header: Row, counts_from_header: Sequence[int]) -> bool:
    if _is_padded(first, header):
        # Not a title: the name above row labels, or above one column with a few notes beside it.
        mostly_wide = 2 * sum(count > 1 for count in counts_from_header) > len(counts_from_header)
        return mostly_wide and not _has_corner(first)
    # A comma and a space are more likely prose in a file of one column.
    return not all(cell_text(cell).startswith(" ") for cell in header.cells[1:])


def _is_padded(first: Row, header: Row) -> bool:
    return len(first.cells) >= len(header.cells)


def _has_corner(row: Row) -> bool:
    """Whether only the leading cells are unnamed, as above a dataframe's index."""
    return not any(map(is_blank, row.cells[-len(row.filled) :]))


def could_be_name(cell: object) -> bool:
    return not _is_value(cell) or _YEAR.fullmatch(cell_text(cell).strip()) is not None


def _is_value(cell: object) -> bool:
    return not isinstance(cell, str) or _NUMBER_OR_DATE.fullmatch(cell.strip()) is not None


def quoted(value: object) -> str:
    """A short, one-line form of something from a file, with control characters escaped."""
    text = str(value)
    if len(text) > _SHOWN_CHARACTERS:
        text = text[:_SHOWN_CHARACTERS] + "..."
    return json.dumps(text, ensure_ascii=not text.isprintable())
