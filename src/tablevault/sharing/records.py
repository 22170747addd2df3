"""The objects that describe shared things, and the checks that those from elsewhere must pass."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

import msgspec

from tablevault.errors import ArgumentError, FormatError
from tablevault.store import names
from tablevault.store.records import FORMAT, InstanceInfo, Record, SegmentInfo, TableInfo
from tablevault.store.shared import Item

R = TypeVar("R")

_FILE = re.compile(r"[a-z]+/[\w-]{1,200}\.(yaml|py|json|parquet)")
_FOLDER = re.compile(r"(\.[\w-]+)?")


class Change(Record, frozen=True, kw_only=True):
    """What one push changed. An entry of the remote's log names it."""

    format: int = FORMAT
    items: tuple[Item, ...]
    erases: bool = False
    """It takes the place of objects that must then be removed."""


class SharedInstance(Record, frozen=True):
    info: InstanceInfo
    deleted: bool


class _Versioned(Record, frozen=True):
    format: int


def encode(record: object) -> bytes:
    return msgspec.json.encode(record)


def hash_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def decode(path: Path, kind: type[R]) -> R:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise refused(f"a record that cannot be read ({error})") from None


def refused(what: str) -> FormatError:
    return FormatError(f"the remote has {what}, so nothing was taken from it")


def read_change(path: Path) -> Change:
    if (found := decode(path, _Versioned).format) > FORMAT:
        raise FormatError(
            f"the remote has changes in format {found}, but this release reads up to format {FORMAT}; "
            "upgrade TableVault"
        )
    change = decode(path, Change)
    check_items(change.items)
    return change


def check_items(items: Iterable[Item]) -> None:
    for item in items:
        _check(item.id.isidentifier() if item.kind == "module" else _is_name(item.id), item.id)
        _check(not item.table or _is_name(item.table), item.table)


def checked_checksums(checksums: Iterable[str]) -> set[str]:
    for each in (found := set(checksums)):
        _check(re.fullmatch("[0-9a-f]{64}", each), each)
    return found


def _is_name(text: str) -> bool:
    """An id holds a version, and so can be longer than a name."""
    return names.is_legal(text[:100]) and bool(re.fullmatch(r"[\w-]{1,150}", text, re.ASCII))


def _check(is_fine: object, text: str) -> None:
    """Whatever becomes part of a path must stay in its folder."""
    if not is_fine:
        raise refused(f"the name {text[:80]!r}, which a vault cannot hold")


def checked_table(table: TableInfo) -> TableInfo:
    try:
        for name in (table.name, *table.aliases):
            names.check_table_name(name)
        names.check_version(table.current or "base")
    except ArgumentError as error:
        raise refused(f"a table of which {error}") from None
    for each in table.ids:
        _check(_is_name(each), each)
    return table


def checked_instance(item: Item, shared: SharedInstance) -> SharedInstance:
    info = shared.info
    _check(info.id == item.id and names.is_id(info.id), info.id)
    for name in (info.version, *(builder.name for builder in info.builders)):
        _check(names.is_legal(name), name)
    for name in info.checksums:
        _check(_FILE.fullmatch(name), name)
    for column in info.schema:
        _check(_FOLDER.fullmatch(column.folder), column.folder)
    return shared


def checked_segment(item: Item, info: SegmentInfo) -> SegmentInfo:
    _check(info.id == item.id, info.id)
    return info
