"""pooled[b] = the sum of scales[i] * table[ids[i]], for i from bounds[b] to bounds[b + 1], in float32.

A program takes a block of one bag's columns, and loads several of its rows at a time. No row is written out.
"""

import torch
import triton
import triton.language as tl

from tilewright.ops._common.operands import refuse_float64
from tilewright.ops.rows.triton.gather import Tile
from tilewright.ops.sparse_optimizer.contract import BAG_FAULT
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import fault_flag, launch
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, next_power_of_two


@launch_rule("triton.table_bags")
def config(width: int) -> Tile:
    """One warp, so that the sum over a tile's rows needs no shared memory."""
    block_n = min(next_power_of_two(width), 256)
    return Tile(block_n, block_m=min(1024 // block_n, 32), num_warps=1)


@triton.jit(do_not_specialize=["count", "num_bags", "table_rows"])
def bags_kernel(
    table: tl.tensor,
    ids: tl.tensor,
    bounds: tl.tensor,
    scales: tl.tensor,
    pooled: tl.tensor,
    fault: tl.tensor,
    count: tl.tensor,
    num_bags: tl.tensor,
    table_rows: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCKS_N: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    FAULT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    bag = (tl.program_id(0) // BLOCKS_N).to(tl.int64)
    columns = (tl.program_id(0) % BLOCKS_N).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    wait_for_inputs(USE_PDL)
    start, end = tl.load(bounds + bag).to(tl.int64), tl.load(bounds + bag + 1).to(tl.int64)
    is_bad = (start < 0) | (end < start) | (end > count)
    is_bad |= ((bag == 0) & (start != 0)) | ((bag == num_bags - 1) & (end != count))
    length = tl.where(is_bad, 0, end - start).to(tl.int32)
    acc, strays = tl.zeros((BLOCK_M, BLOCK_N), tl.float32), tl.zeros((BLOCK_M, 1), tl.int32)
    for done in range(0, length, BLOCK_M):
        lanes = done + tl.arange(0, BLOCK_M)[:, None]
        index = tl.load(ids + start + lanes, mask=lanes < length, other=-1).to(tl.int64)
        in_range = (index >= 0) & (index < table_rows)
        strays |= (~in_range & (index != -1)).to(tl.int32)
        values = load_float(table + index * row_stride + columns * column_stride, in_range & (columns < WIDTH))
        if scales is not None:
            values *= load_float(scales + start + lanes, in_range)
        acc += values
    is_bad |= tl.max(strays) > 0
    total = tl.where(is_bad, float("nan"), tl.sum(acc, axis=0, keep_dims=True))
    store_float(pooled + bag * WIDTH + columns, total, columns < WIDTH)
    tl.store(fault, FAULT, mask=is_bad)


def bags(table: torch.Tensor, ids: torch.Tensor, bounds: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
    refuse_float64("table_bags", table)
    (rows, width), num_bags = table.shape, len(bounds) - 1
    pooled, tile = new_output(table, (num_bags, width)), config(width)
    blocks = ceil_div(width, tile.block_n)
    launch(
        bags_kernel, num_bags * blocks,
        table, ids.contiguous(), bounds.contiguous(), None if scales is None else scales.contiguous(), pooled,
        fault_flag(table), len(ids), num_bags, rows, *table.stride(),
        WIDTH=width, BLOCKS_N=blocks, BLOCK_N=tile.block_n, BLOCK_M=tile.block_m, FAULT=BAG_FAULT.code,
        num_warps=tile.num_warps, **with_pdl(table.device),
    )  # fmt: skip
    return pooled
