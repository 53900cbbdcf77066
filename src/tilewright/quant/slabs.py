"""A packed weight as dense slabs of a bounded size, for matmuls that no packed kernel does, such as a gradient's."""

import inspect
import math
import sys
from collections.abc import Iterator
from typing import NamedTuple

from tilewright.quant.weight import Quantized, Rows, stored
from tilewright.runtime.registry import backend_of
from tilewright.runtime.rules import launch_rule
from tilewright.spec import Tensor, ceil_div, itemsize


class Config(NamedTuple):
    max_bytes: int
    row_alignment: int


@launch_rule("slabs")
def config(has_kernels: bool) -> Config:
    # A GPU's GEMM needs many tiles. On a CPU, malloc would map each larger slab anew.
    return Config(max_bytes=(256 if has_kernels else 16) << 20, row_alignment=256)


_UNCACHED = inspect.unwrap(config)


def cut(weight: Quantized, start: int, stop: int) -> Quantized:
    """`weight[start:stop]`, which is rows of a matrix, or experts of a stack. Its words must not be interleaved."""
    found, first = [], 0
    for words, format in weight.parts:
        if weight.ndim == 3:
            rows = words.shape[0] // weight.shape[0]
            found.append(Rows(words[start * rows : stop * rows], format))
        elif start < first + words.shape[0] and first < stop:
            found.append(Rows(words[max(start - first, 0) : stop - first], format))
        first += words.shape[0]
    return Quantized(tuple(found), (stop - start, *weight.shape[1:]), weight.dtype)


def slabs(weight: Tensor, dtype: str) -> Iterator[tuple[slice, Tensor]]:
    """Runs of the first axis, with their values in `dtype`. A dense weight is one slab, as it is."""
    count = weight.shape[0]
    if not isinstance(weight, Quantized):
        yield slice(0, count), weight
        return
    # torch.compile warns of a rule's cache.
    torch = sys.modules.get("torch")
    rule = _UNCACHED if torch and torch.compiler.is_compiling() else config
    max_bytes, alignment = rule(backend_of(stored(weight)) == "triton")
    pieces, alignment = ceil_div(math.prod(weight.shape) * itemsize(dtype), max_bytes), alignment ** (3 - weight.ndim)
    if pieces <= 1:
        yield slice(0, count), weight.dequantize(dtype)
        return
    step = ceil_div(count, pieces * alignment) * alignment
    for start in range(0, count, step):
        stop = min(start + step, count)
        yield slice(start, stop), cut(weight, start, stop).dequantize(dtype)
