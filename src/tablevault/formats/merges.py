"""Merged cells: their value belongs to each cell that they cover, and they can join header rows."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tablevault.errors import ArgumentError, warn
from tablevault.formats.header import SAMPLE_ROWS, Row, cell_text, could_be_name, find_header, is_blank
from tablevault.formats.notices import quoted
from tablevault.formats.sheet_xml import Findings, Merge


@dataclass(frozen=True)
class _Block:
    """A merged cell that has a value, and the rows and positions with data that it covers."""

    value: Any
    rows: list[int]
    positions: list[int]


@dataclass
class Sheet:
    title: str
    rows: dict[int, list[Any]]
    """The rows that are not empty, by their number from 0."""
    columns: list[int]
    """The number, from 0, of the column at each position in a row."""
    merges: list[Merge]
    findings: Findings

    @cached_property
    def blocks(self) -> list[_Block]:
        """Merging with an empty row or column only makes a cell larger, so those stay empty."""
        if not self.merges:
            return []
        numbers, rows = list(self.rows), self.rows.values()
        used = [at for at in range(len(self.columns)) if not all(is_blank(row[at]) for row in rows)]
        columns = [self.columns[at] for at in used]
        blocks = []
        for (top, left), (bottom, right) in self.merges:
            positions = used[bisect_left(columns, left) : bisect_right(columns, right)]
            covered = numbers[bisect_left(numbers, top) : bisect_right(numbers, bottom)]
            is_there = covered[:1] == [top] and positions and self.columns[positions[0]] == left
            if is_there and not is_blank(value := self.rows[top][positions[0]]):
                blocks.append(_Block(value, covered, positions))
        return blocks


def fill_merged(sheet: Sheet) -> dict[int, list[Any]]:
    rows = dict(sheet.rows)
    for block in sheet.blocks:
        for number in block.rows:
            if rows[number] is sheet.rows[number]:
                rows[number] = rows[number].copy()
            for position in block.positions:
                rows[number][position] = block.value
    return rows


def numbered_rows(rows: dict[int, list[Any]], first: int) -> Iterator[Row]:
    """From the row `first` on. It and the rows' numbers count from 1."""
    previous = first - 1
    for place, cells in rows.items():
        if (number := place + 1) >= first:
            yield Row(number, cells, after_gap=number > previous + 1)
            previous = number


def header_and_body(sheet: Sheet, header_row: int | None, place: str) -> tuple[Row | None, list[Row]]:
    """As `find_header`, where a header of several rows is joined into one."""
    filled = list(numbered_rows(fill_merged(sheet), header_row or 1))
    if header_row == 0:
        return None, filled
    # Titles are told by their few cells, so the header is looked for in the rows as they are stored.
    sample = list(numbered_rows(sheet.rows, header_row or 1))[:SAMPLE_ROWS]
    tiers = _Tiers(sheet, sample, filled)
    first, last = tiers.around(0 if header_row else tiers.first_wide_row())
    if last > first:
        sample = [*sample[:first], tiers.joined(first, last), *sample[last + 1 :]]
    header = find_header(sample, header_row, place)
    assert header is not None
    if last == first or header is not sample[first]:
        first = next(at for at, row in enumerate(filled) if row.number == header.number)
        last = tiers.around(first)[1]
    if last > first and not header_row and not tiers.is_tall(first):
        warn(
            f"{place}s {header.number} to {filled[last].number} are read as one header, because of their "
            f"merged cells. Pass header_row={header.number} to confirm, or another row's number.",
            "header_row",
        )
    header = tiers.joined(first, last)
    for block in tiers.wide(first):
        if len({header.cells[at] for at in block.positions}) < len(block.positions):
            raise ArgumentError(
                f"{place} {header.number}: the merged cell {quoted(cell_text(block.value))} names several "
                "columns. Give each a name of its own, or pass header_row= with a row that does (0 for none)."
            ).advising("header_row")
    return header, filled[last + 1 :]


class _Tiers:
    """Tells which of a sheet's first rows make one header. Rows are given by their place among them."""

    def __init__(self, sheet: Sheet, stored: Sequence[Row], filled: Sequence[Row]) -> None:
        self._stored, self._filled = stored, filled
        places = {row.number - 1: at for at, row in enumerate(stored)}
        self._blocks: list[list[_Block]] = [[] for _ in stored]
        for block in sheet.blocks:
            for number in block.rows[:SAMPLE_ROWS]:
                if number in places:
                    self._blocks[places[number]].append(block)

    def wide(self, at: int) -> list[_Block]:
        return [block for block in self._blocks[at] if len(block.positions) > 1]

    def is_tall(self, at: int) -> bool:
        """Whether a merged cell goes on into the next row."""
        return any(block.rows[-1] >= self._stored[at].number for block in self._blocks[at])

    def first_wide_row(self) -> int:
        counts = [
            len(row.filled) + sum(block.rows[0] < row.number - 1 for block in blocks)
            for row, blocks in zip(self._stored, self._blocks, strict=True)
        ]
        enough = min(max(counts), max(2, max(counts) - 1))
        return next(at for at, count in enumerate(counts) if count >= enough)

    def around(self, at: int) -> tuple[int, int]:
        first = last = at
        while first and self._goes_on(first - 1):
            first -= 1
        while self._goes_on(last):
            last += 1
        return first, last

    def joined(self, first: int, last: int) -> Row:
        tiers = zip(*(row.cells for row in self._filled[first : last + 1]), strict=True)
        names = [dict.fromkeys(cell_text(cell).strip() for cell in cells) for cells in tiers]
        top = self._stored[first]
        return Row(top.number, [" ".join(filter(None, parts)) for parts in names], top.after_gap)

    def _goes_on(self, at: int) -> bool:
        if at + 1 >= len(self._stored) or self._stored[at + 1].after_gap or self._is_title(at):
            return False
        if self.is_tall(at):
            return True
        above, below, groups = self._filled[at], self._stored[at + 1], self.wide(at)
        if not groups or not all(map(could_be_name, below.filled)):
            return False
        # Under groups of columns, a row of names has a gap above or below the other columns. Data has none.
        grouped = {position for block in groups for position in block.positions}
        pairs = enumerate(zip(above.cells, below.cells, strict=True))
        others = [(is_blank(a), is_blank(b)) for position, (a, b) in pairs if position not in grouped]
        return (False, False) not in others or (True, False) in others

    def _is_title(self, at: int) -> bool:
        """Whether the row's only cell starts where the next row does."""
        own, below = self._stored[at], self._filled[at + 1]
        return len(own.filled) == 1 and _indent(own) <= _indent(below) and len(self._blocks[at]) < 2


def _indent(row: Row) -> int:
    return next(at for at, cell in enumerate(row.cells) if not is_blank(cell))
