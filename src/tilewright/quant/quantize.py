"""`tw.quantize`: reads a weight from its device a few rows at a time, encodes it on the host, and uploads it."""

import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from tilewright.errors import UnsupportedError
from tilewright.quant.encoding import encode, fitting_format
from tilewright.quant.formats import GROUP, Format
from tilewright.quant.weight import Quantized, Rows
from tilewright.runtime.arrays import to_numpy
from tilewright.runtime.registry import backend_of, device_of
from tilewright.spec import FLOATS, Tensor, dtype_of

_WEIGHTS_READ_AT_ONCE = 1 << 23
_THREADS = min(os.cpu_count() or 1, 8)


def quantize(weight: Tensor, format: str) -> Quantized:
    """`weight`, which is `(out, in)` or `(experts, out, in)`, packed on its device as "q8_0", "q4_0" or "q4_k".

    `in` must be a multiple of 32. Where it is no multiple of 256, "q4_k" gives "q5_0", and `.format` says so.
    """
    fitting = _check(weight, format)
    words = np.empty((math.prod(weight.shape[:-1]), fitting.planes(weight.shape[-1]).row_words), np.int32)
    done = 0
    with ThreadPoolExecutor(_THREADS) as threads:
        for rows in _read_in_chunks(weight):
            for encoded in threads.map(partial(encode, format=fitting), np.array_split(rows, _THREADS)):
                words[done : done + len(encoded)] = encoded
                done += len(encoded)
    dtype = "float32" if dtype_of(weight) == "float64" else dtype_of(weight)
    return Quantized((Rows(device_of(weight).upload(words), fitting),), tuple(weight.shape), dtype)


def _check(weight: Tensor, name: str) -> Format:
    """Returns the format that the weight will have."""
    if isinstance(weight, Quantized):
        raise TypeError(f"quantize: the weight is {weight.format} already; pass its dequantize() to change that")
    if backend_of(weight) == "vulkan":
        raise UnsupportedError("the 'vulkan' device takes no quantised weights; 'webgpu' and 'cuda' do")
    if dtype_of(weight) not in FLOATS:
        raise TypeError(f"quantize: weight must be float32, float16 or bfloat16, got {dtype_of(weight)}")
    if weight.ndim not in (2, 3):
        raise ValueError(f"quantize: weight must have shape (out, in) or (experts, out, in), got {tuple(weight.shape)}")
    format = fitting_format(name, weight.shape[-1])
    if format is None:
        raise ValueError(
            f"quantize: no format fits a width of {weight.shape[-1]}, which is not a positive multiple of {GROUP}"
        )
    return format


def _read_in_chunks(weight: Tensor) -> Iterator[np.ndarray]:
    chunk = max(_WEIGHTS_READ_AT_ONCE // weight.shape[-1], 1)
    for matrix in [weight] if weight.ndim == 2 else (weight[expert] for expert in range(len(weight))):
        for start in range(0, len(matrix), chunk):
            yield to_numpy(matrix[start : start + chunk])
