"""Export to a bucket: make the export in a temporary folder that mirrors it, then upload the difference."""

import os
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path

from tablevault.errors import ArgumentError
from tablevault.reads.export import placing
from tablevault.reads.export.placing import Places
from tablevault.store.places import copies
from tablevault.store.places.address import Url
from tablevault.store.places.bucket import BucketPlace
from tablevault.store.places.parallel import for_each
from tablevault.store.places.place import Listed


class BucketTarget:
    """The URL of an export's file, or with `is_folder` of its folder."""

    def __init__(self, url: str | os.PathLike[str], *, is_folder: bool = False) -> None:
        address = Url.parse(url)
        if not is_folder and (not address.key or os.fspath(url).endswith("/")):
            raise ArgumentError(f"{address} is not a file; name the file to write, such as table.csv")
        self.name = Path("" if is_folder else address.name)
        self._place = BucketPlace(address if is_folder else address.parent)

    def publish(
        self, write: Callable[[Path], list[Path]], places: Callable[[Path], Places] | None
    ) -> list[str]:
        """Have `write` export to a local path, and upload that. `places` is None for a file that is alone."""
        with placing.writing_to(self._place.name), tempfile.TemporaryDirectory(prefix="tablevault-") as name:
            folder = Path(os.path.realpath(name))
            local = places(folder / self.name) if places else None
            old = self._mirror(local, folder) if local else set()
            written = write(folder / self.name)
            self._replace(old, copies.files_in(folder), local)
            return [f"{self._place.name}/{each.relative_to(folder).as_posix()}" for each in written]

    def _mirror(self, places: Places, folder: Path) -> set[str]:
        """Stand in for what the export would replace, so that a folder's rules apply. Gives the keys."""
        found = []
        for path in places.paths:
            if path == places.artifacts or (path == places.data and places.card):
                found += copies.files_below(self._place, path.name)
            elif (size := self._place.size(path.name)) is not None:
                found.append(Listed(path.name, size))
        read = {each.name for each in (places.provenance, places.listing, places.card) if each}
        copies.download_files(self._place, [each for each in found if each.key in read], folder)
        for each in found:
            if each.key not in read:
                copies.reserved(self._place, each.key, folder)
        places.check_replaceable(lambda path: self._place.name_of(path.relative_to(folder).as_posix()))
        return {each.key for each in found}

    def _replace(self, old: set[str], new: dict[str, Path], places: Places | None) -> None:
        """The data leaves first and arrives last, so it is never beside another export's provenance.

        Each other file is at all times in a list of files there, so that the next try may replace it.
        """
        if places is None or len(old | new.keys()) == 1:
            copies.upload_files(self._place, new)
            return
        lists = {places.provenance.name, places.listing.name}
        data = {key for key in old | new.keys() if key.partition("/")[0] == places.data.name}

        def send(keys: Collection[str]) -> None:
            copies.upload_files(self._place, {key: path for key, path in new.items() if key in keys})

        for_each(self._place.delete, old & data)
        card = {places.card.name} if places.card else set()
        for_each(self._place.delete, (old - data - lists - new.keys()) | (old & card))
        send(lists)
        for_each(self._place.delete, (old & lists) - new.keys())
        send(new.keys() - lists - data)
        send(data)
