"""dst[idx[i]] += src[i], or = src[i], in one launch: for so few indices that each can be compared with all others.

A program takes one source row and a block of columns. Of the sources that name a row, the first adds up all of them
in order, or the last is copied. So no sort is needed, and each row of dst is written once. The first lists the others
where a sort would put them, so that it can load several at a time. If they are many, the first few of them share
the columns out, as in `triton_slices.py`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.rows.contract import ADD_FAULT, COPY_FAULT
from tilewright.ops.rows.triton.segments import add_rows
from tilewright.ops.rows.triton.slices import add_slices
from tilewright.ops.rows.triton.targets import SIZES, indices_of, target_rows
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, next_power_of_two


class Plan(NamedTuple):
    most: int  # indices
    fewest: int  # up to this many take a variant that compares fewer
    block: int
    unroll: int
    warps: int
    longest: int  # a row with more sources than this is summed in slices
    slice: int
    depth: int


@launch_rule("triton.scatter_few")
def plan(width: int) -> Plan:
    block = min(next_power_of_two(width), 1024)
    if block > 256:
        return Plan(2048, 512, block, unroll=8, warps=4, longest=128, slice=32, depth=64)
    return Plan(2048, 512, block, unroll=16, warps=4, longest=64, slice=min(block, 8), depth=128)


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
    order: tl.tensor,
    WIDTH: tl.constexpr,
    SRC_STRIDE: tl.constexpr,
    DST_STRIDE: tl.constexpr,
    DST_STEP: tl.constexpr,
    SLOTS: tl.constexpr,
    UNROLL: tl.constexpr,
    LONGEST: tl.constexpr,
    SLICE: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    FAULT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """With `order`, which is scratch, this adds. Without, it copies."""
    position, everyone = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.arange(0, SLOTS).to(tl.int64)
    first_column = (tl.program_id(0) % BLOCKS) * BLOCK
    columns = first_column + tl.arange(0, BLOCK)[None, :]
    indices = idx, row_map, fault, count, entries, table_rows, idx_step, map_step
    wait_for_inputs(USE_PDL)
    values = tl.load(src + position * SRC_STRIDE + columns, mask=columns < WIDTH)
    row, rows = target_rows(*indices, position, FAULT), target_rows(*indices, everyone, FAULT)
    is_twin = (rows == row) & (everyone != position)
    target = dst + row * DST_STRIDE + columns.to(tl.int64) * DST_STEP
    mask = (columns < WIDTH) & (row + tl.zeros_like(columns) >= 0)
    if order is not None:
        before, total = load_float(target, mask), values.to(tl.float32)
        # An earlier twin counts for more than all later ones together.
        twins = tl.sum(tl.where(is_twin, tl.where(everyone < position, SLOTS, 1), 0))
        rank, length = twins // SLOTS, twins // SLOTS + twins % SLOTS + 1
        if (row >= 0) & (rank < tl.where(length > LONGEST, BLOCK // SLICE, 1)):
            start = 0
            if length > 1:
                # Programs that share a row all write the same list.
                start = tl.sum(((rows >= 0) & (rows < row)).to(tl.int32))
                tl.store(order + start + tl.cumsum((rows == row).to(tl.int32)) - 1, everyone, mask=rows == row)
                tl.debug_barrier()
            if length > LONGEST:
                end_column = tl.minimum(first_column + BLOCK, WIDTH)
                add_slices(src, order + start, length, dst + row * DST_STRIDE, first_column + rank * SLICE, end_column,
                           length, SRC_STRIDE, DST_STEP, SLICE, DEPTH)  # fmt: skip
            else:
                if length > 1:
                    first = start + tl.zeros((1, 1), tl.int32)
                    total = add_rows(total, src, order, first + 1, first + length, columns, WIDTH, SRC_STRIDE, UNROLL)
                store_float(target, before + total, mask)
    elif tl.max((is_twin & (everyone > position)).to(tl.int32)) == 0:
        tl.store(target, values, mask=mask)


def takes(idx: torch.Tensor, dst: torch.Tensor, *, beside_atomics: bool = False) -> bool:
    most, fewest, *_ = plan(dst.shape[1])
    return 0 < idx.numel() <= (min(most, fewest) if beside_atomics else most)


def scatter(
    src: torch.Tensor, idx: torch.Tensor, dst: torch.Tensor, row_map: torch.Tensor | None, *, add: bool
) -> None:
    (rows, width), (src, stride), count = dst.shape, as_rows(src), idx.numel()
    most, fewest, block, unroll, warps, longest, columns, depth = plan(width)
    order = new_output(idx, (count,), torch.int64) if add else None
    # Rows of no width still have their indices checked.
    blocks = max(ceil_div(width, block), 1)
    launch(
        scatter_few_kernel, count * blocks, *indices_of(idx, rows, row_map), src, dst, order,
        WIDTH=width, SRC_STRIDE=stride, DST_STRIDE=dst.stride(0), DST_STEP=dst.stride(1),
        SLOTS=fewest if count <= fewest else most, UNROLL=unroll, LONGEST=longest, SLICE=columns, DEPTH=depth,
        BLOCKS=blocks, BLOCK=block,
        FAULT=(ADD_FAULT if add else COPY_FAULT).code, num_warps=warps, **with_pdl(dst.device),
    )  # fmt: skip
