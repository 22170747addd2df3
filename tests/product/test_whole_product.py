"""Seeded histories of a whole team. `soak.py` runs many more."""

import pytest
from product.history import History, model_server


@pytest.fixture(scope="module")
def server():
    with model_server() as running:
        yield running


@pytest.mark.parametrize("seed", range(6))
def test_a_history_keeps_every_promise(tmp_path, calls, server, seed, request):
    if seed % 2:
        request.getfixturevalue("tiny_parts")
    History(tmp_path, seed, server, kills=0.2 * (seed == 0)).run(14)
