"""The perceptron on a flat vector of parameters: fused kernels for narrow layers, torch's matmul for a wide one."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import torch
from triton.runtime.errors import OutOfResources

from tilewright.ops.activation import triton_gate
from tilewright.ops.linear.autograd import multiply
from tilewright.ops.mlp import contract, layered, triton_backward, triton_forward
from tilewright.ops.mlp import triton_plans as plans
from tilewright.ops.mlp.contract import Layers, Sums
from tilewright.runtime.outputs import new_output
from tilewright.spec import ceil_div, dtype_name


def flattened(layers: Layers) -> torch.Tensor:
    """Each layer's weight, then its bias."""
    pairs = zip(layers.weights, layers.biases, strict=True)
    return torch.cat([each.reshape(-1) for pair in pairs for each in pair if each is not None])


def unflattened(flat: torch.Tensor, sizes: Sequence[int], biased: Sequence[bool]) -> Sums:
    shapes = [(outputs, inputs) for inputs, outputs in zip(sizes[:-1], sizes[1:], strict=True)]  # noqa: RUF007
    counts = [count for shape, has in zip(shapes, biased, strict=True) for count in (math.prod(shape), has * shape[0])]
    pieces = flat.split(counts)
    weights = tuple(piece.view(shape) for piece, shape in zip(pieces[::2], shapes, strict=True))
    return weights, tuple(piece if has else None for piece, has in zip(pieces[1::2], biased, strict=True))


def forward(
    x: torch.Tensor,
    parameters: torch.Tensor,
    sizes: Sequence[int],
    biased: Sequence[bool],
    activation: str | None,
    output_activation: str | None,
    out_dtype: torch.dtype,
) -> torch.Tensor:
    layers = Layers(*unflattened(parameters.detach(), sizes, biased), activation, output_activation)
    return layered.forward(x.detach(), layers, dtype_name(out_dtype), partial(plans.fits_forward, x=x), _forward_run)


def backward(
    x: torch.Tensor,
    parameters: torch.Tensor,
    grad_out: torch.Tensor,
    loss_scale: torch.Tensor | None,
    sizes: Sequence[int],
    biased: Sequence[bool],
    activation: str | None,
    output_activation: str | None,
    input_gradient: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """dx, which is empty without `input_gradient`, and the gradient of the parameters."""
    layers = Layers(*unflattened(parameters.detach(), sizes, biased), activation, output_activation)
    flat_sums = new_output(x, parameters.shape, torch.float32).zero_()
    dx = layered.backward(
        x.detach(), layers, grad_out.detach(), unflattened(flat_sums, sizes, biased), input_gradient, loss_scale,
        partial(plans.fits_backward, x=x), _forward_run, _backward_run,
    )  # fmt: skip
    return x.new_empty(0) if dx is None else dx, flat_sums


def _forward_run(x: torch.Tensor, layers: Layers, out_dtype: str) -> torch.Tensor:
    if plans.fits_forward(layers, x):
        with suppress(OutOfResources):
            return triton_forward.forward(x, layers, getattr(torch, out_dtype))
    if len(layers.weights) == 1:
        return _wide_layer(x, layers, layers.output_activation, out_dtype)
    return layered.forward(x, layers, out_dtype, _halves_of(layers), _forward_run)


def _backward_run(
    x: torch.Tensor,
    layers: Layers,
    grad_out: torch.Tensor,
    sums: Sums,
    input_gradient: bool,
    loss_scale: torch.Tensor | None,
) -> torch.Tensor | None:
    if plans.fits_backward(layers, x):
        dx = new_output(x, x.shape, getattr(torch, contract.dx_dtype(x, loss_scale))) if input_gradient else None
        try:
            triton_backward.backward(x, layers, grad_out, loss_scale, dx, sums[0][0])
            return dx
        except OutOfResources:
            # An earlier pass may have run. The sums were zeros before it.
            torch._foreach_zero_([total for side in sums for total in side if total is not None])
    if len(layers.weights) == 1:
        return _wide_backward(x, layers, grad_out, sums, input_gradient, loss_scale)
    return layered.backward(
        x, layers, grad_out, sums, input_gradient, loss_scale, _halves_of(layers), _forward_run, _backward_run
    )


def _halves_of(layers: Layers) -> layered.Fits:
    """The plans only estimate shared memory. Where the compiler asks for more than there is, the run is halved."""
    return lambda part: len(part.weights) <= ceil_div(len(layers.weights), 2)


def _wide_layer(x: torch.Tensor, layer: Layers, activation: str | None, out_dtype: str) -> torch.Tensor:
    return multiply(x, layer.weights[0].to(x.dtype), layer.biases[0], None, activation, False, 1.0, None, out_dtype)


def _wide_backward(
    x: torch.Tensor,
    layer: Layers,
    grad_out: torch.Tensor,
    sums: Sums,
    input_gradient: bool,
    loss_scale: torch.Tensor | None,
) -> torch.Tensor | None:
    (inputs, outputs), (dweight,), (dbias,) = layer.sizes, *sums
    scale = x.new_ones((), dtype=torch.float32) if loss_scale is None else loss_scale.reshape(())
    delta = grad_out
    if layer.output_activation is not None or loss_scale is not None:
        z = _wide_layer(x, layer, None, "float32")
        delta = triton_gate.backward(z, scale.repeat(outputs).expand(z.shape), delta, layer.output_activation)[0]
    delta = delta.to(x.dtype).reshape(-1, outputs)

    def product(left: torch.Tensor, right: torch.Tensor, dtype: str) -> torch.Tensor:
        return multiply(left, right.T, None, None, None, False, 1.0, None, dtype)

    dweight.addcdiv_(product(delta.T, x.reshape(-1, inputs), "float32"), scale)
    if dbias is not None:
        dbias.addcdiv_(delta.sum(0, dtype=torch.float32), scale)
    if not input_gradient:
        return None
    dx = product(delta, layer.weights[0].to(x.dtype), contract.dx_dtype(x, loss_scale)).reshape(x.shape)
    return dx if loss_scale is None else dx / scale
