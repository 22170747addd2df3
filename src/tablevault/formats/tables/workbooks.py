"""Make columns of a workbook's sheet. Cells keep the types that the workbook gives them."""

import datetime
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import pyarrow as pa

from tablevault.errors import ArgumentError, warn
from tablevault.formats.incoming import FORMULA_FAILURES
from tablevault.formats.tables import header, inference
from tablevault.formats.tables.header import Row, cell_text, is_blank, quoted
from tablevault.formats.tables.inference import Column
from tablevault.formats.tables.options import ReadOptions
from tablevault.formats.tables.sheets import MergedCell, NoValue, Sheet
from tablevault.values.dtypes import parse_dtype


def sheet_columns(
    sheet: Sheet, name: str, options: ReadOptions, dtypes: Mapping[str, str], as_text: Collection[str] = ()
) -> dict[str, Column]:
    source = f"{name}, sheet {quoted(sheet.title)}"
    rows = _numbered_rows(sheet.rows, options.header_row or 1)
    if not rows and not options.header_row:
        raise ArgumentError(f"{source} is empty: it has no header and no rows.")
    if rows and sheet.blocks:
        head, rows = _header_and_body(sheet, options.header_row, f"{source}, row")
    else:
        head = header.find_header(rows[: header.SAMPLE_ROWS], options.header_row, f"{source}, row")
        rows = [row for row in rows if head is None or row.number > head.number]
    if head and (nameless := [cell for cell in head.cells if isinstance(cell, NoValue)]):
        why = FORMULA_FAILURES[nameless[0].value]
        raise ArgumentError(f"{source}, row {head.number}: a column has no name, as {why}.")
    if len(rows) > 1 and header.skips_totals(rows[-1].cells, source, options.totals_row):
        rows.pop()
    cells = [[row.cells[position] for row in rows] for position in range(len(sheet.columns))]
    has_values = [not all(map(is_blank, column)) for column in cells]
    positions = header.name_columns(head, has_values, f"{source}, row", sheet.columns)
    as_text = options.text_columns_among(source, list(positions)).union(as_text)
    nulls = {"", *(options.null_values or ())}
    columns = {column: _column(cells[at], nulls, column in as_text) for column, at in positions.items()}
    declared = {column for column, dtype in dtypes.items() if _is_spelled(dtype)}
    columns |= _parsed({each: columns[each] for each in columns if each in declared}, source, options)
    for column, values in columns.items():
        if column in dtypes or column in as_text:
            continue
        subject = f"{source}: column {quoted(column)}"
        if isinstance(values, list) and (texts := [cell for cell in values if isinstance(cell, str)]):
            problem = f"mixes text, such as {quoted(texts[0])}, with other types, and each cell keeps its own"
            remedy = "Pass dtypes=, text_columns= or null_values= to give it one type."
            warn(f"{subject} {problem}. {remedy}", "dtypes", "text_columns", "null_values")
        elif dtype := inference.looks_typed(values):
            kind = "numbers" if dtype in ("int", "float") else "dates"
            problem = f"stays text, as its {kind} were typed as text"
            convert = f'Pass dtypes={{{quoted(column)}: "{dtype}"}} to convert them'
            remedy = f"{convert}, or put the column in text_columns= if it is text."
            warn(f"{subject} {problem}. {remedy}", "dtypes", "text_columns")
    for column, at in positions.items():
        if NoValue in map(type, cells[at]):
            typed = values if isinstance(values := columns[column], list) else values.to_pylist()
            columns[column] = [
                FORMULA_FAILURES[old.value] if isinstance(old, NoValue) else new
                for old, new in zip(cells[at], typed, strict=True)
            ]
    return columns


def _is_spelled(dtype: str) -> bool:
    """Whether values of this type have several spellings."""
    kind, types = parse_dtype(dtype).arrow, pa.types
    tests = (types.is_integer, types.is_floating, types.is_decimal, types.is_date, types.is_timestamp)
    return kind is not None and any(test(kind) for test in tests)


def _parsed(columns: Mapping[str, Column], source: str, options: ReadOptions) -> dict[str, Column]:
    """The columns, with their cells of text read as those of a CSV file are."""
    cells = {name: each if isinstance(each, list) else each.to_pylist() for name, each in columns.items()}
    written = {name: [c if isinstance(c, str) else None for c in each] for name, each in cells.items()}
    texts = {name: pa.chunked_array([each], pa.string()) for name, each in written.items()}
    conventions = ReadOptions(decimal=options.decimal, date_order=options.date_order)
    parsed = {}
    for name, read in inference.infer_types(texts, source, conventions, comma_separated=False).items():
        pairs = zip(cells[name], read if isinstance(read, list) else read.to_pylist(), strict=True)
        parsed[name] = [new if isinstance(old, str) else old for old, new in pairs]
    return parsed


def _column(cells: list[Any], nulls: set[str], as_text: bool) -> Column:
    if len(nulls) > 1:
        cells = [None if cell_text(cell).strip() in nulls else cell for cell in cells]
    cells = [None if cell == "" or type(cell) is NoValue else cell for cell in cells]
    if as_text:
        return inference.to_column([None if cell is None else cell_text(cell) for cell in cells])
    kinds = set(map(type, cells)) - {type(None)}
    if kinds == {datetime.date, datetime.datetime}:
        # The parser gives a time of midnight as a date.
        midnight = datetime.time()
        cells = [datetime.datetime.combine(c, midnight) if type(c) is datetime.date else c for c in cells]
    elif float in kinds:
        # A workbook has only one type of number.
        most = inference.LARGEST_EXACT_INTEGER
        cells = [int(c) if isinstance(c, float) and c.is_integer() and abs(c) <= most else c for c in cells]
    return inference.to_column(cells)


def _numbered_rows(rows: dict[int, list[Any]], first: int) -> list[Row]:
    """From the row `first` on. It and the rows' numbers count from 1."""
    kept = ((at, cells) for at, cells in rows.items() if at + 1 >= first)
    return [Row(at + 1, cells, after_gap=at >= first and at - 1 not in rows) for at, cells in kept]


def _header_and_body(sheet: Sheet, header_row: int | None, place: str) -> tuple[Row | None, list[Row]]:
    """As `find_header`, where a header of several rows is joined into one."""
    filled = _numbered_rows(sheet.with_merges_filled(), header_row or 1)
    if header_row == 0:
        return None, filled
    # Titles are told by their few cells, so the header is looked for in the rows as they are stored.
    sample = _numbered_rows(sheet.rows, header_row or 1)[: header.SAMPLE_ROWS]
    tiers = _HeaderRows(sheet, sample, filled)
    first, last = tiers.around(0 if header_row else tiers.first_wide_row())
    if last > first:
        sample = [*sample[:first], tiers.joined(first, last), *sample[last + 1 :]]
    head = header.find_header(sample, header_row, place)
    assert head is not None
    if last == first or head is not sample[first]:
        first = next(at for at, row in enumerate(filled) if row.number == head.number)
        last = tiers.around(first)[1]
    if last > first and not header_row and not tiers.is_tall(first):
        guess = f"{place}s {head.number} to {filled[last].number} are read as one header"
        remedy = f"Pass header_row={head.number} to confirm, or another row's number."
        warn(f"{guess}, because of their merged cells. {remedy}", "header_row")
    head = tiers.joined(first, last)
    for block in tiers.wide(first):
        if len({head.cells[at] for at in block.positions}) < len(block.positions):
            raise ArgumentError(
                f"{place} {head.number}: the merged cell {quoted(cell_text(block.value))} names several "
                "columns. Give each a name of its own, or pass header_row= with a row that does (0 for none)."
            ).advising("header_row")
    return head, filled[last + 1 :]


class _HeaderRows:
    """Tells, by their merged cells, which of a sheet's first rows make one header.

    Rows are given by their place among the first rows.
    """

    def __init__(self, sheet: Sheet, stored: Sequence[Row], filled: Sequence[Row]) -> None:
        self._stored, self._filled = stored, filled
        places = {row.number - 1: at for at, row in enumerate(stored)}
        self._blocks: list[list[MergedCell]] = [[] for _ in stored]
        for block in sheet.blocks:
            for number in block.rows[: header.SAMPLE_ROWS]:
                if number in places:
                    self._blocks[places[number]].append(block)

    def wide(self, at: int) -> list[MergedCell]:
        return [block for block in self._blocks[at] if len(block.positions) > 1]

    def is_tall(self, at: int) -> bool:
        """Whether a merged cell goes on into the next row."""
        return any(block.rows[-1] >= self._stored[at].number for block in self._blocks[at])

    def first_wide_row(self) -> int:
        rows = zip(self._stored, self._blocks, strict=True)
        counts = [len(row.filled) + sum(b.rows[0] < row.number - 1 for b in blocks) for row, blocks in rows]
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
        if not groups or not all(map(header.could_be_name, below.filled)):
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
