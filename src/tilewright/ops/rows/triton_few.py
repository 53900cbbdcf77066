"""dst[idx[i]] += src[i], or = src[i], in one launch: for so few indices that each can be compared with all others.

A program takes one source row and a block of columns. Of the sources that name a row, the first adds up all of them
in order, or the last is copied. So no sort is needed, and each row of dst is written once.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.rows.contract import ADD_FAULT, COPY_FAULT
from tilewright.ops.rows.triton_targets import SIZES, indices_of, target_rows
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.chaining import chained, wait_for_inputs
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.spec import ceil_div, next_power_of_two


class Plan(NamedTuple):
    most: int  # indices
    block: int
    step: int  # how many neighbouring sources are added at a time
    warps: int


@launch_rule("triton.scatter_few")
def plan(width: int) -> Plan:
    block = min(next_power_of_two(width), 1024)
    return Plan(most=512, block=block, step=8, warps=4)


@triton.jit(do_not_specialize=SIZES)
def scatter_few_kernel(
    idx: tl.tensor,
    row_map: tl.tensor,
    fault: tl.tensor,
    count: tl.tensor,
    entries: tl.tensor,
    table_rows: tl.tensor,
    idx_step: tl.tensor,
    map_step: tl.tensor,
    src: tl.tensor,
    dst: tl.tensor,
    ADD: tl.constexpr,
    WIDTH: tl.constexpr,
    SRC_STRIDE: tl.constexpr,
    DST_STRIDE: tl.constexpr,
    DST_STEP: tl.constexpr,
    MOST: tl.constexpr,
    STEP: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    FAULT: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    position, everyone = tl.program_id(0) // BLOCKS, tl.arange(0, MOST)
    columns = (tl.program_id(0) % BLOCKS) * BLOCK + tl.arange(0, BLOCK)
    indices = idx, row_map, fault, count, entries, table_rows, idx_step, map_step
    wait_for_inputs(CHAINED)
    values = tl.load(src + position.to(tl.int64) * SRC_STRIDE + columns, mask=columns < WIDTH)
    row = target_rows(*indices, position.to(tl.int64), FAULT)
    is_twin = (target_rows(*indices, everyone.to(tl.int64), FAULT) == row) & (everyone != position)
    target = dst + row * DST_STRIDE + columns.to(tl.int64) * DST_STEP
    mask = (columns < WIDTH) & (row + tl.zeros_like(columns) >= 0)
    if ADD:
        before, total = load_float(target, mask), values.to(tl.float32)
        twin = tl.min(tl.where(is_twin, everyone, MOST))
        if (row >= 0) & (twin > position):
            while twin < MOST:
                near = (twin + tl.arange(0, STEP)).to(tl.int64)[:, None]
                is_added = (target_rows(*indices, near, FAULT) == row) & (columns < WIDTH)[None, :]
                total += tl.sum(load_float(src + near * SRC_STRIDE + columns[None, :], is_added), axis=0)
                twin = tl.min(tl.where(is_twin & (everyone >= twin + STEP), everyone, MOST))
            store_float(target, before + total, mask)
    elif tl.max(tl.where(is_twin, everyone, -1)) < position:
        tl.store(target, values, mask=mask)


def takes(idx: torch.Tensor, dst: torch.Tensor) -> bool:
    return plan(dst.shape[1]).most >= idx.numel() > 0


def scatter(
    src: torch.Tensor, idx: torch.Tensor, dst: torch.Tensor, row_map: torch.Tensor | None, *, add: bool
) -> None:
    (rows, width), (src, stride) = dst.shape, as_rows(src)
    most, block, step, warps = plan(width)
    # Rows of no width still have their indices checked.
    blocks = max(ceil_div(width, block), 1)
    launch(
        scatter_few_kernel, idx.numel() * blocks, *indices_of(idx, rows, row_map), src, dst,
        ADD=add, WIDTH=width, SRC_STRIDE=stride, DST_STRIDE=dst.stride(0), DST_STEP=dst.stride(1),
        MOST=most, STEP=step, BLOCKS=blocks, BLOCK=block, FAULT=(ADD_FAULT if add else COPY_FAULT).code,
        num_warps=warps, **chained(dst.device),
    )  # fmt: skip
