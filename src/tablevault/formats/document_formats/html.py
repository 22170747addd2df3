"""The text that a reader of an HTML page sees."""

import codecs
import re
from dataclasses import dataclass, field
from html.parser import HTMLParser
from xml.etree.ElementTree import Element, SubElement

from tablevault.formats.decoding import decode_document
from tablevault.formats.document_formats.equations import mathml_equation
from tablevault.formats.document_formats.inline import Style, marked, written_out
from tablevault.formats.document_formats.numbering import NUMERALS_BY_EXAMPLE, Numerals, numeral, whole_number
from tablevault.formats.document_formats.packages import MAX_DEPTH
from tablevault.formats.document_formats.spans import MAX_SPAN, repeated

_HEAD_BYTES = 16_384
_COMMENT = re.compile(rb"<!--.*?(?:-->|\Z)", re.DOTALL)
_CHARSET = re.compile(rb"""<(?:meta\s[^<>]*?charset|\?xml\s[^<>]*?encoding)\s*=\s*["']?\s*([\w:.-]+)""", re.I)
# Browsers read these labels as a larger encoding, and pages rely on it.
_SUPERSETS = {"shift_jis": "cp932", "gb2312": "gb18030", "gbk": "gb18030", "euc_kr": "cp949"}
# Editors change a file's encoding and leave its label. For these labels, detection is more reliable.
_DETECTED = ("utf", "ascii", "cp1252")

_UNSEEN = frozenset({"script", "style", "template", "noscript", "iframe", "svg"})
_BLOCKS = (
    "p h1 h2 h3 h4 h5 h6 title blockquote pre ul ol dl table hr figure form fieldset "
    "article section header footer main nav aside address details"
)
_LINES = "div li dt dd tr caption figcaption summary legend option"
_LINE_BREAKS = dict.fromkeys(_BLOCKS.split(), 2) | dict.fromkeys(_LINES.split(), 1)
_LONGEST_ROW = 2000  # a longer one is a page's layout, and keeps its paragraphs
_SPACES = re.compile(r"[ \t\n\f]+")

_STYLES = {"sup": Style.RAISED, "sub": Style.LOWERED, **dict.fromkeys(("s", "del", "strike"), Style.STRUCK)}
_STYLED = frozenset({*_STYLES, "span", "a", "small", "font", "i", "em"})
_CSS_STYLE = re.compile(r"vertical-align\s*:\s*(super|sub)\b|(line-through)", re.I)
_CSS_STYLES = {"super": Style.RAISED, "sub": Style.LOWERED, "line-through": Style.STRUCK}
_CSS_CLASS = re.compile(r"\s*(?:span)?\.([\w-]+)\s*")
_CSS_UNNUMBERED = re.compile(r"list-style(?:-type)?\s*:\s*none", re.I)


def page_text(data: bytes, name: str, reader: int) -> str:
    return html_text(decode_document(data, name, _declared_encoding(data)), reader)


def _declared_encoding(data: bytes) -> str | None:
    """The encoding that the page declares, or None where it is better detected."""
    match = _CHARSET.search(_COMMENT.sub(b"", data[:_HEAD_BYTES]))
    if match is None:
        return None
    try:
        encoding = codecs.lookup(match[1].decode()).name
        "a".encode(encoding)
    except (LookupError, ValueError):
        return None
    if encoding.startswith(_DETECTED) or encoding == "iso8859-1" or (not data.isascii() and _is_utf8(data)):
        return None
    return _SUPERSETS.get(encoding, encoding)


def html_text(markup: str, reader: int) -> str:
    """Blocks become paragraphs, list items and table rows lines, and cells are separated by tabs."""
    parser = _TextParser() if reader == 1 else _FullParser()
    # The last tag flushes pending text. `close()` would too, but in quadratic time on unclosed tags.
    parser.feed(markup + "<p>")
    return parser.text()


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode("utf-8")
    except UnicodeDecodeError:
        return False
    return True


class _TextParser(HTMLParser):
    """Reader 1."""

    def __init__(self) -> None:
        super().__init__()
        self.parts: list[str] = []
        self._unseen: list[str] = []
        self._preformatted = 0
        self._cells_in_row = 0
        self._at_cell_start = False
        # Separators wait for the next text, so that nested blocks do not pile them up.
        self._breaks = 0
        self._tabs = 0
        self._space = False

    def text(self) -> str:
        return "".join(self.parts).strip()

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag in _UNSEEN:
            self._unseen.append(tag)
        elif self._unseen:
            return
        elif tag == "br":
            self._breaks = min(self._breaks + 1, 2)
        elif tag in ("td", "th"):
            self._start_cell()
        else:
            if tag == "pre":
                self._preformatted += 1
            self._break_at(tag)

    def handle_endtag(self, tag: str) -> None:
        if not self._unseen:
            if tag == "pre" and self._preformatted > 0:
                self._preformatted -= 1
            self._break_at(tag)
        elif tag == self._unseen[-1]:
            self._unseen.pop()

    def handle_data(self, data: str) -> None:
        if self._unseen:
            return
        spaced = data if self._preformatted else _SPACES.sub(" ", data)
        text = spaced if self._preformatted else spaced.strip(" ")
        if text:
            space = self._space or not spaced.startswith(text)
            separator = "\n" * self._breaks + "\t" * self._tabs
            self.parts += [separator or (" " if space else ""), text]
            self._breaks = self._tabs = 0
            self._at_cell_start = False
        self._space = spaced.endswith(" ") and not self._preformatted

    def parse_marked_section(self, i: int, report: int = 1) -> int:
        # Older Pythons raise on an unknown `<![...`; browsers skip to the next `>`.
        return self.rawdata.find(">", i) + 1 or -1

    def _start_cell(self) -> None:
        if self._cells_in_row:
            self._tabs += 1
            self._breaks = self._breaks if self._at_cell_start else 0
        self._cells_in_row += 1
        self._at_cell_start = True

    def _break_at(self, tag: str) -> None:
        if tag in ("tr", "table"):
            self._cells_in_row = self._tabs = 0
            self._at_cell_start = False
        if not self._at_cell_start:
            self._breaks = max(self._breaks, _LINE_BREAKS.get(tag, 0))


@dataclass
class _Span:
    """A cell that reaches into the rows below."""

    last_row: int
    first_part: int
    text: str | None = None


@dataclass
class _Table:
    row: int = 0
    column: int = 0
    owed: int = 0
    """Further columns that the last cell covers. They matter only if another cell follows."""
    spans: dict[int, _Span] = field(default_factory=dict)
    open_span: _Span | None = None
    row_start: int | None = None
    """The first part of the current row's text; None once the row is seen to hold a table."""


@dataclass
class _List:
    numerals: Numerals | None
    next: int = 1
    step: int = 1


class _FullParser(_TextParser):
    """Reader 2. Adds raised text, equations, the numbers of lists, and cells that span."""

    def __init__(self) -> None:
        super().__init__()
        self._styles: list[tuple[str, Style]] = []
        self._class_styles: dict[str, Style] = {}
        self._tables = [_Table()]
        self._lists: list[_List] = []
        self._label = ""
        self._in_menu = False
        """A `nav` lists its links in order, and hides their numbers."""
        self._equation: list[Element] = []

    def text(self) -> str:
        # The tabs before the first text stand for a table's empty corner.
        corner = self.parts[0].strip("\n ") if self.parts else ""
        text = written_out("".join(self.parts)).strip()
        has_columns = any("\t" in line for line in text.split("\n", 3)[:3])
        return corner + text if has_columns else text

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if self._equation and tag in _LINE_BREAKS:  # it was never closed
            self._end_equation()
        if self._unseen:
            return super().handle_starttag(tag, attrs)
        given = {name: value or "" for name, value in attrs}
        if self._equation:
            self._equation.append(SubElement(self._equation[-1], tag.rpartition(":")[2], given))
        elif tag.rpartition(":")[2] == "math":
            self._equation = [Element("math")]
        elif tag in ("td", "th"):
            self._start_spanning_cell(given)
        else:
            self._start_structure(tag, given)
            super().handle_starttag(tag, attrs)

    def handle_endtag(self, tag: str) -> None:
        if self._equation:
            if len(self._equation) > 1 and tag.rpartition(":")[2] != "math":
                self._equation.pop()
            else:
                self._end_equation()
            return
        if not self._unseen:
            self._end_structure(tag)
        super().handle_endtag(tag)

    def handle_data(self, data: str) -> None:
        if self._equation:
            self._equation[-1].text = (self._equation[-1].text or "") + data
            return
        if self._unseen[-1:] == ["style"]:
            self._read_style_sheet(data)
        count = len(self.parts)
        super().handle_data(data)
        if len(self.parts) > count:
            text = self.parts[-1]
            self.parts[-1] = self._label + (text if text.isspace() else marked(text, self._style))
            self._label = ""

    @property
    def _style(self) -> Style:
        return self._styles[-1][1] if self._styles else Style.PLAIN

    def _start_structure(self, tag: str, given: dict[str, str]) -> None:
        if tag in _STYLED and len(self._styles) < MAX_DEPTH:
            style = _STYLES.get(tag) or _css_style(given.get("style", ""))
            for name in given.get("class", "").split():
                style = style or self._class_styles.get(name, Style.PLAIN)
            if tag == "sup" and self._style is Style.RAISED:
                style = Style.RAISED_AGAIN
            self._styles.append((tag, style or self._style))
        elif tag == "table":
            self._tables[-1].row_start = None
            self._tables.append(_Table())
        elif tag == "tr":
            self._end_row()
            self._tables[-1].row += 1
        elif tag == "nav":
            self._in_menu = True
        elif tag in ("ol", "ul"):
            is_numbered = (
                tag == "ol" and not self._in_menu and not _CSS_UNNUMBERED.search(given.get("style", ""))
            )
            kind = NUMERALS_BY_EXAMPLE.get(given.get("type", ""), Numerals.DECIMAL)
            start, is_reversed = whole_number(given.get("start"), 1), "reversed" in given
            is_known = is_numbered and (not is_reversed or "start" in given)
            self._lists.append(_List(kind if is_known else None, start, -1 if is_reversed else 1))
        elif tag == "li" and self._lists and (numerals := self._lists[-1].numerals):
            number = whole_number(given.get("value"), self._lists[-1].next)
            self._label, self._lists[-1].next = (
                f"{numeral(number, numerals)}. ",
                number + self._lists[-1].step,
            )
        if tag in ("p", "li", "tr"):
            self._styles.clear()  # of elements that were left open

    def _end_structure(self, tag: str) -> None:
        if tag in _STYLED:
            places = [place for place, (name, _) in enumerate(self._styles) if name == tag]
            del self._styles[places[-1] if places else len(self._styles) :]
        elif tag in ("tr", "table", "thead", "tbody"):
            self._end_row()
            if tag != "tr":
                self._tables[-1].spans.clear()
            if tag == "table" and len(self._tables) > 1:
                self._tables.pop()
        elif tag == "nav":
            self._in_menu = False
        elif tag in ("li", "ol", "ul"):
            self._label = ""
            if tag != "li" and self._lists:
                self._lists.pop()

    def _start_spanning_cell(self, given: dict[str, str]) -> None:
        table = self._tables[-1]
        self._end_cell()
        if not table.column:
            table.row_start = len(self.parts)
        self._pass_covered_columns(table.column + table.owed)
        self._start_cell()
        columns = min(max(whole_number(given.get("colspan"), 1), 1), MAX_SPAN)
        rows = whole_number(given.get("rowspan"), 1) or 2**31  # 0 means all that follow
        if rows > 1:
            last_row = table.row + rows - 1
            table.spans |= {table.column + more: _Span(last_row, 0, "") for more in range(1, columns)}
            table.open_span = table.spans[table.column] = _Span(last_row, len(self.parts))
        table.column, table.owed = table.column + 1, columns - 1

    def _pass_covered_columns(self, at_least_to: int) -> None:
        table = self._tables[-1]
        while True:
            span = table.spans.get(table.column)
            if span and span.last_row < table.row:
                span = None
            if not span and table.column >= at_least_to:
                return
            self._start_cell()
            table.column += 1
            if span and span.text:
                super().handle_data(span.text)

    def _end_cell(self) -> None:
        table = self._tables[-1]
        self._styles.clear()
        if span := table.open_span:
            is_short = len(self.parts) - span.first_part < MAX_SPAN
            span.text = repeated("".join(self.parts[span.first_part :])) if is_short else ""
            table.open_span = None

    def _end_row(self) -> None:
        table = self._tables[-1]
        self._end_cell()
        if table.column:
            table.spans = {at: span for at, span in table.spans.items() if span.last_row >= table.row}
            self._pass_covered_columns(
                max((at + 1 for at, span in table.spans.items() if span.text), default=0)
            )
        if table.column > 1 and table.row_start is not None:
            self._put_on_one_line(table.row_start)
        table.column = table.owed = 0

    def _put_on_one_line(self, first_part: int) -> None:
        """A break inside a cell would move the row's later values into the first columns."""
        if sum(map(len, self.parts[first_part + 1 :: 2])) > _LONGEST_ROW:
            return
        for place in range(first_part + 2, len(self.parts), 2):  # separators and texts alternate
            if "\n" in self.parts[place]:
                self.parts[place] = self.parts[place].lstrip("\n") or " "

    def _end_equation(self) -> None:
        text, self._equation = mathml_equation(self._equation[0]), []
        self.handle_data(text)

    def _read_style_sheet(self, sheet: str) -> None:
        """Word processors export raised text as a span of some class."""
        for rule in sheet.split("}"):
            selectors, _, declarations = rule.rpartition("{")
            if style := _css_style(declarations):
                classes = filter(None, map(_CSS_CLASS.fullmatch, selectors.split(",")))
                self._class_styles |= {match[1]: style for match in classes}


def _css_style(declarations: str) -> Style:
    match = _CSS_STYLE.search(declarations)
    return _CSS_STYLES.get((match[1] or match[2]).lower(), Style.PLAIN) if match else Style.PLAIN
