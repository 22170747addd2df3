"""What many tests share: counting calls, and writing small tables and builders."""

import ctypes
import json
import os
import tempfile
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest

from tablevault.writes.build.recipes import builder_text

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
needs_real_data = pytest.mark.skipif(
    not SHARED_DATA.is_dir(), reason="the real inputs are not beside the clone"
)


def _can_link():
    with tempfile.TemporaryDirectory() as folder, suppress(OSError):
        os.symlink(folder, link := os.path.join(folder, "link"))
        return os.path.islink(link)  # Wine reports success, and makes none
    return False


needs_links = pytest.mark.skipif(os.name == "nt" and not _can_link(), reason="it needs symbolic links")
UNDER_WINE = os.name == "nt" and hasattr(ctypes.WinDLL("ntdll"), "wine_get_version")
KILLED = 1 if os.name == "nt" else -9
"""The exit code after `Popen.kill`."""
sends_ctrl_c = pytest.mark.skipif(os.name == "nt", reason="Windows cannot send Ctrl-C to one process")


def note(value):
    """Vault code calls this, so that a test can count calls without trusting the vault's own counts."""
    with open(os.environ["TABLEVAULT_TEST_CALLS"], "a") as file:
        file.write(json.dumps(value, default=str) + "\n")
    return value


class Calls:
    def __init__(self, path):
        self._path = path
        self._taken = 0

    def all(self):
        text = self._path.read_text() if self._path.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]

    def take(self):
        """The calls since the last `take`."""
        new = self.all()[self._taken :]
        self._taken += len(new)
        return new


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


def write(tv, table, data, key=None, **options):
    """Write a dataframe, or a dict of columns, as a table's next instance."""
    tv.create_table(table, exist_ok=True)
    tv.create_instance(table, options.get("version"), external=True)
    frame = pd.DataFrame(data) if isinstance(data, dict) else data
    return tv.write_instance(frame, table, primary_key=key, **options)


def write_docs(tv, texts, table="docs"):
    """A table with the key `id`, from a dict of texts by id, or a count."""
    texts = {number: f"text {number}" for number in range(texts)} if isinstance(texts, int) else texts
    return write(tv, table, {"id": list(texts), "text": list(texts.values())}, "id")


def module(tv, text, name="work"):
    return tv.create_code_module(name, text="from support import note\n" + textwrap.dedent(text))


def index_of(table="docs", key="id", **fields):
    return {
        "builder_type": "IndexBuilder",
        "changed_columns": [key],
        "primary_key": [key],
        "code_module": "table_generation",
        "python_function": "create_data_table_from_table",
        "arguments": {"df": f"<<{table}.{key}>>"},
        **fields,
    }


def column(name, function, arguments=None, **fields):
    return {
        "builder_type": "ColumnBuilder",
        "changed_columns": name if isinstance(name, list) else [name],
        "code_module": "work",
        "python_function": function,
        "arguments": {"text": "<<docs.text[self.key]>>"} if arguments is None else arguments,
        **fields,
    }


def draft(tv, table, version="base", **builders):
    """Open a draft with these builders, each a dict or YAML. The index defaults to the docs' keys."""
    tv.create_table(table, exist_ok=True)
    tv.create_instance(table, version)
    for name, fields in {"index": index_of(), **builders}.items():
        if fields is not None:
            text = textwrap.dedent(fields) if isinstance(fields, str) else builder_text(fields)
            tv.create_builder_file(table, name, version, text=text)


def execute(tv, table, options=None, **builders):
    """Draft and execute a table, and give its cells by column."""
    draft(tv, table, **builders)
    tv.execute_instance(table, **(options or {}))
    return cells(tv, table)


def cells(tv, table, **options):
    """A table's cells by column, with None for null."""
    frame = tv.get_dataframe(table, **options)
    return {
        name: series.astype(object).where(series.notna(), None).tolist() for name, series in frame.items()
    }
