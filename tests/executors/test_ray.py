"""Ray probes addresses beyond this machine, so its tests run in a pytest that has only loopback."""

import importlib.util
import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

# With its own process ids too, nothing that Ray starts can outlive the run.
NAMESPACE = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
LOOPBACK = [*NAMESPACE, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
ORPHANS = "test_signals.py::test_no_worker_outlives_a_killed_driver"


def has_namespaces():
    return (
        bool(shutil.which("unshare"))
        and not subprocess.run([*LOOPBACK, "true"], capture_output=True).returncode
    )


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="the extra is not installed")
@pytest.mark.parametrize(
    "files",
    [("test_every_executor.py", "test_ray_local.py"), ("test_ray_nodes.py",), (ORPHANS,)],
    ids=["local", "two-nodes", "orphans"],
)
def test_on_ray(files, tmp_path):
    is_confined = has_namespaces()
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "PYTEST_"))
    }
    # Ray allows its processes 15 seconds to start, too few on a busy machine if each compiles it anew.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    environment |= {
        "TABLEVAULT_TEST_RAY": "confined" if is_confined else "open",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),  # else Ray keeps one in the home folder
    }
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        f"--basetemp={tmp_path / 'run'}",
    ]
    command += [Path(__file__).with_name(name) for name in files]
    with open(log := tmp_path / "log", "w") as file:
        done = subprocess.run([*LOOPBACK * is_confined, *command], env=environment, stdout=file, stderr=file)
    assert done.returncode == 0, log.read_text()


def test_without_the_extra_the_error_says_how_to_get_it(tv):
    program = (
        "import sys; sys.modules['ray'] = None\n"
        "from tablevault import TableVault\n"
        f"TableVault({str(tv.path)!r}, 'alice').refresh(executor='ray')"
    )
    error = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "ArgumentError" in error.splitlines()[-1]
    assert 'pip install ".[ray]"' in error.splitlines()[-1]


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="the extra is not installed")
@pytest.mark.parametrize("host", ["127.0.0.1", "192.0.2.1"])
def test_without_rays_private_switches_a_cluster_starts_only_on_loopback(host):
    program = f"""
import ray
from tablevault.engine.executors import ray_cluster
ray_cluster._SWITCHES_MODULE = "ray.moved_in_a_later_release"
ray.util.get_node_ip_address = lambda: {host!r}
ray.init = lambda *arguments, **options: print("started")
ray_cluster.connect()
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    if host == "127.0.0.1":
        assert (done.returncode, done.stdout) == (0, "started\n"), done.stderr
    else:
        assert done.stdout == "" and "it would listen on 192.0.2.1" in done.stderr
