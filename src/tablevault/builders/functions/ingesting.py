"""The built-in module `ingesting`: the index functions that `ingest` writes into a table's builders."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from tablevault.builders.functions.table_generation import Dtypes, Options, read_options
from tablevault.errors import ArgumentError
from tablevault.formats.databases import database_address, read_query
from tablevault.formats.incoming import FILE_NAME, Batch, Incoming, IngestMode, check_mode
from tablevault.formats.packages import unzip
from tablevault.store.names import url_scheme
from tablevault.store.records import Watched
from tablevault.store.watching import GoneError, Watch, any_glob, folder_patterns, is_deep, survey
from tablevault.values.text import printable


def table_file(path: str, options: Options = None, dtypes: Dtypes = None) -> Incoming:
    """The rows of one table file. A cell that does not fit its type is failed."""
    return _from_table_files(Watch(os.path.abspath(path)), "replace", options, dtypes).but(keeps_failed=True)


def table_files(
    folder_dir: str,
    files: Sequence[str],
    mode: str = "replace",
    options: Options = None,
    dtypes: Dtypes = None,
) -> Incoming:
    """The rows of several table files. `files` are paths from the folder, or patterns such as `*.csv`."""
    watch = Watch(os.path.abspath(folder_dir), True, files=folder_patterns(None, files))
    try:
        return _from_table_files(watch, check_mode(mode), options, dtypes)
    except GoneError as error:
        return Incoming([], check_mode(mode), gone=error)


def _from_table_files(watch: Watch, mode: IngestMode, options: Options, dtypes: Dtypes) -> Incoming:
    from tablevault.formats.tables.files import read_table

    read = partial(read_table, options=read_options(options or {}), dtypes=dtypes, in_slices=True)
    watched, files = survey(watch)
    batches = [
        Batch(partial(read, Path(path)), printable(path), checksum, takes_as_text=True, options=options or {})
        for path, checksum in files.values()
    ]
    return Incoming(batches, mode, watched, only_new_files=mode != "replace" and watch.has_pattern)


def folder(folder_dir: str, glob: str | Sequence[str] | None = None, mode: str = "replace") -> Incoming:
    """A row for each file in a folder or a zip file, at any depth: `file_name` and `artifact_name`."""
    patterns, is_local = folder_patterns(None, glob), not url_scheme(folder_dir)
    is_zip = folder_dir.lower().endswith(".zip") and not os.path.isdir(folder_dir)
    is_shallow = bool(patterns) and all(each.startswith("./") and not is_deep(each[2:]) for each in patterns)
    with ExitStack() as cleanup:
        if is_local:
            folder_dir = place = os.path.abspath(folder_dir)
        else:
            from tablevault.store.places.bucket import local_copy

            copy = local_copy(folder_dir) if is_zip else local_copy(f"{folder_dir}/", patterns=patterns)
            place = str(cleanup.enter_context(copy))
        documents_in = partial(Watch, folder=True, patterns=patterns, recursive=not is_shallow)
        try:
            watched, files = survey(Watch(place) if is_zip else documents_in(place))
        except GoneError as error:
            return Incoming([], check_mode(mode), gone=error)
        if is_zip:
            unzipped = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tablevault-unzipped-"))
            unzip(Path(place), Path(unzipped), any_glob(patterns or ["*"]))
            if not (files := survey(documents_in(unzipped))[1]):
                raise ArgumentError(f"{folder_dir} holds no file{f' that matches {glob}' if glob else ''}")
        documents = {printable(name): file for name, file in files.items()}
        names = {FILE_NAME: list(map(printable, files))}
        batch = Batch(lambda: dict(names), printable(folder_dir), documents=documents)
        local = watched if is_local else None
        return Incoming([batch], check_mode(mode), local, keeps_failed=True, cleanup=cleanup.pop_all())


def database(address: str, query: str, mode: str = "replace") -> Incoming:
    """The rows that a query gives. `address` is a `postgresql://` URL, or the path of an SQLite file."""
    address = database_address(address)
    watched = Watched(builder="", path=address, checksum="", stamp="", query=query)
    with ExitStack() as cleanup:
        file = cleanup.enter_context(tempfile.TemporaryFile(prefix="tablevault-"))
        columns = read_query(address, query, file)
        batch = Batch(lambda: columns, address, query=query)
        return Incoming([batch], check_mode(mode), watched, cleanup=cleanup.pop_all())
