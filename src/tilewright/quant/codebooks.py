"""The codebooks of the lattice formats, which come from the `gguf` package."""

import functools
import threading

import numpy as np

from tilewright.quant.formats import FORMATS
from tilewright.runtime.device import Device
from tilewright.spec import Tensor

# The package builds a table at its first use, and a load has several threads.
_building = threading.Lock()


@functools.cache
def codebook(name: str) -> np.ndarray:
    """uint8, `(points, size)`: each value in the lattice's units, plus the zero point."""
    import gguf

    source = getattr(gguf.quants, name.upper())
    with _building:
        source.init_grid()
    points = source.grid.reshape(source.grid_shape)
    if name.startswith("iq1"):
        # An index's top bit moves its point down by an eighth, where it would move up.
        points = np.concatenate([8 * points + 1, 8 * points - 1])
    return (points + FORMATS[name].zero_point).astype(np.uint8)


@functools.cache
def codebook_on(device: Device, name: str) -> Tensor:
    """As int32 words. It is at most 32 KB, and is never freed, as recordings may hold its address."""
    return device.upload(codebook(name).view(np.int32).ravel())
