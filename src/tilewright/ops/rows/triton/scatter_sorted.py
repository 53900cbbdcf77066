"""dst[row] += the sum of the source rows that name it, after a sort: in float32, and rounded once.

Each row of dst belongs to one segment, so it is read and written once, with no atomics. dst may have any strides.
The general kernel walks a run of sorted positions with a running sum, and ends with the carries of `segments.py`.
It loads several rows at once whatever their segments, so memory stays busy however long those are.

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
from tilewright.ops.rows.triton.segments import add_carries, add_in_slices, segment_heads, segments_of
from tilewright.ops.rows.triton.sort import fits_merge_sort, merge_sort, prefetch_of
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp, next_power_of_two

# So many numbers fill the GPU even in long runs.
_LARGE = 1 << 25


class AddConfig(NamedTuple):
    block_n: int
    block_m: int  # runs
    num_warps: int
    unroll: int  # rows that are loaded at once
    run: int  # sorted positions, a power of two, and cut to a chunk


@launch_rule("triton.scatter_add")
def add_config(width: int, itemsize: int, is_large: bool) -> AddConfig:
    # Unaligned rows move one number at a time, and each takes a thread's register.
    tile, unroll = (512 // itemsize, 8) if width % 8 == 0 else (256, 2) if width > 256 else (64, 8)
    block_n = min(next_power_of_two(width), tile)
    return AddConfig(block_n, min(tile // block_n, 32), num_warps=1, unroll=unroll, run=32 if is_large else 8)


@triton.jit(do_not_specialize=["count", "run"])
def add_segments_kernel(
    src: tl.tensor,
    keys: tl.tensor,
    spans: tl.tensor,
    order: tl.tensor,
    chunk_carries: tl.tensor,
    group_carries: tl.tensor,
    count: tl.tensor,
    dst: tl.tensor,
    run: tl.tensor,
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
    first = ((tl.program_id(0) // BLOCKS_N).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]) * run
    columns = (tl.program_id(0) % BLOCKS_N) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    targets, in_columns = dst + columns.to(tl.int64) * DST_COLUMN_STRIDE, columns < WIDTH
    stop, chunk_end = tl.minimum(first + run, count), (first // CHUNK + 1) * CHUNK
    wait_for_inputs(USE_PDL)
    # A run takes the segments whose heads it has, as far as the end of its chunk. Carries have the rest.
    start = first + tl.maximum(-tl.load(spans + first, mask=first < count, other=0), 0)
    end = stop + tl.maximum(-tl.load(spans + stop, mask=stop < count, other=0), 0)
    last_target = targets + tl.load(keys + stop - 1).to(tl.int64) * DST_STRIDE
    lengths = (tl.minimum(end, chunk_end) - start).to(tl.int32)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for done in range(0, tl.max(lengths), UNROLL):
        places: tl.tuple = ()
        for step in tl.static_range(UNROLL):
            at, inside = start + done + step, done + step < lengths
            span, row = tl.load(spans + at, inside, 0), tl.load(keys + at, inside, 0).to(tl.int64)
            places += ((span, row, tl.load(order + at, inside, 0)),)
        loaded: tl.tuple = ()
        for step in tl.static_range(UNROLL):
            span, row, source = places[step]
            target, is_last = targets + row * DST_STRIDE, tl.abs(span) == 1
            values = tl.load(src + source * SRC_STRIDE + columns, (span != 0) & in_columns, 0.0)
            loaded += ((values, tl.load(target, is_last & in_columns), target, is_last),)
        for step in tl.static_range(UNROLL):
            values, old, target, is_last = loaded[step]
            acc += values.to(tl.float32)
            store_float(target, old.to(tl.float32) + acc, is_last & in_columns)
            acc = tl.where(is_last, 0.0, acc)
    is_open = (lengths > 0) & (end > chunk_end)
    if tl.max(is_open.to(tl.int32)) > 0:
        before, ends = load_float(last_target, is_open & in_columns), tl.where(is_open, end, first)
        acc = add_carries(acc, chunk_carries, group_carries, first, ends, columns, WIDTH, CHUNK, UNROLL)
        store_float(last_target, before + acc, is_open & in_columns)


def add_segments(src: torch.Tensor, idx: torch.Tensor, dst: torch.Tensor, row_map: torch.Tensor | None) -> None:
    arguments, constants = segments_of(src, idx, dst.shape[0], row_map)
    (_, width), count, itemsize = dst.shape, idx.numel(), max(src.element_size(), dst.element_size())
    block_n, block_m, num_warps, unroll, run = add_config(width, itemsize, count * width > _LARGE)
    blocks, run = ceil_div(width, block_n), min(run, constants["CHUNK"])
    launch(
        add_segments_kernel, ceil_div(count, block_m * run) * blocks, *arguments, dst, run,
        **constants | {"UNROLL": unroll}, DST_STRIDE=dst.stride(0), DST_COLUMN_STRIDE=dst.stride(1),
        BLOCKS_N=blocks, BLOCK_N=block_n, BLOCK_M=block_m, num_warps=num_warps, **with_pdl(dst.device),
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
    indices = indices_of(idx, rows, row_map)
    sorted_indices = merge_sort(indices, ADD_FAULT, prefetch_of(src, stride, dst), finds_starts=True)
    launch(
        add_narrow_kernel, ceil_div(count, tile.block_m), src, *sorted_indices, count, dst,
        WIDTH=width, SRC_STRIDE=stride, DST_STRIDE=dst.stride(0), DST_COLUMN_STRIDE=dst.stride(1), UNROLL=tile.unroll,
        MAX_SEGMENT=tile.max_segment, SLICE_N=tile.slice_n, SLICE_M=tile.slice_m,
        BLOCKS_N=ceil_div(width, tile.block_n), BLOCK_N=tile.block_n, BLOCK_M=tile.block_m, num_warps=tile.num_warps,
        **with_pdl(dst.device),
    )  # fmt: skip
