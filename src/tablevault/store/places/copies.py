"""Copy ordinary files from and to a bucket."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from tablevault.errors import NotFoundError
from tablevault.store.places.bucket import BucketPlace, Url
from tablevault.store.places.place import Listed, Meter, Place, RemoteError, for_each, is_safe_key
from tablevault.store.watching import any_glob


@contextmanager
def local_copy(url: str | os.PathLike[str], *, patterns: Sequence[str] = ()) -> Iterator[Path]:
    """A temporary copy of a file, or of a folder, under its own name.

    Of a folder, only the files that match one of `patterns` are copied, if any is given. A URL with `*` in
    it stands for the folder above that part, with the rest as a pattern that the files must match too.
    """
    given = address = Url.parse(url)
    filters = [any_glob(patterns)] if patterns else []
    if "*" in given.key:
        top, _, _ = given.key.partition("*")[0].rpartition("/")
        address = replace(given, key=top)
        filters.append(any_glob([f"./{given.key.removeprefix(top).lstrip('/')}"]))
    place = BucketPlace(address.parent)
    may_be_file = given.key and given == address and not os.fspath(url).endswith("/")
    if may_be_file and (size := place.size(address.name)) is not None:
        files = [Listed(address.name, size)]
    else:
        inside = f"{address.name}/" if address.key else ""
        named = ((file, file.key.removeprefix(inside)) for file in files_below(place, address.name))
        files = [file for file, name in named if all(each.fullmatch(name) for each in filters)]
    if not files:
        matching = f" that matches {' or '.join(patterns)}" if patterns else ""
        raise NotFoundError(f"there is no file to read at {given}{matching}")
    with tempfile.TemporaryDirectory(prefix="tablevault-copy-") as temporary:
        folder = Path(temporary) if address.key else Path(temporary, address.bucket)
        download_files(place, files, folder)
        yield folder / address.name


def files_in(folder: Path) -> dict[str, Path]:
    """Each file at any depth, by its key."""
    return {each.relative_to(folder).as_posix(): each for each in sorted(folder.rglob("*")) if each.is_file()}


def upload_files(place: Place, files: dict[str, Path]) -> None:
    meter = Meter()
    for_each(lambda key: place.put(key, files[key], meter), files, meter)


def download_files(place: Place, files: Sequence[Listed], folder: Path) -> None:
    meter = Meter()

    def receive(file: Listed) -> None:
        if place.download(file.key, reserved(place, file.key, folder), file.size, meter) is None:
            raise NotFoundError(f"{place.name_of(file.key)} was deleted while it was being copied")

    for_each(receive, files, meter)


def reserved(place: Place, key: str, folder: Path) -> Path:
    """A new, empty file in `folder` for a key, which must neither leave it nor take another key's file."""
    if not is_safe_key(key):
        raise RemoteError(f"{place.name_of(key)} has a name that cannot be a path on this machine")
    try:
        (path := folder / key).parent.mkdir(parents=True, exist_ok=True)
        path.touch(exist_ok=False)
    except OSError as error:
        raise RemoteError(f"cannot make a copy of {place.name_of(key)}: {error.strerror}") from error
    return path


def files_below(place: Place, folder: str) -> list[Listed]:
    """Without the empty keys by which some tools mark a folder."""
    listed = place.listing(folder)
    folders = {folder} | {each.key[:at] for each in listed for at, sign in enumerate(each.key) if sign == "/"}
    return [each for each in listed if each.size or each.key not in folders]
