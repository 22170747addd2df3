"""The syntax of delimited text: which delimiter a file uses, and where its cells begin and end."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from tablevault.errors import ArgumentError
from tablevault.formats.header import SAMPLE_ROWS, Row
from tablevault.formats.notices import quoted

_DELIMITERS = (",", ";", "\t", "|")
_SEP_LINE = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*(?:\r\n?|\n)', re.IGNORECASE)
_LINE = re.compile(r"([^\r\n]*)(?:\r\n?|\n|\Z)")


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    padded: bool = False  # spaces around unquoted cells are layout
    quotes_everything: bool = False  # so `""` is the only way to write null


class Scanner:
    """Reads the rows that are not empty. An empty cell is None. `offset` and `line` say what comes next."""

    def __init__(self, text: str, dialect: Dialect, name: str, offset: int = 0, line: int = 1) -> None:
        self.offset = offset
        self.line = line
        self.row_offset = offset  # where the row read last begins
        self._text = text
        self._dialect = dialect
        self._name = name
        delimiter = re.escape(dialect.delimiter)
        spaces = "" if dialect.delimiter == " " else " *+"
        self._cell = re.compile(
            rf'(?:{spaces}"((?:[^"]++|"")*+)"{spaces}|([^{delimiter}\r\n]*+))({delimiter}|\r\n?|\n|\Z)'
        )

    def __iter__(self) -> Iterator[Row]:
        after_gap = False
        while self.offset < len(self._text):
            number, self.row_offset = self.line, self.offset
            cells = self._next_cells()
            if any(cell and not cell.isspace() for cell in cells):
                yield Row(number, cells, after_gap)
                after_gap = False
            else:
                after_gap = True

    def skip_to(self, line: int) -> None:
        """Pass over lines without parsing them, as a preamble need not be valid CSV."""
        while self.line < line and self.offset < len(self._text):
            self.offset = self._match(_LINE).end()
            self.line += 1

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
            if inside is None:
                self._check_unquoted(plain)
                cells.append((plain.strip(" ") if dialect.padded else plain) or None)
            else:
                self.line += inside.count("\n") + inside.count("\r") - inside.count("\r\n")
                cells.append(inside.replace('""', '"') if inside or not dialect.quotes_everything else None)
            self.offset = match.end()
        self.line += 1
        return cells

    def _check_unquoted(self, cell: str) -> None:
        # Many programs write tab-separated text with no quoting at all, so there a stray quote is text.
        if cell.startswith('"') and cell.count('"') % 2 and self._dialect.delimiter != "\t":
            raise ArgumentError(
                f"{self._name}, line {self.line}: the quote that opens {quoted(cell[1:])} is not closed "
                'at the end of a cell. Close it and write quotes inside it twice (""), '
                "or pass the right delimiter=."
            ).advising("delimiter")

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str]:
        match = pattern.match(self._text, self.offset)
        assert match is not None, "both patterns match at any offset"
        return match


def declared_delimiter(text: str) -> str | None:
    """The delimiter of a first line such as `sep=;`, which Excel reads and writes."""
    match = _SEP_LINE.match(text)
    return match[1] if match else None


def detect_delimiter(text: str, name: str, first_line: int, usual: str) -> str:
    """The delimiter that gives the first rows one width; `usual`, which the suffix suggests, if none does."""
    fits = {delimiter: _fit(text, name, first_line, delimiter) for delimiter in _DELIMITERS}
    best = max(fits.values())
    # A .tsv file says what it is, so only a perfect fit overrules it.
    if not best or (usual == "\t" and (fits[usual] or best < (1, 1))):
        return usual
    first, *others = [delimiter for delimiter, fit in fits.items() if fit == best]
    if others:
        raise ArgumentError(
            f"{name}, line {first_line}: both {quoted(first)} and {quoted(others[0])} could separate the "
            f"cells. Pass delimiter={quoted(first)} or delimiter={quoted(others[0])}."
        ).advising("delimiter")
    return first


def _fit(text: str, name: str, first_line: int, delimiter: str) -> tuple[float, ...]:
    """The share of rows that have the commonest width, then of those in an unbroken run to the end."""
    scanner = Scanner(text, Dialect(delimiter), name)
    scanner.skip_to(first_line)
    widths: list[int] = []
    try:
        widths.extend(len(row.cells) for row in islice(scanner, SAMPLE_ROWS))
    except ArgumentError:
        widths.append(0)
    split = Counter(width for width in widths if width > 1)
    if not split:
        return ()
    width, count = split.most_common(1)[0]
    run = next((length for length, other in enumerate(reversed(widths)) if other != width), len(widths))
    if widths[0] == 1 and run < 2 and count <= len(widths) / 2:
        return ()  # a single column, with this character in a few of its cells
    return count / len(widths), run / len(widths)
