"""Where an export goes, and in which format: a folder, a bucket or standard output.

It never goes into the vault, or over files that the user did not name and no export made.
"""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from tablevault.errors import ArgumentError, StorageError, suggest
from tablevault.reads.export import formats
from tablevault.reads.export.formats import ExportedCells
from tablevault.store import disk, system
from tablevault.store.names import url_scheme
from tablevault.store.places import bucket
from tablevault.store.places.bucket import BucketPlace, Url
from tablevault.store.places.place import Listed, for_each
from tablevault.values.convert import to_frame
from tablevault.values.records import Record
from tablevault.values.wording import visible

DATA_FORMATS = ("parquet", "csv", "jsonl", "excel")
LINEAGE_FORMATS = ("prov", "openlineage")
DATASET = "huggingface"
FORMATS = (*DATA_FORMATS, DATASET, *LINEAGE_FORMATS)
DATASET_FILE, DATASET_PROVENANCE = "data/train-00000-of-00001.parquet", "provenance.json"
_BINARY = ("parquet", "excel")
_SUFFIXES = {".prov.json": "prov", ".openlineage.jsonl": "openlineage"}
_SUFFIXES |= {".parquet": "parquet", ".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".xlsx": "excel"}
_MAKE_ROOM = "move it, or use another name"


class Places(Record, frozen=True):
    """All that an export may write or replace. They share one folder."""

    data: Path
    provenance: Path
    artifacts: Path
    listing: Path
    """A hidden list of the files written, where there are several and no provenance file lists them."""
    card: Path | None = None
    """Only a dataset has one, and then `data` is a folder."""

    @property
    def paths(self) -> list[Path]:
        return list(filter(None, (self.data, self.card, self.provenance, self.artifacts, self.listing)))

    def check_replaceable(self, shown: Callable[[Path], str] = str) -> None:
        """What the user did not name is replaced only if an earlier export lists it."""
        for each in (self.provenance, self.listing):
            if each.is_dir():
                raise ArgumentError(f"the folder {shown(each)} is in the way of the provenance file; move it")
        listed, guarded = _listed_in(self.provenance) | _listed_in(self.listing), [self.artifacts]
        if self.card:
            guarded += [self.data, self.card, *([] if _listed_in(self.provenance) else [self.provenance])]
        for top in filter(os.path.lexists, guarded):
            for each in (top, *top.rglob("*")):
                is_file = each.is_symlink() or not each.is_dir()
                if is_file and each.relative_to(top.parent).as_posix() not in listed:
                    raise ArgumentError(f"{shown(each)} is in the way, and no export wrote it; {_MAKE_ROOM}")
        if self.card and self.card.is_file() and disk.checksum(self.card) != listed[self.card.name]:
            raise ArgumentError(f"{shown(self.card)} was edited after its export; {_MAKE_ROOM}")


def _listed_in(record: Path) -> dict[str, str]:
    try:
        return dict(json.loads(record.read_bytes())["files"])
    except (OSError, ValueError, LookupError, TypeError):
        return {}


Write = Callable[[Path, Places | None], None]
"""Writes the data at a path in an empty folder. With `Places`, the export's other files go beside it."""


class Destination:
    """Where an export goes, and in which of the `known` formats. Raises `ArgumentError` before any work."""

    def __init__(
        self, path: str | os.PathLike[str], vault: Path, format: str | None, known: Sequence[str], raw: bool
    ) -> None:
        kind = None if format is None else _SUFFIXES.get(f".{format}".lower(), str(format).lower())
        if kind is not None and kind not in known:
            hint = suggest(format, known)
            raise ArgumentError(f"format is one of {', '.join(known)}, not {format!r}.{hint}")
        self._vault, self._is_folder, self.raw = vault, kind == DATASET, raw
        self._bucket: BucketPlace | None = None
        self.target: Path | None = None
        """None for standard output. With a bucket, the path inside it."""
        if url_scheme(path):
            address = Url.parse(path)
            if not self._is_folder and (not address.key or os.fspath(path).endswith("/")):
                raise ArgumentError(f"{address} is not a file; name the file to write, such as table.csv")
            self._bucket = BucketPlace(address if self._is_folder else address.parent)
            self.target = Path("" if self._is_folder else address.name)
        elif path != "-":
            self.target = _checked_target(path, vault, is_folder=self._is_folder)
        self.kind = kind or _implied_format(self.target, known)
        if raw and self.kind != "csv":
            raise ArgumentError(f"raw applies to CSV only, and this export is {self.kind}")

    def publish(self, write: Write) -> list[Path] | list[str]:
        """The paths or URLs written."""
        if self.target is None:
            _print_file(self.kind, write)
            return []
        if (place := self._bucket) is None:
            return _publish_locally(self.target, self._places(self.target), write)
        # The export is made in a temporary folder that mirrors the bucket, and the difference is uploaded.
        with _writing_to(place.name), tempfile.TemporaryDirectory(prefix="tablevault-") as name:
            folder = Path(os.path.realpath(name))
            target = _checked_target(folder / self.target, self._vault, is_folder=self._is_folder)
            places = self._places(target)
            old = _mirror(place, places, folder) if places else set()
            written = _publish_locally(target, places, write)
            _replace_uploads(place, old, bucket.files_in(folder), places)
            return [f"{place.name}/{each.relative_to(folder).as_posix()}" for each in written]

    def write_data(self, cells: ExportedCells, path: Path, name: str) -> None:
        """`name` is the table's, for a sheet and for errors."""
        if self.kind == "excel":
            formats.write_workbook(cells, path, name)
        elif self.kind == "csv":
            formats.write_csv(cells, path, raw=self.raw)
        else:
            (formats.write_jsonl if self.kind == "jsonl" else formats.write_parquet)(cells, path)

    def _places(self, target: Path) -> Places | None:
        """None for a format that is one file with nothing beside it."""
        if self._is_folder:
            beside = (DATASET_PROVENANCE, "artifacts", ".tablevault-files.json", "README.md")
            return Places((target / DATASET_FILE).parent, *(target / name for name in beside))
        if self.kind not in DATA_FORMATS:
            return None
        names = (f"{target.name}.provenance.json", f"{target.name}.artifacts", f".{target.name}.files.json")
        return Places(target, *map(target.with_name, names))


def result_writer(
    path: str | os.PathLike[str], vault: Path, format: str | None, raw: bool
) -> Callable[[pd.DataFrame], list[Path] | list[str]]:
    """Check where a query's result is to go, before the query runs. Gives the function that writes it."""
    destination = Destination(path, vault, format, DATA_FORMATS, raw)

    def write(result: pd.DataFrame, file: Path, _: Places | None) -> None:
        cells = ExportedCells(to_frame(result).columns, np.ones(len(result), bool))
        destination.write_data(cells, file, "result")

    return lambda result: destination.publish(partial(write, result))


def _implied_format(target: Path | None, known: Sequence[str]) -> str:
    """That of a file's suffix, or JSONL for standard output."""
    if target is None:
        return "jsonl"
    suffixes = {suffix: kind for suffix, kind in _SUFFIXES.items() if kind in known}
    for suffix, kind in suffixes.items():
        if target.name.lower().endswith(suffix):
            return kind
    advice = f"end it with one of {', '.join(suffixes)}, or pass format"
    raise ArgumentError(f'the name "{target.name}" does not tell the format; {advice}')


def _print_file(kind: str, write: Write) -> None:
    """Have `write` make a whole file first, so that nothing is printed before an error."""
    stream = getattr(sys.stdout, "buffer", None)  # a notebook has none
    is_screen = stream is None or sys.stdout.isatty()
    if is_screen and kind in _BINARY:
        raise ArgumentError(f"{kind} is not text, so it cannot be shown; name a file, or redirect the output")
    with tempfile.TemporaryDirectory(prefix="tablevault-export-") as folder:
        with _writing_to("standard output"):
            write(path := Path(folder, "data"), None)
        sys.stdout.flush()
        with path.open("rb") as file:
            if stream is None or is_screen:
                sys.stdout.writelines(visible(line.decode("utf-8-sig")) for line in file)
            else:
                shutil.copyfileobj(file, stream)
        sys.stdout.flush()


def _checked_target(path: object, vault: Path, *, is_folder: bool) -> Path:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise ArgumentError(f"export takes the path of a file to write, not {path!r}")
    given = os.path.expanduser(text)
    try:
        # Links are followed, so that the file checked is the file written.
        target = Path(os.path.realpath(given))
    except UnicodeEncodeError:
        raise ArgumentError(f"the file system cannot spell the path {text!r}") from None
    if any(os.path.exists(each) and each.samefile(vault) for each in (target, *target.parents)):
        raise ArgumentError(f"{text} is inside the vault, which only operations change; export elsewhere")
    if is_folder:
        if os.path.exists(target) and not os.path.isdir(target):
            raise ArgumentError(f"{text} is a file, and this format is a folder; use another name")
    elif given.endswith(("/", os.sep)) or (os.path.exists(target) and not os.path.isfile(target)):
        raise ArgumentError(f"{text} is not a file; name the file to write, such as table.csv")
    return target


def _publish_locally(target: Path, places: Places | None, write: Write) -> list[Path]:
    """Write in a hidden folder on the target's file system, so that renames publish all the files or none."""
    paths = places.paths if places else [target]
    with _writing_to(paths[0]):
        nearest = next(each for each in paths[0].parents if os.path.exists(each))
        with tempfile.TemporaryDirectory(prefix=".tablevault-export-", dir=nearest) as folder:
            (new := Path(folder, "new")).mkdir()
            if places:
                places.check_replaceable()
            write(new / paths[0].name, places)
            return [each for each in _replace_all(paths, new) if not (places and each == places.listing)]


def _replace_all(paths: Sequence[Path], new: Path) -> list[Path]:
    """Replace `paths` with the files of those names in `new`. One that was not written is removed.

    The first is the data. It leaves first and arrives last, so that even a kill never leaves it
    beside another export's provenance or artifacts.
    """
    (old := new.with_name("old")).mkdir()
    system.sync([each for each in new.rglob("*") if each.is_file()])
    paths[0].parent.mkdir(parents=True, exist_ok=True)
    written = [path for path in paths if (new / path.name).exists()]
    moves = [(path, old / path.name) for path in paths if len(paths) > 1 and os.path.lexists(path)]
    moves += [(new / path.name, path) for path in reversed(written)]
    done = []
    try:
        for source, target in moves:
            done.append((source, target))
            os.replace(source, target)
    except BaseException:
        for source, target in reversed(done):
            if not os.path.lexists(source):
                os.replace(target, source)
        raise
    system.sync([paths[0].parent])
    return written


@contextmanager
def _writing_to(target: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = "Check the path, its free space and its permissions, then try again."
        raise StorageError(f"cannot export to {target}: {error.strerror or error}. {advice}") from error


def _mirror(place: BucketPlace, places: Places, folder: Path) -> set[str]:
    """Stand in for what the export would replace, so that a folder's rules apply. Gives the keys."""
    found = []
    for path in places.paths:
        if path == places.artifacts or (path == places.data and places.card):
            found += bucket.files_below(place, path.name)
        elif (size := place.size(path.name)) is not None:
            found.append(Listed(path.name, size))
    read = {each.name for each in (places.provenance, places.listing, places.card) if each}
    bucket.download_files(place, [each for each in found if each.key in read], folder)
    for each in found:
        if each.key not in read:
            bucket.reserved(place, each.key, folder)
    places.check_replaceable(lambda path: place.name_of(path.relative_to(folder).as_posix()))
    return {each.key for each in found}


def _replace_uploads(place: BucketPlace, old: set[str], new: dict[str, Path], places: Places | None) -> None:
    """The data leaves first and arrives last, so it is never beside another export's provenance.

    Each other file is at all times in a list of files there, so that the next try may replace it.
    """
    if places is None or len(old | new.keys()) == 1:
        bucket.upload_files(place, new)
        return
    lists = {places.provenance.name, places.listing.name}
    data = {key for key in old | new.keys() if key.partition("/")[0] == places.data.name}

    def send(keys: Collection[str]) -> None:
        bucket.upload_files(place, {key: path for key, path in new.items() if key in keys})

    for_each(place.delete, old & data)
    card = {places.card.name} if places.card else set()
    for_each(place.delete, (old - data - lists - new.keys()) | (old & card))
    send(lists)
    for_each(place.delete, (old & lists) - new.keys())
    send(new.keys() - lists - data)
    send(data)
