"""The text of a PDF's pages. PDFium is not thread-safe, so this runs only in a reader process.

PDFium's text is mended where it is wrong: powers, Arabic ligatures, and words that a line's end divides.
Asking where a character lies is slow, so that is done only where the text suggests a fault.
"""

import ctypes
import math
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from itertools import groupby
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

from tablevault.errors import ArgumentError
from tablevault.formats.documents.layout import Style, marked, written_out

_PASSWORD_BIT = 1 << 13
_BOXES = (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON)
_CHOICES = (raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX)

_HYPHEN_MARK = re.compile("[\x02\ufffe]")
"""PDFium joins the lines of a word that is hyphenated across them, and leaves one of these for the hyphen."""

_Edit = tuple[int, int, str]

# A digit and what touches it. PDFium may take raised text for a new line, or for a new word.
_NUMBER = re.compile(r"[0-9](?:(?:\r\n| )?[-−–+]?[0-9]|[A-Za-z])+")
_WORD_IN_NUMBER = re.compile(r"\S+")
_ASTRAL = re.compile("[\U00010000-\U0010ffff]")
_ALEF_LAM = re.compile("[آأإا]ل")
_LAM_ALEF = re.compile("ل[آأإا]")
_ARABIC_WORD = re.compile("[\u0621-\u064a\u0671-\u06d3]{2,}")
_SPACE_BEFORE_VOWEL = re.compile("(?<=[\u0621-\u064a]) (?=[\u064b-\u0652])")
_NOT_IN_WORD = re.compile(r"[^\w-]")
_COMPOUND_STARTS = frozenset({"self", "well", "half", "cross", "non"})


@contextmanager
def opened_pdf(data: bytes, name: str) -> Iterator[Any]:
    try:
        with closing(pdfium.PdfDocument(data)) as document:
            yield document
    except pdfium.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise ArgumentError(f"{name} is encrypted. Save a copy without the password.") from None
        raise ArgumentError(f"{name} is damaged, or is not a PDF: {error}") from None


def pdf_pages(data: bytes, name: str) -> list[str]:
    """A scanned page without a text layer gives ""."""
    pages = []
    with opened_pdf(data, name) as document:
        document.init_forms()
        for number in range(len(document)):
            with closing(document[number]) as page, closing(page.get_textpage()) as layer:
                entries = "\n".join(_entries(document.formenv, page))
                pages.append(f"{_layer_text(layer).strip()}\n\n{entries}")
    return [page.strip() for page in _with_whole_words(pages)]


def _entries(form: Any, page: Any) -> Iterator[str]:
    """What was filled in or typed onto a page, which is no part of its text layer."""
    for number in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, number)
        try:
            kind = raw.FPDFAnnot_GetSubtype(annotation)
            if kind == raw.FPDF_ANNOT_FREETEXT:
                yield _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
            elif kind == raw.FPDF_ANNOT_WIDGET and form and (value := _value(form, annotation)):
                label = _string(raw.FPDFAnnot_GetFormFieldAlternateName, form, annotation)
                label = label or _string(raw.FPDFAnnot_GetFormFieldName, form, annotation)
                yield f"{label.removesuffix(':')}: {value}"
        finally:
            raw.FPDFPage_CloseAnnot(annotation)


def _value(form: Any, field: Any) -> str:
    kind = raw.FPDFAnnot_GetFormFieldType(form, field)
    if kind in _BOXES:
        is_checked = raw.FPDFAnnot_IsChecked(form, field)
        return _string(raw.FPDFAnnot_GetFormFieldExportValue, form, field) if is_checked else ""
    if kind in _CHOICES:
        options = range(raw.FPDFAnnot_GetOptionCount(form, field))
        if chosen := [option for option in options if raw.FPDFAnnot_IsOptionSelected(form, field, option)]:
            return ", ".join(_string(raw.FPDFAnnot_GetOptionLabel, form, field, each) for each in chosen)
    elif kind != raw.FPDF_FORMFIELD_TEXTFIELD or raw.FPDFAnnot_GetFormFieldFlags(form, field) & _PASSWORD_BIT:
        return ""
    return _string(raw.FPDFAnnot_GetFormFieldValue, form, field)


def _string(function: Callable[..., int], *arguments: Any) -> str:
    """PDFium gives a text's size when asked with no buffer."""
    size = function(*arguments, None, 0)
    buffer = (ctypes.c_ushort * (size // 2 + 1))()
    function(*arguments, buffer, size)
    return bytes(buffer).decode("utf-16-le", "replace").rstrip("\0").strip()


def _layer_text(layer: Any) -> str:
    characters = _Characters(layer)
    text, parts, done = characters.text, [], 0
    ligatures = [] if text.isascii() else _ligatures(characters)
    for start, end, replacement in sorted([*_scripts(characters), *ligatures]):
        if start >= done:
            parts += [text[done:start], replacement]
            done = end
    text = written_out("".join([*parts, text[done:]]))
    return _SPACE_BEFORE_VOWEL.sub("", text) if ligatures else text


class _Characters:
    """A page's text, and where each character of it lies."""

    def __init__(self, layer: Any) -> None:
        self.text: str = layer.get_text_range()
        self._layer = layer.raw
        self._is_aligned = len(self.text) == layer.count_chars()
        self._x, self._y = ctypes.c_double(), ctypes.c_double()
        self._pointers = ctypes.pointer(self._x), ctypes.pointer(self._y)

    def origin(self, at: int) -> tuple[float, float]:
        raw.FPDFText_GetCharOrigin(self._layer, at if self._is_aligned else self._index(at), *self._pointers)
        return self._x.value, self._y.value

    def axes(self, at: int) -> tuple[float, float]:
        """The way up from a character's baseline, as long as its font's size."""
        matrix, index = raw.FS_MATRIX(), self._index(at)
        raw.FPDFText_GetMatrix(self._layer, index, matrix)
        size = raw.FPDFText_GetFontSize(self._layer, index)
        return matrix.c * size, matrix.d * size

    def _index(self, at: int) -> int:
        if self._is_aligned:
            return at
        return int(raw.FPDFText_GetCharIndexFromTextIndex(self._layer, at + bisect_left(self._astral, at)))

    @cached_property
    def _astral(self) -> list[int]:
        """The characters that PDFium counts twice."""
        return [match.start() for match in _ASTRAL.finditer(self.text)]


def _scripts(characters: _Characters) -> Iterator[_Edit]:
    """Small raised or lowered text directly after a digit."""
    text = characters.text
    for number in _NUMBER.finditer(text):
        base, stop = number.span()
        height = characters.origin(base)[1]
        if number[0].isalnum() and characters.origin(stop - 1)[1] == height:
            continue
        for word in _WORD_IN_NUMBER.finditer(text, base, stop):
            if characters.origin(word.end() - 1)[1] == height:
                base = word.end() - 1
                continue
            at = word.start()
            while at < word.end():
                if at > base and text[base].isdigit() and (style := _script_style(characters, base, at)):
                    level, end = characters.origin(at)[1], at + 1
                    while text[end : end + 1].strip() and abs(characters.origin(end)[1] - level) < 0.01:
                        end += 1
                    yield base + 1, end, marked(text[at:end], style)
                    at = end
                else:
                    at += 1
                base = at - 1
            height = characters.origin(base)[1]


def _script_style(characters: _Characters, base: int, at: int) -> Style:
    (x, y), (next_x, next_y) = characters.origin(base), characters.origin(at)
    if y == next_y:
        return Style.PLAIN
    up_x, up_y = characters.axes(base)
    size = math.hypot(up_x, up_y)
    if not size or math.hypot(*characters.axes(at)) > 0.9 * size:
        return Style.PLAIN
    rise = ((next_x - x) * up_x + (next_y - y) * up_y) / size**2
    advance = ((next_x - x) * up_y - (next_y - y) * up_x) / size**2
    if not 0 < advance < 1:
        return Style.PLAIN
    return Style.RAISED if 0.15 < rise < 0.7 else Style.LOWERED if -0.5 < rise < -0.05 else Style.PLAIN


def _ligatures(characters: _Characters) -> list[_Edit]:
    """PDFium turns right-to-left text round letter by letter, also within a glyph that stands for several.

    Whether it has done so depends on the font. No glyph stands for alef and then lam, so one that
    seems to shows that this page's are reversed.
    """
    text, origin = characters.text, characters.origin
    if not any(origin(pair.start()) == origin(pair.start() + 1) for pair in _ALEF_LAM.finditer(text)):
        return []
    edits = []
    for word in _ARABIC_WORD.finditer(text):
        for _, group in groupby(range(*word.span()), origin):
            start, *rest = group
            if rest and not _LAM_ALEF.fullmatch(letters := text[start : rest[-1] + 1]):
                edits.append((start, rest[-1] + 1, letters[::-1]))
    return edits


def _with_whole_words(pages: list[str]) -> list[str]:
    """Drop the hyphen that divides a word at a line's end, and keep one that belongs to the word."""
    if not any(map(_HYPHEN_MARK.search, pages)):
        return pages
    spellings = {word.strip(".,;:!?()[]\"'“”‘’") for word in set(" ".join(pages).lower().split())}
    joined = []
    for page in pages:
        parts = _HYPHEN_MARK.split(page)
        for at in range(1, len(parts)):
            left, right = _NOT_IN_WORD.split(parts[at - 1][-40:])[-1], _NOT_IN_WORD.split(parts[at][:40])[0]
            if _has_own_hyphen(left, right, spellings):
                parts[at - 1] += "-"
        joined.append("".join(parts))
    return joined


def _has_own_hyphen(left: str, right: str, spellings: set[str]) -> bool:
    if not (left[-1:].isalpha() and right[:1].isalpha()):
        return True
    if (left + right).lower() in spellings:
        return False
    is_compound = f"{left}-{right}".lower() in spellings or "-" in left + right
    is_prefix = len(left) == 1 or left.lower() in _COMPOUND_STARTS
    return is_compound or is_prefix or left.isupper() != right[0].isupper()
