import os
import sys
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
from support import cells, column, draft, execute, index_of, module, needs_links, write, write_docs

from tablevault import (
    ArtifactError,
    BudgetError,
    BuilderError,
    ExecutionError,
    TableReferenceError,
    TableVaultWarning,
)


@pytest.fixture
def tv(tv):
    write_docs(tv, {1: "a", 2: "bb", 3: "ccc"})
    return tv


def listed(vals, columns=("id",), **fields):
    fields = {"python_function": "create_data_table_from_list", "arguments": {"vals": vals}, **fields}
    return index_of(changed_columns=list(columns), **fields)


WHOLE, EACH = {"texts": "<<docs.text>>"}, {"text": "<<docs.text[self.key]>>"}
FUNCTIONS = {
    "row tuple": ("def f(text): return len(text), text.upper()", EACH, {}),
    "row dict by name": ("def f(text): return {'up': text.upper(), 'extra': 0, 'n': len(text)}", EACH, {}),
    "row dict by position": ("def f(text): return {'x': len(text), 'y': text.upper()}", EACH, {}),
    "async": ("async def f(text): return len(text), text.upper()", EACH, {"nthreads": 3}),
    "positional only": ("def f(text, /): return len(text), text.upper()", EACH, {"n_threads": 2}),
    "dataframe": ("def f(texts): return texts.str.upper().to_frame('up').assign(n=[1, 2, 3])", WHOLE, {}),
    "dict of columns": ("def f(texts): return {'n': [1, 2, 3], 'up': texts.str.upper()}", WHOLE, {}),
    "list of rows": ("async def f(texts): return [(len(t), t.upper()) for t in texts]", WHOLE, {}),
    "generator": (
        "def f(texts):\n    for t in texts: yield len(t), t.upper()",
        WHOLE,
        {"return_type": "generator"},
    ),
    "async generator": (
        "async def f(texts):\n    for t in texts: yield len(t), t.upper()",
        WHOLE,
        {"return_type": "generator"},
    ),
    "batch": (
        "def f(text): return [(len(t), t.upper()) for t in text]",
        EACH,
        {"return_type": "batch", "batch_size": 2},
    ),
}


@pytest.mark.parametrize(("code", "arguments", "fields"), FUNCTIONS.values(), ids=FUNCTIONS)
def test_every_return_type_gives_the_same_columns(tv, code, arguments, fields):
    module(tv, code)
    made = execute(tv, "out", both=column(["n", "up"], "f", arguments, **fields))
    assert made == {"id": [1, 2, 3], "n": [1, 2, 3], "up": ["A", "BB", "CCC"]}


def test_a_batch_gets_lists_and_is_cached_by_row(tv, calls):
    module(tv, "def f(text, mark):\n    return [each + mark for each in note(text)]")
    builder = column("v", "f", {**EACH, "mark": "!"}, return_type="batch", batch_size=2)
    execute(tv, "out", v=builder)
    write_docs(tv, {1: "a", 2: "new", 3: "ccc"})
    assert execute(tv, "out", v=builder)["v"] == ["a!", "new!", "ccc!"]
    assert calls.take() == [["a", "bb"], ["ccc"], ["new"]]


@pytest.mark.parametrize(
    "code",
    [
        "import threading\nmeet = threading.Barrier(3)\ndef f(text):\n    meet.wait(30)\n    return text",
        "import asyncio\nmeet = asyncio.Barrier(3)\n"
        "async def f(text):\n    await asyncio.wait_for(meet.wait(), 30)\n    return text",
    ],
    ids=["threads", "async"],
)
def test_nthreads_calls_are_in_flight_together(tv, code):
    module(tv, code)
    assert execute(tv, "out", v=column("v", "f", nthreads=3))["v"] == ["a", "bb", "ccc"]


def test_builders_run_in_the_order_of_their_references(tv):
    module(tv, "def f(text):\n    return text + '.'")
    made = execute(tv, "out", a=column("a", "f", {"text": "<<self.b[index]>>"}), b=column("b", "f"))
    assert made["a"] == ["a..", "bb..", "ccc.."]


def test_self_with_no_column_has_the_columns_that_can_come_first(tv):
    module(tv, "def f(text):\n    return text\ndef row(row):\n    return row.iloc[0].to_dict()")
    later = column("later", "f", {"text": "<<self.a[index]>>"})
    made = execute(
        tv, "out", a=column("a", "row", {"row": "<<self[index]>>"}), later=later, z=column("z", "f")
    )
    assert made["later"][0] == {"id": 1, "z": "a"}
    tv.correct("out", 1, "a", {"id": 1, "z": "fixed"})
    tv.execute_instance("out")
    assert cells(tv, "out")["later"][0] == {"id": 1, "z": "fixed"}


def test_a_builder_reads_its_own_earlier_rows(tv, calls):
    module(tv, "def f(text, before):\n    return ''.join(before) + note(text)")
    builder = column(
        "sum", "f", {**EACH, "before": "<<self.sum[index::self.index-1:self.index]>>"}, nthreads=4
    )
    assert execute(tv, "out", v=builder)["sum"] == ["a", "abb", "abbccc"]
    write_docs(tv, {1: "a", 2: "x", 3: "ccc"})
    assert execute(tv, "out", v=builder)["sum"] == ["a", "ax", "axccc"]
    assert calls.take() == ["a", "bb", "ccc", "x", "ccc"]


def test_keep_old_keeps_rows_and_cells_whose_sources_are_gone(tv, calls):
    module(tv, "def f(text):\n    return note(text).upper()")
    builders = {"index": index_of(keep_old=True), "v": column("v", "f")}
    execute(tv, "out", **builders)
    write_docs(tv, {4: "d", 2: "new"})
    for _ in range(2):
        assert execute(tv, "out", **builders) == {"id": [1, 2, 3, 4], "v": ["A", "NEW", "CCC", "D"]}
    assert calls.take() == ["a", "bb", "ccc", "new", "d"]


def test_a_gen_prefix_marks_the_index_builder(tv):
    module(tv, "def rows():\n    yield {'id': 'x'}\n    yield {'id': 'y'}")
    builder = column("id", "rows", {}, primary_key="id", return_type="generator")
    assert execute(tv, "out", index=None, gen_rows=builder) == {"id": ["x", "y"]}


def test_an_empty_table_makes_no_call(tv):
    module(tv, "def f(text):\n    raise AssertionError")
    assert execute(tv, "out", index=listed([]), v=column("v", "f")) == {"id": [], "v": []}


@pytest.mark.parametrize(
    ("dtype", "result", "kind", "value"),
    [
        ("float32", "2", pa.float32(), 2.0),
        ("Int64", "'12'", pa.int64(), 12),
        ("string", "7", pa.string(), "7"),
        ("bool", "1", pa.bool_(), True),
        ("list<int16>", "[1.0]", pa.list_(pa.int16()), [1]),
        ("category", "'a'", pa.string(), "a"),
    ],
)
@pytest.mark.parametrize("whole", [False, True])
def test_dtypes_convert_results(tv, dtype, result, kind, value, whole):
    module(tv, f"def f(text=None):\n    return [{result}] * 3 if text is None else {result}")
    assert (
        execute(tv, "out", v=column("v", "f", {} if whole else EACH, dtypes={"v": dtype}))["v"] == [value] * 3
    )
    assert tv.get_arrow("out")["v"].type == kind


def test_a_result_that_misses_its_dtype_is_reused_once_the_dtype_is_fixed(tv, calls):
    module(tv, "def f(text):\n    return len(note(text)) / 2")
    with pytest.raises(ExecutionError, match=r"row 1: 0\.5 does not fit the dtype int64"):
        execute(tv, "out", v=column("v", "f", dtypes={"v": "int64"}))
    assert execute(tv, "out", v=column("v", "f", dtypes={"v": "float64"}))["v"] == [0.5, 1.0, 1.5]
    assert calls.take() == ["a", "bb", "ccc"]


def test_the_built_in_row_makers(tv, tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("b.txt", "a.txt", "c.md", ".hidden.txt"):
        (tmp_path / "in" / name).write_text(name)
    (tmp_path / "t.csv").write_text("id,n\n007,1\n7,2\n")

    def rows(function, columns, **arguments):
        fields = {
            "changed_columns": columns,
            "primary_key": [],
            "python_function": function,
            "arguments": arguments,
        }
        return execute(tv, "out", index=index_of(**fields))

    folder = {"folder_dir": str(tmp_path / "in"), "artifact_folder": "~artifact_folder~"}
    made = rows(
        "create_paper_table_from_folder", ["file_name", "original_path"], **folder, extension="txt", copies=2
    )
    assert made["file_name"] == ["a.txt", "a_2.txt", "b.txt", "b_2.txt"]
    assert made["original_path"][0] == str(tmp_path / "in" / "a.txt")
    assert rows("create_data_table_from_csv", ["id"], csv_file_path=str(tmp_path / "t.csv")) == {
        "id": ["007", "7"]
    }
    assert rows("create_data_table_from_table", ["text"], df="<<docs>>", nrows=2) == {"text": ["a", "bb"]}
    assert rows("create_data_table_from_table", ["id"], df="<<docs.id>>", nrows=2, random_sample=True) == {
        "id": [2, 3]
    }
    assert rows("create_data_table_from_list", ["a", "b"], vals=[[1, "x"], [2, "y"]]) == {
        "a": [1, 2],
        "b": ["x", "y"],
    }
    write(tv, "lists", {"id": [1, 2], "items": [["p", "q"], None]})
    assert rows("explode", ["id", "at", "item"], df="<<lists>>") == {
        "id": [1, 1],
        "at": [0, 1],
        "item": ["p", "q"],
    }


def test_a_vault_module_is_preferred_unless_is_custom_is_false(tv):
    tv.create_code_module(
        "table_generation", text="def create_data_table_from_list(vals):\n    return ['own']"
    )
    assert execute(tv, "out", index=listed(["built in"])) == {"id": ["own"]}
    assert execute(tv, "out", index=listed(["built in"], is_custom=False)) == {"id": ["built in"]}


WRITER = """
import os, pathlib
def f(text, folder):
    assert os.listdir(folder) == []
    pathlib.Path(folder, "out.txt").write_text(text)
    {}
def read(path):
    return pathlib.Path(path).read_text()
"""
FILES = column("file", "f", {**EACH, "folder": "~artifact_folder~"}, dtypes={"file": "artifact"})


@pytest.mark.parametrize("result", ['"out.txt"', 'pathlib.Path(folder, "out.txt")'])
def test_each_row_keeps_its_own_artifact_even_under_one_name(tv, result):
    module(tv, WRITER.format(f"return {result}"))
    other = {**FILES, "changed_columns": ["other"], "dtypes": {"other": "artifact"}}
    other["arguments"] = {"text": "other <<self.index>>", "folder": "~artifact_folder~"}
    made = execute(
        tv, "out", file=FILES, other=other, back=column("back", "read", {"path": "<<self.file[index]>>"})
    )
    assert made["back"] == [Path(path).read_text() for path in made["file"]] == ["a", "bb", "ccc"]
    assert [Path(path).read_text() for path in made["other"]] == ["other 0", "other 1", "other 2"]
    assert Path(made["file"][0]) == tv.get_artifact_folder("out") / "out.txt"
    assert tv.verify() == []


def test_a_path_into_the_vault_is_kept_as_an_artifact(tv):
    module(tv, WRITER.format('return "out.txt"'))
    execute(tv, "out", file=FILES)
    made = execute(tv, "copy", index=index_of(changed_columns=["id", "file"], arguments={"df": "<<out>>"}))
    tv.delete_table("out")
    assert [Path(path).read_text() for path in made["file"]] == ["a", "bb", "ccc"]
    stored = b"".join(path.read_bytes() for path in tv.path.rglob("*") if path.is_file())
    assert os.fsencode(tv.path) not in stored


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ('return "absent.txt"', '"absent.txt" is missing'),
        ('return "../../../../../description.yaml"', "lies outside"),
        ("return os.__file__", "lies outside"),
        pytest.param(
            'os.symlink(os.__file__, folder + "/link"); return "link"', "lies outside", marks=needs_links
        ),
        ("return 5", "holds a file's name"),
    ],
)
def test_a_bad_artifact_fails_its_row(tv, result, message):
    module(tv, WRITER.format(result))
    with pytest.raises(ArtifactError, match=rf"file\.yaml, row 1: .*{message}"):
        execute(tv, "out", file=FILES)
    assert tv.get_table_instances("out") == []


GOOD = """\
builder_type: ColumnBuilder
changed_columns: [v]
code_module: work
python_function: f
arguments:
  text: <<docs.text[self.key]>>
"""


@pytest.mark.parametrize(
    ("old", "new", "kind", "message"),
    [
        ("ColumnBuilder", "ColumBuilder", BuilderError, 'line 1: .*Did you mean "ColumnBuilder"'),
        ("builder_type: ColumnBuilder\n", "", BuilderError, '"builder_type" is missing'),
        ("changed_columns", "changed_column", BuilderError, 'line 2: .*Did you mean "changed_columns"'),
        ("code_module: work\n", "", BuilderError, '"code_module" is missing'),
        ("work", "wrk", BuilderError, 'line 3: .*Did you mean "work"'),
        (": f\n", ": ff\n", BuilderError, 'line 4: .*Did you mean "f"'),
        ("  text:", "  txt:", BuilderError, r'line 6: f\(text\) takes no argument "txt"'),
        ("\n  text: <<docs.text[self.key]>>", " {}\ncells: [id]", BuilderError, 'takes no argument "id"'),
        (
            "docs.text",
            "docs.txt",
            TableReferenceError,
            'line 6: table "docs" has no column "txt". Did you mean "text"',
        ),
        ("docs.text", "doc.text", TableReferenceError, 'line 6: there is no table "doc"'),
        ("docs.text[self.key]", "self.w[index]", TableReferenceError, 'line 6: .*no column "w"'),
        ("[self.key]", "[id::9]", TableReferenceError, "line 6: .*no row with id"),
        ("[self.key]", "[self.key, id::x]", TableReferenceError, "line 6: .*cannot be compared"),
        ("docs.text[self.key]", "self.v", BuilderError, "line 6: .*cycle"),
        ("[v]", "[first]", BuilderError, "line 2: .*each column has one builder"),
        ("[v]", "[v, v]", BuilderError, "line 2: .*used 2 times"),
        ("[v]", "[1]", BuilderError, "line 2: .*put it in quotes"),
        ("ColumnBuilder", "IndexBuilder", BuilderError, "line 6: .*cannot read self"),
        ("arguments:", "nthreads: 0\narguments:", BuilderError, "line 5: nthreads has the value 0"),
        (
            "arguments:",
            "nthreads: <<docs.id[index]>>\narguments:",
            TableReferenceError,
            "line 5: .*same for all rows",
        ),
        ("arguments:", "dtypes: {v: integr}\narguments:", BuilderError, 'line 5: .*Did you mean "integer"'),
        ("arguments:", "dtypes: {w: int}\narguments:", BuilderError, "line 5: .*not in changed_columns"),
        ("arguments:", "primary_key: [v]\narguments:", BuilderError, "line 5: only the index builder"),
        (
            "arguments:",
            "return_type: dataframe\narguments:",
            BuilderError,
            "line 7: .*depends on the current row",
        ),
        ("arguments:", "dependencies: [nope]\narguments:", TableReferenceError, 'line 5: .*no table "nope"'),
    ],
)
def test_a_bad_builder_is_refused_with_its_line_before_any_call(tv, calls, old, new, kind, message):
    module(tv, "def f(text):\n    return note(text)")
    draft(tv, "out", first=column("first", "f"), v=GOOD.replace(old, new))
    before = tv.get_file_tree("out")
    with pytest.raises(kind, match=rf"^out/builders/v\.yaml, .*{message}"):
        tv.execute_instance("out")
    assert calls.take() == []
    assert (tv.get_file_tree("out"), tv.get_active_processes()) == (before, {})


def test_a_cycle_names_its_builders(tv):
    module(tv, "def f(text):\n    return text")
    a, b = column("a", "f", {"text": "<<self.b[index]>>"}), column("b", "f", {"text": "<<self.a[index]>>"})
    with pytest.raises(BuilderError, match=r"cycle: [ab]\.yaml -> [ab]\.yaml"):
        execute(tv, "out", a=a, b=b)


@pytest.mark.parametrize(
    ("builders", "kind", "message"),
    [
        ({"index": None}, BuilderError, "has no builders"),
        ({"index": None, "v": column("v", "f")}, BuilderError, "has no index builder"),
        ({"more": index_of()}, BuilderError, "index builder already"),
        ({"index": listed([1, 2, 1])}, ExecutionError, "duplicate primary key 1 in rows 0 and 2"),
        ({"index": listed([1, None])}, ExecutionError, '"id" is null in row 1'),
        ({"v": column("v", "f", {"text": [1, 2]})}, ExecutionError, "2 results for the table's 3 rows"),
        ({"v": column("v", "f", {"text": 5})}, ExecutionError, "set return_type: row-wise"),
        ({"v": column(["v", "w"], "f")}, ExecutionError, "row 1: it gave 1 value for the 2 columns"),
        ({"v": column("v", "short", return_type="batch")}, ExecutionError, "2 results for a batch of 3"),
        (
            {"v": column("v", "f", {"text": "<<self.v[index]>>"})},
            TableReferenceError,
            "only at earlier positions",
        ),
    ],
)
def test_wrong_rows_and_results_leave_no_instance(tv, builders, kind, message):
    module(tv, "def f(text):\n    return text\ndef short(text):\n    return text[1:]")
    with pytest.raises(kind, match=message):
        execute(tv, "out", **builders)
    assert (tv.get_table_instances("out"), tv.verify()) == ([], [])


PLUGIN = """
from tablevault.plugins import BuilderSpec

class Repeat(BuilderSpec):
    input_fields = text_fields = ("text",)
    text: str
    times: int = 2

    def make_call(self, setup):
        return lambda text: text * self.times
"""


def test_a_package_adds_a_builder_type_through_its_entry_point(tv, tmp_path, monkeypatch):
    (tmp_path / "site" / "repeat-1.dist-info").mkdir(parents=True)
    (tmp_path / "site" / "repeat_type.py").write_text(PLUGIN)
    (tmp_path / "site" / "repeat-1.dist-info" / "METADATA").write_text("Name: repeat\nVersion: 1\n")
    (tmp_path / "site" / "repeat-1.dist-info" / "entry_points.txt").write_text(
        "[tablevault.builders]\nRepeat = repeat_type:Repeat\n"
    )
    monkeypatch.syspath_prepend(tmp_path / "site")
    fields = {"builder_type": "Repeat", "changed_columns": ["v"], "text": "<<self.id[index]>>"}
    try:
        assert execute(tv, "out", v=fields)["v"] == ["11", "22", "33"]
        assert execute(tv, "out", v={**fields, "times": 3})["v"] == ["111", "222", "333"]
    finally:
        del sys.modules["repeat_type"]
    assert cells(tv, "out")["id"] == [1, 2, 3]


@pytest.mark.parametrize(
    "result",
    [
        "d.sort_values('id', ascending=False).assign(v=lambda d: d.id * 2).reset_index(drop=True)",
        "d.sort_values('id', ascending=False).id * 2",
        "d.assign(v=d.id * 2).groupby('id').v.sum().iloc[::-1]",
    ],
)
def test_a_whole_result_in_another_order_lands_on_its_own_rows(tv, result):
    module(tv, f"def f(d):\n    return {result}")
    assert execute(tv, "out", v=column("v", "f", {"d": "<<docs>>"}))["v"] == [2, 4, 6]


def test_a_result_matched_by_key_is_not_reused_for_rows_in_another_order(tv):
    module(tv, "def f(d):\n    return d.assign(v=d.id * 2)")
    for ids in ([1, 2, 3], [3, 1, 2]):
        made = execute(tv, "out", index=listed(ids), v=column("v", "f", {"d": "<<docs>>"}))
        assert made["v"] == [each * 2 for each in ids]


def test_the_name_of_a_series_counts_in_its_call(tv):
    write(tv, "docs", {"id": [1], "a": [5], "b": [5]}, "id")
    module(tv, "def f(s):\n    return [s.name]")
    assert [execute(tv, "out", v=column("v", "f", {"s": f"<<docs.{name}>>"}))["v"] for name in "ab"] == [
        ["a"],
        ["b"],
    ]


def test_keep_old_keeps_categories_that_are_gone(tv):
    module(tv, "def f(d):\n    return d.astype({'text': 'category'})")
    index = column(
        ["id", "text"], "f", {"d": "<<docs>>"}, builder_type="IndexBuilder", primary_key="id", keep_old=True
    )
    execute(tv, "out", index=index)
    write_docs(tv, {4: "d"})
    assert execute(tv, "out", index=index)["text"] == ["a", "bb", "ccc", "d"]


@pytest.mark.parametrize(
    ("dtype", "result"),
    [("float32", "1e300"), ("float64", "2**53 + 1"), ("timedelta64[s]", "datetime.timedelta(seconds=1.5)")],
)
def test_a_dtype_never_changes_a_value_silently(tv, dtype, result):
    module(tv, f"import datetime\ndef f(text):\n    return {result}")
    with pytest.raises(ExecutionError, match="does not fit"):
        execute(tv, "out", v=column("v", "f", dtypes={"v": dtype}))


@pytest.mark.parametrize("dtype", ["Float16", "datetime64[ns, America]", "month_day_nano_interval"])
def test_a_dtype_that_cannot_be_stored_is_refused_first(tv, dtype):
    with pytest.raises(BuilderError, match="is not a dtype"):
        execute(tv, "out", v=column("v", "f", dtypes={"v": dtype}))


def test_a_first_call_that_reports_no_cost_does_not_open_the_budget(tv):
    write_docs(tv, 40)
    module(
        tv,
        """
        import time
        from tablevault import report_usage
        def f(text):
            if text != "text 0":
                time.sleep(0.05)
                report_usage(cost=1.0)
        """,
    )
    with pytest.raises(BudgetError):
        execute(tv, "out", {"max_cost": 2}, v=column("v", "f", nthreads=16))
    assert [process.cost for process in tv.get_active_processes().values()] == [2]


@pytest.mark.parametrize("cell", ["str(n)", "n", "n / 2", "None if n % 7 == 0 else n"])
def test_windows_are_the_same_for_many_rows_as_for_few(tv, cell):
    values = [eval(cell, {"n": n}) for n in range(300)]
    write(tv, "docs", {"id": range(300), "x": pd.Series(values, dtype=object)}, "id")
    module(
        tv,
        "def f(s):\n    seen = [s.tolist(), list(s.index), s.name]\n"
        "    s.iloc[:] = s.iloc[::-1].array\n    return seen",
    )
    made = execute(tv, "out", v=column("v", "f", {"s": "<<docs.x[index::self.index-3:self.index]>>"}))
    assert made["v"] == [[values[max(n - 3, 0) : n], list(range(min(n, 3))), "x"] for n in range(300)]


@pytest.mark.parametrize(
    ("result", "message"),
    [('folder + "/out.txt"', "artifact_string"), ('[{"page": folder + "/out.txt"}]', "inside a list")],
)
def test_a_path_that_would_lead_nowhere_fails_its_row(tv, result, message):
    module(tv, WRITER.format(f"return {result}"))
    with pytest.raises(ArtifactError, match=message):
        execute(tv, "out", file={**FILES, "dtypes": {}})


def test_keep_old_refuses_a_key_of_another_type(tv):
    execute(tv, "out", index=listed(["7", "007"], keep_old=True))
    with pytest.raises(ExecutionError, match='"id" was string, and is now int64'):
        execute(tv, "out", index=listed([7], keep_old=True))


def test_keep_old_keeps_the_cells_of_a_running_summary(tv):
    module(tv, "def f(text, before):\n    return ''.join(before) + text")
    summary = column("sum", "f", {**EACH, "before": "<<self.sum[index::self.index-1:self.index]>>"})
    execute(tv, "out", index=index_of(keep_old=True), v=summary)
    write_docs(tv, {4: "d"})
    assert execute(tv, "out", index=index_of(keep_old=True), v=summary)["sum"] == [
        "a",
        "abb",
        "abbccc",
        "abbcccd",
    ]


def test_a_reference_that_is_used_twice_is_lineage_for_both_fields(tv):
    module(tv, "def f(a, b):\n    return a")
    one = "<<docs.id[id::1]>>"
    execute(
        tv, "out", v=column("v", "f", {"a": one, "b": one}, return_type="row-wise", nthreads=one, retries=one)
    )
    lineage = tv.get_descriptions("out", tv.get_table_instances("out")[0])["lineage"]
    assert {edge["field"] for edge in lineage if edge["builder"] == "v"} == {
        "arguments.a",
        "arguments.b",
        "nthreads",
        "retries",
    }


def test_reordering_a_builders_columns_makes_no_call(tv, calls):
    module(tv, "def f(text):\n    return {'a': note(text), 'b': 0}")
    for columns in (["a", "b"], ["b", "a"]):
        assert execute(tv, "out", v=column(columns, "f"))["a"] == ["a", "bb", "ccc"]
    assert len(calls.take()) == 3


def test_an_index_function_is_not_given_rows_with_failed_cells(tv):
    module(tv, "def f(text):\n    return 1 // (len(text) - 2)\ndef rows(df):\n    return df")
    execute(tv, "some", {"on_error": "continue"}, v=column("v", "f"))
    index = column(["id", "v"], "rows", {"df": "<<some>>"}, builder_type="IndexBuilder")
    with pytest.warns(TableVaultWarning, match='left out 1 rows of "some"'):
        assert execute(tv, "out", index=index) == {"id": [1, 3], "v": [-1, 1]}
    copied = execute(tv, "out", index=index_of(changed_columns=["id", "v"], arguments={"df": "<<some>>"}))
    assert copied["v"] == [-1, None, 1] and tv.get_marks("out")["state"].tolist() == ["failed"]


def test_a_failed_document_fails_its_chunk_and_its_aggregate(tv):
    module(
        tv,
        "def f(text):\n    return list(text) * (2 // abs(len(text) - 2))\ndef count(s):\n    return len(s)",
    )
    execute(tv, "pieces", {"on_error": "continue"}, v=column("chunk", "f"))
    tv.build("chunks", rows="pieces", explode="chunk", columns={})
    assert execute(tv, "out", v=column("n", "count", {"s": "<<chunks.chunk[self.key]>>"}))["n"] == [
        2,
        None,
        6,
    ]
    assert "ZeroDivisionError" in tv.get_marks("out")["note"][0]
