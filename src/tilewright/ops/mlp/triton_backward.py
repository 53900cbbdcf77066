"""delta_l = (delta_{l+1} W_{l+1}) * slope(z_l);  dW_l = Σ delta_lᵀ h_l;  db_l = Σ delta_l;  dx = delta_0 W_0

A program takes every nth tile of rows forwards again, then backwards. The sums stay in its registers, and are added
to memory once, at its end. A launch keeps those of the layers from FIRST to STOP, so a network with more than the
registers hold takes several launches.
"""

import math

import torch
import triton
import triton.language as tl

from tilewright.ops.activation.triton_functions import slope
from tilewright.ops.mlp.triton_plans import Network, backward_plan
from tilewright.ops.mlp.triton_tiles import activated, layer_sum, load_rows, load_weight, weight_cells
from tilewright.runtime.triton.launch import launch, target_of
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import dot, dot_precision, rounded, store_float
from tilewright.spec import ceil_div


@triton.jit
def _turn(tile: tl.tensor, TURNED: tl.constexpr) -> tl.tensor:
    return tile.T if TURNED else tile


@triton.jit
def _zero_sums(IN_TILE: tl.constexpr, OUT_TILE: tl.constexpr) -> tl.tuple:
    return tl.zeros((max(IN_TILE, OUT_TILE), min(IN_TILE, OUT_TILE)), tl.float32), tl.zeros((OUT_TILE,), tl.float32)


@triton.jit
def _add_outer_products(
    total: tl.tensor,
    delta: tl.tensor,
    hidden: tl.tensor,
    NET: tl.constexpr,
    INDEX: tl.constexpr,
    TURNED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """The longer side of the weight comes first, since Hopper's products need 64 rows."""
    LAYER: tl.constexpr = NET.places[INDEX]
    if LAYER.out_tile >= LAYER.in_tile:
        total = dot(_turn(delta, not TURNED), _turn(hidden, TURNED), total, PRECISION)
    else:
        total = dot(_turn(hidden, not TURNED), _turn(delta, TURNED), total, PRECISION)
    return total


@triton.jit
def _through_activation(
    upstream: tl.tensor, hidden: tl.tensor, slopes: tl.tensor, ACTIVATION: tl.constexpr
) -> tl.tensor:
    if ACTIVATION == "relu":
        delta = tl.where(hidden <= 0, tl.zeros_like(hidden), rounded(upstream, hidden.dtype))
    else:
        delta = rounded(upstream * slopes.to(tl.float32), hidden.dtype)
    return delta


@triton.jit(do_not_specialize=["row_count"])
def mlp_backward(
    x: tl.tensor,
    parameters: tl.tensor,
    grad_out: tl.tensor,
    loss_scale: tl.tensor,
    dx: tl.tensor,
    sums: tl.tensor,
    row_count: tl.tensor,
    x_stride: tl.tensor,
    grad_stride: tl.tensor,
    NET: tl.constexpr,
    FIRST: tl.constexpr,
    STOP: tl.constexpr,
    ROWS: tl.constexpr,
    RESIDENT: tl.constexpr,
    TURNED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    ACTIVATION: tl.constexpr = NET.activation
    OUTPUT_ACTIVATION: tl.constexpr = NET.output_activation
    LAST: tl.constexpr = len(NET.places) - 1
    dtype: tl.constexpr = x.dtype.element_ty
    scale = 1.0
    if loss_scale is not None:
        scale = tl.load(loss_scale)
    weights = ()
    if RESIDENT:
        for index in tl.static_range(LAST + 1):
            weights += (load_weight(parameters, NET, index, dtype),)
    dweights, dbiases = (), ()
    for index in tl.static_range(FIRST, STOP):
        zero_weight, zero_bias = _zero_sums(NET.places[index].in_tile, NET.places[index].out_tile)
        dweights += (zero_weight,)
        dbiases += (zero_bias,)

    for tile in tl.range(tl.program_id(0), tl.cdiv(row_count, ROWS), tl.num_programs(0), disable_licm=not RESIDENT):
        rows = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)
        # Spare rows repeat the last, with no gradient: zeros might overflow where no real row does.
        hiddens = (
            _turn(
                load_rows(x, tl.minimum(rows, row_count - 1), x_stride, NET.places[0].inputs, NET.places[0].in_tile),
                TURNED,
            ),
        )
        columns = tl.arange(0, NET.places[LAST].out_tile)[None, :]
        mask = (rows[:, None] < row_count) & (columns < NET.places[LAST].outputs)
        delta = _turn(tl.load(grad_out + rows[:, None] * grad_stride + columns, mask=mask, other=0.0), TURNED)
        slopes = ()
        for index in tl.static_range(LAST + (OUTPUT_ACTIVATION is not None)):
            weight = weights[index] if RESIDENT else load_weight(parameters, NET, index, dtype)
            z = layer_sum(hiddens[index], weight, parameters, NET, index, TURNED, PRECISION)
            if index < LAST:
                hiddens += (activated(z, dtype, ACTIVATION),)
                slopes += (rounded(slope(z, ACTIVATION), dtype),)
            else:
                delta = delta.to(tl.float32) * slope(z, OUTPUT_ACTIVATION)
        if loss_scale is not None or delta.dtype != dtype:
            delta = rounded(delta.to(tl.float32) * scale, dtype)

        new_dweights, new_dbiases = (), ()
        for index in tl.static_range(LAST, FIRST - 1, -1):
            if index > FIRST or dx is not None:
                weight = weights[index] if RESIDENT else load_weight(parameters, NET, index, dtype)
                if TURNED and index > 0:
                    upstream = dot(weight.T, delta, None, PRECISION)
                else:
                    upstream = dot(_turn(delta, TURNED), weight, None, PRECISION)
            if index < STOP:
                dweight = _add_outer_products(
                    dweights[index - FIRST], delta, hiddens[index], NET, index, TURNED, PRECISION
                )
                dbias = dbiases[index - FIRST]
                if NET.places[index].bias_at >= 0:
                    dbias += tl.sum(delta.to(tl.float32), axis=1 if TURNED else 0)
                new_dweights, new_dbiases = (dweight,) + new_dweights, (dbias,) + new_dbiases  # noqa: RUF005
            if index > FIRST:
                delta = _through_activation(upstream, hiddens[index], slopes[index - 1], ACTIVATION)
        dweights, dbiases = new_dweights, new_dbiases
        if dx is not None:
            inputs = tl.arange(0, NET.places[0].in_tile)[None, :]
            in_range = (rows[:, None] < row_count) & (inputs < NET.places[0].inputs)
            store_float(dx + rows[:, None] * NET.places[0].inputs + inputs, upstream * (1 / scale), in_range)

    for index in tl.static_range(FIRST, STOP):
        offsets, is_real = weight_cells(NET, index)
        total = _turn(dweights[index - FIRST], NET.places[index].out_tile < NET.places[index].in_tile)
        tl.atomic_add(sums + offsets, total * (1 / scale), mask=is_real, sem="relaxed")
        if NET.places[index].bias_at >= 0:
            outputs = tl.arange(0, NET.places[index].out_tile)
            total = dbiases[index - FIRST] * (1 / scale)
            tl.atomic_add(
                sums + NET.places[index].bias_at + outputs,
                total,
                mask=outputs < NET.places[index].outputs,
                sem="relaxed",
            )


def backward(
    x: torch.Tensor,
    parameters: torch.Tensor,
    network: Network,
    grad_out: torch.Tensor,
    loss_scale: torch.Tensor | None,
    dx: torch.Tensor | None,
    sums: torch.Tensor,
) -> None:
    """Fills dx, and adds into `sums`, which is laid out as `parameters` is."""
    row_count, target = math.prod(x.shape[:-1]), target_of(x.device)
    plan = backward_plan(network.tiles, x.element_size(), target)
    (x, x_stride), (grad_out, grad_stride) = as_rows(x), as_rows(grad_out)
    for first, stop in plan.passes:
        launch(
            mlp_backward, min(ceil_div(row_count, plan.rows), plan.programs_per_processor * target.processors),
            x, parameters, grad_out, loss_scale, None if first else dx, sums, row_count, x_stride, grad_stride,
            NET=network, FIRST=first, STOP=stop,
            ROWS=plan.rows, RESIDENT=plan.resident, TURNED=plan.turned, PRECISION=dot_precision(x.dtype),
            num_warps=plan.warps, num_stages=plan.stages,
        )  # fmt: skip
