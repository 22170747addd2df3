"""Every kind of write, each with the vault that it starts from."""

import sqlite3
import tempfile
import zipfile
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pytest
from cascade import labelling
from cascade.labelling import CHOICES, TRUTH
from guarantees.faults import SOAK
from support import cells, column, draft, execute, module, note, write_docs

from tablevault import ExecutionError, TableVault, call
from tablevault.builders import registry
from tablevault.models.chat import LLMBuilder

CODE = """
import os

def shout(text):
    return note(text).upper()

def save(text, folder):
    with open(os.path.join(folder, "page.txt"), "w") as file:
        file.write(note(text).upper())
    return "page.txt"

def flaky(text):
    if text == "two" and not os.path.exists(os.environ["TABLEVAULT_TEST_CALLS"] + ".mended"):
        raise ValueError("not yet")
    return note(text).upper()
"""
PAGE = column(
    "page",
    "save",
    {"text": "<<docs.text[self.key]>>", "folder": "~artifact_folder~"},
    dtypes={"page": "artifact_string"},
)


@dataclass(frozen=True)
class Write:
    do: Callable[[TableVault], object]
    prepare: Callable[[TableVault], object] = lambda tv: None
    erases: str | None = None
    """Text that is nowhere on disk afterwards."""
    then: Callable[[TableVault], object] = lambda tv: None
    """Checks what `state` cannot show."""


def docs(tv):
    write_docs(tv, {1: "one", 2: "two"})
    module(tv, CODE)


def drafted(tv):
    docs(tv)
    draft(tv, "out", loud=column("loud", "shout"))


def executed(tv):
    drafted(tv)
    tv.execute_instance("out")


def with_next_versions(tv):
    for version in ("base", "next"):
        for table in ("one", "two"):
            tv.ingest(table, _frame(), version=version)


def paused(tv):
    docs(tv)
    draft(tv, "out", loud=column("loud", "flaky"))
    with suppress(ExecutionError):
        tv.execute_instance("out", on_error="pause", process_id="held")
    (tv.path.parent / "calls.mended").touch()


def with_secret(tv):
    write_docs(tv, {1: "swordfish"})
    module(tv, CODE)
    execute(tv, "out", page=PAGE)


def with_person(tv):
    write_docs(tv, {1: "swordfish", 2: "two"})
    module(tv, CODE)
    execute(tv, "out", page=PAGE)
    tv.correct("docs", 1, "text", "swordfish!", reason="a SWORDFISH")


def with_unused_calls(tv):
    write_docs(tv, {1: "swordfish", 2: "two"})
    module(tv, CODE)
    draft(tv, "out", loud=column("loud", "flaky"))
    with suppress(ExecutionError):
        tv.execute_instance("out")


def with_side_effects(tv):
    tv.create_table("out", has_side_effects=True)
    executed(tv)
    write_docs(tv, {1: "one", 2: "three"})


def with_sources(tv):
    (folder := tv.path.parent / "stories").mkdir()
    (folder / "a.txt").write_text("a story")
    (tv.path.parent / "people.csv").write_text("id,name\n1,Ada\n")


def with_database(tv):
    with closing(sqlite3.connect(tv.path.parent / "shop.db")) as shop:
        shop.executescript("create table orders (id, item); insert into orders values (1, 'tea')")


def with_zip(tv):
    with zipfile.ZipFile(tv.path.parent / "stories.zip", "w") as archive:
        archive.writestr("a.txt", "a story")


def with_people(tv):
    with_sources(tv)
    tv.ingest("people", pd.DataFrame({"id": [1], "name": ["Eve"]}), primary_key="id")


def with_stories(tv):
    with_sources(tv)
    tv.ingest("new", tv.path.parent / "stories")
    (folder := tv.path.parent / "more").mkdir()
    (folder / "b.txt").write_text("another story")


def with_correction(tv):
    executed(tv)
    tv.correct("out", 1, "loud", "fixed")


def over_computed(tv):
    executed(tv)
    tv.create_instance("out", external=True)


def stale(tv):
    executed(tv)
    write_docs(tv, {1: "one", 2: "three"})


def in_parts(action):
    """With a part for each row, and shared folders of artifacts."""

    def patched(tv):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("tablevault.store.packing.PART_ROWS", 1)
            patch.setattr("tablevault.store.packing.TINY_BYTES", 0)
            patch.setattr("tablevault.store.artifacts.IN_EACH_INSTANCE", 0)
            patch.setattr("tablevault.store.artifacts.LINKED_AGAIN", 0)
            patch.setattr("tablevault.engine.steps.unchanged_rows.BLOCK_ROWS", 1)
            action(tv)

    return patched


def grown(tv):
    docs(tv)
    execute(tv, "out", loud=column("loud", "shout"), page=PAGE)
    write_docs(tv, {1: "one", 2: "two", 3: "three"})


def in_format_1(tv):
    docs(tv)
    (path := tv.path / "description.yaml").write_text(path.read_text().replace("format: 3", "format: 1"))


def beside_a_remote(tv):
    """The remote has a table, a correction and a deletion that `tv` lacks."""
    with_correction(other := TableVault(tv.path.parent / "other", "bob"))
    other.push(remote := tv.path.parent / "remote")
    tv.pull(remote, tables="docs")
    other.delete_instance("out", other.get_table_instances("out")[0])
    other.push()


def can_be_cloned(tv):
    with tempfile.TemporaryDirectory() as folder:
        (clone := TableVault(folder, "bob")).pull(tv.path.parent / "remote")
        assert state(clone) == state(tv)


def _frame():
    return pd.DataFrame({"id": [1, 2], "loud": ["ONE", "by hand"]})


class NotedModel(LLMBuilder):
    """Answers in this process, since a server's threads would not cross a fork."""

    def make_call(self, setup):
        return lambda prompt: CHOICES[TRUTH[int(note(prompt).split()[-1])]]


def with_vectors(tv):
    registry._BUILT_IN["NotedModel"] = f"{__name__}:NotedModel"
    frame = labelling.docs(range(150))
    tv.ingest("docs", frame.assign(vector=[each.tolist() for each in frame["vector"]]), primary_key="id")


def cascade(tv):
    """Its seed fixes the rows that it asks, so any other audit would show among the calls."""
    fields = {
        "builder_type": "NotedModel",
        "model": "openai/mock",
        "prompt": labelling.PROMPT,
        "choices": CHOICES,
        "nthreads": 1,
    }
    fields["cascade"] = {"agreement": 0.8, "features": labelling.FEATURES}
    tv.build("new", rows="docs", columns={"colour": fields})


def has_predictions(tv):
    assert len(tv.get_marks("new")) > 50


WRITES = {
    "create_table": Write(lambda tv: tv.create_table("new")),
    "create_instance": Write(lambda tv: tv.create_instance("out"), drafted),
    "create_builder_file": Write(
        lambda tv: tv.create_builder_file("out", "loud", text="builder_type: ColumnBuilder"), drafted
    ),
    "delete_builder_file": Write(lambda tv: tv.delete_builder_file("out", "loud"), drafted),
    "create_code_module": Write(lambda tv: module(tv, "X = 2"), lambda tv: module(tv, "X = 1")),
    "delete_code_module": Write(lambda tv: tv.delete_code_module("work"), lambda tv: module(tv, "X = 1")),
    "write_instance": Write(
        lambda tv: tv.write_instance(_frame(), "new", primary_key="id"),
        lambda tv: (tv.create_table("new", single_active=True), tv.create_instance("new", external=True)),
    ),
    "write_over_computed": Write(lambda tv: tv.write_instance(_frame(), "out"), over_computed),
    "execute_instance": Write(lambda tv: tv.execute_instance("out"), drafted),
    "execute_with_artifacts": Write(
        lambda tv: tv.execute_instance("out"), lambda tv: (docs(tv), draft(tv, "out", page=PAGE))
    ),
    "execute_with_side_effects": Write(lambda tv: tv.execute_instance("out"), with_side_effects),
    "resume_process": Write(lambda tv: tv.resume_process("held"), paused),
    "stop_process": Write(lambda tv: tv.stop_process("held"), paused),
    "materialize": Write(lambda tv: tv.stop_process("held", materialize=True), paused),
    "rename_table": Write(lambda tv: tv.rename_table("docs", "papers"), docs),
    "delete_instance": Write(
        lambda tv: tv.delete_instance("out", tv.get_table_instances("out")[0]), with_secret, "SWORDFISH"
    ),
    "delete_table": Write(lambda tv: tv.delete_table("out"), with_secret, "SWORDFISH"),
    "ingest_folder": Write(lambda tv: tv.ingest("new", tv.path.parent / "stories"), with_sources),
    "ingest_file": Write(lambda tv: tv.ingest("new", tv.path.parent / "people.csv"), with_sources),
    "ingest_database": Write(
        lambda tv: tv.ingest("new", f"sqlite:///{tv.path.parent / 'shop.db'}", query="select * from orders"),
        with_database,
    ),
    "ingest_zip": Write(lambda tv: tv.ingest("new", tv.path.parent / "stories.zip"), with_zip),
    "ingest_dataframe": Write(lambda tv: tv.ingest("new", _frame(), primary_key="id")),
    "append_dataframe": Write(lambda tv: tv.ingest("people", _frame()[1:], mode="append"), with_people),
    "upsert_file": Write(
        lambda tv: tv.ingest("people", tv.path.parent / "people.csv", mode="upsert"), with_people
    ),
    "upsert_pattern": Write(
        lambda tv: tv.ingest("people", tv.path.parent / "*.csv", mode="upsert"), with_people
    ),
    "append_folder": Write(lambda tv: tv.ingest("new", tv.path.parent / "more", mode="append"), with_stories),
    "build": Write(
        lambda tv: tv.build(
            "new", rows="docs", columns={"loud": call("work.shout", text="<<docs.text[self.key]>>")}
        ),
        docs,
    ),
    "build_from_a_query": Write(
        lambda tv: tv.build("new", rows="docs", where="id > 1", columns={"text": "<<docs.text[self.key]>>"}),
        docs,
    ),
    "refresh_in_parts": Write(in_parts(lambda tv: tv.refresh()), in_parts(grown)),
    "pull": Write(lambda tv: tv.pull(tv.path.parent / "remote"), beside_a_remote),
    "push": Write(lambda tv: tv.push(tv.path.parent / "remote"), docs, then=can_be_cloned),
    "upgrade": Write(lambda tv: tv.correct("docs", 1, "text", "fixed"), in_format_1),
    "refresh": Write(lambda tv: tv.refresh(), stale),
    "correct": Write(lambda tv: tv.correct("out", 1, "loud", "fixed"), executed),
    "confirm": Write(lambda tv: tv.confirm("out", [1, 2], "loud"), executed),
    "promote": Write(lambda tv: tv.promote(None, "next"), with_next_versions),
    "withdraw_correction": Write(lambda tv: tv.withdraw_correction("out", 1, "loud"), with_correction),
    "gc": Write(lambda tv: tv.gc(unused_calls=True), with_unused_calls, "SWORDFISH"),
    "forget": Write(lambda tv: tv.forget("docs", [1]), with_person, "SWORDFISH"),
    "rebuild_catalog": Write(lambda tv: tv.rebuild_catalog(), docs),
    "create_vault": Write(lambda tv: None, None),
}
if SOAK:  # it has a step for each of its many calls
    WRITES["cascade"] = Write(cascade, with_vectors, then=has_predictions)


def state(tv):
    """All that a user can see of a vault, without what differs from run to run."""
    seen = {"code": tv.get_code_modules(), "active": sorted(tv.get_active_processes())}
    seen["current"] = tv.get_dataframe("_tables").current.dropna().tolist()
    for table in tv.get_tables():
        folder = tv.path / "tables" / table
        files = [path for path in folder.glob("draft-*/**/*") if path.is_file()]
        seen[f"table {table}"] = {
            "instances": [_contents(tv, table, each) for each in tv.get_table_instances(table)],
            "drafts": {
                str(path.relative_to(folder)): path.parent.name != "builders" or path.read_text()
                for path in files
            },
            "corrections": len(list(folder.glob("corrections/*"))),
        }
    return seen


def _contents(tv, table, instance_id):
    def opened(value):
        return Path(value).read_text() if str(value).startswith(str(tv.path)) else value

    found = cells(tv, table, instance_id=instance_id)
    return {name: [opened(value) for value in values] for name, values in found.items()}
