"""The objects that describe shared things, the files that they need, and the checks that they must pass."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec

from tablevault.errors import ArgumentError, FormatError
from tablevault.store import names
from tablevault.store.calls import segment_objects
from tablevault.store.corrections import artifacts_of, read_corrections, standing_among
from tablevault.store.instances import Instance, archived_files, attachments
from tablevault.store.layout import Layout
from tablevault.store.objects import Objects
from tablevault.store.records import FORMAT, InstanceInfo, SegmentInfo, TableInfo
from tablevault.store.shared import Item
from tablevault.values.records import Record

R = TypeVar("R")
encode = msgspec.json.encode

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


def decode(path: Path, kind: type[R]) -> R:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise refused(f"a record that cannot be read ({error})") from None


def refused(what: str) -> FormatError:
    return FormatError(f"the remote has {what}, so nothing was taken from it")


def read_change(path: Path) -> Change:
    if (found := decode(path, _Versioned).format) > FORMAT:
        problem = f"the remote has changes in format {found}, but this release reads up to format {FORMAT}"
        raise FormatError(f"{problem}; upgrade TableVault")
    change = decode(path, Change)
    check_items(change.items)
    return change


def check_items(items: Iterable[Item]) -> None:
    for item in items:
        check_name(item.id.isidentifier() if item.kind == "module" else _is_name(item.id), item.id)
        check_name(not item.table or _is_name(item.table), item.table)


def _is_name(text: str) -> bool:
    """An id holds a version, and so can be longer than a name."""
    return names.is_legal(text[:100]) and bool(re.fullmatch(r"[\w-]{1,150}", text, re.ASCII))


def check_name(is_fine: object, text: str) -> None:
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
        check_name(_is_name(each), each)
    return table


def checked_instance(instance_id: str, shared: SharedInstance) -> SharedInstance:
    info = shared.info
    check_name(info.id == instance_id and names.is_id(info.id), info.id)
    for name in (info.version, *(builder.name for builder in info.builders)):
        check_name(names.is_legal(name), name)
    for name in info.checksums:
        check_name(_FILE.fullmatch(name), name)
    for column in info.schema:
        check_name(_FOLDER.fullmatch(column.folder), column.folder)
    return shared


Find = Callable[[str], Path]
"""Gives the file with a checksum."""
_NO_TABLE = TableInfo(id="", name="", author="", operation="", created="")


class LooseInstance(Instance, frozen=True):
    """An instance that has no folder. Its files are found by their checksums."""

    find: Find = Path
    needs: Collection[str] = ()
    """Objects that the vault may lack, which an operation that uses it must take hold of."""

    @staticmethod
    def of(shared: SharedInstance, find: Find) -> "LooseInstance":
        return LooseInstance(Layout(Path()), _NO_TABLE, shared.info, shared.deleted, find=find)

    def path_of(self, checksum: str) -> Path:
        return self.find(checksum)

    listed_path = path_of

    def pin(self, objects: Objects) -> bool:
        return all(objects.adopt(each, self.find(each), quick=True) for each in self.needs)


def needed_objects(
    instances: Sequence[SharedInstance],
    segments: Sequence[SegmentInfo],
    corrections: Sequence[Item],
    find: Find,
    prepare: Callable[[Collection[str]], None] = lambda checksums: None,
) -> set[str]:
    """`prepare` is told of objects before any is opened."""
    needed: set[str] = set()

    def add(checksums: Iterable[str]) -> None:
        prepare(more := set(checksums) - needed)
        needed.update(more)

    loose = [LooseInstance.of(each, find) for each in instances]
    own = [archived_files(each.info) if each.archived else each.info.checksums for each in loose]
    files = [checksum for each in own for checksum in each.values()] + [each.checksum for each in segments]
    add([*files, *(each.record for each in corrections if each.record)])
    add(checksum for each in loose for checksum in each.listed_files())
    live = (each for each in loose if not each.archived)
    columns = {(c.checksum, c.manifest): each.stored(c.name) for each in live for c in each.artifact_columns}
    named = [checksum for c in columns.values() for part in c.artifacts() for checksum in part.values()]
    named += [name for each in segments if each.has_objects for name in segment_objects(find(each.checksum))]
    for table in {each.table for each in corrections}:  # those of earlier corrections may have been freed
        paths = (find(each.record) for each in corrections if each.table == table and each.record)
        named += artifacts_of(standing_among(each for path in paths for each in read_corrections(path)))
    add(named)
    return needed


def modules_of(instances: Iterable[SharedInstance]) -> set[str]:
    """The keys of the modules that they ran."""
    files = (file for each in instances if not each.deleted for file in attachments(each.info))
    return {f"module/{file.owner}" for file in files if file.folder == "code"}
