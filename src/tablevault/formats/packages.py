"""Zip archives: of XML parts, which is what Office, OpenDocument and EPUB files are, or of documents."""

import io
import lzma
import os
import posixpath
import re
import shutil
import stat
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import NamedTuple
from urllib.parse import unquote
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from xml.parsers import expat

from tablevault.errors import ArgumentError
from tablevault.formats import limits
from tablevault.values.file_names import escaped

ZIP_SIGNATURE = b"PK\x03\x04"
OLE_SIGNATURE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"  # old Office files, and new ones with a password

MAX_DEPTH = 60
"""Structure that is nested more deeply is read as plain text, so that time stays in line with size."""

_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError)
DAMAGE = (*_ZIP_ERRORS, expat.ExpatError, ElementTree.ParseError, ValueError)
"""What reading a damaged archive raises."""


class Relationship(NamedTuple):
    kind: str
    part: str


class Package:
    def __init__(self, data: bytes, name: str) -> None:
        """Its size is bounded, as `zipfile` reads no more of a member than the size that it declares."""
        self.archive = zipfile.ZipFile(io.BytesIO(data))
        expanded = sum(member.file_size for member in self.archive.infolist())
        limits.check_size(name, expanded, limits.MAX_EXPANDED_BYTES, "bytes when unzipped")
        self._names = {part.lower().replace("\\", "/"): part for part in self.archive.namelist()}

    def has(self, part: str) -> bool:
        return part.lower() in self._names

    def member(self, part: str) -> str:
        """The archive's own spelling of a part's name."""
        if not self.has(part):
            raise ValueError(f"its part {part!r} is missing")
        return self._names[part.lower()]

    def read(self, part: str) -> bytes:
        return self.archive.read(self.member(part))

    def tree(self, part: str) -> Element:
        """The part's XML, with no namespaces in the names of elements."""
        try:
            root = ElementTree.fromstring(self.read(part))
        except LookupError as error:  # it declares an unknown encoding
            raise ValueError(str(error)) from None
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2]
        return root

    def optional_tree(self, part: str) -> Element:
        return self.tree(part) if self.has(part) else Element("missing")

    def links(self, part: str) -> dict[str, Relationship]:
        """The parts that an Office part refers to, by their ids."""
        folder, name = posixpath.split(part)
        found = {}
        for link in self.optional_tree(posixpath.join(folder, "_rels", f"{name}.rels")):
            if link.get("TargetMode") != "External":
                kind = link.get("Type", "").rpartition("/")[2]
                found[link.get("Id", "")] = Relationship(kind, beside(part, link.get("Target", "")))
        return found

    def main_part(self, usual: str) -> str:
        return next((link.part for link in self.links("").values() if link.kind == "officeDocument"), usual)


@contextmanager
def opened(data: bytes, name: str, suffix: str) -> Iterator[Package]:
    """Damage that is found while it is open raises `ArgumentError`."""
    if data.startswith(OLE_SIGNATURE):
        remedy = f"Save a copy as {suffix}, without a password."
        raise ArgumentError(f"{name} is encrypted, or is in an old Office format. {remedy}")
    try:
        yield Package(data, name)
    except DAMAGE as error:
        raise ArgumentError(f"{name} is damaged, or is not a {suffix} file: {error}.") from None


def unzip(path: Path, folder: Path, wanted: re.Pattern[str]) -> None:
    """Write a zip file's regular files whose names are `wanted` into an empty folder."""
    size = limits.file_size(path, limits.MAX_EXPANDED_BYTES, path.name)
    try:
        with zipfile.ZipFile(path) as archive:
            files = (each for each in archive.infolist() if not stat.S_ISLNK(each.external_attr >> 16))
            named = ((_member_name(each, path.name), each) for each in files)
            members = [(name, each) for name, each in named if wanted.fullmatch(name)]
            most = min(limits.grown(limits.UNPACKED_BYTES, size), limits.MAX_EXPANDED_BYTES)
            expanded = sum(each.file_size for _, each in members)
            limits.check_size(path.name, expanded, most, "bytes when unzipped")
            for name, member in members:
                if os.name == "nt" and escaped(name) != name:
                    raise ArgumentError(f"{path.name} has a file named {name!r}, which Windows cannot hold.")
                if member.flag_bits & 1:
                    raise ArgumentError(f"{path.name} is encrypted. Unzip it, and ingest the folder.")
                if name and not name.endswith("/"):
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    with archive.open(member) as source, open(folder / name, "xb") as target:
                        shutil.copyfileobj(source, target)
    except ArgumentError:
        raise
    except (FileExistsError, NotADirectoryError):
        raise ArgumentError(f"{path.name} has two files in the place of {name!r}.") from None
    except DAMAGE as error:
        message = f"{path.name} cannot be unzipped: {getattr(error, 'strerror', None) or error}."
        raise ArgumentError(message) from None


def _member_name(member: zipfile.ZipInfo, archive: str) -> str:
    name = member.filename.replace("\\", "/")
    if not member.flag_bits & 0x800:  # macOS writes UTF-8 without this flag
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    if PureWindowsPath(name).anchor or ".." in name.split("/"):
        raise ArgumentError(f"{archive} has a file named {name!r}, which would lie outside its folder.")
    return name.removeprefix("./")


def beside(part: str, address: str) -> str:
    """The part that an address within `part` names."""
    return posixpath.normpath(posixpath.join("/", posixpath.dirname(part), unquote(address))).lstrip("/")


def attribute(element: Element | None, name: str) -> str | None:
    """An attribute in any namespace. One that has a namespace comes first, as `r:id` does before `id`."""
    if element is None:
        return None
    ending = "}" + name
    return next((value for key, value in element.items() if key.endswith(ending)), element.get(name))


def setting(element: Element | None, path: str) -> str | None:
    """The `val` of a descendant, which is how Office stores most properties."""
    return None if element is None else attribute(element.find(path), "val")


def whole_number(text: str | None, default: int) -> int:
    """A number from an attribute. Like the programs that show a document, this overlooks a bad one."""
    try:
        return int(text) if text and len(text) < 12 else default
    except ValueError:
        return default
