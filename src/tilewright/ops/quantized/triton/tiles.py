"""y = epilogue(x · weightᵀ) on matrix units, for many rows of x, with one weight or with each row's expert's.

A program takes ROWS rows of x and COLUMNS lines of the weight. At each step it decodes four groups of each line,
rounds them to x's dtype, and multiplies. The weight is the left operand, which Hopper takes from registers. There,
four neighbouring threads hold pairs of columns in turn, so the step's columns are dealt in that order, in x too: each
thread then multiplies the group that it decoded. Any order gives the same sums.

A weight with too few lines to fill the GPU is split along its depth, and a second launch adds the splits in order.
Experts' rows come from the table of `moe/triton_tiles.py`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.moe.triton.tiles import Groups, banded, find_tile, source_rows
from tilewright.ops.quantized.triton.epilogue import Epilogue, finish, row_of
from tilewright.quant.triton.decode import SCALED_DOWN, layout_of, load_values
from tilewright.quant.weight import Rows
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import Target, launch, target_of
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import dot, dot_precision, load_float, rounded
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp, next_power_of_two

_BAND = tl.constexpr(8)
_STEP = tl.constexpr(128)
_SUMS_AT_ONCE = 512


class Plan(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    splits: int


@launch_rule("triton.quantized_tiles")
def plan(rows: int, lines: int, depth: int, itemsize: int, target: Target) -> Plan:
    """`rows` is a power of two."""
    if target.name == "interpreter":
        return Plan(64, 256, 4, 1, 1)
    if itemsize == 4:
        return Plan(16, 64, 4, 2, 1)
    height = clamp(rows, 16, 64)
    programs = ceil_div(rows, height) * ceil_div(lines, 64)
    splits = clamp(4 * target.num_sms // programs, 1, ceil_div(depth, 512))
    return Plan(height, 64, 4, 3 if target.capability else 2, splits)


@triton.jit
def _dealt_columns() -> tl.tensor:
    """The column of a step at each place of the product's depth."""
    places = tl.arange(0, _STEP)
    return tl.max_contiguous(tl.multiple_of((places >> 1 & 3) * 32 + (places >> 3) * 2 + (places & 1), 2), 2)


@triton.jit
def _dealt_weights(values: tl.tensor, WARPS: tl.constexpr) -> tl.tensor:
    """Puts the columns in the order of `_dealt_columns`, and undoes `_dealt_lines`. No value leaves its thread."""
    COLUMNS: tl.constexpr = values.shape[0] // 4
    values = tl.reshape(values, (COLUMNS // (16 * WARPS), 2, WARPS, 8, 4, 16, 2))
    return tl.reshape(tl.permute(values, (0, 2, 1, 3, 5, 4, 6)), (COLUMNS, _STEP))


@triton.jit
def _dealt_lines(COLUMNS: tl.constexpr, WARPS: tl.constexpr) -> tl.tensor:
    """The line of each of a tile's groups. A load gives each warp 8 lines in turn, but a product gives it 16."""
    places = tl.arange(0, 4 * COLUMNS) // 4
    return places // (16 * WARPS) * (16 * WARPS) + places // 8 % WARPS * 16 + places // (8 * WARPS) % 2 * 8 + places % 8


@triton.jit(do_not_specialize=["row_count", "splits", "share", "first"])
def quantized_tiles(
    x: tl.tensor,
    words: tl.tensor,
    table: tl.tensor,
    routes: tl.tensor,
    parts: tl.tensor,
    row_count: tl.tensor,
    x_stride: tl.tensor,
    splits: tl.tensor,
    share: tl.tensor,
    y: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    y_stride: tl.tensor,
    residual_stride: tl.tensor,
    first: tl.tensor,
    scale: float,
    LINES: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LAYOUT: tl.constexpr,
    TOP_K: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WARPS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    COLUMN_TILES: tl.constexpr = (LINES + COLUMNS - 1) // COLUMNS
    DEPTH: tl.constexpr = 32 * LAYOUT.groups
    wait_for_inputs(USE_PDL)
    if table is None:
        split = tl.program_id(0) % splits
        row_tile, column_tile = banded(tl.program_id(0) // splits, tl.cdiv(row_count, ROWS), COLUMN_TILES, _BAND)
        first_row, end_row, end_source = row_tile * ROWS, row_count, row_count
        first_step, end_step = split * share, tl.minimum(split * share + share, tl.cdiv(DEPTH, _STEP))
    else:
        expert, first_row, end_row, column_tile = find_tile(table, COLUMN_TILES, _BAND)
        if first_row == end_row:
            return
        # Rows that no expert owns get zeros.
        first_step, end_step = 0, tl.where(expert < 0, 0, share)
        end_source = tl.where(expert < 0, 0, end_row)
        words += expert * LINES * LAYOUT.row_words
    rows = first_row.to(tl.int64) + tl.arange(0, ROWS)
    in_rows = rows < end_row
    # A row past the end repeats the last, which spares the loop a mask.
    x_rows = x + source_rows(routes, tl.minimum(rows, end_row - 1), rows < end_source, TOP_K) * x_stride
    lines = tl.minimum(column_tile * COLUMNS + _dealt_lines(COLUMNS, WARPS), LINES - 1)
    weight_rows = words + row_of(lines, LINES, GATED).to(tl.int64) * LAYOUT.row_words

    # Where x's dtype has the range for lowered weights, raising the sums instead saves a multiply for each.
    RAISE_FIRST: tl.constexpr = SCALED_DOWN if x.dtype.element_ty == tl.float16 else 0
    sums = tl.zeros((COLUMNS, ROWS), tl.float32)
    for step in range(first_step, end_step):
        columns = step * _STEP + _dealt_columns()[None, :]
        if LAYOUT.groups % 4 == 0:
            inputs = tl.load(x_rows[:, None] + columns)
        else:
            inputs = tl.load(x_rows[:, None] + columns, mask=columns < DEPTH, other=0.0)
        weights = load_values(weight_rows, 4 * step + tl.arange(0, 4 * COLUMNS) % 4, LAYOUT) * 2.0**RAISE_FIRST
        weights = _dealt_weights(rounded(weights, inputs.dtype), WARPS)
        if inputs.dtype == tl.float32:
            # One long chain of float32 additions would lose digits. The multiply keeps Triton from making it.
            sums += dot(weights, tl.trans(inputs), None, PRECISION) * 2.0**SCALED_DOWN
        else:
            sums = dot(weights, tl.trans(inputs), sums, PRECISION)

    if x.dtype.element_ty == tl.bfloat16:
        sums *= 2.0**SCALED_DOWN
    sums, first_line = tl.trans(sums), column_tile * COLUMNS
    if parts is None:
        epilogue = y, y_stride, residual_stride, first, scale
        finish(sums, rows, in_rows, first_line, LINES, epilogue, bias, residual, LINES, GATED, ACTIVATION)
    else:
        stored = first_line + tl.arange(0, COLUMNS)[None, :]
        tl.store(parts + (rows[:, None] * splits + split) * LINES + stored, sums, in_rows[:, None] & (stored < LINES))


@triton.jit(do_not_specialize=["splits", "first"])
def quantized_sum(
    parts: tl.tensor,
    splits: tl.tensor,
    y: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    y_stride: tl.tensor,
    residual_stride: tl.tensor,
    first: tl.tensor,
    scale: float,
    LINES: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (LINES + BLOCK - 1) // BLOCK
    rows = tl.program_id(0) // BLOCKS + tl.zeros((1,), tl.int64)
    first_line = tl.program_id(0) % BLOCKS * BLOCK
    lines = first_line + tl.arange(0, BLOCK)[None, :]
    wait_for_inputs(USE_PDL)
    sums = tl.zeros((1, BLOCK), tl.float32)
    for split in tl.range(splits, loop_unroll_factor=4):
        sums += load_float(parts + (rows[:, None] * splits + split) * LINES + lines, lines < LINES)
    epilogue = y, y_stride, residual_stride, first, scale
    finish(sums, rows, rows >= 0, first_line, LINES, epilogue, bias, residual, LINES, GATED, ACTIVATION)


def multiply(
    x: torch.Tensor,
    weight: Rows,
    epilogue: Epilogue,
    groups: Groups | None = None,
    *,
    routes: torch.Tensor | None = None,
    top_k: int = 1,
) -> None:
    """With `groups`, the weight is a stack. With `routes` too, x has a row for each token."""
    depth, lines = x.shape[-1], len(weight.words) // (1 if groups is None else groups.num_experts)
    row_count = x.numel() // depth if groups is None else groups.row_count
    typical_rows = min(next_power_of_two(row_count), 4096) if groups is None else groups.typical_rows
    tiling = plan(typical_rows, len(weight.words), depth, x.element_size(), target_of(x.device))
    table = None if groups is None else groups.table(tiling.rows)
    row_tiles = ceil_div(row_count, tiling.rows) if table is None else len(table)
    steps = ceil_div(depth, _STEP.value)
    share = ceil_div(steps, tiling.splits if groups is None else 1)
    splits = ceil_div(steps, share)
    parts = None if splits == 1 else new_output(x, (row_count, splits, lines), torch.float32)
    x, x_stride = as_rows(x)
    arguments, constants = epilogue.arguments(), epilogue.constants(lines) | with_pdl(x.device)
    launch(
        quantized_tiles, row_tiles * ceil_div(lines, tiling.columns) * splits,
        x, weight.words, table, routes, parts, row_count, x_stride, splits, share, *arguments,
        **constants, LAYOUT=layout_of(weight.format, depth), TOP_K=top_k, PRECISION=dot_precision(x.dtype),
        ROWS=tiling.rows, COLUMNS=tiling.columns, WARPS=tiling.warps,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    if parts is not None:
        programs = row_count * ceil_div(lines, _SUMS_AT_ONCE)
        launch(quantized_sum, programs, parts, splits, *arguments, **constants, BLOCK=_SUMS_AT_ONCE)
