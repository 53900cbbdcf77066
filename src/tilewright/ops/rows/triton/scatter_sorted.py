"""dst[row] += the sum of the source rows that name it, after a sort: in float32, and rounded once.

A program takes BLOCK_M sorted positions. Each row of dst belongs to one segment, so it is read and written once, with
no atomics. dst may have any strides. The general kernel is the segmented sum of `segments.py`.

Narrow rows move so few bytes that launches and instructions are their time, so their kernel has no carries. A short
segment is summed by its head, and a long one in slices, by the programs whose first positions lie in it. A thread
holds several blocks of a row, so an odd width leaves few lanes idle, and the loads share one address.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.rows.contract import ADD_FAULT
from tilewright.ops.rows.triton.indices import indices_of
from tilewright.ops.rows.triton.segments import (
    add_in_slices,
    segment_config,
    segment_heads,
    segment_sums,
    segment_tile,
    segments_of,
    with_max_registers,
)
from tilewright.ops.rows.triton.sort import fits_merge_sort, merge_sort, prefetch_of
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp, next_power_of_two

add_config = launch_rule("triton.scatter_add")(segment_tile)


@triton.jit(do_not_specialize=["count"])
def add_segments_kernel(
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
    DST_COLUMN_STRIDE: tl.constexpr,
    BLOCKS_N: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    positions = (tl.program_id(0) // BLOCKS_N).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = (tl.program_id(0) % BLOCKS_N) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    sources = src, order, chunk_carries, group_carries
    wait_for_inputs(USE_PDL)
    rows, lengths, first_src = segment_heads(keys, spans, order, count, positions)
    if tl.max(lengths) > 0:
        target = dst + rows * DST_STRIDE + columns.to(tl.int64) * DST_COLUMN_STRIDE
        mask = (lengths > 0) & (columns < WIDTH)
        # Loaded first, so that it is in flight together with the source.
        old = tl.load(target, mask=mask, other=0.0)
        acc = segment_sums(sources, positions, lengths, first_src, columns, WIDTH, SRC_STRIDE, CHUNK, UNROLL)
        store_float(target, old.to(tl.float32) + acc, mask)


def add_segments(src: torch.Tensor, idx: torch.Tensor, dst: torch.Tensor, row_map: torch.Tensor | None) -> None:
    segments = segments_of(src, idx, dst.shape[0], row_map)
    block_n, block_m, num_warps = add_config(dst.shape[1])
    blocks = ceil_div(dst.shape[1], block_n)
    launch(
        add_segments_kernel, ceil_div(idx.numel(), block_m) * blocks, *segments.arguments, dst,
        **segments.constants, DST_STRIDE=dst.stride(0), DST_COLUMN_STRIDE=dst.stride(1),
        BLOCKS_N=blocks, BLOCK_N=block_n, BLOCK_M=block_m, num_warps=num_warps, **with_pdl(dst.device),
        **with_max_registers(dst.device, segment_config(dst.shape[1]).max_registers),
    )  # fmt: skip


class NarrowConfig(NamedTuple):
    max_indices: int
    max_width: int
    block_n: int
    block_m: int
    num_warps: int
    unroll: int
    max_segment: int  # a longer segment is summed in slices. At least block_m, so that some program starts in it
    slice_n: int
    slice_m: int


@launch_rule("triton.scatter_narrow")
def narrow_config(width: int) -> NarrowConfig:
    size = next_power_of_two(width)
    # Aligned rows load 16 bytes to a thread.
    block_n, tile = (min(size, 256), 1024) if width % 8 == 0 else (min(size, max(size // 8, 16)), 128)
    return NarrowConfig(
        max_indices=32768,
        max_width=512,
        block_n=block_n,
        block_m=clamp(tile // block_n, 1, 32),
        num_warps=4,
        unroll=2,
        max_segment=32,
        slice_n=min(block_n, 8),
        slice_m=256,
    )


@triton.jit
def _load_blocks(
    rows: tl.tensor,
    mask: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    BLOCKS_N: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tuple:
    blocks: tl.tuple = ()
    for index in tl.static_range(BLOCKS_N):
        columns = index * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        blocks += (load_float(rows + columns.to(tl.int64) * COLUMN_STRIDE, mask & (columns < WIDTH)),)
    return blocks


@triton.jit
def _add_blocks(left: tl.tuple, right: tl.tuple) -> tl.tuple:
    acc: tl.tuple = ()
    for index in tl.static_range(len(left)):
        acc += (left[index] + right[index],)
    return acc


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
    DST_COLUMN_STRIDE: tl.constexpr,
    UNROLL: tl.constexpr,
    MAX_SEGMENT: tl.constexpr,
    SLICE_N: tl.constexpr,
    SLICE_M: tl.constexpr,
    BLOCKS_N: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    positions = tile * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    wait_for_inputs(USE_PDL)
    rows, lengths, first_src = segment_heads(keys, spans, order, count, positions)
    start, end = tl.load(starts + tile * BLOCK_M), tile * BLOCK_M + tl.abs(tl.load(spans + tile * BLOCK_M))
    row = tl.load(keys + tile * BLOCK_M).to(tl.int64)
    lengths = tl.where(lengths > MAX_SEGMENT, 0, lengths)
    target = dst + rows * DST_STRIDE
    old = _load_blocks(target, lengths > 0, WIDTH, DST_COLUMN_STRIDE, BLOCKS_N, BLOCK_N)
    acc = _load_blocks(src + first_src * SRC_STRIDE, lengths > 0, WIDTH, 1, BLOCKS_N, BLOCK_N)
    for done in range(1, tl.max(lengths), UNROLL):
        batch: tl.tuple = ()
        for step in tl.static_range(UNROLL):
            mask = done + step < lengths
            source = src + tl.load(order + positions + done + step, mask=mask, other=0) * SRC_STRIDE
            batch += (_load_blocks(source, mask, WIDTH, 1, BLOCKS_N, BLOCK_N),)
        for step in tl.static_range(UNROLL):
            acc = _add_blocks(acc, batch[step])
    acc = _add_blocks(old, acc)
    for index in tl.static_range(BLOCKS_N):
        columns = index * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        store_float(target + columns.to(tl.int64) * DST_COLUMN_STRIDE, acc[index], (lengths > 0) & (columns < WIDTH))
    if (row >= 0) & (end - start > MAX_SEGMENT):
        first_tile = tl.cdiv(start, BLOCK_M)
        add_in_slices(src, order + start, end - start, dst + row * DST_STRIDE, (tile - first_tile) * SLICE_N, WIDTH,
                      tl.cdiv(end, BLOCK_M) - first_tile, SRC_STRIDE, DST_COLUMN_STRIDE, SLICE_N, SLICE_M)  # fmt: skip


def is_narrow(idx: torch.Tensor, dst: torch.Tensor) -> bool:
    (rows, width), count = dst.shape, idx.numel()
    max_indices, max_width, *_ = narrow_config(width)
    return 0 < width <= max_width and count <= max_indices and fits_merge_sort(count, rows)


def add_narrow(src: torch.Tensor, idx: torch.Tensor, dst: torch.Tensor, row_map: torch.Tensor | None) -> None:
    (rows, width), (src, stride), count = dst.shape, as_rows(src), idx.numel()
    tile = narrow_config(width)
    sorted_indices = merge_sort(indices_of(idx, rows, row_map), ADD_FAULT, prefetch_of(src, stride, dst))
    launch(
        add_narrow_kernel, ceil_div(count, tile.block_m), src, *sorted_indices, count, dst,
        WIDTH=width, SRC_STRIDE=stride, DST_STRIDE=dst.stride(0), DST_COLUMN_STRIDE=dst.stride(1), UNROLL=tile.unroll,
        MAX_SEGMENT=tile.max_segment, SLICE_N=tile.slice_n, SLICE_M=tile.slice_m,
        BLOCKS_N=ceil_div(width, tile.block_n), BLOCK_N=tile.block_n, BLOCK_M=tile.block_m, num_warps=tile.num_warps,
        **with_pdl(dst.device),
    )  # fmt: skip
