"""In `tests/`, `python -m product.soak FIRST STOP` runs those seeds, and prints each history that fails."""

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
        except Exception:
            print(f"seed {seed} failed\n{traceback.format_exc()}", flush=True)
            return False
    return True


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    skip_flushes()
    with model_server() as server:
        results = [passes(seed, server) for seed in range(*map(int, sys.argv[1:]))]
    print(f"{sum(results)} of {len(results)} histories passed")
    sys.exit(not all(results))
