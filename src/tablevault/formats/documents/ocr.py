"""Read the text in a scanned page or a picture. This runs only in a reader process."""

import functools
import io
from contextlib import closing
from pathlib import Path
from typing import Any

from tablevault.errors import ArgumentError

_LONGEST_SIDE = 2000  # pixels; the engine shrinks a larger picture to this


def scanned_page(path: str, name: str, number: int) -> str:
    """Empty if the page is blank, or has a text layer and is not mostly a picture."""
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
        return _text(page.render(scale=_LONGEST_SIDE / max(width, height, 1)).to_pil())


def picture_page(path: str, name: str, number: int) -> str | None:
    """None past the last page. Only a TIFF has several."""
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
    return _text(Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright))


@functools.cache
def _engine() -> Any:
    import onnxruntime
    from rapidocr import RapidOCR

    onnxruntime.disable_telemetry_events()
    return RapidOCR(params={"Global.log_level": "critical"})


def _text(picture: Any) -> str:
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
