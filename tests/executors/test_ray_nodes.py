"""A real cluster of two nodes, joined through RAY_ADDRESS. test_ray.py runs these."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from support import cells, column, draft, execute, index_of, wait_until, write_docs

import tablevault

IS_CONFINED = os.environ["TABLEVAULT_TEST_RAY"] == "confined"

os.environ.update(
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # keeps every node on 127.0.0.1
    RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
    RAY_health_check_initial_delay_ms="0",
    RAY_health_check_period_ms="500",
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def own_disk(folder, vault, shared):
    """A command prefix: the node has its own /tmp, cannot see the vault, and dies whole when it is killed."""
    folder.mkdir()
    steps = [["mount", "-t", "tmpfs", "none", each] for each in (vault, folder)]
    for kept in {Path(sys.prefix), Path(sys.base_prefix), Path(tablevault.__file__).parents[1], shared}:
        if kept.is_relative_to("/tmp"):
            inside = folder / kept.relative_to("/tmp")
            steps += [["mkdir", "-p", inside], ["mount", "--bind", kept, inside]]
    steps.append(["mount", "--rbind", folder, "/tmp"])
    script = " && ".join(shlex.join(map(str, step)) for step in steps)
    return ["unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c", f'{script} && exec "$@"', "sh"]


# As ray.cluster_utils starts the nodes of a test cluster, but each in a process that can have its own disk.
NODE = """
import json, signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

options = json.loads(sys.argv[1])
ports = {f"{name}_port": 0 for name in ("node_manager", "dashboard_agent_listen", "min_worker", "max_worker")}
size = {"num_cpus": 1, "num_gpus": 1, "object_store_memory": 10**8}
node = Node(RayParams(include_dashboard=False, **ports, **size, **options), head="gcs_address" not in options)
print("node started")
signal.pause()
"""


@contextmanager
def node(name, log, prefix=(), **options):
    command = [*prefix, sys.executable, "-c", NODE, json.dumps({"node_ip_address": "127.0.0.1", **options})]
    environment = {**os.environ, "NODE": name, "PYTHONUNBUFFERED": "1"}
    with open(log, "w") as file:
        process = subprocess.Popen(
            command, env=environment, stdout=file, stderr=file, cwd="/", start_new_session=True
        )
    try:
        wait_until(lambda: "node started" in log.read_text() or process.poll() is not None, 120)
        assert process.poll() is None, log.read_text()
        yield process
    finally:
        kill(process)


def kill(process):
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture
def far_node(tv, work, tmp_path, monkeypatch):
    import ray

    port = free_port()
    prefix = own_disk(tmp_path / "disk", tv.path, work.shared) if IS_CONFINED else ()
    # Not in tmp_path, since a socket's path must be short.
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home,
        node("near", tmp_path / "near.log", gcs_server_port=port, temp_dir=home),
        node("far", tmp_path / "far.log", prefix, gcs_address=f"127.0.0.1:{port}", temp_dir=home) as far,
    ):
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{port}")
        yield far
        ray.shutdown()


def test_an_address_with_no_cluster_is_an_error(tv, work, monkeypatch):
    write_docs(tv, 1)
    work.define("def copy(text): return text")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(tablevault.ExecutionError, match="cannot join Ray at RAY_ADDRESS="):
            execute(tv, "out", {"executor": "ray"}, copy=column("copy", "copy"))


def test_a_lost_nodes_call_is_made_again_elsewhere(tv, work, far_node, tmp_path):
    import ray

    names = [f"{number:02}.txt" for number in range(12)]
    (source := tmp_path / "source").mkdir()
    for name in names:
        (source / name).write_text(f"in {name}")
    tv.ingest("files", source)
    work.define(f"""
        from pathlib import Path

        made = []

        def shout(path, folder):
            node, name = os.environ["NODE"], Path(path).name
            note([node, name])
            made.append(name)
            if node == "near" or len(made) > 3:
                pass_gate()
            Path(folder, name).write_text(Path(path).read_text().upper())
            sees_vault = os.path.exists({str(tv.path / "description.yaml")!r})
            return name, node, sees_vault, os.environ["CUDA_VISIBLE_DEVICES"]
    """)
    arguments = {"path": "<<files.artifact_name[self.key]>>", "folder": "~artifact_folder~"}
    builder = column(
        ["loud", "node", "sees_vault", "gpu"], "shout", arguments, gpus=1, dtypes={"loud": "artifact"}
    )
    draft(tv, "out", index=index_of("files", "file_name"), loud=builder)
    operation = tv.execute_instance("out", executor="ray", background=True)

    wait_until(lambda: len(work.all()) == 5 or tv.get_process(operation).status != "running", 120)
    far = [name for node, name in work.all() if node == "far"]
    assert len(far) == 4, tv.get_process(operation).error
    kill(far_node)
    wait_until(lambda: sum(each["Alive"] for each in ray.nodes()) == 1)
    work.open_gate()
    process = tv.wait_process(operation, 120)

    assert (process.status, process.failed) == ("succeeded", 0), process.error
    assert sorted(name for _, name in work.all()) == sorted([*names, far[-1]])
    made = cells(tv, "out")
    assert [Path(path).read_text() for path in made["loud"]] == [f"IN {name.upper()}" for name in names]
    assert made["node"] == ["far" if name in far[:3] else "near" for name in names]
    assert made["sees_vault"] == [node == "near" or not IS_CONFINED for node in made["node"]]
    assert set(made["gpu"]) == {"0"}
    assert tv.verify() == []
