"""A vault can be read without TableVault, as docs/format.md describes."""

import hashlib
import json

import pyarrow.parquet as pq
from guarantees.disks import holding
from guarantees.writes import CODE, PAGE
from hypothesis import example, given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML
from support import column, execute, module, write_docs

from tablevault.store import descriptions
from tablevault.store.records import OperationInfo

TEXT = st.text() | st.sampled_from(
    ["no", "Null", "1e3", "010", "a: b", "a #b", "- a", "<<", " a", "\x85", "😀"]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=200)
@given(JSON)
@example({"k" * 2000: {"\u2028" * 300: [[1e22, {}], []]}, "<<": "\ufeff\x7f\x00"})
def test_any_description_is_yaml_that_reads_back_equal(value):
    names = dict.fromkeys(("id", "kind", "author", "root_author", "started"), "")
    record = OperationInfo(status="failed", arguments={"value": value}, **names)
    assert repr(YAML(typ="safe", pure=True).load(descriptions.dump(record))) == repr(record.to_dict())


def test_an_instance_its_calls_and_the_log_are_plain_files(tv):
    write_docs(tv, {1: "one"})
    module(tv, CODE)
    execute(tv, "out", loud=column("loud", "shout"), page=PAGE)
    (folder,) = (tv.path / "tables/out").glob("base_*")
    description = YAML(typ="safe", pure=True).load(folder / "description.yaml")
    for name, checksum in description["checksums"].items():
        assert hashlib.sha256((folder / name).read_bytes()).hexdigest() == checksum
    columns = [pq.read_table(path).to_pydict() for path in sorted(folder.glob("data/*.parquet"))]
    assert columns == [{"id": [1]}, {"loud": ["ONE"]}, {"page": ["page.txt"]}]
    assert (folder / "artifacts/page.txt").read_text() == "ONE"
    (origin,) = pq.read_table(folder / "calls/loud.parquet").to_pylist()
    calls = pq.read_table(tv.path / f"metadata/calls/{origin['segment']}.parquet").to_pylist()
    assert json.loads(calls[origin["call"]]["value"]) == "ONE"

    previous = ""
    for line in (tv.path / "metadata/operations.jsonl").read_text().splitlines():
        entry = json.loads(line)
        body = line.removesuffix(f',"hash":"{entry["hash"]}"}}').partition(',"text":')[0] + "}"
        assert (entry["previous"], entry["hash"]) == (previous, hashlib.sha256(body.encode()).hexdigest())
        previous = entry["hash"]
    assert holding(tv.path, str(tv.path)) == []
