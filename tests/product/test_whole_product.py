"""Seeded histories of a whole team. `soak.py` runs many more."""

import pytest
from product.history import History, model_server
from product.model import TABLES


@pytest.fixture(scope="module")
def server():
    with model_server() as running:
        yield running


@pytest.mark.parametrize("seed", range(len(TABLES) // 2))
def test_a_history_keeps_every_promise(tmp_path, calls, server, seed, request):
    """Between them, the histories have every table."""
    if seed % 2:
        request.getfixturevalue("tiny_parts")
    History(
        tmp_path, seed, server, kills=0.2 * (seed == 0), tables=list(TABLES)[seed :: len(TABLES) // 2]
    ).run(14)
