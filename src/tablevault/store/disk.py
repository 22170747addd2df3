"""File operations that the rest of the store is built from."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from tablevault.errors import FormatError
from tablevault.store import system

# Stored files get this time. A write through any link changes it, which tells cheaply that a file
# can no longer be trusted without hashing it.
_SEALED_TIME = 946_684_800

Content = bytes | Sequence[bytes | memoryview]
DAMAGE = (FormatError, FileNotFoundError)
"""What reading a damaged or missing file raises."""


def checksum(path: str | Path) -> str:
    with open(path, "rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def seal(path: str | Path) -> None:
    os.utime(path, (_SEALED_TIME, _SEALED_TIME))
    os.chmod(path, 0o444)


def is_intact(path: str | Path, expected: str) -> bool:
    """Whether a stored file is there with its content. It is hashed only if it was touched."""
    try:
        return os.stat(path).st_mtime == _SEALED_TIME or checksum(path) == expected
    except FileNotFoundError:
        return False


def is_sound(path: str | Path, expected: str) -> bool:
    """As `is_intact`, but always hashed, since a failing disk changes bits and leaves the time alone."""
    with suppress(FileNotFoundError):
        if checksum(path) == expected:
            return True
    distrust(path)
    return False


def distrust(path: str | Path) -> None:
    """Take the sealed time off a damaged file, so that `is_intact` hashes it from now on."""
    with suppress(OSError):
        os.utime(path)


def read_checked(path: str | Path, expected: str) -> bytes:
    """A stored file's content. Raises `FormatError` if it is not what was stored."""
    data = Path(path).read_bytes()
    if hashlib.sha256(data).hexdigest() == expected:
        return data
    if hashlib.sha256(restored := without_git_line_ends(data)).hexdigest() == expected:
        return restored
    raise found_damaged(path)


def found_damaged(path: str | Path) -> FormatError:
    """The error for a file with the wrong checksum, which the next write then mends if it can."""
    distrust(path)
    return damaged(path, "its content does not match its checksum")


def without_git_line_ends(data: bytes) -> bytes:
    """Undo git's `autocrlf`, which reached the vaults that were committed with no `.gitattributes`."""
    return data.replace(b"\r\n", b"\n")


def damaged(path: str | Path, why: object) -> FormatError:
    return FormatError(
        f"{path} is damaged ({why}). verify() lists all the damage. Making a table again, with ingest, "
        "build or refresh, mends its data; restore other files from a backup."
    )


@contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    """A temporary path beside `target`. If the block succeeds, the file there is renamed to `target`."""
    partial = target.with_name(f".{secrets.token_hex(8)}")
    try:
        yield partial
        system.replace(partial, target)
    finally:
        system.unlink(partial)


def link(source: str | Path, target: str | Path) -> None:
    """Give a stored file a second name, or copy it where the file system has no hard links."""
    try:
        os.link(source, target)
    except (FileNotFoundError, FileExistsError):
        raise
    except OSError:
        with _replacing(Path(target)) as partial:
            shutil.copy2(source, partial)
            system.sync([partial])


def replace_with_link(source: str | Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with _replacing(target) as partial:
        link(source, partial)
    system.sync([target.parent])


def write(path: Path, data: Content, *, durable: bool = True) -> None:
    """Replace a file's content in one step."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with _replacing(path) as partial:
        with partial.open("wb") as file:
            file.writelines([data] if isinstance(data, bytes) else data)
        if durable:
            system.sync([partial])
    if durable:
        system.sync([path.parent])


def names_in(folder: str | Path) -> list[str]:
    """The names of a folder's entries. A missing folder has none."""
    return os.listdir(folder) if os.path.isdir(folder) else []


def folders_of(root: Path) -> list[str]:
    """`root` and every folder below it."""
    return [folder for folder, _, _ in os.walk(root)]


def remove(path: str | Path) -> None:
    """Remove a file or a folder, if it is there."""
    if not os.path.isdir(path) or os.path.islink(path):
        system.unlink(path)
        return
    with suppress(FileNotFoundError):
        for name in os.listdir(path):
            remove(os.path.join(path, name))
        os.rmdir(path)


def read_texts(folder: Path, *suffixes: str) -> dict[str, bytes]:
    """The content of each file in `folder` with one of the suffixes, by file name."""
    paths = sorted(folder / name for name in names_in(folder) if not name.startswith("."))
    return {path.name: path.read_bytes() for path in paths if path.suffix in suffixes and path.is_file()}
