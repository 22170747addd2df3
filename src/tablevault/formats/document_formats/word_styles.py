"""What a .docx file's styles and lists say about a paragraph's number and a run's position."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from tablevault.formats.document_formats.inline import Style
from tablevault.formats.document_formats.numbering import Numerals, numeral, whole_number
from tablevault.formats.document_formats.packages import MAX_DEPTH, attribute, setting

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


class Styles:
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
        is_struck = is_on(properties.find("strike")) or is_on(properties.find("dstrike"))
        return Style.STRUCK if is_struck else Style.PLAIN

    def _chain(self, name: str | None) -> Iterator[Element]:
        for _ in range(MAX_DEPTH):  # styles may be based on each other in a circle
            if name is None or (style := self._styles.get(name)) is None:
                return
            yield style
            name = setting(style, "basedOn")


def is_on(switch: Element | None) -> bool:
    return switch is not None and attribute(switch, "val") not in ("0", "false", "off")


@dataclass
class _List:
    levels: dict[int, Element]
    counts: dict[int, int]
    """Each level's last number. Lists with one definition share it, and so go on from each other."""
    restarts: dict[int, int]
    """The numbers that this list starts from, until it has used them."""

    def start(self, level: int) -> int:
        return whole_number(setting(self.levels.get(level), "start"), 0)


class Lists:
    """Counts the numbered paragraphs, in the order of the document."""

    def __init__(self, root: Element, styles: Styles) -> None:
        self._styles = styles
        definitions = {attribute(each, "abstractNumId"): each for each in root.findall("abstractNum")}
        by_style = {setting(each, "styleLink"): key for key, each in definitions.items()}
        counts: dict[str | None, dict[int, int]] = {}
        self._lists: dict[str | None, _List] = {}
        for each in root.findall("num"):
            key = setting(each, "abstractNumId")
            if link := setting(definitions.get(key), "numStyleLink"):
                key = by_style.get(link, key)
            levels = [*definitions.get(key, each).findall("lvl"), *each.findall("lvlOverride/lvl")]
            self._lists[attribute(each, "numId")] = _List(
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

    def _level(self, found: _List, properties: Element, style: str | None) -> int:
        if given := setting(properties, "numPr/ilvl"):
            return whole_number(given, 0)
        linked = {setting(each, "pStyle"): level for level, each in found.levels.items()}
        level = next((linked[name] for name in self._styles.names(style) if name in linked), 0)
        return whole_number(self._styles.inherited(style, "pPr/numPr/ilvl"), level)


def _level_of(element: Element) -> int:
    return whole_number(attribute(element, "ilvl"), 0)


def _count(found: _List, level: int) -> None:
    counts = found.counts
    for above in range(level):
        if above not in counts:
            counts[above] = found.restarts.pop(above, found.start(above))
    counts[level] = found.restarts.pop(level, counts[level] + 1 if level in counts else found.start(level))
    for below in range(level + 1, _LEVELS):
        if level < whole_number(setting(found.levels.get(below), "lvlRestart"), below):
            counts.pop(below, None)


def _label(found: _List, level: int) -> str:
    own = found.levels[level]
    if setting(own, "numFmt") == "bullet":
        return ""

    def number(match: re.Match[str]) -> str:
        shown = int(match[1]) - 1
        name = setting(found.levels.get(shown), "numFmt") or ""
        if name in ("none", "bullet"):
            return ""
        kind = Numerals.DECIMAL if is_on(own.find("isLgl")) else _NUMERALS.get(name, Numerals.DECIMAL)
        return numeral(found.counts.get(shown, found.start(shown)), kind, repeats_letters=True)

    return _PLACEHOLDER.sub(number, setting(own, "lvlText") or "").strip()
