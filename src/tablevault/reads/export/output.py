"""Choose a format, and write it to one file or to standard output."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import pandas as pd

from tablevault.errors import ArgumentError, suggest
from tablevault.reads.export import excel, formats, placing
from tablevault.reads.export.buckets import BucketTarget
from tablevault.reads.export.cells import Cells
from tablevault.store.locations import url_scheme
from tablevault.values.convert import to_frame
from tablevault.values.wording import visible

STANDARD_OUTPUT = "-"
DATA_FORMATS = ("parquet", "csv", "jsonl", "excel")
_BINARY = ("parquet", "excel")
_SUFFIXES = {
    ".prov.json": "prov",
    ".openlineage.jsonl": "openlineage",
    ".parquet": "parquet",
    ".csv": "csv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".xlsx": "excel",
}


def named_format(given: str | None, known: Sequence[str]) -> str | None:
    if given is None:
        return None
    kind = _SUFFIXES.get(f".{given}".lower(), str(given).lower())
    if kind not in known:
        raise ArgumentError(f"format is one of {', '.join(known)}, not {given!r}.{suggest(given, known)}")
    return kind


def implied_format(target: Path | None, known: Sequence[str]) -> str:
    """That of a file's suffix, or JSONL for standard output."""
    if target is None:
        return "jsonl"
    suffixes = {suffix: kind for suffix, kind in _SUFFIXES.items() if kind in known}
    for suffix, kind in suffixes.items():
        if target.name.lower().endswith(suffix):
            return kind
    raise ArgumentError(
        f'the name "{target.name}" does not tell the format; end it with one of {", ".join(suffixes)}, '
        "or pass format"
    )


def check_raw(raw: bool, kind: str) -> None:
    if raw and kind != "csv":
        raise ArgumentError(f"raw applies to CSV only, and this export is {kind}")


def write_data(cells: Cells, path: Path, kind: str, name: str, *, raw: bool) -> None:
    """`name` is the table's, for a sheet and for errors."""
    if kind == "excel":
        excel.write_workbook(cells, path, name)
    elif kind == "csv":
        formats.write_csv(cells, path, raw=raw)
    else:
        (formats.write_parquet if kind == "parquet" else formats.write_jsonl)(cells, path)


def print_file(kind: str, write: Callable[[Path], None]) -> None:
    """Have `write` make a whole file first, so that nothing is printed before an error."""
    stream = getattr(sys.stdout, "buffer", None)  # a notebook has none
    is_screen = stream is None or sys.stdout.isatty()
    if is_screen and kind in _BINARY:
        raise ArgumentError(f"{kind} is not text, so it cannot be shown; name a file, or redirect the output")
    with tempfile.TemporaryDirectory(prefix="tablevault-export-") as folder:
        with placing.writing_to("standard output"):
            write(path := Path(folder, "data"))
        sys.stdout.flush()
        with path.open("rb") as file:
            if stream is None or is_screen:
                sys.stdout.writelines(visible(line.decode("utf-8-sig")) for line in file)
            else:
                shutil.copyfileobj(file, stream)
        sys.stdout.flush()


def result_writer(
    path: str | os.PathLike[str], vault: Path, format: str | None, raw: bool
) -> Callable[[pd.DataFrame], list[Path] | list[str]]:
    """Check where a query's result is to go, before the query runs. Gives the function that writes it."""
    if not url_scheme(path):
        return _local_writer(path, vault, format, raw)
    bucket = BucketTarget(path)
    kind = named_format(format, DATA_FORMATS) or implied_format(bucket.name, DATA_FORMATS)
    check_raw(raw, kind)
    return lambda result: bucket.publish(
        lambda local: _local_writer(local, vault, kind, raw)(result), placing.Places.beside
    )


def _local_writer(
    path: str | os.PathLike[str], vault: Path, format: str | None, raw: bool
) -> Callable[[pd.DataFrame], list[Path]]:
    target = None if path == STANDARD_OUTPUT else placing.checked_target(path, vault)
    kind = named_format(format, DATA_FORMATS) or implied_format(target, DATA_FORMATS)
    check_raw(raw, kind)

    def write(result: pd.DataFrame) -> list[Path]:
        cells = Cells.of(to_frame(result))
        if target is None:
            print_file(kind, lambda file: write_data(cells, file, kind, "result", raw=raw))
            return []
        places = placing.Places.beside(target)
        with placing.staging(target) as staging:
            places.check_replaceable()
            write_data(cells, staging.emptied() / target.name, kind, "result", raw=raw)
            return staging.publish(places.paths)

    return write
