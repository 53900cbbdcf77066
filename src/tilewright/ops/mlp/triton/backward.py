"""delta_l = (delta_{l+1} W_{l+1}) * slope(z_l);  dW_l = Σ delta_lᵀ h_l;  db_l = Σ delta_l;  dx = delta_0 W_0

A program takes every nth tile of rows forwards again, then backwards. Tiles are held as (width, rows), so the warps
share out the features, and a short tile leaves the registers to the sums. Those are added to memory once, at the end.
A launch keeps the sums of the layers from FIRST to STOP: a network with more than the registers hold takes several.
"""

import math

import torch
import triton
import triton.language as tl

from tilewright.ops.activation.triton.functions import slope
from tilewright.ops.mlp.triton.config import Network, Shape, backward_plan, passes
from tilewright.ops.mlp.triton.tiles import (
    activated,
    as_near_rows,
    bias_cells,
    load_samples,
    load_weight,
    plus_bias,
    resident_weights,
    row_cells,
    row_tile,
    through_activation,
    weight_cells,
)
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.numerics import dot, rounded, store_float
from tilewright.runtime.triton.ptxas import ptxas_workaround
from tilewright.spec import ceil_div


@triton.jit
def _zero_sums(IN_TILE: tl.constexpr, OUT_TILE: tl.constexpr) -> tl.tuple:
    """The longer side of the weight comes first, since Hopper's products need 64 rows."""
    return tl.zeros((max(IN_TILE, OUT_TILE), min(IN_TILE, OUT_TILE)), tl.float32), tl.zeros((OUT_TILE,), tl.float32)


@triton.jit
def _add_tile(sums: tl.tuple, delta: tl.tensor, hidden: tl.tensor, NET: tl.constexpr, INDEX: tl.constexpr) -> tl.tuple:
    PRECISION: tl.constexpr = NET.precision
    dweight, dbias = sums
    if delta.shape[0] >= hidden.shape[0]:
        dweight = dot(delta, hidden.T, dweight, PRECISION)
    else:
        dweight = dot(hidden, delta.T, dweight, PRECISION)
    if NET.places[INDEX].bias_at >= 0:
        dbias += tl.sum(delta.to(tl.float32), axis=1)
    return dweight, dbias


@triton.jit
def _add_to_memory(
    totals: tl.tensor, sums: tl.tuple, factor: tl.tensor, NET: tl.constexpr, INDEX: tl.constexpr
) -> None:
    dweight, dbias = sums
    offsets, mask = weight_cells(NET, INDEX)
    if offsets.shape[0] < offsets.shape[1]:
        dweight = dweight.T
    tl.atomic_add(totals + offsets, dweight * factor, mask=mask, sem="relaxed")
    if NET.places[INDEX].bias_at >= 0:
        bias_offsets, bias_mask = bias_cells(NET, INDEX)
        tl.atomic_add(totals + bias_offsets, dbias * factor, mask=bias_mask, sem="relaxed")


@ptxas_workaround
@triton.jit(do_not_specialize=["row_count"])
def mlp_backward(
    x: tl.tensor,
    parameters: tl.tensor,
    grad_out: tl.tensor,
    loss_scale: tl.tensor,
    dx: tl.tensor,
    totals: tl.tensor,
    row_count: tl.tensor,
    x_stride: tl.tensor,
    grad_stride: tl.tensor,
    NET: tl.constexpr,
    FIRST: tl.constexpr,
    STOP: tl.constexpr,
    ROWS: tl.constexpr,
    RESIDENT: tl.constexpr,
) -> None:
    LAST: tl.constexpr = len(NET.places) - 1
    INPUTS: tl.constexpr = NET.places[0].inputs
    ACTIVATION: tl.constexpr = NET.activation
    OUTPUT_ACTIVATION: tl.constexpr = NET.output_activation
    PRECISION: tl.constexpr = NET.precision
    dtype: tl.constexpr = x.dtype.element_ty
    scale = 1.0 if loss_scale is None else tl.load(loss_scale)
    weights = resident_weights(parameters, NET, dtype) if RESIDENT else ()
    sums = ()
    for index in tl.static_range(FIRST, STOP):
        sums += (_zero_sums(NET.places[index].in_tile, NET.places[index].out_tile),)

    for tile in tl.range(tl.program_id(0), tl.cdiv(row_count, ROWS), tl.num_programs(0), disable_licm=not RESIDENT):
        rows = row_tile(tile, row_count, ROWS)
        hiddens, slopes = (load_samples(x, rows, x_stride, NET).T,), ()
        cells, mask = row_cells(grad_out, rows, grad_stride, NET.places[LAST].outputs, NET.places[LAST].out_tile)
        delta = tl.load(cells, mask=mask, other=0.0).T
        for index in tl.static_range(LAST + (OUTPUT_ACTIVATION is not None)):
            weight = weights[index] if RESIDENT else load_weight(parameters, NET, index, dtype)
            z = plus_bias(dot(weight, hiddens[index], None, PRECISION), parameters, NET, index, 1)
            if index < LAST:
                hiddens += (activated(z, dtype, NET),)
                slopes += (rounded(slope(z, ACTIVATION), dtype),)
            else:
                delta = delta.to(tl.float32) * slope(z, OUTPUT_ACTIVATION)
        if loss_scale is not None or delta.dtype != dtype:
            delta = rounded(delta.to(tl.float32) * scale, dtype)

        updated = ()
        for index in tl.static_range(LAST, FIRST - 1, -1):
            if index < STOP:
                updated = (_add_tile(sums[index - FIRST], delta, hiddens[index], NET, index),) + updated  # noqa: RUF005
            if index > FIRST or dx is not None:
                weight = weights[index] if RESIDENT else load_weight(parameters, NET, index, dtype)
                upstream = dot(weight.T, delta, None, PRECISION) if index else dot(delta.T, weight, None, PRECISION)
            if index > FIRST:
                delta = through_activation(upstream, hiddens[index], slopes[index - 1], NET)
        sums = updated
        if dx is not None:
            dx_cells, dx_mask = row_cells(dx, rows, INPUTS, INPUTS, NET.places[0].in_tile)
            store_float(dx_cells, upstream * (1 / scale), dx_mask)

    for index in tl.static_range(FIRST, STOP):
        _add_to_memory(totals, sums[index - FIRST], 1 / scale, NET, index)


def backward(
    x: torch.Tensor,
    parameters: torch.Tensor,
    network: Network,
    shape: Shape,
    grad_out: torch.Tensor,
    loss_scale: torch.Tensor | None,
    dx: torch.Tensor | None,
    totals: torch.Tensor,
) -> None:
    """Fills dx, and adds into `totals`, which is laid out as `parameters` is."""
    row_count, plan = math.prod(x.shape[:-1]), backward_plan(shape)
    (x, x_stride), (grad_out, grad_stride) = as_near_rows(x), as_near_rows(grad_out)
    for first, stop in passes(shape, plan.warps):
        launch(
            mlp_backward, min(ceil_div(row_count, plan.rows), plan.programs_per_sm * shape.target.num_sms),
            x, parameters, grad_out, loss_scale, None if first else dx, totals, row_count, x_stride, grad_stride,
            NET=network, FIRST=first, STOP=stop, ROWS=plan.rows, RESIDENT=plan.resident,
            num_warps=plan.warps, num_stages=plan.stages,
        )  # fmt: skip
