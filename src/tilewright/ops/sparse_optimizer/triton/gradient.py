"""A table's gradient as entries: writes them, sorts them into segments, and takes their norm.

`contract.py` says what a blank entry is. Values move as integers, so a skipped id's are never loaded, and no
arithmetic can lose the sign of a zero. For the norm, a program sums the segments that start at a few sorted positions,
and writes only the sum of their squares.
"""

import torch
import triton
import triton.language as tl

from tilewright.errors import UnsupportedError
from tilewright.ops.rows.triton.gather import Tile, copy_tile
from tilewright.ops.rows.triton.segments import Segments, segment_heads, segment_sums, segment_tile, segments_of
from tilewright.ops.sparse_optimizer.contract import ROW_FAULT
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import launch, raise_faults
from tilewright.runtime.triton.numerics import load_float, rounded
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, next_power_of_two

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_MAX_SPLITS, _BLOCK_IDS = 128, 512
_ID_SIZES = ["count", "table_rows", "padding_idx", "id_stride"]


norm_config = launch_rule("triton.table_norm")(segment_tile)
entries_config = launch_rule("triton.table_entries")(copy_tile)


@launch_rule("triton.table_blanks")
def blanks_config(width: int) -> Tile:
    block_n = min(next_power_of_two(width), 128)
    return Tile(block_n, block_m=min(4096 // block_n, 256), num_warps=4)


@triton.jit
def _kept_ids(
    ids: tl.tensor,
    count: tl.tensor,
    table_rows: tl.tensor,
    padding_idx: tl.tensor,
    id_stride: tl.tensor,
    positions: tl.tensor,
) -> tl.tensor:
    """-1 for an id that gets no gradient. The lookup has already flagged any that is out of range."""
    index = tl.load(ids + positions * id_stride, mask=positions < count, other=-1).to(tl.int64)
    return tl.where((index >= 0) & (index < table_rows) & (index != padding_idx), index, -1)


@triton.jit(do_not_specialize=_ID_SIZES)
def max_id_kernel(
    ids: tl.tensor,
    count: tl.tensor,
    table_rows: tl.tensor,
    padding_idx: tl.tensor,
    id_stride: tl.tensor,
    max_ids: tl.tensor,
    MAX_SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    best = tl.full((BLOCK,), -1, tl.int64)
    wait_for_inputs(USE_PDL)
    for block in range(tl.program_id(0), tl.cdiv(count, BLOCK), MAX_SPLITS):
        positions = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        best = tl.maximum(best, _kept_ids(ids, count, table_rows, padding_idx, id_stride, positions))
    tl.store(max_ids + tl.program_id(0), tl.max(best))


@triton.jit(do_not_specialize=[*_ID_SIZES, "num_splits", "gradient_rows"])
def entries_kernel(
    ids: tl.tensor,
    count: tl.tensor,
    table_rows: tl.tensor,
    padding_idx: tl.tensor,
    id_stride: tl.tensor,
    max_ids: tl.tensor,
    num_splits: tl.tensor,
    bags: tl.tensor,
    scales: tl.tensor,
    gradients: tl.tensor,
    gradient_rows: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    MINUS_ZERO: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCKS_N: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    positions = (tl.program_id(0) // BLOCKS_N).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = (tl.program_id(0) % BLOCKS_N).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    wait_for_inputs(USE_PDL)
    rows = _kept_ids(ids, count, table_rows, padding_idx, id_stride, positions)
    source_rows, is_read = positions, rows >= 0
    if bags is not None:
        source_rows = tl.load(bags + positions, mask=positions < count, other=0).to(tl.int64)
        is_read &= (source_rows >= 0) & (source_rows < gradient_rows)
    bits = tl.load(gradients + source_rows * row_stride + columns * column_stride, is_read & (columns < WIDTH), other=0)
    if scales is not None:
        scaled = bits.to(tl.float32) * load_float(scales + positions, positions < count)
        bits = rounded(scaled, gradients.dtype.element_ty).to(values.dtype.element_ty, bitcast=True)
    bits = tl.where(rows >= 0, tl.where(bits == MINUS_ZERO, 0, bits), MINUS_ZERO)
    tl.store(values + positions * WIDTH + columns, bits, mask=(positions < count) & (columns < WIDTH))
    if tl.program_id(0) % BLOCKS_N == 0:
        splits = tl.arange(0, MAX_SPLITS)
        placeholder = tl.max(tl.load(max_ids + splits, mask=splits < num_splits, other=-1))
        placeholder = tl.where(placeholder >= 0, placeholder, tl.maximum(padding_idx, 0))
        tl.store(indices + positions, tl.where(rows >= 0, rows, placeholder), mask=positions < count)


@triton.jit(do_not_specialize=["count", "id_stride"])
def blanks_kernel(
    ids: tl.tensor,
    count: tl.tensor,
    id_stride: tl.tensor,
    values: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    real_ids: tl.tensor,
    MINUS_ZERO: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The entries' rows, with -1 for each blank one. The first value clears most entries, so the rest go unread."""
    positions = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    wait_for_inputs(USE_PDL)
    rows = tl.load(ids + positions * id_stride, mask=positions < count, other=0)
    is_blank = tl.load(values + positions * row_stride, mask=positions < count, other=0) == MINUS_ZERO
    if tl.max(is_blank.to(tl.int32)) > 0:
        differs = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
        for start in range(0, WIDTH, BLOCK_N):
            columns = start + tl.arange(0, BLOCK_N)[None, :].to(tl.int64)
            source = values + positions * row_stride + columns * column_stride
            differs |= (tl.load(source, mask=is_blank & (columns < WIDTH), other=MINUS_ZERO) != MINUS_ZERO).to(tl.int32)
        is_blank = is_blank & (tl.max(differs, axis=1, keep_dims=True) == 0)
    # In a gradient -1 is a fault, so it must not pass for a skip.
    tl.store(real_ids + positions, tl.where(rows < 0, -2, tl.where(is_blank, -1, rows)), mask=positions < count)


def entries(
    ids: torch.Tensor,
    gradients: torch.Tensor,
    rows: int,
    padding_idx: int,
    bags: torch.Tensor | None,
    scales: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    # A bad id that the lookup has met by now is raised here, before an optimizer can step on its NaN.
    raise_faults(gradients)
    count, width, pdl = len(ids), gradients.shape[1], with_pdl(gradients.device)
    id_arguments = ids, count, rows, padding_idx, ids.stride(0)
    num_splits = min(ceil_div(count, _BLOCK_IDS), _MAX_SPLITS)
    max_ids = new_output(ids, (num_splits,), torch.int64)
    launch(max_id_kernel, num_splits, *id_arguments, max_ids, MAX_SPLITS=_MAX_SPLITS, BLOCK=_BLOCK_IDS, **pdl)

    indices, values = new_output(ids, (count,), torch.int64), new_output(gradients, (count, width))
    tile, bits = entries_config(width, gradients.element_size()), _as_bits(values)
    source = _as_bits(gradients) if scales is None else gradients
    bags, scales = (None if x is None else x.contiguous() for x in (bags, scales))
    blocks = ceil_div(width, tile.block_n)
    launch(
        entries_kernel, ceil_div(count, tile.block_m) * blocks,
        *id_arguments, max_ids, num_splits, bags, scales, source, len(source), *source.stride(), indices, bits,
        MINUS_ZERO=torch.iinfo(bits.dtype).min, MAX_SPLITS=_MAX_SPLITS, WIDTH=width,
        BLOCKS_N=blocks, BLOCK_N=tile.block_n, BLOCK_M=tile.block_m, num_warps=tile.num_warps, **pdl,
    )  # fmt: skip
    return indices, values


def entry_segments(ids: torch.Tensor, values: torch.Tensor, rows: int) -> Segments:
    """The entries that are not blank, sorted by row."""
    if values.dtype == torch.float64:
        raise UnsupportedError("the Triton kernels take no float64 table; use float32, or keep the table on the CPU")
    (count, width), bits = values.shape, _as_bits(values)
    real_ids, tile = new_output(ids, (count,), torch.int64), blanks_config(width)
    launch(
        blanks_kernel, ceil_div(count, tile.block_m), ids, count, ids.stride(0), bits, *bits.stride(), real_ids,
        MINUS_ZERO=torch.iinfo(bits.dtype).min, WIDTH=width, BLOCK_N=tile.block_n, BLOCK_M=tile.block_m,
        num_warps=tile.num_warps, **with_pdl(values.device),
    )  # fmt: skip
    return segments_of(values, real_ids, rows, fault=ROW_FAULT)


def _as_bits(x: torch.Tensor) -> torch.Tensor:
    return x.view(_INTEGERS[x.element_size()])


@triton.jit(do_not_specialize=["count", "id_stride", "table_rows"])
def squared_norm_kernel(
    src: tl.tensor,
    keys: tl.tensor,
    spans: tl.tensor,
    order: tl.tensor,
    chunk_carries: tl.tensor,
    group_carries: tl.tensor,
    count: tl.tensor,
    squares: tl.tensor,
    ids: tl.tensor,
    id_stride: tl.tensor,
    table_rows: tl.tensor,
    WIDTH: tl.constexpr,
    SRC_STRIDE: tl.constexpr,
    CHUNK: tl.constexpr,
    UNROLL: tl.constexpr,
    BLOCKS_N: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    positions = (tl.program_id(0) // BLOCKS_N).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = (tl.program_id(0) % BLOCKS_N) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    sources = src, order, chunk_carries, group_carries
    wait_for_inputs(USE_PDL)
    # The sort has dropped any entry that is out of range, and without it the norm would look plausible.
    rows = tl.load(ids + positions * id_stride, mask=positions < count, other=0)
    is_bad = (positions < count) & ((rows < 0) | (rows >= table_rows))
    _, lengths, first_src = segment_heads(keys, spans, order, count, positions)
    acc = segment_sums(sources, positions, lengths, first_src, columns, WIDTH, SRC_STRIDE, CHUNK, UNROLL)
    acc = tl.where(is_bad, float("nan"), acc)
    tl.store(squares + tl.program_id(0), tl.sum(acc * acc))


def squared_norm(ids: torch.Tensor, values: torch.Tensor, rows: int) -> torch.Tensor:
    (count, width), segments = values.shape, entry_segments(ids, values, rows)
    tile = norm_config(width)
    blocks = ceil_div(width, tile.block_n)
    squares = new_output(values, (ceil_div(count, tile.block_m) * blocks,), torch.float32)
    launch(
        squared_norm_kernel, len(squares), *segments.arguments, squares, ids, ids.stride(0), rows, **segments.constants,
        BLOCKS_N=blocks, BLOCK_N=tile.block_n, BLOCK_M=tile.block_m, num_warps=tile.num_warps,
        **with_pdl(values.device),
    )  # fmt: skip
    return squares.sum()
