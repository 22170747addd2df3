"""The text of a .pptx file: each slide's shapes, tables, charts and diagrams, and then its notes."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from tablevault.formats.documents.equations import office_equation
from tablevault.formats.documents.layout import Grid, Style, marked, numeral, written_out
from tablevault.formats.packages import Package, Relationship, attribute, opened, whole_number

_NUMERALS = {"alphaLc": "a", "alphaUc": "A", "romanLc": "i", "romanUc": "I"}
_LABELS = {"ParenBoth": "({}) ", "ParenR": "{}) ", "Plain": "{} "}
_ON_EVERY_SLIDE = frozenset({"sldNum", "dt", "ftr", "hdr", "sldImg"})
_TITLES = ("title", "ctrTitle")
_TRUE = ("1", "true")
_MOST_POINTS = 1_048_576  # the rows of the sheet behind a chart


def slides(data: bytes, name: str) -> list[str]:
    with opened(data, name, ".pptx") as package:
        main = package.main_part("ppt/presentation.xml")
        links, root = package.links(main), package.tree(main)
        if root.tag != "presentation":
            raise ValueError("it holds no presentation")
        return [_slide(package, _linked(links, each, "id")) for each in root.iterfind("sldIdLst/sldId")]


def _linked(links: dict[str, Relationship], element: Element, name: str) -> str:
    if (link := links.get(attribute(element, name) or "")) is None:
        raise ValueError("it refers to a part that it does not have")
    return link.part


def _slide(package: Package, part: str) -> str:
    links = package.links(part)
    blocks = list(_blocks(package, package.tree(part), links))
    for link in links.values():
        if link.kind == "notesSlide" and (notes := list(_blocks(package, package.tree(link.part), {}))):
            blocks.append("Notes: " + "\n".join(notes))
    return written_out("\n\n".join(blocks))


def _blocks(package: Package, root: Element, links: dict[str, Relationship]) -> Iterator[str]:
    for shapes in root.iterfind("cSld/spTree"):
        shapes[:] = sorted(shapes, key=lambda shape: _role(shape) not in _TITLES)
    waiting = [root]
    while waiting:
        element, text = waiting.pop(), ""
        if element.tag == "txBody":
            text = _paragraphs(element)
        elif element.tag == "tbl":
            text = _table(element)
        elif element.tag == "chart":
            text = _chart(package.tree(_linked(links, element, "id")))
        elif element.tag == "relIds":  # SmartArt
            points = package.tree(_linked(links, element, "dm")).iterfind("ptLst/pt/t")
            text = "\n".join(filter(None, map(_paragraphs, points)))
        elif element.tag != "Fallback" and _role(element) not in _ON_EVERY_SLIDE:
            waiting += reversed(element)
        if text.strip():
            yield text


def _role(shape: Element) -> str | None:
    placeholder = shape.find("nvSpPr/nvPr/ph") if shape.tag == "sp" else None
    return None if placeholder is None else placeholder.get("type")


def _paragraphs(body: Element) -> str:
    lines, counts = [], dict[int, tuple[str, int, int]]()
    for paragraph in body.findall("p"):
        if not (text := "".join(map(_run, paragraph))).strip():
            continue
        level = whole_number(attribute(paragraph.find("pPr"), "lvl"), 0)
        last = counts.get(level)
        counts = {above: count for above, count in counts.items() if above < level}
        if (numbered := paragraph.find("pPr/buAutoNum")) is not None:
            scheme, start = numbered.get("type", ""), whole_number(numbered.get("startAt"), 1)
            number = last[2] + 1 if last and last[:2] == (scheme, start) else start
            counts[level] = scheme, start, number
            label = next((label for ending, label in _LABELS.items() if scheme.endswith(ending)), "{}. ")
            kind = _NUMERALS.get(scheme[: len("alphaLc")], "1")
            text = label.format(numeral(number, kind, repeats_letters=True)) + text
        lines.append(text)
    return "\n".join(lines)


def _run(run: Element) -> str:
    if run.tag == "br":
        return "\n"
    if run.tag not in ("r", "fld"):
        return "".join(map(office_equation, run.iterfind(".//oMath")))
    properties = run.find("rPr")
    rise = whole_number((attribute(properties, "baseline") or "").rstrip("%"), 0)
    is_struck = attribute(properties, "strike") not in (None, "noStrike")
    if rise:
        return marked(run.findtext("t", ""), Style.RAISED if rise > 0 else Style.LOWERED)
    return marked(run.findtext("t", ""), Style.STRUCK if is_struck else Style.PLAIN)


def _table(table: Element) -> str:
    grid, lines = Grid(), []
    for row in table.findall("tr"):
        for cell in row.findall("tc"):
            continues = cell.get("vMerge") in _TRUE
            is_covered = continues or cell.get("hMerge") in _TRUE
            text = "" if is_covered else " ".join(map(_paragraphs, cell.findall("txBody")))
            grid.add(text, continues=continues)
        lines.append(grid.end_row())
    return "\n".join(filter(str.strip, lines))


def _chart(chart: Element) -> str:
    """Its title, and the values that it shows: a line of categories, and one for each series."""

    def values(series: Element, *names: str) -> list[str]:
        points = (point for name in names for point in series.iterfind(f"{name}//pt"))
        found = {whole_number(point.get("idx"), 0): point.findtext("v", "") for point in points}
        return [found.get(place, "") for place in range(min(max(found, default=-1) + 1, _MOST_POINTS))]

    lines = [_paragraphs(title) for title in chart.iterfind("chart/title/tx/rich")]
    shown: list[str] = []
    for series in chart.iter("ser"):
        if (categories := values(series, "cat", "xVal")) != shown:
            lines.append("\t".join(["", *(shown := categories)]))
        lines.append("\t".join([series.findtext("tx//v", ""), *values(series, "val", "yVal")]))
    return "\n".join(filter(str.strip, lines))
