"""The cluster that TableVault starts when there is none. test_ray.py runs these."""

import ipaddress
import os
import subprocess

import pytest
from support import column, execute, write_docs

from tablevault import ExecutionError

RAY = {"executor": "ray"}


def test_resources_that_no_node_has_are_an_error(tv, work):
    write_docs(tv, 2)
    work.define("def copy(text): return note(text)")
    with pytest.raises(ExecutionError, match=r"copy\.yaml.*no live node .* 1 CPUs and 999 GPUs"):
        execute(tv, "out", {**RAY, "on_error": "continue"}, copy=column("copy", "copy", gpus=999))
    assert work.take() == []


def test_more_threads_than_the_cluster_holds_share_the_workers_that_fit(tv, work):
    import ray

    from tablevault.engine.executors.ray_cluster import connect

    connect()
    write_docs(tv, 8)
    work.define("def where(text): return os.getpid()")
    builder = column("pid", "where", nthreads=4, cpus=ray.cluster_resources()["CPU"])
    assert len(set(execute(tv, "out", RAY, pid=builder)["pid"])) == 1


def test_a_worker_has_no_vault(tv, work):
    write_docs(tv, 1)
    work.define("""
        from tablevault import current_vault

        def look(text):
            return current_vault().get_tables()
    """)
    with pytest.raises(ExecutionError, match="cannot be used on a Ray worker"):
        execute(tv, "out", RAY, seen=column("seen", "look"))


@pytest.mark.skipif(os.environ["TABLEVAULT_TEST_RAY"] != "confined", reason="other programs listen too")
def test_it_listens_on_loopback_only():
    from tablevault.engine.executors.ray_cluster import connect

    connect()
    lines = subprocess.run(["ss", "-Hltn"], capture_output=True, text=True, check=True).stdout.splitlines()
    hosts = {line.split()[3].rpartition(":")[0].strip("[]").removeprefix("::ffff:") for line in lines}
    assert hosts
    assert all(host != "*" and ipaddress.ip_address(host).is_loopback for host in hosts), lines


def test_a_step_is_refused_before_it_is_made(tv, work):
    write_docs(tv, 1)
    work.define("from tablevault import step\ndef f(text): return step(note, text)")
    with pytest.raises(ExecutionError, match="cannot be recorded on Ray"):
        execute(tv, "out", {**RAY, "on_error": "continue"}, y=column("y", "f"))
    assert work.take() == []
