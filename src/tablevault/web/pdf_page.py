"""Draw one page of a PDF as a PNG.

A browser's own viewer would run the document's scripts. PDFium runs in another process because it
is not thread-safe, and a damaged file can crash or hang it.
"""

import struct
import zlib
from contextlib import closing
from functools import lru_cache
from pathlib import Path

from tablevault.errors import ArgumentError, ArtifactError
from tablevault.formats.isolation import run_isolated
from tablevault.formats.limits import for_parsing

_LONGEST_SIDE = 1500


@lru_cache(maxsize=8)  # an artifact never changes
def pdf_page(path: Path, number: int) -> tuple[bytes, int]:
    """The page with that number, counted from 1, or the last if there are fewer; and how many there are."""
    try:
        return run_isolated(path.name, for_parsing(path.stat().st_size), _draw, path.absolute(), number)
    except ArgumentError:
        raise ArtifactError("this PDF cannot be drawn: it may be damaged or encrypted") from None


def encode_png(width: int, rows: list[bytes]) -> bytes:
    """Rows of 8-bit RGB pixels."""
    header = b"IHDR" + struct.pack(">IIBBBBB", width, len(rows), 8, 2, 0, 0, 0)
    chunks = [header, b"IDAT" + zlib.compress(b"".join(b"\0" + row for row in rows), 3), b"IEND"]
    parts = (struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(parts)


def _draw(path: Path, number: int) -> tuple[bytes, int]:
    import pypdfium2 as pdfium

    with closing(pdfium.PdfDocument(path)) as document:
        page = document[min(number, len(document)) - 1]
        scale = _LONGEST_SIDE / max(page.get_size())
        bitmap = page.render(scale=scale, rev_byteorder=True, force_bitmap_format=pdfium.raw.FPDFBitmap_BGR)
        pixels = bytes(bitmap.buffer)
        rows = [pixels[start : start + 3 * bitmap.width] for start in range(0, len(pixels), bitmap.stride)]
        return encode_png(bitmap.width, rows), len(document)
