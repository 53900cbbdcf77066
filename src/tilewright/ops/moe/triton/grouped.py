"""out[r] = x[r] @ weight[e].T, for the expert e that owns row r

A program takes one tile of one expert's rows, and one tile of columns. The weight may have any strides, so the
gradient of x is the same kernel on its transpose. x may hold a row for each token, and be gathered.
An expert's last tile is often nearly empty, and then runs at a lower height.
"""

import torch
import triton
import triton.language as tl

from tilewright.ops._common.operands import refuse_float64
from tilewright.ops.moe.triton import config as triton_plans
from tilewright.ops.moe.triton import few_rows as triton_few_rows
from tilewright.ops.moe.triton import streamed as triton_streamed
from tilewright.ops.moe.triton.operands import product_operands
from tilewright.ops.moe.triton.tiles import Groups, find_tile, source_rows, tile_product
from tilewright.ops.moe.triton.weight_gradient import weight_gradient
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.launch import launch, target_of
from tilewright.runtime.triton.numerics import store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div


@triton.jit
def moe_grouped_product(
    x: tl.tensor,
    weight: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    x_stride: tl.tensor,
    expert_stride: tl.tensor,
    weight_stride: tl.tensor,
    weight_step: tl.tensor,
    WIDTH: tl.constexpr,
    LINES: tl.constexpr,  # of the weight, which may be padded
    DEPTH: tl.constexpr,
    ZERO_UNOWNED: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    SHORT_ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    BAND: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    wait_for_inputs(USE_PDL)
    expert, first, end, column_tile = find_tile(table, (WIDTH + COLUMNS - 1) // COLUMNS, BAND)
    if first == end or (expert < 0 and not ZERO_UNOWNED):
        return
    columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    weight_rows = weight + expert * expert_stride + columns.to(tl.int64) * weight_stride
    in_columns = columns < WIDTH
    # A tile that no expert owns loads nothing.
    owned_end, owned_columns = tl.where(expert < 0, 0, end), columns < tl.where(expert < 0, 0, LINES)
    for short in tl.static_range(2 if SHORT_ROWS else 1):
        if (end - first <= SHORT_ROWS) == (short == 1):
            rows = first.to(tl.int64) + tl.arange(0, SHORT_ROWS if short else ROWS)
            in_rows, is_owned = rows < end, rows < owned_end
            x_rows = x + source_rows(tokens, rows, is_owned, 1) * x_stride
            total = tile_product(x_rows, is_owned, weight_rows, owned_columns, weight_step, DEPTH, STEP, PRECISION)
            store_float(out + rows[:, None] * WIDTH + columns[None, :], total, in_rows[:, None] & in_columns[None, :])


def multiply(
    x: torch.Tensor,
    weight: torch.Tensor,
    groups: Groups,
    rule: triton_plans.Rule,
    *,
    tokens: torch.Tensor | None = None,
    zero_unowned: bool = False,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Rows that no expert owns are left unwritten, unless `zero_unowned`."""
    width = weight.shape[1]
    out = new_output(x, (groups.row_count, width)) if out is None else out
    x, weight = product_operands(x, weight, groups.typical_rows)
    _, lines, depth = weight.shape
    if triton_streamed.suits(x, weight, out, groups):
        triton_streamed.multiply(x, weight, out, groups, tokens, zero_unowned)
        return out
    itemsize, precision = triton_plans.operand_format(x, weight)
    tiling = rule(target_of(x.device), itemsize, groups.typical_rows, width, depth)
    table = groups.table(tiling.rows)
    launch(
        moe_grouped_product, len(table) * ceil_div(width, tiling.columns),
        x, weight, tokens, out, table, x.stride(0), *weight.stride(),
        WIDTH=width, LINES=lines, DEPTH=depth, ZERO_UNOWNED=zero_unowned, PRECISION=precision,
        **tiling.constants(), **with_pdl(x.device),
    )  # fmt: skip
    return out


def forward(x: torch.Tensor, weight: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    refuse_float64("grouped_linear", x, weight)
    if triton_few_rows.suits(x, weight):
        return triton_few_rows.multiply(x, weight, offsets)
    return multiply(x, weight, Groups(offsets, len(x)), triton_plans.product, zero_unowned=True)


def backward(
    x: torch.Tensor, weight: torch.Tensor, offsets: torch.Tensor, dy: torch.Tensor, wants_x: bool, wants_weight: bool
) -> list[torch.Tensor]:
    """Returns the gradients that are wanted, in the order of the flags."""
    groups = Groups(offsets, len(x))
    gradients = [multiply(dy, weight.mT, groups, triton_plans.input_gradient, zero_unowned=True)] if wants_x else []
    if wants_weight:
        gradients.append(weight_gradient(dy, x, offsets, weight))
    return gradients
