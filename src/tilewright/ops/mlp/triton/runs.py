"""The perceptron on a flat vector of parameters: fused kernels for narrow layers, torch's matmul for a wide one.

A network that one launch cannot take is cut in two. The plans only estimate shared memory, so that also happens where
the compiler asks for more than there is.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from triton.runtime.errors import OutOfResources

from tilewright.ops.mlp import contract
from tilewright.ops.mlp.contract import Form
from tilewright.ops.mlp.triton import backward as triton_backward
from tilewright.ops.mlp.triton import config as plans
from tilewright.ops.mlp.triton import forward as triton_forward
from tilewright.ops.mlp.triton import wide as triton_wide
from tilewright.runtime.outputs import new_output
from tilewright.spec import ceil_div, dtype_name


def forward(
    x: torch.Tensor,
    parameters: torch.Tensor,
    sizes: Sequence[int],
    biased: Sequence[bool],
    activation: str | None,
    output_activation: str | None,
    out_dtype: torch.dtype,
) -> torch.Tensor:
    form = Form(tuple(sizes), tuple(biased), activation, output_activation)
    return _forward(x, parameters.contiguous(), form, out_dtype)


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
    form = Form(tuple(sizes), tuple(biased), activation, output_activation)
    totals = new_output(x, parameters.shape, torch.float32).zero_()
    dx = _backward(x, parameters.contiguous(), form, None, grad_out, totals, input_gradient, loss_scale)
    return new_output(x, (0,)) if dx is None else dx, totals


def _forward(x: torch.Tensor, parameters: torch.Tensor, form: Form, out_dtype: torch.dtype) -> torch.Tensor:
    network, shape = plans.describe(form, x)
    if plans.fits_forward(shape):
        with suppress(OutOfResources):
            return triton_forward.forward(x, parameters, network, shape, out_dtype)
    if len(form.biased) == 1:
        return triton_wide.forward(x, form.layers(parameters), dtype_name(out_dtype))
    head, tail, at = _cut(form, shape, plans.fits_forward)
    x = _forward(x, parameters[:at], head, x.dtype)
    return _forward(x, parameters[at:], tail, out_dtype)


def _backward(
    x: torch.Tensor,
    parameters: torch.Tensor,
    form: Form,
    y: torch.Tensor | None,
    grad_out: torch.Tensor,
    totals: torch.Tensor,
    input_gradient: bool,
    loss_scale: torch.Tensor | None,
) -> torch.Tensor | None:
    """`totals` starts as zeros. `y` is the network's output, if that is at hand."""
    network, shape = plans.describe(form, x)
    if plans.fits_backward(shape):
        dx = new_output(x, x.shape, getattr(torch, contract.dx_dtype(x, loss_scale))) if input_gradient else None
        try:
            triton_backward.backward(x, parameters, network, shape, grad_out, loss_scale, dx, totals)
            return dx
        except OutOfResources:
            # An earlier pass may have run.
            totals.zero_()
    if len(form.biased) == 1:
        layer, sums = form.layers(parameters), form.layers(totals)
        return triton_wide.backward(x, layer, y, grad_out, sums, input_gradient, loss_scale)
    head, tail, at = _cut(form, shape, plans.fits_backward)
    hidden = _forward(x, parameters[:at], head, x.dtype)
    upstream: Any = _backward(hidden, parameters[at:], tail, y, grad_out, totals[at:], True, loss_scale)
    return _backward(x, parameters[:at], head, hidden, upstream, totals[:at], input_gradient, loss_scale)


def _cut(form: Form, shape: plans.Shape, fits: Callable[[plans.Shape], bool]) -> tuple[Form, Form, int]:
    """After the longest run of layers that the plans allow, or in the middle if they allowed the whole."""
    count = len(form.biased)
    if fits(shape):
        return form.cut(ceil_div(count, 2))
    lengths = (length for length in range(count - 1, 1, -1) if fits(shape._replace(tiles=shape.tiles[: length + 1])))
    return form.cut(next(lengths, 1))
