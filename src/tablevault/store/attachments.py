"""The files of an instance. To give instances another kind of file, add it to `KINDS`.

It is then verified, mended, pushed, merged, forgotten and archived as its entry says.
"""

from collections.abc import Iterable, Iterator
from typing import Literal

from tablevault.store import names, parts
from tablevault.store.parquet import PathOf, is_list
from tablevault.store.records import BuilderInfo, ColumnInfo, InstanceInfo
from tablevault.values.records import Record


class FileKind(Record, frozen=True):
    role: str
    """For messages. `{}` stands for the column or the builder that the file belongs to."""
    form: Literal["text", "file", "column", "ranges", "rows"]
    """A `column` may list its parts, and `ranges` may list other files. `rows` is a table in such ranges,
    with an entry for each row, which `InstanceBuilder` keeps in line with the rows by itself."""
    rows: Literal["follows", "stays", "goes"] = "stays"
    """What becomes of the file when rows are added, dropped or moved."""
    has_data: bool = False
    """It can hold something of users' cells."""
    is_archived: bool = False
    """It outlasts the deletion of its instance."""
    field: str | None = None
    """The field of the description that names it. With none, `checksums` alone does."""


KINDS = {
    "builders": FileKind('builder "{}"', "text", is_archived=True),
    "code": FileKind('module "{}"', "text", is_archived=True),
    "data": FileKind('column "{}"', "column", "follows", has_data=True, field="checksum"),
    "manifests": FileKind('the files of column "{}"', "file", "follows", has_data=True, field="manifest"),
    "marks": FileKind('the marks on column "{}"', "ranges", "follows", has_data=True, field="marks"),
    "arrivals": FileKind("the record of arrivals", "column", "follows", field="arrivals"),
    "calls": FileKind('the origins of builder "{}"', "ranges", "follows", is_archived=True, field="calls"),
    "sources": FileKind(
        'the source rows of builder "{}"', "rows", "follows", is_archived=True, field="source_rows"
    ),
    "cascades": FileKind('the cascade of builder "{}"', "ranges", has_data=True, field="cascade"),
    "blocks": FileKind('the block hashes of builder "{}"', "file", "goes", field="blocks"),
}
"""By the folder that the files lie in."""

DATA_FOLDERS = ("artifacts", *(folder for folder, kind in KINDS.items() if not kind.is_archived))
"""What deleting an instance removes. The rest moves to the archive."""


class Attachment(Record, frozen=True):
    """One file of an instance."""

    folder: str
    owner: str
    """The name of the column, builder or module that it belongs to."""
    checksum: str
    stem: str

    @property
    def kind(self) -> FileKind:
        return KINDS[self.folder]

    def path(self, path_of: PathOf) -> str:
        """In the instance's folder."""
        if self.kind.form == "text":
            return f"{self.folder}/{self.stem}.{'py' if self.folder == 'code' else 'yaml'}"
        return f"{self.folder}/{self.stem}.{'json' if is_list(path_of(self.checksum)) else 'parquet'}"

    def listed(self, path_of: PathOf) -> Iterable[str]:
        """The files that it lists, which lie only among the vault's objects. Artifacts are left out."""
        if self.kind.form == "column":
            return parts.listed_parts(self.checksum, path_of) if is_list(path_of(self.checksum)) else ()
        return parts.listed_ranges(self.checksum, path_of) if self.kind.form in ("ranges", "rows") else ()


def attachments(info: InstanceInfo) -> Iterator[Attachment]:
    """Every file of an instance but its description and its artifacts."""
    for number, column in enumerate(info.schema):
        yield from _named_by(column, column.name, file_stem(number, column))
    for column in info.arrivals.columns if info.arrivals else ():
        yield Attachment("arrivals", column.name, column.checksum, column.name)
    for builder in info.builders:
        yield from _named_by(builder, builder.name, builder.name)
    for path, checksum in info.checksums.items():
        folder, _, name = path.rpartition(".")[0].partition("/")
        if folder in KINDS and KINDS[folder].field is None:
            yield Attachment(folder, name, checksum, name)


def _named_by(record: ColumnInfo | BuilderInfo, owner: str, stem: str) -> Iterator[Attachment]:
    for folder, kind in KINDS.items():
        if kind.field and (value := getattr(record, kind.field, None)):
            yield Attachment(folder, owner, value if isinstance(value, str) else value.state, stem)


def archived_files(info: InstanceInfo) -> dict[str, str]:
    """The checksum of each file that outlasts an instance's deletion, by its path."""
    return {name: sum_ for name, sum_ in info.checksums.items() if name.partition("/")[0] not in DATA_FOLDERS}


def file_stem(number: int, column: ColumnInfo) -> str:
    return f"{number:04}-{names.slug(column.name)}"
