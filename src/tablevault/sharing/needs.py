"""The objects that shared records rely on."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tablevault.sharing.records import SharedInstance
from tablevault.store.attachments import archived_files
from tablevault.store.corrections import artifacts_of, read_corrections, standing_among
from tablevault.store.instances import Instance
from tablevault.store.layout import Layout
from tablevault.store.records import SegmentInfo, TableInfo
from tablevault.store.shared import Item
from tablevault.store.workspace import segment_objects

PathOf = Callable[[str], Path]

_NO_TABLE = TableInfo(id="", name="", author="", operation="", created="")


@dataclass(frozen=True)
class LooseInstance(Instance):
    """An instance that has no folder. Its files are found by their checksums."""

    find: PathOf = Path

    @staticmethod
    def of(shared: SharedInstance, find: PathOf) -> "LooseInstance":
        return LooseInstance(Layout(Path()), _NO_TABLE, shared.info, shared.deleted, find=find)

    def path_of(self, checksum: str) -> Path:
        return self.find(checksum)

    listed_path = path_of


def needed_objects(
    instances: Sequence[SharedInstance],
    segments: Sequence[SegmentInfo],
    corrections: Sequence[Item],
    find: PathOf,
    prepare: Callable[[Collection[str]], None] = lambda checksums: None,
) -> set[str]:
    """`prepare` is told of objects before any is opened."""
    needed: set[str] = set()

    def add(checksums: Iterable[str]) -> None:
        prepare(more := set(checksums) - needed)
        needed.update(more)

    loose = [LooseInstance.of(each, find) for each in instances]
    own = ((archived_files(each.info) if each.archived else each.info.checksums).values() for each in loose)
    add(
        [
            *(checksum for files in own for checksum in files),
            *(each.checksum for each in segments),
            *(each.record for each in corrections if each.record),
        ]
    )
    add(checksum for each in loose for checksum in each.listed_files())
    columns = {
        (column.checksum, column.manifest): each.stored(column.name)
        for each in loose
        if not each.archived
        for column in each.artifact_columns
    }
    named = [
        checksum for column in columns.values() for files in column.artifacts() for checksum in files.values()
    ]
    named += [name for each in segments if each.has_objects for name in segment_objects(find(each.checksum))]
    for table in {each.table for each in corrections}:  # those of earlier corrections may have been freed
        files = (find(each.record) for each in corrections if each.table == table and each.record)
        named += artifacts_of(standing_among(each for path in files for each in read_corrections(path)))
    add(named)
    return needed
