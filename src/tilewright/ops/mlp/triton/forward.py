"""y = a whole perceptron of x, with no hidden value leaving the registers.

A program takes every nth tile of rows through all the layers. Where the matrix units read their second operand
from shared memory and the weights fit there, they are loaded once, before the loop. Widths are padded with zeros.
"""

import math

import torch
import triton
import triton.language as tl

from tilewright.ops.activation.triton.functions import activate
from tilewright.ops.mlp.triton.config import Network, Shape, forward_plan
from tilewright.ops.mlp.triton.tiles import (
    activated,
    as_near_rows,
    load_samples,
    load_weight,
    plus_bias,
    resident_weights,
    row_cells,
    row_tile,
)
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.numerics import dot, store_float
from tilewright.runtime.triton.ptxas import ptxas_workaround
from tilewright.spec import ceil_div


@ptxas_workaround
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
) -> None:
    LAST: tl.constexpr = len(NET.places) - 1
    OUTPUTS: tl.constexpr = NET.places[LAST].outputs
    OUTPUT_ACTIVATION: tl.constexpr = NET.output_activation
    PRECISION: tl.constexpr = NET.precision
    dtype: tl.constexpr = x.dtype.element_ty
    weights = resident_weights(parameters, NET, dtype) if RESIDENT else ()
    for tile in tl.range(tl.program_id(0), tl.cdiv(row_count, ROWS), tl.num_programs(0), disable_licm=not RESIDENT):
        rows = row_tile(tile, row_count, ROWS)
        hidden = load_samples(x, rows, x_stride, NET)
        for index in tl.static_range(LAST + 1):
            weight = weights[index] if RESIDENT else load_weight(parameters, NET, index, dtype)
            z = plus_bias(dot(hidden, weight.T, None, PRECISION), parameters, NET, index, 0)
            if index < LAST:
                hidden = activated(z, dtype, NET)
        cells, mask = row_cells(y, rows, OUTPUTS, OUTPUTS, NET.places[LAST].out_tile)
        store_float(cells, activate(z, OUTPUT_ACTIVATION), mask)


def forward(
    x: torch.Tensor, parameters: torch.Tensor, network: Network, shape: Shape, out_dtype: torch.dtype
) -> torch.Tensor:
    y = new_output(x, (*x.shape[:-1], network.places[-1].outputs), out_dtype)
    row_count, plan = math.prod(x.shape[:-1]), forward_plan(shape)
    x, x_stride = as_near_rows(x)
    launch(
        mlp_forward, min(ceil_div(row_count, plan.rows), plan.programs_per_sm * shape.target.num_sms),
        x, parameters, y, row_count, x_stride,
        NET=network, ROWS=plan.rows, RESIDENT=plan.resident, num_warps=plan.warps, num_stages=plan.stages,
    )  # fmt: skip
    return y
