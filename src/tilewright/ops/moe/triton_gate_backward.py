"""For the route (t, e) in row r, with weight w:  g = dy[t] @ down[e];  gated = activation(gate) * up

  dgate = scale * w * g * up * activation'(gate);  dup = scale * w * g * activation(gate);  dw = scale * g · gated

g is never stored, and the experts' outputs were never kept: dw comes from the narrow side of `down`, one share for
each tile of columns. The epilogue also stores scale * w * gated, whose product with dy is the gradient of `down`.
"""

import torch
import triton
import triton.language as tl

from tilewright.ops.activation.triton_functions import activate, slope
from tilewright.ops.moe import triton_plans
from tilewright.ops.moe.triton_tiles import Groups, find_tile, tile_product
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.launch import launch, target_of
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.spec import ceil_div


@triton.jit
def moe_gate_backward(
    dy: tl.tensor,
    down: tl.tensor,
    halves: tl.tensor,
    weights: tl.tensor,
    routes: tl.tensor,
    table: tl.tensor,
    dhalves: tl.tensor,
    weighted: tl.tensor,
    dweight_shares: tl.tensor,
    dy_stride: tl.tensor,
    expert_stride: tl.tensor,
    hidden_stride: tl.tensor,
    inner_stride: tl.tensor,
    scale: tl.tensor,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    TOP_K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    SHORT_ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    COLUMN_TILES: tl.constexpr = (INNER + COLUMNS - 1) // COLUMNS
    expert, first, end, column_tile = find_tile(table, COLUMN_TILES, BAND)
    if first == end or expert < 0:
        return
    columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    down_columns = down + expert * expert_stride + columns.to(tl.int64) * inner_stride
    for short in tl.static_range(2 if SHORT_ROWS else 1):
        if (end - first <= SHORT_ROWS) == (short == 1):
            rows = first.to(tl.int64) + tl.arange(0, SHORT_ROWS if short else ROWS)
            in_rows = rows < end
            route = tl.load(routes + rows, mask=in_rows, other=0).to(tl.int64)
            upstream = tile_product(
                dy + route // TOP_K * dy_stride, in_rows, down_columns, columns < INNER, hidden_stride,
                HIDDEN, STEP, PRECISION,
            )  # fmt: skip
            mask = in_rows[:, None] & (columns < INNER)[None, :]
            at_gate = rows[:, None] * (2 * INNER) + columns[None, :]
            gate, up = load_float(halves + at_gate, mask), load_float(halves + at_gate + INNER, mask)
            weight = scale * load_float(weights + route, in_rows)[:, None]
            opened = activate(gate, ACTIVATION)
            share = scale * tl.sum(upstream * opened * up, axis=1)
            tl.store(dweight_shares + route * COLUMN_TILES + column_tile, share, mask=in_rows)
            if weighted is not None:
                store_float(weighted + rows[:, None] * INNER + columns[None, :], weight * opened * up, mask)
            upstream *= weight
            store_float(dhalves + at_gate + INNER, upstream * opened, mask)
            store_float(dhalves + at_gate, upstream * up * slope(gate, ACTIVATION), mask)


def through_gate(
    dy: torch.Tensor,
    down: torch.Tensor,
    halves: torch.Tensor,
    weights: torch.Tensor,
    routes: torch.Tensor,
    groups: Groups,
    activation: str | None,
    scale: float,
    weighted: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the gradients of `halves` and of `weights`. Also fills `weighted`, if it is given."""
    _, hidden, inner = down.shape
    itemsize, precision = triton_plans.operand_format(dy, down)
    tiling = triton_plans.gate_backward(target_of(dy.device), itemsize, groups.typical_rows, inner, hidden)
    table, column_tiles = groups.table(tiling.rows), ceil_div(inner, tiling.columns)
    dhalves = new_output(halves, halves.shape)
    # No tile writes the shares of a dropped route.
    shares = new_output(dy, (*weights.shape, column_tiles), torch.float32).zero_()
    dy, dy_stride = as_rows(dy)
    launch(
        moe_gate_backward, len(table) * column_tiles,
        dy, down, halves, weights.contiguous(), routes, table, dhalves, weighted, shares,
        dy_stride, *down.stride(), scale,
        HIDDEN=hidden, INNER=inner, TOP_K=weights.shape[-1], ACTIVATION=activation, PRECISION=precision,
        **tiling.constants(),
    )  # fmt: skip
    return dhalves, shares.sum(-1).to(weights.dtype)
