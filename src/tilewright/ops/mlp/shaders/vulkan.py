"""The MLP on Vulkan's cooperative matrices: weight packing, launch settings and launches.

Each call packs the weights into float16 tiles, in a small launch, so the caller keeps no 16-bit copy. A network that
does not fit the fused kernels goes in runs of layers.
"""

import math
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from tilewright.ops.linear.shaders.vulkan import Matrix, launch_gemm, multiply
from tilewright.ops.mlp import contract, layered
from tilewright.ops.mlp.contract import FUSED_WIDTH, GradBuffers, Layers
from tilewright.ops.mlp.shaders.network import Layer, describe, rows_of, subgroup_tiling, zero_grads
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.shader.array import Array
from tilewright.runtime.vulkan.launch import Operand, Operands, Traits, launch
from tilewright.spec import ceil_div

_PACK = Path(__file__).with_name("pack.slang")
# Each layer has code of its own, so this bounds the time to compile.
_MAX_LAYERS = 32
# The float32 accumulators that a workgroup's registers can hold, and those that a thread holds without spilling.
_MAX_ACC, _ACC_PER_THREAD = 40 * 1024, 96
_DELTA = Path(__file__).with_name("wide_delta.slang")
_GRADIENT = Path(__file__).with_name("wide_gradient.slang")
_FORWARD = Path(__file__).with_name("forward.slang")
_BACKWARD = Path(__file__).with_name("backward.slang")


def pack(layers: Layers, network: tuple[Layer, ...], *, transposed: bool) -> Array:
    """The weights' tiles, then room for their transposes, then the biases."""
    first = layers.weights[0]
    traits = first.owner.traits()
    tiles = network[0].first_transposed
    packed = new_output(
        first, (tiles * traits.tile**2 + traits.tile * sum(each.out_tiles for each in network),), "float32"
    )
    reads: Operands = {
        **{f"weight{index}": Operand(weight, 8, weight.shape[1]) for index, weight in enumerate(layers.weights)},
        **{f"bias{index}": bias for index, bias in enumerate(layers.biases)},
    }
    constants = {"THREADS": traits.lanes, "STAGE_UNITS": traits.tile**2 // 8, "LAYERS": network}
    launch(_PACK, tiles, reads=reads, writes={"packed": packed}, constants=constants | {"TRANSPOSED": transposed})
    return packed


class ForwardConfig(NamedTuple):
    subgroups: int
    row_tiles: int  # of one subgroup


class BackwardConfig(NamedTuple):
    subgroups: int
    row_tiles: int  # of one block
    groups_per_sm: int


def fits_forward(network: tuple[Layer, ...]) -> bool:
    return len(network) <= _MAX_LAYERS and all(max(each.inputs, each.outputs) <= FUSED_WIDTH for each in network)


def fits_backward(network: tuple[Layer, ...], traits: Traits) -> bool:
    has_room = _row_tiles_that_fit(backward_slots(network, traits)[-1], traits) > 0
    return fits_forward(network) and has_room and _gradient_tiles(network) * traits.tile**2 <= _MAX_ACC


def forward_stride(network: tuple[Layer, ...], traits: Traits) -> int:
    """In units of 8 values. It is odd, so that rows fall in different banks."""
    return max(each.in_tiles for each in network) * traits.tile // 8 | 1


def backward_slots(network: tuple[Layer, ...], traits: Traits) -> tuple[int, ...]:
    """Where in a staged row each layer's inputs start, then the last layer's outputs, and last the row's stride."""
    widths = (*(each.in_tiles for each in network), network[-1].out_tiles)
    *starts, end = accumulate((width * traits.tile // 8 for width in widths), initial=0)
    return (*starts, end | 1)


@launch_rule("vulkan.mlp")
def forward_config(network: tuple[Layer, ...], traits: Traits) -> ForwardConfig:
    room = _row_tiles_that_fit(forward_stride(network, traits), traits)
    row_tiles = min(2, room)
    return ForwardConfig(min(4, room // row_tiles), row_tiles)


@launch_rule("vulkan.mlp_backward")
def backward_config(network: tuple[Layer, ...], traits: Traits) -> BackwardConfig:
    acc_per_lane = _gradient_tiles(network) * traits.tile**2 // traits.lanes
    row_tiles = min(_row_tiles_that_fit(backward_slots(network, traits)[-1], traits), 4)
    # Eight subgroups to an SM: more would spill their accumulators, or spend longer adding them to memory.
    subgroups = 4 if acc_per_lane <= 4 * _ACC_PER_THREAD else 8
    return BackwardConfig(subgroups, row_tiles, 8 // subgroups)


def _gradient_tiles(network: tuple[Layer, ...]) -> int:
    return sum(each.out_tiles * (each.in_tiles + (each.first_bias is not None)) for each in network)


def _row_tiles_that_fit(stride: int, traits: Traits) -> int:
    return traits.stage_units // (stride * traits.tile)


def _wide_backward(
    x: Array, layer: Layers, grad_out: Array, grads: GradBuffers, dx: Array | None, loss_scale: Array | None
) -> None:
    """One layer too wide to fuse, as tiled matmuls. Accumulates into `grads`, and fills any dx."""
    (weight,), (bias,), ((dweight,), (dbias,)) = layer.weights, layer.biases, grads
    rows, (outputs, inputs) = math.prod(x.shape[:-1]), weight.shape
    delta = new_output(x, (rows, outputs), "float16")
    launch_gemm(
        _DELTA,
        Matrix(x, rows),
        Matrix(weight, outputs),
        # With no activation the slope is 1, whatever the pre-activation.
        k=0 if layer.output_activation is None else inputs,
        reads={"bias": bias, "grad_out": Operand(grad_out, 8, outputs), "loss_scale": loss_scale},
        writes={"delta": Operand(delta, 8, outputs)},
        constants={"ACTIVATION": layer.output_activation},
    )

    def gradient(left: Matrix, right: Matrix, k: int, result: Operand) -> None:
        reads = {"loss_scale": loss_scale}
        launch_gemm(_GRADIENT, left, right, k, reads=reads, writes={"result": result}, split_k=result.atomic)

    by_outputs = Matrix(delta, outputs, transposed=True)
    gradient(by_outputs, Matrix(x, inputs, transposed=True), rows, Operand(dweight, atomic=True))
    if dbias is not None:
        gradient(by_outputs, Matrix(None, 1), rows, Operand(dbias, atomic=True))
    if dx is not None:
        gradient(Matrix(delta, rows), Matrix(weight, inputs, transposed=True), outputs, Operand(dx, 8, inputs))


def forward(x: Array, layers: Layers, out_dtype: str) -> Array:
    tile = x.owner.traits().tile
    return layered.forward(x, layers, out_dtype, lambda run: fits_forward(describe(run, tile)), _forward_run)


def backward(
    x: Array, layers: Layers, grad_out: Array, grads: GradBuffers | None, input_gradient: bool, loss_scale: Array | None
) -> tuple[Array | None, tuple[Array, ...], tuple[Array | None, ...]]:
    if grads is None:
        grads = zero_grads(x, layers)
    else:
        contract.require_own_memory(grads, x, layers, grad_out)
    traits = x.owner.traits()

    def fits(run: Layers) -> bool:
        return fits_backward(describe(run, traits.tile), traits)

    dx = layered.backward(x, layers, grad_out, grads, input_gradient, loss_scale, fits, _forward_run, _backward_run)
    return dx, *grads


def _forward_run(x: Array, layers: Layers, out_dtype: str) -> Array:
    traits, rows = x.owner.traits(), math.prod(x.shape[:-1])
    network = describe(layers, traits.tile)
    if not fits_forward(network):
        return multiply(
            x, layers.weights[0], layers.biases[0], None, layers.output_activation, False, 1.0, None, out_dtype
        )
    y = new_output(x, (*x.shape[:-1], network[-1].outputs), out_dtype)
    if rows == 0:
        return y
    config, stride = forward_config(network, traits), forward_stride(network, traits)
    group_rows = config.subgroups * config.row_tiles * traits.tile
    launch(
        _FORWARD,
        ceil_div(rows, group_rows),
        reads={"x": rows_of(x), "packed": pack(layers, network, transposed=False)},
        writes={"y": rows_of(y)},
        constants={
            "THREADS": config.subgroups * traits.lanes,
            "LAYERS": network,
            "ROW_TILES": config.row_tiles,
            "STRIDE": stride,
            "STAGE_UNITS": group_rows * stride,
        },
        params={"rows": rows},
    )
    return y


def _backward_run(
    x: Array, layers: Layers, grad_out: Array, grads: GradBuffers, input_gradient: bool, loss_scale: Array | None
) -> Array | None:
    traits, rows = x.owner.traits(), math.prod(x.shape[:-1])
    network = describe(layers, traits.tile)
    dx = new_output(x, x.shape, contract.dx_dtype(x, loss_scale)) if input_gradient else None
    if rows == 0:
        return dx
    if not fits_backward(network, traits):
        _wide_backward(x, layers, grad_out, grads, dx, loss_scale)
        return dx
    config, slots = backward_config(network, traits), backward_slots(network, traits)
    block_rows = config.row_tiles * traits.tile
    widths = (network[0].in_tiles, *(each.out_tiles for each in network))
    buffers = {
        f"{name}{index}": Operand(total, atomic=True)
        for name, side in zip(("dweight", "dbias"), grads, strict=True)
        for index, total in enumerate(side)
    }
    packed = pack(layers, network, transposed=True)
    launch(
        _BACKWARD,
        min(ceil_div(rows, block_rows), config.groups_per_sm * traits.num_sms),
        reads={"x": rows_of(x), "grad_out": rows_of(grad_out), "packed": packed, "loss_scale": loss_scale},
        writes={"dx": None if dx is None else rows_of(dx), **buffers},
        constants={
            "THREADS": config.subgroups * traits.lanes,
            "LAYERS": network,
            "ROW_TILES": config.row_tiles,
            "SLOTS": slots,
            "STRIDE": slots[-1],
            "STAGE_UNITS": block_rows * slots[-1],
            "ROW_TILINGS": tuple(subgroup_tiling(config.row_tiles, width, config.subgroups) for width in widths),
            "WEIGHT_TILINGS": tuple(
                subgroup_tiling(each.out_tiles, each.in_tiles, config.subgroups) for each in network
            ),
            "BIAS_TILINGS": tuple(subgroup_tiling(each.out_tiles, 1, config.subgroups) for each in network),
        },
        params={"rows": rows},
    )
    return dx
