"""gathered[i] = table[idx[i]], or zeros for -1. A bad index gives NaN, or the lowest integer.

A program takes a tile of output rows and columns, and moves it with no conversion. The table may have any strides,
because copying it would cost far more than the gather.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.rows.contract import GATHER_FAULT
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import fault_flag, launch
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, next_power_of_two


class Tile(NamedTuple):
    block_n: int
    block_m: int
    num_warps: int


def copy_tile(width: int, itemsize: int) -> Tile:
    tile = 8192 // itemsize
    # A block that divides the width leaves no lane idle.
    divisor = width & -width
    block_n = min(divisor if divisor * itemsize >= 512 else next_power_of_two(width), tile)
    return Tile(block_n, block_m=min(tile // block_n, 512), num_warps=4)


config = launch_rule("triton.gather")(copy_tile)


@triton.jit(do_not_specialize=["count", "table_rows", "idx_stride"])
def gather_kernel(
    table: tl.tensor,
    idx: tl.tensor,
    gathered: tl.tensor,
    fault: tl.tensor,
    # Not `int`, which Triton takes to mean 32 bits, and never a constant 1.
    count: tl.tensor,
    table_rows: tl.tensor,
    idx_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCKS_N: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    FAULT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) // BLOCKS_N).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = (tl.program_id(0) % BLOCKS_N).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    wait_for_inputs(USE_PDL)
    index = tl.load(idx + rows * idx_stride, mask=rows < count, other=-1).to(tl.int64)
    in_range = (index >= 0) & (index < table_rows)
    source = table + index[:, None] * row_stride + columns * column_stride
    is_bad = ~in_range & (index != -1)
    DTYPE: tl.constexpr = table.dtype.element_ty
    if DTYPE.is_floating():
        fill = tl.where(is_bad, float("nan"), 0.0)
    else:
        fill = tl.where(is_bad, DTYPE.get_int_min_value(), 0)
    values = tl.load(source, mask=in_range[:, None] & (columns < WIDTH), other=fill[:, None])
    tl.store(gathered + rows[:, None] * WIDTH + columns, values, mask=(rows < count)[:, None] & (columns < WIDTH))
    tl.store(fault + tl.zeros_like(rows), FAULT, mask=is_bad)


def gather_dense(table: torch.Tensor, idx: torch.Tensor) -> torch.Tensor:
    table_rows, width = table.shape
    gathered = new_output(table, (*idx.shape, width))
    block_n, block_m, num_warps = config(width, table.element_size())
    # Rows of no width still have their indices checked.
    blocks = max(ceil_div(width, block_n), 1)
    idx = idx.reshape(-1)
    launch(
        gather_kernel, ceil_div(idx.numel(), block_m) * blocks,
        table, idx, gathered, fault_flag(table), idx.numel(), table_rows, idx.stride(0), *table.stride(),
        WIDTH=width, BLOCKS_N=blocks, BLOCK_N=block_n, BLOCK_M=block_m, FAULT=GATHER_FAULT.code, num_warps=num_warps,
        **with_pdl(table.device),
    )  # fmt: skip
    return gathered
