"""Queries read their columns a part at a time."""

import pandas as pd
import pytest

from tablevault import ArgumentError, FormatError, call
from tablevault.store import columns, disk


def test_a_query_opens_only_the_parts_that_it_comes_to(tv, docs, parts):
    text = parts.of("docs", "text")
    assert parts.opened_by(lambda: tv.sql("select count(*) from docs")) == []
    assert parts.opened_by(lambda: tv.sql("select max(text) from docs")) == text
    few = parts.opened_by(lambda: tv.sql("select text from docs limit 2", memory_limit="100MB"))
    assert 0 < len(few) <= len(text) // 3


def test_a_table_can_be_scanned_twice_in_one_query(tv, docs):
    tv.correct("docs", 21, "text", "by hand")
    docs.loc[21, "text"] = "by hand"
    found = tv.sql("select a._row, b.text from docs a join docs b on a.n = b.id order by 1")
    assert found.values.tolist() == [[row, docs.text[7 * row]] for row in range(6)]


def test_a_damaged_or_missing_part_is_not_blamed_on_the_query(tv, docs, parts):
    disk.remove(path := parts.path(parts.of("docs", "text")[5]))
    with pytest.raises(FormatError, match="is missing"):
        tv.sql("select max(text) from docs")
    path.write_bytes(b"other")
    with pytest.raises(FormatError, match="is damaged"):
        tv.sql("select max(text) from docs")


def test_the_memory_limit_covers_reading(tv):
    tv.ingest("long", pd.DataFrame({"text": [f"{n:015000}" for n in range(2000)]}))
    assert tv.sql("select sum(length(text)) from long", memory_limit="10MB").iloc[0, 0] == 30_000_000
    for query, limit in (("select * from long", "10MB"), ("select text from long limit 1", "1MB")):
        with pytest.raises(ArgumentError, match=f"memory limit of {limit}"):
            tv.sql(query, memory_limit=limit)


@pytest.mark.parametrize(
    "query",
    [
        "select * from docs where n % 2 = 0",
        "select id, text from docs order by n % 5, id",
        "select a.id, b.text from docs a left join docs b on a.n = b.id",
        "select id, text from docs union all select id + 100, text from docs where id < 9",
        "select id, text from docs where id = -1",
        "with recursive r(id) as (select 1 union all select id + 1 from r where id < 9) "
        "select id, text from r join docs using (id)",
    ],
)
def test_a_built_query_never_loads_a_whole_column_of_text(tv, docs, monkeypatch, query):
    expected, whole, take = tv.sql(query), columns.StoredColumn.whole, columns.StoredColumn.take

    def checked_whole(self):
        assert self.info.name != "text"
        return whole(self)

    def checked_take(self, rows):
        assert self.info.name != "text" or (rows >= 0).sum() <= 4
        return take(self, rows)

    with monkeypatch.context() as patch:
        patch.setattr(columns.StoredColumn, "whole", checked_whole)
        patch.setattr(columns.StoredColumn, "take", checked_take)
        tv.build("made", rows=query, primary_key="id")
    made, expected = (
        each.sort_values("id", ignore_index=True) for each in (tv.get_dataframe("made"), expected)
    )
    pd.testing.assert_frame_equal(made, expected)


def loud(text):
    if text.endswith("33"):
        raise ValueError("no")
    return text.upper()


@pytest.mark.filterwarnings("ignore::tablevault.TableVaultWarning")
def test_copied_cells_keep_their_failures_through_samples(tv, docs):
    tv.build(
        "loud", rows="docs", columns={"loud": call(loud, text="<<docs.text[self.key]>>")}, on_error="continue"
    )
    tv.build("twice", rows="select id, loud from loud where id >= 30", samples=2, on_error="continue")
    assert tv.get_marks("twice")[["row", "state"]].values.tolist() == [[6, "failed"], [7, "failed"]]
    assert tv.get_arrow("twice")["loud"].to_pylist()[5:9] == [
        loud(docs.text[32]),
        None,
        None,
        loud(docs.text[34]),
    ]
