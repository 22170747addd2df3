"""Look at a vault's folder from outside."""

import json
import os
import shutil
from pathlib import Path

import pyarrow.parquet as pq


def holding(root, secret):
    """The files under `root` that hold a text, even compressed in Parquet."""
    found = []
    for path in (each for each in Path(root).rglob("*") if each.is_file()):
        data = path.read_bytes()
        if data.startswith(b"PAR1") and data.endswith(b"PAR1"):
            with pq.ParquetFile(path) as file:
                data += repr(file.read().to_pydict()).encode()
        if secret.encode() in data:
            found.append(str(path.relative_to(root)))
    return found


def copy_with_links(source, target):
    seen = {}

    def copy(one, other):
        first = seen.setdefault(os.stat(one).st_ino, other)
        try:
            os.link(first, other)
        except OSError:
            shutil.copy2(one, other)

    shutil.copytree(source, target, copy_function=copy)


def close_catalog(tv):
    """Windows neither removes nor moves a file that is open. The vault opens it again when it is used."""
    tv._store.catalog.close()


def logged(tv):
    """The log's entries, read as any JSON Lines file."""
    return [json.loads(line) for line in (tv.path / "metadata/operations.jsonl").read_text().splitlines()]


def events(tv, process_id):
    return [(each["event"], each["author"]) for each in logged(tv) if each["operation"]["id"] == process_id]
