import gc
import os
import secrets

import pytest
from guarantees.faults import skip_flushes
from hypothesis import HealthCheck, settings
from model_server import ModelServer
from object_store import Bucket, running_minio
from support import Calls

from tablevault import TableVault

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", RAY_USAGE_STATS_ENABLED="0", DO_NOT_TRACK="1")
for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"):
    os.environ.pop(name, None)
for name in ("TABLEVAULT_AUTHOR", "TABLEVAULT_PATH"):
    os.environ.pop(name, None)
# The tests start many processes. These two make each start sooner.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.environ.get("PYTHONPATH"), os.path.join(os.path.dirname(__file__), "startup")])
)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


TINY = {
    "store.packing": {"PART_BYTES": 64, "PART_ROWS": 4, "TINY_BYTES": 0, "MOST_PATCHED": 3},
    "store.marks": {"RANGE": 2},
    "store.parquet": {"BY_ROW": 2},
    "store.parts": {"SHORTEST_FILTERED": 1},
    "store.artifacts": {"IN_EACH_INSTANCE": 1, "LINKED_AGAIN": 0},
    "engine.steps.unchanged_rows": {"BLOCK_ROWS": 2},
    "values.digests": {"BLOCK": 2},
    "values.slices": {"BATCH_BYTES": 40, "_CACHE_BYTES": 100, "_WHOLE_BYTES": 300},
}


SLOWEST = ("guarantees/", "executors/", "manual/", "forgetting/", "web/", "sharing/", "models/")


def pytest_collection_modifyitems(items):
    """The slow folders go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: not item.nodeid.removeprefix("tests/").startswith(SLOWEST))
    gc.collect()
    gc.freeze()  # or each full collection would walk every imported module again
    gc.set_threshold(20_000)


def pytest_addoption(parser):
    parser.addoption("--tiny-parts", action="store_true", help="give every test the fixture tiny_parts")


@pytest.fixture
def tiny_parts(monkeypatch):
    """In this process, a table of a few rows is stored and run as a long one is."""
    for module, sizes in TINY.items():
        for name, size in sizes.items():
            monkeypatch.setattr(f"tablevault.{module}.{name}", size)


@pytest.fixture(autouse=True)
def _tiny_parts_if_asked(request):
    if request.config.getoption("--tiny-parts"):
        request.getfixturevalue("tiny_parts")


@pytest.fixture(autouse=True)
def unflushed(monkeypatch):
    """The commands and scripts that tests start do flush."""
    skip_flushes(monkeypatch.setattr)


@pytest.fixture
def tv(tmp_path):
    return TableVault(tmp_path / "vault", author="alice")


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """What vault code has passed to `support.note`, in any thread or child process."""
    monkeypatch.setenv("TABLEVAULT_TEST_CALLS", str(tmp_path / "calls.jsonl"))
    monkeypatch.setenv("PYTHONPATH", os.path.dirname(__file__), prepend=os.pathsep)
    return Calls(tmp_path / "calls.jsonl")


@pytest.fixture
def server():
    with ModelServer() as running:
        yield running


@pytest.fixture
def model(server):
    return {"model": "openai/gpt-4o-mini", "base_url": server.url}


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """The port of a MinIO server on loopback."""
    with running_minio(tmp_path_factory.mktemp("minio")) as port:
        yield port


@pytest.fixture
def bucket(minio, monkeypatch):
    """An empty `s3://` folder at `bucket.url`. The environment points at it, with made-up keys."""
    with Bucket(minio, secrets.token_hex(8), monkeypatch) as made:
        yield made
