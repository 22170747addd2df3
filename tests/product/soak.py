"""In `tests/`, `python -m product.soak 0-1999` runs those seeds, and prints each history that fails."""

import gc
import logging
import sys
import tempfile
import traceback
import warnings

import pytest
from conftest import TINY
from guarantees.faults import skip_flushes
from product.history import History, model_server


def passes(seed, server):
    """Every other history has tables in many parts, and one in twenty has kills."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        for module, sizes in TINY.items() if seed % 2 else ():
            for name, size in sizes.items():
                patch.setattr(f"tablevault.{module}.{name}", size)
        try:
            History(folder, seed, server, kills=0.2 * (seed % 20 == 0)).run(14)
        except (Exception, pytest.fail.Exception):
            print(f"seed {seed} failed\n{traceback.format_exc()}", flush=True)
            return False
    return True


def _span(text):
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    skip_flushes()
    gc.set_threshold(50_000)
    seeds = [seed for each in sys.argv[1:] for seed in _span(each)]
    with model_server() as server:
        results = [passes(seed, server) for seed in seeds]
    print(f"{sum(results)} of {len(results)} histories passed")
    sys.exit(not all(results))
