"""A place that is a folder, perhaps on a network share."""

import errno
import os
import secrets
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tablevault.errors import FormatError
from tablevault.store import disk, system
from tablevault.store.places import place
from tablevault.store.places.place import AbsentKeyError, Listed, Place, RemoteError, Span, TransientError

UNFINISHED = ".unfinished"
# With no hard links, put-if-absent renames a folder that holds the content under this name. That is
# one step too, and fails if the key is taken, since a rename replaces neither a file nor a full folder.
_CONTENT = ".content"


class FolderPlace(Place):
    """Links inside the folder are never followed: someone else may have put them there."""

    def __init__(self, root: Path) -> None:
        super().__init__(str(root))
        self._root = root
        self._has_answered = True

    def discard_unfinished(self) -> None:
        with self._request(), suppress(FileNotFoundError):
            for each in self._path(UNFINISHED).iterdir():
                # Moved first, or its writer could publish a folder that we have just emptied.
                with suppress(FileNotFoundError, PermissionError):
                    each = each.rename(each.with_name(secrets.token_hex(16)))
                disk.remove(each)

    def _read(self, key: str, span: Span | None) -> Iterator[bytes]:
        with self._request(), self._file(key).open("rb") as file:
            start, end = span or (0, os.fstat(file.fileno()).st_size)
            file.seek(start)
            while block := file.read(min(place.BLOCK, end - file.tell())):
                yield block

    def _size(self, key: str) -> int:
        with self._request():
            return self._file(key).stat().st_size

    def _write(self, key: str, blocks: Iterable[bytes], size: int) -> None:
        with self._request(), self._staged(key, blocks) as (staged, target):
            system.replace(staged, target)

    def _create(self, key: str, data: bytes) -> bool:
        with self._request(), self._staged(key, [data]) as (staged, target):
            try:
                os.link(staged, target)
            except FileExistsError:
                return False
            except FileNotFoundError:
                raise
            except OSError:
                return _create_without_link(staged, target)
        return True

    def _list(self, folder: str, after: str) -> Iterator[Listed]:
        with self._request():
            waiting = [(self._path(folder), f"{folder}/" if folder else "")]
            while waiting:
                path, prefix = waiting.pop()
                with suppress(FileNotFoundError, NotADirectoryError), os.scandir(path) as entries:
                    for entry in entries:
                        key = prefix[:-1] if entry.name == _CONTENT else prefix + entry.name
                        if entry.is_dir(follow_symlinks=False) and key != UNFINISHED:
                            waiting.append((Path(entry.path), f"{prefix}{entry.name}/"))
                        elif key > after and entry.is_file(follow_symlinks=False):
                            with suppress(FileNotFoundError):
                                yield Listed(key, entry.stat().st_size)

    def _delete(self, key: str) -> None:
        with self._request():
            file, path = self._file(key), self._path(key)
            system.unlink(file)
            if file != path:
                path.rmdir()
            system.sync([path.parent])

    def _path(self, key: str) -> Path:
        path = self._root
        for part in filter(None, key.split("/")):
            if (path := path / part).is_symlink():
                raise FormatError(f"{self.name_of(key)} goes through a link, which is not followed")
        return path

    def _file(self, key: str) -> Path:
        mode = (path := self._path(key)).lstat().st_mode  # once, as another writer may be making it
        if stat.S_ISDIR(mode):
            mode = (path := path / _CONTENT).lstat().st_mode
        if not stat.S_ISREG(mode):
            raise FormatError(f"{self.name_of(key)} is not an ordinary file")
        return path

    @contextmanager
    def _staged(self, key: str, blocks: Iterable[bytes]) -> Iterator[tuple[Path, Path]]:
        """A flushed file with this content, and the path to give it."""
        target, staged = self._path(key), self._path(UNFINISHED) / secrets.token_hex(16)
        if not self._root.parent.is_dir():  # a share that is not mounted must not be made on the local disk
            raise RemoteError(f"cannot write to {self.name}: the folder {self._root.parent} does not exist")
        for folder in (staged.parent, target.parent):
            if not folder.is_dir():
                folder.mkdir(parents=True, exist_ok=True)
                system.sync([folder.parent, self._root.parent])
        try:
            with staged.open("xb") as file:
                file.writelines(blocks)
            system.sync([staged])
            yield staged, target
            system.sync([target.parent])
        except FileNotFoundError:
            raise TransientError(f"{self.name_of(key)} was removed while it was written; try again") from None
        finally:
            system.unlink(staged)

    @contextmanager
    def _request(self) -> Iterator[None]:
        self._count(requests=1)
        try:
            yield
        except FileNotFoundError:
            raise AbsentKeyError from None
        except OSError as error:
            kind = TransientError if error.errno in (errno.ESTALE, errno.ETIMEDOUT) else RemoteError
            way_out = "Check the path, its free space and its permissions, then try again."
            raise kind(f"cannot use the folder {self.name}: {error.strerror or error}. {way_out}") from error


def _create_without_link(staged: Path, target: Path) -> bool:
    (holder := staged.with_name(secrets.token_hex(16))).mkdir()
    try:
        staged.rename(holder / _CONTENT)
        system.sync([holder])
        holder.rename(target)
    except OSError:
        if not os.path.lexists(target):
            raise
        return False
    finally:
        disk.remove(holder)
    return True
