"""dweight[e] = Σ dy[r].T @ x[r], over the rows r of expert e

A program owns one tile of one expert's gradient and walks all that expert's rows in order, so there are no atomics,
and an expert with no rows gets zeros. Either operand may hold a row for each token, and be read through the routes.
The forward pass has reported bad offsets; here they are only kept in range.
"""

import torch
import triton
import triton.language as tl

from tilewright.ops.moe import triton_plans
from tilewright.ops.moe.triton_tiles import Groups, add_product, banded, source_rows
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.launch import launch, target_of
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import store_float
from tilewright.spec import ceil_div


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
    BAND: tl.constexpr,
) -> None:
    OUT_TILES: tl.constexpr = (OUTS + ROWS - 1) // ROWS
    IN_TILES: tl.constexpr = (INS + COLUMNS - 1) // COLUMNS
    expert = tl.program_id(0) // (OUT_TILES * IN_TILES)
    out_tile, in_tile = banded(tl.program_id(0) % (OUT_TILES * IN_TILES), OUT_TILES, IN_TILES, BAND)
    outs = out_tile * ROWS + tl.arange(0, ROWS)[:, None]
    ins = in_tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    first = tl.minimum(tl.maximum(tl.load(offsets + expert), 0), row_count).to(tl.int32)
    end = tl.minimum(tl.maximum(tl.load(offsets + expert + 1), 0), row_count).to(tl.int32)

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(first, end, STEP):
        rows = start + tl.arange(0, STEP)
        in_rows = rows < end
        dy_rows = dy + source_rows(dy_routes, rows, in_rows, TOP_K) * dy_stride
        x_rows = x + source_rows(x_routes, rows, in_rows, TOP_K) * x_stride
        a = tl.load(dy_rows[None, :] + outs, mask=in_rows[None, :] & (outs < OUTS), other=0.0)
        b = tl.load(x_rows[:, None] + ins, mask=in_rows[:, None] & (ins < INS), other=0.0)
        total = add_product(a, b, total, PRECISION)
    store_float(dweight + (expert.to(tl.int64) * OUTS + outs) * INS + ins, total, (outs < OUTS) & (ins < INS))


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
    is_gathered = dy_routes is not None or x_routes is not None
    rows, columns, step, warps, stages, band, _ = triton_plans.weight_gradient(
        target_of(x.device), itemsize, outs, ins, groups.typical_rows, is_gathered
    )
    (dy, dy_stride), (x, x_stride) = as_rows(dy), as_rows(x)
    launch(
        moe_weight_gradient, groups.num_experts * ceil_div(outs, rows) * ceil_div(ins, columns),
        dy, x, dy_routes, x_routes, groups.offsets, dweight, groups.row_count, dy_stride, x_stride,
        OUTS=outs, INS=ins, TOP_K=max(top_k, 1), PRECISION=precision,
        ROWS=rows, COLUMNS=columns, STEP=step, BAND=band, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return dweight
