"""Copies of operands in the layouts that Triton multiplies fast: aligned rows, widened with zeros.

It loads rows that are not aligned an element at a time, with no pipeline. And a float32 product, which has no matrix
unit, reads a tile of weights from one bank of shared memory unless the tile's columns are adjacent.
A program copies one tile, so both its loads and its stores are coalesced, whichever way the source lies.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.moe.triton.config import operand_format
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.layout import with_adjacent_channels
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div

# What Triton must know a stride to be a multiple of.
ALIGNMENT = 16
# With fewer rows for each expert, copying the weights takes longer than reading them slowly.
_ROWS_WORTH_A_COPY = 32


class Plan(NamedTuple):
    rows: int
    columns: int


@launch_rule("triton.moe_padded_copy")
def plan(is_turned: bool) -> Plan:
    return Plan(64, 64) if is_turned else Plan(16, 128)


@triton.jit(do_not_specialize=["height", "padded_height"])
def moe_padded_copy(
    source: tl.tensor,
    copy: tl.tensor,
    height: tl.tensor,
    padded_height: tl.tensor,
    matrix_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    PAIRED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (PADDED + COLUMNS - 1) // COLUMNS
    band, down = tl.program_id(0) // ACROSS, tl.cdiv(padded_height, ROWS)
    matrix = (band // down).to(tl.int64)
    rows = (band % down).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    read = columns // 2 + columns % 2 * (WIDTH // 2) if PAIRED else columns
    wait_for_inputs(USE_PDL)
    source += matrix * matrix_stride + rows * row_stride + read.to(tl.int64) * column_stride
    tile = tl.load(source, mask=(rows < height) & (columns < WIDTH), other=0.0)
    copy += (matrix * padded_height + rows) * PADDED + columns
    tl.store(copy, tile, mask=(rows < padded_height) & (columns < PADDED))


def _is_aligned(x: torch.Tensor) -> bool:
    steps = *x.stride()[:-1], x.shape[-1], x.data_ptr()
    return x.stride(-1) == 1 and all(step % ALIGNMENT == 0 for step in steps)


def padded_width(width: int) -> int:
    return ceil_div(width, ALIGNMENT) * ALIGNMENT


def padded(x: torch.Tensor, height: int | None = None, *, paired: bool = False) -> torch.Tensor:
    """A matrix or a stack in aligned rows, with zeros to its right, and below it down to `height`.

    With `paired`, the columns of its left and right halves alternate.
    """
    *stack, own_height, width = x.shape
    height = own_height if height is None else height
    if _is_aligned(x) and height == own_height and not paired:
        return x
    copy = new_output(x, (*stack, height, padded_width(width)))
    rows, columns = plan(x.stride(-1) != 1)
    launch(
        moe_padded_copy, math.prod(stack) * ceil_div(height, rows) * ceil_div(copy.shape[-1], columns),
        x, copy, own_height, height, x.stride(0) if stack else 0, *x.stride()[-2:],
        WIDTH=width, PADDED=copy.shape[-1], PAIRED=paired, ROWS=rows, COLUMNS=columns, **with_pdl(x.device),
    )  # fmt: skip
    return copy


def wants_turning(x: torch.Tensor, weight: torch.Tensor, typical_rows: int) -> bool:
    return typical_rows >= _ROWS_WORTH_A_COPY and operand_format(x, weight) == (4, "ieee")


def product_operands(
    x: torch.Tensor, weight: torch.Tensor, typical_rows: int, *, paired: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """The operands of `x @ weight.mT`, with x's rows in adjacent elements, and both copied if that pays.

    The weight may gain lines of zeros. With `paired`, if it is turned, the lines of its two halves alternate.
    """
    if typical_rows < _ROWS_WORTH_A_COPY:
        return with_adjacent_channels(x), weight
    is_turned, x = wants_turning(x, weight, typical_rows), padded(x)
    if is_turned:
        return x, padded(weight.mT, x.shape[-1], paired=paired).mT
    return x, weight if x.shape[-1] == weight.shape[-1] and _is_aligned(weight.mT) else padded(weight)
