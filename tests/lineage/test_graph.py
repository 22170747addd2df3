import json
import shutil

import pytest
from support import column, execute, index_of, module, write, write_docs

from tablevault import ArgumentError, NotFoundError, TableVault


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    tv = TableVault(tmp_path_factory.mktemp("graph") / "vault", author="alice")
    write(tv, "docs", {"id": [1], "text": ["a"], "year": [1999]}, "id")
    write_docs(tv, 1, "apart")
    module(tv, "def same(text):\n    return text")
    execute(tv, "middle", a=column("a", "same"), b=column("b", "same", {"text": "<<docs.year[index]>>"}))
    execute(tv, "end", index=index_of("middle"), c=column("c", "same", {"text": "<<middle.a[index]>>"}))
    return tv.path


@pytest.fixture
def tv(original, tmp_path):
    return TableVault(shutil.copytree(original, tmp_path / "vault"), author="alice")


def test_a_table_has_its_sources_and_its_readers(tv):
    graph = tv.lineage("middle")
    assert (graph.upstream, graph.downstream) == ({"docs": ["id", "text", "year"]}, {"end": ["id", "c"]})
    assert graph.tables == ["docs", "middle", "end"]
    assert tv.lineage("middle", direction="upstream").tables == ["docs", "middle"]
    assert tv.lineage("middle", direction="downstream").tables == ["middle", "end"]
    assert tv.lineage().tables == ["apart", "docs", "end", "middle"]
    assert "c <- middle.a" in repr(graph)


def test_a_column_is_followed_through_only_what_it_touches(tv):
    assert tv.lineage("end", "c").upstream == {"middle": ["a"], "docs": ["text", "id"]}
    assert tv.lineage("docs", "text").downstream == {"middle": ["a"], "end": ["c"]}
    (edge,) = json.loads(json.dumps(tv.lineage("docs", "year").to_dict()))["edges"]
    assert (edge["target"]["column"], edge["builder"], edge["reference"]) == (
        "b",
        "b",
        "<<docs.year[index]>>",
    )


def test_an_instance_has_only_its_own_readers(tv):
    write(tv, "docs", {"id": [1], "text": ["b"], "year": [1999]})
    read, unread = tv.get_table_instances("docs")
    assert list(tv.lineage("docs", instance_id=read).downstream) == ["middle", "end"]
    assert tv.lineage("docs", instance_id=unread).downstream == {}
    assert list(tv.lineage("docs").downstream) == ["middle", "end"]


def test_lineage_outlives_renames_and_deletes(tv):
    tv.rename_table("docs", "papers")
    tv.delete_table("middle")
    nodes = {str(node) for node in tv.lineage("end", "c").nodes}
    assert nodes == {"end.c", "middle.a (deleted)", "papers.text", "papers.id"}


def test_mermaid_has_every_edge_and_no_markup_from_names(tv, tmp_path):
    assert tv.lineage("end").to_mermaid(columns=False).split("\n  ")[1:] == [
        't0["docs"]',
        't1["middle"]',
        't2["end"]',
        "t1 --> t2",
        "t0 --> t1\n",
    ]
    assert tv.lineage("docs", "text").to_mermaid().count("-->") == 2
    (path := tmp_path / "odd.jsonl").write_text(json.dumps({'a"]<b>': 1}))
    tv.ingest("odd", path)
    chart = tv.lineage("odd").to_mermaid()
    assert 'c0["a#34;#93;#60;b#62;"]' in chart
    assert 'odd.jsonl")] --> t0' in chart


def test_bad_arguments_get_clear_errors(tv):
    with pytest.raises(NotFoundError, match='Did you mean "text"'):
        tv.lineage("docs", "txt")
    with pytest.raises(ArgumentError, match="direction is"):
        tv.lineage("docs", direction="up")
    with pytest.raises(ArgumentError, match="needs its table_name"):
        tv.lineage(column="text")
