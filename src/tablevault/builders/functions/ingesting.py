"""The built-in module `ingesting`: index functions whose rows may join those that a table has."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from tablevault.builders.functions.table_generation import read_options
from tablevault.formats.incoming import Incoming, check_mode, from_folder, from_table_files
from tablevault.store.watching import Watch, folder_patterns


def table_files(
    folder_dir: str,
    files: Sequence[str],
    mode: str = "replace",
    options: dict[str, Any] | None = None,
    dtypes: dict[str, str] | None = None,
) -> Incoming:
    """The rows of several table files. `files` are paths from the folder, or patterns such as `*.csv`."""
    watch = Watch(os.path.abspath(folder_dir), True, files=folder_patterns(None, files))
    return from_table_files(watch, check_mode(mode), read_options(options or {}), dtypes)


def folder(folder_dir: str, glob: str | Sequence[str] | None = None, mode: str = "replace") -> Incoming:
    """A row for each file in a folder, at any depth: `file_name` and `artifact_name`."""
    watch = Watch(os.path.abspath(folder_dir), True, folder_patterns(None, glob), recursive=True)
    return from_folder(watch, check_mode(mode))


def bucket_folder(
    cleanup: ExitStack, folder_dir: str, glob: str | Sequence[str] | None = None, mode: str = "replace"
) -> Incoming:
    """As `folder`, for a URL. The files are there until `cleanup` closes, and nothing watches them."""
    from tablevault.store.places.copies import local_copy

    copy = cleanup.enter_context(local_copy(f"{folder_dir}/", patterns=folder_patterns(None, glob)))
    incoming = folder(str(copy), glob, mode)
    return replace(incoming, batches=[replace(incoming.batches[0], path=folder_dir)], watched=None)
