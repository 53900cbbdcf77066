"""Gets the grouped GEMMs' operands into the forms that Triton multiplies fast, by aligned copies.

Triton loads unaligned rows an element at a time, with no pipeline, so those are copied and padded with zeros. A float32
GEMM, which has no tensor cores, meets shared memory bank conflicts unless N is the weight's contiguous axis, so that
weight is transposed. A program copies one tile, so its loads and stores coalesce, whichever way the source lies.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.layout import with_adjacent_channels
from tilewright.runtime.triton.numerics import dot, dot_precision
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div

# What Triton must know a stride to be a multiple of.
ALIGNMENT = 16
# With fewer rows for each expert, copying the weights takes longer than reading them slowly.
_ROWS_WORTH_A_COPY = 32


def operand_format(a: torch.Tensor, b: torch.Tensor) -> tuple[int, str]:
    """The item size and the precision of `promoted_dot`."""
    dtype = a.dtype if a.dtype == b.dtype else torch.float32
    return dtype.itemsize, dot_precision(dtype)


@triton.jit
def promoted_dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Operands of two dtypes are multiplied as float32."""
    if a.dtype != b.dtype:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return dot(a, b, acc, PRECISION)


class CopyConfig(NamedTuple):
    block_rows: int
    block_columns: int


@launch_rule("triton.moe_padded_copy")
def copy_config(is_transposed: bool) -> CopyConfig:
    return CopyConfig(64, 64) if is_transposed else CopyConfig(16, 128)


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
    PADDED_WIDTH: tl.constexpr,
    INTERLEAVE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    COLUMN_TILES: tl.constexpr = (PADDED_WIDTH + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    row_tile, row_tiles = tl.program_id(0) // COLUMN_TILES, tl.cdiv(padded_height, BLOCK_ROWS)
    matrix = (row_tile // row_tiles).to(tl.int64)
    rows = (row_tile % row_tiles).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.program_id(0) % COLUMN_TILES * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    read = columns // 2 + columns % 2 * (WIDTH // 2) if INTERLEAVE else columns
    wait_for_inputs(USE_PDL)
    source += matrix * matrix_stride + rows * row_stride + read.to(tl.int64) * column_stride
    tile = tl.load(source, mask=(rows < height) & (columns < WIDTH), other=0.0)
    copy += (matrix * padded_height + rows) * PADDED_WIDTH + columns
    tl.store(copy, tile, mask=(rows < padded_height) & (columns < PADDED_WIDTH))


def _is_aligned(x: torch.Tensor) -> bool:
    steps = *x.stride()[:-1], x.shape[-1], x.data_ptr()
    return x.stride(-1) == 1 and all(step % ALIGNMENT == 0 for step in steps)


def padded(x: torch.Tensor, height: int | None = None, *, interleave: bool = False) -> torch.Tensor:
    """A matrix or a stack in aligned rows, with zeros to its right, and below it down to `height`.

    With `interleave`, the columns of its left and right halves alternate.
    """
    *stack, own_height, width = x.shape
    height = own_height if height is None else height
    if _is_aligned(x) and height == own_height and not interleave:
        return x
    padded_width = ceil_div(width, ALIGNMENT) * ALIGNMENT
    copy = new_output(x, (*stack, height, padded_width))
    block_rows, block_columns = copy_config(x.stride(-1) != 1)
    launch(
        moe_padded_copy, math.prod(stack) * ceil_div(height, block_rows) * ceil_div(padded_width, block_columns),
        x, copy, own_height, height, x.stride(0) if stack else 0, *x.stride()[-2:],
        WIDTH=width, PADDED_WIDTH=padded_width, INTERLEAVE=interleave,
        BLOCK_ROWS=block_rows, BLOCK_COLUMNS=block_columns, **with_pdl(x.device),
    )  # fmt: skip
    return copy


def wants_transposing(x: torch.Tensor, weight: torch.Tensor, typical_rows: int) -> bool:
    return typical_rows >= _ROWS_WORTH_A_COPY and operand_format(x, weight) == (4, "ieee")


def gemm_operands(
    x: torch.Tensor, weight: torch.Tensor, typical_rows: int, *, interleave: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """The operands of `x @ weight.mT`, with x's rows in adjacent elements, and both copied if that pays.

    The weight may gain rows of zeros. With `interleave`, if it is transposed, the rows of its two halves alternate.
    """
    if typical_rows < _ROWS_WORTH_A_COPY:
        return with_adjacent_channels(x), weight
    is_transposed, x = wants_transposing(x, weight, typical_rows), padded(x)
    if is_transposed:
        return x, padded(weight.mT, x.shape[-1], interleave=interleave).mT
    return x, weight if x.shape[-1] == weight.shape[-1] and _is_aligned(weight.mT) else padded(weight)
