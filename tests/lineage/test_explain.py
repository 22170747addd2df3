import datetime as dt
import hashlib
import json
import sys

import numpy as np
import pandas as pd
import pytest
from model_server import Error, ModelServer
from support import column, execute, index_of, module, write, write_docs

from tablevault import (
    ArgumentError,
    ExecutionError,
    Explanation,
    NotFoundError,
    TableVault,
    llm,
)

CODE = """
def upper(text):
    return text.upper()
def join(**parts):
    return str(sorted(parts))
def sizes(texts):
    return [len(text) for text in texts]
def picky(text):
    if text == "text 1":
        raise ValueError("no good")
    return text
"""


@pytest.fixture
def tv(tv):
    write_docs(tv, 3)
    module(tv, CODE)
    return tv


def sources(cell):
    return [(each.table, each.key, each.column, each.value) for each in cell.inputs]


def everything(cell):
    return [cell, *(inner for each in cell.inputs for inner in everything(each))]


def edit(tv, table, frame, **options):
    tv.create_instance(table, external=True)
    return tv.write_instance(frame, table, **options)


def test_a_reused_cell_names_the_call_that_first_made_it(tv):
    execute(tv, "out", loud=column("loud", "upper"))
    first = tv.get_descriptions("out", tv.get_table_instances("out")[0])["operation"]
    write_docs(tv, 4)
    TableVault(tv.path, author="bob").execute_instance("out")
    cell = tv.explain("out", 1, "loud")
    assert isinstance(cell, Explanation)
    assert (cell.value, cell.state, cell.author, cell.builder) == ("TEXT 1", "computed", "alice", "loud")
    assert (cell.call.process_id, cell.call.reused, cell.call.arguments) == (first, True, {"text": "text 1"})
    assert (cell.code.function, CODE in cell.code.text) == ("upper", True)
    assert "<<docs.text[self.key]>>" in cell.builder_text
    assert sources(cell) == [("docs", 1, "text", "text 1")]
    assert (cell.inputs[0].state, cell.inputs[0].field) == ("written", "arguments.text")
    fresh = tv.explain("out", 3, "loud")
    assert (fresh.author, fresh.call.reused) == ("bob", False)


def test_a_model_cell_leads_through_its_prompt_to_the_file(tv, tmp_path):
    (folder := tmp_path / "stories").mkdir()
    for name in "ab":
        (folder / f"{name}.txt").write_text(f"story {name}")
    tv.ingest("stories", folder)
    answers = iter([Error(500), "fiction", "fiction"])
    with ModelServer(lambda request: next(answers)) as server:
        fields = {"model": "openai/gpt-4o-mini", "base_url": server.url, "nthreads": 1, "retries": 1}
        prompt = "Genre? <<stories.text[self.key]>>"
        tv.build("labels", rows="stories", columns={"genre": llm(prompt, **fields)})
    cell = tv.explain("labels", "a.txt", "genre")
    call = cell.call
    assert (call.prompt, call.requested_model, call.attempts) == ("Genre? story a", fields["model"], 2)
    assert call.reply["choices"][0]["message"]["content"] == "fiction"
    assert ((call.input_tokens, call.output_tokens), len(call.errors)) == (server.billed[0], 1)
    ledger = tv.sql("select * from _calls where builder = 'genre' and key = 'a.txt' order by time")
    assert call.cost == ledger["cost"].sum() > 0
    assert (list(ledger["prompt"]), json.loads(ledger["reply"][1])) == ([call.prompt] * 2, call.reply)
    last = everything(cell)[-1]
    assert (last.state, last.file.path) == ("ingested", str(folder / "a.txt"))
    assert last.file.checksum == hashlib.sha256(b"story a").hexdigest()
    assert all(
        part in repr(cell) for part in ("Genre? story a", "gpt-4o-mini", "2 attempts", "a.txt (sha256")
    )


def test_a_cell_of_a_table_file_ends_at_that_file(tv, tmp_path):
    (path := tmp_path / "people.csv").write_bytes(b"name\nAda\n")
    tv.ingest("people", path)
    file = tv.explain("people", 0, "name").file
    assert (file.path, file.checksum) == (str(path), hashlib.sha256(path.read_bytes()).hexdigest())


def test_settings_say_where_they_came_from(tv):
    write(tv, "parameters", {"name": ["out"], "threads": [2]}, "name")
    reference = "<<parameters.threads[name::out]>>"
    execute(tv, "out", {"on_error": "continue"}, loud=column("loud", "upper", n_threads=reference, retries=3))
    settings = tv.explain("out", 0, "loud").settings
    assert (settings["nthreads"].value, settings["nthreads"].reference) == (2, reference)
    assert sources(settings["nthreads"]) == [("parameters", "out", "threads", 2)]
    assert (settings["retries"].value, settings["retries"].source[:15]) == (3, "loud.yaml, line")
    assert (settings["on_error"].value, settings["on_error"].source) == ("continue", "execute_instance")
    assert (settings["cache"].value, settings["cache"].source) == ("row", "default")


def test_an_untouched_cell_of_an_edit_shows_what_its_call_saw(tv):
    again = column("again", "upper", {"text": "<<self.loud[index]>>"})
    execute(tv, "out", loud=column("loud", "upper"), again=again)
    bob = TableVault(tv.path, author="bob")
    bob.correct("out", 1, "loud", "fixed", reason="a typo")
    bob.correct("out", 2, "loud", "fixed too")
    executed, _, latest = tv.get_table_instances("out")
    cell = tv.explain("out", 1, "again")
    assert (cell.instance_id, cell.made_in, cell.author) == (latest, executed, "alice")
    assert sources(cell) == [("out", 1, "loud", "TEXT 1")]
    fixed = tv.explain("out", 1, "loud")
    assert (fixed.value, fixed.state, fixed.author) == ("fixed", "corrected", "bob")
    assert (fixed.correction.replaced, fixed.correction.reason) == ("TEXT 1", "a typo")
    assert tv.explain("out", 1, "loud", executed).correction is None
    tv.delete_instance("out", executed)
    cell = tv.explain("out", 1, "again")
    assert (cell.author, cell.call.arguments, cell.inputs[0].state) == ("alice", {}, "unknown")
    assert sources(tv.explain("out", 0, "loud")) == [("docs", 0, "text", "text 0")]


def test_a_lapsed_correction_is_shown_beside_the_new_call(tv):
    execute(tv, "out", loud=column("loud", "upper"))
    TableVault(tv.path, author="bob").correct("out", 0, "loud", "fixed")
    write_docs(tv, {0: "new"})
    tv.execute_instance("out")
    cell = tv.explain("out", 0, "loud")
    assert (cell.value, cell.author, cell.correction.lapsed) == ("NEW", "alice", True)
    assert "lapsed correction to 'fixed' by bob" in repr(cell)


def test_rows_and_columns_changed_by_hand_keep_their_own_stories(tv):
    execute(tv, "out", loud=column("loud", "upper", {"text": "<<docs.text[index]>>"}))
    frame = pd.DataFrame({"id": [2, 9], "loud": ["TEXT 2", "mine"], "seen": [True, False]})
    write_id = edit(TableVault(tv.path, author="bob"), "out", frame, description="tidy")
    tv.correct("out", 2, "loud", "fixed")
    assert sources(tv.explain("out", 2, "loud")) == [("docs", 2, "text", "text 2")]
    for key, name in ((9, "loud"), (2, "seen")):
        cell = tv.explain("out", key, name)
        assert (cell.state, cell.author, cell.process_id, cell.description) == (
            "written",
            "bob",
            write_id,
            "tidy",
        )


def test_a_written_table_keeps_its_writer_and_dependencies_through_corrections(tv):
    write(tv, "notes", {"id": [1, 2], "note": ["a", "b"]}, "id", dependencies="<<docs.text[id::1]>>")
    TableVault(tv.path, author="bob").correct("notes", 2, "note", "c")
    cell = tv.explain("notes", 1, "note")
    assert (cell.author, sources(cell)) == ("alice", [("docs", 1, "text", "text 1")])


def test_a_deleted_source_shows_as_deleted_and_hides_no_other(tv):
    write_docs(tv, {0: "x", 1: "y", 2: "z"}, "extra")
    text = "<<extra.text[self.key]>> <<docs.text[self.key]>>"
    execute(tv, "out", loud=column("loud", "upper", {"text": text}))
    tv.delete_table("extra")
    tv.rename_table("docs", "papers")
    cell = tv.explain("out", 1, "loud")
    assert sources(cell) == [("extra", None, "text", None), ("papers", 1, "text", "text 1")]
    assert [each.deleted for each in cell.inputs] == [True, False]
    assert "extra.text: deleted" in repr(cell)


def test_a_failed_cell_gives_its_cause(tv):
    loud = column("loud", "upper", {"text": "<<self.kept[index]>>"})
    execute(tv, "out", {"on_error": "continue"}, kept=column("kept", "picky", retries=1), loud=loud)
    cell = tv.explain("out", 1, "loud")
    (cause,) = cell.inputs
    assert (cell.state, cell.call, cause.state, cause.call.attempts) == ("failed", None, "failed", 2)
    assert ("no good" in cause.error, "picky" in cause.call.traceback) == (True, True)


def test_copied_rows_lead_to_their_own_source_cell(tv):
    write_docs(tv, 30)
    arguments = {"df": "<<docs.{id, text}[id::5:25]>>", "nrows": 4, "random_sample": True}
    index = index_of(changed_columns=["n", "body"], primary_key=["n"], arguments=arguments)
    for key in execute(tv, "out", index=index)["n"]:
        assert sources(tv.explain("out", key, "body")) == [("docs", key, "text", f"text {key}")]


def test_exploded_rows_lead_to_their_own_list(tv):
    write(tv, "lists", {"id": [1, 2, 3, 4], "items": [["a", "b"], [], None, ["c"]]}, "id")
    tv.build("items", rows="lists", explode="items", columns={})
    assert sources(tv.explain("items", (1, 1), "items")) == [("lists", 1, "items", ["a", "b"])]
    assert sources(tv.explain("items", (4, 0), "position")) == [("lists", 4, "items", ["c"])]
    assert sources(tv.explain("items", (4, 0), "id")) == [("lists", 4, "id", 4)]


def test_a_row_that_is_only_kept_leads_to_the_source_that_it_had(tv):
    execute(tv, "out", index=index_of(keep_old=True), loud=column("loud", "upper"))
    write_docs(tv, {7: "new", 2: "text 2"})
    tv.execute_instance("out")
    assert sources(tv.explain("out", 0, "loud")) == [("docs", 0, "text", "text 0")]
    for key in (0, 2, 7):
        assert sources(tv.explain("out", key, "id")) == [("docs", key, "id", key)]


def test_a_wide_selection_is_cut_short_and_counted(tv):
    write_docs(tv, 2000)
    execute(tv, "out", size=column("size", "sizes", {"texts": "<<docs.text>>"}))
    cell = tv.explain("out", 1500, "size", width=5)
    assert ([each.key for each in cell.inputs], cell.omitted) == ([1500, 0, 1, 2, 3], 1995)
    assert cell.call.arguments == {"texts": "<2,000 cells of docs>"}
    assert "1,995 more source cells" in repr(cell)


def test_a_long_chain_is_cut_short_and_counted(tv):
    write_docs(tv, 60)
    chain = column("chain", "join", {"last": "<<self.chain[index::self.index-1:self.index]>>"})
    web = column("web", "join", {"before": "<<self.web[index::0:self.index]>>"})
    execute(tv, "out", chain=chain, web=web)
    cells = everything(tv.explain("out", 59, "chain", depth=3))
    assert [(each.key, each.omitted) for each in cells] == [(59, 0), (58, 0), (57, 0), (56, 1)]
    cells = everything(tv.explain("out", 59, "web"))
    assert len(cells) <= 1 + 20 + 200
    assert all(len(each.inputs) + each.omitted == each.key for each in cells)


def test_reads_through_the_vault_and_of_metadata_are_shown(tv):
    code = """
    from tablevault import current_vault
    def peek(text, authors):
        return len(current_vault().get_dataframe("docs", columns="id"))
    """
    module(tv, code)
    arguments = {"text": "<<docs.text[self.key]>>", "authors": "<<_tables.author>>"}
    execute(tv, "out", n=column("n", "peek", arguments))
    cell = tv.explain("out", 0, "n")
    assert cell.call.reads[0]["method"] == "get_dataframe"
    assert [(each.table, each.column, each.state) for each in cell.inputs[1:3]] == [
        ("_tables", "author", "metadata"),
        ("docs", "id", "written"),
    ]


def test_explaining_runs_no_vault_code(tv, calls):
    module(tv, "note('imported')\ndef upper(text):\n    return note(text)")
    execute(tv, "out", loud=column("loud", "upper"))
    calls.take()
    before = set(sys.modules)
    assert TableVault(tv.path).explain("out", 0, "loud").value == "text 0"
    assert calls.take() == []
    assert not any("work" in name.split(".") for name in set(sys.modules) - before)


def test_any_value_becomes_json_and_prints_without_control_characters(tv):
    odd = "a\x1b[2J\r\n\x9b\u202e"
    values = [odd, "\ud800", float("nan"), b"\xff", {1: dt.date(2020, 1, 2)}, np.array([1.0, np.inf])]
    frame = pd.DataFrame({"id": [f"{odd}{n}" for n in range(6)], odd: pd.Series(values, dtype=object)})
    write(TableVault(tv.path, author="b\x07b"), "odd", frame, "id", description=odd)
    tv.correct("odd", f"{odd}0", odd, odd * 2, reason=odd)
    for key in frame["id"]:
        cell = tv.explain("odd", key, odd)
        assert (
            json.loads(json.dumps(cell.to_dict(), allow_nan=False, ensure_ascii=False).encode())["key"] == key
        )
        assert repr(cell).replace("\n", "").isprintable()
        assert all(line[0] in "├└│ " for line in repr(cell).split("\n")[1:])


def test_what_does_not_exist_gets_a_clear_error(tv):
    for arguments, message in [
        (("doks", 0, "text"), 'Did you mean "docs"'),
        (("docs", 7, "text"), "no row with the key 7"),
        (("docs", 0, "txt"), 'Did you mean "text"'),
        (("docs", 0, "text", "nope"), 'no instance "nope"'),
    ]:
        with pytest.raises(NotFoundError, match=message):
            tv.explain(*arguments)
    for options in ({"column": 1}, {"depth": -1}, {"width": 0}, {"key": (1, 2)}):
        with pytest.raises(ArgumentError):
            tv.explain("docs", **{"key": 0, "column": "text"} | options)


def test_references_that_are_named_by_data_are_followed(tv):
    write(tv, "plans", {"id": [0, 1, 2], "table": ["docs"] * 3, "given": [{"a": 1}] * 3}, "id")
    chosen = column("chosen", "upper", {"text": "<<<<plans.table[self.key]>>.text[self.key]>>"})
    given = column("given", "join", "<<plans.given[id::0]>>", return_type="row-wise")
    execute(tv, "out", chosen=chosen, given=given)
    assert sources(tv.explain("out", 1, "chosen")) == [
        ("docs", 1, "text", "text 1"),
        ("plans", 1, "table", "docs"),
    ]
    cell = tv.explain("out", 1, "given")
    assert (cell.call.arguments, sources(cell)) == ({"a": 1}, [("plans", 0, "given", {"a": 1})])


def test_a_cell_of_a_batch_has_its_own_arguments(tv):
    execute(tv, "out", n=column("n", "sizes", {"texts": "<<docs.text[self.key]>>"}, return_type="batch"))
    assert tv.explain("out", 2, "n").call.arguments == {"texts": "text 2"}


def test_every_cell_of_a_partial_instance_is_explained(tv):
    loud = column("loud", "upper", {"text": "<<self.kept[index]>>"})
    with pytest.raises(ExecutionError):
        execute(tv, "out", {"on_error": "pause"}, kept=column("kept", "picky"), loud=loud)
    tv.stop_process(*tv.get_active_processes(), materialize=True)
    states = {name: [tv.explain("out", key, name).state for key in range(3)] for name in ("kept", "loud")}
    assert states == {"kept": ["computed", "failed", "failed"], "loud": ["failed"] * 3}
    assert sources(tv.explain("out", 0, "kept")) == [("docs", 0, "text", "text 0")]
    assert tv.explain("out", 0, "kept").call.arguments == {"text": "text 0"}


def test_rows_with_failed_cells_do_not_shift_the_sources(tv):
    execute(tv, "some", {"on_error": "continue"}, kept=column("kept", "picky"))
    index = index_of(changed_columns=["id", "kept"], arguments={"df": "<<some>>"})
    execute(tv, "out", index=index)
    assert sources(tv.explain("out", 2, "kept")) == [("some", 2, "kept", "text 2")]
    tv.create_code_module("lists", text="def of(text):\n    return [text, text]")
    execute(tv, "pairs", v=column("item", "of", {"text": "<<some.kept[self.key]>>"}, code_module="lists"))
    tv.build("items", rows="pairs", explode="item", columns={})
    assert sources(tv.explain("items", (2, 1), "item")) == [("pairs", 2, "item", ["text 2", "text 2"])]
