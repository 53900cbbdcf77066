"""Launches the perceptron's shaders: one for a run of narrow layers, and tiled products for a wide one."""

import math
from functools import partial
from pathlib import Path

from tilewright.ops.linear.shaders.webgpu import multiply
from tilewright.ops.mlp import contract, layered
from tilewright.ops.mlp.contract import Layers, Sums
from tilewright.ops.mlp.shaders import webgpu_plans as plans
from tilewright.runtime.outputs import new_output
from tilewright.runtime.shader.array import Array
from tilewright.runtime.webgpu.launch import Operand, launch
from tilewright.spec import ceil_div

_PACK, _FORWARD, _BACKWARD, _WIDE_BACKWARD = (
    Path(__file__).with_name(f"{name}.wgsl") for name in ("pack", "forward", "backward", "wide_backward")
)
_ROWS_A_SUM = 512


def forward(x: Array, layers: Layers, out_dtype: str) -> Array:
    return layered.forward(x, layers, out_dtype, plans.fits_forward, _forward_run)


def backward(
    x: Array, layers: Layers, grad_out: Array, sums: Sums | None, input_gradient: bool, loss_scale: Array | None
) -> tuple[Array | None, tuple[Array, ...], tuple[Array | None, ...]]:
    if sums is None:
        zeros = partial(x.owner.zeros, dtype="float32")
        dbiases = tuple(None if bias is None else zeros(bias.shape) for bias in layers.biases)
        sums = tuple(zeros(weight.shape) for weight in layers.weights), dbiases
    else:
        contract.require_own_memory(sums, x, layers, grad_out)
    fits = partial(plans.fits_backward, traits=x.owner.traits())
    dx = layered.backward(x, layers, grad_out, sums, input_gradient, loss_scale, fits, _forward_run, _backward_run)
    return dx, *sums


def _forward_run(x: Array, layers: Layers, out_dtype: str) -> Array:
    if not plans.fits_forward(layers):
        return _wide_layer(x, layers, layers.output_activation, out_dtype)
    y = new_output(x, (*x.shape[:-1], layers.sizes[-1]), out_dtype)
    rows, tiles = math.prod(x.shape[:-1]), plans.tiles_of(layers)
    plan = plans.forward_plan(tiles, x.owner.traits())
    launch(
        _FORWARD,
        ceil_div(rows, 4 * plan.quads),
        reads=_inputs(x, layers),
        writes={"y": Operand(y, 4, y.shape[-1])},
        constants=_constants(layers, plan, max(tiles)),
        params={"rows": rows},
    )
    return y


def _backward_run(
    x: Array, layers: Layers, grad_out: Array, sums: Sums, input_gradient: bool, loss_scale: Array | None
) -> Array | None:
    dx = new_output(x, x.shape, contract.dx_dtype(x, loss_scale)) if input_gradient else None
    if not plans.fits_forward(layers):
        _wide_backward(x, layers, grad_out, sums, dx)
        return dx
    rows, tiles = math.prod(x.shape[:-1]), plans.tiles_of(layers)
    plan = plans.backward_plan(tiles, x.owner.traits())
    writes = {"dx": Operand(dx, 4, x.shape[-1])}
    for name, totals in zip(("dweight", "dbias"), sums, strict=True):
        writes |= {f"{name}{index}": Operand(total, atomic=True) for index, total in enumerate(totals)}
    row_tiles = ceil_div(rows, 4 * plan.quads)
    launch(
        _BACKWARD,
        min(row_tiles, plan.most_groups),
        reads=_inputs(x, layers) | {"grad_out": Operand(grad_out, 4, grad_out.shape[-1])},
        writes=writes,
        constants=_constants(layers, plan, sum(tiles)),
        params={"rows": rows, "tiles": row_tiles},
    )
    return dx


def _inputs(x: Array, layers: Layers) -> dict[str, Operand]:
    places = plans.places_of(layers)
    packed = new_output(x, (places[-1].end,), "float32")
    for place, weight, bias in zip(places, layers.weights, layers.biases, strict=True):
        launch(
            _PACK,
            ceil_div(place.end - place.at, 64),
            reads={"weight": weight, "bias": bias},
            writes={"packed": packed[place.at : place.end]},
            constants={"THREADS": 64},
            params={name: getattr(place, name) for name in ("inputs", "outputs", "in_tile", "out_tile")},
        )
    return {"x": Operand(x, 4, x.shape[-1]), "packed": Operand(packed, 4, 4)}


def _constants(layers: Layers, plan: plans.Plan, lines: int) -> dict[str, object]:
    return {
        "THREADS": plan.threads,
        "QUADS": plan.quads,
        "UNROLL": plan.unroll,
        "LINES": lines,
        "PLACES": plans.places_of(layers),
        "ACTIVATION": layers.activation,
        "OUTPUT_ACTIVATION": layers.output_activation,
    }


def _wide_layer(x: Array, layer: Layers, activation: str | None, out_dtype: str) -> Array:
    return multiply(x, layer.weights[0], layer.biases[0], None, activation, False, 1.0, None, out_dtype)


def _wide_backward(x: Array, layer: Layers, grad_out: Array, sums: Sums, dx: Array | None) -> None:
    rows, (inputs, outputs), activation = math.prod(x.shape[:-1]), layer.sizes, layer.output_activation
    z = None if activation is None else _wide_layer(x, layer, None, "float32")

    def product(other: Array, writes: dict[str, Operand], height: int, width: int, depth: int, parts: int) -> None:
        row_tiles, column_tiles = ceil_div(height, 64), ceil_div(width, 128)
        launch(
            _WIDE_BACKWARD,
            row_tiles * column_tiles * parts,
            reads={"grad_out": grad_out, "z": z, "other": other},
            writes={"dx": None} | writes,
            constants={"THREADS": 128, "TILE_ROWS": 64, "DEPTH": depth}
            | {"INPUTS": inputs, "OUTPUTS": outputs, "ACTIVATION": activation},
            params={"rows": rows, "row_tiles": row_tiles, "column_tiles": column_tiles},
        )

    totals = {"dweight": Operand(sums[0][0], atomic=True), "dbias": Operand(sums[1][0], atomic=True)}
    product(x, totals, outputs, inputs + (sums[1][0] is not None), _ROWS_A_SUM, ceil_div(rows, _ROWS_A_SUM))
    if dx is not None:
        product(layer.weights[0], {"dx": Operand(dx)}, rows, inputs, outputs, 1)
