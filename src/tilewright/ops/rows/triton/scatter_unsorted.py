"""dst[idx[i]] = src[i], or += src[i], with no sort.

Few indices take one launch, in which each is compared with all the others. A program takes one source row and a block
of columns. Of the sources that name a row, the last is copied, or the first adds up all of them in order. It lists
them where a sort would put them, so that it can load several at a time. If they are many, the first few split the
columns among them.

With more, a program takes a tile of source rows and columns. An add uses atomics. A copy with duplicates first
resolves each row's last writer, in a scratch word for each row of dst. Only the words that are named are touched, so
the scratch is never cleared. The copy loads narrow rows before its PDL wait, so no launch may come between the two.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.rows.contract import ADD_FAULT, COPY_FAULT
from tilewright.ops.rows.triton.gather import Tile, copy_tile
from tilewright.ops.rows.triton.indices import INDEX_SIZES, Indices, indices_of, target_rows
from tilewright.ops.rows.triton.segments import add_in_slices, add_rows
from tilewright.runtime.faults import Fault
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import launch, target_of
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import load_float, rounded, store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp, next_power_of_two

_LAST_WRITER_BLOCK = 128
# Rows up to this size are all loaded while the last writers are resolved: their bytes cost less than the wait.
_EARLY_BYTES = 512


class FewConfig(NamedTuple):
    max_indices: int
    small_indices: int  # up to this many take a variant that compares fewer
    block_n: int
    unroll: int
    num_warps: int
    max_segment: int  # a row with more sources than this is summed in slices
    slice_n: int
    slice_m: int


@launch_rule("triton.scatter_few")
def few_config(width: int) -> FewConfig:
    block_n = min(next_power_of_two(width), 1024)
    if block_n > 256:
        return FewConfig(2048, 512, block_n, unroll=8, num_warps=4, max_segment=128, slice_n=32, slice_m=64)
    return FewConfig(2048, 512, block_n, unroll=16, num_warps=4, max_segment=64, slice_n=min(block_n, 8), slice_m=128)


@triton.jit(do_not_specialize=INDEX_SIZES)
def scatter_few_kernel(
    idx: tl.tensor,
    row_map: tl.tensor,
    fault: tl.tensor,
    count: tl.tensor,
    map_size: tl.tensor,
    table_rows: tl.tensor,
    idx_stride: tl.tensor,
    map_stride: tl.tensor,
    src: tl.tensor,
    dst: tl.tensor,
    order: tl.tensor,
    WIDTH: tl.constexpr,
    SRC_STRIDE: tl.constexpr,
    DST_STRIDE: tl.constexpr,
    DST_COLUMN_STRIDE: tl.constexpr,
    BLOCK_INDICES: tl.constexpr,
    UNROLL: tl.constexpr,
    MAX_SEGMENT: tl.constexpr,
    SLICE_N: tl.constexpr,
    SLICE_M: tl.constexpr,
    BLOCKS_N: tl.constexpr,
    BLOCK_N: tl.constexpr,
    FAULT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """With `order`, which is scratch, this adds. Without, it copies."""
    position, all_positions = (tl.program_id(0) // BLOCKS_N).to(tl.int64), tl.arange(0, BLOCK_INDICES).to(tl.int64)
    first_column = (tl.program_id(0) % BLOCKS_N) * BLOCK_N
    columns = first_column + tl.arange(0, BLOCK_N)[None, :]
    indices = idx, row_map, fault, count, map_size, table_rows, idx_stride, map_stride
    wait_for_inputs(USE_PDL)
    values = tl.load(src + position * SRC_STRIDE + columns, mask=columns < WIDTH)
    row, rows = target_rows(*indices, position, FAULT), target_rows(*indices, all_positions, FAULT)
    is_duplicate = (rows == row) & (all_positions != position)
    target = dst + row * DST_STRIDE + columns.to(tl.int64) * DST_COLUMN_STRIDE
    mask = (columns < WIDTH) & (row + tl.zeros_like(columns) >= 0)
    if order is not None:
        old, acc = load_float(target, mask), values.to(tl.float32)
        # An earlier duplicate counts for more than all later ones together.
        duplicates = tl.sum(tl.where(is_duplicate, tl.where(all_positions < position, BLOCK_INDICES, 1), 0))
        rank, length = duplicates // BLOCK_INDICES, duplicates // BLOCK_INDICES + duplicates % BLOCK_INDICES + 1
        if (row >= 0) & (rank < tl.where(length > MAX_SEGMENT, BLOCK_N // SLICE_N, 1)):
            start = 0
            if length > 1:
                # Programs that share a row all write the same list.
                start = tl.sum(((rows >= 0) & (rows < row)).to(tl.int32))
                tl.store(order + start + tl.cumsum((rows == row).to(tl.int32)) - 1, all_positions, mask=rows == row)
                tl.debug_barrier()
            if length > MAX_SEGMENT:
                end_column = tl.minimum(first_column + BLOCK_N, WIDTH)
                add_in_slices(src, order + start, length, dst + row * DST_STRIDE, first_column + rank * SLICE_N,
                              end_column, length, SRC_STRIDE, DST_COLUMN_STRIDE, SLICE_N, SLICE_M)  # fmt: skip
            else:
                if length > 1:
                    first = start + tl.zeros((1, 1), tl.int32)
                    acc = add_rows(acc, src, order, first + 1, first + length, columns, WIDTH, SRC_STRIDE, UNROLL)
                store_float(target, old + acc, mask)
    elif tl.max((is_duplicate & (all_positions > position)).to(tl.int32)) == 0:
        tl.store(target, values, mask=mask)


def is_few(idx: torch.Tensor, dst: torch.Tensor, *, beside_atomics: bool = False) -> bool:
    max_indices, small_indices, *_ = few_config(dst.shape[1])
    return 0 < idx.numel() <= (min(max_indices, small_indices) if beside_atomics else max_indices)


def scatter_few(
    src: torch.Tensor, idx: torch.Tensor, dst: torch.Tensor, row_map: torch.Tensor | None, *, add: bool
) -> None:
    (rows, width), (src, stride), count = dst.shape, as_rows(src), idx.numel()
    max_indices, small_indices, block_n, unroll, num_warps, max_segment, slice_n, slice_m = few_config(width)
    order = new_output(idx, (count,), torch.int64) if add else None
    # Rows of no width still have their indices checked.
    blocks = max(ceil_div(width, block_n), 1)
    launch(
        scatter_few_kernel, count * blocks, *indices_of(idx, rows, row_map), src, dst, order,
        WIDTH=width, SRC_STRIDE=stride, DST_STRIDE=dst.stride(0), DST_COLUMN_STRIDE=dst.stride(1),
        BLOCK_INDICES=small_indices if count <= small_indices else max_indices, UNROLL=unroll,
        MAX_SEGMENT=max_segment, SLICE_N=slice_n, SLICE_M=slice_m, BLOCKS_N=blocks, BLOCK_N=block_n,
        FAULT=(ADD_FAULT if add else COPY_FAULT).code, num_warps=num_warps, **with_pdl(dst.device),
    )  # fmt: skip


@launch_rule("triton.scatter_copy")
def copy_config(width: int, itemsize: int) -> Tile:
    tile = copy_tile(width, itemsize)
    # Unaligned rows move one number at a time, and each takes a thread's register and an address.
    return tile._replace(block_m=clamp(1024 // tile.block_n, 1, tile.block_m)) if width * itemsize % 16 else tile


@launch_rule("triton.scatter_atomic")
def atomic_config(width: int) -> Tile:
    """A tile's rows are compared pairwise, so they are few. Each thread gets at least a pair of numbers."""
    block_n = clamp(next_power_of_two(width), 2, 128)
    # In odd rows, each number takes a register and an address.
    numbers = 512 if width % 2 else 2048
    return Tile(block_n, block_m=min(numbers // block_n, 32), num_warps=2 if block_n > 2 else 1)


@triton.jit(do_not_specialize=INDEX_SIZES)
def last_writer_kernel(
    idx: tl.tensor,
    row_map: tl.tensor,
    fault: tl.tensor,
    count: tl.tensor,
    map_size: tl.tensor,
    table_rows: tl.tensor,
    idx_stride: tl.tensor,
    map_stride: tl.tensor,
    last_writers: tl.tensor,
    BLOCK: tl.constexpr,
    FAULT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Leaves each row's last source in its word, whatever the word held.

    A source swaps itself in, and puts back what it displaced if that is a later source of the same row.
    """
    positions = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(USE_PDL)
    next_index = tl.load(idx + (positions + 1) * idx_stride, mask=positions + 1 < count, other=-1)
    rows = target_rows(idx, row_map, fault, count, map_size, table_rows, idx_stride, map_stride, positions, FAULT)
    # Atomics on one word serialise. Padding names one row many times over, and only its last need be written.
    rows = tl.where(next_index == rows, -1, rows)
    # By way of an integer, or Triton 3.6 gives AMD a buffer exchange that it cannot assemble.
    words = (last_writers.to(tl.int64) + 4 * rows).to(last_writers.dtype)
    displaced = tl.atomic_xchg(words, positions.to(tl.int32), mask=rows >= 0, sem="relaxed")
    is_later = (rows >= 0) & (displaced > positions) & (displaced < count)
    is_later &= tl.load(idx + displaced.to(tl.int64) * idx_stride, mask=is_later, other=-1) == rows
    tl.atomic_max(words, displaced, mask=is_later, sem="relaxed")


@triton.jit
def _merge_hottest_row(values: tl.tensor, rows: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Atomics on one address serialise, so the row that a tile names most often is summed first, and sent once."""
    BLOCK_M: tl.constexpr = rows.shape[0]
    lanes = tl.arange(0, BLOCK_M)[:, None]
    is_same = (rows == tl.reshape(rows, (1, BLOCK_M))) & (rows >= 0)
    # A row's count, then its lane, then the row itself, in one word: a single maximum finds all three.
    counts = tl.sum(is_same.to(tl.int32), axis=1, keep_dims=True)
    best = tl.max(((counts * BLOCK_M + lanes).to(tl.int64) << 48) + tl.maximum(rows, 0))
    values, is_sent = values.to(tl.float32), lanes >= 0
    if (best >> 48) >= 2 * BLOCK_M:
        is_hot = rows == (best & ((1 << 48) - 1))
        values = tl.where(is_hot, tl.sum(tl.where(is_hot, values, 0.0), axis=0, keep_dims=True), values)
        is_sent = ~is_hot | (lanes == (best >> 48) % BLOCK_M)
    return rounded(values, dtype), is_sent


@triton.jit(do_not_specialize=INDEX_SIZES)
def scatter_kernel(
    idx: tl.tensor,
    row_map: tl.tensor,
    fault: tl.tensor,
    count: tl.tensor,
    map_size: tl.tensor,
    table_rows: tl.tensor,
    idx_stride: tl.tensor,
    map_stride: tl.tensor,
    src: tl.tensor,
    dst: tl.tensor,
    last_writers: tl.tensor,
    ADD: tl.constexpr,
    EARLY: tl.constexpr,
    WIDTH: tl.constexpr,
    SRC_STRIDE: tl.constexpr,
    DST_STRIDE: tl.constexpr,
    DST_COLUMN_STRIDE: tl.constexpr,
    BLOCKS_N: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    FAULT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    positions = (tl.program_id(0) // BLOCKS_N).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = (tl.program_id(0) % BLOCKS_N) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    source = src + positions * SRC_STRIDE + columns
    if EARLY:
        # Only last_writer_kernel can still be running: it waited for all else, and writes only `last_writers`.
        values = tl.load(source, mask=(positions < count) & (columns < WIDTH))
    else:
        wait_for_inputs(USE_PDL)
    rows = target_rows(idx, row_map, fault, count, map_size, table_rows, idx_stride, map_stride, positions, FAULT)
    moves = rows >= 0
    if EARLY:
        wait_for_inputs(USE_PDL)
    if last_writers is not None:
        moves = tl.load(last_writers + rows, mask=moves, other=-1) == positions
    mask = moves & (columns < WIDTH)
    target = dst + rows * DST_STRIDE + columns.to(tl.int64) * DST_COLUMN_STRIDE
    if not ADD:
        tl.store(target, values if EARLY else tl.load(source, mask=mask), mask=mask)
    elif WIDTH % 2 == 1 and dst.dtype.element_ty.primitive_bitwidth == 16:
        # Whole pairs are sent, and the neighbouring row's number gets -0, which changes none.
        is_own = (columns >= (rows & 1)) & (columns < WIDTH + (rows & 1))
        values = tl.load(source - (rows & 1), mask=moves & is_own)
        values, is_sent = _merge_hottest_row(values, rows, dst.dtype.element_ty)
        values = tl.where(is_own, values.to(tl.int16, bitcast=True), -0x8000).to(values.dtype, bitcast=True)
        pairs = dst + rows * WIDTH // 2 * 2 + columns
        tl.atomic_add(pairs, values, mask=moves & is_sent & (columns < WIDTH + 1), sem="relaxed")
    else:
        values, is_sent = _merge_hottest_row(tl.load(source, mask=mask), rows, dst.dtype.element_ty)
        tl.atomic_add(target, values, mask=mask & is_sent, sem="relaxed")


def has_native_atomics(dst: torch.Tensor) -> bool:
    """An atomic on a lone 16-bit number is a compare-and-swap loop, as is any on bfloat16 before Hopper.

    On a hot row such loops take hundreds of times as long as a sort.
    """
    (rows, width), (stride, column_stride) = dst.shape, dst.stride()
    # Rows of an odd width share pairs, so they must lie end to end.
    is_in_pairs = column_stride == 1 and (stride == width and rows % 2 == 0 if width % 2 else stride % 2 == 0)
    if dst.element_size() == 2 and not (is_in_pairs and dst.data_ptr() % 16 == 0):
        return False
    target = target_of(dst.device)
    return dst.dtype != torch.bfloat16 or target.name.startswith("gfx") or target.capability >= 90


def add_atomic(src: torch.Tensor, idx: torch.Tensor, dst: torch.Tensor, row_map: torch.Tensor | None) -> None:
    tile = atomic_config(dst.shape[1])
    _scatter(indices_of(idx, dst.shape[0], row_map), *as_rows(src), dst, None, tile, ADD_FAULT, add=True)


def copy_many(src: torch.Tensor, idx: torch.Tensor, dst: torch.Tensor, unique: bool) -> None:
    # Any copy of src is made here, because nothing may run between last_writer_kernel and a kernel that loads early.
    indices, source, last_writers = indices_of(idx, dst.shape[0]), as_rows(src), None
    if not unique:
        last_writers = new_output(dst, (dst.shape[0],), torch.int32)
        launch(
            last_writer_kernel, ceil_div(indices.total, _LAST_WRITER_BLOCK), *indices, last_writers,
            BLOCK=_LAST_WRITER_BLOCK, FAULT=COPY_FAULT.code, **with_pdl(dst.device),
        )  # fmt: skip
    _scatter(indices, *source, dst, last_writers, copy_config(dst.shape[1], dst.element_size()), COPY_FAULT, add=False)


def _scatter(
    indices: Indices,
    src: torch.Tensor,
    stride: int,
    dst: torch.Tensor,
    last_writers: torch.Tensor | None,
    tile: Tile,
    fault: Fault,
    *,
    add: bool,
) -> None:
    # Rows of no width still have their indices checked.
    blocks = max(ceil_div(dst.shape[1], tile.block_n), 1)
    launch(
        scatter_kernel, ceil_div(indices.total, tile.block_m) * blocks, *indices, src, dst, last_writers,
        ADD=add, EARLY=last_writers is not None and dst.shape[1] * dst.element_size() <= _EARLY_BYTES,
        WIDTH=dst.shape[1], SRC_STRIDE=stride, DST_STRIDE=dst.stride(0), DST_COLUMN_STRIDE=dst.stride(1),
        BLOCKS_N=blocks, BLOCK_N=tile.block_n, BLOCK_M=tile.block_m, FAULT=fault.code, num_warps=tile.num_warps,
        **with_pdl(dst.device),
    )  # fmt: skip
