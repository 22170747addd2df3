"""Rows on their way into a table, from files, a folder or a dataframe."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, cast, get_args

from tablevault.errors import ArgumentError, suggest
from tablevault.formats.tables.options import ReadOptions
from tablevault.store.records import Watched
from tablevault.store.watching import Watch, survey
from tablevault.values.text import printable

IngestMode = Literal["replace", "append", "upsert"]
FILE_NAME, ARTIFACT_NAME = "file_name", "artifact_name"


@dataclass(frozen=True)
class Batch:
    """The rows of one file, folder or dataframe. They are read only if they are needed."""

    read: Callable[[], Mapping[str, Any]]
    path: str | None = None
    checksum: str | None = None
    documents: Mapping[str, tuple[str, str]] | None = None
    """Of a folder: each file's path and checksum, by its `file_name`. They are not copied in yet."""
    is_typed: bool = False
    """Its columns have their declared types already."""

    @property
    def name(self) -> str:
        """For messages."""
        if self.path in (None, "-"):
            return "standard input" if self.path else "the dataframe"
        return printable(os.path.basename(str(self.path).rstrip("/")))


@dataclass(frozen=True)
class Incoming:
    batches: Sequence[Batch]
    mode: IngestMode = "replace"
    watched: Watched | None = None
    only_new_files: bool = False
    """A file that was taken in before, and has not changed since, is passed over."""
    keeps_failed: bool = False
    """A cell that cannot be stored is failed, and not an error."""


def check_mode(mode: object) -> IngestMode:
    if mode not in (modes := get_args(IngestMode)):
        raise ArgumentError(f"mode is replace, append or upsert, not {mode!r}.{suggest(mode, modes)}")
    return cast(IngestMode, mode)


def from_table_files(
    watch: Watch, mode: IngestMode, options: ReadOptions, dtypes: Mapping[str, str] | None
) -> Incoming:
    from tablevault.formats.tables.files import read_table

    watched, files = survey(watch)
    batches = [
        Batch(partial(read_table, Path(path), options, dtypes, in_slices=True), printable(path), sum_)
        for path, sum_ in files.values()
    ]
    return Incoming(batches, mode, watched, only_new_files=mode != "replace" and watch.has_pattern)


def from_folder(watch: Watch, mode: IngestMode) -> Incoming:
    watched, files = survey(watch)
    documents = {printable(name): file for name, file in files.items()}
    names = [printable(name) for name in files]
    batch = Batch(lambda: {FILE_NAME: names}, printable(watch.path), documents=documents)
    return Incoming([batch], mode, watched, keeps_failed=True)
