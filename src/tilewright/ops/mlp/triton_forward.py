"""y = a whole perceptron of x, with no hidden value leaving the registers.

A program takes every nth tile of rows through all the layers. Where the matrix units read their second operand
from shared memory and the weights fit there, they are loaded once, before the loop. Widths are padded with zeros.
"""

import math

import torch
import triton
import triton.language as tl

from tilewright.ops.activation.triton_functions import activate
from tilewright.ops.mlp.triton_plans import Network, forward_plan
from tilewright.ops.mlp.triton_tiles import activated, layer_sum, load_rows, load_weight
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.launch import launch, target_of
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import dot_precision, store_float
from tilewright.spec import ceil_div


@triton.jit(do_not_specialize=["row_count"])
def mlp_forward(
    x: tl.tensor,
    parameters: tl.tensor,
    y: tl.tensor,
    row_count: tl.tensor,
    x_stride: tl.tensor,
    NET: tl.constexpr,
    ROWS: tl.constexpr,
    RESIDENT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    ACTIVATION: tl.constexpr = NET.activation
    OUTPUT_ACTIVATION: tl.constexpr = NET.output_activation
    LAST: tl.constexpr = len(NET.places) - 1
    dtype: tl.constexpr = x.dtype.element_ty
    weights = ()
    if RESIDENT:
        for index in tl.static_range(LAST + 1):
            weights += (load_weight(parameters, NET, index, dtype),)
    for tile in tl.range(tl.program_id(0), tl.cdiv(row_count, ROWS), tl.num_programs(0), disable_licm=not RESIDENT):
        rows = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)
        hidden = load_rows(x, tl.minimum(rows, row_count - 1), x_stride, NET.places[0].inputs, NET.places[0].in_tile)
        for index in tl.static_range(LAST + 1):
            weight = weights[index] if RESIDENT else load_weight(parameters, NET, index, dtype)
            z = layer_sum(hidden, weight, parameters, NET, index, False, PRECISION)
            if index < LAST:
                hidden = activated(z, dtype, ACTIVATION)
        columns = tl.arange(0, NET.places[LAST].out_tile)[None, :]
        mask = (rows[:, None] < row_count) & (columns < NET.places[LAST].outputs)
        store_float(y + rows[:, None] * NET.places[LAST].outputs + columns, activate(z, OUTPUT_ACTIVATION), mask)


def forward(x: torch.Tensor, parameters: torch.Tensor, network: Network, out_dtype: torch.dtype) -> torch.Tensor:
    y = new_output(x, (*x.shape[:-1], network.places[-1].outputs), out_dtype)
    row_count, target = math.prod(x.shape[:-1]), target_of(x.device)
    plan = forward_plan(network.tiles, x.element_size(), target)
    x, x_stride = as_rows(x)
    launch(
        mlp_forward, min(ceil_div(row_count, plan.rows), plan.programs_per_processor * target.processors),
        x, parameters, y, row_count, x_stride,
        NET=network,
        ROWS=plan.rows, RESIDENT=plan.resident, PRECISION=dot_precision(x.dtype),
        num_warps=plan.warps, num_stages=plan.stages,
    )  # fmt: skip
    return y
