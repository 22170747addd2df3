"""Whatever is done to a file, nothing but our own errors comes out of its reader.

The readers run in this process, where no guard turns another exception into ours.
`FUZZ_ROUNDS=2000 pytest tests/readers/test_fuzz.py` goes on for longer.
"""

import io
import os
import random
import re
import zipfile
from contextlib import suppress

import pytest
from readers import cases
from readers.samples import archive, xlsx

from tablevault.errors import ArgumentError
from tablevault.formats.documents.files import parse
from tablevault.formats.tables.files import read_table
from tablevault.formats.tables.options import ReadOptions
from tablevault.formats.tables.sheets import parse_sheet
from tablevault.formats.tables.workbooks import sheet_columns

pytestmark = pytest.mark.filterwarnings("ignore::tablevault.errors.TableVaultWarning")

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "30"))
_TOKEN = re.compile(rb"<[^<>]*>|\\[a-z]+|-?[0-9]+|\w+|.", re.DOTALL)
_VALUE = re.compile(rb'(?<==")[^"]*|-?[0-9]+')
_ELEMENT = re.compile(rb"<([\w:]+)[^<>]*(?:/>|>.*?</\1>)")
_ODD = [b"", b"0", b"-1", b"2", b"9", b"300", b"x", b"1e9", b"%9", b"\xff", b"\0", "²".encode(), b"9" * 5000]
_TABLES = {
    "a.csv": 'Title\n\nid;price;day;note\n007;"1,5";31.01.2024;"a ""b"""\n8;1.234,5;01.02.2024 14:05;\n',
    "a.tsv": "a\tb\n1\ttrue\n2\t2024-01-31T10:00Z\n",
    "a.json": '{"rows": [{"a": 1, "b": [1.5, {"c": null}]}, {"a": 2e3, "d": "\\ud800"}]}',
    "a.jsonl": "".join(f'{{"k{number}": {number}, "a": "x"}}\n' for number in range(25)),
}


def changed(data, chance):
    """Bytes that are cut, moved or replaced. Most changes leave XML well-formed, to get past its parser."""
    for _ in range(chance.randint(1, 3)):
        start = chance.randrange(len(data) + 1)
        pattern = chance.choice([_TOKEN, _VALUE, _VALUE, _ELEMENT, _ELEMENT])
        if not (found := list(pattern.finditer(data, start)) or list(_TOKEN.finditer(data))):
            break
        old, other = chance.choice(found), chance.choice(found)[0]
        new = chance.choice([chance.choice(_ODD), b"", other, old[0] * 2, chance.randbytes(len(old[0]))])
        data = data[: old.start()] + new + (data[old.end() :] if chance.random() < 0.97 else b"")
    return data


def damaged(content, seed):
    data, chance = content if isinstance(content, bytes) else content.encode(), random.Random(seed)
    for _ in range(ROUNDS):
        if data.startswith(b"PK") and chance.random() < 0.85:
            with zipfile.ZipFile(io.BytesIO(data)) as file:
                parts = {name: file.read(name) for name in file.namelist()}
            name = chance.choice([name for name in parts if not re.search("theme|docProps", name)])
            yield archive({**parts, name: changed(parts[name], chance)})
        else:
            yield changed(data, chance)


@pytest.mark.parametrize("kind", sorted({name for name, _ in cases.ALL}))
def test_documents(kind):
    read = 0
    for seed, (name, content) in enumerate(cases.ALL):
        for data in damaged(content, seed) if name == kind else ():
            with suppress(ArgumentError):
                assert not re.search("[\ufdd0-\ufdd5]", "".join(parse(data, name, name)))
                read += 1
    assert read


@pytest.mark.parametrize("name", _TABLES)
def test_table_files(tmp_path, name):
    read = 0
    for data in (data for seed in range(5) for data in damaged(_TABLES[name], seed)):
        (tmp_path / name).write_bytes(data)
        with suppress(ArgumentError):
            assert len(set(map(len, read_table(tmp_path / name, ReadOptions()).values()))) <= 1
            read += 1
    assert read


def test_sheets_with_any_merges():
    read = 0
    for chance in map(random.Random, range(ROUNDS * 2)):
        rows = [
            chance.choices([None, None, "a", "b", "c", "1,5", 2024, 7], k=4)
            for _ in range(chance.randint(1, 6))
        ]
        merges = chance.sample(["A1:A2", "B1:C1", "D1:D3", "B2:C3", "A4:D4", "A5:A9"], chance.randint(0, 4))
        options = ReadOptions(header_row=chance.choice([None, None, 0, 1, 2, 9]))
        with suppress(ArgumentError):
            sheet = parse_sheet(xlsx(rows, merges), "a.xlsx", options)
            assert len(set(map(len, sheet_columns(sheet, "a.xlsx", options, {"a": "float"}).values()))) <= 1
            read += 1
    assert read
