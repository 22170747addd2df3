"""Files named by their content.

An operation holds its own link to every object that it uses, in its work folder, and publishes
them when it commits. So no deletion can take a file from under it, and a rollback leaves nothing.
The parts of a long column are too many for that, so it pins the instance that has them.
"""

import hashlib
import itertools
import os
import secrets
import shutil
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tablevault.store import disk, system

PINS = "pins"
_LARGE = 1 << 24


class Objects:
    """One operation's objects."""

    def __init__(self, own: Path, shared: Path) -> None:
        self._own, self._shared = str(own), str(shared)
        self._temporary_paths = map(f"{own}{os.sep}.{secrets.token_hex(4)}-{{}}".format, itertools.count())
        self._lock = threading.Lock()
        self._unsynced: list[str] = []
        self._sound: set[tuple[object, ...]] = set()
        self.damaged: set[str] = set()
        """The checksums of which a damaged copy was met."""

    def path(self, checksum: str) -> str:
        return f"{self._own}{os.sep}{checksum}"

    def find(self, checksum: str) -> str:
        """This operation's own link, or else the vault's, which a pin or a lock must keep there."""
        own = self.path(checksum)
        return own if os.path.exists(own) else f"{self._shared}{os.sep}{checksum}"

    def pin(self, instance_id: str) -> None:
        """Keep an instance's objects in the vault until this operation ends, even if it is deleted."""
        (folder := Path(self._own).with_name(PINS)).mkdir(exist_ok=True)
        (folder / instance_id).touch()

    def unpin(self) -> None:
        disk.remove(Path(self._own).with_name(PINS))

    def is_there(self, checksum: str) -> bool:
        """Whether `find` gives a file that nothing has touched."""
        if not (is_intact := disk.is_intact(self.find(checksum), checksum)):
            self.damaged.add(checksum)
        return is_intact

    def put_bytes(self, data: bytes | memoryview) -> str:
        checksum = hashlib.sha256(data).hexdigest()
        if not self.adopt(checksum):
            Path(path := next(self._temporary_paths)).write_bytes(data)
            self.take_in(path, checksum)
        return checksum

    def put_file(self, source: str) -> str:
        """Store a copy of a file, so that nothing its owner does later can reach the vault."""
        if os.path.getsize(source) <= _LARGE:
            with open(source, "rb", buffering=0) as file:
                return self.put_bytes(file.read())
        path = shutil.copyfile(source, next(self._temporary_paths))
        if self.adopt(checksum := disk.checksum(path)):
            os.unlink(path)
        else:
            self.take_in(path, checksum)
        return checksum

    def adopt(self, checksum: str, also: str | Path | None = None, *, quick: bool = False) -> bool:
        """Take hold of a stored object, from the vault or from the path `also`. False if no copy is sound.

        With `quick`, a file that nothing has touched is trusted without being read.
        """
        is_good = disk.is_intact if quick else self.is_sound
        own = self.path(checksum)
        if (was_there := os.path.exists(own)) and is_good(own, checksum):
            return True
        for source in (f"{self._shared}{os.sep}{checksum}", also):
            if source and is_good(source, checksum):
                if was_there:  # any other is the sound copy of another thread
                    system.unlink(own)
                with suppress(FileNotFoundError):  # it was deleted just now
                    with suppress(FileExistsError):
                        disk.link(source, own)
                    return True
            elif source and os.path.exists(source):
                self.damaged.add(checksum)
        return False

    def is_sound(self, path: str | Path, checksum: str) -> bool:
        """As `disk.is_sound`, but a file is hashed once, whichever of its links is named."""
        try:
            identity = _identity(path, checksum)
        except FileNotFoundError:
            return False
        if identity not in self._sound and disk.is_sound(path, checksum):
            self._sound.add(identity)
        return identity in self._sound

    def take_in(self, path: str | Path, checksum: str) -> None:
        """Move in a file that is known to have this checksum."""
        disk.seal(path)
        with self._lock:  # Windows cannot replace the copy that another thread has stored and is reading
            if self.is_sound(own := self.path(checksum), checksum):
                system.unlink(path)
            else:
                system.replace(path, own)
                self._sound.add(_identity(own, checksum))
        self._unsynced.append(own)

    def sync(self) -> None:
        if paths := self._unsynced[:]:
            system.sync([self._own, *paths])
            del self._unsynced[: len(paths)]

    def drop_torn(self) -> None:
        """Remove what a power cut may have left half written."""
        for name in disk.names_in(self._own):
            path = self.path(name)
            if os.stat(path).st_nlink > 1 and os.path.exists(f"{self._shared}{os.sep}{name}"):
                continue
            if disk.checksum(path) == name:
                self._unsynced.append(path)
            else:
                system.unlink(path)

    def publish(self, checksums: Iterable[str]) -> None:
        """Put objects where others find them. Call it after `sync`, in the transaction that uses them."""
        changed = False
        for checksum in checksums:
            shared = f"{self._shared}{os.sep}{checksum}"
            if not disk.is_intact(shared, checksum) and os.path.exists(self.path(checksum)):
                system.unlink(shared)
                os.makedirs(self._shared, exist_ok=True)
                disk.link(self.path(checksum), shared)
                changed = True
        if changed:
            system.sync([self._shared])


def _identity(path: str | Path, checksum: str) -> tuple[object, ...]:
    status = os.stat(path)
    return checksum, status.st_dev, status.st_ino or str(path), status.st_mtime_ns
