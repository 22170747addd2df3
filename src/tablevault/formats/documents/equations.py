"""Equations on one line, such as `3/4`, `x^2` and `√(a+b)`, from Office's markup and from MathML.

They come `marked`, for `written_out`.
"""

from collections.abc import Iterable
from xml.etree.ElementTree import Element

from tablevault.formats.documents.layout import Style, grouped, marked
from tablevault.formats.packages import MAX_DEPTH, setting

_OFFICE_UNSEEN = frozenset({"del", "moveFrom"})
_MATHML_UNSEEN = frozenset({"annotation", "annotation-xml", "mphantom", "none", "mprescripts"})
_MATHML_TOKENS = frozenset({"mi", "mn", "mo", "mtext", "ms"})
_INVISIBLE = {0x2061: " ", 0x2062: None, 0x2063: ",", 0x2064: " "}  # apply, times, separator and plus


class _NeedsSpace(str):
    """Text that would take in a letter or digit beside it, as `1/2` would before `3`."""


def office_equation(element: Element) -> str:
    return marked(_tidy(_office(element, 0)), Style.EQUATION)


def mathml_equation(element: Element) -> str:
    return marked(_tidy(_mathml(element, 0)), Style.EQUATION)


def _tidy(text: str) -> str:
    return " ".join(text.translate(_INVISIBLE).split())


def _row(parts: Iterable[str]) -> str:
    pieces: list[str] = []
    for part in filter(None, parts):
        last = pieces[-1] if pieces else " "
        is_after = isinstance(last, _NeedsSpace) and (part[0].isalnum() or part[0] in "(√")
        is_before = isinstance(part, _NeedsSpace) and (last[-1].isalnum() or last[-1] == ")")
        pieces += [" ", part] if is_after or is_before else [part]
    return pieces[0] if len(pieces) == 1 else "".join(pieces)


def _term(text: str) -> str:
    """As `grouped`, but several letters are a product here."""
    text = _tidy(text)
    return f"({text})" if len(text) > 1 and text.isalpha() else grouped(text)


def _fraction(above: str, below: str) -> str:
    return _NeedsSpace(f"{_term(above)}/{_term(below)}")


def _scripts(base: str, lower: str = "", upper: str = "") -> str:
    base, lower, upper = _tidy(base), _tidy(lower), _tidy(upper)
    is_whole = len(base) < 2 or (base[0] in "[{|" and base[-1] in "]}|")
    text = base if is_whole else f"({base})" if base[0] in "-−" else grouped(base)
    if lower:
        text += f"_{grouped(lower)}"
    if upper in ("∘", "°", "′", "″", "'"):
        text += upper.replace("∘", "°")
    elif upper:
        text += f"^{_term(upper)}"
    return _NeedsSpace(text)


def _root(inside: str, degree: str = "") -> str:
    degree = _tidy(degree)
    return _NeedsSpace(f"√{_term(inside)}" if degree in ("", "2") else f"{_term(inside)}^(1/{_term(degree)})")


def _office(element: Element, depth: int) -> str:
    tag = element.tag
    if tag.endswith("Pr") or tag in _OFFICE_UNSEEN:
        return ""
    if tag == "t" or depth > MAX_DEPTH:
        return "".join(element.itertext())

    def each(name: str) -> list[str]:
        return [_office(child, depth + 1) for child in element.findall(name)]

    def part(name: str) -> str:
        return _row(each(name))

    def option(name: str, default: str) -> str:
        value = setting(element, f"{tag}Pr/{name}")
        return default if value is None else value

    match tag:
        case "f" if option("type", "bar") == "noBar":
            return f"{part('num')} choose {part('den')}"
        case "f":
            return _fraction(part("num"), part("den"))
        case "sSup" | "sSub" | "sSubSup":
            return _scripts(part("e"), part("sub"), part("sup"))
        case "sPre":
            return _NeedsSpace(f"{_scripts('', part('sub'), part('sup'))} {part('e')}")
        case "limLow":
            return _scripts(part("e"), lower=part("lim"))
        case "limUpp":
            return _scripts(part("e"), upper=part("lim"))
        case "rad":
            return _root(part("e"), part("deg"))
        case "nary":
            return _NeedsSpace(f"{_scripts(option('chr', '∫'), part('sub'), part('sup'))} {part('e')}")
        case "d":
            return option("begChr", "(") + option("sepChr", "|").join(each("e")) + option("endChr", ")")
        case "func":
            argument = _tidy(part("e"))
            is_enclosed = argument.startswith("(") and argument.find(")") == len(argument) - 1
            return _NeedsSpace(_tidy(part("fName")) + (argument if is_enclosed else f"({argument})"))
        case "acc":
            return _term(part("e")) + option("chr", "\u0302")
        case "bar":
            return _term(part("e")) + ("\u0305" if option("pos", "bot") == "top" else "\u0332")
        case "phant" if option("show", "1") in ("0", "off", "false"):
            return ""
        case "m":
            return "; ".join(each("mr"))
        case "mr":
            return ", ".join(each("e"))
        case "eqArr":
            return "; ".join(each("e"))
    return _row(_office(child, depth + 1) for child in element)


def _mathml(element: Element, depth: int) -> str:
    tag = element.tag
    if tag in _MATHML_UNSEEN:
        return ""
    if tag in _MATHML_TOKENS or depth > MAX_DEPTH or not len(element):
        text = "".join(element.itertext())
        return " " if tag == "mspace" else text if tag == "mtext" else text.strip()
    parts = [_mathml(child, depth + 1) for child in element]
    first, second, third = [*parts, "", ""][:3]
    match tag:
        case "mfrac" if element.get("linethickness") in ("0", "0pt", "0px", "0em"):
            return f"{first} choose {second}"
        case "mfrac":
            return _fraction(first, second)
        case "msup" | "mover":
            return _scripts(first, upper=second)
        case "msub" | "munder" | "msubsup" | "munderover" | "mmultiscripts":
            return _row([_scripts(first, second, third), *(_NeedsSpace(part) for part in parts[3:])])
        case "msqrt":
            return _root(_row(parts))
        case "mroot":
            return _root(first, second)
        case "mfenced":
            return element.get("open", "(") + ", ".join(parts) + element.get("close", ")")
        case "mtable":
            return "; ".join(parts)
        case "mtr":
            return ", ".join(parts)
    return _row(parts)
