import shutil

import pytest
from cascade.labelling import Labelling
from model_server import ModelServer

from tablevault import TableVault


@pytest.fixture(scope="session")
def _server():
    pytest.importorskip("sklearn")
    with ModelServer() as server:
        yield server


@pytest.fixture
def job(_server, tmp_path):
    """A vault with 400 rows to label."""
    job = Labelling(TableVault(tmp_path / "vault", author="alice", progress=False), _server)
    job.ingest(range(400))
    return job


@pytest.fixture(scope="session")
def _finished(_server, tmp_path_factory):
    job = Labelling(
        TableVault(tmp_path_factory.mktemp("cascade") / "vault", author="alice", progress=False), _server
    )
    job.ingest(range(400))
    job.first = job.build()
    job.paid = job.asked()
    return job


@pytest.fixture
def done(_finished, tmp_path):
    """A copy of one whose cascade has run: `first` is that process, and `paid` the rows that it asked."""
    shutil.copytree(_finished.tv.path, tmp_path / "done")
    job = Labelling(TableVault(tmp_path / "done", author="alice", progress=False), _finished.server)
    job.first, job.paid = _finished.first, _finished.paid
    return job
