"""For tests that memory is freed at once, which a search for cycles would let pass by chance."""

import gc
from contextlib import contextmanager


@contextmanager
def without_cycle_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
