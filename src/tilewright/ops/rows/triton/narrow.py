"""dst[row] += the sum of the source rows that name it, for narrow rows: one launch after the sort.

Such a call moves so few bytes that launches and instructions are its time. So there are no carries: a short run is
summed by its head, and a long one in slices, by the programs whose first positions lie in it. A row is cut into pieces
of BLOCK columns, so an odd width leaves few lanes idle, and a thread's loads share one address.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.rows.contract import ADD_FAULT
from tilewright.ops.rows.triton import merge as triton_merge
from tilewright.ops.rows.triton.ahead import ahead_of
from tilewright.ops.rows.triton.segments import run_heads
from tilewright.ops.rows.triton.slices import add_slices
from tilewright.ops.rows.triton.targets import indices_of
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp, next_power_of_two


class Plan(NamedTuple):
    most: int  # indices
    widest: int
    block: int
    rows: int
    warps: int
    unroll: int
    longest: int  # a longer run is summed in slices. At least `rows`, so that some program starts in it
    slice: int
    depth: int


@launch_rule("triton.scatter_narrow")
def plan(width: int) -> Plan:
    size = next_power_of_two(width)
    # Aligned rows load 16 bytes to a thread.
    block, tile = (min(size, 256), 1024) if width % 8 == 0 else (min(size, max(size // 8, 16)), 128)
    return Plan(32768, 512, block, clamp(tile // block, 1, 32), 4, unroll=2, longest=32, slice=min(block, 8), depth=256)


@triton.jit
def _pieces(
    rows: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, STEP: tl.constexpr, PIECES: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    pieces: tl.tuple = ()
    for piece in tl.static_range(PIECES):
        columns = piece * BLOCK + tl.arange(0, BLOCK)[None, :]
        pieces += (load_float(rows + columns.to(tl.int64) * STEP, live & (columns < WIDTH)),)
    return pieces


@triton.jit
def _added(left: tl.tuple, right: tl.tuple) -> tl.tuple:
    sums: tl.tuple = ()
    for piece in tl.static_range(len(left)):
        sums += (left[piece] + right[piece],)
    return sums


@triton.jit(do_not_specialize=["count"])
def add_narrow_kernel(
    src: tl.tensor,
    keys: tl.tensor,
    spans: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    count: tl.tensor,
    dst: tl.tensor,
    WIDTH: tl.constexpr,
    SRC_STRIDE: tl.constexpr,
    DST_STRIDE: tl.constexpr,
    DST_STEP: tl.constexpr,
    UNROLL: tl.constexpr,
    LONGEST: tl.constexpr,
    SLICE: tl.constexpr,
    DEPTH: tl.constexpr,
    PIECES: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    positions = tile * ROWS + tl.arange(0, ROWS)[:, None]
    wait_for_inputs(USE_PDL)
    rows, lengths, firsts = run_heads(keys, spans, order, count, positions)
    start, end = tl.load(starts + tile * ROWS), tile * ROWS + tl.abs(tl.load(spans + tile * ROWS))
    row = tl.load(keys + tile * ROWS).to(tl.int64)
    lengths = tl.where(lengths > LONGEST, 0, lengths)
    target = dst + rows * DST_STRIDE
    before = _pieces(target, lengths > 0, WIDTH, DST_STEP, PIECES, BLOCK)
    sums = _pieces(src + firsts * SRC_STRIDE, lengths > 0, WIDTH, 1, PIECES, BLOCK)
    for done in range(1, tl.max(lengths), UNROLL):
        batch: tl.tuple = ()
        for step in tl.static_range(UNROLL):
            live = done + step < lengths
            source = src + tl.load(order + positions + done + step, mask=live, other=0) * SRC_STRIDE
            batch += (_pieces(source, live, WIDTH, 1, PIECES, BLOCK),)
        for step in tl.static_range(UNROLL):
            sums = _added(sums, batch[step])
    sums = _added(before, sums)
    for piece in tl.static_range(PIECES):
        columns = piece * BLOCK + tl.arange(0, BLOCK)[None, :]
        store_float(target + columns.to(tl.int64) * DST_STEP, sums[piece], (lengths > 0) & (columns < WIDTH))
    if (row >= 0) & (end - start > LONGEST):
        first_tile = tl.cdiv(start, ROWS)
        add_slices(src, order + start, end - start, dst + row * DST_STRIDE, (tile - first_tile) * SLICE, WIDTH,
                   tl.cdiv(end, ROWS) - first_tile, SRC_STRIDE, DST_STEP, SLICE, DEPTH)  # fmt: skip


def takes(idx: torch.Tensor, dst: torch.Tensor) -> bool:
    (rows, width), count = dst.shape, idx.numel()
    return 0 < width <= plan(width).widest and count <= plan(width).most and triton_merge.takes(count, rows)


def scatter_add(src: torch.Tensor, idx: torch.Tensor, dst: torch.Tensor, row_map: torch.Tensor | None) -> None:
    (rows, width), (src, stride), count = dst.shape, as_rows(src), idx.numel()
    tile = plan(width)
    runs = triton_merge.sorted_runs(indices_of(idx, rows, row_map), ADD_FAULT, ahead_of(src, stride, dst))
    launch(
        add_narrow_kernel, ceil_div(count, tile.rows), src, *runs, count, dst,
        WIDTH=width, SRC_STRIDE=stride, DST_STRIDE=dst.stride(0), DST_STEP=dst.stride(1), UNROLL=tile.unroll,
        LONGEST=tile.longest, SLICE=tile.slice, DEPTH=tile.depth, PIECES=ceil_div(width, tile.block),
        BLOCK=tile.block, ROWS=tile.rows, num_warps=tile.warps, **with_pdl(dst.device),
    )  # fmt: skip
