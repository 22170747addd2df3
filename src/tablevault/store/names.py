"""Which names and paths are legal, and how new ids are made."""

import datetime as dt
import getpass
import keyword
import os
import re
import secrets
from collections.abc import Iterable, Sequence

from tablevault.errors import ArgumentError
from tablevault.values.file_names import DEVICE
from tablevault.values.tagged import is_utf8
from tablevault.values.text import shorten

_NAME = re.compile(r"[A-Za-z0-9_-]{1,100}")
BASE = "base"
"""The name of a first version that was given none."""
CAPTURED_ENDING = re.compile(r"_[0-9a-f]{8}\b")
"""Of the module that `build` writes for a function: a hash of its table's id, version and columns."""


def normal(table_name: str) -> str:
    """The form in which table names are compared."""
    return table_name.lower().replace("_", "-")


def is_legal(name: str) -> bool:
    """Whether it can be part of a path on every system."""
    return bool(_NAME.fullmatch(name)) and not DEVICE.fullmatch(name)


def check_name(kind: str, name: object) -> str:
    """A name that is to become part of a path."""
    if isinstance(name, str) and is_legal(name):
        return name
    if isinstance(name, str) and DEVICE.fullmatch(name):
        why = "Windows reserves it, and a vault must be movable"
        raise ArgumentError(f'"{name}" is not a legal {kind}: {why}')
    raise ArgumentError(f"{shorten(name)} is not a legal {kind}: use 1 to 100 letters, digits, - and _")


def check_case(kind: str, new: Iterable[str], existing: Iterable[str] = ()) -> None:
    """Refuse a new name that Windows and macOS would take for another file's."""
    existing = set(existing)
    taken = {name.lower(): name for name in existing}
    for name in new:
        if name not in existing and (other := taken.setdefault(name.lower(), name)) != name:
            raise ArgumentError(
                f'the {kind} "{name}" differs only in case from "{other}", which Windows and macOS would '
                "take for the same; use that spelling, or another name"
            )


def check_table_name(name: object) -> str:
    name = check_name("table name", name)
    if name.startswith("_"):
        raise ArgumentError(f'"{name}" is not a legal table name: a leading _ marks the metadata tables')
    if name.lower() == "self":
        why = "references use it for the instance being built"
        raise ArgumentError(f'"{name}" is not a legal table name: {why}')
    return name


def check_module_name(name: object) -> str:
    name = check_name("module name", name)
    if not name.isidentifier() or keyword.iskeyword(name):
        raise ArgumentError(f'"{name}" is not a legal module name: it must be one that Python can import')
    return name


def slug(text: str) -> str:
    """Any text as a part of a file name."""
    return re.sub(r"[^A-Za-z0-9_]+", "_", text)[:40]


def now() -> str:
    return dt.datetime.now(dt.UTC).isoformat(timespec="microseconds")


def new_id(prefix: str) -> str:
    return f"{prefix}_{dt.datetime.now(dt.UTC):%Y%m%dT%H%M%SZ}_{secrets.token_hex(4)}"


def is_id(name: str) -> bool:
    return bool(re.search(r"_\d{8}T\d{6}Z_[0-9a-f]{8}$", name))


def check_version(name: object) -> str:
    name = check_name("version", name)
    if is_id(name):
        raise ArgumentError(f'"{name}" is an instance id, not a version such as "base"')
    return name


def new_table_id() -> str:
    return f"t{secrets.token_hex(8)}"


Names = str | Sequence[str] | None


def as_names(argument: str, given: Names) -> list[str]:
    listed = [given] if isinstance(given, str) else [] if given is None else given
    if not isinstance(listed, list | tuple) or not all(isinstance(name, str) for name in listed):
        raise ArgumentError(f"{argument} takes a name or a list of names, not {given!r}")
    return list(listed)


def check_text(name: str, value: object) -> str:
    if not isinstance(value, str) or not is_utf8(value):
        raise ArgumentError(f"{name} must be valid text, not {value!r}")
    return value


# One slash is enough, since a Path collapses the two. One letter is a Windows drive.
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.:-]+):[/\\]")


def url_scheme(path: object) -> str | None:
    """The part of a URL that is safe to show: the rest may hold a password. None for anything else."""
    found = _SCHEME.match(str(os.fspath(path))) if isinstance(path, str | os.PathLike) else None
    return found[1] if found else None


def refuse_url(path: str | os.PathLike[str], what: str) -> None:
    """Raise for a URL, which would otherwise be taken for a folder named `s3:`. `what` names the argument."""
    if scheme := url_scheme(path):
        # Only the scheme is shown: the rest of a URL may hold a password or a signature.
        raise ArgumentError(
            f"{what} is a URL ({scheme}://...), and URLs are not supported here. Give a path on this "
            "machine, and copy the files to or from the URL with another tool. "
            f'If a local folder named "{scheme}:" is meant, give its absolute path.'
        )


def split_selector(written: str) -> tuple[str, str | None]:
    """A table's name, and the version or instance id in brackets after it."""
    name, _, selector = written.removesuffix(")").partition("(")
    return name, selector or None


def rejected_version(version: str) -> str:
    """Where an instance of `version` goes that fails a check."""
    return f"{version[:90]}-rejected"


def checked_author(given: str | None) -> str:
    """By default `TABLEVAULT_AUTHOR`, or else the login name."""
    try:
        author = os.environ.get("TABLEVAULT_AUTHOR") or getpass.getuser() if given is None else given
    except (KeyError, OSError):
        raise ArgumentError("there is no login name; pass author, or set TABLEVAULT_AUTHOR") from None
    if not check_text("author", author).strip():
        raise ArgumentError("author must not be empty")
    return author
