"""Look into the XML of an .xlsx or .ods sheet for what the workbook parser misses or handles badly."""

import io
import re
import shutil
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from xml.etree.ElementTree import Element, iterparse

from tablevault.formats.limits import MAX_SHEET_CELLS
from tablevault.formats.packages import Package, attribute, whole_number

Merge = tuple[tuple[int, int], tuple[int, int]]
"""The first and the last cell, each as a row and a column from 0."""

_SCAN_BYTES = 1 << 22
_ROW_END = re.compile(rb".*</(?:\w+:)?row>", re.DOTALL)
_FAR_CELL = re.compile(rb""" r=["'](?:[A-Z]{2,7}[0-9]|[A-Z][0-9]{6})""")
# The cells that have content: their tag does not close itself.
_FILLED_CELL = re.compile(rb""" r=["']([A-Z]{1,7})([0-9]{1,10})["'][^<>/]*>""")
_ADDRESS = re.compile(rb"""(<(?:\w+:)?(?:c|row)\b[^<>]*? r=["'])([A-Z]{0,7})([0-9]{1,10})""")
_ERROR_CELL = b' t="e"'
_FORMULA = re.compile(
    rb"<(?:\w+:)?c\b([^<>]*)>\s*<(?:\w+:)?f\b[^<>]*(?:/>|>[^<>]*</(?:\w+:)?f>)\s*(?:<(?:\w+:)?(v|is)\b[^<>]*>([^<]*))?"
)
_FORMULA_SIGN = re.compile(rb"</(?:\w+:)?f>")
_SMALL_RECTANGLE = 1_000_000
_OPENDOCUMENT_ROW = re.compile(rb"<table:table-row(?=[\s/>])[^<>]*>")
_REPEATS = re.compile(rb"""\stable:number-rows-repeated=["'][0-9]+["']""")
_LONG_GAP = 100


@dataclass
class Findings:
    has_errors: bool = False
    has_unsaved_formulas: bool = False


@dataclass(frozen=True)
class Packed:
    """A workbook in which one sheet's empty rows and columns are closed up."""

    data: bytes
    rows: list[int]
    columns: list[int]
    """Where each row and column was, from 0."""


def sheet_parts(package: Package) -> dict[str, str]:
    """The part of each sheet of an .xlsx file, by the sheet's name. Other workbooks have none."""
    main = package.main_part("xl/workbook.xml")
    if not main.endswith(".xml") or not package.has(main):
        return {}
    links = package.links(main)
    return {
        sheet.get("name", ""): link.part
        for sheet in package.tree(main).iterfind("sheets/sheet")
        if (link := links.get(attribute(sheet, "id") or "")) and package.has(link.part)
    }


def inspect_sheet(package: Package, part: str) -> Findings:
    """The parser gives an empty cell for an error, and for a formula that was never worked out."""
    findings, results = Findings(), set[bytes]()
    for block in _blocks(package, part):
        findings.has_errors |= _ERROR_CELL in block
        for attributes, kind, result in _FORMULA.findall(block) if _FORMULA_SIGN.search(block) else ():
            is_text = kind == b"is" or (kind and b't="str"' in attributes)  # which may well be empty
            findings.has_unsaved_formulas |= not is_text and not result.strip()
            if len(results) < 2:
                results.add(result)
    if results == {b"0"}:  # some libraries save 0 for every formula, and ask for them all to be worked out
        settings = package.tree(package.main_part("xl/workbook.xml")).find("calcPr")
        findings.has_unsaved_formulas |= attribute(settings, "fullCalcOnLoad") in ("1", "true")
    return findings


def packed(package: Package, part: str) -> Packed | None:
    """None unless the sheet is large and mostly empty. The parser takes memory for its whole rectangle."""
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
    worth_packing = min(max(_SMALL_RECTANGLE, 2 * len(rows) * len(columns)), MAX_SHEET_CELLS)
    if not rows or (rows[-1] + 1) * (columns[-1] + 1) <= worth_packing:
        return None
    new_rows = {b"%d" % (row + 1): b"%d" % number for number, row in enumerate(rows, 1)}
    places = {column: place for place, column in enumerate(columns)}
    new_columns = {b"": b"", **{each: _letters(places[_column_number(each)]) for each in letters}}

    def moved(address: re.Match[bytes]) -> bytes:  # a cell with no content may go anywhere
        return address[1] + new_columns.get(address[2], b"A") + new_rows.get(address[3], b"1")

    blocks = (_ADDRESS.sub(moved, block) for block in _blocks(package, part))
    return Packed(_with_part(package, part, blocks), rows, columns)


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


@dataclass
class OpenDocumentSheet:
    findings: Findings = field(default_factory=Findings)
    merges: list[Merge] = field(default_factory=list)
    """The parser does not give these for an .ods file."""
    rows: list[int] = field(default_factory=list)
    """Where each row that the parser gives was, from 0."""


def inspect_opendocument(package: Package) -> tuple[dict[str, OpenDocumentSheet], bytes | None]:
    """The sheets of an .ods file by their names, and a copy of it if long gaps had to be closed up."""
    sheets: dict[str, OpenDocumentSheet] = {}
    if not package.has("content.xml"):
        return sheets, None
    sheet, row, gaps, inner_gaps = OpenDocumentSheet(), 0, set[int](), 0
    places = count()
    with package.archive.open(package.member("content.xml")) as stream:
        for _, element in iterparse(stream):
            if element.tag.endswith("}table"):
                sheets[attribute(element, "name") or ""] = sheet
                sheet, row = OpenDocumentSheet(), 0
            elif element.tag.endswith("}table-row"):
                times, place = whole_number(attribute(element, "number-rows-repeated"), 1), next(places)
                is_filled = _inspect_row(element, row, sheet)
                if is_gap := not is_filled and times > _LONG_GAP:
                    gaps.add(place)
                inner_gaps += is_filled and row > len(sheet.rows)
                sheet.rows += range(row, row + (1 if is_gap else times))
                row += times
                element.clear()
    if not inner_gaps:  # most sheets end in a long gap, which the parser leaves out
        return sheets, None
    places = count()
    content = _OPENDOCUMENT_ROW.sub(
        lambda tag: _REPEATS.sub(b"", tag[0]) if next(places) in gaps else tag[0], package.read("content.xml")
    )
    return sheets, _with_part(package, "content.xml", [content])


def _inspect_row(cells: Element, row: int, sheet: OpenDocumentSheet) -> bool:
    """Whether it has any content."""
    column, is_filled = 0, False
    for cell in cells:
        given = {key.rpartition("}")[2]: value for key, value in cell.items()}
        down, across = (
            whole_number(given.get(f"number-{each}-spanned"), 1) - 1 for each in ("rows", "columns")
        )
        if down > 0 or across > 0:
            sheet.merges.append(((row, column), (row + down, column + across)))
        has_value = "value-type" in given or len(cell) > 0
        sheet.findings.has_errors |= given.get("value-type") == "error"
        sheet.findings.has_unsaved_formulas |= "formula" in given and not has_value
        is_filled |= has_value
        column += whole_number(given.get("number-columns-repeated"), 1)
    return is_filled
