"""dst[idx[i]] = src[i], or += with atomics: the scatters that need no sort.

A program takes a tile of source rows and columns. A copy with duplicates first elects the last source of each row,
in a scratch word per row of dst. Only the words that are named are touched, so the scratch is never cleared.
The copy of narrow rows loads them ahead of its wait, so it must be launched straight after the election.
"""

import torch
import triton
import triton.language as tl

from tilewright.ops.rows.contract import ADD_FAULT, COPY_FAULT, require_own_memory
from tilewright.ops.rows.triton import few as triton_few
from tilewright.ops.rows.triton.gather import Plan, tile_for
from tilewright.ops.rows.triton.targets import SIZES, Indices, indices_of, target_rows
from tilewright.runtime.faults import Fault
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import launch, target_of
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import rounded
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp, next_power_of_two

_POSITIONS = 128
# Rows up to this size are loaded during the election, losers too: their bytes cost less than the wait.
_EARLY_BYTES = 512


@launch_rule("triton.scatter_copy")
def copy_plan(width: int, itemsize: int) -> Plan:
    tile = tile_for(width, itemsize)
    # Unaligned rows move one number at a time, and each takes a thread's register and an address.
    return tile._replace(rows=clamp(1024 // tile.block, 1, tile.rows)) if width * itemsize % 16 else tile


@launch_rule("triton.scatter_atomic")
def atomic_plan(width: int) -> Plan:
    """A tile's rows are compared pairwise, so they are few. Each thread gets at least a pair of numbers."""
    block = min(next_power_of_two(width), 128)
    return Plan(block, rows=min(2048 // block, 32), warps=2 if block > 2 else 1)


@triton.jit(do_not_specialize=SIZES)
def elect_kernel(
    idx: tl.tensor,
    row_map: tl.tensor,
    fault: tl.tensor,
    count: tl.tensor,
    entries: tl.tensor,
    table_rows: tl.tensor,
    idx_step: tl.tensor,
    map_step: tl.tensor,
    winners: tl.tensor,
    POSITIONS: tl.constexpr,
    FAULT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Leaves each row's last source in its word, whatever the word held.

    A source swaps itself in, and puts back what it displaced if that is a later source of the same row.
    """
    positions = tl.program_id(0).to(tl.int64) * POSITIONS + tl.arange(0, POSITIONS)
    wait_for_inputs(USE_PDL)
    following = tl.load(idx + (positions + 1) * idx_step, mask=positions + 1 < count, other=-1)
    rows = target_rows(idx, row_map, fault, count, entries, table_rows, idx_step, map_step, positions, FAULT)
    # Atomics on one word take turns. Padding names one row many times over, and only its last need stand.
    rows = tl.where(following == rows, -1, rows)
    # By way of an integer, or Triton 3.6 gives AMD a buffer exchange that it cannot assemble.
    words = (winners.to(tl.int64) + 4 * rows).to(winners.dtype)
    displaced = tl.atomic_xchg(words, positions.to(tl.int32), mask=rows >= 0, sem="relaxed")
    is_later = (rows >= 0) & (displaced > positions) & (displaced < count)
    is_later &= tl.load(idx + displaced.to(tl.int64) * idx_step, mask=is_later, other=-1) == rows
    tl.atomic_max(words, displaced, mask=is_later, sem="relaxed")


@triton.jit
def _with_hottest_merged(values: tl.tensor, rows: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Atomics on one address take turns, so the row that a tile names most often is summed first, and sent once."""
    ROWS: tl.constexpr = rows.shape[0]
    lanes = tl.arange(0, ROWS)[:, None]
    is_same = (rows == tl.reshape(rows, (1, ROWS))) & (rows >= 0)
    # A row's count, then its lane, then the row itself, in one word: a single maximum finds all three.
    counts = tl.sum(is_same.to(tl.int32), axis=1, keep_dims=True)
    best = tl.max(((counts * ROWS + lanes).to(tl.int64) << 48) + tl.maximum(rows, 0))
    values, is_sent = values.to(tl.float32), lanes >= 0
    if (best >> 48) >= 2 * ROWS:
        is_hot = rows == (best & ((1 << 48) - 1))
        values = tl.where(is_hot, tl.sum(tl.where(is_hot, values, 0.0), axis=0, keep_dims=True), values)
        is_sent = ~is_hot | (lanes == (best >> 48) % ROWS)
    return rounded(values, dtype), is_sent


@triton.jit(do_not_specialize=SIZES)
def scatter_kernel(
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
    winners: tl.tensor,
    ADD: tl.constexpr,
    EARLY: tl.constexpr,
    WIDTH: tl.constexpr,
    SRC_STRIDE: tl.constexpr,
    DST_STRIDE: tl.constexpr,
    DST_STEP: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    FAULT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    positions = (tl.program_id(0) // BLOCKS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = (tl.program_id(0) % BLOCKS) * BLOCK + tl.arange(0, BLOCK)[None, :]
    source = src + positions * SRC_STRIDE + columns
    if EARLY:
        # Only the election can still be running: it let this kernel start after its own wait, and writes `winners`.
        values = tl.load(source, mask=(positions < count) & (columns < WIDTH))
    else:
        wait_for_inputs(USE_PDL)
    rows = target_rows(idx, row_map, fault, count, entries, table_rows, idx_step, map_step, positions, FAULT)
    moves = rows >= 0
    if EARLY:
        wait_for_inputs(USE_PDL)
    if winners is not None:
        moves = tl.load(winners + rows, mask=moves, other=-1) == positions
    mask = moves & (columns < WIDTH)
    if not EARLY:
        values = tl.load(source, mask=mask)
    target = dst + rows * DST_STRIDE + columns.to(tl.int64) * DST_STEP
    if ADD:
        values, is_sent = _with_hottest_merged(values, rows, dst.dtype.element_ty)
        tl.atomic_add(target, values, mask=mask & is_sent, sem="relaxed")
    else:
        tl.store(target, values, mask=mask)


def has_quick_atomics(dst: torch.Tensor) -> bool:
    """An atomic on a lone 16-bit number is a compare-and-swap loop, as is any on bfloat16 before Hopper.

    On a hot row such loops take hundreds of times as long as a sort.
    """
    is_in_pairs = dst.stride(1) == 1 and dst.stride(0) % 2 == dst.shape[1] % 2 == dst.data_ptr() % 16 == 0
    if dst.element_size() == 2 and not is_in_pairs:
        return False
    target = target_of(dst.device)
    return dst.dtype != torch.bfloat16 or target.name.startswith("gfx") or target.capability >= 90


def add_atomically(src: torch.Tensor, idx: torch.Tensor, dst: torch.Tensor, row_map: torch.Tensor | None) -> None:
    tile = atomic_plan(dst.shape[1])
    _scatter(indices_of(idx, dst.shape[0], row_map), *as_rows(src), dst, None, tile, ADD_FAULT, add=True)


def scatter_copy(src: torch.Tensor, idx: torch.Tensor, dst: torch.Tensor, unique: bool) -> None:
    require_own_memory("scatter_copy_rows", dst, src=src, idx=idx)
    if not unique and triton_few.takes(idx, dst):
        triton_few.scatter(src, idx, dst, None, add=False)
        return
    # Any copy of src is made here, because nothing may run between the election and a kernel that loads early.
    indices, source, winners = indices_of(idx, dst.shape[0]), as_rows(src), None
    if not unique:
        winners = new_output(dst, (dst.shape[0],), torch.int32)
        launch(
            elect_kernel, ceil_div(indices.total, _POSITIONS), *indices, winners,
            POSITIONS=_POSITIONS, FAULT=COPY_FAULT.code, **with_pdl(dst.device),
        )  # fmt: skip
    _scatter(indices, *source, dst, winners, copy_plan(dst.shape[1], dst.element_size()), COPY_FAULT, add=False)


def _scatter(
    indices: Indices,
    src: torch.Tensor,
    stride: int,
    dst: torch.Tensor,
    winners: torch.Tensor | None,
    tile: Plan,
    fault: Fault,
    *,
    add: bool,
) -> None:
    # Rows of no width still have their indices checked.
    blocks = max(ceil_div(dst.shape[1], tile.block), 1)
    launch(
        scatter_kernel, ceil_div(indices.total, tile.rows) * blocks, *indices, src, dst, winners,
        ADD=add, EARLY=winners is not None and dst.shape[1] * dst.element_size() <= _EARLY_BYTES,
        WIDTH=dst.shape[1], SRC_STRIDE=stride, DST_STRIDE=dst.stride(0), DST_STEP=dst.stride(1),
        BLOCKS=blocks, BLOCK=tile.block, ROWS=tile.rows, FAULT=fault.code, num_warps=tile.warps, **with_pdl(dst.device),
    )  # fmt: skip
