"""Rows on their way into a table, from files, a folder or a dataframe."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Literal, cast, get_args

import msgspec
import numpy as np

from tablevault.errors import ArgumentError, suggest
from tablevault.store.records import Watched
from tablevault.store.watching import GoneError
from tablevault.values.plain import Failure
from tablevault.values.records import Record
from tablevault.values.text import printable

IngestMode = Literal["replace", "append", "upsert"]
FILE_NAME, ARTIFACT_NAME = "file_name", "artifact_name"
_UNSAVED = "its formula has no saved result. Open the workbook in a spreadsheet program and save it"
_ERROR = "its formula gives an error, such as #DIV/0! or #N/A. Mend it, or put that in null_values="
FORMULA_FAILURES = {"unsaved": Failure(_UNSAVED), "error": Failure(_ERROR)}
"""A workbook's cells that have no value. These are failed in the table, and do not stop an ingest."""


class ColumnsWithGaps(dict[str, Any]):
    """The columns of some records. A field that a record leaves out is null, and an upsert passes it over."""

    def __init__(self, columns: Mapping[str, Any], records: Sequence[Mapping[str, Any]]) -> None:
        super().__init__(columns)
        found: dict[str, list[int]] = {name: [] for name in columns}
        if any(len(record) < len(columns) for record in records):
            for row, record in enumerate(records):
                for name in record:
                    found[name].append(row)
        self.given = {name: np.array(rows) for name, rows in found.items() if 0 < len(rows) < len(records)}
        """For each field that some records leave out, the rows that have it."""


class Batch(Record, frozen=True):
    """The rows of one file, folder, query or dataframe. They are read only if they are needed."""

    read: Callable[..., Mapping[str, Any]]
    path: str | None = None
    checksum: str | None = None
    documents: Mapping[str, tuple[str, str]] | None = None
    """Of a folder: each file's path and checksum, by its `file_name`. They are not copied in yet."""
    is_typed: bool = False
    """Its columns have their declared types already."""
    takes_as_text: bool = False
    """Its types are inferred, and `read` takes `as_text`: the columns to leave as they are written."""
    query: str | None = None
    """Of a database."""
    options: Mapping[str, Any] = {}
    """Of a table file: how it is read."""

    @property
    def name(self) -> str:
        """For messages."""
        if self.query:
            return "the query's result"
        if self.path in (None, "-"):
            return "standard input" if self.path else "the dataframe"
        return printable(os.path.basename(str(self.path).rstrip("/")))


class Incoming(Record, frozen=True):
    batches: Sequence[Batch]
    mode: IngestMode = "replace"
    watched: Watched | None = None
    only_new_files: bool = False
    """A file that was taken in before, and has not changed since, is passed over."""
    keeps_failed: bool = False
    """A cell that cannot be stored is failed, and not an error."""
    gone: GoneError | None = None
    """The files whose rows were to join a table are no longer there. The rows that they gave it stay."""
    cleanup: ExitStack = msgspec.field(default_factory=ExitStack)
    """Removes the files that were downloaded, unzipped or spooled."""


def check_mode(mode: object) -> IngestMode:
    if mode not in (modes := get_args(IngestMode)):
        raise ArgumentError(f"mode is replace, append or upsert, not {mode!r}.{suggest(mode, modes)}")
    return cast(IngestMode, mode)
