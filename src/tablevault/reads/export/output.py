"""Choose a format, and send its files to a path, a bucket or standard output."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import pandas as pd

from tablevault.errors import ArgumentError, suggest
from tablevault.reads.export import formats, placing
from tablevault.reads.export.formats import ExportedCells
from tablevault.reads.export.placing import BucketTarget, Places
from tablevault.store.names import url_scheme
from tablevault.values.convert import to_frame
from tablevault.values.wording import visible

DATA_FORMATS = ("parquet", "csv", "jsonl", "excel")
DATASET = "huggingface"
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


Write = Callable[[Path, Places | None], None]
"""Writes the data at a path in an empty folder. With `Places`, the export's other files go beside it."""


class Destination:
    """Where an export goes, and in which of the `known` formats. Raises `ArgumentError` before any work."""

    def __init__(
        self, path: str | os.PathLike[str], vault: Path, format: str | None, known: Sequence[str], raw: bool
    ) -> None:
        kind = _named_format(format, known)
        self._vault, self._is_folder = vault, kind == DATASET
        self._bucket = BucketTarget(path, is_folder=self._is_folder) if url_scheme(path) else None
        self.target: Path | None = None
        """None for standard output."""
        if self._bucket:
            self.target = self._bucket.name
        elif path != "-":
            self.target = placing.checked_target(path, vault, is_folder=self._is_folder)
        self.kind = kind or _implied_format(self.target, known)
        if raw and self.kind != "csv":
            raise ArgumentError(f"raw applies to CSV only, and this export is {self.kind}")

    def publish(self, write: Write) -> list[Path] | list[str]:
        """The paths or URLs written."""
        if self.target is None:
            _print_file(self.kind, lambda file: write(file, None))
            return []
        if self._bucket:
            return self._bucket.publish(partial(self._publish_mirror, write), self._places)
        return self._publish_locally(write, self.target)

    def _places(self, target: Path) -> Places | None:
        """None for a format that is one file with nothing beside it."""
        if self._is_folder:
            return Places.of_dataset(target)
        return Places.beside(target) if self.kind in DATA_FORMATS else None

    def _publish_mirror(self, write: Write, local: Path) -> list[Path]:
        target = placing.checked_target(local, self._vault, is_folder=self._is_folder)
        return self._publish_locally(write, target)

    def _publish_locally(self, write: Write, target: Path) -> list[Path]:
        places = self._places(target)
        paths = places.paths if places else [target]
        with placing.staging(paths[0]) as staging:
            if places:
                places.check_replaceable()
            write(staging.new / paths[0].name, places)
            return [each for each in staging.publish(paths) if not (places and each == places.listing)]


def _named_format(given: str | None, known: Sequence[str]) -> str | None:
    if given is None:
        return None
    kind = _SUFFIXES.get(f".{given}".lower(), str(given).lower())
    if kind not in known:
        raise ArgumentError(f"format is one of {', '.join(known)}, not {given!r}.{suggest(given, known)}")
    return kind


def _implied_format(target: Path | None, known: Sequence[str]) -> str:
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


def write_data(cells: ExportedCells, path: Path, kind: str, name: str, *, raw: bool) -> None:
    """`name` is the table's, for a sheet and for errors."""
    if kind == "excel":
        formats.write_workbook(cells, path, name)
    elif kind == "csv":
        formats.write_csv(cells, path, raw=raw)
    else:
        (formats.write_parquet if kind == "parquet" else formats.write_jsonl)(cells, path)


def _print_file(kind: str, write: Callable[[Path], None]) -> None:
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
    destination = Destination(path, vault, format, DATA_FORMATS, raw)

    def write(result: pd.DataFrame, file: Path, _: Places | None) -> None:
        write_data(ExportedCells.of(to_frame(result)), file, destination.kind, "result", raw=raw)

    return lambda result: destination.publish(partial(write, result))
