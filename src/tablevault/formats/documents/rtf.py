"""The text of an .rtf file, laid out as that of a .docx file is."""

import codecs
import re
from bisect import bisect_right
from xml.etree.ElementTree import Element, SubElement

import msgspec

from tablevault.errors import ArgumentError
from tablevault.formats.documents.equations import office_equation
from tablevault.formats.documents.layout import Grid, Notes, Style, marked, symbol, written_out
from tablevault.values.records import Mutable

_TOKEN = re.compile(
    rb"\\(?P<word>[A-Za-z]{1,32})(?P<number>-?[0-9]{1,10})? ?"
    rb"|\\'(?P<byte>[0-9A-Fa-f]{2})|\\(?P<sign>.)|(?P<brace>[{}])|(?P<text>[^\\{}\r\n\0]+)",
    re.DOTALL,
)
_CHARACTERS = {"tab": "\t", "line": "\n", "emdash": "—", "endash": "–", "bullet": "•", "~": "\xa0", "_": "-"}
_CHARACTERS |= {"lquote": "‘", "rquote": "’", "ldblquote": "“", "rdblquote": "”"}
_CHARACTERS |= dict.fromkeys(("emspace", "enspace", "qmspace", "nestcell"), " ")
_PARAGRAPH_ENDS = frozenset({"par", "sect", "page", "\n", "\r"})
_UNSEEN = frozenset(
    """
    colortbl stylesheet info pict objdata fldinst header headerl headerr headerf footer footerl footerr
    footerf listtable listoverridetable revtbl nonshppict nonesttables xe tc pn annotation shprslt sp
    mmathPict
    """.split()  # noqa: SIM905
)
# A group that starts with \* is for readers that know its word, and others skip it.
_KNOWN_OPTIONAL = frozenset({"footnote", "shpinst", "moMath", "moMathPara"})
_STYLES = {"super": Style.RAISED, "up": Style.RAISED, "sub": Style.LOWERED, "dn": Style.LOWERED}
_STYLES |= {"strike": Style.STRUCK, "striked": Style.STRUCK, "nosupersub": Style.PLAIN}
_SYMBOL_FONT, _PICTURE_FONT = "symbol", "pictures"
_CODE_PAGES = {77: 10000, 128: 932, 129: 949, 130: 1361, 134: 936, 136: 950, 161: 1253, 162: 1254}
_CODE_PAGES |= {163: 1258, 177: 1255, 178: 1256, 186: 1257, 204: 1251, 222: 874, 238: 1250, 254: 437}
_STRUCTURES = "oMath f sSup sSub sSubSup sPre rad d nary func limLow limUpp acc bar m mr eqArr"
_WITHIN_STRUCTURES = "num den e sub sup deg fName lim fPr dPr naryPr accPr barPr radPr ctrlPr"
_EQUATION_SETTINGS = frozenset({"type", "chr", "begChr", "endChr", "sepChr", "pos"})
_EQUATION_PARTS = _EQUATION_SETTINGS.union(_STRUCTURES.split(), _WITHIN_STRUCTURES.split())
_SAME_EDGE = 20  # a point, in RTF's unit


class _RtfCell(Mutable):
    right_edge: int = 0
    continues: bool = False


class _Flow(Mutable):
    """The body, a footnote, or a list item's number."""

    blocks: list[str] = []
    parts: list[str] = []
    in_table: bool = False
    texts: list[str] = []
    cells: list[_RtfCell] = msgspec.field(default_factory=lambda: [_RtfCell()])
    """The row's cells, and one more, which is being defined."""
    rows: list[tuple[list[str], list[_RtfCell]]] = []

    def take(self) -> str:
        text, self.parts = "".join(self.parts), []
        return text

    def end_paragraph(self) -> None:
        if self.in_table:
            self.parts.append(" ")
            return
        self._end_table()
        self.blocks.append(self.take().strip("\n"))

    def set_table(self, word: str, number: int) -> None:
        if word in ("intbl", "pard"):
            self.in_table = word == "intbl"
        elif word == "trowd":
            self.cells = [_RtfCell()]
        elif word == "clvmrg":
            self.cells[-1].continues = True
        elif word == "cellx":
            self.cells[-1].right_edge = number
            self.cells.append(_RtfCell())
        elif word == "cell":
            self.texts.append(self.take())
        elif word == "row":
            self.rows.append((self.texts, self.cells[: min(len(self.texts), len(self.cells) - 1)]))
            self.texts, self.in_table = [], False

    def text(self, separator: str) -> str:
        self.in_table = False
        self.parts[:0] = [f"{text}\t" for text in self.texts]  # of a row that was never ended
        self.end_paragraph()
        return separator.join(filter(str.strip, self.blocks))

    def _end_table(self) -> None:
        """A cell that spans columns is only wider than the others, so columns are told by their edges."""
        edges = sorted({cell.right_edge for _, cells in self.rows for cell in cells})
        edges = [edge for at, edge in enumerate(edges) if not at or edge - edges[at - 1] > _SAME_EDGE]
        is_even = len({len(texts) for texts, _ in self.rows}) == 1
        grid, lines = Grid(), []
        for texts, cells in self.rows:
            column = 0
            for at, text in enumerate(texts):
                cell = cells[at] if at < len(cells) else _RtfCell()
                span = 1 if is_even else max(1, bisect_right(edges, cell.right_edge) - column)
                grid.add(text, span, continues=cell.continues)
                column += span
            lines.append(grid.end_row())
        self.blocks.append("\n".join(filter(str.strip, lines)))
        self.rows = []


class _Group(Mutable):
    flow: _Flow
    role: str = ""
    """The word that gave this group a flow or an equation of its own."""
    is_unseen: bool = False
    is_deleted: bool = False
    in_fonts: bool = False
    style: Style = Style.PLAIN
    font: int | None = None
    substitutes: int = 1
    """How many characters follow a Unicode one, for readers that cannot show it."""
    equation: Element | None = None


def rtf_text(data: bytes, name: str) -> str:
    data = data.removeprefix(codecs.BOM_UTF8).lstrip()
    if not data.startswith(b"{\\rtf"):
        raise ArgumentError(f"{name} is not an .rtf file. Give it the right suffix.")
    text = _Parser().read(data, name)
    # Characters past U+FFFF are written as two halves.
    return written_out(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))


class _Parser:
    def __init__(self) -> None:
        self._group = _Group(_Flow())
        self._outer: list[_Group] = []
        self._notes = Notes()
        self._encoding = "cp1252"
        self._fonts: dict[int | None, str] = {}
        self._default_font: int | None = None
        self._bytes = bytearray()
        self._to_skip = 0
        self._is_optional = False

    def read(self, data: bytes, name: str) -> str:
        position = 0
        while token := _TOKEN.search(data, position):
            position, sign = token.end(), token["sign"]
            if token["text"] or token["byte"] or sign in (b"\\", b"{", b"}"):
                text = token["text"] or sign or bytes.fromhex(token["byte"].decode())
                self._bytes += text[self._to_skip :]
                self._to_skip = max(0, self._to_skip - len(text))
                continue
            self._flush()
            self._to_skip = 0
            if token["brace"] == b"{":
                self._outer.append(self._group)
                self._group = self._group.but(role="")
            elif token["brace"]:
                self._end_group()
                if not self._outer:
                    return self._notes.after(self._group.flow.text("\n\n"))
            elif token["word"] == b"bin":
                position += max(0, int(token["number"] or 0))
            else:
                number = int(token["number"]) if token["number"] else None
                self._control((token["word"] or sign).decode("latin-1"), number)
        raise ArgumentError(f"{name} is damaged: it seems to be cut short.")

    def _flush(self) -> None:
        data, group = bytes(self._bytes), self._group
        self._bytes.clear()
        if not data or group.is_unseen:
            return
        encoding = self._fonts.get(self._default_font if group.font is None else group.font, self._encoding)
        if group.in_fonts:
            if data.strip().startswith(b"Symbol"):
                self._fonts[group.font] = _SYMBOL_FONT
        elif encoding == _SYMBOL_FONT:
            self._write("".join(map(symbol, data)))
        elif encoding != _PICTURE_FONT:
            self._write(data.decode(encoding, "replace"))

    def _write(self, text: str) -> None:
        group = self._group
        if group.is_deleted or group.in_fonts:
            return
        if group.equation is None:
            group.flow.parts.append(text if text.isspace() else marked(text, group.style))
        elif group.equation.tag in _EQUATION_SETTINGS:
            group.equation.set("val", text.strip())
        else:
            SubElement(group.equation, "t").text = text

    def _end_group(self) -> None:
        ended, self._group = self._group, self._outer.pop()
        parts = self._group.flow.parts
        if ended.role == "footnote" and not ended.is_deleted:
            parts.append(self._notes.add(ended.flow.text("\n")))
        elif ended.role == "listtext":
            label = ended.flow.take().strip()
            if len(label) > 1 or label.isdigit():  # and not a bullet
                parts.append(f"{label} ")
        elif ended.role == "equation" and ended.equation is not None:
            parts.append(office_equation(ended.equation))

    def _control(self, word: str, number: int | None) -> None:
        group, is_optional, self._is_optional = self._group, self._is_optional, word == "*"
        if group.is_unseen:
            return
        if word in _UNSEEN or (is_optional and word not in _KNOWN_OPTIONAL):
            group.is_unseen = True
        elif word in _CHARACTERS:
            self._write(_CHARACTERS[word])
        elif word == "u" and number is not None:
            code = number % 0x10000
            self._write(symbol(code) if 0xF000 <= code <= 0xF0FF else chr(code))
            self._to_skip = group.substitutes
        elif word in _PARAGRAPH_ENDS:
            group.flow.end_paragraph()
        elif word in ("footnote", "listtext", "pntext"):
            group.flow, group.style = _Flow(), Style.PLAIN
            group.role = "footnote" if word == "footnote" else "listtext"
        elif word == "moMath" and group.equation is None:
            group.equation, group.role = Element("oMath"), "equation"
        elif group.equation is not None and word[0] == "m" and word[1:] in _EQUATION_PARTS:
            if group.role != "equation":
                group.equation = SubElement(group.equation, word[1:])
        else:
            self._set_format(word, number)
            group.flow.set_table(word, number or 0)

    def _set_format(self, word: str, number: int | None) -> None:
        group = self._group
        if word in _STYLES:
            if number != 0:
                group.style = _STYLES[word]
            elif group.style is _STYLES[word]:
                group.style = Style.PLAIN
        elif word == "plain":
            group.style, group.font, group.is_deleted = Style.PLAIN, None, False
        elif word == "deleted":
            group.is_deleted = number != 0
        elif word == "uc":
            group.substitutes = max(0, number or 0)
        elif word == "f":
            group.font = number
        elif word == "deff":
            self._default_font = number
        elif word == "fonttbl":
            group.in_fonts = True
        elif word == "ansicpg":
            self._encoding = _encoding(number, self._encoding)
        elif word == "mac":
            self._encoding = "mac_roman"
        elif word == "fcharset" and number == 2:
            self._fonts[group.font] = _PICTURE_FONT
        elif word == "fcharset" and number in _CODE_PAGES:
            self._fonts[group.font] = _encoding(_CODE_PAGES[number], self._encoding)


def _encoding(code_page: int | None, default: str) -> str:
    try:
        return "mac_roman" if code_page == 10000 else codecs.lookup(f"cp{code_page}").name
    except LookupError:
        return default
