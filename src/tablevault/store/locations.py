"""Tell a URL from a path on this machine."""

import os
import re

from tablevault.errors import ArgumentError

# One slash is enough, since a Path collapses the two. One letter is a Windows drive.
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.:-]+):[/\\]")


def refuse_url(path: str | os.PathLike[str], what: str) -> None:
    """Raise for a URL, which would otherwise be taken for a folder named `s3:`. `what` names the argument."""
    if found := _SCHEME.match(str(os.fspath(path))):
        # Only the scheme is shown: the rest of a URL may hold a password or a signature.
        raise ArgumentError(
            f"{what} is a URL ({found[1]}://...), and URLs are not supported here. Give a path on this "
            "machine, and copy the files to or from the URL with another tool. "
            f'If a local folder named "{found[1]}:" is meant, give its absolute path.'
        )
