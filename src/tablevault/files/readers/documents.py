"""Read the text of a document of any supported kind."""

from pathlib import Path

from tablevault.files.readers import limits
from tablevault.files.readers.decoding import decode
from tablevault.files.readers.html import declared_encoding, html_text
from tablevault.files.readers.pdf import pdf_text
from tablevault.files.readers.word import word_text

_PLAIN_SUFFIXES = frozenset(
    """
    .txt .text .log .md .markdown .mdx .qmd .rmd .rst .adoc .org .tex .bib .srt .vtt
    .csv .tsv .json .jsonl .ndjson .xml .yaml .yml .toml .ini .cfg
    .py .r .jl .sql .sh .js .jsx .tsx .css .java .kt .c .h .cpp .hpp .cs .go .rs .rb .php .swift
    """.split()  # noqa: SIM905
)
_HTML_SUFFIXES = frozenset({".html", ".htm", ".xhtml"})
DOCUMENT_SUFFIXES = _PLAIN_SUFFIXES | _HTML_SUFFIXES | {".pdf", ".docx"}

_REMEDY = "Save it as UTF-8."


def read_text(path: Path) -> str | None:
    """The document's text with `\\n` line ends, or None if its suffix is not in `DOCUMENT_SUFFIXES`.

    Safe to call from several threads. Raises `ArgumentError`, naming the file without its folder,
    when the document is unreadable, encrypted, damaged or too large.
    """
    name, suffix = path.name, path.suffix.lower()
    if suffix not in DOCUMENT_SUFFIXES:
        return None
    data = limits.read_bytes(path, limits.MAX_DOCUMENT_BYTES)
    if suffix == ".pdf":
        return _with_line_feeds(pdf_text(data, name))
    if suffix == ".docx":
        return word_text(data, name)
    if suffix in _HTML_SUFFIXES:
        return html_text(_with_line_feeds(decode(data, name, declared_encoding(data), remedy=_REMEDY)))
    return _with_line_feeds(decode(data, name, remedy=_REMEDY))


def _with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
