"""Runs in each Python that a test starts, which would spend a third of its start and exit seeking garbage."""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
