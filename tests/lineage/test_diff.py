import numpy as np
import pandas as pd
import pytest
from support import column, execute, module, write, write_docs

from tablevault import ArgumentError, NotFoundError


def lines(frame):
    return frame.astype(object).where(frame.notna(), None).to_numpy().tolist()


def test_rows_are_matched_by_key_whatever_their_order(tv):
    write(tv, "t", {"id": [1, 2, 3], "text": ["a", "b", "c"], "gone": [0, 0, 0]}, "id")
    write(tv, "t", {"id": [4, 3, 1], "text": ["d", "C", "a"], "fresh": [0, 0, 0]})
    changes = tv.diff("t")
    assert list(changes) == ["id", "column", "old", "new", "change"]
    assert lines(changes) == [
        [None, "fresh", None, None, "column added"],
        [None, "gone", None, None, "column removed"],
        [4, None, None, None, "added"],
        [3, "text", "c", "C", "changed"],
        [2, None, None, None, "removed"],
    ]
    assert [changes.attrs["old"], changes.attrs["new"]] == tv.get_table_instances("t")


def test_without_a_key_rows_are_matched_by_position(tv):
    write(tv, "t", {"n": [1, 2, 3]})
    write(tv, "t", {"n": [1, 5]})
    assert lines(tv.diff("t")) == [[1, "n", 2, 5, "changed"], [2, None, None, None, "removed"]]
    assert tv.diff("t").columns[0] == "_row"


def test_a_key_of_several_columns_may_use_the_results_own_names(tv):
    write(tv, "t", {"old": [1, 1], "b": ["x", "y"], "n": [1, 2]}, ["old", "b"])
    write(tv, "t", {"old": [1, 1], "b": ["y", "x"], "n": [3, 1]})
    assert tv.diff("t").to_dict("records") == [
        {"key_old": 1, "b": "y", "column": "n", "old": 2, "new": 3, "change": "changed"}
    ]


def test_only_the_cells_that_differ_are_listed_in_every_type(tv):
    nan = float("nan")
    pairs = {
        "big": ([2**62, None, 2**62], [2**62, None, 2**62 + 1]),
        "float": (np.array([nan, 1.0, 2.0]), np.array([nan, 1.0, nan])),
        "list": ([[1], [], [1, None]], [[1], [], [1, 2]]),
        "longer": ([None, [1], []], [None, [1], [1]]),
        "struct": ([{"a": [1]}, None, {"a": [2]}], [{"a": [1]}, None, {"a": [3]}]),
        "vector": ([np.ones(2), None, np.ones(2)], [np.ones(2), None, np.array([1.0, 0.0])]),
        "mixed": ([1, "1", 1], [1, "1", True]),
        "retyped": ([1, 2, 3], [1, 2, "3"]),
        "filled": ([None, None, None], [None, None, 0]),
    }
    for side in (0, 1):
        write(
            tv, "t", pd.DataFrame({name: pd.Series(pair[side], dtype=object) for name, pair in pairs.items()})
        )
    changes = tv.diff("t")
    assert (list(changes["column"]), set(changes["_row"])) == (list(pairs), {2})
    assert (changes["old"][0], changes["new"][0]) == (2**62, 2**62 + 1)


def test_artifacts_are_compared_by_content(tv, tmp_path):
    (folder := tmp_path / "files").mkdir()
    for text in ("one", "two"):
        (folder / "same.txt").write_text("same")
        (folder / "edited.txt").write_text(text)
        tv.ingest("files", folder)
    changes = tv.diff("files")
    assert lines(changes[["file_name", "column"]]) == [
        ["edited.txt", "artifact_name"],
        ["edited.txt", "text"],
    ]
    with open(changes["old"][0]) as file:
        assert file.read() == "one"


def test_builders_code_and_failures_are_compared(tv):
    write_docs(tv, 2)
    module(tv, "def f(text):\n    return None")
    execute(tv, "out", n=column("n", "f"))
    module(tv, "def f(text):\n    return 1 // int(text[-1])")
    execute(tv, "out", {"on_error": "continue"}, n=column("n", "f", retries=0))
    changes = tv.diff("out")
    assert lines(changes) == [[0, "n", None, None, "failed"], [1, "n", None, 1, "changed"]]
    assert list(changes.attrs["builders"]) == ["n"]
    assert "+retries: 0\n" in changes.attrs["builders"]["n"]
    assert "-    return None\n" in changes.attrs["code"]["work"]


def test_instances_are_named_by_id_or_version(tv):
    write(tv, "t", {"n": [1]})
    with pytest.raises(NotFoundError, match="no instance before"):
        tv.diff("t")
    write(tv, "t", {"n": [2]}, version="short")
    write(tv, "t", {"n": [3]}, version="long")
    tv.promote("t", "long")
    first = tv.get_table_instances("t")[0]
    for old, new, expected in [("long", "base", [3, 1]), (first, None, [1, 3]), (None, "short", [1, 2])]:
        assert lines(tv.diff("t", old, new)[["old", "new"]]) == [expected]
    same = tv.diff("t", first, "base")
    assert (same.shape, same.attrs["builders"]) == ((0, 5), {})
    with pytest.raises(NotFoundError, match='Did you mean "short"'):
        tv.diff("t", "shrt")
    with pytest.raises(ArgumentError, match="old is an instance id or a version"):
        tv.diff("t", 0)
