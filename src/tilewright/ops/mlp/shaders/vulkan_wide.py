"""The gradients of one layer that is too wide for the fused Vulkan kernel, as three tiled products."""

import math
from pathlib import Path

from tilewright.ops.linear.shaders.vulkan import Factor, launch_product
from tilewright.ops.mlp.contract import Layers, Sums
from tilewright.runtime.outputs import new_output
from tilewright.runtime.shader.array import Array
from tilewright.runtime.vulkan.launch import Operand

_DELTA = Path(__file__).with_name("wide_delta.slang")
_GRADIENT = Path(__file__).with_name("wide_gradient.slang")


def backward(x: Array, layer: Layers, grad_out: Array, sums: Sums, dx: Array | None, loss_scale: Array | None) -> None:
    """Adds into the sums, and fills any dx."""
    (weight,), (bias,), ((dweight,), (dbias,)) = layer.weights, layer.biases, sums
    rows, (outputs, inputs) = math.prod(x.shape[:-1]), weight.shape
    delta = new_output(x, (rows, outputs), "float16")
    launch_product(
        _DELTA,
        Factor(x, rows),
        Factor(weight, outputs),
        # With no activation the slope is 1, whatever the sums.
        depth=0 if layer.output_activation is None else inputs,
        reads={"bias": bias, "grad_out": Operand(grad_out, 8, outputs), "loss_scale": loss_scale},
        writes={"delta": Operand(delta, 8, outputs)},
        constants={"ACTIVATION": layer.output_activation},
    )

    def gradient(left: Factor, right: Factor, depth: int, result: Operand) -> None:
        reads = {"loss_scale": loss_scale}
        launch_product(_GRADIENT, left, right, depth, reads=reads, writes={"result": result}, split=result.atomic)

    by_outputs = Factor(delta, outputs, transposed=True)
    gradient(by_outputs, Factor(x, inputs, transposed=True), rows, Operand(dweight, atomic=True))
    if dbias is not None:
        gradient(by_outputs, Factor(None, 1), rows, Operand(dbias, atomic=True))
    if dx is not None:
        gradient(Factor(delta, rows), Factor(weight, inputs, transposed=True), outputs, Operand(dx, 8, inputs))
