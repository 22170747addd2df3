"""Read CSV and TSV. Arrow parses well-formed files; `Scanner` parses the others, and tracks line numbers.

The apostrophes that `export` adds, so that a spreadsheet does not run a file's text, are taken off again.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from itertools import islice

import pyarrow as pa
import pyarrow.csv as arrow_csv

from tablevault.errors import ArgumentError, counted, warn
from tablevault.formats.limits import check_shape
from tablevault.formats.tables.header import SAMPLE_ROWS, Row, find_header, name_columns, quoted, skips_totals
from tablevault.formats.tables.inference import Column, infer_types
from tablevault.formats.tables.options import ReadOptions
from tablevault.values.lazy import pc
from tablevault.values.records import Record

_DELIMITERS = (",", ";", "\t", "|")
# A first line such as `sep=;`, which Excel reads and writes.
_SEP_LINE = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*(?:\r\n?|\n)', re.IGNORECASE)
_LINE = re.compile(r"([^\r\n]*)(?:\r\n?|\n|\Z)")
_BATCH_ROWS = 20_000
_BLOCK_BYTES = 1 << 24
_LARGEST_BLOCK_BYTES = (1 << 31) - 2


class Dialect(Record, frozen=True):
    delimiter: str
    padded: bool = False  # spaces around unquoted cells are layout
    quotes_everything: bool = False  # so `""` is the only way to write null


class Scanner:
    """Reads the rows that are not empty. An empty cell is None. `offset` and `line` say what comes next."""

    def __init__(self, text: str, dialect: Dialect, name: str, first_line: int) -> None:
        self._text, self._dialect, self._name = text, dialect, name
        delimiter = re.escape(dialect.delimiter)
        spaces = "" if dialect.delimiter == " " else " *+"
        in_quotes = rf'{spaces}"((?:[^"]++|"")*+)"{spaces}'
        self._cell = re.compile(rf"(?:{in_quotes}|([^{delimiter}\r\n]*+))({delimiter}|\r\n?|\n|\Z)")
        self.offset, self.line = 0, 1
        # Earlier lines are not parsed, as a preamble need not be valid CSV.
        while self.line < first_line and self.offset < len(text):
            self.offset = self._match(_LINE).end()
            self.line += 1

    def __iter__(self) -> Iterator[Row]:
        after_gap = False
        while self.offset < len(self._text):
            number, cells = self.line, self._next_cells()
            if is_filled := any(cell and not cell.isspace() for cell in cells):
                yield Row(number, cells, after_gap)
            after_gap = not is_filled

    def _next_cells(self) -> list[str | None]:
        line = self._match(_LINE)
        if '"' in line[1]:
            return self._cells_with_quotes()
        self.offset = line.end()
        self.line += 1
        cells = line[1].split(self._dialect.delimiter)
        if self._dialect.padded:
            return [cell.strip(" ") or None for cell in cells]
        return [cell or None for cell in cells]

    def _cells_with_quotes(self) -> list[str | None]:
        dialect = self._dialect
        cells: list[str | None] = []
        end = dialect.delimiter
        while end == dialect.delimiter:
            match = self._match(self._cell)
            inside, plain, end = match.groups()
            if inside is not None:
                self.line += inside.count("\n") + inside.count("\r") - inside.count("\r\n")
                cells.append(inside.replace('""', '"') if inside or not dialect.quotes_everything else None)
            # Many programs write tab-separated text with no quoting at all, so there a stray quote is text.
            elif plain.startswith('"') and plain.count('"') % 2 and dialect.delimiter != "\t":
                raise ArgumentError(
                    f"{self._name}, line {self.line}: the quote that opens {quoted(plain[1:])} is not closed "
                    'at the end of a cell. Close it and write quotes inside it twice (""), '
                    "or pass the right delimiter=."
                ).advising("delimiter")
            else:
                cells.append((plain.strip(" ") if dialect.padded else plain) or None)
            self.offset = match.end()
        self.line += 1
        return cells

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str]:
        match = pattern.match(self._text, self.offset)
        assert match is not None, "both patterns match at any offset"
        return match


def detect_delimiter(text: str, name: str, first_line: int, usual: str) -> str:
    """The delimiter that gives the first rows one width; `usual`, which the suffix suggests, if none does."""
    fits = {delimiter: _fit(text, name, first_line, delimiter) for delimiter in _DELIMITERS}
    best = max(fits.values())
    # A .tsv file says what it is, so only a perfect fit overrules it.
    if not best or (usual == "\t" and (fits[usual] or best < (1, 1))):
        return usual
    first, *others = [delimiter for delimiter, fit in fits.items() if fit == best]
    if others:
        one, other = quoted(first), quoted(others[0])
        problem = f"{name}, line {first_line}: both {one} and {other} could separate the cells"
        raise ArgumentError(f"{problem}. Pass delimiter={one} or delimiter={other}.").advising("delimiter")
    return first


def _fit(text: str, name: str, first_line: int, delimiter: str) -> tuple[float, ...]:
    """The share of rows that have the commonest width, then of those in an unbroken run to the end."""
    scanner = Scanner(text, Dialect(delimiter), name, first_line)
    widths: list[int] = []
    try:
        widths.extend(len(row.cells) for row in islice(scanner, SAMPLE_ROWS))
    except ArgumentError:
        widths.append(0)
    if not (split := Counter(width for width in widths if width > 1)):
        return ()
    width, count = split.most_common(1)[0]
    run = next((length for length, other in enumerate(reversed(widths)) if other != width), len(widths))
    if widths[0] == 1 and run < 2 and count <= len(widths) / 2:
        return ()  # a single column, with this character in a few of its cells
    return count / len(widths), run / len(widths)


def read_delimited(
    text: str, name: str, options: ReadOptions, usual_delimiter: str, as_text: Collection[str]
) -> dict[str, Column]:
    declared = match[1] if (match := _SEP_LINE.match(text)) else None
    first_line = options.header_row or (2 if declared else 1)
    delimiter = options.delimiter or declared or detect_delimiter(text, name, first_line, usual_delimiter)
    place = f"{name}, line"

    rows = list(islice(Scanner(text, Dialect(delimiter), name, first_line), SAMPLE_ROWS))
    if not rows and not options.header_row:
        raise ArgumentError(f"{name} is empty: it has no header and no rows.")
    header = find_header(rows, options.header_row, place)
    first = header or rows[0]

    # The file's quoting and padding are told from its first row, as that is written.
    scanner = Scanner(text, Dialect(delimiter), name, first.number)
    start = scanner.offset
    next(iter(scanner))
    head, *rest = text[start : scanner.offset].rstrip("\r\n").split(delimiter)
    is_exported = delimiter == "," and has_added_apostrophes(text)
    padded = bool(rest) and all(cell.startswith(" ") for cell in rest)
    dialect = Dialect(delimiter, padded, quotes_everything=head.startswith('"') and not is_exported)

    body = Scanner(text, dialect, name, scanner.line if header else first.number)
    if (cells := _parse_regular(text[body.offset :], dialect, len(first.cells), name)) is None:
        cells = _parse_any(body, first, name, options.ragged)
    positions = name_columns(header, [column.null_count < len(column) for column in cells], place)
    if len(cells[0]) > 1 and skips_totals([column[-1].as_py() for column in cells], name, options.totals_row):
        cells = [column[:-1] for column in cells]
    columns = {column: cells[position] for column, position in positions.items()}
    typed = infer_types(columns, name, options, as_text, comma_separated=delimiter == "," and len(cells) > 1)
    return without_apostrophes(typed) if is_exported else typed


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
                raise ArgumentError(
                    f"{name}, line {row.number}: this row has {counted(len(cells), 'cell')}, "
                    f"and line {first.number} has {width}. "
                    'Pass ragged="pad" to keep such rows or ragged="skip" to leave them out; '
                    "or pass header_row= or delimiter= if the header or the delimiter is another."
                ).advising("ragged", "header_row", "delimiter")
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


# Text that begins with apostrophes gains one more, so that taking one off always gives the original.
FORMULA = re.compile(r"'*(?:[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_GUARDED = re.compile(f"\"'{FORMULA.pattern}")
_CELL = re.compile(r'"((?:[^"]++|"")*+)"|[^,\r\n]+')
_NEGATIVE_NUMBER = re.compile(r"-[0-9][0-9.eE+-]*")
_NEEDLESSLY_QUOTED = re.compile(r'"\w+(?: \w+)*"')


def has_added_apostrophes(text: str) -> bool:
    """Whether a CSV file is written as `export` writes one, so that its leading apostrophes are not data.

    There, all text that looks like a formula has an apostrophe and quotes, and plain names have no quotes.
    """
    if not _GUARDED.search(text) or _NEEDLESSLY_QUOTED.match(text):
        return False
    formulas = (m[0] for m in _CELL.finditer(text) if FORMULA.match(m[0] if m[1] is None else m[1]))
    return all(_GUARDED.match(cell) or _NEGATIVE_NUMBER.fullmatch(cell) for cell in formulas)


def without_apostrophes(columns: Mapping[str, Column]) -> dict[str, Column]:
    def restored(cells: Column) -> Column:
        if isinstance(cells, list) or cells.type != pa.string():
            return cells
        if not pc.any(pc.starts_with(cells, "'")).as_py():
            return cells
        return pa.array([cell and _original(cell) for cell in cells.to_pylist()], pa.string())

    return {_original(name): restored(cells) for name, cells in columns.items()}


def _original(text: str) -> str:
    return text[1:] if text.startswith("'") and FORMULA.match(text, 1) else text
