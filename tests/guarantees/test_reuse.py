"""Never pay twice, and never serve a stale answer: exact counts of calls."""

import os
import shutil

import pyarrow.parquet as pq
import pytest
from guarantees.disks import close_catalog
from support import cells, column, draft, execute, index_of, module, write, write_docs

from tablevault import ArgumentError, ExecutionError, NotFoundError, TableVault
from tablevault.store import disk

pytestmark = pytest.mark.usefixtures("unflushed")

SHOUT = "def shout(text):\n    return note(text).upper()\n"
SAMPLE = "import uuid\ndef sample(text):\n    note(text)\n    return uuid.uuid4().hex\n"


def shouted(tv, calls, texts=5):
    write_docs(tv, texts)
    module(tv, SHOUT)
    result = execute(tv, "out", loud=column("loud", "shout"))
    assert len(calls.take()) == len(result["id"])
    return result


def again(tv, table="out", **options):
    tv.execute_instance(table, **options)
    return cells(tv, table, version=options.get("version"))


def test_nothing_changed_makes_no_call(tv, calls):
    first = shouted(tv, calls)
    process = tv.get_process(tv.execute_instance("out"))
    assert (cells(tv, "out"), calls.take()) == (first, [])
    assert (process.computed, process.reused) == (0, 5)
    assert len(tv.get_table_instances("out")) == 2


def test_going_back_to_earlier_code_gives_its_answers_for_nothing(tv, calls):
    write_docs(tv, 3)
    module(tv, SAMPLE)
    first = execute(tv, "out", answer=column("answer", "sample"))
    module(tv, SAMPLE.replace(".hex", ".hex[:8]"))
    assert again(tv) != first
    assert len(calls.take()) == 6
    module(tv, SAMPLE)
    assert (again(tv), calls.take()) == (first, [])


def test_going_back_to_an_earlier_prompt_gives_its_answers_for_nothing(tv, calls):
    write_docs(tv, 3)
    module(tv, SAMPLE)
    prompts = [column("answer", "sample", {"text": f"{word}: <<docs.text[self.key]>>"}) for word in "ABA"]
    first, second, third = (execute(tv, "out", answer=prompt) for prompt in prompts)
    assert first == third != second
    assert [call[0] for call in calls.all()] == list("AAABBB")


def test_five_added_and_one_edited_of_forty_is_six_calls(tv, calls):
    shouted(tv, calls, 40)
    texts = {number: f"text {number}" for number in range(45)} | {7: "edited"}
    write_docs(tv, texts)
    assert again(tv)["loud"] == [text.upper() for text in texts.values()]
    assert calls.take() == ["edited", *(f"text {number}" for number in range(40, 45))]


@pytest.mark.parametrize("ids", [[4, 2, 0, 1, 3], [3, 1]], ids=["reordered", "removed"])
def test_moving_or_dropping_rows_makes_no_call(tv, calls, ids):
    first = shouted(tv, calls)
    write_docs(tv, {number: f"text {number}" for number in ids})
    assert again(tv) == {"id": ids, "loud": [f"TEXT {number}" for number in ids]}
    write_docs(tv, 5)
    assert (again(tv), calls.take()) == (first, [])


def test_renaming_tables_makes_no_call(tv, calls):
    first = shouted(tv, calls)
    tv.rename_table("out", "results")
    tv.rename_table("docs", "papers")
    assert again(tv, "results") == first
    loud = column("loud", "shout", {"text": "<<papers.text[self.key]>>"})
    assert execute(tv, "results", index=index_of("papers"), other_file_name=loud) == first
    assert calls.take() == []


@pytest.mark.parametrize("how", ["copy", "move"])
def test_a_vault_elsewhere_makes_no_call(tv, calls, tmp_path, how):
    first = shouted(tv, calls)
    close_catalog(tv)
    if how == "copy":  # with neither links nor times
        shutil.copytree(tv.path, tmp_path / "elsewhere", copy_function=shutil.copyfile)
        disk.remove(tv.path)
    else:
        os.rename(tv.path, tmp_path / "elsewhere")
    other = TableVault(tmp_path / "elsewhere", "bob")
    assert again(other) == first
    write_docs(other, 6)
    again(other)
    assert (calls.take(), other.verify()) == (["text 5"], [])


@pytest.mark.parametrize(
    ("reference", "rows"),
    [
        ("<<docs.text[self.key]>>", [3]),
        ("<<docs.text[self.index]>>", [3]),
        ("<<docs[index::self.index]>>", [3]),
        ("<<docs.text[index::0:self.index]>>", [4, 5, 6, 7]),
        ("<<docs.text[index::self.index-2:self.index]>>", [4, 5]),
        ("<<docs.text[team::<<docs.team[self.key]>>]>>", [1, 3, 5, 7]),
        ("<<docs.text[id::<<docs.next[self.key]>>]>>", [2]),
        ("<<docs.text>>", [0, 1, 2, 3, 4, 5, 6, 7]),
        ("<<docs.team[self.key]>>", []),
        ("<<docs.text[id::5:8]>>", []),
    ],
)
def test_a_changed_cell_recomputes_only_the_rows_that_read_it(tv, calls, reference, rows):
    data = {"id": range(8), "team": ["a", "b"] * 4, "next": [*range(1, 8), 0], "text": list("pqrstuvw")}
    write(tv, "docs", data, "id")
    module(tv, "def show(row, value):\n    note(row)\n    return repr(value)")
    builder = column("seen", "show", {"row": "<<self.id[index]>>", "value": reference})
    execute(tv, "out", seen=builder)
    calls.take()
    write(tv, "docs", data | {"text": list("pqrXtuvw")}, "id")
    result = again(tv)
    assert calls.take() == rows
    assert result == execute(tv, "from-scratch", seen=builder)


def test_a_running_summary_is_recomputed_from_the_change_on(tv, calls):
    write_docs(tv, dict(enumerate("abcde")))
    module(tv, "def join(text, before):\n    return ''.join(before) + note(text)")
    arguments = {
        "text": "<<docs.text[self.key]>>",
        "before": "<<self.so_far[index::self.index-1:self.index]>>",
    }
    execute(tv, "out", so_far=column("so_far", "join", arguments))
    calls.take()
    write_docs(tv, dict(enumerate("abcXe")))
    assert again(tv)["so_far"] == ["a", "ab", "abc", "abcX", "abcXe"]
    assert calls.take() == ["X", "e"]


def test_a_batch_holds_only_the_missing_rows(tv, calls):
    write_docs(tv, 4)
    module(tv, "def shout(text):\n    return [each.upper() for each in note(text)]")
    execute(tv, "out", loud=column("loud", "shout", return_type="batch", batch_size=3))
    calls.take()
    write_docs(tv, {0: "new", 1: "text 1", 2: "text 2", 3: "newer"})
    assert again(tv)["loud"] == ["NEW", "TEXT 1", "TEXT 2", "NEWER"]
    assert calls.take() == [["new", "newer"]]


def test_a_whole_column_is_one_call_for_each_content(tv, calls):
    module(tv, "def shout(text):\n    note(len(text))\n    return text.str.upper()")
    for count in (3, 3, 4, 3):
        write_docs(tv, count)
        result = execute(tv, "out", loud=column("loud", "shout", {"text": "<<docs.text>>"}))
        assert result["loud"] == [f"TEXT {number}" for number in range(count)]
    assert calls.all() == [3, 4]


def test_an_upstream_rerun_with_the_same_values_makes_no_call(tv, calls):
    shouted(tv, calls)
    module(tv, SHOUT + "def size(text):\n    return len(note(text))")
    first = execute(tv, "sizes", size=column("size", "size", {"text": "<<out.loud[self.key]>>"}))
    again(tv, force_execute=True)
    calls.take()
    assert (again(tv, "sizes"), calls.take()) == (first, [])


def test_comments_threads_and_unrelated_code_make_no_call(tv, calls):
    first = shouted(tv, calls)
    module(tv, "# a comment\ndef other():\n    return 1\n\n\n" + SHOUT)
    assert execute(tv, "out", loud=column("loud", "shout", nthreads=3, retries=2)) == first
    assert calls.take() == []


def test_another_version_reuses_the_tables_calls(tv, calls):
    first = shouted(tv, calls)
    draft(tv, "out", "other", loud=column("loud", "shout"))
    assert (again(tv, version="other"), calls.take()) == (first, [])


def test_a_changed_helper_or_constant_is_recomputed_in_any_process(tv, calls, python):
    write_docs(tv, {1: "a"})
    helper = "END = '!'\ndef finish(text):\n    return text + END\n"
    module(tv, helper, "style")
    module(tv, "import style\ndef shout(text):\n    return style.finish(note(text))")
    assert execute(tv, "out", loud=column("loud", "shout"))["loud"] == ["a!"]
    module(tv, helper.replace("'!'", "'?'"), "style")
    assert again(tv)["loud"] == ["a?"]
    module(tv, helper.replace("text + END", "END + text"), "style")
    child = python("tv.execute_instance('out')")
    assert child.wait() == 0, child.stderr.read()
    assert cells(tv, "out")["loud"] == ["!a"]
    ran = [tv.get_code_modules("out", each)["style"] for each in tv.get_table_instances("out")]
    assert ["'?'" in text for text in ran] == [False, True, False]
    assert (again(tv)["loud"], calls.all()) == (["!a"], ["a"] * 3)


@pytest.mark.parametrize("key", [["id"], []], ids=["keyed", "unkeyed"])
@pytest.mark.parametrize(
    ("cache", "counts"), [("row", [5, 0, 5]), ("shared", [1, 0, 0]), ("never", [5, 5, 5])]
)
def test_cache_scopes(tv, calls, cache, counts, key):
    write_docs(tv, dict.fromkeys(range(5), "same"))
    module(tv, SAMPLE)
    answer = column("answer", "sample", {"text": "<<docs.text[index]>>"}, cache=cache)
    results, made = [], []
    for table in ("out", "out", "other"):
        results.append(execute(tv, table, index=index_of(primary_key=key), answer=answer)["answer"])
        made.append(len(calls.take()))
    assert made == counts
    assert len(set(results[0])) == counts[0]
    assert [result == results[0] for result in results[1:]] == [count == 0 for count in counts[1:]]


def test_an_index_builder_runs_each_time_and_its_rows_are_still_reused(tv, calls):
    write_docs(tv, 2)
    module(tv, SHOUT + "def rows():\n    note('rows')\n    return [0, 1]")
    index = index_of(code_module="work", python_function="rows", arguments={})
    assert execute(tv, "out", index=index, loud=column("loud", "shout")) == again(tv)
    assert calls.all() == ["rows", "text 0", "text 1", "rows"]


def test_force_execute_calls_again_and_the_newest_wins(tv, calls):
    write_docs(tv, 3)
    module(tv, SAMPLE)
    first = execute(tv, "out", answer=column("answer", "sample"))
    draft(tv, "out", "other", answer=column("answer", "sample"))
    forced = again(tv, version="other", force_execute=True)
    assert set(first["answer"]).isdisjoint(forced["answer"])
    assert (again(tv), len(calls.all())) == (forced, 6)


def test_fixing_a_later_builder_does_not_repeat_an_earlier_one(tv, calls):
    write_docs(tv, 3)
    module(tv, SHOUT + "def parse(text):\n    return int(text)")
    with pytest.raises(ExecutionError, match="invalid literal"):
        execute(
            tv, "out", loud=column("loud", "shout"), n=column("n", "parse", {"text": "<<self.loud[index]>>"})
        )
    module(tv, SHOUT + "def parse(text):\n    return int(text[-1])")
    assert (again(tv)["n"], len(calls.all())) == ([0, 1, 2], 3)


def test_an_artifact_counts_by_its_content(tv, calls, tmp_path):
    (folder := tmp_path / "stories").mkdir()
    module(tv, "import pathlib\ndef read(text):\n    return note(pathlib.Path(text).read_text())")
    builder = column("body", "read", {"text": "<<docs.artifact_name[self.key]>>"})
    (folder / "a.txt").write_text("first")
    for text in ("second", "edited"):
        (folder / "b.txt").write_text(text)
        tv.ingest("docs", folder)
        assert execute(tv, "out", index=index_of(key="file_name"), body=builder)["body"] == ["first", text]
    assert calls.all() == ["first", "second", "edited"]


def test_a_read_through_current_vault_must_still_hold(tv, calls):
    write_docs(tv, 1)
    module(
        tv,
        """
        from tablevault import current_vault
        def sign(text):
            return note(text) + current_vault().get_dataframe("settings")["end"][0]
        """,
    )
    for end in "!!?!":
        write(tv, "settings", {"end": [end]})
        assert execute(tv, "out", signed=column("signed", "sign"))["signed"] == [f"text 0{end}"]
    assert len(calls.all()) == 2


def test_with_side_effects_a_superseded_call_is_made_again(tv, calls):
    tv.create_table("out", has_side_effects=True)
    shouted(tv, calls, {1: "a", 2: "b"})
    again(tv)
    assert calls.take() == []
    for text in "cb":
        write_docs(tv, {1: "a", 2: text})
        assert again(tv)["loud"] == ["A", text.upper()]
        assert calls.take() == [text]
    with pytest.raises(ArgumentError, match="side effects"):
        tv.preview("out")


def test_with_side_effects_a_failed_execution_supersedes_too(tv, calls):
    tv.create_table("out", has_side_effects=True)
    shouted(tv, calls, {1: "a", 2: "b", 3: "c"})
    write_docs(tv, {1: "x", 2: None, 3: "c"})
    with pytest.raises(ExecutionError):
        again(tv)
    with pytest.raises(NotFoundError, match="no active instance"):
        tv.get_dataframe("out")
    assert cells(tv, "out", instance_id=tv.get_table_instances("out")[0])["loud"] == ["A", "B", "C"]
    calls.take()
    write_docs(tv, {1: "a", 2: "b", 3: "c"})
    assert (again(tv)["loud"], calls.take()) == (["A", "B", "C"], ["a", "b"])


PINNED_CODE = '''
import math

SCALE = 2.5

def helper(value: float, *, digits=2) -> str:
    """Docstrings count."""
    return f"{value * SCALE:.{digits}f} {[each for each in range(2)]!r}"

def show(text, extra):
    return helper(math.sqrt(len(text)))
'''


FINGERPRINT = "f166ceb18427108ed86c6439c372502cfb7bc9cf3ca3ab839e80789ebfef008b"


@pytest.mark.parametrize(
    ("cache", "pinned"),
    [
        ("shared", [FINGERPRINT, "0fe3f0a191f7554636975a3d951165c7", "ed9aa67d27ef78bf7b42c6dac4c66df5"]),
        ("row", [FINGERPRINT, "15436f57a00e9e366235ab6db99121e3", "2237528942205ea2d610bb22433f0d4d"]),
    ],
)
def test_fingerprints_and_call_keys_never_change(tv, monkeypatch, cache, pinned):
    """Vaults hold these hashes: if one changes, every user pays for every call again."""
    monkeypatch.setattr("tablevault.store.names.new_table_id", iter(["t1", "t2"]).__next__)
    write_docs(tv, {1: "naïve"})
    tv.create_code_module("work", text=PINNED_CODE)
    arguments = {"text": "<<docs.text[self.key]>>", "extra": [1, 1.0, True, None, {"a": "<<docs>>"}]}
    execute(tv, "out", shown=column("shown", "show", arguments, cache=cache))
    builder = tv.get_descriptions("out", tv.get_table_instances("out")[0])["builders"][1]
    (key,) = pq.read_table(tv.path / f"metadata/calls/{builder['segments'][0]}.parquet")["key"].to_pylist()
    assert [builder["code"]["fingerprint"], builder["pool"], key.hex()] == pinned
