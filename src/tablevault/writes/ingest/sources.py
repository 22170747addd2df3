"""Tell what the source of an ingest is, and fetch one that is not a file on this machine."""

import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from tablevault.errors import ArgumentError
from tablevault.formats import limits
from tablevault.formats.documents.files import is_document
from tablevault.formats.tables.files import format_of
from tablevault.store.layout import Layout
from tablevault.store.names import url_scheme
from tablevault.store.watching import Watch, is_pattern, list_files, split_pattern

STANDARD_INPUT = "-"


def named_sources(source: object) -> list[str]:
    listed: list[Any] = list(source) if isinstance(source, list | tuple) else [source]
    for each in listed or [source]:
        if not isinstance(each, str | os.PathLike) or "\0" in str(each) or not str(each):
            given = repr(each) if isinstance(each, str) or not listed else type(each).__name__
            raise ArgumentError(
                "source is a folder, a file, a pattern, a list of files, or a pandas, Polars or Arrow table, "
                f"not {given}"
            )
    # A Path is never standard input, so that a file named "-" can be read.
    return [
        f"./{each}" if isinstance(each, os.PathLike) and str(each) == "-" else os.fspath(each)
        for each in listed
    ]


def is_local(source: str) -> bool:
    return source != STANDARD_INPUT and not url_scheme(source)


def existing_path(layout: Layout, source: str) -> Path:
    """The absolute path of a file, a folder, or a pattern that some file matches."""
    path = Path(os.path.abspath(os.path.expanduser(source)))
    if not os.path.exists(path) and not is_pattern(source):
        raise ArgumentError(f"there is no file or folder {path}.")
    if path.resolve().is_relative_to(layout.root):
        raise ArgumentError(
            f"{path} lies inside the vault; ingest from outside it, or use build with a reference"
        )
    return path


def watch_over(paths: Sequence[Path]) -> Watch:
    """Several table files or patterns, named from the folder that has them all."""
    for path in filter(Path.is_dir, paths):
        raise ArgumentError(f"{path} is a folder; a list holds table files, or patterns such as {path}/*.csv")
    tops = [str(each.parent) if each.exists() else split_pattern(str(each))[0] for each in paths]
    folder = os.path.commonpath(tops)
    return Watch(folder, True, files=tuple(each.relative_to(folder).as_posix() for each in paths))


def documents_in(source: str, path: Path | None, reading: Mapping[str, Any]) -> tuple[str, str | None] | None:
    """For a source of documents: the folder or zip file, and any pattern. A URL has no `path`."""
    if source == STANDARD_INPUT:
        return None
    place, names_format = str(path) if path else bucket_address(source), "format" in reading
    if path.is_dir() if path else source.endswith("/"):
        return place, None
    if path and not path.exists():
        files = [Path(each) for each in list_files(watch_over([path])).values()]
        top, rest = split_pattern(place)
    elif not path and "*" in place:
        top = place.partition("*")[0].rpartition("/")[0]
        files, rest = [Path(place)], place.removeprefix(f"{top}/")
    else:
        is_folder = place.lower().endswith(".zip") or not (path or format_of(place))
        return (place, None) if is_folder and not names_format else None
    has_documents = any(is_document(each) and not format_of(each) for each in files)
    return (top, f"./{rest}") if has_documents and reading.keys() <= {"encoding"} else None


def parquet_pattern(folder: Path) -> Path | None:
    """The pattern for a folder that is one table, as pandas and Spark write it. None for any other folder."""
    is_named = folder.suffix == ".parquet"
    if not folder.is_dir() or not (is_named or any(folder.glob("?*=*"))):
        return None
    files = [Path(name) for name in list_files(Watch(str(folder), True, recursive=True))]
    parts = [each for each in files if not each.name.startswith("_")]  # such as _SUCCESS
    is_table = all(each.suffix == ".parquet" and (is_named or "=" in each.parent.name) for each in parts)
    return folder / "**" / "*.parquet" if parts and is_table else None


def bucket_address(source: str) -> str:
    from tablevault.store.places.bucket import Url

    return str(Url.parse(source))


@contextmanager
def fetched(layout: Layout, sources: Sequence[str]) -> Iterator[dict[str, str]]:
    """The table files that some sources stand for: the name to record for each, by its path here."""
    found: dict[str, str] = {}
    with ExitStack() as cleanup:
        for source in sources:
            if source == STANDARD_INPUT:
                folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tablevault-input-"))
                found[_read_standard_input(os.path.join(folder, "standard input"))] = source
            elif url_scheme(source):
                found |= _download(source, cleanup)
            else:
                files = list_files(watch_over([existing_path(layout, source)])).values()
                found |= {each: each for each in files}
        yield found


def _read_standard_input(path: str) -> str:
    if sys.stdin is None or sys.stdin.isatty():
        raise ArgumentError("- stands for standard input, but nothing is piped in")
    stream = getattr(sys.stdin, "buffer", sys.stdin)
    with open(path, "wb") as file:
        while block := stream.read(1 << 20):
            file.write(block.encode() if isinstance(block, str) else block)
            limits.check_size("standard input", file.tell(), limits.MAX_TABLE_BYTES, "bytes or more")
    return path


def _download(source: str, cleanup: ExitStack) -> dict[str, str]:
    from tablevault.store.places.bucket import files_in, local_copy

    address, copy = bucket_address(source), cleanup.enter_context(local_copy(source))
    if copy.is_file():
        return {str(copy): address}
    if "*" not in address:
        raise ArgumentError(
            f"{address} is a folder. For its documents, end it with /; for tables, with /*.csv"
        )
    top = address.partition("*")[0].rpartition("/")[0]
    return {str(path): f"{top}/{name}" for name, path in files_in(copy).items()}
