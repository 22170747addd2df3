import pytest
from guarantees import running

from tablevault import TableVault


@pytest.fixture
def bob(tv):
    return TableVault(tv.path, "bob")


@pytest.fixture(autouse=True)
def _no_run_outlives_its_test(calls):
    gate = running.flag("gate")
    yield
    gate.touch()
    running.join_runs()


@pytest.fixture
def python(tv):
    """Start another process on the vault. It does not outlive the test."""
    started = []

    def start(code, author="alice"):
        started.append(running.python(tv, code, author))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()
