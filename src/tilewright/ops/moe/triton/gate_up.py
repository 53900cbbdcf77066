"""gate, up = gate_up[e] @ x[t];  gated[r] = activation(gate) * up, for the route (t, e) in row r

The product reads x through the routes, so the sorted copy of x is never made. A tile's columns alternate between
rows of gate and of up: one wide product then leaves each pair in one thread. gate and up are stored only for the
backward pass.
"""

import math

import torch
import triton
import triton.language as tl

from tilewright.ops.activation.triton.functions import activate
from tilewright.ops.moe.triton import config as triton_plans
from tilewright.ops.moe.triton.operands import product_operands, wants_turning
from tilewright.ops.moe.triton.tiles import Groups, find_tile, source_rows, tile_product
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.launch import launch, target_of
from tilewright.runtime.triton.numerics import store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div


@triton.jit
def moe_gate_up_product(
    x: tl.tensor,
    gate_up: tl.tensor,
    routes: tl.tensor,
    table: tl.tensor,
    gated: tl.tensor,
    halves: tl.tensor,
    x_stride: tl.tensor,
    expert_stride: tl.tensor,
    weight_stride: tl.tensor,
    weight_step: tl.tensor,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    LINES: tl.constexpr,  # of the weight, which may be padded
    TOP_K: tl.constexpr,
    ALTERNATING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    SHORT_ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    BAND: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    wait_for_inputs(USE_PDL)
    expert, first, end, column_tile = find_tile(table, (2 * INNER + COLUMNS - 1) // COLUMNS, BAND)
    if first == end or expert < 0:
        return
    paired = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    lines = paired if ALTERNATING else paired // 2 + paired % 2 * INNER
    weight_rows = gate_up + expert * expert_stride + lines.to(tl.int64) * weight_stride
    columns = column_tile * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)[None, :]
    for short in tl.static_range(2 if SHORT_ROWS else 1):
        if (end - first <= SHORT_ROWS) == (short == 1):
            rows = first.to(tl.int64) + tl.arange(0, SHORT_ROWS if short else ROWS)
            in_rows = rows < end
            tokens = source_rows(routes, rows, in_rows, TOP_K)
            total = tile_product(
                x + tokens * x_stride, in_rows, weight_rows, paired < LINES, weight_step, HIDDEN, STEP, PRECISION
            )
            gate, up = tl.split(tl.reshape(total, (total.shape[0], COLUMNS // 2, 2)))
            mask = in_rows[:, None] & (columns < INNER)
            if halves is not None:
                store_float(halves + rows[:, None] * (2 * INNER) + columns, gate, mask)
                store_float(halves + rows[:, None] * (2 * INNER) + INNER + columns, up, mask)
            store_float(gated + rows[:, None] * INNER + columns, activate(gate, ACTIVATION) * up, mask)


def gated_rows(
    x: torch.Tensor,
    gate_up: torch.Tensor,
    routes: torch.Tensor,
    groups: Groups,
    top_k: int,
    activation: str | None,
    halves: torch.Tensor | None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Also fills `halves`, if it is given, with gate beside up."""
    x, stacked = x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), gate_up.shape[1]
    # A turned copy is made in the order of a tile's columns, so that they are adjacent.
    alternating = wants_turning(x, gate_up, groups.typical_rows)
    x, gate_up = product_operands(x, gate_up, groups.typical_rows, paired=alternating)
    _, lines, hidden = gate_up.shape
    gated = new_output(x, (groups.row_count, stacked // 2)) if out is None else out
    itemsize, precision = triton_plans.operand_format(x, gate_up)
    tiling = triton_plans.gate_up(target_of(x.device), itemsize, groups.typical_rows, stacked, hidden)
    table = groups.table(tiling.rows)
    launch(
        moe_gate_up_product, len(table) * ceil_div(stacked, tiling.columns),
        x, gate_up, routes, table, gated, halves, x.stride(0), *gate_up.stride(),
        HIDDEN=hidden, INNER=stacked // 2, LINES=lines, TOP_K=top_k, ALTERNATING=alternating,
        ACTIVATION=activation, PRECISION=precision, **tiling.constants(), **with_pdl(x.device),
    )  # fmt: skip
    return gated
