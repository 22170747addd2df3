"""Tell a URL from a path on this machine, and refuse one where only a path will do."""

import os
import re

from tablevault.errors import ArgumentError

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
