"""Tell a URL from a path on this machine."""

import os
import re

# One slash is enough, since a Path collapses the two. One letter is a Windows drive.
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.:-]+):[/\\]")


def url_scheme(path: object) -> str | None:
    """The part of a URL that is safe to show: the rest may hold a password. None for anything else."""
    found = _SCHEME.match(str(os.fspath(path))) if isinstance(path, str | os.PathLike) else None
    return found[1] if found else None
