"""Read CSV and TSV. Arrow parses well-formed files; `Scanner` parses the others, and tracks line numbers."""

from dataclasses import replace
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from tablevault.errors import ArgumentError, warn
from tablevault.formats.columns import Column
from tablevault.formats.dialect import Dialect, Scanner, declared_delimiter, detect_delimiter
from tablevault.formats.header import SAMPLE_ROWS, Row, find_header, name_columns, warn_of_totals
from tablevault.formats.inference import infer_types
from tablevault.formats.limits import check_shape
from tablevault.formats.options import ReadOptions
from tablevault.values.wording import counted

_BATCH_ROWS = 20_000
_BLOCK_BYTES = 1 << 24
_LARGEST_BLOCK_BYTES = (1 << 31) - 2


def read_delimited(text: str, name: str, options: ReadOptions, usual_delimiter: str) -> dict[str, Column]:
    declared = declared_delimiter(text)
    first_line = options.header_row or (2 if declared else 1)
    delimiter = options.delimiter or declared or detect_delimiter(text, name, first_line, usual_delimiter)
    place = f"{name}, line"

    scanner = Scanner(text, Dialect(delimiter), name)
    scanner.skip_to(first_line)
    rows: list[Row] = []
    spans: dict[int, tuple[int, int, int]] = {}
    for row in islice(scanner, SAMPLE_ROWS):
        rows.append(row)
        spans[row.number] = (scanner.row_offset, scanner.offset, scanner.line)
    if not rows and not options.header_row:
        raise ArgumentError(f"{name} is empty: it has no header and no rows.")
    header = find_header(rows, options.header_row, place)
    first = header or rows[0]
    start, end, next_line = spans[first.number]
    dialect = _dialect_of(text[start:end], delimiter)
    offset, line = (end, next_line) if header else (start, first.number)

    cells = _parse_regular(text[offset:], dialect, len(first.cells), name)
    if cells is None:
        cells = _parse_any(Scanner(text, dialect, name, offset, line), first, name, options.ragged)
    positions = name_columns(header, [column.null_count < len(column) for column in cells], place)
    if len(cells[0]) > 1:
        warn_of_totals([column[-1].as_py() for column in cells], name)
    columns = {column: cells[position] for column, position in positions.items()}
    return infer_types(columns, name, options, comma_separated=delimiter == "," and len(cells) > 1)


def _dialect_of(first_row: str, delimiter: str) -> Dialect:
    """Infer the file's quoting and padding from its first row."""
    cells = first_row.rstrip("\r\n").split(delimiter)
    dialect = Dialect(delimiter, quotes_everything=cells[0].startswith('"'))
    return replace(dialect, padded=len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:]))


def _parse_regular(body: str, dialect: Dialect, width: int, name: str) -> list[pa.ChunkedArray] | None:
    """The columns, or None unless Arrow is sure to read the text as the scanner would."""
    check_shape(name, 1, width)
    if dialect.padded or not dialect.delimiter.isascii() or "\0" in body or body.startswith("\ufeff"):
        return None
    has_quotes = '"' in body
    if has_quotes and not _quotes_are_regular(body, dialect.delimiter):
        return None
    data = body.encode()
    # Arrow can drop the LF of a quoted CRLF that straddles two blocks.
    block = min(len(data) + 1, _LARGEST_BLOCK_BYTES) if has_quotes and "\r" in body else _BLOCK_BYTES
    names = [str(position) for position in range(width)]
    try:
        table = arrow_csv.read_csv(
            pa.BufferReader(data),
            arrow_csv.ReadOptions(column_names=names, block_size=block, use_threads=False),
            arrow_csv.ParseOptions(delimiter=dialect.delimiter, newlines_in_values=has_quotes),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=dialect.quotes_everything,
            ),
        )
    except pa.ArrowException:
        return None
    check_shape(name, table.num_rows, width)
    return list(_without_empty_rows(table).columns)


def _quotes_are_regular(body: str, delimiter: str) -> bool:
    """Arrow lets an unclosed quote swallow the rows after it, so the quoting is checked first."""
    escaped = f"\\x{ord(delimiter):02x}"
    plain = rf'[^" {escaped}\r\n][^{escaped}\r\n]*'
    spaces = "" if delimiter == " " else " *"
    cell = rf'(?:"(?:[^"]|"")*"|{spaces}(?:{plain})?)'
    whole = pa.array([body], pa.large_string())
    return bool(pc.match_substring_regex(whole, rf"\A{cell}(?:[{escaped}\r\n]{cell})*\z")[0].as_py())


def _without_empty_rows(table: pa.Table) -> pa.Table:
    empty = pa.scalar(True)
    for column in table.columns:
        empty = pc.and_(empty, pc.fill_null(pc.equal(pc.utf8_trim_whitespace(column), ""), True))
        if not pc.any(empty).as_py():
            return table
    return table.filter(pc.invert(empty))


def _parse_any(scanner: Scanner, first: Row, name: str, ragged: str | None) -> list[pa.ChunkedArray]:
    width = len(first.cells)
    # Delimiters that trail the header or a row separate nothing, so they make no row ragged.
    named = max(position for position, cell in enumerate(first.cells, 1) if cell and cell.strip())
    chunks: list[list[pa.Array]] = [[] for _ in range(width)]
    skipped: list[int] = []
    total = 0
    rows = iter(scanner)
    while batch := list(islice(rows, _BATCH_ROWS)):
        kept = []
        for row in batch:
            cells = row.cells
            if len(cells) >= named and not any(cells[width:]):
                kept.append(cells[:width])
            elif ragged == "pad":
                kept.append(cells)
            elif ragged == "skip":
                skipped.append(row.number)
            else:
                raise _ragged_error(row, first, name)
        widest = max([len(chunks), *map(len, kept)])
        check_shape(name, total + len(kept), widest)
        chunks += [[pa.nulls(total, pa.string())] for _ in range(widest - len(chunks))]
        for position, column in enumerate(chunks):
            texts = [cells[position] if position < len(cells) else None for cells in kept]
            column.append(pa.array(texts, pa.string()))
        total += len(kept)
    if skipped:
        warn(f"{name}: ragged rows skipped: {len(skipped):,}, the first at line {skipped[0]}.")
    return [pa.chunked_array(column, pa.string()) for column in chunks]


def _ragged_error(row: Row, first: Row, name: str) -> ArgumentError:
    return ArgumentError(
        f"{name}, line {row.number}: this row has {counted(len(row.cells), 'cell')}, "
        f"and line {first.number} has {len(first.cells)}. "
        'Pass ragged="pad" to keep such rows or ragged="skip" to leave them out; '
        "or pass header_row= or delimiter= if the header or the delimiter is another."
    ).advising("ragged", "header_row", "delimiter")
