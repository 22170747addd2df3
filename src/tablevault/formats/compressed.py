"""Unpack a table file that was compressed with gzip or Zstandard."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tablevault.errors import ArgumentError
from tablevault.formats import limits

CODECS = {".gz": "gzip", ".zst": "zstd"}
_BLOCK = 1 << 20


def unpacked_name(path: str | Path) -> Path:
    return Path(path).with_suffix("") if Path(path).suffix.lower() in CODECS else Path(path)


def is_packed(path: Path, format: str) -> bool:
    """`a.parquet.gz` often names plain Parquet whose pages are compressed."""
    if unpacked_name(path) == path or format != "parquet":
        return unpacked_name(path) != path
    with limits.accessing(path.name), open(path, "rb") as file:
        return file.read(4) != b"PAR1"


@contextmanager
def unpacked(path: Path, size: int) -> Iterator[Path]:
    """A temporary file with the content. It is refused as soon as it passes the limit for its `size`."""
    limit = limits.most_unpacked_bytes(size)
    with tempfile.TemporaryDirectory(prefix="tablevault-unpacked-") as folder:
        with open(target := Path(folder, unpacked_name(path).name), "wb") as file:
            for block in _blocks(path):
                if file.tell() + len(block) > limit:
                    raise ArgumentError(
                        f"{path.name} has more than {limit:,} bytes when unpacked, which is the limit for "
                        "a file of its size. If that is meant, unpack it and ingest the result."
                    )
                file.write(block)
        yield target


def _blocks(path: Path) -> Iterator[bytes]:
    import pyarrow as pa

    codec = CODECS[path.suffix.lower()]
    with limits.accessing(path.name), open(path, "rb") as file:
        try:
            stream = pa.CompressedInputStream(file, codec)
            while block := stream.read(_BLOCK):
                yield block
        except (pa.ArrowException, OSError) as error:
            raise ArgumentError(f"{path.name} is damaged, or is not a {codec} file: {error}") from None
