"""Read the text of a document of any supported kind, and of scans and pictures by OCR."""

import functools
import io
import os
import threading
from collections.abc import Callable
from contextlib import closing
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any

from tablevault.errors import ArgumentError
from tablevault.formats import limits
from tablevault.formats.decoding import decode_document, encodings_used, note_encodings, with_line_feeds
from tablevault.formats.isolation import run_isolated
from tablevault.formats.tables.files import WORKBOOK_SUFFIXES

_PROSE = ".txt .text .log .md .markdown .mdx .qmd .rmd .rst .adoc .org .tex .bib .srt .vtt"
_DATA = ".csv .tsv .json .jsonl .ndjson .xml .yaml .yml .toml .ini .cfg"
_CODE = ".py .r .jl .sql .sh .js .jsx .tsx .css .java .kt .c .h .cpp .hpp .cs .go .rs .rb .php .swift"
_PLAIN_SUFFIXES = frozenset(f"{_PROSE} {_DATA} {_CODE}".split())
HTML_SUFFIXES = (".html", ".htm", ".xhtml")
_OFFICE_SUFFIXES = (".docx", ".pptx", ".odt", ".rtf", *WORKBOOK_SUFFIXES)
PARSED_SUFFIXES = frozenset({".pdf", ".epub", ".eml", ".msg", *HTML_SUFFIXES, *_OFFICE_SUFFIXES})
_PICTURE_SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif", ".webp"})
OCR_SUFFIXES = _PICTURE_SUFFIXES | {".pdf"}

_STAMP_CHARACTERS = 100  # a scanned page's text layer may hold a page number or a scanner's name
_OCR = threading.Lock()  # the engine uses every core, and much memory, for one page


def is_document(path: Path) -> bool:
    return path.suffix.lower() in _PLAIN_SUFFIXES | PARSED_SUFFIXES | _PICTURE_SUFFIXES


def joined(pages: list[str] | None) -> str | None:
    return None if pages is None else "\n\n".join(filter(None, pages))


def read_pages(
    path: Path,
    name: str,
    *,
    encoding: str | None = None,
    ocr: bool = False,
    before_scan: Callable[[], None] = lambda: None,
) -> list[str] | None:
    """The text of each page, slide, sheet or chapter, or None for a kind of file that has no text.

    Any other kind of document is one page. Safe to call from several threads. Raises `ArgumentError`,
    which calls the file `name`, when it is unreadable, encrypted, damaged or too large. `encoding` is
    for plain text and HTML. `before_scan` is called ahead of each page's OCR, and may raise.
    """
    suffix, place = path.suffix.lower(), os.path.abspath(path)
    if suffix in _PLAIN_SUFFIXES:
        return [decode_document(limits.read_bytes(path, limits.MAX_DOCUMENT_BYTES, name), name, encoding)]
    is_picture = ocr and suffix in _PICTURE_SUFFIXES
    if not is_picture and suffix not in PARSED_SUFFIXES:
        return None
    size = limits.file_size(path, limits.MAX_DOCUMENT_BYTES, name)
    pages: list[str] = []
    if not is_picture:
        pages, used = run_isolated(name, limits.for_parsing(size), _parse_file, place, name, encoding)
        note_encodings(used)
    if not ocr or suffix not in OCR_SUFFIXES:
        return pages
    require_ocr()
    read_scan: Callable[..., str | None] = _picture_page if is_picture else _scanned_page

    def scan(number: int) -> str | None:
        with _OCR:
            before_scan()
            return run_isolated(name, limits.for_ocr(size), read_scan, place, name, number)

    if is_picture:
        numbers = count()
        return list(iter(lambda: scan(next(numbers)), None))
    return [
        max(text, scan(number) or "", key=len) if len(text) < _STAMP_CHARACTERS else text
        for number, text in enumerate(pages)
    ]


def is_plain_text(file_name: str) -> bool:
    """Whether it is read in this process, with no parser."""
    return os.path.splitext(file_name)[1].lower() in _PLAIN_SUFFIXES


def require_ocr() -> None:
    if not (find_spec("rapidocr") and find_spec("onnxruntime")):
        raise ArgumentError('ocr needs the extra "ocr": run pip install ".[ocr]" in a clone of TableVault')


def _parse_file(path: str, name: str, encoding: str | None) -> tuple[list[str], set[str]]:
    """The pages, and the encodings that were used for them."""
    data = limits.read_bytes(Path(path), limits.MAX_DOCUMENT_BYTES, name)
    with encodings_used() as used:
        pages = parse(data, Path(path).name, name, encoding)
    most = limits.grown(limits.TEXT_CHARACTERS, len(data))
    limits.check_size(name, sum(map(len, pages)), most, "characters of text")
    return pages, used


def parse(data: bytes, file_name: str, name: str, encoding: str | None = None) -> list[str]:
    """The pages of a document that is not plain text, read in this process and so without limits."""
    suffix = Path(file_name).suffix.lower()
    if suffix == ".pdf":
        from tablevault.formats.documents.pdf import pdf_pages

        return list(map(with_line_feeds, pdf_pages(data, name)))
    if suffix in WORKBOOK_SUFFIXES:
        from tablevault.formats.tables.sheets import sheet_texts

        return sheet_texts(data, name, file_name)
    from tablevault.formats.documents import html, mail, opendocument, rtf, slides, word

    paged = {".pptx": slides.slides, ".epub": html.epub_chapters}
    unpaged = {".docx": word.word_text, ".odt": opendocument.opendocument_text, ".rtf": rtf.rtf_text}
    unpaged |= {".eml": mail.eml_text, ".msg": mail.msg_text}
    if suffix in paged:
        return paged[suffix](data, name)
    return [unpaged[suffix](data, name) if suffix in unpaged else html.page_text(data, name, encoding)]


_LONGEST_SIDE = 2000  # pixels; the engine shrinks a larger picture to this


def _scanned_page(path: str, name: str, number: int) -> str:
    """For a reader process. Empty if the page is blank, or has a text layer and is not mostly a picture."""
    from pypdfium2 import raw

    from tablevault.formats.documents.pdf import opened_pdf

    with opened_pdf(Path(path).read_bytes(), name) as document, closing(document[number]) as page:
        width, height = page.get_size()
        with closing(page.get_textpage()) as layer:
            has_text = bool(layer.get_text_range().strip())
        pictures = (each.get_bounds() for each in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
        area = sum((right - left) * (top - bottom) for left, bottom, right, top in pictures)
        if (has_text and 2 * area < width * height) or not raw.FPDFPage_CountObjects(page):
            return ""
        return _recognised(page.render(scale=_LONGEST_SIDE / max(width, height, 1)).to_pil())


def _picture_page(path: str, name: str, number: int) -> str | None:
    """For a reader process. None past the last page. Only a TIFF has several."""
    from PIL import Image, ImageOps

    try:
        with Image.open(io.BytesIO(Path(path).read_bytes())) as picture:
            if number >= (getattr(picture, "n_frames", 1) if picture.format == "TIFF" else 1):
                return None
            picture.seek(number)
            upright = ImageOps.exif_transpose(picture).convert("RGBA")
    except Image.UnidentifiedImageError:
        raise ArgumentError(f"{name} is damaged, or is not a picture.") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ArgumentError(f"{name} cannot be read as a picture: {error}") from None
    return _recognised(Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright))


@functools.cache
def _engine() -> Any:
    import onnxruntime
    from rapidocr import RapidOCR

    onnxruntime.disable_telemetry_events()
    return RapidOCR(params={"Global.log_level": "critical"})


def _recognised(picture: Any) -> str:
    """The engine finds pieces of text from the top down. Those that lie side by side share a line."""
    found = _engine()(picture.convert("RGB"))
    if not getattr(found, "txts", None):
        return ""
    lines: list[list[tuple[float, str]]] = []
    bottom = 0.0
    for box, text in zip(found.boxes, found.txts, strict=True):
        if not lines or box[:, 1].mean() > bottom:
            lines.append([])
            bottom = box[:, 1].max()
        lines[-1].append((box[:, 0].min(), text))
    return "\n".join(" ".join(text for _, text in sorted(line)) for line in lines)
