"""Draw one page of a PDF as a PNG: `python -m tablevault.web.pdf_page FILE PAGE`.

A browser's own viewer would run the document's scripts. PDFium gets a process to itself because it
is not thread-safe, and a damaged file can crash or hang it.
"""

import struct
import subprocess
import sys
import zlib
from dataclasses import dataclass
from functools import lru_cache

from tablevault.errors import ArtifactError

_LONGEST_SIDE = 1500
_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class PdfPage:
    png: bytes
    pages: int
    """How many the document has."""


@lru_cache(maxsize=8)  # an artifact never changes
def pdf_page(path: str, number: int) -> PdfPage:
    """The page with that number, counted from 1, or the last if there are fewer."""
    command = [sys.executable, "-P", "-m", __name__, path, str(number)]
    try:
        output = subprocess.run(command, capture_output=True, check=True, timeout=_TIMEOUT_SECONDS).stdout
    except subprocess.SubprocessError:
        raise ArtifactError("this PDF cannot be drawn: it may be damaged or encrypted") from None
    pages, _, png = output.partition(b"\n")
    return PdfPage(png, int(pages))


def encode_png(width: int, rows: list[bytes]) -> bytes:
    """Rows of 8-bit RGB pixels."""
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, len(rows), 8, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row for row in rows), 3),
        b"IEND",
    ]
    framed = (
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def _draw(path: str, number: int) -> bytes:
    import pypdfium2 as pdfium

    document = pdfium.PdfDocument(path)
    page = document[min(number, len(document)) - 1]
    bitmap = page.render(
        scale=_LONGEST_SIDE / max(page.get_size()),
        rev_byteorder=True,
        force_bitmap_format=pdfium.raw.FPDFBitmap_BGR,
    )
    pixels = bytes(bitmap.buffer)
    rows = [pixels[start : start + 3 * bitmap.width] for start in range(0, len(pixels), bitmap.stride)]
    return b"%d\n%b" % (len(document), encode_png(bitmap.width, rows))


if __name__ == "__main__":
    sys.stdout.buffer.write(_draw(sys.argv[1], int(sys.argv[2])))
