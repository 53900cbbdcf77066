"""Launches the perceptron's cooperative-matrix kernels: fused where a network fits, and else in runs of layers."""

import math
from itertools import accumulate
from pathlib import Path

from tilewright.ops.linear.shaders.vulkan import multiply
from tilewright.ops.mlp import contract, layered
from tilewright.ops.mlp.contract import Layers, Sums
from tilewright.ops.mlp.shaders import vulkan_plans as plans
from tilewright.ops.mlp.shaders import vulkan_wide
from tilewright.ops.mlp.shaders.vulkan_packing import describe, pack
from tilewright.runtime.outputs import new_output
from tilewright.runtime.shader.array import Array
from tilewright.runtime.vulkan.launch import Operand, launch
from tilewright.spec import ceil_div

_FORWARD = Path(__file__).with_name("forward.slang")
_BACKWARD = Path(__file__).with_name("backward.slang")


def forward(x: Array, layers: Layers, out_dtype: str) -> Array:
    tile = x.owner.traits().tile
    return layered.forward(x, layers, out_dtype, lambda run: plans.fits_forward(describe(run, tile)), _forward_run)


def backward(
    x: Array, layers: Layers, grad_out: Array, sums: Sums | None, input_gradient: bool, loss_scale: Array | None
) -> tuple[Array | None, tuple[Array, ...], tuple[Array | None, ...]]:
    if sums is None:
        sums = _zero_sums(x, layers)
    else:
        contract.require_own_memory(sums, x, layers, grad_out)
    traits = x.owner.traits()

    def fits(run: Layers) -> bool:
        return plans.fits_backward(describe(run, traits.tile), traits)

    dx = layered.backward(x, layers, grad_out, sums, input_gradient, loss_scale, fits, _forward_run, _backward_run)
    return dx, *sums


def _forward_run(x: Array, layers: Layers, out_dtype: str) -> Array:
    traits, rows = x.owner.traits(), math.prod(x.shape[:-1])
    network = describe(layers, traits.tile)
    if not plans.fits_forward(network):
        return multiply(
            x, layers.weights[0], layers.biases[0], None, layers.output_activation, False, 1.0, None, out_dtype
        )
    y = new_output(x, (*x.shape[:-1], network[-1].outputs), out_dtype)
    if rows == 0:
        return y
    plan, stride = plans.forward_plan(network, traits), plans.forward_stride(network, traits)
    group_rows = plan.subgroups * plan.row_tiles * traits.tile
    launch(
        _FORWARD,
        ceil_div(rows, group_rows),
        reads={"x": _rows_of(x), "packed": pack(layers, network, transposed=False)},
        writes={"y": _rows_of(y)},
        constants={
            "THREADS": plan.subgroups * traits.lanes,
            "LAYERS": network,
            "ROW_TILES": plan.row_tiles,
            "STRIDE": stride,
            "STAGE_UNITS": group_rows * stride,
        },
        params={"rows": rows},
    )
    return y


def _backward_run(
    x: Array, layers: Layers, grad_out: Array, sums: Sums, input_gradient: bool, loss_scale: Array | None
) -> Array | None:
    traits, rows = x.owner.traits(), math.prod(x.shape[:-1])
    network = describe(layers, traits.tile)
    dx = new_output(x, x.shape, contract.dx_dtype(x, loss_scale)) if input_gradient else None
    if rows == 0:
        return dx
    if not plans.fits_backward(network, traits):
        vulkan_wide.backward(x, layers, grad_out, sums, dx, loss_scale)
        return dx
    plan, slots = plans.backward_plan(network, traits), plans.backward_slots(network, traits)
    block_rows = plan.row_tiles * traits.tile
    widths = (network[0].in_tiles, *(each.out_tiles for each in network))
    totals = {
        f"{name}{index}": Operand(total, atomic=True)
        for name, side in zip(("dweight", "dbias"), sums, strict=True)
        for index, total in enumerate(side)
    }
    packed = pack(layers, network, transposed=True)
    launch(
        _BACKWARD,
        min(ceil_div(rows, block_rows), plan.groups_per_sm * traits.num_sms),
        reads={"x": _rows_of(x), "grad_out": _rows_of(grad_out), "packed": packed, "loss_scale": loss_scale},
        writes={"dx": None if dx is None else _rows_of(dx), **totals},
        constants={
            "THREADS": plan.subgroups * traits.lanes,
            "LAYERS": network,
            "ROW_TILES": plan.row_tiles,
            "SLOTS": slots,
            "STRIDE": slots[-1],
            "STAGE_UNITS": block_rows * slots[-1],
            "ROW_SHARES": tuple(plans.share(plan.row_tiles, width, plan.subgroups) for width in widths),
            "WEIGHT_SHARES": tuple(plans.share(each.out_tiles, each.in_tiles, plan.subgroups) for each in network),
            "BIAS_SHARES": tuple(plans.share(each.out_tiles, 1, plan.subgroups) for each in network),
        },
        params={"rows": rows},
    )
    return dx


def _rows_of(x: Array) -> Operand:
    return Operand(x, 8, x.shape[-1])


def _zero_sums(x: Array, layers: Layers) -> Sums:
    """Views of one array, so that one launch clears them all."""
    parameters = (*layers.weights, *layers.biases)
    *starts, size = accumulate((0 if each is None else each.size for each in parameters), initial=0)
    flat = new_output(x, (size,), "float32")
    x.owner.convert(None, flat)
    views = tuple(
        None if each is None else flat[start : start + each.size].reshape(each.shape)
        for start, each in zip(starts, parameters, strict=True)
    )
    return views[: len(layers.weights)], views[len(layers.weights) :]
