"""The text layer of a PDF."""

import threading
from contextlib import closing

from tablevault.errors import ArgumentError

# PDFium is not thread-safe, even across documents. Every object is closed while the lock is held,
# or the garbage collector would close it later, from any thread.
_PDFIUM = threading.Lock()

# PDFium joins a word that is hyphenated across lines, and leaves one of these for the hyphen.
_HYPHEN_MARKS = str.maketrans("\x02\ufffe", "--")


def pdf_text(data: bytes, name: str) -> str:
    """The text of each page, with an empty line between pages. A scan without a text layer gives ""."""
    import pypdfium2 as pdfium

    pages = []
    with _PDFIUM:
        try:
            with closing(pdfium.PdfDocument(data)) as document:
                for number in range(len(document)):
                    with closing(document[number]) as page, closing(page.get_textpage()) as layer:
                        pages.append(layer.get_text_range().translate(_HYPHEN_MARKS).strip())
        except pdfium.PdfiumError as error:
            if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
                raise ArgumentError(f"{name} is encrypted. Save a copy without the password.") from None
            raise ArgumentError(f"{name} is damaged, or is not a PDF: {error}") from None
    return "\n\n".join(filter(None, pages))
