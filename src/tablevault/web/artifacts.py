"""Preview and send the file that a cell points to. No request names a path."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from starlette.responses import FileResponse, Response

from tablevault.errors import ArtifactError, NotFoundError
from tablevault.formats.decoding import encoding_of
from tablevault.web.instances import InstanceView
from tablevault.web.pages import PageRequest
from tablevault.web.pdf_page import pdf_page

_TEXT_BYTES = 200_000
_IMAGE_TYPES = {
    ".avif": "image/avif",
    ".bmp": "image/bmp",
    ".gif": "image/gif",
    ".jpeg": "image/jpeg",
    ".jpg": "image/jpeg",
    ".png": "image/png",
    ".svg": "image/svg+xml",
    ".webp": "image/webp",
}
# An SVG runs no script inside <img>. This covers one that is opened by its own address.
_SANDBOX_HEADERS = {
    "Content-Security-Policy": "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:"
}


@dataclass(frozen=True)
class Preview:
    kind: Literal["text", "image", "pdf", "none"]
    name: str
    size: int
    text: str = ""
    """The start of a text, or why there is no preview."""
    is_cut: bool = False
    page: int = 1
    pages: int = 1


def locate(visit: PageRequest, shown: InstanceView, row: int, column: str) -> Path | None:
    if not shown.column(column).is_artifact:
        return None
    cells = visit.tv.get_arrow(shown.table, shown.id, columns=[column], rows=[row])
    if (path := cells.column(0)[0].as_py()) is None:
        return None
    if not Path(path).is_file():
        raise ArtifactError(f'the artifact "{Path(path).name}" is missing; verify() lists all the damage')
    return Path(path)


def preview(path: Path, page: int) -> Preview:
    name, size = path.name, path.stat().st_size
    if path.suffix.lower() in _IMAGE_TYPES:
        return Preview("image", name, size)
    with open(path, "rb") as file:
        start = file.read(_TEXT_BYTES)
    if start.startswith(b"%PDF-") or path.suffix.lower() == ".pdf":
        try:
            pages = pdf_page(str(path), page).pages
        except ArtifactError as error:
            return Preview("none", name, size, f"No preview: {error}.")
        return Preview("pdf", name, size, page=min(page, pages), pages=pages)
    if (text := _decode(start, is_cut=size > len(start))) is None:
        return Preview("none", name, size, "No preview for this kind of file.")
    return Preview("text", name, size, text, size > len(start))


def _decode(data: bytes, *, is_cut: bool) -> str | None:
    encoding = encoding_of(data)
    text = encoding and data.decode(encoding, "ignore" if is_cut else "replace").removeprefix("\ufeff")
    return None if text is None or "\0" in text else text


def send(visit: PageRequest) -> Response:
    shown, row, column = InstanceView.from_request(visit), visit.number("row"), visit.text("column")
    if (path := locate(visit, shown, row, column)) is None:
        raise NotFoundError(f'row {row} of column "{column}" holds no artifact')
    if "pdf_page" in visit.given:
        drawn = pdf_page(str(path), max(1, visit.number("pdf_page")))
        return Response(drawn.png, media_type="image/png", headers=_SANDBOX_HEADERS)
    kind = _IMAGE_TYPES.get(path.suffix.lower(), "application/octet-stream")
    return FileResponse(path, media_type=kind, headers=_SANDBOX_HEADERS, filename=path.name)
