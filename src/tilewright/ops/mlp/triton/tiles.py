"""What the perceptron's kernels share. NET is a `Network` of `triton_plans`, and INDEX one of its layers."""

import torch
import triton
import triton.language as tl

from tilewright.ops.activation.triton.functions import activate
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import load_float, rounded


def as_near_rows(x: torch.Tensor) -> tuple[torch.Tensor, int]:
    """As `as_rows`, near enough together that an offset within a tile fits in 32 bits."""
    rows, stride = as_rows(x)
    return (rows, stride) if stride < 1 << 22 else as_rows(rows.contiguous())


@triton.jit
def weight_cells(NET: tl.constexpr, INDEX: tl.constexpr) -> tl.tuple:
    """The offsets of a padded weight, and which of them are real."""
    LAYER: tl.constexpr = NET.places[INDEX]
    outputs, inputs = tl.arange(0, LAYER.out_tile)[:, None], tl.arange(0, LAYER.in_tile)[None, :]
    return LAYER.weight_at + outputs * LAYER.inputs + inputs, (outputs < LAYER.outputs) & (inputs < LAYER.inputs)


@triton.jit
def bias_cells(NET: tl.constexpr, INDEX: tl.constexpr) -> tl.tuple:
    outputs = tl.arange(0, NET.places[INDEX].out_tile)
    return NET.places[INDEX].bias_at + outputs, outputs < NET.places[INDEX].outputs


@triton.jit
def row_tile(tile: tl.tensor, row_count: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """A tile's first row, how many it really has, and their numbers within it. Only the first takes 64 bits."""
    first = tl.cast(tile, tl.int64) * ROWS
    return first, tl.minimum(row_count - first, ROWS).to(tl.int32), tl.arange(0, ROWS)[:, None]


@triton.jit
def row_cells(base: tl.tensor, rows: tl.tuple, stride: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    first, count, within = rows
    columns = tl.arange(0, TILE)[None, :]
    return base + first * stride + (within * stride + columns), (within < count) & (columns < WIDTH)


@triton.jit
def load_weight(parameters: tl.tensor, NET: tl.constexpr, INDEX: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    offsets, mask = weight_cells(NET, INDEX)
    weight = tl.load(parameters + offsets, mask=mask, other=0.0)
    if weight.dtype != dtype:
        weight = rounded(weight.to(tl.float32), dtype)
    return weight


@triton.jit
def resident_weights(parameters: tl.tensor, NET: tl.constexpr, dtype: tl.constexpr) -> tl.tuple:
    weights = ()
    for index in tl.static_range(len(NET.places)):
        weights += (load_weight(parameters, NET, index, dtype),)
    return weights


@triton.jit
def load_samples(x: tl.tensor, rows: tl.tuple, stride: tl.tensor, NET: tl.constexpr) -> tl.tensor:
    """Spare rows repeat the last: zeros might overflow where no real row does."""
    first, count, within = rows
    columns = tl.arange(0, NET.places[0].in_tile)[None, :]
    offsets = tl.minimum(within, count - 1) * stride + columns
    return tl.load(x + first * stride + offsets, mask=columns < NET.places[0].inputs, other=0.0)


@triton.jit
def plus_bias(
    z: tl.tensor, parameters: tl.tensor, NET: tl.constexpr, INDEX: tl.constexpr, ROW_AXIS: tl.constexpr
) -> tl.tensor:
    if NET.places[INDEX].bias_at >= 0:
        offsets, mask = bias_cells(NET, INDEX)
        z += tl.expand_dims(load_float(parameters + offsets, mask), ROW_AXIS)
    return z


@triton.jit
def activated(z: tl.tensor, dtype: tl.constexpr, NET: tl.constexpr) -> tl.tensor:
    ACTIVATION: tl.constexpr = NET.activation
    if ACTIVATION == "relu" and NET.uses_ptx:
        # One instruction rectifies and rounds two values.
        CODE: tl.constexpr = "cvt.rn.relu." + ("f16" if dtype == tl.float16 else "bf16") + "x2.f32 $0, $2, $1;"
        hidden = tl.inline_asm_elementwise(CODE, "=r,r,r", [z], dtype.value, is_pure=True, pack=2)
    else:
        hidden = rounded(activate(z, ACTIVATION), dtype)
    return hidden


@triton.jit
def through_activation(upstream: tl.tensor, hidden: tl.tensor, slopes: tl.tensor, NET: tl.constexpr) -> tl.tensor:
    """`upstream * slopes`. A ReLU's slope shows in its output, so its `slopes` take no registers."""
    if NET.activation != "relu":
        delta = rounded(upstream * slopes.to(tl.float32), hidden.dtype)
    elif NET.uses_ptx:
        KIND: tl.constexpr = "f16x2" if hidden.dtype == tl.float16 else "bf16x2"
        CODE: tl.constexpr = (
            "{ .reg .b32 zero, keep; mov.b32 zero, 0; set.gtu.u32." + KIND + " keep, $2, zero; and.b32 $0, $1, keep; }"
        )
        delta = tl.inline_asm_elementwise(CODE, "=r,r,r", [upstream.to(hidden.dtype), hidden], hidden.dtype, True, 2)
    else:
        delta = rounded(tl.where(hidden.to(tl.float32) <= 0, 0.0, upstream), hidden.dtype)
    return delta
