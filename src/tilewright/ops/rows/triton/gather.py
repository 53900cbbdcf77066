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


class Plan(NamedTuple):
    block: int
    rows: int
    warps: int


def tile_for(width: int, itemsize: int) -> Plan:
    tile = 8192 // itemsize
    # A block that divides the width leaves no lane idle.
    divisor = width & -width
    block = min(divisor if divisor * itemsize >= 512 else next_power_of_two(width), tile)
    return Plan(block, rows=min(tile // block, 512), warps=4)


plan = launch_rule("triton.gather")(tile_for)


@triton.jit(do_not_specialize=["count", "table_rows", "idx_step"])
def gather_kernel(
    table: tl.tensor,
    idx: tl.tensor,
    gathered: tl.tensor,
    fault: tl.tensor,
    # Not `int`, which Triton takes to mean 32 bits, and never a constant 1.
    count: tl.tensor,
    table_rows: tl.tensor,
    idx_step: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    FAULT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) // BLOCKS).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = (tl.program_id(0) % BLOCKS).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    wait_for_inputs(USE_PDL)
    wanted = tl.load(idx + rows * idx_step, mask=rows < count, other=-1).to(tl.int64)
    present = (wanted >= 0) & (wanted < table_rows)
    source = table + wanted[:, None] * row_stride + columns * column_stride
    is_bad = ~present & (wanted != -1)
    DTYPE: tl.constexpr = table.dtype.element_ty
    if DTYPE.is_floating():
        fill = tl.where(is_bad, float("nan"), 0.0)
    else:
        fill = tl.where(is_bad, DTYPE.get_int_min_value(), 0)
    values = tl.load(source, mask=present[:, None] & (columns < WIDTH), other=fill[:, None])
    tl.store(gathered + rows[:, None] * WIDTH + columns, values, mask=(rows < count)[:, None] & (columns < WIDTH))
    tl.store(fault + tl.zeros_like(rows), FAULT, mask=is_bad)


def gather(table: torch.Tensor, idx: torch.Tensor) -> torch.Tensor:
    table_rows, width = table.shape
    gathered = new_output(table, (*idx.shape, width))
    block, rows, warps = plan(width, table.element_size())
    # Rows of no width still have their indices checked.
    blocks = max(ceil_div(width, block), 1)
    idx = idx.reshape(-1)
    launch(
        gather_kernel, ceil_div(idx.numel(), rows) * blocks,
        table, idx, gathered, fault_flag(table), idx.numel(), table_rows, idx.stride(0), *table.stride(),
        WIDTH=width, BLOCKS=blocks, BLOCK=block, ROWS=rows, FAULT=GATHER_FAULT.code, num_warps=warps,
        **with_pdl(table.device),
    )  # fmt: skip
    return gathered
