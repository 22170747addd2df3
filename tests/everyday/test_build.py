import subprocess
import sys

import pandas as pd
import pytest
from model_server import ModelServer
from support import cells, note, write_docs

from tablevault import BuilderError, ExecutionError, TableVaultError, call, llm

TEXT = "<<docs.text[self.key]>>"


def count_words(text):
    return len(note(text).split())


def ends(text):
    return {"last": text[-1], "first": text[0]}


def total(counts):
    return note(int(sum(counts)))


def picky(text):
    if text == "text 1":
        raise ValueError("not this one")
    return text


def test_three_statements_classify_a_folder(tv, tmp_path, calls):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/tale.txt").write_text("Once upon a time")
    (tmp_path / "in/news.txt").write_text("Prices rose")
    with ModelServer(lambda asked: {"genre": "fiction" if "Once" in asked.prompt else "news"}) as server:
        genre = llm(TEXT, model="openai/gpt-4o-mini", base_url=server.url, schema=_GENRE)
        for _ in range(2):
            tv.ingest("docs", tmp_path / "in")
            tv.build("labels", rows="docs", columns={"genre": genre, "words": call(count_words, text=TEXT)})
    assert cells(tv, "labels") == {
        "file_name": ["news.txt", "tale.txt"],
        "genre": ["news", "fiction"],
        "words": [2, 4],
    }
    assert (len(server.requests), len(calls.all()), len(tv.get_table_instances("labels"))) == (2, 2, 1)


_GENRE = {"type": "object", "properties": {"genre": {"type": "string"}}, "required": ["genre"]}


def test_build_writes_ordinary_builders_that_the_long_way_reuses(tv, calls):
    write_docs(tv, 3)
    tv.build("out", rows="docs", columns={"words": call(count_words, text=TEXT)})
    assert "python_function: count_words" in tv.get_builders("out")["words"]
    [module] = tv.get_code_modules("out").values()
    assert "def count_words(text):" in module
    tv.create_instance("out", copy=True)
    assert tv.get_process(tv.execute_instance("out")).reused == len(calls.all()) == 3


def test_a_new_column_costs_only_its_own_calls(tv, calls):
    write_docs(tv, {"a": "x y", "b": "z"})
    columns = {"words": call(count_words, text=TEXT)}
    tv.build("out", rows="docs", columns=columns)
    tv.build("out", rows="docs", columns={**columns, ("first", "last"): call(ends, text=TEXT)})
    assert cells(tv, "out") == {"id": ["a", "b"], "words": [2, 1], "first": ["x", "z"], "last": ["y", "z"]}
    assert len(calls.all()) == 2


def test_any_text_names_a_column(tv):
    write_docs(tv, 1)
    names = ["rows", "Rows", "gen_x", "con", "com1", "a b", "a/b", "2", "名前", "<<x>>", "n" * 300]
    tv.build("out", rows="docs", columns={name: call(picky, text=TEXT) for name in names})
    assert cells(tv, "out") == {"id": [0], **{name: ["text 0"] for name in names}}


def test_tables_with_functions_of_one_name_keep_their_own(tv):
    write_docs(tv, 1)
    tv.build("upper", rows="docs", columns={"x": call(lambda text: text.upper(), text=TEXT)})
    tv.build("title", rows="docs", columns={"x": call(lambda text: text.title(), text=TEXT)})
    assert not tv.status()["stale"].any()
    tv.execute_instance("upper", force_execute=True)
    assert cells(tv, "upper")["x"] + cells(tv, "title")["x"] == ["TEXT 0", "Text 0"]


def test_a_table_with_no_key_is_read_by_position(tv):
    tv.ingest("docs", pd.DataFrame({"text": ["a", "a", "b"]}))
    with pytest.raises(TableVaultError, match=r"primary_key.*use self.index"):
        tv.build("out", rows="docs", columns={"copy": call(picky, text=TEXT)})
    tv.build("out", rows="docs", columns={"copy": call(picky, text="<<docs.text[index]>>")})
    assert cells(tv, "out")["copy"] == ["a", "a", "b"]


def test_options_of_the_execution_and_of_a_builder_apply(tv):
    write_docs(tv, 3)
    columns = {"copy": call(picky, text=TEXT).options(nthreads=2, dtypes={"copy": "category"})}
    with pytest.raises(ExecutionError, match="not this one") as caught:
        tv.build("out", rows="docs", columns=columns)
    assert isinstance(caught.value.__cause__, ValueError)
    done = tv.wait_process(
        tv.build("out", rows="docs", columns=columns, on_error="continue", background=True)
    )
    assert (done.status, done.failed) == ("succeeded", 1)
    assert tv.get_dataframe("out")["copy"].dtype == "category"


def test_the_calls_of_a_failed_first_build_are_reused(tv, calls):
    write_docs(tv, 3)
    columns = {"words": call(count_words, text=TEXT)}
    with pytest.raises(ExecutionError):
        tv.build("out", rows="docs", columns={**columns, "bad": call(picky, text="text <<self.id[index]>>")})
    tv.build("out", rows="docs", columns=columns)
    assert len(calls.all()) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows": "dosc"}, 'Did you mean "docs"'),
        ({"rows": pd.DataFrame()}, "ingest a dataframe first"),
        ({"columns": [1]}, "columns takes a dict"),
        ({"columns": {"n": 5}}, "needs a function"),
        ({"columns": {1: call(count_words, text=TEXT)}}, "a name or a tuple"),
        ({"columns": {"id": call(count_words, text=TEXT)}}, '"id"'),
        ({"columns": {"n": call(count_words, txt=TEXT)}}, "txt"),
        ({"columns": {"n": call(count_words, text="<<docs.txt[self.key]>>")}}, 'Did you mean "text"'),
        ({"columns": {"n": call(count_words, text=object())}}, "cannot hold"),
        ({"columns": {"n": call("documents.split_txt", text=TEXT)}}, 'Did you mean "split_text"'),
        ({"columns": {"n": call(count_words, text=TEXT).options(threads=2)}}, 'Did you mean "nthreads"'),
        ({"explode": "txt"}, 'Did you mean "text"'),
        ({"explode": "text"}, "explode needs lists"),
        ({"table_name": "docs"}, "from itself"),
        ({"table_name": "a/b"}, "a/b"),
    ],
)
def test_bad_input_is_named_before_any_call_and_changes_nothing(tv, calls, options, message):
    write_docs(tv, 2)
    good = {"table_name": "out", "rows": "docs", "columns": {"n": call(count_words, text=TEXT)}}
    with pytest.raises(TableVaultError, match=message):
        tv.build(**good | options)
    assert (tv.get_tables(), tv.get_code_modules(), calls.all()) == (["docs"], {}, [])
    assert len(tv.get_table_instances("docs")) == 1


def test_a_function_that_closes_over_data_is_refused_by_name():
    frame = pd.DataFrame({"a": [1]})
    with pytest.raises(BuilderError, match="frame"):
        call(lambda text: len(frame), text=TEXT)


def test_a_script_reuses_its_calls_in_a_new_process_and_refresh_needs_no_script(tv, tmp_path, calls):
    write_docs(tv, {"a": "x y"})
    script = tmp_path / "job.py"
    script.write_text(
        "from support import note\n"
        "from tablevault import TableVault, call\n"
        "BONUS = 10\n"
        "def size(text):\n"
        "    return len(note(text)) + BONUS\n"
        f"TableVault('vault').build('out', rows='docs', columns={{'n': call(size, text={TEXT!r})}})\n"
    )
    done = subprocess.run([sys.executable, "job.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    script.unlink()
    write_docs(tv, {"a": "x y", "b": "z"})
    tv.refresh()
    assert (cells(tv, "out")["n"], calls.all()) == ([13, 11], ["x y", "z"])


def test_documents_to_chunks_to_an_aggregate_is_incremental(tv, calls):
    paragraphs = [f"paragraph number {n}" for n in range(6)]
    docs = {"a": "\n\n".join(paragraphs), "b": "just this", "empty": None}
    write_docs(tv, docs)
    tv.build("parts", rows="docs", columns={"chunk": call("documents.split_text", text=TEXT, size=30)})
    words = call(count_words, text="<<self.chunk[index]>>").options(cache="shared")
    tv.build("chunks", rows="parts", explode="chunk", columns={"words": words})
    tv.build("sums", rows="docs", columns={"words": call(total, counts="<<chunks.words[self.key]>>")})
    assert cells(tv, "chunks")["position"] == [0, 1, 2, 3, 4, 5, 0]
    assert cells(tv, "sums")["words"] == [18, 2, 0]
    calls.take()

    write_docs(tv, {**docs, "a": "a new opening line\n\n" + docs["a"]})
    assert [tv.get_process(each).table for each in tv.refresh()] == ["parts", "chunks", "sums"]
    assert calls.take() == ["a new opening line", 22]
    assert cells(tv, "sums")["words"] == [22, 2, 0]
