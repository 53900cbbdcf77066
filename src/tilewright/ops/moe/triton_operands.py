"""Copies of operands in the layouts that Triton multiplies fast.

It loads rows that are not aligned an element at a time, with no pipeline. And a float32 product, which has no matrix
unit, reads a tile of weights from one bank of shared memory unless the tile's columns are adjacent.
"""

import torch

from tilewright.ops.moe.triton_plans import operand_format
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.layout import with_adjacent_channels
from tilewright.spec import ceil_div

# What Triton must know a stride to be a multiple of.
ALIGNMENT = 16
# With fewer rows for each expert, copying the weights takes longer than reading them slowly.
_ROWS_WORTH_A_COPY = 32


def _is_aligned(x: torch.Tensor) -> bool:
    steps = *x.stride()[:-1], x.shape[-1], x.data_ptr()
    return x.stride(-1) == 1 and all(step % ALIGNMENT == 0 for step in steps)


def padded_width(width: int) -> int:
    return ceil_div(width, ALIGNMENT) * ALIGNMENT


def padded(x: torch.Tensor) -> torch.Tensor:
    """`x` in aligned rows, widened with zeros."""
    if _is_aligned(x):
        return x
    width = x.shape[-1]
    copy = new_output(x, (*x.shape[:-1], padded_width(width)))
    copy[..., :width] = x
    copy[..., width:] = 0
    return copy


def wants_turning(x: torch.Tensor, weight: torch.Tensor, typical_rows: int) -> bool:
    return typical_rows >= _ROWS_WORTH_A_COPY and operand_format(x, weight) == (4, "ieee")


def product_operands(x: torch.Tensor, weight: torch.Tensor, typical_rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The operands of `x @ weight.mT`, with x's rows in adjacent elements, and both copied if that pays."""
    if wants_turning(x, weight, typical_rows):
        return with_adjacent_channels(x), weight.mT.contiguous().mT
    if typical_rows < _ROWS_WORTH_A_COPY:
        return with_adjacent_channels(x), weight
    x = padded(x)
    return x, weight if x.shape[-1] == weight.shape[-1] and _is_aligned(weight.mT) else padded(weight)
