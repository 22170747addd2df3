"""Preview and send the file that a cell points to. No request names a path."""

from pathlib import Path
from typing import Literal

from starlette.responses import FileResponse, Response

from tablevault.errors import ArtifactError, NotFoundError
from tablevault.formats.decoding import encoding_of
from tablevault.values.records import Record
from tablevault.web.instances import InstanceView
from tablevault.web.pages import PageRequest
from tablevault.web.pdf_page import pdf_page

_TEXT_BYTES = 200_000
_IMAGE_TYPES = {f".{name}": f"image/{name}" for name in ("avif", "bmp", "gif", "jpeg", "png", "webp")}
_IMAGE_TYPES |= {".jpg": "image/jpeg", ".svg": "image/svg+xml"}
# An SVG runs no script inside <img>. This covers one that is opened by its own address.
_SANDBOX_HEADERS = {
    "Content-Security-Policy": "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:"
}


class Preview(Record, frozen=True):
    kind: Literal["text", "image", "pdf", "none"]
    path: Path
    text: str = ""
    """The start of a text, or why there is no preview."""
    is_cut: bool = False
    page: int = 1
    pages: int = 1


def locate(shown: InstanceView, row: int, column: str) -> Path | None:
    if not shown.column(column).is_artifact:
        return None
    cells = shown.tv.get_arrow(shown.table, shown.id, columns=[column], rows=[row])
    if (path := cells.column(0)[0].as_py()) is None:
        return None
    if not Path(path).is_file():
        raise ArtifactError(f'the artifact "{Path(path).name}" is missing; verify() lists all the damage')
    return Path(path)


def preview(path: Path, page: int) -> Preview:
    if path.suffix.lower() in _IMAGE_TYPES:
        return Preview("image", path)
    with open(path, "rb") as file:
        start = file.read(_TEXT_BYTES)
    if start.startswith(b"%PDF-") or path.suffix.lower() == ".pdf":
        try:
            _, pages = pdf_page(path, page)
        except ArtifactError as error:
            return Preview("none", path, f"No preview: {error}.")
        return Preview("pdf", path, page=min(page, pages), pages=pages)
    encoding, is_cut = encoding_of(start), path.stat().st_size > len(start)
    text = start.decode(encoding, "ignore" if is_cut else "replace") if encoding else None
    if text is None or "\0" in text:
        return Preview("none", path, "No preview for this kind of file.")
    return Preview("text", path, text.removeprefix("\ufeff"), is_cut)


def send(visit: PageRequest) -> Response:
    shown, row, column = InstanceView.from_request(visit), visit.number("row"), visit.text("column")
    if (path := locate(shown, row, column)) is None:
        raise NotFoundError(f'row {row} of column "{column}" holds no artifact')
    if "pdf_page" in visit.given:
        png, _ = pdf_page(path, max(1, visit.number("pdf_page")))
        return Response(png, media_type="image/png", headers=_SANDBOX_HEADERS)
    kind = _IMAGE_TYPES.get(path.suffix.lower(), "application/octet-stream")
    return FileResponse(path, media_type=kind, headers=_SANDBOX_HEADERS, filename=path.name)
