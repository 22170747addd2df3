"""Load the cells of a workbook's sheets. The parser may take any amount of memory, so run this isolated."""

import io
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, PasswordError, SheetTypeEnum, SheetVisibleEnum

from tablevault.errors import ArgumentError, suggest, warn
from tablevault.formats import limits
from tablevault.formats.packages import DAMAGE, OLE_SIGNATURE, ZIP_SIGNATURE, Package
from tablevault.formats.tables import sheet_xml
from tablevault.formats.tables.header import cell_text, is_blank, quoted
from tablevault.formats.tables.sheet_xml import Findings, Merge


@dataclass(frozen=True)
class MergedCell:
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
    def used(self) -> list[int]:
        """The positions of the columns that are not empty."""
        rows = self.rows.values()
        return [at for at in range(len(self.columns)) if not all(is_blank(row[at]) for row in rows)]

    @cached_property
    def blocks(self) -> list[MergedCell]:
        """Merging with an empty row or column only makes a cell larger, so those stay empty."""
        if not self.merges:
            return []
        numbers, used = list(self.rows), self.used
        columns = [self.columns[at] for at in used]
        blocks = []
        for (top, left), (bottom, right) in self.merges:
            positions = used[bisect_left(columns, left) : bisect_right(columns, right)]
            covered = numbers[bisect_left(numbers, top) : bisect_right(numbers, bottom)]
            is_there = covered[:1] == [top] and positions and self.columns[positions[0]] == left
            if is_there and not is_blank(value := self.rows[top][positions[0]]):
                blocks.append(MergedCell(value, covered, positions))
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


def load_sheet(path: str, name: str, wanted: str | int | None) -> Sheet:
    return parse_sheet(limits.read_bytes(Path(path), limits.MAX_TABLE_BYTES, name), name, wanted)


def parse_sheet(data: bytes, name: str, wanted: str | int | None) -> Sheet:
    """The sheet with this name or position, or else the only visible one that has data."""
    with _opened(data, name) as workbook:
        names = workbook.names
        if wanted is not None:
            filled = [workbook.sheet(_title(names, name, wanted))]
        else:
            filled = list(islice(filter(lambda sheet: sheet.rows, map(workbook.sheet, workbook.visible)), 2))
    if len(filled) == 1:
        _warn(filled[0], name)
        return filled[0]
    listed = ", ".join(map(quoted, names))
    if filled:
        raise ArgumentError(
            f"{name} has several sheets with data. Pass sheet= with one of {listed}."
        ).advising("sheet")
    raise ArgumentError(f"{name} is empty: no visible sheet has data. Its sheets are {listed}.")


def sheet_texts(data: bytes, name: str, file_name: str) -> list[str]:
    """Each visible sheet as a document's page: its name, then a line per row with a tab between cells.

    Errors call the file `name`, and warnings `file_name`.
    """
    texts = []
    with _opened(data, name) as workbook:
        for sheet in map(workbook.sheet, workbook.visible):
            _warn(sheet, file_name)
            rows = fill_merged(sheet).values()
            lines = ["\t".join(_shown(row[at]) for at in sheet.used).rstrip("\t") for row in rows]
            texts.append("\n".join([sheet.title, *lines]) if lines else "")
    return texts


def _shown(cell: Any) -> str:
    if isinstance(cell, float):  # a spreadsheet shows 15 digits, and so 0.3 for 0.1 + 0.2
        cell = float(f"{cell:.15g}")
    return " ".join(cell_text(cell).split())


def _title(names: list[str], name: str, wanted: str | int) -> str:
    # The command line gives a position as text, and YAML gives the name 2024 as a number.
    by_position = {str(position): title for position, title in enumerate(names, 1)}
    by_name = {title: title for title in names}
    known = by_name | by_position if isinstance(wanted, int) else by_position | by_name
    if str(wanted) not in known:
        raise ArgumentError(f"{name} has no sheet {quoted(wanted)}.{suggest(wanted, names)}")
    return known[str(wanted)]


@contextmanager
def _opened(data: bytes, name: str) -> Iterator["_Workbook"]:
    if not data.startswith((ZIP_SIGNATURE, OLE_SIGNATURE)):
        raise ArgumentError(
            f"{name} is not a workbook. If it is text or HTML, give it the right suffix, "
            'or ingest a CSV file by itself with format="csv".'
        ).advising("format")
    try:
        package = Package(data, name) if data.startswith(ZIP_SIGNATURE) else None
        opendocument, closed_up = sheet_xml.inspect_opendocument(package) if package else ({}, None)
        with CalamineWorkbook.from_filelike(io.BytesIO(closed_up or data)) as parser:
            yield _Workbook(name, parser, package, opendocument)
    except BaseException as error:
        # A panic in the Rust parser is no `Exception`, and its class cannot be imported.
        if not isinstance(error, (CalamineError, *DAMAGE)) and type(error).__name__ != "PanicException":
            raise
        if isinstance(error, PasswordError) or "EncryptedPackage".encode("utf-16-le") in data:
            raise ArgumentError(f"{name} is encrypted. Save a copy without the password.") from None
        raise ArgumentError(f"{name} is damaged, or is not a workbook: {error}.") from None


@dataclass
class _Workbook:
    name: str
    parser: CalamineWorkbook
    package: Package | None
    opendocument: dict[str, sheet_xml.OpenDocumentSheet]

    def __post_init__(self) -> None:
        self.names = self.parser.sheet_names
        self.visible = [
            sheet.name
            for sheet in self.parser.sheets_metadata
            if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible
        ]
        self._parts = sheet_xml.sheet_parts(self.package) if self.package else {}
        # The parser has no merges for .ods. Only some of its versions have them for .xlsb, and a file
        # must give the same cells with each.
        is_binary = self.package is not None and self.package.has("xl/workbook.bin")
        self._uses_parser_merges = not self.opendocument and not is_binary

    def sheet(self, title: str) -> Sheet:
        known = self.opendocument.get(title, sheet_xml.OpenDocumentSheet())
        findings, packed, parser = known.findings, None, self.parser
        if self.package and title in self._parts:
            findings = sheet_xml.inspect_sheet(self.package, self._parts[title])
            packed = sheet_xml.packed(self.package, self._parts[title])
        if packed:
            self._check_cells(len(packed.rows), len(packed.columns))
            parser = CalamineWorkbook.from_filelike(io.BytesIO(packed.data))
        loaded = parser.get_sheet_by_name(title)
        if loaded.start is None or loaded.end is None:
            return Sheet(title, {}, [], [], findings)
        height, width = (last + 1 for last in loaded.end)
        self._check_cells(height, width)
        numbers = packed.rows if packed else known.rows or range(height)
        columns = packed.columns[:width] if packed else list(range(width))
        if height > len(numbers) or width > len(columns):
            raise ValueError("the places of its cells are unclear")
        margin = [""] * loaded.start[1]  # the parser's rows start at the first row, but not the first column
        rows = {
            numbers[number]: margin + cells
            for number, cells in enumerate(loaded.iter_rows())
            if cells.count("") < len(cells) and not all(map(is_blank, cells))
        }
        merges = loaded.merged_cell_ranges if self._uses_parser_merges else known.merges
        return Sheet(title, rows, columns, merges or [], findings)

    def _check_cells(self, rows: int, columns: int) -> None:
        if rows * columns > limits.MAX_SHEET_CELLS:
            raise ArgumentError(
                f"{self.name} has a sheet of {rows:,} rows by {columns:,} columns, and the limit is "
                f"{limits.MAX_SHEET_CELLS:,} cells. Delete any stray cells far from the table, or split it."
            )


def _warn(sheet: Sheet, name: str) -> None:
    source = f"{name}, sheet {quoted(sheet.title)}"
    if sheet.findings.has_errors:
        warn(f"{source} has cells with formula errors, such as #DIV/0! or #N/A. They are read as null.")
    if sheet.findings.has_unsaved_formulas:
        warn(
            f"{source} has formulas with no saved result, which are read as null or 0. "
            "Open the workbook in a spreadsheet program and save it, so that they are worked out."
        )
