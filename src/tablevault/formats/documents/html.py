"""The text that a browser shows for an HTML page, and for each chapter of an EPUB book."""

import codecs
import re
from collections import Counter
from html.parser import HTMLParser
from xml.etree.ElementTree import Element, SubElement

import webencodings

from tablevault.errors import ArgumentError
from tablevault.formats.decoding import check_encoding, decode_document, encoding_of
from tablevault.formats.documents.equations import mathml_equation
from tablevault.formats.documents.layout import MAX_SPAN, Style, marked, numeral, repeated, written_out
from tablevault.formats.packages import MAX_DEPTH, beside, opened, whole_number
from tablevault.values.records import Mutable

_HEAD_BYTES = 16_384
_COMMENT = re.compile(rb"<!--.*?(?:-->|\Z)", re.DOTALL)
_CHARSET = re.compile(rb"""<(?:meta\s[^<>]*?charset|\?xml\s[^<>]*?encoding)\s*=\s*["']?\s*([\w:.-]+)""", re.I)

_UNSEEN = frozenset({"script", "style", "template", "noscript", "iframe", "svg"})
_BLOCKS = "p h1 h2 h3 h4 h5 h6 title blockquote pre ul ol dl table hr figure form fieldset"
_SECTIONS = "article section header footer main nav aside address details"
_LINES = "div li dt dd tr caption figcaption summary legend option"
_LINE_BREAKS = dict.fromkeys(f"{_BLOCKS} {_SECTIONS}".split(), 2) | dict.fromkeys(_LINES.split(), 1)
_LONGEST_ROW = 2000  # a longer one is a page's layout, and keeps its paragraphs
_SPACES = re.compile(r"[ \t\n\f]+")

_CSS_HIDDEN = re.compile(r"(?:^|;)\s*display\s*:\s*none", re.I)
_VOID = frozenset("area base br col embed hr img input link meta source track wbr".split())  # noqa: SIM905
_CONTAINERS = ("ul", "ol", "dl", "table", "select")
# Elements that need no end tag, and the start tags that end each.
_ENDED_BY = {
    "p": (*_LINE_BREAKS, "td", "th"),
    **dict.fromkeys(("dt", "dd"), ("dt", "dd")),
    **dict.fromkeys(("td", "th"), ("td", "th", "tr")),
    **dict.fromkeys(("thead", "tbody"), ("tbody", "tfoot")),
    **{tag: (tag,) for tag in ("li", "tr", "option")},
}

_STYLES = {"sup": Style.RAISED, "sub": Style.LOWERED, **dict.fromkeys(("s", "del", "strike"), Style.STRUCK)}
_STYLED = frozenset({*_STYLES, "span", "a", "small", "font", "i", "em"})
_CSS_STYLE = re.compile(r"vertical-align\s*:\s*(super|sub)\b|(line-through)", re.I)
_CSS_STYLES = {"super": Style.RAISED, "sub": Style.LOWERED, "line-through": Style.STRUCK}
_CSS_CLASS = re.compile(r"\s*(?:span)?\.([\w-]+)\s*")
_CSS_UNNUMBERED = re.compile(r"list-style(?:-type)?\s*:\s*none", re.I)


def page_text(data: bytes, name: str, encoding: str | None = None) -> str:
    """`encoding` overrides the one that the page declares."""
    if not encoding and (declared := _CHARSET.search(_COMMENT.sub(b"", data[:_HEAD_BYTES]))):
        encoding = labelled_encoding(declared[1].decode())
        if encoding and encoding.startswith("utf"):
            # Editors change a file's encoding and leave this label, which chardet would believe.
            encoding = encoding_of(data.replace(declared[1], b""))
    return html_text(decode_document(data, name, encoding))


def labelled_encoding(label: str | None) -> str | None:
    """The encoding that a page or an email means by its `charset`, or None for an unknown label."""
    web = webencodings.lookup(label or "")
    # Browsers have dropped some encodings that mail still has, such as UTF-7 and ISO-2022-KR.
    name = web.codec_info.name if web and web.name != "replacement" else label or ""
    try:
        check_encoding(name)
    except ArgumentError:
        return None
    return "gb18030" if name == "gbk" else codecs.lookup(name).name  # the web's GBK is Python's GB18030


def epub_chapters(data: bytes, name: str) -> list[str]:
    with opened(data, name, ".epub") as package:
        if (root := package.tree("META-INF/container.xml").find(".//rootfile")) is None:
            raise ValueError("it names no contents")
        contents = package.tree(index := beside("", root.get("full-path", "")))
        items = {item.get("id"): item for item in contents.iterfind("manifest/item")}
        locked = package.optional_tree("META-INF/encryption.xml").iter("CipherReference")
        encrypted = {beside("", each.get("URI", "")) for each in locked}  # often only the fonts
        texts = []
        for entry in contents.iterfind("spine/itemref"):
            if (item := items.get(entry.get("idref"))) is None:
                raise ValueError(f"its chapter {entry.get('idref')!r} is missing")
            if (part := beside(index, item.get("href", ""))) in encrypted:
                raise ArgumentError(f"{name} is encrypted. Use a copy without copy protection.")
            is_text = not item.get("media-type", "").startswith("image/")
            texts.append(page_text(package.read(part), name) if is_text else "")
        return texts


def html_text(markup: str) -> str:
    """Blocks become paragraphs, list items and table rows lines, and cells are separated by tabs."""
    parser = _PageParser()
    # The last tag flushes pending text. `close()` would too, but in quadratic time on unclosed tags.
    parser.feed(markup + "<p>")
    # The tabs before the first text stand for a table's empty corner.
    corner = parser.parts[0].strip("\n ") if parser.parts else ""
    text = written_out("".join(parser.parts)).strip()
    has_columns = any("\t" in line for line in text.split("\n", 3)[:3])
    return corner + text if has_columns else text


class _Span(Mutable):
    """A cell that reaches into the rows below."""

    last_row: int
    first_part: int
    text: str | None = None


class _Table(Mutable):
    row: int = 0
    column: int = 0
    owed: int = 0
    """Further columns that the last cell covers. They matter only if another cell follows."""
    spans: dict[int, _Span] = {}
    open_span: _Span | None = None
    row_start: int | None = None
    """The first part of the current row's text; None once the row is seen to hold a table."""


class _HtmlList(Mutable):
    numerals: str | None
    next: int
    step: int


class _Visibility:
    """Follows the tags of a page, to tell which lie in an element that is marked as hidden."""

    def __init__(self) -> None:
        self.hidden: str | None = None
        """The tag of the hidden element that is open."""
        self._outside, self._inside = Counter[str](), Counter[str]()

    def shows_start(self, tag: str, given: dict[str, str]) -> bool:
        if self.hidden and self._ends_by_itself and tag in _ENDED_BY[self.hidden]:
            self.hidden = None
        # A reader can unfold what is `until-found`, and only a script would hide a whole page.
        has_attribute = given.get("hidden", "until-found") != "until-found"
        is_marked = has_attribute or _CSS_HIDDEN.search(given.get("style", ""))
        if tag in _VOID:
            return not (self.hidden or is_marked)
        if is_marked and not self.hidden and tag not in ("html", "body"):
            self.hidden, self._inside = tag, Counter()
        else:
            (self._inside if self.hidden else self._outside)[tag] += 1
        return not self.hidden

    def shows_end(self, tag: str) -> bool:
        if tag == self.hidden and (self._ends_by_itself or not self._inside[tag]):
            self.hidden = None
            return False
        if self.hidden and self._inside[tag]:
            self._inside[tag] -= 1
        elif self._outside[tag]:  # its end is also that of a hidden element which was left open
            self._outside[tag] -= 1
            self.hidden = None
        return not self.hidden

    @property
    def _ends_by_itself(self) -> bool:
        return self.hidden in _ENDED_BY and not any(self._inside[tag] for tag in _CONTAINERS)


class _PageParser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.parts: list[str] = []
        self._unseen: list[str] = []
        self._visibility = _Visibility()
        self._preformatted = 0
        self._cells_in_row = 0
        self._at_cell_start = False
        # Separators wait for the next text, so that nested blocks do not pile them up.
        self._breaks = 0
        self._tabs = 0
        self._space = False
        self._styles: list[tuple[str, Style]] = []
        self._class_styles: dict[str, Style] = {}
        self._tables = [_Table()]
        self._lists: list[_HtmlList] = []
        self._label = ""
        self._in_menu = False
        """A `nav` lists its links in order, and hides their numbers."""
        self._equation: list[Element] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if self._equation and tag in _LINE_BREAKS:  # it was never closed
            self._end_equation()
        if tag in _UNSEEN and (self._unseen or not self._equation):
            self._unseen.append(tag)
        given = {name: value or "" for name, value in attrs}
        if self._unseen or not (self._equation or self._visibility.shows_start(tag, given)):
            return
        if self._equation:
            self._equation.append(SubElement(self._equation[-1], tag.rpartition(":")[2], given))
        elif tag.rpartition(":")[2] == "math":
            self._equation = [Element("math")]
        elif tag in ("td", "th"):
            self._start_spanning_cell(given)
        elif tag == "br":
            self._breaks = min(self._breaks + 1, 2)
        else:
            self._start_structure(tag, given)
            self._break_at(tag)

    def handle_endtag(self, tag: str) -> None:
        if self._equation:
            if len(self._equation) > 1 and tag.rpartition(":")[2] != "math":
                self._equation.pop()
            else:
                self._end_equation()
        elif not self._unseen:
            if self._visibility.shows_end(tag):
                self._end_structure(tag)
                self._break_at(tag)
        elif tag == self._unseen[-1]:
            self._unseen.pop()

    def handle_data(self, data: str) -> None:
        if self._equation:
            self._equation[-1].text = (self._equation[-1].text or "") + data
        elif self._unseen[-1:] == ["style"]:
            self._read_style_sheet(data)
        elif not (self._unseen or self._visibility.hidden) and self._write(data):
            text = self.parts[-1]
            self.parts[-1] = self._label + (text if text.isspace() else marked(text, self._style))
            self._label = ""

    def _write(self, data: str) -> bool:
        """Add the text, after the separators that wait for it. False if it is only white space."""
        spaced = data if self._preformatted else _SPACES.sub(" ", data)
        text = spaced if self._preformatted else spaced.strip(" ")
        if text:
            space = self._space or not spaced.startswith(text)
            separator = "\n" * self._breaks + "\t" * self._tabs
            self.parts += [separator or (" " if space else ""), text]
            self._breaks = self._tabs = 0
            self._at_cell_start = False
        self._space = spaced.endswith(" ") and not self._preformatted
        return bool(text)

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
        elif tag == "pre":
            self._preformatted += 1
        elif tag == "nav":
            self._in_menu = True
        elif tag in ("ol", "ul"):
            is_hidden = tag == "ul" or self._in_menu or _CSS_UNNUMBERED.search(given.get("style", ""))
            step = -1 if "reversed" in given else 1
            numerals = None if is_hidden or (step < 0 and "start" not in given) else given.get("type") or "1"
            self._lists.append(_HtmlList(numerals, whole_number(given.get("start"), 1), step))
        elif tag == "li" and self._lists and (numerals := self._lists[-1].numerals):
            number = whole_number(given.get("value"), self._lists[-1].next)
            self._label = f"{numeral(number, numerals)}. "
            self._lists[-1].next = number + self._lists[-1].step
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
        elif tag == "pre":
            self._preformatted = max(0, self._preformatted - 1)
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
                self._write(span.text)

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
            ends = [at + 1 for at, span in table.spans.items() if span.text]
            self._pass_covered_columns(max(ends, default=0))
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
