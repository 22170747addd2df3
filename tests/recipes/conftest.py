import pytest
from model_server import ModelServer


@pytest.fixture
def server():
    with ModelServer() as running:
        yield running


@pytest.fixture
def model(server):
    return {"model": "openai/gpt-4o-mini", "base_url": server.url}


@pytest.fixture
def asked(server):
    """The requests since the last time."""

    def take():
        requests = list(server.requests)
        server.requests.clear()
        return requests

    return take
