"""One behaviour, wherever the calls run."""

import datetime as dt
import os
from decimal import Decimal
from pathlib import Path

import pytest
from support import cells, column, draft, execute, index_of, wait_until, write_docs

from tablevault import BudgetError, ExecutionError


def test_results_and_their_records_are_the_same(tv, work, executor):
    write_docs(tv, {1: "a", 2: "bb", 3: "ccc", 4: "\0é"})
    work.define("""
        import datetime, decimal, pydantic

        class Facts(pydantic.BaseModel):
            size: int
            day: datetime.date

        def describe(text, earlier):
            note(text)
            facts = Facts(size=2**64 + len(text), day=datetime.date(2026, 1, 31))
            return facts, [decimal.Decimal("0.10"), text.encode(), earlier.tolist()]
    """)
    arguments = {"text": "<<docs.text[self.key]>>", "earlier": "<<docs.id[index::0:self.index]>>"}
    builder = column(["facts", "mixed"], "describe", arguments, nthreads=2)
    made = execute(tv, "out", {"executor": executor}, describe=builder)
    assert made["facts"] == [{"size": 2**64 + size, "day": dt.date(2026, 1, 31)} for size in (1, 2, 3, 2)]
    assert made["mixed"][3] == [Decimal("0.10"), "\0é".encode(), [1, 2, 3]]
    assert len(work.take()) == 4

    write_docs(tv, {1: "a", 2: "bb", 3: "ccc", 4: "\0é", 5: "here"})
    tv.execute_instance("out")
    assert work.take() == ["here"]
    write_docs(tv, {1: "a", 2: "bb", 3: "ccc", 4: "\0é", 5: "here", 6: "there"})
    tv.execute_instance("out", executor=executor)
    assert work.take() == ["there"]
    assert cells(tv, "out")["facts"][:4] == made["facts"]


def test_artifacts_go_in_and_come_out(tv, work, executor, tmp_path):
    (source := tmp_path / "source").mkdir()
    for name in ("a.txt", "é b.txt"):
        (source / name).write_text(name, "utf-8")
    tv.ingest("files", source)
    work.define("""
        from pathlib import Path

        def copy(path, prompt, everything, folder):
            assert os.listdir(folder) == []
            paths = [path, prompt.removeprefix("Read "), *everything]
            made = Path(folder, "deep", Path(path).name)
            made.parent.mkdir()
            made.write_bytes(b"|".join(Path(each).read_bytes() for each in paths))
            return str(made), path
    """)
    own = "<<files.artifact_name[self.key]>>"
    arguments = {"path": own, "prompt": f"Read {own}", "everything": "<<files.artifact_name>>"}
    builder = column(
        ["made", "same"],
        "copy",
        {**arguments, "folder": "~artifact_folder~"},
        nthreads=1,
        dtypes={"made": "artifact"},
    )
    made = execute(tv, "out", {"executor": executor}, index=index_of("files", "file_name"), copy=builder)
    assert [Path(path).read_text("utf-8") for path in made["made"]] == [
        f"{name}|{name}|a.txt|é b.txt" for name in ("a.txt", "é b.txt")
    ]
    assert [Path(path).read_text("utf-8") for path in made["same"]] == ["a.txt", "é b.txt"]
    assert all(Path(path).is_relative_to(tv.path) for path in made["made"] + made["same"])
    assert tv.verify() == []


def test_async_batches_are_retried_and_their_usage_counts(tv, work, executor):
    write_docs(tv, 5)
    work.define("""
        from tablevault import report_usage

        async def shout(text):
            await asyncio.sleep(0)
            report_usage(cost=0.25)
            note(text)
            if not is_open():
                open(os.path.join(SHARED, "gate"), "w").close()
                raise ConnectionError("once")
            return [each.upper() for each in text]
    """)
    draft(tv, "out", loud=column("loud", "shout", return_type="batch", batch_size=2, retries=1, nthreads=1))
    process = tv.get_process(tv.execute_instance("out", executor=executor))
    assert cells(tv, "out")["loud"] == [f"TEXT {number}" for number in range(5)]
    assert work.take() == [["text 0", "text 1"], ["text 0", "text 1"], ["text 2", "text 3"], ["text 4"]]
    assert process.cost == pytest.approx(1.0)


def test_a_running_summary_keeps_its_worker(tv, work, executor):
    write_docs(tv, 4)
    work.define("""
        def total(earlier):
            note(os.getpid())
            return int(earlier.sum()) + 1
    """)
    builder = column("total", "total", {"earlier": "<<self.total[index::0:self.index]>>"})
    assert execute(tv, "out", {"executor": executor}, total=builder)["total"] == [1, 2, 4, 8]
    (worker,) = set(work.take())
    assert (worker == os.getpid()) == (executor is None)


def test_the_budget_pauses_the_calls(tv, work, executor):
    write_docs(tv, 10)
    work.define("""
        from tablevault import report_usage

        def pay(text):
            report_usage(cost=1)
            return note(text)
    """)
    draft(tv, "out", paid=column("paid", "pay", nthreads=1))
    with pytest.raises(BudgetError):
        tv.execute_instance("out", executor=executor, max_cost=3)
    assert len(work.take()) == 3


@pytest.mark.parametrize("error", ["KeyError('no luck')", "Refused(7, 'no luck')"])
def test_an_error_shows_the_row_the_line_and_its_cause(tv, work, executor, error):
    write_docs(tv, 3)
    work.define(f"""
        class Refused(KeyError):
            def __init__(self, code, why):
                super().__init__(why)

        def fussy(text):
            if text == "text 1":
                raise {error}
            return text
    """)
    with pytest.raises(ExecutionError, match="row 1: ") as caught:
        execute(tv, "out", {"executor": executor}, copy=column("copy", "fussy", nthreads=1))
    cause = caught.value.__cause__
    assert f"raise {error}" in str(caught.value)
    assert isinstance(cause, KeyError)
    assert (type(cause).__name__, str(cause)) == (error.partition("(")[0], "'no luck'")


@pytest.mark.parametrize("halt", ["pause", "stop"])
def test_halting_records_the_call_in_flight_and_gives_up_the_waiting_one(tv, work, executor, halt):
    write_docs(tv, 5)
    work.define("""
        from tablevault.builders.context import Halted, wait

        def slow(text):
            note(text)
            if not is_open():
                try:
                    wait(600)
                except Halted:
                    if text == "text 1":
                        raise
            return text.upper()
    """)
    draft(tv, "out", loud=column("loud", "slow", nthreads=2, cpus=0.5))
    operation = tv.execute_instance("out", executor=executor, background=True)
    wait_until(lambda: len(work.all()) == 2)
    getattr(tv, f"{halt}_process")(operation)
    assert tv.wait_process(operation, 60).status == {"pause": "paused", "stop": "stopped"}[halt]
    assert sorted(work.take()) == ["text 0", "text 1"]

    work.open_gate()
    if halt == "pause":
        tv.resume_process(operation)
    else:
        tv.execute_instance("out")
    assert sorted(work.take()) == ["text 1", "text 2", "text 3", "text 4"]
    assert cells(tv, "out")["loud"] == [f"TEXT {number}" for number in range(5)]


def test_a_crashed_worker_fails_only_its_call_and_modules_load_once_for_each(tv, work, executor):
    if executor is None:
        pytest.skip("there is no worker to crash")
    write_docs(tv, 6)
    work.define("""
        note("loaded")

        def fragile(text):
            if text == "text 2":
                os.kill(os.getpid(), 9)
            return note(text)
    """)
    options = {"executor": executor, "on_error": "continue"}
    made = execute(tv, "out", options, copy=column("copy", "fragile", nthreads=1))
    assert made["copy"] == ["text 0", "text 1", None, "text 3", "text 4", "text 5"]
    assert work.take()[-7:] == ["loaded", "text 0", "text 1", "loaded", "text 3", "text 4", "text 5"]


def test_a_module_that_loads_only_in_the_driver_fails_the_run(tv, work, executor):
    if executor is None:
        pytest.skip("there is only the driver")
    write_docs(tv, 3)
    work.define(f"""
        if os.getpid() != {os.getpid()}:
            raise ImportError("not on this machine")

        def copy(text):
            return text
    """)
    with pytest.raises(ExecutionError, match=r"could not load.*not on this machine"):
        execute(
            tv, "out", {"executor": executor, "on_error": "continue"}, copy=column("copy", "copy", nthreads=1)
        )
