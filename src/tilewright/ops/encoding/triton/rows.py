"""What the grid and fixed kernels share: a part's view of its columns, and two device functions."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import load_float, store_float


class Rows(NamedTuple):
    data: torch.Tensor
    length: int
    stride: int

    @staticmethod
    def of(x: torch.Tensor) -> "Rows":
        data, stride = as_rows(x)
        return Rows(data, x.shape[:-1].numel(), stride)

    def from_column(self, column: int) -> "Rows":
        return Rows(self.data[..., column:], self.length, self.stride) if column else self


@triton.jit
def store_gradient(pointers: tl.tensor, value: tl.tensor, mask: tl.tensor, ADD: tl.constexpr) -> None:
    if ADD:
        value += load_float(pointers, mask)
        # Several threads may hold one element, and each must have read it before any writes.
        tl.debug_barrier()
    store_float(pointers, value, mask)


@triton.jit
def lookup(
    index: tl.tensor, VALUES: tl.constexpr, dtype: tl.constexpr, FIRST: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    """VALUES[FIRST + index], from constants. An index from COUNT on stands for 0."""
    result = tl.full(index.shape, VALUES[FIRST], dtype)
    for at in tl.static_range(1, COUNT):
        result = tl.where(index == at, VALUES[FIRST + at], result)
    return result
