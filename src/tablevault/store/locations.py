"""Refuse a URL where only a path on this machine will do."""

import os

from tablevault.errors import ArgumentError
from tablevault.text.urls import url_scheme


def refuse_url(path: str | os.PathLike[str], what: str) -> None:
    """Raise for a URL, which would otherwise be taken for a folder named `s3:`. `what` names the argument."""
    if scheme := url_scheme(path):
        # Only the scheme is shown: the rest of a URL may hold a password or a signature.
        raise ArgumentError(
            f"{what} is a URL ({scheme}://...), and URLs are not supported here. Give a path on this "
            "machine, and copy the files to or from the URL with another tool. "
            f'If a local folder named "{scheme}:" is meant, give its absolute path.'
        )
