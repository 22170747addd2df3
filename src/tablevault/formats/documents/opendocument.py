"""The text of an .odt file, laid out as that of a .docx file is."""

import re
from collections.abc import Iterable, Iterator
from xml.etree.ElementTree import Element

from tablevault.errors import ArgumentError
from tablevault.formats.documents.equations import mathml_equation
from tablevault.formats.documents.layout import MAX_SPAN, Grid, Notes, Style, marked, numeral, written_out
from tablevault.formats.packages import MAX_DEPTH, Package, attribute, beside, opened, whole_number

# Deleted text, comments, descriptions of pictures, and copies of what is worked out here.
_UNSEEN = frozenset({"tracked-changes", "annotation", "title", "desc", "binary-data", "number", "forms"})
_CHARACTERS = {"tab": "\t", "line-break": "\n"}
_ROW_GROUPS = frozenset({"table-header-rows", "table-rows", "table-row-group"})
_SPACES = re.compile(r"[ \t\r\n]+")
_RISE = re.compile(r"(-?)0*[1-9]")
_LEVELS = 10


def opendocument_text(data: bytes, name: str) -> str:
    with opened(data, name, ".odt") as package:
        if package.optional_tree("META-INF/manifest.xml").find(".//encryption-data") is not None:
            raise ArgumentError(f"{name} is encrypted. Save a copy without the password.")
        content = package.tree("content.xml")
        if (body := content.find("body")) is None:
            raise ValueError("it has no body")
        document = _OpenDocumentBody(package, [package.optional_tree("styles.xml"), content])
        return written_out(document.notes.after("\n\n".join(document.blocks(body, 0))))


class _Counter:
    """The numbers of one list, or of the headings."""

    def __init__(self, levels: Iterable[Element]) -> None:
        self._levels = {whole_number(attribute(each, "level"), 1): each for each in levels}
        self.counts: dict[int, int] = {}

    def next_label(self, level: int, start: str | None) -> str:
        level = min(max(level, 1), _LEVELS)
        following = self.counts[level] + 1 if level in self.counts else self._start(level)
        self.counts = {above: self.counts.get(above, self._start(above)) for above in range(1, level)}
        self.counts[level] = whole_number(start, following)
        own = self._levels.get(level)
        if not attribute(own, "num-format"):
            return ""
        first = max(1, level + 1 - whole_number(attribute(own, "display-levels"), 1))
        examples = {at: attribute(self._levels.get(at), "num-format") for at in range(first, level + 1)}
        numbers = [numeral(self.counts[at], example) for at, example in examples.items() if example]
        prefix, suffix = attribute(own, "num-prefix") or "", attribute(own, "num-suffix") or ""
        return (prefix + ".".join(numbers) + suffix).strip() + " "

    def _start(self, level: int) -> int:
        return whole_number(attribute(self._levels.get(level), "start-value"), 1)


class _OpenDocumentBody:
    def __init__(self, package: Package, roots: list[Element]) -> None:
        def named(tag: str) -> dict[str | None, Element]:
            return {attribute(each, "name"): each for root in roots for each in root.iter(tag)}

        self._package = package
        self._styles, self._list_styles = named("style"), named("list-style")
        self._headings = _Counter(next(iter(named("outline-style").values()), ()))
        self._last_of_style: dict[str | None, _Counter] = {}
        self._lists_by_id: dict[str | None, _Counter] = {}
        self._label: str | None = None
        """For the next paragraph, if it starts an item of a list."""
        self.notes = Notes()

    def blocks(self, parent: Element, depth: int, within: tuple[_Counter, int] | None = None) -> list[str]:
        """`within` is the list that holds `parent`, and its level."""
        if depth > MAX_DEPTH:
            return list(filter(str.strip, parent.itertext()))
        blocks = []
        for element in parent:
            if element.tag in ("p", "h"):
                blocks.append(self._paragraph(element, depth + 1))
            elif element.tag == "list":
                blocks += self._list(element, depth + 1, within)
            elif element.tag == "table":
                blocks.append(self._table(element, depth + 1))
            elif element.tag not in _UNSEEN:
                blocks += self.blocks(element, depth + 1)
        return list(filter(str.strip, blocks))

    def _paragraph(self, element: Element, depth: int) -> str:
        label, self._label = self._label, None
        if label is None and element.tag == "h" and attribute(element, "is-list-header") != "true":
            level = whole_number(attribute(element, "outline-level"), 1)
            label = self._headings.next_label(level, attribute(element, "start-value"))
        text = "".join(self._inline(element, Style.PLAIN, depth)).strip(" \n")
        return (label or "") + text if text else ""

    def _list(self, element: Element, depth: int, within: tuple[_Counter, int] | None) -> list[str]:
        counter, level = (within[0], within[1] + 1) if within else (self._counter(element), 1)
        blocks = []
        for item in element:
            # An item that holds only a deeper list has no number of its own.
            is_numbered = item.tag == "list-item" and len(item) and item[0].tag != "list"
            self._label = counter.next_label(level, attribute(item, "start-value")) if is_numbered else ""
            blocks += self.blocks(item, depth + 1, (counter, level))
        self._label = None
        return blocks

    def _counter(self, element: Element) -> _Counter:
        style = attribute(element, "style-name")
        counter = self._lists_by_id.get(attribute(element, "continue-list") or "")
        if counter is None and attribute(element, "continue-numbering") == "true":
            counter = self._last_of_style.get(style)
        counter = counter or _Counter(self._list_styles.get(style, ()))
        self._last_of_style[style] = self._lists_by_id[attribute(element, "id")] = counter
        return counter

    def _table(self, table: Element, depth: int) -> str:
        grid, lines, last_rows = Grid(), [], dict[int, int]()
        for number, row in enumerate(_rows(table)):
            cells = [cell for cell in row for _ in range(_times(cell, "number-columns-repeated"))]
            for column, cell in enumerate(cells):
                if cell.tag == "covered-table-cell":
                    grid.add("", continues=last_rows.get(column, -1) >= number)
                else:
                    last_rows[column] = number + whole_number(attribute(cell, "number-rows-spanned"), 1) - 1
                    grid.add(" ".join(self.blocks(cell, depth + 1)))
            lines += [grid.end_row()] * _times(row, "number-rows-repeated")
        return "\n".join(filter(str.strip, lines))

    def _inline(self, parent: Element, style: Style, depth: int) -> Iterator[str]:
        if depth > MAX_DEPTH:
            yield " ".join(parent.itertext())
            return
        yield marked(_SPACES.sub(" ", parent.text or ""), style)
        for element in parent:
            if element.tag in _CHARACTERS:
                yield _CHARACTERS[element.tag]
            elif element.tag == "s":
                yield " " * _times(element, "c")
            elif element.tag == "note":
                bodies = element.findall("note-body")
                text = "\n".join(block for body in bodies for block in self.blocks(body, depth + 1))
                yield self.notes.add(text, label=element.findtext("note-citation", "").strip())
            elif element.tag == "object":
                yield self._equation(element)
            elif element.tag in ("text-box", "custom-shape"):
                yield "\n".join(["", *self.blocks(element, depth + 1), ""])
            elif element.tag not in _UNSEEN:
                yield from self._inline(element, self._style(element, style), depth + 1)
            yield marked(_SPACES.sub(" ", element.tail or ""), style)

    def _style(self, span: Element, outer: Style) -> Style:
        name = attribute(span, "style-name")
        for _ in range(MAX_DEPTH):  # styles may be based on each other in a circle
            if name is None or (style := self._styles.get(name)) is None:
                break
            properties = style.find("text-properties")
            position = attribute(properties, "text-position") or ""
            if position.startswith("su"):
                return Style.RAISED if position.startswith("super") else Style.LOWERED
            if rise := _RISE.match(position):
                return Style.LOWERED if rise[1] else Style.RAISED
            if attribute(properties, "text-line-through-style") not in (None, "none"):
                return Style.STRUCK
            name = attribute(style, "parent-style-name")
        return outer

    def _equation(self, embedded: Element) -> str:
        root = embedded.find("math")
        if root is None and (address := attribute(embedded, "href")):
            root = self._package.optional_tree(beside("", f"{address}/content.xml"))
        return mathml_equation(root) if root is not None and root.tag == "math" else ""


def _rows(table: Element) -> Iterator[Element]:
    waiting = list(reversed(table))
    while waiting:
        if (element := waiting.pop()).tag == "table-row":
            yield element
        elif element.tag in _ROW_GROUPS:
            waiting += reversed(element)


def _times(element: Element, name: str) -> int:
    return min(max(whole_number(attribute(element, name), 1), 1), MAX_SPAN)
