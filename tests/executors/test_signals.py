"""What becomes of the workers when their driver is killed or interrupted."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest
from support import column, draft, wait_until, write_docs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def is_running(pid):
    """An orphan that nobody has collected yet does not run."""
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@contextmanager
def driver(tv, tmp_path, executor):
    """Execute from a script that has no `__main__` guard."""
    script = tmp_path / "script.py"
    script.write_text(
        "import signal\n"
        "from tablevault import TableVault\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "print('started', flush=True)\n"
        f"TableVault({str(tv.path)!r}, 'alice').execute_instance('out', executor={executor!r})\n"
    )
    command = [sys.executable, script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_no_worker_outlives_a_killed_driver(tv, work, tmp_path, executor):
    if executor is None:
        pytest.skip("there is only the driver")
    write_docs(tv, 3)
    work.define("""
        def stuck(text):
            note(os.getpid())
            pass_gate()
    """)
    draft(tv, "out", copy=column("copy", "stuck", nthreads=1))
    with driver(tv, tmp_path, executor):
        (worker,) = wait_until(work.all, 120)
        assert is_running(worker)
    wait_until(lambda: not is_running(worker), 10)


def test_a_worker_stuck_in_c_code_dies_too_with_what_it_started(tv, work, tmp_path):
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
    with driver(tv, tmp_path, "processes"):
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
    with driver(tv, tmp_path, "processes") as process:
        wait_until(lambda: len(work.all()) == 2)
        for pid in [*(workers := work.take()), process.pid]:
            os.kill(pid, signal.SIGINT)
        output = process.communicate(timeout=60)[0]
    assert (output.count("started"), output.count("finishing")) == (1, 2)
    assert not any(map(is_running, workers))
    work.open_gate()
    tv.execute_instance("out")
    assert len(work.take()) == 4
