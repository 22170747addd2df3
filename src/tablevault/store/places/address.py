"""The URL of a file or a folder in a bucket."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from tablevault.errors import ArgumentError
from tablevault.store.locations import url_scheme
from tablevault.store.places.place import is_safe_key

_SCHEMES = ("s3", "gs", "az")
_BUCKET = re.compile(r"[A-Za-z0-9$][A-Za-z0-9._-]*")


@dataclass(frozen=True)
class Url:
    """A key, or a folder of keys, in a bucket. It is taken as written: `%20` is three characters."""

    scheme: str
    bucket: str
    key: str

    @staticmethod
    def parse(url: str | os.PathLike[str]) -> "Url":
        """Its errors show only the scheme, since a URL that is refused may hold a credential."""
        scheme = url_scheme(url)
        if scheme is None or scheme.lower() not in _SCHEMES:
            given = f"{scheme}://..." if scheme else "a path"
            raise ArgumentError(f"a URL here starts with s3://, gs:// or az://, and this is {given}")
        rest = (url if isinstance(url, str) else Path(url).as_posix())[len(scheme) + 1 :]
        bucket, _, key = rest.lstrip("/").removesuffix("/").partition("/")
        if "?" in rest or ("@" in rest and ("@" in bucket or ":" in bucket)):
            raise ArgumentError(
                f'the URL {scheme}://... has a login or a "?", which may hold a credential. Write it as '
                f"{scheme}://BUCKET/PATH, and put credentials in the cloud's usual environment variables."
            )
        if not _BUCKET.fullmatch(bucket) or (key and not (is_safe_key(key) and key.isprintable())):
            raise ArgumentError(
                f'the URL {scheme}://... is not {scheme}://BUCKET/PATH, with no empty, "." or ".." part'
            )
        return Url(scheme.lower(), bucket, key)

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        return replace(self, key=self.key.rpartition("/")[0])

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.key}".removesuffix("/")
