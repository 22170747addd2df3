"""`iter_batches`, and the other reads that must leave most parts unopened."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tablevault import ArgumentError, FormatError, NotFoundError
from tablevault.cli.main import main
from tablevault.store import disk


def test_batches_have_one_schema_and_the_cells_of_a_whole_read(tv, parts):
    rows = range(12)
    cells = {
        "id": rows,
        "late": [None if n < 9 else f"text {n}" for n in rows],
        "mixed": [n if n < 9 else {"n": n} for n in rows],
        "vector": [None if n == 7 else np.full(3, n, np.float32) for n in rows],
    }
    tv.ingest("mixed", pd.DataFrame(cells), primary_key="id")
    tv.correct("mixed", 2, "late", "by hand")
    batches = list(tv.iter_batches("mixed"))
    assert len(batches) > 3
    assert pa.Table.from_batches(batches).equals(tv.get_arrow("mixed"))
    assert batches[0].schema.field("mixed").metadata == {b"tablevault.encoding": b"json"}
    assert tv.iter_batches("mixed", columns=["vector", "id"]).schema.names == ["vector", "id"]


def test_an_empty_table_gives_one_empty_batch(tv):
    tv.ingest("none", pa.table({"text": pa.array([], pa.string())}))
    assert [(len(each), each.schema.names) for each in tv.iter_batches("none")] == [(0, ["text"])]


def test_parts_are_opened_as_batches_are_asked_for_and_once_each(tv, docs, parts):
    text = parts.of("docs", "text")
    assert parts.opened_by(lambda: tv.iter_batches("docs")) == []
    assert parts.opened_by(lambda: next(tv.iter_batches("docs", columns="text"))) == text[:1]
    assert parts.opened_by(lambda: list(tv.iter_batches("docs", columns="text"))) == text


def test_bad_arguments_are_refused_before_the_first_batch(tv, docs):
    with pytest.raises(NotFoundError, match='Did you mean "text"'):
        tv.iter_batches("docs", columns="txt")
    with pytest.raises(ArgumentError, match="no instances or versions"):
        tv.iter_batches("_calls", version="base")


def test_commits_and_a_rename_do_not_change_what_is_being_read(tv, docs):
    whole, reader = tv.get_arrow("docs"), tv.iter_batches("docs")
    first = next(reader)
    tv.correct("docs", 39, "text", "changed")
    tv.rename_table(table_name="docs", new_table_name="papers")
    assert pa.Table.from_batches([first, *reader]).equals(whole)


def test_a_deletion_meanwhile_is_an_error_that_says_how_far_it_got(tv, docs):
    reader = tv.iter_batches("docs")
    next(reader)
    tv.delete_table("docs")
    with pytest.raises(NotFoundError, match=r'"docs" was deleted.* 1 of its 40 rows'):
        list(reader)


def test_a_missing_part_is_an_error_and_not_an_early_end(tv, docs, parts):
    disk.remove(parts.path(parts.of("docs", "text")[5]))
    with pytest.raises(FormatError, match="is missing"):
        list(tv.iter_batches("docs"))


def test_metadata_tables_come_in_batches_too(tv, docs):
    tv.build("loud", rows="docs", columns={"loud": "Say <<docs.text[self.key]>>"})
    for name in ("_calls", "_instances"):
        assert tv.iter_batches(name).read_all().equals(tv.get_arrow(name))
    assert tv.sql("select max(_row) + 1 from _calls").iloc[0, 0] == len(tv.get_arrow("_calls")) >= 40


def test_a_look_at_a_table_opens_only_the_parts_that_it_shows(tv, docs, parts):
    tv.confirm("docs", list(range(20, 32)), "n")
    assert parts.opened_by(lambda: tv.get_dataframe("docs", rows=1)) == [parts.of("docs", n)[0] for n in docs]
    for read in (tv.status, tv.__repr__, lambda: tv.get_marks("docs"), lambda: tv.get_arrow("_corrections")):
        assert parts.opened_by(read) == []


def test_status_reads_no_cell_of_a_source_that_has_grown_long(tv, docs, parts):
    tv.ingest("docs", docs[:2], primary_key="id")
    tv.build("copy", rows="docs")
    tv.ingest("docs", docs, primary_key="id")
    assert parts.opened_by(tv.status) == []
    assert tv.status().set_index("table").stale["copy"]


def test_vectors_are_left_in_their_parts_and_not_joined(tv, parts):
    tv.ingest("vectors", pd.DataFrame({"v": [np.full(8, n, np.float32) for n in range(20)]}))
    for rows in (None, slice(0, None)):
        assert tv.get_arrow("vectors", rows=rows)["v"].num_chunks == len(parts.of("vectors", "v")) > 4


def test_the_commands_print_a_table_of_many_batches_as_one(tv, docs, capsysbinary):
    def printed(*arguments):
        with pytest.raises(SystemExit, match="0"):
            main(["--vault", str(tv.path), *arguments])
        return capsysbinary.readouterr().out

    assert pa.ipc.open_stream(printed("batches", "docs")).read_all().equals(tv.get_arrow("docs"))
    assert json.loads(printed("show", "docs", "--json")) == docs.to_dict("records")
    for flags in ([], ["--json"], ["--full"], ["--offset", "7"], ["--json", "--offset", "99"]):
        assert printed("show", "docs", *flags) == printed("show", "docs", "-n", "99", *flags)
