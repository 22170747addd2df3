"""Load the cells of a workbook's sheets. The parser may take any amount of memory, so run this isolated.

What the parser misses or handles badly in an .xlsx or .ods file is looked up in the file's XML.
"""

import io
import re
import shutil
import zipfile
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from enum import Enum
from functools import cached_property
from itertools import count, islice, product
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, iterparse

import python_calamine as calamine

from tablevault.errors import ArgumentError, suggest, warn
from tablevault.formats import limits
from tablevault.formats.packages import DAMAGE, OLE_SIGNATURE, ZIP_SIGNATURE, Package, attribute, whole_number
from tablevault.formats.tables.header import cell_text, is_blank, quoted
from tablevault.formats.tables.options import ReadOptions
from tablevault.values.records import Mutable

Merge = tuple[tuple[int, int], tuple[int, int]]
"""The first and the last cell, each as a row and a column from 0."""

_SCAN_BYTES = 1 << 22
_ROW_END = re.compile(rb".*</(?:\w+:)?row>", re.DOTALL)
_FAR_CELL = re.compile(rb""" r=["'](?:[A-Z]{2,7}[0-9]|[A-Z][0-9]{6})""")
# The cells that have content: their tag does not close itself.
_FILLED_CELL = re.compile(rb""" r=["']([A-Z]{1,7})([0-9]{1,10})["'][^<>/]*>""")
_ADDRESS = re.compile(rb"""(<(?:\w+:)?(?:c|row)\b[^<>]*? r=["'])([A-Z]{0,7})([0-9]{1,10})""")
_FORMULA = re.compile(
    rb"<(?:\w+:)?c\b([^<>]*)>\s*<(?:\w+:)?f\b[^<>]*(?:/>|>[^<>]*</(?:\w+:)?f>)\s*(?:<(?:\w+:)?(v|is)\b[^<>]*>([^<]*))?"
)
_PLACE = re.compile(rb"""\br=["']([A-Z]{1,3})([0-9]{1,7})["']""")
_FORMULA_SIGN = re.compile(rb"</(?:\w+:)?f>")
_SMALL_RECTANGLE = 1_000_000
_OPENDOCUMENT_ROW = re.compile(rb"<table:table-row(?=[\s/>])[^<>]*>")
_REPEATS = re.compile(rb"""\stable:number-rows-repeated=["'][0-9]+["']""")
_LONG_GAP = 100


class NoValue(Enum):
    """The cell of a formula that has no value. The values are keys of `FORMULA_FAILURES`."""

    UNSAVED = "unsaved"
    ERROR = "error"

    def __str__(self) -> str:
        return "a formula with no value"


class MergedCell(NamedTuple):
    """A merged cell that has a value, and the rows and positions with data that it covers."""

    value: Any
    rows: list[int]
    positions: list[int]


class Sheet(Mutable, dict=True):
    title: str
    rows: dict[int, list[Any]] = {}
    """The rows that are not empty, by their number from 0."""
    columns: list[int] = []
    """The number, from 0, of the column at each position in a row."""
    merges: list[Merge] = []
    errors: dict[tuple[int, int], str] = {}
    """Each error, such as #DIV/0!, by its row and column from 0."""
    unsaved: list[tuple[int, int]] = []
    """The row and column, from 0, of each formula that has no saved result."""
    old_rows: list[int] = []
    """If gaps were closed up: where each row that the parser gives was, from 0."""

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

    def with_merges_filled(self) -> dict[int, list[Any]]:
        rows = dict(self.rows)
        for block in self.blocks:
            for number in block.rows:
                if rows[number] is self.rows[number]:
                    rows[number] = rows[number].copy()
                for position in block.positions:
                    rows[number][position] = block.value
        return rows

    def marked(self, cells: Collection[tuple[int, int]], why: NoValue) -> "Sheet":
        """The parser gives 0 or nothing for a formula with no value, and may leave its row out."""
        if not cells:
            return self
        added = sorted({column for _, column in cells}.difference(self.columns))
        places = {column: at for at, column in enumerate([*self.columns, *added])}
        rows = {number: row + [""] * len(added) for number, row in self.rows.items()}
        for row, column in cells:
            rows.setdefault(row, [""] * len(places))[places[column]] = why
        return self.but(rows=dict(sorted(rows.items())), columns=list(places))

    def warn_of_formulas(self, name: str, *, has_errors: bool) -> None:
        source = f"{name}, sheet {quoted(self.title)}"
        if has_errors:
            warn(f"{source} has formula errors, such as #DIV/0! or #N/A, so their cells have no value.")
        if self.unsaved:
            remedy = "Open the workbook in a spreadsheet program and save it, so that they are worked out."
            warn(f"{source} has formulas with no saved result, so their cells have no value. {remedy}")


def load_sheet(path: Path, options: ReadOptions) -> Sheet:
    return parse_sheet(limits.read_bytes(path, limits.MAX_TABLE_BYTES, path.name), path.name, options)


def parse_sheet(data: bytes, name: str, options: ReadOptions) -> Sheet:
    """The sheet that `options` names, or else the only visible one that has data."""
    with _opened(data, name) as workbook:
        names = workbook.parser.sheet_names
        if options.sheet is not None:
            filled = [workbook.sheet(_title(names, name, options.sheet))]
        else:
            filled = list(islice(filter(lambda sheet: sheet.rows, map(workbook.sheet, workbook.visible)), 2))
    if len(filled) == 1:
        sheet, nulls = filled[0], options.null_values or ()
        errors = [place for place, error in sheet.errors.items() if error not in nulls]
        sheet.warn_of_formulas(name, has_errors=bool(errors))
        return sheet.marked(errors, NoValue.ERROR)
    listed = ", ".join(map(quoted, names))
    if filled:
        message = f"{name} has several sheets with data. Pass sheet= with one of {listed}."
        raise ArgumentError(message).advising("sheet")
    raise ArgumentError(f"{name} is empty: no visible sheet has data. Its sheets are {listed}.")


def sheet_texts(data: bytes, name: str, file_name: str) -> list[str]:
    """Each visible sheet as a document's page: its name, then a line per row with a tab between cells.

    Errors call the file `name`, and warnings `file_name`.
    """
    texts = []
    with _opened(data, name) as workbook:
        for sheet in map(workbook.sheet, workbook.visible):
            sheet.warn_of_formulas(file_name, has_errors=bool(sheet.errors))
            rows = sheet.with_merges_filled().values()
            lines = ["\t".join(_shown(row[at]) for at in sheet.used).rstrip("\t") for row in rows]
            texts.append("\n".join([sheet.title, *lines]) if lines else "")
    return texts


def _shown(cell: Any) -> str:
    if isinstance(cell, float):  # a spreadsheet shows 15 digits, and so 0.3 for 0.1 + 0.2
        cell = float(f"{cell:.15g}")
    return "" if cell is NoValue.UNSAVED else " ".join(cell_text(cell).split())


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
        workbook = _Workbook(data, name)
        with workbook.parser:
            yield workbook
    except BaseException as error:
        # A panic in the Rust parser is no `Exception`, and its class cannot be imported.
        is_panic = type(error).__name__ == "PanicException"
        if not is_panic and not isinstance(error, (calamine.CalamineError, *DAMAGE)):
            raise
        if isinstance(error, calamine.PasswordError) or "EncryptedPackage".encode("utf-16-le") in data:
            raise ArgumentError(f"{name} is encrypted. Save a copy without the password.") from None
        raise ArgumentError(f"{name} is damaged, or is not a workbook: {error}.") from None


class _Workbook:
    def __init__(self, data: bytes, name: str) -> None:
        self.name = name
        self.package = package = Package(data, name) if data.startswith(ZIP_SIGNATURE) else None
        self.opendocument, closed_up = _inspect_opendocument(package) if package else ({}, None)
        self.parser = calamine.CalamineWorkbook.from_filelike(io.BytesIO(closed_up or data))
        shown = calamine.SheetTypeEnum.WorkSheet, calamine.SheetVisibleEnum.Visible
        self.visible = [e.name for e in self.parser.sheets_metadata if (e.typ, e.visible) == shown]
        self._parts = _sheet_parts(self.package) if self.package else {}
        # The parser has no merges for .ods. Only some of its versions have them for .xlsb, and a file
        # must give the same cells with each.
        is_binary = self.package is not None and self.package.has("xl/workbook.bin")
        self._uses_parser_merges = not self.opendocument and not is_binary

    def sheet(self, title: str) -> Sheet:
        sheet, parser, old_columns = self.opendocument.get(title) or Sheet(title), self.parser, None
        if self.package and title in self._parts:
            sheet.unsaved = _unsaved_formulas(self.package, self._parts[title])
            if packed := _packed(self.package, self._parts[title]):
                data, sheet.old_rows, old_columns = packed
                self._check_cells(len(sheet.old_rows), len(old_columns))
                parser = calamine.CalamineWorkbook.from_filelike(io.BytesIO(data))
        loaded = parser.get_sheet_by_name(title, load_merged_cells=self._uses_parser_merges)
        if loaded.start is None or loaded.end is None:
            return sheet.but(merges=[]).marked(sheet.unsaved, NoValue.UNSAVED)
        height, width = (last + 1 for last in loaded.end)
        self._check_cells(height, width)
        numbers, sheet.columns = sheet.old_rows or range(height), list(old_columns or range(width))[:width]
        if height > len(numbers) or width > len(sheet.columns):
            raise ValueError("the places of its cells are unclear")
        margin = [""] * loaded.start[1]  # the parser's rows start at the first row, but not the first column
        given: Iterator[list[Any]] = loaded.iter_rows(preserve_errors=True)
        for number, cells in zip(numbers, given, strict=False):
            if calamine.CellError in map(type, cells):
                for at, cell in enumerate(cells):
                    if isinstance(cell, calamine.CellError):
                        sheet.errors[number, sheet.columns[len(margin) + at]], cells[at] = cell.value, ""
            if cells.count("") < len(cells) and not all(map(is_blank, cells)):
                sheet.rows[number] = margin + cells
        if self._uses_parser_merges:
            sheet.merges = loaded.merged_cell_ranges or []
        return sheet.marked(sheet.unsaved, NoValue.UNSAVED)

    def _check_cells(self, rows: int, columns: int) -> None:
        if rows * columns > limits.MAX_SHEET_CELLS:
            size = f"{rows:,} rows by {columns:,} columns, and the limit is {limits.MAX_SHEET_CELLS:,} cells"
            remedy = "Delete any stray cells far from the table, or split it."
            raise ArgumentError(f"{self.name} has a sheet of {size}. {remedy}")


def _sheet_parts(package: Package) -> dict[str, str]:
    """The part of each sheet of an .xlsx file, by the sheet's name. Other workbooks have none."""
    main = package.main_part("xl/workbook.xml")
    if not main.endswith(".xml") or not package.has(main):
        return {}
    links = package.links(main)
    sheets = package.tree(main).iterfind("sheets/sheet")
    linked = ((sheet.get("name", ""), links.get(attribute(sheet, "id") or "")) for sheet in sheets)
    return {title: link.part for title, link in linked if link and package.has(link.part)}


def _unsaved_formulas(package: Package, part: str) -> list[tuple[int, int]]:
    """The parser gives an empty cell for a formula that was never worked out."""
    unsaved, zeros, results = list[bytes](), list[bytes](), set[bytes]()
    for block in _blocks(package, part):
        if not _FORMULA_SIGN.search(block):
            continue
        for attributes, kind, result in _FORMULA.findall(block):
            is_text = kind == b"is" or (kind and b't="str"' in attributes)  # which may well be empty
            if not is_text and not result.strip():
                unsaved.append(attributes)
            elif len(results) < 2:
                results.add(result)
                zeros.append(attributes)
    if results == {b"0"}:  # some libraries save 0 for every formula, and ask for them all to be worked out
        settings = package.tree(package.main_part("xl/workbook.xml")).find("calcPr")
        unsaved += zeros if attribute(settings, "fullCalcOnLoad") in ("1", "true") else []
    places = list(filter(None, map(_PLACE.search, unsaved)))
    if len(places) < len(unsaved):
        raise ValueError("a formula has neither a saved result nor an address")
    return [(int(place[2]) - 1, _column_number(place[1])) for place in places]


def _packed(package: Package, part: str) -> tuple[bytes, list[int], list[int]] | None:
    """The workbook with this sheet's gaps closed up, and where each row and each column was, from 0.

    None unless the sheet is large and mostly empty. The parser takes memory for its whole rectangle.
    """
    if not any(_FAR_CELL.search(block) for block in _blocks(package, part)):
        return None
    letters, digits = set[bytes](), set[bytes]()
    for block in _blocks(package, part):
        cells = _FILLED_CELL.findall(block)
        letters.update(column for column, _ in cells)
        digits.update(row for _, row in cells)
    rows, used = sorted({int(row) - 1 for row in digits}), set(map(_column_number, letters))
    # An empty column stays in each gap, as the layout of a header is judged by them.
    columns = sorted(used | {column - 1 for column in used if column})
    worth_packing = min(max(_SMALL_RECTANGLE, 2 * len(rows) * len(columns)), limits.MAX_SHEET_CELLS)
    if not rows or (rows[-1] + 1) * (columns[-1] + 1) <= worth_packing:
        return None
    new_rows = {b"%d" % (row + 1): b"%d" % number for number, row in enumerate(rows, 1)}
    places = {column: place for place, column in enumerate(columns)}
    new_columns = {b"": b"", **{each: _letters(places[_column_number(each)]) for each in letters}}

    def moved(address: re.Match[bytes]) -> bytes:  # a cell with no content may go anywhere
        return address[1] + new_columns.get(address[2], b"A") + new_rows.get(address[3], b"1")

    blocks = (_ADDRESS.sub(moved, block) for block in _blocks(package, part))
    return _with_part(package, part, blocks), rows, columns


def _with_part(package: Package, part: str, blocks: Iterable[bytes]) -> bytes:
    """A copy of the archive, in which one part has other content."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for member in dict.fromkeys(package.archive.namelist()):
            with archive.open(member, "w", force_zip64=True) as target:
                if member == package.member(part):
                    target.writelines(blocks)
                else:
                    with package.archive.open(member) as source:
                        shutil.copyfileobj(source, target)
    return data.getvalue()


def _blocks(package: Package, part: str) -> Iterator[bytes]:
    """The part in pieces of whole rows."""
    pending: list[bytes] = []
    with package.archive.open(package.member(part)) as stream:
        while more := stream.read(_SCAN_BYTES):
            if rows := _ROW_END.match(more):
                yield b"".join([*pending, rows[0]])
                pending, more = [], more[rows.end() :]
            pending.append(more)
    yield b"".join(pending)


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters))) - 1


def _letters(column: int) -> bytes:
    before, last = divmod(column, 26)
    return (_letters(before - 1) if before else b"") + bytes([ord("A") + last])


def _inspect_opendocument(package: Package) -> tuple[dict[str, Sheet], bytes | None]:
    """The sheets of an .ods file by their names, and a copy of it if long gaps had to be closed up."""
    if not package.has("content.xml"):
        return {}, None
    sheets: dict[str, Sheet] = {}
    sheet, row, gaps, inner_gaps = Sheet(""), 0, set[int](), 0
    places = count()
    with package.archive.open(package.member("content.xml")) as stream:
        for _, element in iterparse(stream):
            if element.tag.endswith("}table"):
                sheet.title = attribute(element, "name") or ""
                sheets[sheet.title] = sheet
                sheet, row = Sheet(""), 0
            elif element.tag.endswith("}table-row"):
                times, place = whole_number(attribute(element, "number-rows-repeated"), 1), next(places)
                is_filled = _inspect_row(element, row, times, sheet)
                if is_gap := not is_filled and times > _LONG_GAP:
                    gaps.add(place)
                inner_gaps += is_filled and row > len(sheet.old_rows)
                sheet.old_rows += range(row, row + (1 if is_gap else times))
                row += times
                element.clear()
    if not inner_gaps:  # most sheets end in a long gap, which the parser leaves out
        return sheets, None
    places = count()
    xml = package.read("content.xml")
    content = _OPENDOCUMENT_ROW.sub(lambda m: _REPEATS.sub(b"", m[0]) if next(places) in gaps else m[0], xml)
    return sheets, _with_part(package, "content.xml", [content])


def _inspect_row(cells: Element, row: int, times: int, sheet: Sheet) -> bool:
    """Whether it has any content."""
    column, is_filled = 0, False
    for cell in cells:
        given = {key.rpartition("}")[2]: value for key, value in cell.items()}
        down = whole_number(given.get("number-rows-spanned"), 1) - 1
        across = whole_number(given.get("number-columns-spanned"), 1) - 1
        if down > 0 or across > 0:
            sheet.merges.append(((row, column), (row + down, column + across)))
        has_value = "value-type" in given or len(cell) > 0
        repeats = whole_number(given.get("number-columns-repeated"), 1)
        if (is_error := given.get("value-type") == "error") or ("formula" in given and not has_value):
            places = product(range(row, row + times), range(column, column + repeats))
            if is_error:
                sheet.errors |= dict.fromkeys(places, "".join(cell.itertext()).strip())
            else:
                sheet.unsaved += places
        is_filled |= has_value
        column += repeats
    return is_filled
