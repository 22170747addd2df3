"""Kill a real process, fill its disk or interrupt it, at each step of each kind of write.

Without `TABLEVAULT_SOAK`, the steps are thinned as `driver.chosen` says. 1 kills at every step, and
fills and interrupts every kind of write. 2 does those at every step too, and kills more recoveries.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from guarantees.faults import SOAK
from guarantees.writes import WRITES

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="the victims are forked"),
    pytest.mark.timeout(3600 if SOAK else 300),
]
TYPICAL = ["write_instance", "execute_with_artifacts", "delete_table"]
LIKE_ANOTHER = ["ingest_database", "ingest_zip"]  # most of their steps are those of a file or a folder


@pytest.fixture(scope="module")
def driver():
    folders = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, folders))}
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-m", "guarantees.driver"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:
        yield process
        process.kill()


@pytest.fixture
def strike(driver, tmp_path, record_property):
    def strike(write, kind, stride=1, *, recovery=False, links=True):
        request = {"write": write, "kind": kind, "stride": stride, "recovery": recovery, "links": links}
        print(json.dumps({"folder": str(tmp_path), **request}), file=driver.stdin, flush=True)
        answer = json.loads(driver.stdout.readline())
        record_property("kills", answer["kills"])
        print(write, kind, answer["kills"], "kills", answer["outcomes"])
        assert not answer["failures"], f"{len(answer['failures'])} failed\n" + "\n".join(
            answer["failures"][:4]
        )
        return answer["outcomes"]

    return strike


@pytest.mark.parametrize("write", WRITES)
def test_a_killed_write_is_wholly_before_or_after(strike, write):
    assert strike(write, "kill", 4 if write in LIKE_ANOTHER else 1)["killed"] >= 5


@pytest.mark.parametrize("write", ["execute_instance", "delete_table", *["build", "correct"] * bool(SOAK)])
def test_recovery_can_be_killed_too(strike, write):
    assert strike(write, "kill", recovery=True)["killed"] >= 5


@pytest.mark.parametrize("write", WRITES if SOAK else [*TYPICAL, "ingest_folder"])
def test_a_full_disk_is_a_storage_error_and_loses_nothing(strike, write):
    assert strike(write, "full", 2).get("StorageError")


@pytest.mark.parametrize("write", WRITES if SOAK else TYPICAL)
def test_ctrl_c_at_any_step_leaves_the_vault_whole(strike, write):
    assert strike(write, "interrupt", 2).get("KeyboardInterrupt")


def test_a_kill_is_survived_without_hard_links(strike):
    assert strike("execute_with_artifacts", "kill", 3, links=False)["killed"] >= 5
