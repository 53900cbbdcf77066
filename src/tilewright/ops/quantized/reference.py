"""The dense references decode a quantised weight with this, at every call."""

import numpy as np

from tilewright.ops._common.array_api import cast
from tilewright.quant.packing import decode
from tilewright.quant.weight import Quantized, stored
from tilewright.runtime.arrays import to_numpy
from tilewright.runtime.registry import device_of
from tilewright.spec import Tensor

__all__: list[str] = []


def expand(weight: Quantized, dtype: str) -> Tensor:
    rows = np.concatenate([decode(_on_host(words), format, weight.shape[-1]) for words, format in weight.parts])
    values, like = rows.reshape(weight.shape), stored(weight)
    return cast(values if isinstance(like, np.ndarray) else device_of(like).upload(values), dtype)


def dense(weight: Tensor) -> Tensor:
    """A quantised weight's exact values, or a dense one as it is."""
    return expand(weight, "float32") if isinstance(weight, Quantized) else weight


def _on_host(words: Tensor) -> np.ndarray:
    return words if isinstance(words, np.ndarray) else to_numpy(words)
