"""y = epilogue(x · weightᵀ) on matrix units, for many rows of x, with one weight or with each row's expert's.

A program takes ROWS rows of x and COLUMNS lines of the weight. At each step it decodes a tile of the weight, rounds
it to x's dtype, and multiplies. The weight is the left operand, so that a low tile of x wastes little of Hopper's
instructions, whose left side is always 64 high. Experts' rows come from the table of `moe/triton_tiles.py`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.moe.triton_tiles import Groups, banded, find_tile, source_rows
from tilewright.ops.quantized.formats import GROUP
from tilewright.ops.quantized.triton_decode import layout_of, load_values
from tilewright.ops.quantized.triton_epilogue import Epilogue, finish, row_of
from tilewright.ops.quantized.weight import Rows
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import Target, launch, target_of
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import dot, dot_precision, rounded
from tilewright.spec import ceil_div, clamp, next_power_of_two

_BAND = tl.constexpr(8)


class Plan(NamedTuple):
    rows: int
    columns: int
    step: int
    warps: int
    stages: int
    left: bool = False


@launch_rule("triton.quantized_tiles")
def plan(rows: int, lines: int, itemsize: int, target: Target) -> Plan:
    """`rows` is a power of two."""
    if target.name == "interpreter":
        return Plan(32, 64, 256, 4, 1)
    if itemsize == 4:
        return Plan(32, 32, 64, 4, 2)
    if rows <= 32:
        return Plan(max(rows, 16), 32, 256 if target.is_hopper else 128, 4, 2)
    return Plan(min(rows, 128), 64, 64, 4, 3 if target.capability else 2)


@triton.jit(do_not_specialize=["row_count"])
def quantized_tiles(
    x: tl.tensor,
    words: tl.tensor,
    table: tl.tensor,
    routes: tl.tensor,
    row_count: tl.tensor,
    x_stride: tl.tensor,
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
    STEP: tl.constexpr,
    LEFT: tl.constexpr,
) -> None:
    COLUMN_TILES: tl.constexpr = (LINES + COLUMNS - 1) // COLUMNS
    DEPTH: tl.constexpr = 32 * LAYOUT.groups
    if table is None:
        row_tile, column_tile = banded(tl.program_id(0), tl.cdiv(row_count, ROWS), COLUMN_TILES, _BAND)
        first_row, end_row, depth = row_tile * ROWS, row_count, DEPTH
    else:
        expert, first_row, end_row, column_tile = find_tile(table, COLUMN_TILES, _BAND)
        if first_row == end_row:
            return
        # Rows that no expert owns get zeros.
        depth = tl.where(expert < 0, 0, DEPTH)
        end_source = tl.where(expert < 0, 0, end_row)
        words += expert * LINES * LAYOUT.row_words
    rows = first_row.to(tl.int64) + tl.arange(0, ROWS)
    in_rows = rows < end_row
    x_rows = x + source_rows(routes, rows, in_rows if table is None else rows < end_source, TOP_K) * x_stride
    lines = tl.minimum(column_tile * COLUMNS + tl.arange(0, COLUMNS), LINES - 1)
    weight_rows = words + row_of(lines, LINES, GATED).to(tl.int64) * LAYOUT.row_words

    sums = tl.zeros((COLUMNS, ROWS) if LEFT else (ROWS, COLUMNS), tl.float32)
    for start in range(0, depth, STEP):
        columns, mask = start + tl.arange(0, STEP)[None, :], in_rows[:, None]
        if DEPTH % STEP != 0:
            mask &= columns < DEPTH
        inputs = tl.load(x_rows[:, None] + columns, mask=mask, other=0.0)
        weights = load_values(weight_rows, start // 32 + tl.arange(0, STEP // 32), LAYOUT)
        if LEFT:
            sums = dot(rounded(weights, inputs.dtype), tl.trans(inputs), sums, PRECISION)
        else:
            sums = dot(inputs, tl.trans(rounded(weights, inputs.dtype)), sums, PRECISION)
    epilogue = y, y_stride, residual_stride, first, scale
    finish(
        tl.trans(sums) if LEFT else sums,
        rows,
        in_rows,
        column_tile * COLUMNS,
        LINES,
        epilogue,
        bias,
        residual,
        LINES,
        GATED,
        ACTIVATION,
    )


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
    typical_rows = clamp(next_power_of_two(row_count), 16, 1024) if groups is None else groups.typical_rows
    tiling = plan(typical_rows, len(weight.words), x.element_size(), target_of(x.device))
    table = None if groups is None else groups.table(tiling.rows)
    row_tiles = ceil_div(row_count, tiling.rows) if table is None else len(table)
    x, x_stride = as_rows(x)
    launch(
        quantized_tiles, row_tiles * ceil_div(lines, tiling.columns),
        x, weight.words, table, routes, row_count, x_stride, *epilogue.arguments(),
        **epilogue.constants(lines), LAYOUT=layout_of(weight.format, depth), TOP_K=top_k,
        PRECISION=dot_precision(x.dtype), ROWS=tiling.rows, LEFT=tiling.left, COLUMNS=tiling.columns,
        STEP=min(tiling.step, max(next_power_of_two(depth), GROUP)), num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
