"""Fully fused MLP: every layer in one kernel, with the activations in registers.

forward:   z_l = h_l W_lᵀ + b_l;  h_{l+1} = activation(z_l)
backward:  delta_l = (delta_{l+1} W_{l+1}) * slope(z_l);  dW_l = Σ delta_lᵀ h_l;  db_l = Σ delta_l;  dx = delta_0 W_0

Both kernels are persistent: a program takes every nth tile of BLOCK_M rows. RESIDENT weights are loaded into shared
memory once, before that loop. The backward kernel recomputes the activations, and holds tiles transposed, as (width,
rows): warps then split the features, and a short tile leaves the registers to the dW accumulators, which are added to
memory atomically at the end. A launch accumulates layers FIRST to STOP, so a large network takes several.

NET is a `config.Network` and INDEX one of its layers. Widths are padded with zeros to powers of two.
"""

import math

import torch
import triton
import triton.language as tl

from tilewright.ops.activation.triton.functions import activate, slope
from tilewright.ops.mlp.triton.config import (
    NEW_PTXAS,
    Network,
    Problem,
    backward_config,
    backward_passes,
    forward_config,
)
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import dot, load_float, rounded, store_float
from tilewright.runtime.triton.ptxas import always_constant_descriptors, constant_descriptors, edit_ptx
from tilewright.spec import ceil_div

_NEW_PTXAS = tl.constexpr(NEW_PTXAS)


def as_rows_int32(x: torch.Tensor) -> tuple[torch.Tensor, int]:
    """As `as_rows`, with a stride small enough that offsets within a tile fit in int32."""
    rows, stride = as_rows(x)
    return (rows, stride) if stride < 1 << 22 else as_rows(rows.contiguous())


@triton.jit
def weight_offsets(NET: tl.constexpr, INDEX: tl.constexpr) -> tl.tuple:
    """The offsets of a padded weight, and their mask."""
    LAYER: tl.constexpr = NET.layers[INDEX]
    outputs, inputs = tl.arange(0, LAYER.out_padded)[:, None], tl.arange(0, LAYER.in_padded)[None, :]
    return LAYER.weight_offset + outputs * LAYER.inputs + inputs, (outputs < LAYER.outputs) & (inputs < LAYER.inputs)


@triton.jit
def bias_offsets(NET: tl.constexpr, INDEX: tl.constexpr) -> tl.tuple:
    outputs = tl.arange(0, NET.layers[INDEX].out_padded)
    return NET.layers[INDEX].bias_offset + outputs, outputs < NET.layers[INDEX].outputs


@triton.jit
def row_tile(tile: tl.tensor, num_rows: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tuple:
    """A tile's first row, its count of valid rows, and their offsets within it. Only the first is int64."""
    first = tl.cast(tile, tl.int64) * BLOCK_M
    return first, tl.minimum(num_rows - first, BLOCK_M).to(tl.int32), tl.arange(0, BLOCK_M)[:, None]


@triton.jit
def row_ptrs(base: tl.tensor, rows: tl.tuple, stride: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> tl.tuple:
    first, count, offs_m = rows
    columns = tl.arange(0, PADDED)[None, :]
    return base + first * stride + (offs_m * stride + columns), (offs_m < count) & (columns < WIDTH)


@triton.jit
def load_weight(parameters: tl.tensor, NET: tl.constexpr, INDEX: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    offsets, mask = weight_offsets(NET, INDEX)
    weight = tl.load(parameters + offsets, mask=mask, other=0.0)
    if weight.dtype != dtype:
        weight = rounded(weight.to(tl.float32), dtype)
    return weight


@triton.jit
def both_ways(weight: tl.tensor) -> tl.tuple:
    return weight, weight.T


@triton.jit
def resident_weights(parameters: tl.tensor, NET: tl.constexpr, dtype: tl.constexpr) -> tl.tuple:
    """Each with its transpose, since Triton 3.9 would store one that is taken in a loop again in every iteration."""
    weights = ()
    for index in tl.static_range(len(NET.layers)):
        weights += (both_ways(load_weight(parameters, NET, index, dtype)),)
    return weights


@triton.jit
def load_x(x: tl.tensor, rows: tl.tuple, stride: tl.tensor, NET: tl.constexpr) -> tl.tensor:
    """Padding rows repeat the last row: zeros might overflow where no real row does."""
    first, count, offs_m = rows
    columns = tl.arange(0, NET.layers[0].in_padded)[None, :]
    offsets = tl.minimum(offs_m, count - 1) * stride + columns
    return tl.load(x + first * stride + offsets, mask=columns < NET.layers[0].inputs, other=0.0)


@triton.jit
def add_bias(
    z: tl.tensor, parameters: tl.tensor, NET: tl.constexpr, INDEX: tl.constexpr, ROW_AXIS: tl.constexpr
) -> tl.tensor:
    if NET.layers[INDEX].bias_offset >= 0:
        offsets, mask = bias_offsets(NET, INDEX)
        z += tl.expand_dims(load_float(parameters + offsets, mask), ROW_AXIS)
    return z


@triton.jit
def activate_hidden(z: tl.tensor, dtype: tl.constexpr, NET: tl.constexpr) -> tl.tensor:
    ACTIVATION: tl.constexpr = NET.activation
    if ACTIVATION == "relu" and NET.uses_ptx:
        # One instruction applies ReLU to two values and rounds them.
        CODE: tl.constexpr = "cvt.rn.relu." + ("f16" if dtype == tl.float16 else "bf16") + "x2.f32 $0, $2, $1;"
        hidden = tl.inline_asm_elementwise(CODE, "=r,r,r", [z], dtype.value, is_pure=True, pack=2)
    else:
        hidden = rounded(activate(z, ACTIVATION), dtype)
    return hidden


@triton.jit
def activation_backward(upstream: tl.tensor, hidden: tl.tensor, slopes: tl.tensor, NET: tl.constexpr) -> tl.tensor:
    """`upstream * slopes`. A ReLU's slope follows from its output, so its `slopes` take no registers."""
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


@edit_ptx(constant_descriptors)
@triton.jit(do_not_specialize=["num_rows"])
def mlp_forward(
    x: tl.tensor,
    parameters: tl.tensor,
    y: tl.tensor,
    num_rows: tl.tensor,
    x_stride: tl.tensor,
    NET: tl.constexpr,
    BLOCK_M: tl.constexpr,
    RESIDENT: tl.constexpr,
) -> None:
    LAST: tl.constexpr = len(NET.layers) - 1
    OUTPUTS: tl.constexpr = NET.layers[LAST].outputs
    OUTPUT_ACTIVATION: tl.constexpr = NET.output_activation
    PRECISION: tl.constexpr = NET.precision
    dtype: tl.constexpr = x.dtype.element_ty
    weights = resident_weights(parameters, NET, dtype) if RESIDENT else ()
    for tile in tl.range(tl.program_id(0), tl.cdiv(num_rows, BLOCK_M), tl.num_programs(0), disable_licm=not RESIDENT):
        rows = row_tile(tile, num_rows, BLOCK_M)
        hidden = load_x(x, rows, x_stride, NET)
        for index in tl.static_range(LAST + 1):
            transposed = weights[index][1] if RESIDENT else load_weight(parameters, NET, index, dtype).T
            z = add_bias(dot(hidden, transposed, None, PRECISION), parameters, NET, index, 0)
            if index < LAST:
                hidden = activate_hidden(z, dtype, NET)
        ptrs, mask = row_ptrs(y, rows, OUTPUTS, OUTPUTS, NET.layers[LAST].out_padded)
        store_float(ptrs, activate(z, OUTPUT_ACTIVATION), mask)


def forward(
    x: torch.Tensor, parameters: torch.Tensor, network: Network, problem: Problem, out_dtype: torch.dtype
) -> torch.Tensor:
    y = new_output(x, (*x.shape[:-1], network.layers[-1].outputs), out_dtype)
    num_rows, config = math.prod(x.shape[:-1]), forward_config(problem)
    x, x_stride = as_rows_int32(x)
    launch(
        mlp_forward, min(ceil_div(num_rows, config.block_m), config.programs_per_sm * problem.target.num_sms),
        x, parameters, y, num_rows, x_stride,
        NET=network, BLOCK_M=config.block_m, RESIDENT=config.resident,
        num_warps=config.num_warps, num_stages=config.num_stages,
    )  # fmt: skip
    return y


@triton.jit
def _zero_acc(IN_PADDED: tl.constexpr, OUT_PADDED: tl.constexpr) -> tl.tuple:
    """The longer side of the weight comes first, since Hopper's wgmma needs M >= 64."""
    dweight = tl.zeros((max(IN_PADDED, OUT_PADDED), min(IN_PADDED, OUT_PADDED)), tl.float32)
    return dweight, tl.zeros((OUT_PADDED,), tl.float32)


@triton.jit
def _accumulate(
    accs: tl.tuple, delta: tl.tensor, hidden: tl.tensor, NET: tl.constexpr, INDEX: tl.constexpr
) -> tl.tuple:
    PRECISION: tl.constexpr = NET.precision
    dweight, dbias = accs
    if delta.shape[0] >= hidden.shape[0]:
        dweight = dot(delta, hidden.T, dweight, PRECISION)
    else:
        dweight = dot(hidden, delta.T, dweight, PRECISION)
    if NET.layers[INDEX].bias_offset >= 0:
        dbias += tl.sum(delta.to(tl.float32), axis=1)
    return dweight, dbias


@triton.jit
def _flush_acc(
    dparameters: tl.tensor, accs: tl.tuple, factor: tl.tensor, NET: tl.constexpr, INDEX: tl.constexpr
) -> None:
    dweight, dbias = accs
    offsets, mask = weight_offsets(NET, INDEX)
    if offsets.shape[0] < offsets.shape[1]:
        dweight = dweight.T
    tl.atomic_add(dparameters + offsets, dweight * factor, mask=mask, sem="relaxed")
    if NET.layers[INDEX].bias_offset >= 0:
        offs_bias, bias_mask = bias_offsets(NET, INDEX)
        tl.atomic_add(dparameters + offs_bias, dbias * factor, mask=bias_mask, sem="relaxed")


@edit_ptx(always_constant_descriptors)
@triton.jit(do_not_specialize=["num_rows"])
def mlp_backward(
    x: tl.tensor,
    parameters: tl.tensor,
    grad_out: tl.tensor,
    loss_scale: tl.tensor,
    dx: tl.tensor,
    dparameters: tl.tensor,
    num_rows: tl.tensor,
    x_stride: tl.tensor,
    grad_stride: tl.tensor,
    NET: tl.constexpr,
    FIRST: tl.constexpr,
    STOP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    RESIDENT: tl.constexpr,
    LICM: tl.constexpr,
) -> None:
    LAST: tl.constexpr = len(NET.layers) - 1
    INPUTS: tl.constexpr = NET.layers[0].inputs
    ACTIVATION: tl.constexpr = NET.activation
    OUTPUT_ACTIVATION: tl.constexpr = NET.output_activation
    PRECISION: tl.constexpr = NET.precision
    dtype: tl.constexpr = x.dtype.element_ty
    scale = 1.0 if loss_scale is None else tl.load(loss_scale)
    weights = resident_weights(parameters, NET, dtype) if RESIDENT else ()
    accs = ()
    for index in tl.static_range(FIRST, STOP):
        accs += (_zero_acc(NET.layers[index].in_padded, NET.layers[index].out_padded),)

    if _NEW_PTXAS and LICM:
        # If the loop might not run, ptxas may wait after every wgmma. An older ptxas is safer with those waits, and
        # the assumption makes a kernel that is short of registers spill.
        tl.assume(tl.program_id(0) < tl.cdiv(num_rows, BLOCK_M))
    for tile in tl.range(tl.program_id(0), tl.cdiv(num_rows, BLOCK_M), tl.num_programs(0), disable_licm=not LICM):
        rows = row_tile(tile, num_rows, BLOCK_M)
        hiddens, slopes = (load_x(x, rows, x_stride, NET).T,), ()
        ptrs, mask = row_ptrs(grad_out, rows, grad_stride, NET.layers[LAST].outputs, NET.layers[LAST].out_padded)
        delta = tl.load(ptrs, mask=mask, other=0.0).T
        for index in tl.static_range(LAST + (OUTPUT_ACTIVATION is not None)):
            weight = weights[index][0] if RESIDENT else load_weight(parameters, NET, index, dtype)
            z = add_bias(dot(weight, hiddens[index], None, PRECISION), parameters, NET, index, 1)
            if index < LAST:
                hiddens += (activate_hidden(z, dtype, NET),)
                slopes += (rounded(slope(z, ACTIVATION), dtype),)
            else:
                delta = delta.to(tl.float32) * slope(z, OUTPUT_ACTIVATION)
        if loss_scale is not None or delta.dtype != dtype:
            delta = rounded(delta.to(tl.float32) * scale, dtype)

        updated = ()
        for index in tl.static_range(LAST, FIRST - 1, -1):
            if index < STOP:
                updated = (_accumulate(accs[index - FIRST], delta, hiddens[index], NET, index),) + updated  # noqa: RUF005
            if index > FIRST or dx is not None:
                weight, transposed = (
                    weights[index] if RESIDENT else both_ways(load_weight(parameters, NET, index, dtype))
                )
                upstream = dot(transposed, delta, None, PRECISION) if index else dot(delta.T, weight, None, PRECISION)
            if index > FIRST:
                delta = activation_backward(upstream, hiddens[index], slopes[index - 1], NET)
        accs = updated
        if dx is not None:
            dx_ptrs, dx_mask = row_ptrs(dx, rows, INPUTS, INPUTS, NET.layers[0].in_padded)
            store_float(dx_ptrs, upstream * (1 / scale), dx_mask)

    for index in tl.static_range(FIRST, STOP):
        _flush_acc(dparameters, accs[index - FIRST], 1 / scale, NET, index)


def backward(
    x: torch.Tensor,
    parameters: torch.Tensor,
    network: Network,
    problem: Problem,
    grad_out: torch.Tensor,
    loss_scale: torch.Tensor | None,
    dx: torch.Tensor | None,
    dparameters: torch.Tensor,
) -> None:
    """Fills dx, and adds into `dparameters`, which is laid out as `parameters` is."""
    num_rows, config = math.prod(x.shape[:-1]), backward_config(problem)
    (x, x_stride), (grad_out, grad_stride) = as_rows_int32(x), as_rows_int32(grad_out)
    for first, stop in backward_passes(problem, config.num_warps):
        launch(
            mlp_backward, min(ceil_div(num_rows, config.block_m), config.programs_per_sm * problem.target.num_sms),
            x, parameters, grad_out, loss_scale, None if first else dx, dparameters, num_rows, x_stride, grad_stride,
            NET=network, FIRST=first, STOP=stop, BLOCK_M=config.block_m, RESIDENT=config.resident,
            LICM=config.resident and config.licm, num_warps=config.num_warps, num_stages=config.num_stages,
        )  # fmt: skip
