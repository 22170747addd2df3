import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest
from support import cells, column, draft, execute, wait_until, write_docs

from tablevault import ExecutionError

PROCESSES = {"executor": "processes"}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def is_running(pid):
    """An orphan that nobody has collected yet does not run."""
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@contextmanager
def driver(tv, tmp_path):
    """Execute from a script that has no `__main__` guard."""
    script = tmp_path / "script.py"
    script.write_text(
        "import signal\n"
        "from tablevault import TableVault\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "print('started', flush=True)\n"
        f"TableVault({str(tv.path)!r}, 'alice').execute_instance('out', executor='processes')\n"
    )
    command = [sys.executable, script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            yield process
        finally:
            process.kill()


@on_linux
def test_nothing_outlives_a_killed_driver(tv, work, tmp_path):
    write_docs(tv, 6)
    work.define("""
        import subprocess

        def stuck(text):
            if text >= "text 2" and not is_open():
                note([os.getpid(), subprocess.Popen(["sleep", "600"]).pid])
                sum(range(10**12))  # never lets go of the GIL
            return note(text)
    """)
    draft(tv, "out", copy=column("copy", "stuck", nthreads=2))
    with driver(tv, tmp_path):
        wait_until(lambda: len(work.all()) == 4)
    pids = [pid for each in work.take() if isinstance(each, list) for pid in each]
    try:
        assert len(pids) == 4
        wait_until(lambda: not any(map(is_running, pids)), 10)
    finally:
        for pid in filter(is_running, pids):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    work.open_gate()
    tv.execute_instance("out")
    assert sorted(work.take()) == ["text 2", "text 3", "text 4", "text 5"]


@on_linux
def test_ctrl_c_lets_the_calls_in_flight_finish(tv, work, tmp_path):
    write_docs(tv, 6)
    work.define("""
        from tablevault.builders.context import Halted, wait

        def slow(text):
            note(os.getpid())
            try:
                wait(0 if is_open() else 600)
            except Halted:
                print("finishing")
            return text
    """)
    draft(tv, "out", copy=column("copy", "slow", nthreads=2))
    with driver(tv, tmp_path) as process:
        wait_until(lambda: len(work.all()) == 2)
        for pid in [*(workers := work.take()), process.pid]:
            os.kill(pid, signal.SIGINT)
        output = process.communicate(timeout=60)[0]
    assert (output.count("started"), output.count("finishing")) == (1, 2)
    assert not any(map(is_running, workers))
    work.open_gate()
    tv.execute_instance("out")
    assert len(work.take()) == 4


def test_workers_see_the_drivers_path_and_the_vault(tv, work, tmp_path, monkeypatch):
    (tmp_path / "nearby_library.py").write_text("SUFFIX = '!'\n")
    monkeypatch.syspath_prepend(tmp_path)
    write_docs(tv, 2)
    write_docs(tv, {0: "old"}, "settings")
    work.define("""
        import nearby_library
        from tablevault import current_vault

        def look(text):
            vault = current_vault()
            vault.create_table("child", exist_ok=True)
            return vault.get_dataframe("settings")["text"][0] + nearby_library.SUFFIX
    """)
    assert execute(tv, "out", PROCESSES, seen=column("seen", "look", nthreads=1))["seen"] == ["old!"] * 2
    assert "child" in tv.get_tables()
    write_docs(tv, {0: "new"}, "settings")
    tv.refresh(executor="processes")
    assert cells(tv, "out")["seen"] == ["new!"] * 2


def test_a_crash_uses_a_retry_and_then_says_how_the_worker_ended(tv, work):
    write_docs(tv, 1)
    work.define("""
        def crash(text):
            note(text)
            os._exit(3)
    """)
    with pytest.raises(ExecutionError, match="row 0: its worker process ended with exit code 3"):
        execute(tv, "out", PROCESSES, copy=column("copy", "crash", retries=1))
    assert work.take() == ["text 0", "text 0"]
