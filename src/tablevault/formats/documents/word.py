"""The text of a .docx file: its paragraphs and tables, with tracked changes accepted."""

import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from tablevault.formats.documents import layout
from tablevault.formats.documents.equations import office_equation
from tablevault.formats.documents.layout import Grid, Notes, Style, marked, numeral, symbol, written_out
from tablevault.formats.packages import MAX_DEPTH, Package, attribute, opened, setting, whole_number
from tablevault.values.records import Mutable

_NUMERALS = {"lowerLetter": "a", "upperLetter": "A", "lowerRoman": "i", "upperRoman": "I"}
_POSITIONS = {"superscript": Style.RAISED, "subscript": Style.LOWERED}
_LEVELS = 9
_PLACEHOLDER = re.compile(r"%([1-9])")
_MAIN_PART = re.compile(r"word/document[0-9]*\.xml")
_CHARACTERS = {"tab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
# Deleted text, and the second copy of a text box.
_UNSEEN = frozenset({"del", "moveFrom", "Fallback"})
_SEPARATORS = {"p": "", "tc": " ", "tr": "\t", "tbl": "\n"}
_NOTE_KINDS = ("footnote", "endnote")
# These elements are small, and are gathered into a tree before they are looked at.
_GATHERED = frozenset({"pPr", "rPr", "trPr", "tcPr", "oMath", "sym", "footnoteReference", "endnoteReference"})
_NoteTexts = dict[tuple[str, str | None], str]  # by the kind and id of each note
_HEXADECIMAL = re.compile(r"[0-9A-Fa-f]{1,4}")


def word_text(data: bytes, name: str) -> str:
    """Paragraphs are separated by an empty line; a table has a line per row and a tab between cells."""
    with opened(data, name, ".docx") as package:
        if (part := min(filter(_MAIN_PART.fullmatch, package.archive.namelist()), default=None)) is None:
            raise ValueError("it has no document part")
        linked = {link.kind: link.part for link in package.links(part).values()}
        styles = _WordStyles(package.optional_tree(linked.get("styles", "word/styles.xml")))
        lists = _Numbering(package.optional_tree(linked.get("numbering", "word/numbering.xml")), styles)
        note_texts: _NoteTexts = {}
        for kind in _NOTE_KINDS:
            if package.has(notes := linked.get(f"{kind}s", f"word/{kind}s.xml")):
                _WordBody(styles, lists, note_texts).read(package, notes)
        return written_out(_WordBody(styles, lists, note_texts).read(package, part))


class _WordStyles:
    def __init__(self, root: Element) -> None:
        self._styles = {attribute(style, "styleId"): style for style in root.findall("style")}

    def inherited(self, name: str | None, path: str) -> str | None:
        return next((value for style in self.chain(name) if (value := setting(style, path))), None)

    def of_run(self, properties: Element) -> Style:
        position = setting(properties, "vertAlign")
        if position is None and (style := setting(properties, "rStyle")):
            position = self.inherited(style, "rPr/vertAlign")
        if position in _POSITIONS:
            return _POSITIONS[position]
        is_struck = _is_on(properties.find("strike")) or _is_on(properties.find("dstrike"))
        return Style.STRUCK if is_struck else Style.PLAIN

    def chain(self, name: str | None) -> Iterator[Element]:
        """A style, and those that it is based on."""
        for _ in range(MAX_DEPTH):  # styles may be based on each other in a circle
            if name is None or (style := self._styles.get(name)) is None:
                return
            yield style
            name = setting(style, "basedOn")


def _is_on(switch: Element | None) -> bool:
    return switch is not None and attribute(switch, "val") not in ("0", "false", "off")


class _WordList(Mutable):
    levels: dict[int, Element]
    counts: dict[int, int]
    """Each level's last number. Lists with one definition share it, and so go on from each other."""
    restarts: dict[int, int]
    """The numbers that this list starts from, until it has used them."""

    def start(self, level: int) -> int:
        return whole_number(setting(self.levels.get(level), "start"), 0)

    def next_label(self, level: int) -> str:
        """Count one more paragraph at this level, and give its number."""
        counts, own = self.counts, self.levels[level]
        for above in range(level):
            if above not in counts:
                counts[above] = self.restarts.pop(above, self.start(above))
        counts[level] = self.restarts.pop(level, counts[level] + 1 if level in counts else self.start(level))
        for below in range(level + 1, _LEVELS):
            if level < whole_number(setting(self.levels.get(below), "lvlRestart"), below):
                counts.pop(below, None)
        pattern = "" if setting(own, "numFmt") == "bullet" else setting(own, "lvlText") or ""
        return _PLACEHOLDER.sub(lambda match: self._numeral(int(match[1]) - 1, own), pattern).strip()

    def _numeral(self, level: int, shown_in: Element) -> str:
        kind, number = setting(self.levels.get(level), "numFmt"), self.counts.get(level, self.start(level))
        if kind in ("none", "bullet"):
            return ""
        if not kind or _is_on(shown_in.find("isLgl")) or not 0 < number <= layout.LARGEST_SPELLED:
            return str(number)
        if kind == "decimalZero":
            return f"{number:02}"
        if kind == "ordinal":
            ending = "th" if 10 < number % 100 < 14 else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
            return f"{number}{ending}"
        return numeral(number, _NUMERALS.get(kind, "1"), repeats_letters=True)


class _Numbering:
    """Counts the numbered paragraphs, in the order of the document."""

    def __init__(self, root: Element, styles: _WordStyles) -> None:
        self._styles = styles
        definitions = {attribute(each, "abstractNumId"): each for each in root.findall("abstractNum")}
        by_style = {setting(each, "styleLink"): key for key, each in definitions.items()}
        counts: dict[str | None, dict[int, int]] = {}
        self._lists: dict[str | None, _WordList] = {}
        for each in root.findall("num"):
            key = setting(each, "abstractNumId")
            if link := setting(definitions.get(key), "numStyleLink"):
                key = by_style.get(link, key)
            levels = [*definitions.get(key, each).findall("lvl"), *each.findall("lvlOverride/lvl")]
            starts = ((_level_of(e), setting(e, "startOverride")) for e in each.findall("lvlOverride"))
            restarts = {level: whole_number(start, 1) for level, start in starts if start}
            by_level = {_level_of(level): level for level in levels}
            self._lists[attribute(each, "numId")] = _WordList(by_level, counts.setdefault(key, {}), restarts)

    def next_label(self, properties: Element) -> str:
        """The number of the paragraph with these properties, such as `1.2`. A bullet has none."""
        style = setting(properties, "pStyle")
        key = setting(properties, "numPr/numId") or self._styles.inherited(style, "pPr/numPr/numId")
        is_deleted = properties.find("rPr/del") is not None or properties.find("rPr/moveFrom") is not None
        if key is None or is_deleted or (found := self._lists.get(key)) is None:
            return ""
        if given := setting(properties, "numPr/ilvl"):
            level = whole_number(given, 0)
        else:
            linked = {setting(each, "pStyle"): level for level, each in found.levels.items()}
            names = (attribute(each, "styleId") for each in self._styles.chain(style))
            level = next((linked[name] for name in names if name in linked), 0)
            level = whole_number(self._styles.inherited(style, "pPr/numPr/ilvl"), level)
        return found.next_label(level) if level in found.levels and 0 <= level < _LEVELS else ""


def _level_of(element: Element) -> int:
    return whole_number(attribute(element, "ilvl"), 0)


def _refuse_doctype(*_: object) -> None:
    raise ValueError("it has a DOCTYPE, which Word never writes and whose entities can expand without bound")


class _WordBlock(Mutable):
    """The body, or an open paragraph, cell, row or table."""

    tag: str
    grid: Grid
    parts: list[str] = []
    label: str = ""
    cell_properties: Element | None = None


class _WordBody:
    """Collects XML events, as a tree of a whole document would take much memory."""

    def __init__(self, styles: _WordStyles, lists: _Numbering, note_texts: _NoteTexts) -> None:
        """Reading a part that holds notes fills `note_texts`."""
        self._open = [_WordBlock("body", Grid())]
        self._unseen = self._too_deep = 0
        self._in_text = False
        self._styles, self._lists, self._note_texts = styles, lists, note_texts
        self._notes = Notes()
        self._note_id: str | None = None
        self._style = Style.PLAIN
        self._tree = TreeBuilder()
        self._tree_depth = 0

    def read(self, package: Package, part: str) -> str:
        parser = expat.ParserCreate(namespace_separator="}")
        parser.buffer_text = True
        parser.StartElementHandler = self.start
        parser.EndElementHandler = self.end
        parser.CharacterDataHandler = self.characters
        parser.StartDoctypeDeclHandler = _refuse_doctype
        with package.archive.open(package.member(part)) as stream:
            try:
                parser.ParseFile(stream)
            except LookupError as error:
                if type(error) is not LookupError:
                    raise
                raise ValueError(str(error)) from None  # it declares an unknown encoding
        return self._notes.after("\n\n".join(self._open[0].parts))

    def start(self, element: str, attributes: dict[str, str]) -> None:
        tag = element.rpartition("}")[2]
        if self._tree_depth or (tag in _GATHERED and not self._unseen):
            self._tree_depth += 1
            self._tree.start(tag, attributes)
            return
        if self._unseen or tag in _UNSEEN:
            self._unseen += 1
        elif tag == "r":
            self._style = Style.PLAIN
        elif tag in _NOTE_KINDS:
            self._note_id = attribute(Element(tag, attributes), "id")
        elif tag in _SEPARATORS and len(self._open) > MAX_DEPTH:
            self._too_deep += 1
            self._write("\n")
        elif tag in _SEPARATORS:
            self._open.append(_WordBlock(tag, Grid() if tag == "tbl" else self._open[-1].grid))
        elif tag in _CHARACTERS:
            self._write(_CHARACTERS[tag])
        self._in_text = tag == "t" and not self._unseen

    def characters(self, text: str) -> None:
        if self._tree_depth:
            self._tree.data(text)
        elif self._in_text:
            self._write(text)

    def end(self, element: str) -> None:
        tag = element.rpartition("}")[2]
        if self._tree_depth:
            self._tree_depth -= 1
            gathered = self._tree.end(tag)
            if not self._tree_depth:
                self._tree = TreeBuilder()
                self._apply(gathered)
            return
        self._in_text = False
        if self._unseen:
            self._unseen -= 1
        elif tag in _NOTE_KINDS and len(self._open) == 1:
            self._note_texts[tag, self._note_id] = "\n".join(self._open[0].parts)
            self._open[0].parts.clear()
        elif tag in _SEPARATORS and self._too_deep:
            self._too_deep -= 1
            self._write("\n")
        elif tag in _SEPARATORS:
            self._finish(self._open.pop(), self._open[-1])

    def _write(self, text: str) -> None:
        self._open[-1].parts.append(text if text.isspace() else marked(text, self._style))

    def _finish(self, block: _WordBlock, parent: _WordBlock) -> None:
        text, cell = _SEPARATORS[block.tag].join(block.parts), block.cell_properties
        if block.tag == "tc":
            merge = None if cell is None else cell.find("vMerge")
            continues = merge is not None and attribute(merge, "val") != "restart"
            block.grid.add(text, whole_number(setting(cell, "gridSpan"), 1), continues=continues)
            parent.parts.append(" ".join(text.split()))
            return
        if block.tag == "tr":
            text = block.grid.end_row()
        elif block.tag == "p" and block.label and (text.strip() or parent.tag == "tc"):
            text = f"{block.label} {text.lstrip()}"  # a table often numbers its rows by empty paragraphs
        if text.strip():  # a paragraph within a paragraph is a text box
            parent.parts.append(f"\n{text}\n" if parent.tag == "p" else text.strip("\n"))

    def _apply(self, element: Element) -> None:
        """Act on one of the `_GATHERED` elements."""
        tag, block = element.tag, self._open[-1]
        if tag == "pPr":
            block.label = self._lists.next_label(element)
        elif tag == "rPr":
            self._style = self._styles.of_run(element)
        elif tag == "trPr":
            block.grid.skip(whole_number(setting(element, "gridBefore"), 0))
        elif tag == "tcPr":
            block.cell_properties = element
        elif tag == "oMath":
            block.parts.append(office_equation(element))
        elif tag == "sym":
            code = attribute(element, "char") or ""
            if attribute(element, "font") == "Symbol" and _HEXADECIMAL.fullmatch(code):
                self._write(symbol(int(code, 16)))
        elif (note := (tag.removesuffix("Reference"), attribute(element, "id"))) in self._note_texts:
            block.parts.append(self._notes.add(self._note_texts[note], is_endnote=tag == "endnoteReference"))
