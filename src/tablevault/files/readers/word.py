"""The text of a .docx file: its paragraphs and tables, with tracked changes accepted."""

import re
import zipfile
import zlib
from xml.parsers import expat

from tablevault.errors import ArgumentError
from tablevault.files.readers.decoding import OLE_SIGNATURE
from tablevault.files.readers.limits import open_archive

_MAIN_PART = re.compile(r"word/document[0-9]*\.xml")
_CHARACTERS = {"tab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
# Deleted text, tab stops among a paragraph's properties, and the second copy of a text box.
_UNSEEN = frozenset({"del", "moveFrom", "pPr", "Fallback"})
_SEPARATORS = {"p": "", "tc": " ", "tr": "\t", "tbl": "\n"}


def word_text(data: bytes, name: str) -> str:
    """Paragraphs are separated by an empty line; a table has a line per row and a tab between cells."""
    if data.startswith(OLE_SIGNATURE):
        raise ArgumentError(
            f"{name} is encrypted, or is in the old .doc format. Save a copy as .docx, without a password."
        )
    body = _Body()
    parser = expat.ParserCreate(namespace_separator=" ")
    parser.buffer_text = True
    parser.StartElementHandler = body.start
    parser.EndElementHandler = body.end
    parser.CharacterDataHandler = body.characters
    parser.StartDoctypeDeclHandler = _refuse_doctype
    try:
        with open_archive(name, data) as archive:
            part = min(filter(_MAIN_PART.fullmatch, archive.namelist()), default=None)
            if part is None:
                raise ValueError("it has no document part")
            with archive.open(part) as stream:
                parser.ParseFile(stream)
    except (
        zipfile.BadZipFile,
        zlib.error,
        expat.ExpatError,
        EOFError,
        OSError,
        RuntimeError,
        ValueError,
    ) as error:
        raise ArgumentError(f"{name} is damaged, or is not a .docx file: {error}.") from None
    return body.text()


def _refuse_doctype(*_: object) -> None:
    raise ValueError(
        "it has a DOCTYPE, which Word never writes and whose entities could expand without bound"
    )


class _Body:
    """Collects text from XML events. Each open paragraph, cell, row and table has a list of parts."""

    def __init__(self) -> None:
        self._open: list[tuple[str, list[str]]] = [("body", [])]
        self._unseen = 0
        self._in_text = False

    def text(self) -> str:
        return "\n\n".join(self._open[0][1])

    def start(self, element: str, attributes: dict[str, str]) -> None:
        tag = element.rpartition(" ")[2]
        if self._unseen or tag in _UNSEEN:
            self._unseen += 1
        elif tag in _SEPARATORS:
            self._open.append((tag, []))
        elif tag in _CHARACTERS:
            self._open[-1][1].append(_CHARACTERS[tag])
        self._in_text = tag == "t" and not self._unseen

    def characters(self, text: str) -> None:
        if self._in_text:
            self._open[-1][1].append(text)

    def end(self, element: str) -> None:
        tag = element.rpartition(" ")[2]
        self._in_text = False
        if self._unseen:
            self._unseen -= 1
        elif tag in _SEPARATORS:
            text = _SEPARATORS[tag].join(self._open.pop()[1])
            parent, parts = self._open[-1]
            if tag == "tc":
                parts.append(" ".join(text.split()))
            elif text.strip():
                # A paragraph within a paragraph is a text box.
                parts.append(f"\n{text}\n" if parent == "p" else text.strip("\n"))
