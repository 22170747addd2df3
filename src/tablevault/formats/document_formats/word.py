"""The text of a .docx file: its paragraphs and tables, with tracked changes accepted."""

import posixpath
import re
from collections.abc import Callable
from typing import Any
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from tablevault.formats.document_formats.equations import office_equation
from tablevault.formats.document_formats.inline import Style, marked, written_out
from tablevault.formats.document_formats.numbering import Notes, whole_number
from tablevault.formats.document_formats.packages import MAX_DEPTH, Package, attribute, opened, setting
from tablevault.formats.document_formats.spans import Grid
from tablevault.formats.document_formats.symbols import symbol
from tablevault.formats.document_formats.word_styles import Lists, Styles

_MAIN_PART = re.compile(r"word/document[0-9]*\.xml")
_CHARACTERS = {"tab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
# Deleted text, tab stops among a paragraph's properties, and the second copy of a text box.
_UNSEEN = frozenset({"del", "moveFrom", "pPr", "Fallback"})
_SEPARATORS = {"p": "", "tc": " ", "tr": "\t", "tbl": "\n"}
_NOTE_KINDS = ("footnote", "endnote")
_HEXADECIMAL = re.compile(r"[0-9A-Fa-f]{1,4}")


def word_text(data: bytes, name: str, reader: int) -> str:
    """Paragraphs are separated by an empty line; a table has a line per row and a tab between cells."""
    with opened(data, name, ".docx") as package:
        part = min(filter(_MAIN_PART.fullmatch, package.archive.namelist()), default=None)
        if part is None:
            raise ValueError("it has no document part")
        if reader == 1:
            return _parse(package, part, _Body()).text()
        linked = {link.kind: link.part for link in package.links(part).values()}

        def part_of(kind: str) -> str:
            return linked.get(kind, posixpath.join("word", f"{kind}.xml"))

        styles = Styles(package.optional_tree(part_of("styles")))
        lists = Lists(package.optional_tree(part_of("numbering")), styles)
        note_texts: dict[tuple[str, str | None], str] = {}
        for kind in _NOTE_KINDS:
            if package.has(part_of(f"{kind}s")):
                _parse(package, part_of(f"{kind}s"), _FullBody(styles, lists, note_texts))
        return written_out(_parse(package, part, _FullBody(styles, lists, note_texts)).text())


def _parse(package: Package, part: str, body: "_Body") -> "_Body":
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


class _Body:
    """Reader 1. Collects XML events. Each open paragraph, cell, row and table has a list of parts."""

    def __init__(self) -> None:
        self._open: list[tuple[str, list[str]]] = [("body", [])]
        self._unseen = 0
        self._too_deep = 0
        self._in_text = False

    def text(self) -> str:
        return "\n\n".join(self._open[0][1])

    def start(self, element: str, attributes: dict[str, str]) -> None:
        tag = element.rpartition("}")[2]
        if self._unseen or tag in _UNSEEN:
            self._unseen += 1
        elif tag in _SEPARATORS and len(self._open) > MAX_DEPTH:
            self._too_deep += 1
            self._write("\n")
        elif tag in _SEPARATORS:
            self._begin(tag)
        elif tag in _CHARACTERS:
            self._write(_CHARACTERS[tag])
        self._in_text = tag == "t" and not self._unseen

    def characters(self, text: str) -> None:
        if self._in_text:
            self._write(text)

    def end(self, element: str) -> None:
        tag = element.rpartition("}")[2]
        self._in_text = False
        if self._unseen:
            self._unseen -= 1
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
        self._open[-1][1].append(text)

    def _begin(self, tag: str) -> None:
        self._open.append((tag, []))

    def _finish(self, tag: str, parts: list[str]) -> str:
        return _SEPARATORS[tag].join(parts)


class _FullBody(_Body):
    """Reader 2. Adds numbering, notes, equations, raised text, symbols and cells that span."""

    def __init__(self, styles: Styles, lists: Lists, note_texts: dict[tuple[str, str | None], str]) -> None:
        """Reading a part that holds notes fills `note_texts`, by their kind and id."""
        super().__init__()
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
        return self._notes.after(super().text())

    def start(self, element: str, attributes: dict[str, str]) -> None:
        tag = element.rpartition("}")[2]
        if self._tree_depth or (tag in self._gathered and not self._unseen):
            self._tree_depth += 1
            self._tree.start(tag, attributes)
            return
        if tag == "r":
            self._style = Style.PLAIN
        elif tag in _NOTE_KINDS:
            self._note_id = attribute(Element(tag, attributes), "id")
        super().start(element, attributes)

    def characters(self, text: str) -> None:
        if self._tree_depth:
            self._tree.data(text)
        else:
            super().characters(text)

    def end(self, element: str) -> None:
        tag = element.rpartition("}")[2]
        if self._tree_depth:
            self._tree_depth -= 1
            gathered = self._tree.end(tag)
            if not self._tree_depth:
                self._tree = TreeBuilder()
                self._gathered[tag](gathered)
        elif tag in _NOTE_KINDS and len(self._open) == 1 and not self._unseen:
            self._note_texts[tag, self._note_id] = "\n".join(self._open[0][1])
            self._open[0][1].clear()
        else:
            super().end(element)

    def _write(self, text: str) -> None:
        super()._write(text if text.isspace() else marked(text, self._style))

    def _begin(self, tag: str) -> None:
        super()._begin(tag)
        if tag == "tbl":
            self._grids.append(Grid())

    def _finish(self, tag: str, parts: list[str]) -> str:
        depth, text = len(self._open) + 1, super()._finish(tag, parts)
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
