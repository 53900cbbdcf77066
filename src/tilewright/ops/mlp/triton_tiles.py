"""What the perceptron's kernels share. A tile of samples is (rows, width), or if TURNED (width, rows).

`parameters` holds each layer's weight, then its bias. A layer is a constant `Place`.
"""

import triton
import triton.language as tl

from tilewright.ops.activation.triton_functions import activate
from tilewright.runtime.triton.numerics import dot, load_float, rounded


@triton.jit
def weight_cells(NET: tl.constexpr, INDEX: tl.constexpr) -> tl.tuple:
    """The offsets of a padded weight, and which of them are real."""
    LAYER: tl.constexpr = NET.places[INDEX]
    outputs, inputs = tl.arange(0, LAYER.out_tile)[:, None], tl.arange(0, LAYER.in_tile)[None, :]
    return LAYER.weight_at + outputs * LAYER.inputs + inputs, (outputs < LAYER.outputs) & (inputs < LAYER.inputs)


@triton.jit
def load_weight(parameters: tl.tensor, NET: tl.constexpr, INDEX: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    offsets, mask = weight_cells(NET, INDEX)
    weight = tl.load(parameters + offsets, mask=mask, other=0.0)
    if weight.dtype != dtype:
        weight = rounded(weight.to(tl.float32), dtype)
    return weight


@triton.jit
def load_rows(x: tl.tensor, rows: tl.tensor, stride: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, TILE)[None, :]
    return tl.load(x + rows[:, None] * stride + columns, mask=columns < WIDTH, other=0.0)


@triton.jit
def layer_sum(
    hidden: tl.tensor,
    weight: tl.tensor,
    parameters: tl.tensor,
    NET: tl.constexpr,
    INDEX: tl.constexpr,
    TURNED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    LAYER: tl.constexpr = NET.places[INDEX]
    z = dot(weight, hidden, None, PRECISION) if TURNED else dot(hidden, weight.T, None, PRECISION)
    if LAYER.bias_at >= 0:
        outputs = tl.arange(0, LAYER.out_tile)
        z += tl.expand_dims(
            load_float(parameters + LAYER.bias_at + outputs, outputs < LAYER.outputs), 1 if TURNED else 0
        )
    return z


@triton.jit
def activated(z: tl.tensor, dtype: tl.constexpr, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu" and dtype == tl.float16:
        # Rounding first lets one instruction take two values.
        hidden = tl.maximum(z.to(dtype), tl.zeros(z.shape, dtype), propagate_nan=tl.PropagateNan.ALL)
    else:
        hidden = rounded(activate(z, ACTIVATION), dtype)
    return hidden
