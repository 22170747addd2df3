"""A real PostgreSQL server on loopback, with a made-up password."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from object_store import free_port
from support import wait_until

USER, PASSWORD = "reader", "made-up-password"
_INSTALLED = Path(__file__).resolve().parents[1] / ".venv-servers" / "postgres" / "bin"


def _programs(user):
    for program in filter(None, (shutil.which("postgres", path=_INSTALLED), shutil.which("postgres"))):
        with suppress(PermissionError):
            subprocess.run([program, "--version"], user=user, cwd="/", check=True, stdout=subprocess.DEVNULL)
            return Path(program).resolve().parent
    pytest.skip("PostgreSQL is not installed where its user may run it; run make postgres")


@contextmanager
def running_postgres():
    """Gives the server's URL, which has no password in it."""
    if os.name == "nt":
        pytest.skip("the server is started with POSIX users and stopped with a signal")
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL does not run as root
    programs, port = _programs(user), free_port()
    with tempfile.TemporaryDirectory(prefix="tablevault-postgres-") as name:
        (folder := Path(name)).joinpath("password").write_text(PASSWORD)
        if user:
            shutil.chown(folder, user)
        settings = {"cwd": folder, "user": user, "env": {"LC_ALL": "C"}}
        setup = ["-D", "data", "-U", USER, "--pwfile=password", "--auth=scram-sha-256", "-E", "UTF8", "-N"]
        subprocess.run([programs / "initdb", *setup], check=True, stdout=subprocess.DEVNULL, **settings)
        command = [programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", "", "-F"]
        with open(folder / "output", "wb") as output:
            server = subprocess.Popen(command, stdout=output, stderr=output, **settings)

        def is_ready():
            said = (folder / "output").read_text()
            assert server.poll() is None, said
            return "ready to accept connections" in said

        try:
            wait_until(is_ready)
            yield f"postgresql://{USER}@127.0.0.1:{port}/postgres"
        finally:
            server.send_signal(signal.SIGQUIT)
            server.wait()
