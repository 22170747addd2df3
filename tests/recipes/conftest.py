import pytest


@pytest.fixture
def asked(server):
    """The requests since the last time."""

    def take():
        requests = list(server.requests)
        server.requests.clear()
        return requests

    return take
