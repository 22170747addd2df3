"""The text of a PDF's pages. PDFium is not thread-safe, so this runs only in a reader process."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

from tablevault.errors import ArgumentError
from tablevault.formats.document_formats.pdf_layer import HYPHEN_MARKS, layer_text, with_whole_words

_PASSWORD_FLAG = 1 << 13
_BOXES = (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON)
_CHOICES = (raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX)


@contextmanager
def opened_pdf(data: bytes, name: str) -> Iterator[Any]:
    try:
        with closing(pdfium.PdfDocument(data)) as document:
            yield document
    except pdfium.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise ArgumentError(f"{name} is encrypted. Save a copy without the password.") from None
        raise ArgumentError(f"{name} is damaged, or is not a PDF: {error}") from None


def pdf_pages(data: bytes, name: str, reader: int) -> list[str]:
    """A scanned page without a text layer gives ""."""
    pages = []
    with opened_pdf(data, name) as document:
        if reader > 1:
            document.init_forms()
        for number in range(len(document)):
            with closing(document[number]) as page, closing(page.get_textpage()) as layer:
                if reader == 1:
                    pages.append(layer.get_text_range().translate(dict.fromkeys(map(ord, HYPHEN_MARKS), "-")))
                else:
                    entries = "\n".join(_entries(document.formenv, page))
                    pages.append(f"{layer_text(layer).strip()}\n\n{entries}")
    return [page.strip() for page in (pages if reader == 1 else with_whole_words(pages))]


def _entries(form: Any, page: Any) -> Iterator[str]:
    """What was filled in or typed onto a page, which is no part of its text layer."""
    for number in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, number)
        try:
            kind = raw.FPDFAnnot_GetSubtype(annotation)
            if kind == raw.FPDF_ANNOT_FREETEXT:
                yield _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
            elif kind == raw.FPDF_ANNOT_WIDGET and form and (value := _value(form, annotation)):
                label = _string(raw.FPDFAnnot_GetFormFieldAlternateName, form, annotation)
                label = label or _string(raw.FPDFAnnot_GetFormFieldName, form, annotation)
                yield f"{label.removesuffix(':')}: {value}"
        finally:
            raw.FPDFPage_CloseAnnot(annotation)


def _value(form: Any, field: Any) -> str:
    kind = raw.FPDFAnnot_GetFormFieldType(form, field)
    if kind in _BOXES:
        is_checked = raw.FPDFAnnot_IsChecked(form, field)
        return _string(raw.FPDFAnnot_GetFormFieldExportValue, form, field) if is_checked else ""
    if kind in _CHOICES:
        options = range(raw.FPDFAnnot_GetOptionCount(form, field))
        if chosen := [option for option in options if raw.FPDFAnnot_IsOptionSelected(form, field, option)]:
            return ", ".join(_string(raw.FPDFAnnot_GetOptionLabel, form, field, each) for each in chosen)
    elif (
        kind != raw.FPDF_FORMFIELD_TEXTFIELD or raw.FPDFAnnot_GetFormFieldFlags(form, field) & _PASSWORD_FLAG
    ):
        return ""
    return _string(raw.FPDFAnnot_GetFormFieldValue, form, field)


def _string(function: Callable[..., int], *arguments: Any) -> str:
    """PDFium gives a text's size when asked with no buffer."""
    size = function(*arguments, None, 0)
    buffer = (ctypes.c_ushort * (size // 2 + 1))()
    function(*arguments, buffer, size)
    return bytes(buffer).decode("utf-16-le", "replace").rstrip("\0").strip()
