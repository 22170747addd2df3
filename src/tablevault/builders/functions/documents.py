"""The built-in module `documents`: get a document's text, and split it into chunks."""

import os
import re
import zlib
from pathlib import Path
from typing import Any

from tablevault.builders.context import CURRENT, record_detail, wait
from tablevault.errors import ArgumentError
from tablevault.formats.decoding import check_encoding, encodings_used
from tablevault.formats.documents.files import joined, read_pages

_Span = tuple[int, int]

# Where to break, best first. Sentences come before lines, as much prose is wrapped at a fixed width.
_BREAKS = (
    re.compile(r"\n[^\S\n]*\n|\r\r|[\f\u2029]"),
    re.compile(r"""[.!?…।؟]["'”’»)\]]*(?=\s)|[。！？][」』”）]*"""),
    re.compile(r"[\r\n]"),
    re.compile(r"\s"),
)
_WORD_START = re.compile(r"(?<=\s)\S")
_RANKED_CHARACTERS = 32


def extract_text(document: str | None, ocr: bool = False, *, encoding: str | None = None) -> str | None:
    """A document's text; None for a kind of file that has none, or for None.

    With `ocr`, pictures and a PDF's scanned pages are read too. `encoding` is for plain text and HTML
    that are not UTF-8. Raises `ArgumentError` when the document is unreadable, encrypted or damaged.
    """
    return joined(extract_pages(document, ocr, encoding=encoding))


def extract_pages(
    document: str | None, ocr: bool = False, *, encoding: str | None = None
) -> list[str] | None:
    """As `extract_text`, for each page, slide, sheet or chapter. Any other kind of document is one page."""
    if type(ocr) is not bool:
        raise ArgumentError(f"ocr must be true or false, not {ocr!r}.")
    if encoding is not None:
        check_encoding(encoding)
    if document is None:
        return None
    path = Path(document)
    is_call = CURRENT.get() is not None
    # One call may stand for several files with the same content, and each one's row names it.
    name = "the file" if is_call else path.name
    if not os.path.exists(document):
        rule = "document must be a path, such as a cell of artifact_name, and not a file_name or a text."
        raise ArgumentError(f"{name} cannot be read: No such file. {rule}")
    if not is_call:
        return read_pages(path, name, encoding=encoding, ocr=ocr)
    with encodings_used() as used:
        pages = read_pages(path, name, encoding=encoding, ocr=ocr, before_scan=lambda: wait(0))
    if used:
        record_detail(encodings=sorted(used))
    return pages


def split_pages(pages: list[str] | None, size: int = 1000, overlap: int = 0) -> list[dict[str, Any]]:
    """The chunks of each page, as by `split_text`: `{"page": 1, "text": ...}`, with pages counted from 1."""
    if not isinstance(pages, list | None):
        raise ArgumentError(f"pages must be a list of texts or None, not {type(pages).__name__}.")
    chunks = [split_text(page, size, overlap) for page in pages or ()]
    return [{"page": number, "text": text} for number, texts in enumerate(chunks, 1) for text in texts]


def split_text(text: str | None, size: int = 1000, overlap: int = 0) -> list[str]:
    """Chunks of at most `size` characters, broken at paragraphs, else sentences, lines or words.

    Only the white space around chunks is dropped. A chunk starts with up to `overlap` characters
    from before it, which count towards `size`. Breaks depend on the text near them and not on its
    position, so an edit changes the chunks around it and leaves the others as they were.
    """
    if type(size) is not int or size < 1:
        raise ArgumentError(f"size must be a whole number from 1, not {size!r}.")
    if type(overlap) is not int or not 0 <= overlap < size:
        allowed = f"from 0 to size - 1 ({size - 1})"
        raise ArgumentError(f"overlap must be a whole number {allowed}, not {overlap!r}.")
    if not isinstance(text, str | None):
        raise ArgumentError(f"text must be text or None, not {type(text).__name__}.")
    text = (text or "").strip()
    if len(text) <= size:
        return [text] if text else []
    spans = _split(text, (0, len(text)), size - overlap, level=0)
    return [text[_with_overlap(text, start, overlap) : end] for start, end in spans]


def _split(text: str, span: _Span, size: int, level: int) -> list[_Span]:
    start, end = span
    if end - start <= size:
        return [span]
    if level == len(_BREAKS):
        return [(cut, min(cut + size, end)) for cut in range(start, end, size)]
    pieces: list[_Span] = []
    for cut in [*(match.end() for match in _BREAKS[level].finditer(text, start, end)), end]:
        piece = text[start:cut]
        if trimmed := piece.strip():
            first = cut - len(piece.lstrip())
            pieces += _split(text, (first, first + len(trimmed)), size, level + 1)
        start = cut
    return _join(text, pieces, size)


def _join(text: str, pieces: list[_Span], size: int) -> list[_Span]:
    """Join neighbours while they fit.

    Filling chunks from the left would let one edit shift every later break, and each changed chunk
    costs a call. So the gaps are closed in an order given by a hash of the text that follows each.
    """

    def rank(gap: int) -> int:
        start, end = pieces[gap]
        return zlib.crc32(text[start : min(end, start + _RANKED_CHARACTERS)].encode("utf-8", "replace"))

    # For a run of joined pieces, `first_of` is kept right at its last piece and `last_of` at its first.
    first_of = list(range(len(pieces)))
    last_of = first_of.copy()
    for gap in sorted(range(1, len(pieces)), key=rank):
        first, last = first_of[gap - 1], last_of[gap]
        if pieces[last][1] - pieces[first][0] <= size:
            last_of[first], first_of[last] = last, first
    spans = []
    first = 0
    while first < len(pieces):
        spans.append((pieces[first][0], pieces[last_of[first]][1]))
        first = last_of[first] + 1
    return spans


def _with_overlap(text: str, start: int, overlap: int) -> int:
    """Where a chunk starts once it repeats whole words, or characters in a script without spaces."""
    if (earliest := start - overlap) <= 0:
        return 0
    word = _WORD_START.search(text, earliest, start + 1)
    return word.start() if word else earliest
