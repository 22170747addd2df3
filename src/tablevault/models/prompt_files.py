"""Read the artifacts and bytes that go with a prompt."""

import base64
import hashlib
import os
import re
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

from tablevault.builders.context import CURRENT, CallError
from tablevault.errors import ArgumentError
from tablevault.formats.decoding import decode
from tablevault.formats.documents.files import is_document, joined, read_pages
from tablevault.models.spec import likely_tokens, most_tokens, sendable
from tablevault.values.text import shorten

PDF = "application/pdf"
TEXT = "text/plain"

_UNNAMED = "file"
_SENDABLE = "Only PDF, PNG, JPEG, GIF, WebP and text can be sent."
_SIGNATURES = {
    PDF: re.compile(rb"\s*%PDF-"),
    "image/png": re.compile(rb"\x89PNG"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
}
_PAGE = re.compile(rb"/Type\s*/Page\b")
_TOKENS_PER_IMAGE = 1500
_TOKENS_PER_PAGE = 2000
_BYTES_PER_PAGE = 30_000
_MEDIA_MARGIN = 5
"""A PDF or image is taken to use at most this many times its likely tokens."""


@dataclass(frozen=True)
class PromptFile:
    name: str
    media_type: str
    data: bytes = field(repr=False)
    text: str = field(default="", repr=False)

    def base64(self) -> str:
        return base64.b64encode(self.data).decode()

    def data_url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64()}"

    def as_text(self) -> str:
        return f'<file name="{self.name}">\n{self.text}\n</file>'

    def summary(self) -> dict[str, Any]:
        """What a call's record stores in place of the file's content."""
        described = {"type": "file", "name": self.name, "media_type": self.media_type}
        return {**described, "size": len(self.data), "sha256": hashlib.sha256(self.data).hexdigest()}

    def likely_tokens(self) -> int:
        if self.media_type == PDF:  # a compressed PDF hides its pages
            pages = len(_PAGE.findall(self.data)) or len(self.data) // _BYTES_PER_PAGE + 1
            return pages * _TOKENS_PER_PAGE
        return likely_tokens(self.as_text()) if self.media_type == TEXT else _TOKENS_PER_IMAGE

    def most_tokens(self) -> int:
        is_text = self.media_type == TEXT
        return most_tokens(self.as_text()) if is_text else _MEDIA_MARGIN * self.likely_tokens()


def read_files(given: Any, most_bytes: int) -> list[PromptFile]:
    """`given` is a path, bytes, `{bytes, path}`, or nested lists and Series of them. Nulls are left out."""
    try:
        files = [_read(path, data, most_bytes) for path, data in _files(given)]
        size = sum(len(each.text) or len(each.data) * 4 // 3 for each in files)
        _check_size(", ".join(each.name for each in files), size, most_bytes)
    except ArgumentError as error:
        raise CallError(f"files: {error}", "fail_row") from None
    return files


def _files(files: Any) -> list[tuple[Path, bytes | None]]:
    """Each artifact's path, or the name and content of a file that is held in a cell."""
    if isinstance(files, dict) and "bytes" in files and files.keys() <= {"bytes", "path"}:
        if isinstance(files["bytes"], bytes):
            return [(Path(PureWindowsPath(str(files.get("path") or "")).name or _UNNAMED), files["bytes"])]
        files = files.get("path") if files["bytes"] is None else files
    if isinstance(files, bytes):
        return [(Path(_UNNAMED), files)]
    if files is None:
        return []
    if isinstance(files, Iterable) and not isinstance(files, str | dict):
        cells: Any = files
        if hasattr(cells, "columns"):  # whole rows, whose other cells are no files
            cells = [one for one in cells.to_numpy().ravel() if isinstance(one, bytes) or _is_artifact(one)]
        return [file for each in cells for file in _files(each)]
    if not _is_artifact(files):
        advice = "refer to a column of bytes or of artifacts, such as <<docs.artifact_name[self.key]>>"
        raise ArgumentError(f"{shorten(files)} is not an artifact; {advice}")
    return [(Path(files), None)]


def _is_artifact(path: Any) -> bool:
    """Only vault files are sent: others may change unnoticed, and text must not trigger an upload."""
    if not isinstance(path, str) or not os.path.isabs(path):
        return False
    context = CURRENT.get()
    if context is None or context.vault is None:
        return True
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(context.vault))


def _read(path: Path, held: bytes | None, most_bytes: int) -> PromptFile:
    name = sendable(path.name)
    try:
        _check_size(name, path.stat().st_size if held is None else len(held), most_bytes)
        data = path.read_bytes() if held is None else held
        for media_type, signature in _SIGNATURES.items():
            if signature.match(data):
                suffix = "" if held is None or path.suffix else f".{media_type.partition('/')[2]}"
                return PromptFile(name + suffix, media_type, data)
        text = joined(read_pages(path, path.name)) if held is None else _text_of(held, path.suffix, name)
        if text is None:
            text = decode(data, name, remedy=_SENDABLE)
            if "\0" in text:  # binary data may happen to be valid UTF-8
                raise ArgumentError(f"{name} holds binary data. {_SENDABLE}")
    except OSError as error:
        raise ArgumentError(f"{name} cannot be read: {error.strerror}") from None
    return PromptFile(name, TEXT, data, sendable(text))


def _text_of(data: bytes, suffix: str, name: str) -> str | None:
    if not is_document(Path(name)):
        return None
    with tempfile.TemporaryDirectory(prefix="tablevault-") as folder:
        (path := Path(folder, _UNNAMED + suffix)).write_bytes(data)
        return joined(read_pages(path, name))


def _check_size(names: str, size: int, most_bytes: int) -> None:
    if size > most_bytes:
        why = f"{names} would exceed the {most_bytes // 10**6} MB that one request may hold"
        raise ArgumentError(f"{why}; send the extracted text, or split the file")
