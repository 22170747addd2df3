"""Random histories, checked against a model that computes everything from scratch."""

import os
import shutil
import tempfile
from pathlib import Path

import pandas as pd
import pytest
from guarantees.disks import close_catalog
from guarantees.faults import SOAK
from guarantees.running import flag
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support import Calls, cells, column, draft, module, write_docs

from tablevault import ArgumentError, ExecutionError, TableVault
from tablevault.store import disk

HELPER = "def style(text):\n    return text.{}()\n"
WORK = """
import helper
from guarantees.running import flag

def first(key, text):
    if flag(f"broken-{key}").exists():
        raise ValueError("broken")
    note(["first", key])
    return helper.style(text)

def second(key, values):
    note(["second", key])
    return "+".join([values] if isinstance(values, str) else values)
"""
PATTERNS = {
    "<<self.one[index]>>": lambda values, row: values[row],
    "<<self.one[index::0:self.index]>>": lambda values, row: tuple(values[:row]),
    "<<self.one[index::self.index-1:self.index+1]>>": lambda values, row: tuple(
        values[max(row - 1, 0) : row + 1]
    ),
}
KEYS, TEXTS = st.integers(0, 4), st.sampled_from(["ab", "Cd", "eF"])
DOCS = st.lists(st.tuples(KEYS, TEXTS), min_size=1, max_size=5).map(dict)


class History(RuleBasedStateMachine):
    """`paid` holds each call that is on record, and `used` the calls behind each instance."""

    def __init__(self, parent):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp(dir=parent))
        os.environ["TABLEVAULT_TEST_CALLS"] = str(self.folder / "calls")
        self.calls = Calls(self.folder / "calls")
        self.tv = TableVault(self.folder / "vault", "alice")
        self.style, self.prompt, self.pattern, self.name = "upper", "A", next(iter(PATTERNS)), "out"
        self.paid, self.used, self.results = set(), {}, {}
        self.forgotten, self.reads = set(), {}

    @initialize(docs=DOCS)
    def begin(self, docs):
        self.docs = docs
        write_docs(self.tv, docs)
        module(self.tv, WORK)
        module(self.tv, HELPER.format(self.style), "helper")
        self.open_draft()

    def open_draft(self):
        key = {"key": "<<self.id[index]>>"}
        one = column("one", "first", {**key, "text": f"{self.prompt} <<docs.text[self.key]>>"})
        draft(self.tv, self.name, one=one, two=column("two", "second", {**key, "values": self.pattern}))

    def from_scratch(self):
        """The cells, and the calls that make them, in order."""
        texts = [f"{self.prompt} {text}" for text in self.docs.values()]
        one = [getattr(text, self.style)() for text in texts]
        seen = [PATTERNS[self.pattern](one, row) for row in range(len(one))]
        two = [each if isinstance(each, str) else "+".join(each) for each in seen]
        needed = [("first", key, self.style, text) for key, text in zip(self.docs, texts, strict=True)]
        needed += [("second", key, each) for key, each in zip(self.docs, seen, strict=True)]
        return {"id": list(self.docs), "one": one, "two": two}, needed

    def execute(self, broken, on_error="fail"):
        expected, needed = self.from_scratch()
        missing = [call for call in needed if call not in self.paid]
        stop = next((at for at, call in enumerate(missing) if call[:2] == ("first", broken)), None)
        process_id = self.tv.generate_process_id()
        options = {"on_error": on_error, "process_id": process_id}
        if stop is None:
            self.tv.execute_instance(self.name, **options)
        else:
            flag(f"broken-{broken}").touch()
            with pytest.raises(ExecutionError, match="broken"):
                self.tv.execute_instance(self.name, **options)
            flag(f"broken-{broken}").unlink()
            if on_error == "pause":
                self.tv = TableVault(self.tv.path, "alice")
                self.tv.resume_process(process_id)
            else:
                missing = missing[:stop]
        assert self.calls.take() == [list(call[:2]) for call in missing]
        self.paid.update(missing)
        if instance_id := self.tv.get_process(process_id).instance_id:
            assert cells(self.tv, self.name) == expected
            self.used[instance_id], self.results[instance_id] = set(needed), expected
            read = (
                PATTERNS[self.pattern]([[key] for key in self.docs], row) for row in range(len(self.docs))
            )
            self.reads[instance_id] = {
                key: each if isinstance(each, list) else [one for (one,) in each]
                for key, each in zip(self.docs, read, strict=True)
            }
        else:
            assert stop is not None and on_error == "fail"

    # Most edits are executed at once, so that a short history still goes back and forth.
    THEN = st.sampled_from([("fail", None), ("pause", 0), ("fail", 1), ("pause", 2), ("fail", 3), None])

    def then(self, choice):
        if choice:
            self.execute(choice[1], choice[0])

    @rule(docs=DOCS, then=THEN)
    def replace_data(self, docs, then):
        if kept := {key: text for key, text in docs.items() if key not in self.forgotten}:
            self.docs = kept
            write_docs(self.tv, docs)
        self.then(then)

    @rule(key=KEYS, text=TEXTS, then=THEN)
    def edit_row(self, key, text, then):
        self.replace_data(self.docs | {key: text}, then)

    @rule(docs=DOCS, mode=st.sampled_from(["append", "upsert"]), then=THEN)
    def add_rows(self, docs, mode, then):
        frame = pd.DataFrame({"id": list(docs), "text": list(docs.values())})
        if mode == "append" and any(self.docs.get(key, text) != text for key, text in docs.items()):
            with pytest.raises(ArgumentError, match="is in the table already"):
                self.tv.ingest("docs", frame, mode=mode)
        else:
            self.tv.ingest("docs", frame, mode=mode)
            self.docs = self.docs | {key: text for key, text in docs.items() if key not in self.forgotten}
        assert cells(self.tv, "docs") == {"id": list(self.docs), "text": list(self.docs.values())}
        self.then(then)

    @rule(
        style=st.sampled_from(["upper", "lower", "title"]), comment=st.sampled_from(["", "# x\n"]), then=THEN
    )
    def edit_code(self, style, comment, then):
        self.style = style
        module(self.tv, comment + HELPER.format(style), "helper")
        self.then(then)

    @rule(prompt=st.sampled_from("AB"), pattern=st.sampled_from(list(PATTERNS)), then=THEN)
    def edit_builders(self, prompt, pattern, then):
        self.prompt, self.pattern = prompt, pattern
        self.open_draft()
        self.then(then)

    @precondition(lambda self: self.used)
    @rule(place=st.integers(0, 9), then=THEN)
    def delete_instance(self, place, then):
        instance_id = list(self.used)[place % len(self.used)]
        self.tv.delete_instance(self.name, instance_id)
        self.paid -= self.used.pop(instance_id).difference(*self.used.values())
        self.open_draft()
        self.then(then)

    @precondition(lambda self: len(self.used) > 2)
    @rule()
    def delete_table(self):
        self.tv.delete_table(self.name)
        self.paid, self.used = set(), {}
        self.open_draft()

    @precondition(lambda self: len(self.docs) > 1)
    @rule(place=st.integers(0, 4), then=THEN)
    def forget(self, place, then):
        """Each instance loses the row, and the calls of the cells that read it."""
        key = list(self.docs)[place % len(self.docs)]
        self.tv.forget("docs", [key])
        self.forgotten.add(key)
        del self.docs[key]
        for instance_id, result in self.results.items():
            if instance_id in self.used and key in result["id"]:
                row, reads = result["id"].index(key), self.reads[instance_id]
                lost = {each for each in result["id"] if key in reads[each]}
                result["two"] = [
                    None if a in lost else b for a, b in zip(result["id"], result["two"], strict=True)
                ]
                self.results[instance_id] = {
                    name: [*each[:row], *each[row + 1 :]] for name, each in result.items()
                }
                self.used[instance_id] = {
                    call
                    for call in self.used[instance_id]
                    if call[1] != key and not (call[0] == "second" and call[1] in lost)
                }
        self.paid = set().union(*self.used.values())
        self.then(then)

    @rule(what=st.sampled_from(["reopen", "copy", "rebuild", "rename", "gc", "gc calls"]), then=THEN)
    def upkeep(self, what, then):
        path = self.tv.path
        if what == "copy":
            path = shutil.copytree(path, path.with_name(f"{path.name}+"), copy_function=shutil.copyfile)
        elif what == "rebuild":
            close_catalog(self.tv)
            (path / "metadata/catalog.sqlite").unlink()
        elif what == "rename":
            self.tv.rename_table(self.name, f"{self.name}x")
            self.name += "x"
        elif what.startswith("gc"):
            self.tv.gc(unused_calls=what == "gc calls")
            self.paid = set().union(*self.used.values()) if what == "gc calls" else self.paid
        self.tv = TableVault(path, "alice")
        self.then(then)

    def teardown(self):
        if self.used:
            assert self.tv.get_table_instances(self.name) == list(self.used)
        for instance_id in self.used:
            assert cells(self.tv, self.name, instance_id=instance_id) == self.results[instance_id]
        assert self.tv.verify() == []
        close_catalog(self.tv)
        disk.remove(self.folder)


@pytest.mark.timeout(300 + 900 * SOAK)
@pytest.mark.usefixtures("unflushed")
def test_any_history_gives_fresh_results_and_repeats_no_call(tmp_path):
    run_state_machine_as_test(
        lambda: History(tmp_path), settings=settings(max_examples=8 + 22 * SOAK, stateful_step_count=15)
    )
