"""The text that a reader of an HTML page sees."""

import codecs
import re
from html.parser import HTMLParser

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
_SPACES = re.compile(r"[ \t\n\f]+")


def declared_encoding(data: bytes) -> str | None:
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


def html_text(markup: str) -> str:
    """Blocks become paragraphs, list items and table rows lines, and cells are separated by tabs."""
    parser = _TextParser()
    # The last tag flushes pending text. `close()` would too, but in quadratic time on unclosed tags.
    parser.feed(markup + "<p>")
    return "".join(parser.parts).strip()


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode("utf-8")
    except UnicodeDecodeError:
        return False
    return True


class _TextParser(HTMLParser):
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

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag in _UNSEEN:
            self._unseen.append(tag)
        elif self._unseen:
            return
        elif tag == "br":
            self._breaks = min(self._breaks + 1, 2)
        elif tag in ("td", "th"):
            if self._cells_in_row:
                self._tabs += 1
                self._breaks = self._breaks if self._at_cell_start else 0
            self._cells_in_row += 1
            self._at_cell_start = True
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

    def _break_at(self, tag: str) -> None:
        if tag in ("tr", "table"):
            self._cells_in_row = self._tabs = 0
            self._at_cell_start = False
        if not self._at_cell_start:
            self._breaks = max(self._breaks, _LINE_BREAKS.get(tag, 0))
