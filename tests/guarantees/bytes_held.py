"""Search every byte of a vault, however it is encoded."""

import base64
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

_BASE64 = re.compile(rb"[A-Za-z0-9+/]{8,}={0,2}")


@lru_cache(2048)
def _decoded(data):
    if data.startswith(b"PAR1") and data.endswith(b"PAR1"):
        with pq.ParquetFile(pa.BufferReader(data)) as file:
            table = file.read()
            dictionaries = [
                chunk.dictionary.to_pylist()
                for column in table.columns
                for chunk in column.chunks
                if pa.types.is_dictionary(chunk.type)
            ]
            facts = [file.metadata.metadata, *(field.metadata for field in table.schema)]
            data += repr([table.to_pydict(), dictionaries, facts]).encode()
    parts = [data]
    for found in _BASE64.findall(data):
        with suppress(ValueError):
            parts.append(base64.b64decode(found))
    return b"\n".join(parts)


def contents(root):
    """Each path with all that it holds, in lower case. SQLite files are read raw, free pages and all."""
    found, decoded = {}, {}
    for path in sorted(Path(root).rglob("*")):
        name, identity = str(path.relative_to(root)), path.stat().st_ino
        if identity not in decoded:
            decoded[identity] = _decoded(path.read_bytes()) if path.is_file() else b""
        found[name] = (name.encode() + decoded[identity]).lower()
    return found


def traces(root, *secrets):
    """The paths that hold any of the texts, in any case, each with what surrounds the text."""
    places = (
        (name, data, data.find(each.lower().encode()))
        for name, data in contents(root).items()
        for each in secrets
    )
    return {name: data[max(at - 80, 0) : at + 80] for name, data, at in places if at >= 0}
