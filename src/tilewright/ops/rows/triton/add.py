"""dst[row] += the sum of the source rows that name it, in float32 and rounded once.

A program takes a few sorted positions of `triton_segments.py` and a block of columns. Each row of dst has one head,
so it is read and written once, with no atomics. dst may have any strides.
"""

import torch
import triton
import triton.language as tl

from tilewright.ops._common.operands import refuse_float64
from tilewright.ops.rows.contract import require_own_memory
from tilewright.ops.rows.triton import few as triton_few
from tilewright.ops.rows.triton import narrow as triton_narrow
from tilewright.ops.rows.triton import scatter as triton_scatter
from tilewright.ops.rows.triton import segments as triton_segments
from tilewright.ops.rows.triton.segments import run_heads, run_sums, segments_of, tile_for, with_registers
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.numerics import store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div

plan = launch_rule("triton.scatter_add")(tile_for)


@triton.jit(do_not_specialize=["count"])
def add_runs_kernel(
    src: tl.tensor,
    keys: tl.tensor,
    spans: tl.tensor,
    order: tl.tensor,
    chunk_carries: tl.tensor,
    group_carries: tl.tensor,
    count: tl.tensor,
    dst: tl.tensor,
    WIDTH: tl.constexpr,
    SRC_STRIDE: tl.constexpr,
    CHUNK: tl.constexpr,
    UNROLL: tl.constexpr,
    DST_STRIDE: tl.constexpr,
    DST_STEP: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    positions = (tl.program_id(0) // BLOCKS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = (tl.program_id(0) % BLOCKS) * BLOCK + tl.arange(0, BLOCK)[None, :]
    wait_for_inputs(USE_PDL)
    rows, lengths, firsts = run_heads(keys, spans, order, count, positions)
    if tl.max(lengths) > 0:
        target = dst + rows * DST_STRIDE + columns.to(tl.int64) * DST_STEP
        owned = (lengths > 0) & (columns < WIDTH)
        # Asked for first, so that it is in flight together with the source.
        before = tl.load(target, mask=owned, other=0.0)
        sums = run_sums(src, order, chunk_carries, group_carries, positions, lengths, firsts, columns,
                        WIDTH, SRC_STRIDE, CHUNK, UNROLL)  # fmt: skip
        store_float(target, before.to(tl.float32) + sums, owned)


def scatter_add(
    src: torch.Tensor, idx: torch.Tensor, dst: torch.Tensor, row_map: torch.Tensor | None, atomic: bool
) -> None:
    refuse_float64("scatter_add_rows", src, dst)
    require_own_memory("scatter_add_rows", dst, src=src, idx=idx, row_map=row_map)
    atomic = atomic and triton_scatter.has_quick_atomics(dst)
    if triton_few.takes(idx, dst, beside_atomics=atomic):
        triton_few.scatter(src, idx, dst, row_map, add=True)
        return
    if atomic:
        triton_scatter.add_atomically(src, idx, dst, row_map)
        return
    if triton_narrow.takes(idx, dst):
        triton_narrow.scatter_add(src, idx, dst, row_map)
        return
    segments = segments_of(src, idx, dst.shape[0], row_map)
    block, rows, warps = plan(dst.shape[1])
    blocks = ceil_div(dst.shape[1], block)
    launch(
        add_runs_kernel, ceil_div(idx.numel(), rows) * blocks, *segments.arguments, dst,
        **segments.constants, DST_STRIDE=dst.stride(0), DST_STEP=dst.stride(1),
        BLOCKS=blocks, BLOCK=block, ROWS=rows, num_warps=warps, **with_pdl(dst.device),
        **with_registers(dst.device, triton_segments.plan(dst.shape[1]).registers),
    )  # fmt: skip
