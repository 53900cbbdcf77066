"""dweight[e] = Σ dy[r].T @ x[r], over the rows r of expert e

A program owns a strip of TILES tiles of one expert's gradient, and for each walks all that expert's rows in order, so
there are no atomics, and an expert with no rows gets zeros. An expert has few rows, so the tiles share one loop, and
the next one's loads are in flight while this one is stored. Either operand may hold a row for each token, and be read
through the routes, which are fetched a step early.
The forward pass has reported bad offsets; here they are only kept in range.
"""

import torch
import triton
import triton.language as tl

from tilewright.ops.moe import triton_plans
from tilewright.ops.moe.triton_tiles import Groups, add_product
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.launch import launch, target_of
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import store_float
from tilewright.spec import ceil_div


@triton.jit
def _routes_at(routes: tl.tensor, rows: tl.tensor, end: tl.tensor) -> tl.tensor:
    return rows if routes is None else tl.load(routes + rows, mask=rows < end, other=0)


@triton.jit(do_not_specialize=["row_count"])
def moe_weight_gradient(
    dy: tl.tensor,
    x: tl.tensor,
    dy_routes: tl.tensor,
    x_routes: tl.tensor,
    offsets: tl.tensor,
    dweight: tl.tensor,
    row_count: tl.tensor,
    dy_stride: tl.tensor,
    x_stride: tl.tensor,
    OUTS: tl.constexpr,
    INS: tl.constexpr,
    TOP_K: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    STRIPS: tl.constexpr = (OUTS + TILES * ROWS - 1) // (TILES * ROWS)
    IN_TILES: tl.constexpr = (INS + COLUMNS - 1) // COLUMNS
    expert = tl.program_id(0) // (STRIPS * IN_TILES)
    first_out = tl.program_id(0) // IN_TILES % STRIPS * (TILES * ROWS)
    ins = tl.program_id(0) % IN_TILES * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    first = tl.minimum(tl.maximum(tl.load(offsets + expert), 0), row_count).to(tl.int32)
    end = tl.minimum(tl.maximum(tl.load(offsets + expert + 1), 0), row_count).to(tl.int32)
    steps = tl.maximum(tl.cdiv(end - first, STEP), 1)
    dweight += expert.to(tl.int64) * OUTS * INS

    start, lanes = first, tl.arange(0, STEP)
    dy_next = _routes_at(dy_routes, first + lanes, end)
    x_next = _routes_at(x_routes, first + lanes, end)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for _ in range(steps * tl.minimum(tl.cdiv(OUTS - first_out, ROWS), TILES)):
        in_rows = start + lanes < end
        outs = tl.multiple_of(first_out, ROWS) + tl.arange(0, ROWS)[:, None]
        dy_rows = dy + (start + lanes if dy_routes is None else dy_next // TOP_K).to(tl.int64) * dy_stride
        x_rows = x + (start + lanes if x_routes is None else x_next // TOP_K).to(tl.int64) * x_stride
        a = tl.load(dy_rows[None, :] + outs, mask=in_rows[None, :] & (outs < OUTS), other=0.0)
        b = tl.load(x_rows[:, None] + ins, mask=in_rows[:, None] & (ins < INS), other=0.0)
        is_last = start + STEP >= end
        start = tl.where(is_last, first, start + STEP)
        first_out += tl.where(is_last, ROWS, 0)
        dy_next = _routes_at(dy_routes, start + lanes, end)
        x_next = _routes_at(x_routes, start + lanes, end)
        total = add_product(a, b, total, PRECISION)
        if TILES > 1:  # noqa: SIM102 - the outer test is made at compile time
            if is_last:
                store_float(dweight + outs.to(tl.int64) * INS + ins, total, (outs < OUTS) & (ins < INS))
                total = tl.zeros((ROWS, COLUMNS), tl.float32)
    if TILES == 1:
        outs = first_out - ROWS + tl.arange(0, ROWS)[:, None]
        store_float(dweight + outs.to(tl.int64) * INS + ins, total, (outs < OUTS) & (ins < INS))


def weight_gradient(
    dy: torch.Tensor,
    x: torch.Tensor,
    groups: Groups,
    dtype: torch.dtype,
    *,
    dy_routes: torch.Tensor | None = None,
    x_routes: torch.Tensor | None = None,
    top_k: int = 1,
) -> torch.Tensor:
    outs, ins = dy.shape[-1], x.shape[-1]
    dweight = new_output(x, (groups.num_experts, outs, ins), dtype)
    itemsize, precision = triton_plans.operand_format(dy, x)
    rows, columns, step, warps, stages, tiles = triton_plans.weight_gradient(
        target_of(x.device), itemsize, dtype.itemsize, outs, ins, groups.typical_rows, x_routes is not None
    )
    (dy, dy_stride), (x, x_stride) = as_rows(dy), as_rows(x)
    launch(
        moe_weight_gradient, groups.num_experts * ceil_div(outs, tiles * rows) * ceil_div(ins, columns),
        dy, x, dy_routes, x_routes, groups.offsets, dweight, groups.row_count, dy_stride, x_stride,
        OUTS=outs, INS=ins, TOP_K=max(top_k, 1), PRECISION=precision,
        ROWS=rows, COLUMNS=columns, STEP=step, TILES=tiles, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return dweight
