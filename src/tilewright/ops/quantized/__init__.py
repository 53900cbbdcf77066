"""Weights that stay packed on the device. `linear`, `gather_rows` and the experts send such a weight here."""

import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from tilewright.ops._common.dispatch import kernels
from tilewright.ops.quantized import contract
from tilewright.quant.encoding import encode
from tilewright.quant.weight import Quantized, Rows, stored
from tilewright.runtime.arrays import to_numpy
from tilewright.runtime.registry import backend_of, device_of
from tilewright.spec import FLOATS, Tensor, dtype_name, dtype_of

__all__: list[str] = []

_WEIGHTS_READ_AT_ONCE = 1 << 23
_THREADS = min(os.cpu_count() or 1, 8)


def quantize(weight: Tensor, format: str) -> Quantized:
    """`weight`, which is `(out, in)` or `(experts, out, in)`, packed on its device as "q8_0", "q4_0" or "q4_k".

    `in` must be a multiple of 32. Where it is no multiple of 256, "q4_k" gives "q5_0", and `.format` says so.
    """
    fitting = contract.check_quantize(weight, format)
    words = np.empty((math.prod(weight.shape[:-1]), fitting.planes(weight.shape[-1]).row_words), np.int32)
    done = 0
    with ThreadPoolExecutor(_THREADS) as threads:
        for rows in _read_in_pieces(weight):
            for encoded in threads.map(partial(encode, format=fitting), np.array_split(rows, _THREADS)):
                words[done : done + len(encoded)] = encoded
                done += len(encoded)
    dtype = "float32" if dtype_of(weight) == "float64" else dtype_of(weight)
    return Quantized((Rows(device_of(weight).upload(words), fitting),), tuple(weight.shape), dtype)


def _read_in_pieces(weight: Tensor) -> Iterator[np.ndarray]:
    step = max(_WEIGHTS_READ_AT_ONCE // weight.shape[-1], 1)
    for matrix in [weight] if weight.ndim == 2 else (weight[expert] for expert in range(len(weight))):
        for start in range(0, len(matrix), step):
            yield to_numpy(matrix[start : start + step])


def dequantize(weight: Quantized, dtype: object = None) -> Tensor:
    name = weight.dtype if dtype is None else dtype_name(dtype)
    if name not in FLOATS:
        raise TypeError(f"dequantize: dtype must be a float dtype, got {name}")
    return kernels("quantized", backend_of(stored(weight))).expand(weight, name)
