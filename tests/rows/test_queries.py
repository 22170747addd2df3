"""Filters, joins and groups follow their sources, pay only for what changed, and explain each cell."""

import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import cells, column, execute, write

from tablevault import ArgumentError, BuilderError, ExecutionError, NotFoundError, TableVaultWarning, call

ASK = call("work.ask", prompt="<<docs.text[self.key]>>")
SCREEN = call("work.screen", text="<<docs.text[self.key]>>")
BY_PARTY = "select party, count(*) as n, list(text) as texts from docs join meta using (id) group by party"
SUMMARY = {"summary": call("work.summary", items="<<self.texts[index]>>")}


def sources(cell, field=None):
    return sorted((each.table, each.key, each.column) for each in cell.inputs if field in (None, each.field))


def stale(tv):
    return tv.status().query("stale")["table"].tolist()


def test_correcting_keep_costs_one_call_and_going_back_and_forth_none(tv, ingest, calls):
    ingest("docs", id=[1, 2, 3], text=["a promise", "weather", "my promise"])
    tv.build("screen", rows="docs", columns={"keep": SCREEN})
    tv.build("kept", rows="screen", where="keep", columns={"loud": ASK})
    assert cells(tv, "kept") == {"id": [1, 3], "loud": ["A PROMISE", "MY PROMISE"]}
    calls.take()
    for keep, made in [(True, ["weather"]), (False, []), (True, [])]:
        tv.correct("screen", 2, "keep", keep)
        assert stale(tv) == ["kept"] and tv.plan("kept").calls == len(made)
        tv.refresh()
        assert (calls.take(), 2 in cells(tv, "kept")["id"], stale(tv)) == (made, keep, [])
    assert tv.diff("kept")[["id", "change"]].to_numpy().tolist() == [[2, "added"]]
    explained = tv.explain("kept", 2, "loud")
    assert sources(explained, "condition") == [("screen", 2, "keep")] and "corrected from False" in repr(
        explained
    )
    assert tv.verify() == []


def test_only_the_groups_that_an_edit_touches_are_summed_up_again(tv, ingest, calls):
    ingest("docs", id=[1, 2, 3, 4], text=["a", "b", "c", "d"])
    ingest("meta", id=[1, 2, 3, 4], party=["red", "red", "blue", "green"])
    tv.build("by_party", rows=BY_PARTY, columns=SUMMARY)
    assert cells(tv, "by_party", columns=["party", "n", "summary"]) == {
        "party": ["blue", "green", "red"],
        "n": [1, 1, 2],
        "summary": ["c", "d", "a+b"],
    }
    calls.take()
    ingest("meta", id=[1, 2, 3, 4], party=["red", "blue", "blue", "green"])
    tv.refresh()
    assert calls.take() == [["b", "c"], ["a"]]
    ingest("docs", id=[4, 2, 3, 1], text=["d", "b", "c", "a"])
    tv.refresh()
    tv.build("by_party", rows=BY_PARTY, columns={"summary": SUMMARY["summary"].options(nthreads=4)})
    assert calls.take() == [] and stale(tv) == []
    assert sources(tv.explain("by_party", "blue", "texts"), "query") == [
        ("docs", 2, "text"),
        ("docs", 3, "text"),
    ]


def test_explain_goes_through_a_group_and_a_join_to_the_prompt_and_the_file(tv, ingest, tmp_path):
    (folder := tmp_path / "speeches").mkdir()
    for name in "abc":
        (folder / f"{name}.txt").write_text(f"speech {name}")
    tv.ingest("docs", folder)
    ingest("meta", "file_name", file_name=["a.txt", "b.txt", "c.txt"], party=["red", "red", "blue"])
    tv.build("loud", rows="docs", columns={"loud": ASK})
    tv.build("joined", rows="select file_name, loud, party from loud join meta using (file_name)")
    tv.build("grouped", rows="select party, list(loud) as texts from joined group by party", columns=SUMMARY)
    assert sources(tv.explain("joined", "b.txt", "party"), "query") == [("meta", "b.txt", "party")]
    cell = tv.explain("grouped", "blue", "summary")
    for expected in ["grouped.texts", "joined.loud", "loud.loud"]:
        cell = cell.inputs[0]
        assert f"{cell.table}.{cell.column}" == expected
    assert cell.call.arguments == {"prompt": "speech c"} and cell.inputs[0].inputs[0].file.path.endswith(
        "c.txt"
    )
    upstream = tv.lineage("joined", "party", direction="upstream").upstream
    assert "party" in upstream["meta"] and "loud" not in upstream["loud"]
    assert "grouped" in tv.lineage("meta", "party").downstream
    assert len(tv.export("grouped", tmp_path / "out.jsonl")) == 2


@pytest.mark.parametrize("seed", range(4))
def test_the_sources_of_every_cell_are_those_that_a_naive_evaluation_finds(tv, ingest, seed):
    dice = random.Random(seed)
    facts = [(key, dice.randrange(5), dice.randrange(9)) for key in dice.sample(range(40), 14)]
    kinds = {key: dice.choice("xy") for key in dice.sample(range(5), 4)}
    least = dice.randrange(4)
    ingest("facts", **dict(zip(("id", "ref", "n"), zip(*facts, strict=True), strict=True)))
    ingest("kinds", "ref", ref=list(kinds), kind=list(kinds.values()))
    tail = f"from facts join kinds using (ref) where n >= {least}"
    tv.build("joined", rows=f"select id, kind {tail}")
    tv.build("sums", rows=f"select kind, sum(n) as total {tail} group by kind")
    kept = sorted(each for each in facts if each[1] in kinds and each[2] >= least)
    assert cells(tv, "joined")["id"] == [key for key, _, _ in kept]
    for key, ref, _ in kept:
        cell = tv.explain("joined", key, "kind")
        assert sources(cell, "query") == [("kinds", ref, "kind")]
        assert sources(cell, "condition") == [
            ("facts", key, "n"),
            ("facts", key, "ref"),
            ("kinds", ref, "ref"),
        ]
    for kind in cells(tv, "sums")["kind"]:
        group, cell = [each for each in kept if kinds[each[1]] == kind], tv.explain("sums", kind, "total")
        assert cell.value == sum(n for _, _, n in group)
        assert sources(cell, "query") == [("facts", key, "n") for key, _, _ in group]


def test_a_failed_source_cell_is_never_a_null_a_smaller_sum_or_a_silently_missing_row(tv, ingest):
    def docs(last):
        ingest("docs", id=[1, 2, 3], party=["red", "blue", "red"], text=["a", "bb", last])

    docs("broken")
    size = call("work.size", text="<<docs.text[self.key]>>")
    tv.build(
        "sizes", rows="docs", columns={"n": size, "party": "<<docs.party[self.key]>>"}, on_error="continue"
    )
    tv.build("sums", rows="select party, sum(n) as total from sizes group by party")
    tv.build("copied", rows="docs", columns={"n": "<<sizes.n[self.key]>>"})
    tv.build("whole", rows="sizes")
    with pytest.warns(TableVaultWarning, match='left out 1 row of "sizes"'):
        done = tv.build("long", rows="sizes", where="n > 1")
    assert "left out 1 row" in tv.get_process(done).summary() and cells(tv, "long")["id"] == [2]
    for table, key, name in [("sums", "red", "total"), ("copied", 3, "n"), ("whole", 3, "n")]:
        assert (
            tv.explain(table, key, name).state == "failed"
            and "unreadable" in tv.explain(table, key, name).error
        )
    assert stale(tv) == ["copied", "long", "sizes", "sums", "whole"]
    docs("ccc")
    tv.refresh()
    assert (cells(tv, "sums")["total"], cells(tv, "long")["id"], stale(tv)) == ([2, 4], [2, 3], [])


def test_two_columns_that_an_index_function_reads_stay_side_by_side(tv, ingest):
    ingest("docs", id=[1, 2, 3], text=["a", "broken", "ccc"])
    tv.build(
        "sizes",
        rows="docs",
        columns={"n": call("work.size", text="<<docs.text[self.key]>>")},
        on_error="continue",
    )

    def pairs(ids, sizes):
        return {"id": list(ids), "n": list(sizes)}

    with pytest.warns(TableVaultWarning, match="left out 1 rows"):
        tv.build("pairs", rows=call(pairs, ids="<<sizes.id>>", sizes="<<sizes.n>>"), primary_key="id")
    assert cells(tv, "pairs") == {"id": [1, 3], "n": [1, 3]}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rows": "selec id from docs"}, ArgumentError, "syntax error"),
        ({"rows": "select id, txt from docs"}, NotFoundError, 'Did you mean "text"'),
        ({"rows": "docs", "where": "txt = 'a'"}, NotFoundError, 'Did you mean "text"'),
        ({"rows": "select id from doc"}, NotFoundError, 'Did you mean "docs"'),
        ({"rows": "select * from docs", "primary_key": "text"}, ExecutionError, "'a' in rows 0 and 1"),
        ({"rows": "select * from docs", "primary_key": "txt"}, BuilderError, 'Did you mean "text"'),
        ({"rows": "select text from docs"}, BuilderError, "give primary_key"),
        ({"rows": "delete from docs"}, ArgumentError, "SELECT"),
        ({"rows": "select * from read_csv('x.csv')"}, ArgumentError, "not allowed"),
        ({"rows": "select * from 'x.csv'"}, ArgumentError, "only the vault's tables"),
        ({"rows": "select id, random() as r from docs"}, ArgumentError, "random"),
        ({"rows": "select id, text::int as n from docs"}, ArgumentError, "convert"),
        ({"rows": "keyless", "where": "n > 0"}, ArgumentError, "needs a source with a primary key"),
        ({"rows": "keyless", "samples": 2}, ArgumentError, "needs a source with a primary key"),
        ({"rows": "docs", "spread": True}, ArgumentError, "spread needs explode"),
        ({"rows": "docs", "explode": ["text", "n"], "spread": True}, ArgumentError, "no column of lists"),
    ],
)
def test_a_bad_query_is_a_clear_error_before_any_call(tv, ingest, calls, options, error, message):
    ingest("docs", id=[1, 2], text=["a", "a"])
    ingest("keyless", None, n=[1])
    with pytest.raises(error, match=message):
        tv.build("out", columns={"x": call("work.ask", prompt="row <<self.index>>")}, **options)
    assert (calls.take(), tv.get_tables()) == ([], ["docs", "keyless"])


def test_a_querys_cells_keep_their_types_and_can_be_corrected(tv, ingest, tmp_path):
    (tmp_path / "a.txt").write_text("file")
    data = {"id": [2, 1], "big": [2**53 + 1, None], "mixed": [1, "a"], "vector": [np.ones(2, "f4")] * 2}
    frame = pd.DataFrame({**data, "file": str(tmp_path / "a.txt")}, dtype=object)
    tv.ingest("docs", frame, primary_key="id", dtypes={"file": "artifact_string"})
    copies = {name: f"<<docs.{name}[self.key]>>" for name in list(frame)[1:]}
    tv.build("filtered", rows="docs", where="id > 0")
    tv.build("whole", rows="docs")
    assert tv.get_process(tv.build("copied", rows="docs", columns=copies)).total == 0
    tv.delete_table("docs")
    for table in ("filtered", "whole", "copied"):
        types = [
            each["type"] for each in tv.get_descriptions(table, tv.get_table_instances(table)[0])["schema"]
        ]
        assert types == ["int64", "int64", "json", "vector<float32>[2]", "artifact_string"], table
        assert Path(cells(tv, table)["file"][0]).read_text() == "file"
        tv.correct(table, 2, "big", 5)
        tv.withdraw_correction(table, 2, "big")
        assert tv.explain(table, 2, "big").value == 2**53 + 1
    assert tv.verify() == []


def test_a_correction_of_a_copied_cell_holds_until_its_source_changes(tv, ingest):
    ingest("docs", id=[1, 2], text=["a", "b"])
    tv.build("copied", rows="docs", columns={"text": "<<docs.text[self.key]>>"})
    tv.build("filtered", rows="docs", where="id > 0")
    assert sources(tv.explain("copied", 2, "text")) == [("docs", 2, "text")]
    assert tv.plan("copied").builders[0].reason == "copied, with no call"
    for table in ("copied", "filtered"):
        tv.correct(table, 2, "text", "fixed")
    for texts, expected in [(["c", "b"], ["c", "fixed"]), (["c", "d"], ["c", "d"])]:
        ingest("docs", id=[1, 2], text=texts)
        tv.refresh()
        assert cells(tv, "copied")["text"] == cells(tv, "filtered")["text"] == expected


def test_a_copy_with_no_source_row_fails_like_any_lookup(tv, ingest):
    ingest("docs", id=[1, 2], text=["a", "b"])
    ingest("meta", id=[1], party=["red"])
    columns = {"party": "<<meta.party[self.key]>>", "both": "<<self.id[index]>>: <<docs.text[self.key]>>"}
    with pytest.raises(ExecutionError, match="has no row with id = 2"):
        tv.build("out", rows="docs", columns=columns)
    tv.build("out", rows="docs", columns=columns, on_error="continue")
    assert cells(tv, "out") == {"id": [1, 2], "party": ["red", None], "both": ["1: a", "2: b"]}


def test_what_is_traced_only_by_column_says_so(tv, ingest):
    ingest("docs", id=[1, 2], text=["a", "b"])
    tv.build("out", rows="select id from docs except select 1", primary_key="id")
    cell = tv.explain("out", 2, "id")
    assert "traced by column" in repr(cell) and sources(cell) == [("docs", 1, "id"), ("docs", 2, "id")]


def test_a_query_in_a_builder_file_takes_a_setting_and_survives_edits_by_hand(tv, ingest):
    ingest("docs", id=[1, 2, 3], text=["a", "b", "c"])
    ingest("settings", None, least=[2])
    index = "builder_type: SQLBuilder\nquery: select id, text from docs where id >= <<settings.least>>"
    assert execute(tv, "out", index=index, x=column("x", "ask", {"prompt": "<<self.text[index]>>"}))["x"] == [
        "B",
        "C",
    ]
    first = tv.get_table_instances("out")[0]
    write(tv, "out", tv.get_dataframe("out").iloc[1:])
    assert sources(tv.explain("out", 3, "text"), "query") == [("docs", 3, "text")]
    tv.delete_instance("out", first)
    assert ("docs", 3, "text") in sources(tv.explain("out", 3, "text"))
    ingest("settings", None, least=[3])
    assert stale(tv) == ["out"]


def test_ingesting_what_was_read_shows_the_build_that_would_follow_it(tv, ingest, recwarn):
    ingest("docs", id=[1, 2], text=["a", "b"])
    with pytest.warns(
        TableVaultWarning, match=r"""not follow its source.*build\("kept", rows='select \* from docs'\)"""
    ):
        tv.ingest("kept", tv.sql("select * from docs"))
    with pytest.warns(TableVaultWarning, match=r'build\("kept", rows="docs", where='):
        tv.ingest("kept", tv.get_dataframe("docs").query("id > 1"))
    tv.ingest("docs", tv.get_dataframe("docs"))
    assert not [each for each in recwarn if each.category is TableVaultWarning]
