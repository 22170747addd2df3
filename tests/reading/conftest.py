from pathlib import Path

import pandas as pd
import pytest

from tablevault.store import columns, lookup

ROWS = 40


class Parts:
    """Tells which parts of the columns were opened."""

    def __init__(self, tv):
        self._tv, self.log = tv, []

    def instance(self, table, instance_id=None):
        store = self._tv._store
        return lookup.find_instance(store, lookup.find_table(store, table), instance_id)

    def of(self, table, column, instance_id=None):
        return [part.file for part in self.instance(table, instance_id).stored(column).listing.pieces]

    def path(self, checksum):
        return Path(self._tv.path, "metadata", "objects", checksum)

    def opened_by(self, read):
        self.log.clear()
        read()
        return list(self.log)


@pytest.fixture
def parts(tv, tiny_parts, monkeypatch):
    found, read_table = Parts(tv), columns.read_table

    def noting(path, checksum):
        found.log.append(checksum)
        return read_table(path, checksum)

    monkeypatch.setattr(columns, "read_table", noting)
    return found


@pytest.fixture
def docs(tv, parts):
    """The table `docs`, with many parts in each column. Gives its cells."""
    ids = list(range(ROWS))
    frame = pd.DataFrame(
        {"id": ids, "text": [f"the text of row {n}" for n in ids], "n": [7 * n for n in ids]}
    )
    tv.ingest("docs", frame, primary_key="id")
    assert all(len(set(parts.of("docs", name))) >= 10 for name in frame)
    return frame
