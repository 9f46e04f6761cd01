"""Loaded by each Python that the tests start. Collecting is a third of such a short life."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
