"""A change reads, writes and pays for what it changed, and gives what a run from scratch would."""

import json
import os
import random
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from guarantees.disks import holding
from support import cells, column, draft, execute, module, write

from tablevault import ExecutionError, FormatError, TableVault
from tablevault.engine.steps import reuse
from tablevault.store import columns

CODE = """
def shout(text):
    if note(text) == "bad":
        raise ValueError("no")
    return {"number": 7, "null": None}.get(text, text.upper())

def join(text):
    return note("+".join(text))
"""
TEXT = "<<docs.text[self.key]>>"


def docs(count):
    return {number: f"the text of row {number}" for number in range(count)}


def ingest(tv, texts):
    tv.ingest("docs", pd.DataFrame({"id": list(texts), "text": list(texts.values())}), primary_key="id")


def built(tv, texts, **more):
    ingest(tv, texts)
    module(tv, CODE)
    execute(tv, "out", loud=column("loud", "shout", **more))


def files(tv):
    return {path: path.stat() for path in tv.path.rglob("*") if path.is_file()}


def new_bytes(tv, before):
    known = {each.st_ino for each in before.values()}
    return sum(
        {each.st_ino: each.st_size for each in files(tv).values() if each.st_ino not in known}.values()
    )


@pytest.fixture
def parts_read(monkeypatch):
    """The name of the column in each part that is read."""
    names, read = [], columns.read_table

    def counted(path, checksum):
        names.append((table := read(path, checksum)).column_names[0])
        return table

    monkeypatch.setattr(columns, "read_table", counted)
    return names


def test_a_new_row_reads_only_the_last_parts_however_long_the_table(tv, calls, tiny_parts, parts_read):
    built(tv, texts := docs(40))
    ingest(tv, texts | {40: "new"})
    calls.take(), parts_read.clear()
    process = tv.get_process(*tv.refresh())
    assert (calls.take(), process.computed, process.reused) == (["new"], 1, 40)
    assert parts_read.count("text") <= 2 and parts_read.count("loud") <= 3
    assert cells(tv, "out")["loud"] == [text.upper() for text in (*texts.values(), "new")]
    assert tv.explain("out", 3, "loud").call.reused and tv.verify() == []


@pytest.mark.parametrize("seed", range(2))
def test_random_changes_give_what_a_run_from_scratch_gives(tmp_path, tv, calls, tiny_parts, seed):
    dice, texts, corrected = random.Random(seed), docs(12), {}
    builders = {
        "loud": column("loud", "shout"),
        "near": column("near", "join", {"text": "<<docs.text[index::<<self.index>>:]>>"}),
        "quoted": column(
            "quoted", "shout", {"text": "say <<self.loud[index]>>"}, when="<<self.loud[index]>>"
        ),
    }

    def build(vault):
        ingest(vault, texts)
        module(vault, CODE)
        draft(vault, "out", **builders)
        vault.execute_instance("out", on_error="continue")

    build(tv)
    for step in range(7):
        key, word = dice.choice(list(texts)), dice.choice(["bad", "number", "null", f"word {step}"])
        match dice.choice(["edit", "edit", "append", "insert", "remove", "correct"]):
            case "edit":
                texts[key] = word if key not in corrected else texts[key]
            case "append":
                texts[100 + step] = word
            case "insert":
                texts = {100 + step: word} | texts
            case "remove" if key not in corrected:
                del texts[key]
            case "correct":
                tv.correct("out", key, "loud", corrected.setdefault(key, f"by hand {step}"))
        ingest(tv, texts)
        tv.refresh()
        if step % 3 == 0:
            build(fresh := TableVault(tmp_path / f"fresh{step}", "alice"))
            for each, value in corrected.items():
                fresh.correct("out", each, "loud", value)
            fresh.refresh()
            assert cells(tv, "out") == cells(fresh, "out")
            now, then = (v.get_descriptions("out", v.get_table_instances("out")[-1]) for v in (tv, fresh))
            assert [each["digest"] for each in now["schema"]] == [each["digest"] for each in then["schema"]]
    assert tv.verify() == []


def test_a_column_takes_a_narrower_type_when_its_odd_row_changes(tv, calls, tiny_parts):
    built(tv, texts := docs(9) | {9: "number"})
    assert tv.sql("select types from _instances where latest and \"table\" = 'out'")["types"][0][1] == "json"
    ingest(tv, texts | {9: "word"})
    tv.refresh()
    assert str(tv.get_arrow("out")["loud"].type) == "string" and cells(tv, "out")["loud"][9] == "WORD"


def test_unchanged_rows_take_a_newer_answer_to_their_call(tv, calls, tiny_parts):
    ingest(tv, texts := docs(6))
    module(tv, "import os\ndef shout(text):\n    return note(text) + os.environ['TABLEVAULT_TEST_WORD']")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TABLEVAULT_TEST_WORD", " old")
        execute(tv, "out", loud=column("loud", "shout"))
        patch.setenv("TABLEVAULT_TEST_WORD", " new")
        tv.create_instance("out", "other", copy=True)
        tv.execute_instance("out", "other", force_execute=True)
        ingest(tv, texts | {6: "more"})
        tv.refresh("out", version="base")
    assert all(each.endswith(" new") for each in cells(tv, "out", version="base")["loud"])


@pytest.mark.parametrize("change", ["append", "edit", "insert first", "remove"])
@pytest.mark.parametrize("key", ["id", []])
def test_writing_a_whole_table_again_stores_only_the_parts_that_changed(tv, monkeypatch, change, key):
    monkeypatch.setattr("tablevault.store.packing.PART_BYTES", 100_000)
    dice = random.Random(0)
    rows = [(number, dice.randbytes(500).hex()) for number in range(2000)]
    tv.ingest("docs", pd.DataFrame(rows, columns=["id", "text"]), primary_key=key)
    before = files(tv)
    place = {"append": slice(2000, None), "edit": slice(900, 901), "insert first": slice(0, 0)}
    rows[place.get(change, slice(900, 901))] = [] if change == "remove" else [(9999, "new")]
    tv.ingest("docs", frame := pd.DataFrame(rows, columns=["id", "text"]))
    assert new_bytes(tv, before) < 100_000
    assert tv.get_dataframe("docs").equals(frame) and tv.verify() == []


def test_a_correction_is_small_whatever_the_cells_around_it(tv, parts_read):
    dice = random.Random(0)
    ingest(tv, texts := {number: dice.randbytes(1000).hex() for number in range(9000)})
    for key in (5, 4000, 5):
        before = files(tv)
        parts_read.clear()
        tv.correct("docs", key, "text", "corrected")
        assert new_bytes(tv, before) < 10_000 and parts_read.count("text") < 9
    assert cells(tv, "docs", rows=[4, 5, 4000])["text"] == [texts[4], "corrected", "corrected"]
    for key in (5, 4000):
        tv.withdraw_correction("docs", key, "text")
    first, *_, last = (tv.get_descriptions("docs", each) for each in tv.get_table_instances("docs"))
    assert first["schema"][1]["digest"] == last["schema"][1]["digest"] and tv.verify() == []


def test_a_damaged_key_filter_hides_no_row(tv, tiny_parts):
    ingest(tv, docs(12))
    for path in (tv.path / "metadata/objects").iterdir():
        if path.stat().st_size == 16:
            path.chmod(0o644)
            path.write_bytes(bytes(16))
    assert tv.verify() and [tv.explain("docs", key, "text").row for key in (0, 11)] == [0, 11]


def test_a_damaged_part_is_never_served_and_is_mended(tv, calls, tiny_parts):
    built(tv, docs(8))
    (path,) = (each for each in holding(tv.path, "THE TEXT OF ROW 3") if "objects" in str(each))
    (path := tv.path / path).chmod(0o644)
    path.write_bytes(path.read_bytes().replace(b"PAR1", b"PAR2"))
    with pytest.raises(FormatError, match="is damaged"):
        tv.get_dataframe("out")
    calls.take()
    tv.refresh()
    assert (calls.take(), tv.verify(), cells(tv, "out")["loud"][3]) == ([], [], "THE TEXT OF ROW 3")


def test_deleting_an_instance_frees_only_its_own_parts(tv, tiny_parts):
    ingest(tv, docs(8) | {3: "swordfish"})
    ingest(tv, docs(8))
    tv.delete_instance("docs", tv.get_table_instances("docs")[0])
    assert holding(tv.path, "swordfish") == [] and tv.verify() == []
    assert cells(tv, "docs")["text"] == list(docs(8).values())


def test_a_paused_run_keeps_the_parts_that_it_shares_with_a_deleted_instance(tv, calls, tiny_parts):
    built(tv, texts := docs(8))
    ingest(tv, texts | {8: "more"})
    draft(
        tv,
        "out",
        loud=column("loud", "shout"),
        worse=column("worse", "shout", {"text": "bad"}, return_type="row-wise"),
    )
    with pytest.raises(ExecutionError):
        tv.execute_instance("out", on_error="pause", process_id="held")
    tv.delete_instance("out", tv.get_table_instances("out")[0])
    tv.gc()
    tv.stop_process("held", materialize=True)
    assert cells(tv, "out")["loud"][:2] == ["THE TEXT OF ROW 0", "THE TEXT OF ROW 1"] and tv.verify() == []


def test_the_calls_of_old_prompts_are_not_read(tv, calls, monkeypatch):
    ingest(tv, texts := docs(3))
    module(tv, CODE)
    prompts = [f"Say {TEXT}", f"Shout {TEXT}", f"Shout {TEXT} again", f"Sing {TEXT}"]
    for prompt in prompts:
        execute(tv, "out", loud=column("loud", "shout", {"text": prompt}))
    opened, read = [], reuse.read_groups
    monkeypatch.setattr(reuse, "read_groups", lambda path, names: opened.append(path) or read(path, names))
    ingest(tv, texts | {3: "new"})
    calls.take()
    execute(tv, "out", loud=column("loud", "shout", {"text": prompts[0]}))
    assert (calls.take(), len(opened)) == (["Say new"], 1)


def test_a_prompt_that_is_written_differently_but_reads_the_same_is_reused(tv, calls):
    ingest(tv, {1: "it now"})
    module(tv, CODE)
    execute(tv, "out", loud=column("loud", "shout", {"text": f"Say {TEXT}"}))
    ingest(tv, {1: "Say it"})
    execute(tv, "out", loud=column("loud", "shout", {"text": f"{TEXT} now"}))
    execute(tv, "out", loud=column("loud", "shout", {"text": "Say it now"}, return_type="row-wise"))
    assert calls.take() == ["Say it now"]


def test_a_description_does_not_grow_with_the_tables_history(tv, calls):
    built(tv, docs(1))
    for count in range(2, 13):
        ingest(tv, docs(count))
        tv.refresh()
    sizes = [
        (tv.path / "tables/out" / each / "description.yaml").stat().st_size
        for each in tv.get_table_instances("out")
    ]
    assert sizes[-1] - sizes[8] < 20
    calls.take()
    tv.gc(unused_calls=True)
    tv.execute_instance("out")
    assert calls.take() == [] and tv.explain("out", 11, "loud").call and tv.verify() == []


@pytest.fixture
def stories(tv, tmp_path):
    (folder := tmp_path / "stories").mkdir()
    for number in range(300):
        (folder / f"{number:03}.txt").write_text(f"story {number}")
    paths = sorted(map(str, folder.iterdir()))
    write(
        tv,
        "docs",
        {"id": range(300), "file": paths, "note": ["x"] * 300},
        "id",
        dtypes={"file": "artifact_string"},
    )
    return folder


def contents(folder):
    return {name: (folder / name).read_text() for name in os.listdir(folder)}


@pytest.mark.parametrize("name", ["note", "file"])
def test_a_correction_among_many_artifacts_adds_few_files(tv, stories, name):
    old, before = contents(stories), len(files(tv))
    (edited := stories / "007.txt").write_text("another story")
    tv.correct("docs", 7, name, str(edited))
    assert len(files(tv)) - before < 20
    first, second = tv.get_table_instances("docs")
    assert contents(tv.get_artifact_folder("docs", first)) == old
    tv.delete_instance("docs", first)
    path = Path(cells(tv, "docs", rows=[7])["file"][0])
    assert path.read_text() == ("another story" if name == "file" else "story 7")
    folder = tv.get_artifact_folder("docs", second)
    assert path.parent == folder and contents(folder) == (contents(stories) if name == "file" else old)
    assert tv.verify() == []


def test_shared_artifacts_reach_calls_and_go_with_their_last_instance(tv, calls, stories):
    (stories / "007.txt").write_text("swordfish")
    frame = tv.get_dataframe("docs")
    frame.loc[7, "file"] = str(stories / "007.txt")
    tv.ingest("docs", frame.drop(index=8))
    module(tv, "def read(path):\n    return open(path).read()")
    execute(tv, "out", text=column("text", "read", {"path": "<<docs.file[self.key]>>"}))
    assert cells(tv, "out")["text"][6:9] == ["story 6", "swordfish", "story 9"]
    tv.delete_table("out")
    tv.rename_table("docs", "tales")
    first, second = tv.get_table_instances("tales")
    tv.delete_instance("tales", second)
    assert holding(tv.path, "swordfish") == [] and len(contents(tv.get_artifact_folder("tales"))) == 300
    tv.delete_instance("tales", first)
    assert holding(tv.path, "story 9") == [] and tv.verify() == []


def test_the_manuals_example_reads_parts_and_patches_with_pyarrow_alone(tv, tiny_parts):
    vectors = [None if number == 5 else np.array([number, 1], np.float32) for number in range(9)]
    tv.ingest(
        "docs", pd.DataFrame({"id": range(9), "text": docs(9).values(), "v": vectors}), primary_key="id"
    )
    for key, text in ((2, "first"), (7, "other"), (2, "second")):
        tv.correct("docs", key, "text", text)
    page = (Path(__file__).parents[2] / "docs/format.md").read_text()
    (example,) = (
        each for each in re.findall(r"```python\n(.*?)```", page, re.S) if "def read_instance" in each
    )
    assert "tablevault" not in example
    exec(example, names := {})
    folder = tv.path / "tables/docs" / tv.get_table_instances("docs")[-1]
    assert json.loads((folder / "data/0001-text.json").read_text())["patches"]
    assert names["read_instance"](folder).to_pylist() == tv.get_arrow("docs").to_pylist()
