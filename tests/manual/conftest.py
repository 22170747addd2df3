import os
import subprocess
import sys
from pathlib import Path

import pytest
from model_server import ModelServer


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


@pytest.fixture
def run(tmp_path, server):
    """Run Python in an empty folder, with the stand-in server in place of both providers."""
    providers = {"OPENAI_BASE_URL": server.url, "ANTHROPIC_BASE_URL": server.url.removesuffix("/v1")}
    keys = {"OPENAI_API_KEY": "stand-in-key", "ANTHROPIC_API_KEY": "stand-in-key"}

    def run(*arguments, code=0, **environment):
        environment = {**os.environ, **providers, **keys, "TABLEVAULT_AUTHOR": "alice", **environment}
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        return done.stdout if code == 0 else done.stderr

    return run


@pytest.fixture
def root():
    return Path(__file__).resolve().parents[2]
