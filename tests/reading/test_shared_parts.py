"""`diff`, `export` and `verify` on columns of many parts, most of which instances share."""

import hashlib
import json
import os
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import column, execute, module

from tablevault.store import disk
from tablevault.values import digests
from tablevault.values.column import Column


def lines(diff):
    return diff.astype(object).where(diff.notna(), None).values.tolist()


def test_a_diff_of_a_correction_opens_its_part_and_its_patch(tv, docs, parts):
    tv.correct("docs", 21, "text", "by hand")
    assert lines(tv.diff("docs")) == [[21, "text", docs.text[21], "by hand", "changed"]]
    assert len(parts.opened_by(lambda: tv.diff("docs"))) == 3  # and one of the key, to name the row
    assert lines(tv.diff("docs", corrections=False)) == []
    assert len(parts.opened_by(lambda: tv.diff("docs", corrections=False))) <= 2


def test_a_diff_skips_shared_parts_that_have_moved(tv, docs, parts):
    edited = pd.concat([docs.drop(1), pd.DataFrame({"id": [99], "text": ["new"], "n": [0]})])
    tv.ingest("docs", edited.reset_index(drop=True), primary_key="id")
    assert lines(tv.diff("docs")) == [[99, None, None, None, "added"], [1, None, None, None, "removed"]]
    old, new = (
        {file for name in docs for file in parts.of("docs", name, each)}
        for each in tv.get_table_instances("docs")
    )
    assert len(old & new) > 20
    assert set(parts.opened_by(lambda: tv.diff("docs"))) <= old ^ new


@pytest.mark.parametrize("seed", range(4))
def test_a_diff_agrees_with_whole_reads(tv, parts, seed):
    random, key = np.random.default_rng(seed), ["group", "id"]
    old = pd.DataFrame(
        {"group": np.arange(32) // 8, "id": np.arange(32) % 8, "n": random.integers(2, size=32)}
    )
    new = old.drop(random.choice(32, 3)).copy()
    new.loc[random.choice(new.index, 3), "n"] = 5
    new = pd.concat(
        [new[16:], pd.DataFrame({"group": [9], "id": [0], "n": [0]}), new[:16]], ignore_index=True
    )
    for frame in (old, new):
        tv.ingest("pairs", frame, primary_key=key)
    was, now = (each.set_index(key).n.to_dict() for each in (old, new))
    expected = [
        [*at, "n", was[at], n, "changed"] if at in was else [*at, None, None, None, "added"]
        for at, n in now.items()
        if was.get(at) != n
    ]
    assert lines(tv.diff("pairs")) == expected + [
        [*at, None, None, None, "removed"] for at in was if at not in now
    ]


def test_equal_cells_under_the_two_kinds_of_digest_show_no_change(tv, docs, parts, monkeypatch):
    monkeypatch.setattr(digests, "BLOCK", 1000)
    tv.ingest("docs", docs[:1], primary_key="id")
    tv.ingest("docs", docs, primary_key="id")
    first, _, last = tv.get_table_instances("docs")
    kinds = [digests.is_sum(parts.instance("docs", each).column_info("id").digest) for each in (first, last)]
    assert kinds == [True, False]
    assert tv.diff("docs", first, last).empty


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("out.parquet", pd.read_parquet),
        ("out.csv", pd.read_csv),
        ("out.jsonl", lambda path: pd.read_json(path, lines=True)),
        ("out.xlsx", lambda path: pd.read_excel(path, engine="calamine")),
    ],
)
def test_an_export_opens_only_the_parts_with_its_rows(tv, docs, parts, tmp_path, name, read):
    """And first the list of where the rows came from: for its provenance, and before it replaces a file."""
    text, path = parts.of("docs", "text"), tmp_path / name
    first, *opened = parts.opened_by(lambda: tv.export("docs", path, columns="text"))
    assert opened == text and first not in {each for column in docs for each in parts.of("docs", column)}
    assert read(path).text.tolist() == docs.text.tolist()
    opened = parts.opened_by(lambda: tv.export("docs", path, columns="text", where="id in (0, 39)"))
    others = [each for each in opened if each not in parts.of("docs", "id")]
    assert others == [first, first, text[0], text[-1]]
    assert read(path).text.tolist() == [docs.text[0], docs.text[39]]


def test_a_late_null_among_vectors_is_exported_without_python_values(tv, parts, tmp_path, monkeypatch):
    vectors = [None if n == 18 else np.full(4, n, np.float32) for n in range(20)]
    tv.ingest("vectors", pd.DataFrame({"id": range(20), "v": vectors}), primary_key="id")
    values = Column.values

    def only_of_text(column, *rows):
        assert all(type(each) is str for each in values(column, *rows))  # as the provenance is
        return values(column, *rows)

    monkeypatch.setattr(Column, "values", only_of_text)
    tv.export("vectors", path := tmp_path / "out.parquet")
    assert pq.read_table(path)["v"].to_pylist() == [None if v is None else v.tolist() for v in vectors]
    tv.export("vectors", path, where="id < 18")
    assert pa.types.is_fixed_size_list(pq.read_table(path)["v"].type)


def test_provenance_counts_calls_and_places_marks_across_ranges(tv, docs, parts, calls, tmp_path):
    module(tv, "def loud(text):\n    return text.upper()")
    execute(tv, "loud", loud=column("loud", "loud"))
    tv.correct("loud", 35, "loud", "by hand")
    record = json.loads(tv.export("loud", tmp_path / "out.csv", where="id % 5 = 0")[1].read_text())
    assert {each["name"]: each["calls"] for each in record["builders"]} == {"index": 1, "loud": 8}
    assert [(each["row"], each["key"]) for each in record["corrections"]] == [(7, 35)]
    instance = parts.instance("loud")
    listing = instance.path_of(record["checksums"]["loud"]).read_bytes()
    assert hashlib.sha256(listing).hexdigest() == record["checksums"]["loud"]
    assert all(file.encode() in listing for file in parts.of("loud", "loud"))
    assert record["digests"]["loud"] == instance.column_info("loud").digest


def spoil(path):
    path.chmod(0o644)
    path.write_bytes(b"other")


def test_verify_hashes_each_file_once_and_names_a_damaged_part_once(tv, docs, parts, monkeypatch):
    for row in range(5):
        tv.correct("docs", row, "text", "by hand")
    spoil(damaged := parts.path(parts.of("docs", "n")[3]))
    hashed, checksum = Counter(), disk.checksum
    monkeypatch.setattr(
        disk, "checksum", lambda path: hashed.update([os.stat(path).st_ino]) or checksum(path)
    )
    (problem,) = tv.verify()
    assert f"{damaged.name}: is damaged" in problem
    assert 'column "n" of "docs"' in problem
    del hashed[damaged.stat().st_ino]
    assert len(hashed) > 30
    assert set(hashed.values()) == {1}


@pytest.mark.parametrize("harm", [spoil, os.unlink])
def test_verify_names_each_kind_of_file_with_a_table_that_uses_it(tv, parts, tmp_path, harm):
    (folder := tmp_path / "files").mkdir()
    for number in range(12):
        (folder / f"{number:02}.txt").write_text(f"the text of file {number}")
    tv.ingest("files", folder)
    tv.correct("files", "09.txt", "text", "by hand")
    instance = parts.instance("files")
    text = instance.stored("text")
    paths = [
        instance.artifact_folder / "03.txt",
        parts.path(text.listing.parts[1].file),
        parts.path(text.listing.patches[0].cells.file),
        parts.path(text.marks.ranges.files[4]),
        instance.path_of(instance.column_info("file_name").checksum),
    ]
    assert tv.verify() == []
    for path in paths:
        harm(path)
    problems = tv.verify()
    for path in paths:
        (named,) = (
            each for each in problems if each.startswith(f"{path.relative_to(tv.path).as_posix()}: is ")
        )
        assert named.startswith("tables/files/") or 'of "files"' in named
