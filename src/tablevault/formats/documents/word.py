"""The text of a .docx file: its paragraphs and tables, with tracked changes accepted."""

import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from tablevault.formats.documents.equations import office_equation
from tablevault.formats.documents.layout import (
    Grid,
    Notes,
    Numerals,
    Style,
    marked,
    numeral,
    symbol,
    written_out,
)
from tablevault.formats.packages import MAX_DEPTH, Package, attribute, opened, setting, whole_number

_NUMERALS = {
    "decimalZero": Numerals.TWO_DIGITS,
    "ordinal": Numerals.ORDINAL,
    "lowerLetter": Numerals.LOWER_LETTER,
    "upperLetter": Numerals.UPPER_LETTER,
    "lowerRoman": Numerals.LOWER_ROMAN,
    "upperRoman": Numerals.UPPER_ROMAN,
}
_POSITIONS = {"superscript": Style.RAISED, "subscript": Style.LOWERED}
_LEVELS = 9
_PLACEHOLDER = re.compile(r"%([1-9])")
_MAIN_PART = re.compile(r"word/document[0-9]*\.xml")
_CHARACTERS = {"tab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
# Deleted text, and the second copy of a text box.
_UNSEEN = frozenset({"del", "moveFrom", "Fallback"})
_SEPARATORS = {"p": "", "tc": " ", "tr": "\t", "tbl": "\n"}
_NOTE_KINDS = ("footnote", "endnote")
_HEXADECIMAL = re.compile(r"[0-9A-Fa-f]{1,4}")


def word_text(data: bytes, name: str) -> str:
    """Paragraphs are separated by an empty line; a table has a line per row and a tab between cells."""
    with opened(data, name, ".docx") as package:
        part = min(filter(_MAIN_PART.fullmatch, package.archive.namelist()), default=None)
        if part is None:
            raise ValueError("it has no document part")
        linked = {link.kind: link.part for link in package.links(part).values()}

        def part_of(kind: str) -> str:
            return linked.get(kind, posixpath.join("word", f"{kind}.xml"))

        styles = _WordStyles(package.optional_tree(part_of("styles")))
        lists = _Numbering(package.optional_tree(part_of("numbering")), styles)
        note_texts: dict[tuple[str, str | None], str] = {}
        for kind in _NOTE_KINDS:
            if package.has(part_of(f"{kind}s")):
                _parse(package, part_of(f"{kind}s"), _WordBody(styles, lists, note_texts))
        return written_out(_parse(package, part, _WordBody(styles, lists, note_texts)).text())


class _WordStyles:
    def __init__(self, root: Element) -> None:
        self._styles = {attribute(style, "styleId"): style for style in root.findall("style")}

    def inherited(self, name: str | None, path: str) -> str | None:
        return next((value for style in self._chain(name) if (value := setting(style, path))), None)

    def names(self, name: str | None) -> list[str | None]:
        """A style, and those that it is based on."""
        return [attribute(style, "styleId") for style in self._chain(name)]

    def of_run(self, properties: Element) -> Style:
        position = setting(properties, "vertAlign")
        if position is None and (style := setting(properties, "rStyle")):
            position = self.inherited(style, "rPr/vertAlign")
        if position in _POSITIONS:
            return _POSITIONS[position]
        is_struck = _is_on(properties.find("strike")) or _is_on(properties.find("dstrike"))
        return Style.STRUCK if is_struck else Style.PLAIN

    def _chain(self, name: str | None) -> Iterator[Element]:
        for _ in range(MAX_DEPTH):  # styles may be based on each other in a circle
            if name is None or (style := self._styles.get(name)) is None:
                return
            yield style
            name = setting(style, "basedOn")


def _is_on(switch: Element | None) -> bool:
    return switch is not None and attribute(switch, "val") not in ("0", "false", "off")


@dataclass
class _WordList:
    levels: dict[int, Element]
    counts: dict[int, int]
    """Each level's last number. Lists with one definition share it, and so go on from each other."""
    restarts: dict[int, int]
    """The numbers that this list starts from, until it has used them."""

    def start(self, level: int) -> int:
        return whole_number(setting(self.levels.get(level), "start"), 0)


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
            self._lists[attribute(each, "numId")] = _WordList(
                {_level_of(level): level for level in levels},
                counts.setdefault(key, {}),
                {
                    _level_of(override): whole_number(start, 1)
                    for override in each.findall("lvlOverride")
                    if (start := setting(override, "startOverride"))
                },
            )

    def next_label(self, properties: Element) -> str:
        """The number of the paragraph with these properties, such as `1.2`. A bullet has none."""
        style = setting(properties, "pStyle")
        key = setting(properties, "numPr/numId") or self._styles.inherited(style, "pPr/numPr/numId")
        is_deleted = properties.find("rPr/del") is not None or properties.find("rPr/moveFrom") is not None
        if key is None or is_deleted or (found := self._lists.get(key)) is None:
            return ""
        level = self._level(found, properties, style)
        if level not in found.levels or not 0 <= level < _LEVELS:
            return ""
        _count(found, level)
        return _label(found, level)

    def _level(self, found: _WordList, properties: Element, style: str | None) -> int:
        if given := setting(properties, "numPr/ilvl"):
            return whole_number(given, 0)
        linked = {setting(each, "pStyle"): level for level, each in found.levels.items()}
        level = next((linked[name] for name in self._styles.names(style) if name in linked), 0)
        return whole_number(self._styles.inherited(style, "pPr/numPr/ilvl"), level)


def _level_of(element: Element) -> int:
    return whole_number(attribute(element, "ilvl"), 0)


def _count(found: _WordList, level: int) -> None:
    counts = found.counts
    for above in range(level):
        if above not in counts:
            counts[above] = found.restarts.pop(above, found.start(above))
    counts[level] = found.restarts.pop(level, counts[level] + 1 if level in counts else found.start(level))
    for below in range(level + 1, _LEVELS):
        if level < whole_number(setting(found.levels.get(below), "lvlRestart"), below):
            counts.pop(below, None)


def _label(found: _WordList, level: int) -> str:
    own = found.levels[level]
    if setting(own, "numFmt") == "bullet":
        return ""

    def number(match: re.Match[str]) -> str:
        shown = int(match[1]) - 1
        name = setting(found.levels.get(shown), "numFmt") or ""
        if name in ("none", "bullet"):
            return ""
        kind = Numerals.DECIMAL if _is_on(own.find("isLgl")) else _NUMERALS.get(name, Numerals.DECIMAL)
        return numeral(found.counts.get(shown, found.start(shown)), kind, repeats_letters=True)

    return _PLACEHOLDER.sub(number, setting(own, "lvlText") or "").strip()


def _parse(package: Package, part: str, body: "_WordBody") -> "_WordBody":
    parser = expat.ParserCreate(namespace_separator="}")
    parser.buffer_text = True
    parser.StartElementHandler = body.start
    parser.EndElementHandler = body.end
    parser.CharacterDataHandler = body.characters
    parser.StartDoctypeDeclHandler = _refuse_doctype
    with package.archive.open(package.member(part)) as stream:
        try:
            parser.ParseFile(stream)
        except LookupError as error:
            if type(error) is not LookupError:
                raise
            raise ValueError(str(error)) from None  # it declares an unknown encoding
    return body


def _refuse_doctype(*_: object) -> None:
    raise ValueError(
        "it has a DOCTYPE, which Word never writes and whose entities could expand without bound"
    )


class _WordBody:
    """Collects XML events. Each open paragraph, cell, row and table has a list of parts."""

    def __init__(
        self, styles: _WordStyles, lists: _Numbering, note_texts: dict[tuple[str, str | None], str]
    ) -> None:
        """Reading a part that holds notes fills `note_texts`, by their kind and id."""
        self._open: list[tuple[str, list[str]]] = [("body", [])]
        self._unseen = self._too_deep = 0
        self._in_text = False
        self._styles, self._lists, self._note_texts = styles, lists, note_texts
        self._notes = Notes()
        self._note_id: str | None = None
        self._style = Style.PLAIN
        self._labels: dict[int, str] = {}
        self._properties: dict[int, Element] = {}
        """Of the open cells. Like `_labels`, which are the open paragraphs', they are kept by depth."""
        self._grids = [Grid()]
        # These elements are small, and are gathered into a tree before they are looked at.
        self._gathered: dict[str, Callable[[Element], Any]] = {
            "pPr": self._number,
            "rPr": self._set_style,
            "trPr": lambda row: self._grids[-1].skip(whole_number(setting(row, "gridBefore"), 0)),
            "tcPr": lambda cell: self._properties.update({len(self._open): cell}),
            "oMath": self._write_equation,
            "sym": self._write_symbol,
            "footnoteReference": lambda mark: self._refer("footnote", mark),
            "endnoteReference": lambda mark: self._refer("endnote", mark),
        }
        self._tree = TreeBuilder()
        self._tree_depth = 0

    def text(self) -> str:
        return self._notes.after("\n\n".join(self._open[0][1]))

    def start(self, element: str, attributes: dict[str, str]) -> None:
        tag = element.rpartition("}")[2]
        if self._tree_depth or (tag in self._gathered and not self._unseen):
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
            self._open.append((tag, []))
            if tag == "tbl":
                self._grids.append(Grid())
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
                self._gathered[tag](gathered)
            return
        self._in_text = False
        if self._unseen:
            self._unseen -= 1
        elif tag in _NOTE_KINDS and len(self._open) == 1:
            self._note_texts[tag, self._note_id] = "\n".join(self._open[0][1])
            self._open[0][1].clear()
        elif tag in _SEPARATORS and self._too_deep:
            self._too_deep -= 1
            self._write("\n")
        elif tag in _SEPARATORS:
            text = self._finish(tag, self._open.pop()[1])
            parent, parts = self._open[-1]
            if tag == "tc":
                parts.append(" ".join(text.split()))
            elif text.strip():
                # A paragraph within a paragraph is a text box.
                parts.append(f"\n{text}\n" if parent == "p" else text.strip("\n"))

    def _write(self, text: str) -> None:
        self._open[-1][1].append(text if text.isspace() else marked(text, self._style))

    def _finish(self, tag: str, parts: list[str]) -> str:
        depth, text = len(self._open) + 1, _SEPARATORS[tag].join(parts)
        label, cell = self._labels.pop(depth, ""), self._properties.pop(depth, None)
        if tag == "tbl":
            self._grids.pop()
        elif tag == "tc":
            merge = None if cell is None else cell.find("vMerge")
            continues = merge is not None and attribute(merge, "val") != "restart"
            self._grids[-1].add(text, whole_number(setting(cell, "gridSpan"), 1), continues=continues)
        elif tag == "tr":
            return self._grids[-1].end_row()
        elif label and (text.strip() or self._open[-1][0] == "tc"):  # a table often numbers its rows so
            return f"{label} {text.lstrip()}"
        return text

    def _number(self, properties: Element) -> None:
        self._labels[len(self._open)] = self._lists.next_label(properties)

    def _set_style(self, properties: Element) -> None:
        self._style = self._styles.of_run(properties)

    def _write_equation(self, equation: Element) -> None:
        self._open[-1][1].append(office_equation(equation))

    def _write_symbol(self, mark: Element) -> None:
        code = attribute(mark, "char") or ""
        if attribute(mark, "font") == "Symbol" and _HEXADECIMAL.fullmatch(code):
            self._write(symbol(int(code, 16)))

    def _refer(self, kind: str, mark: Element) -> None:
        if (text := self._note_texts.get((kind, attribute(mark, "id")))) is not None:
            self._open[-1][1].append(self._notes.add(text, is_endnote=kind == "endnote"))
