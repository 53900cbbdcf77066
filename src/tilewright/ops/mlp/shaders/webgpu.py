"""The MLP on WebGPU: one fused shader for a run of narrow layers, and tiled matmuls for a wide one.

The fused shaders here multiply in float32. Those for tensor cores are launched by `tensor.py`.
"""

import math
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from tilewright.ops._common.shaders.limits import launch_within_limits
from tilewright.ops.linear.shaders.webgpu import multiply
from tilewright.ops.mlp import contract, layered
from tilewright.ops.mlp.contract import FUSED_WIDTH, GradBuffers, Layers
from tilewright.ops.mlp.shaders import tensor
from tilewright.ops.mlp.shaders.network import zero_grads
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.shader.array import Array
from tilewright.runtime.webgpu.device import Traits
from tilewright.runtime.webgpu.launch import Operand, launch
from tilewright.spec import ceil_div, dtype_of, next_power_of_two

_MAX_THREADS = 256
_MAX_REGISTERS = 224
# Each layer's two gradients take a binding and an immediate each. The other operands may span several bindings.
_MAX_LAYERS = 8
_OTHER_BINDINGS = 8
_PACK, _FORWARD, _BACKWARD, _WIDE_BACKWARD = (
    Path(__file__).with_name(f"{name}.wgsl") for name in ("pack", "forward", "backward", "wide_backward")
)
_SPLIT_K_ROWS = 512


class LayerLayout(NamedTuple):
    inputs: int
    outputs: int
    in_tile: int
    out_tile: int
    has_bias: bool
    offset: int
    line: int  # of its inputs, when the backward pass keeps every layer's

    @property
    def bias_offset(self) -> int:
        return self.offset + self.in_tile * self.out_tile

    @property
    def end(self) -> int:
        return self.bias_offset + (self.in_tile + 1) * self.out_tile


class Config(NamedTuple):
    quads: int  # of samples, in a tile
    threads: int
    unroll: int
    max_groups: int = 0


def layouts_of(layers: Layers) -> tuple[LayerLayout, ...]:
    layouts, offset, line = [], 0, 0
    for (inputs, outputs), bias in zip(pairwise(layers.sizes), layers.biases, strict=True):
        layouts.append(LayerLayout(inputs, outputs, _padded(inputs), _padded(outputs), bias is not None, offset, line))
        offset, line = layouts[-1].end, line + layouts[-1].in_tile
    return tuple(layouts)


def padded_widths(layers: Layers) -> tuple[int, ...]:
    return tuple(map(_padded, layers.sizes))


def fits_forward(layers: Layers) -> bool:
    return max(layers.sizes) <= FUSED_WIDTH


def fits_backward(layers: Layers, traits: Traits) -> bool:
    count, widths = len(layers.weights), padded_widths(layers)
    return (
        fits_forward(layers)
        and count <= min(_MAX_LAYERS, (traits.binding_count - _OTHER_BINDINGS) // 2)
        and _quads(sum(widths), traits) >= 2
        and _registers(widths, _MAX_THREADS) <= _MAX_REGISTERS
    )


@launch_rule("webgpu.mlp")
def forward_config(widths: tuple[int, ...], traits: Traits) -> Config:
    quads = min(_quads(max(widths), traits), 8)
    return Config(quads, max(quads * max(widths[1:]) // 16, quads), 4 if traits.is_gpu else 1)


@launch_rule("webgpu.mlp_backward")
def backward_config(widths: tuple[int, ...], traits: Traits) -> Config:
    quads = min(_quads(sum(widths), traits), 4 * _MAX_THREADS // next_power_of_two(max(widths)), 16)
    threads = next_power_of_two(max(quads, 4) * max(widths) // 4)
    while threads < _MAX_THREADS and _registers(widths, threads) > _MAX_REGISTERS // 2:
        threads *= 2
    return Config(quads, threads, 4 if traits.is_gpu else 1, 528 if traits.is_gpu else 4)


def _padded(width: int) -> int:
    return 8 * ceil_div(width, 8)


def _quads(lines: int, traits: Traits) -> int:
    """The largest power of two that workgroup memory holds, or 0."""
    return 1 << max(traits.shared_bytes // (16 * lines) - 1, 0).bit_length() >> 1


def _registers(widths: tuple[int, ...], threads: int) -> int:
    """For the accumulators and the slopes."""
    return 16 * (sum(ceil_div(a * b // 16, threads) for a, b in pairwise(widths)) + len(widths) - 2)


def forward(x: Array, layers: Layers, out_dtype: str) -> Array:
    fits = partial(tensor.fits_forward, x) if tensor.applies(x) else fits_forward
    return layered.forward(x, layers, out_dtype, fits, _forward_run)


def backward(
    x: Array, layers: Layers, grad_out: Array, grads: GradBuffers | None, input_gradient: bool, loss_scale: Array | None
) -> tuple[Array | None, tuple[Array, ...], tuple[Array | None, ...]]:
    if grads is None:
        grads = zero_grads(x, layers)
    else:
        contract.require_own_memory(grads, x, layers, grad_out)
    traits = x.owner.traits()
    fits = partial(tensor.fits_backward, x) if tensor.applies(x) else partial(fits_backward, traits=traits)
    run = partial(_backward_run, x)
    dx = layered.backward(x, layers, grad_out, grads, input_gradient, loss_scale, fits, _forward_run, run)
    return dx, *grads


def _forward_run(x: Array, layers: Layers, out_dtype: str) -> Array:
    if not fits_forward(layers):
        return _wide_layer(x, layers, layers.output_activation, out_dtype)
    y = new_output(x, (*x.shape[:-1], layers.sizes[-1]), out_dtype)
    if tensor.applies(x) and tensor.fits_forward(x, layers):
        tensor.forward(x, layers, y)
        return y
    rows, widths = math.prod(x.shape[:-1]), padded_widths(layers)
    config = forward_config(widths, x.owner.traits())
    launch_within_limits(
        _FORWARD,
        ceil_div(rows, 4 * config.quads),
        reads=_inputs(x, layers),
        writes={"y": Operand(y, 4, y.shape[-1])},
        constants=_constants(layers, config, max(widths)),
        params={"rows": rows},
        group_flops=8 * config.quads * sum(a * b for a, b in pairwise(widths)),
    )
    return y


def _backward_run(
    first: Array,
    x: Array,
    layers: Layers,
    grad_out: Array,
    grads: GradBuffers,
    input_gradient: bool,
    loss_scale: Array | None,
) -> Array | None:
    # Between runs, a gradient keeps the range that it came with.
    dtype = contract.dx_dtype(x, loss_scale)
    if x is not first and dtype == "float16":
        dtype = dtype_of(grad_out)
    dx = new_output(x, x.shape, dtype) if input_gradient else None
    if not fits_forward(layers):
        _wide_backward(x, layers, grad_out, grads, dx)
        return dx
    if tensor.applies(x) and tensor.fits_backward(x, layers):
        tensor.backward(x, layers, grad_out, grads, dx, loss_scale)
        return dx
    rows, widths = math.prod(x.shape[:-1]), padded_widths(layers)
    config = backward_config(widths, x.owner.traits())
    writes = {"dx": Operand(dx, 4, x.shape[-1])}
    for name, buffers in zip(("dweight", "dbias"), grads, strict=True):
        writes |= {f"{name}{index}": Operand(buffer, atomic=True) for index, buffer in enumerate(buffers)}
    row_tiles = ceil_div(rows, 4 * config.quads)
    launch(
        _BACKWARD,
        min(row_tiles, config.max_groups),
        reads=_inputs(x, layers) | {"grad_out": Operand(grad_out, 4, grad_out.shape[-1])},
        writes=writes,
        constants=_constants(layers, config, sum(widths)),
        params={"rows": rows, "tiles": row_tiles},
    )
    return dx


def _inputs(x: Array, layers: Layers) -> dict[str, Operand]:
    layouts = layouts_of(layers)
    packed = new_output(x, (layouts[-1].end,), "float32")
    for layout, weight, bias in zip(layouts, layers.weights, layers.biases, strict=True):
        launch(
            _PACK,
            ceil_div(layout.end - layout.offset, 64),
            reads={"weight": weight, "bias": bias},
            writes={"packed": packed[layout.offset : layout.end]},
            constants={"THREADS": 64},
            params={name: getattr(layout, name) for name in ("inputs", "outputs", "in_tile", "out_tile")},
        )
    return {"x": Operand(x, 4, x.shape[-1]), "packed": Operand(packed, 4, 4)}


def _constants(layers: Layers, config: Config, lines: int) -> dict[str, object]:
    return {
        "THREADS": config.threads,
        "QUADS": config.quads,
        "UNROLL": config.unroll,
        "LINES": lines,
        "LAYERS": layouts_of(layers),
        "ACTIVATION": layers.activation,
        "OUTPUT_ACTIVATION": layers.output_activation,
    }


def _wide_layer(x: Array, layer: Layers, activation: str | None, out_dtype: str) -> Array:
    return multiply(x, layer.weights[0], layer.biases[0], None, activation, False, 1.0, None, out_dtype)


def _wide_backward(x: Array, layer: Layers, grad_out: Array, grads: GradBuffers, dx: Array | None) -> None:
    rows, (inputs, outputs), activation = math.prod(x.shape[:-1]), layer.sizes, layer.output_activation
    z = None if activation is None else _wide_layer(x, layer, None, "float32")

    def matmul(other: Array, writes: dict[str, Operand], m: int, n: int, k: int, splits: int) -> None:
        row_tiles, column_tiles = ceil_div(m, 64), ceil_div(n, 128)
        launch_within_limits(
            _WIDE_BACKWARD,
            row_tiles * column_tiles * splits,
            reads={"grad_out": grad_out, "z": z, "other": other},
            writes={"dx": None} | writes,
            constants={"THREADS": 128, "BLOCK_M": 64, "K": k}
            | {"INPUTS": inputs, "OUTPUTS": outputs, "ACTIVATION": activation},
            params={"rows": rows, "row_tiles": row_tiles, "column_tiles": column_tiles},
            group_flops=2 * 64 * 128 * k,
        )

    buffers = {"dweight": Operand(grads[0][0], atomic=True), "dbias": Operand(grads[1][0], atomic=True)}
    matmul(x, buffers, outputs, inputs + (grads[1][0] is not None), _SPLIT_K_ROWS, ceil_div(rows, _SPLIT_K_ROWS))
    if dx is not None:
        matmul(layer.weights[0], {"dx": Operand(dx)}, rows, inputs, outputs, 1)
