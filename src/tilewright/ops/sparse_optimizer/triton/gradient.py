"""Writes a table's gradient as entries, and reads entries back as runs to merge. `contract` says what a blank one is.

Values move as integers: a skipped id's are never loaded, and no arithmetic can lose the sign of a zero.
"""

import torch
import triton
import triton.language as tl

from tilewright.errors import UnsupportedError
from tilewright.ops.rows.triton.gather import Plan, tile_for
from tilewright.ops.rows.triton.segments import Segments, segments_of
from tilewright.ops.sparse_optimizer.contract import ROW_FAULT
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import fault_flag, launch
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, next_power_of_two

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_PARTS, _IDS_AT_ONCE = 128, 512
_SIZES = ["count", "table_rows", "padding_idx", "id_step"]


entries_plan = launch_rule("triton.table_entries")(tile_for)


@launch_rule("triton.table_blanks")
def blanks_plan(width: int) -> Plan:
    block = min(next_power_of_two(width), 128)
    return Plan(block, rows=min(4096 // block, 256), warps=4)


@triton.jit
def _kept_ids(
    ids: tl.tensor,
    count: tl.tensor,
    table_rows: tl.tensor,
    padding_idx: tl.tensor,
    id_step: tl.tensor,
    positions: tl.tensor,
) -> tl.tensor:
    """-1 for an id that gets no gradient. The lookup has already flagged any that is out of range."""
    wanted = tl.load(ids + positions * id_step, mask=positions < count, other=-1).to(tl.int64)
    return tl.where((wanted >= 0) & (wanted < table_rows) & (wanted != padding_idx), wanted, -1)


@triton.jit(do_not_specialize=_SIZES)
def largest_ids_kernel(
    ids: tl.tensor,
    count: tl.tensor,
    table_rows: tl.tensor,
    padding_idx: tl.tensor,
    id_step: tl.tensor,
    largest: tl.tensor,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    best = tl.full((BLOCK,), -1, tl.int64)
    wait_for_inputs(USE_PDL)
    for block in range(tl.program_id(0), tl.cdiv(count, BLOCK), PARTS):
        positions = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        best = tl.maximum(best, _kept_ids(ids, count, table_rows, padding_idx, id_step, positions))
    tl.store(largest + tl.program_id(0), tl.max(best))


@triton.jit(do_not_specialize=[*_SIZES, "parts"])
def entries_kernel(
    ids: tl.tensor,
    count: tl.tensor,
    table_rows: tl.tensor,
    padding_idx: tl.tensor,
    id_step: tl.tensor,
    largest: tl.tensor,
    parts: tl.tensor,
    gradients: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    MINUS_ZERO: tl.constexpr,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    positions = (tl.program_id(0) // BLOCKS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = (tl.program_id(0) % BLOCKS).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    wait_for_inputs(USE_PDL)
    rows = _kept_ids(ids, count, table_rows, padding_idx, id_step, positions)
    source = gradients + positions * row_stride + columns * column_stride
    bits = tl.load(source, mask=(rows >= 0) & (columns < WIDTH), other=0)
    bits = tl.where(rows >= 0, tl.where(bits == MINUS_ZERO, 0, bits), MINUS_ZERO)
    tl.store(values + positions * WIDTH + columns, bits, mask=(positions < count) & (columns < WIDTH))
    if tl.program_id(0) % BLOCKS == 0:
        stand_in = tl.max(tl.load(largest + tl.arange(0, PARTS), mask=tl.arange(0, PARTS) < parts, other=-1))
        stand_in = tl.where(stand_in >= 0, stand_in, tl.maximum(padding_idx, 0))
        tl.store(indices + positions, tl.where(rows >= 0, rows, stand_in), mask=positions < count)


@triton.jit(do_not_specialize=["count", "id_step"])
def blanks_kernel(
    ids: tl.tensor,
    count: tl.tensor,
    id_step: tl.tensor,
    values: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    real_ids: tl.tensor,
    MINUS_ZERO: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The entries' rows, with -1 for each blank one. The first value clears most entries, so the rest go unread."""
    positions = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    wait_for_inputs(USE_PDL)
    rows = tl.load(ids + positions * id_step, mask=positions < count, other=0)
    is_blank = tl.load(values + positions * row_stride, mask=positions < count, other=0) == MINUS_ZERO
    if tl.max(is_blank.to(tl.int32)) > 0:
        differs = tl.zeros((ROWS, BLOCK), tl.int32)
        for start in range(0, WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)[None, :].to(tl.int64)
            source = values + positions * row_stride + columns * column_stride
            differs |= (tl.load(source, mask=is_blank & (columns < WIDTH), other=MINUS_ZERO) != MINUS_ZERO).to(tl.int32)
        is_blank = is_blank & (tl.max(differs, axis=1, keep_dims=True) == 0)
    # In a gradient -1 is a fault, so it must not pass for a skip.
    tl.store(real_ids + positions, tl.where(rows < 0, -2, tl.where(is_blank, -1, rows)), mask=positions < count)


def entries(
    ids: torch.Tensor, gradients: torch.Tensor, rows: int, padding_idx: int
) -> tuple[torch.Tensor, torch.Tensor]:
    # A bad id that the lookup has met by now is raised here, before an optimizer can step on its NaN.
    fault_flag(gradients)
    (count, width), pdl = gradients.shape, with_pdl(gradients.device)
    listed = ids, count, rows, padding_idx, ids.stride(0)
    parts = min(ceil_div(count, _IDS_AT_ONCE), _PARTS)
    largest = new_output(ids, (parts,), torch.int64)
    launch(largest_ids_kernel, parts, *listed, largest, PARTS=_PARTS, BLOCK=_IDS_AT_ONCE, **pdl)

    indices, values = new_output(ids, (count,), torch.int64), new_output(gradients, (count, width))
    tile, bits = entries_plan(width, gradients.element_size()), _as_bits(gradients)
    blocks = ceil_div(width, tile.block)
    launch(
        entries_kernel, ceil_div(count, tile.rows) * blocks,
        *listed, largest, parts, bits, *bits.stride(), indices, _as_bits(values),
        MINUS_ZERO=torch.iinfo(bits.dtype).min, PARTS=_PARTS, WIDTH=width,
        BLOCKS=blocks, BLOCK=tile.block, ROWS=tile.rows, num_warps=tile.warps, **pdl,
    )  # fmt: skip
    return indices, values


def runs_of(ids: torch.Tensor, values: torch.Tensor, rows: int) -> Segments:
    """The entries that are not blank, sorted by row."""
    if values.dtype == torch.float64:
        raise UnsupportedError("the Triton kernels take no float64 table; use float32, or keep the table on the CPU")
    (count, width), bits = values.shape, _as_bits(values)
    real_ids, tile = new_output(ids, (count,), torch.int64), blanks_plan(width)
    launch(
        blanks_kernel, ceil_div(count, tile.rows), ids, count, ids.stride(0), bits, *bits.stride(), real_ids,
        MINUS_ZERO=torch.iinfo(bits.dtype).min, WIDTH=width, BLOCK=tile.block, ROWS=tile.rows,
        num_warps=tile.warps, **with_pdl(values.device),
    )  # fmt: skip
    return segments_of(values, real_ids, rows, fault=ROW_FAULT)


def _as_bits(x: torch.Tensor) -> torch.Tensor:
    return x.view(_INTEGERS[x.element_size()])
