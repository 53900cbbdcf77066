"""The MLP as torch ops on a flat parameter vector: fused kernels for narrow layers, torch's matmul for a wide one.

A network that does not fit one launch is split in two. `config` only estimates shared memory, so that also happens
when the compiler runs out of it. Autograd saves the parameters and the input of each run of layers. Kernels give first
derivatives, and higher ones differentiate the reference's backward pass.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import torch
from triton.runtime.errors import OutOfResources

from tilewright.ops._common.array_api import full_precision
from tilewright.ops._common.operands import refuse_float64
from tilewright.ops.mlp import contract, layered, reference
from tilewright.ops.mlp.contract import FUSED_WIDTH, Form, GradBuffers, Layers
from tilewright.ops.mlp.triton import config, fused, wide
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.binding import bind, needs_gradient
from tilewright.spec import ceil_div, dtype_name


def forward(x: torch.Tensor, layers: Layers, out_dtype: str) -> torch.Tensor:
    """A wide layer is a run of its own, since computing its input again would cost more than keeping it."""
    return layered.forward(x, layers, out_dtype, _is_narrow, _forward_run)


def backward(
    x: torch.Tensor,
    layers: Layers,
    grad_out: torch.Tensor,
    grads: GradBuffers | None,
    input_gradient: bool,
    loss_scale: torch.Tensor | None,
) -> tuple[torch.Tensor | None, tuple[torch.Tensor, ...], tuple[torch.Tensor | None, ...]]:
    if grads is not None:
        contract.require_own_memory(grads, x, layers, grad_out)
    parameters, form = _flattened(layers.weights, layers.biases), layers.form
    dx, flat = flat_backward(x, parameters, form, grad_out, input_gradient, loss_scale)
    found = form.layers(flat if grads is None else flat.detach())[:2]
    if grads is not None:
        buffers, terms = ([each for side in nest for each in side if each is not None] for nest in (grads, found))
        torch._foreach_add_(buffers, terms)
    return dx, *(grads or found)


def flat_forward(x: torch.Tensor, parameters: torch.Tensor, form: Form, out_dtype: str) -> torch.Tensor:
    refuse_float64("mlp", x, parameters)
    return _forward(x, parameters, *form, getattr(torch, out_dtype))


def flat_backward(
    x: torch.Tensor,
    parameters: torch.Tensor,
    form: Form,
    grad_out: torch.Tensor,
    input_gradient: bool,
    loss_scale: torch.Tensor | None,
) -> tuple[torch.Tensor | None, torch.Tensor]:
    refuse_float64("mlp_backward", x, parameters, grad_out, loss_scale)
    dx, dparameters = _backward(x, parameters, grad_out, loss_scale, *form, input_gradient)
    return dx if input_gradient else None, dparameters


def _is_narrow(layers: Layers) -> bool:
    return max(layers.sizes) <= FUSED_WIDTH


def _forward_run(x: torch.Tensor, layers: Layers, out_dtype: str) -> torch.Tensor:
    if not (_is_narrow(layers) or wide.is_small(x, layers)):
        refuse_float64("mlp", x, *layers.weights, *layers.biases)
        if wide.matches_torch_linear(x, layers, out_dtype) or not needs_gradient(x, *layers.weights, *layers.biases):
            return wide.forward(x, layers, out_dtype)
    return flat_forward(x, _flattened(layers.weights, layers.biases), layers.form, out_dtype)


def _flattened(weights: tuple[torch.Tensor, ...], biases: tuple[torch.Tensor | None, ...]) -> torch.Tensor:
    pairs = zip(weights, biases, strict=True)
    pieces = [each.flatten() for pair in pairs for each in pair if each is not None]
    if len(pieces) == 1:
        return pieces[0]
    # A CPU's autocast refuses to join 16-bit arrays of the dtype that it does not use.
    with nullcontext() if pieces[0].is_cuda else full_precision(pieces[0]):
        return torch.cat(pieces)


def _fake_forward(x: torch.Tensor, parameters: torch.Tensor, sizes: list[int], *rest: Any) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], sizes[-1]), dtype=rest[-1])


def _fake_backward(
    x: torch.Tensor, parameters: torch.Tensor, grad_out: torch.Tensor, loss_scale: torch.Tensor | None, *rest: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    dx = x.new_empty(x.shape, dtype=getattr(torch, contract.dx_dtype(x, loss_scale))) if rest[-1] else x.new_empty(0)
    return dx, parameters.new_empty(parameters.shape, dtype=torch.float32)


def _save_forward(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.settings = inputs[2:-1]


def _first_derivatives(ctx: Any, grad_out: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    needs_dx = ctx.needs_input_grad[0]
    dx, dparameters = _backward(*ctx.saved_tensors, grad_out, None, *ctx.settings, needs_dx)
    return dx if needs_dx else None, dparameters, *[None] * 5


def _save_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.settings = inputs[4:]
    ctx.set_materialize_grads(False)


def _higher_derivatives(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    *saved, loss_scale = ctx.saved_tensors
    *form, input_gradient = ctx.settings
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), full_precision(saved[0]):
        # Views give partial derivatives: grad_out may itself depend on x, and autograd follows that path by itself.
        x, parameters, grad_out = (t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in saved)
        dx, *layer_grads = reference.backward(
            x, Form(*form).layers(parameters), grad_out, None, input_gradient, loss_scale
        )
        results = dx, _flattened(*layer_grads)
        used: list[Any] = [
            pair for pair in zip(results, grads, strict=True) if pair[0] is not None and pair[1] is not None
        ]
        found = torch.autograd.grad(
            [result for result, _ in used], (x, parameters, grad_out), [grad for _, grad in used],
            create_graph=create_graph, materialize_grads=True,
        ) if used else (None,) * 3  # fmt: skip
    return *found, *[None] * 6


def _forward_op(
    x: torch.Tensor,
    parameters: torch.Tensor,
    sizes: Sequence[int],
    biased: Sequence[bool],
    activation: str | None,
    output_activation: str | None,
    out_dtype: torch.dtype,
) -> torch.Tensor:
    form = Form(tuple(sizes), tuple(biased), activation, output_activation)
    return _forward_split(x, parameters.contiguous(), form, out_dtype)


def _backward_op(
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
    dparameters = new_output(x, parameters.shape, torch.float32).zero_()
    dx = _backward_split(x, parameters.contiguous(), form, None, grad_out, dparameters, input_gradient, loss_scale)
    return new_output(x, (0,)) if dx is None else dx, dparameters


def _forward_split(x: torch.Tensor, parameters: torch.Tensor, form: Form, out_dtype: torch.dtype) -> torch.Tensor:
    network, problem = config.describe(form, x)
    if config.fits_forward(problem):
        with suppress(OutOfResources):
            return fused.forward(x, parameters, network, problem, out_dtype)
    if len(form.biased) == 1:
        return wide.forward(x, form.layers(parameters), dtype_name(out_dtype))
    head, tail, at = _split(form, problem, config.fits_forward)
    x = _forward_split(x, parameters[:at], head, x.dtype)
    return _forward_split(x, parameters[at:], tail, out_dtype)


def _backward_split(
    x: torch.Tensor,
    parameters: torch.Tensor,
    form: Form,
    y: torch.Tensor | None,
    grad_out: torch.Tensor,
    dparameters: torch.Tensor,
    input_gradient: bool,
    loss_scale: torch.Tensor | None,
) -> torch.Tensor | None:
    """`dparameters` starts as zeros. `y` is the network's output, if that is at hand."""
    network, problem = config.describe(form, x)
    if config.fits_backward(problem):
        dx = new_output(x, x.shape, getattr(torch, contract.dx_dtype(x, loss_scale))) if input_gradient else None
        try:
            fused.backward(x, parameters, network, problem, grad_out, loss_scale, dx, dparameters)
            return dx
        except OutOfResources:
            # An earlier pass may have run.
            dparameters.zero_()
    if len(form.biased) == 1:
        layer, grads = form.layers(parameters), form.layers(dparameters)
        return wide.backward(x, layer, y, grad_out, grads, input_gradient, loss_scale)
    head, tail, at = _split(form, problem, config.fits_backward)
    hidden = _forward_split(x, parameters[:at], head, x.dtype)
    upstream: Any = _backward_split(hidden, parameters[at:], tail, y, grad_out, dparameters[at:], True, loss_scale)
    return _backward_split(x, parameters[:at], head, hidden, upstream, dparameters[:at], input_gradient, loss_scale)


def _split(form: Form, problem: config.Problem, fits: Callable[[config.Problem], bool]) -> tuple[Form, Form, int]:
    """After the longest run of layers that should fit, or in the middle if the whole should have."""
    count = len(form.biased)
    if fits(problem):
        return form.cut(ceil_div(count, 2))
    lengths = (
        length for length in range(count - 1, 1, -1) if fits(problem._replace(widths=problem.widths[: length + 1]))
    )
    return form.cut(next(lengths, 1))


_backward = bind("mlp_backward", _backward_op, fake=_fake_backward, save=_save_backward, backward=_higher_derivatives)
_forward = bind("mlp", _forward_op, fake=_fake_forward, save=_save_forward, backward=_first_derivatives)
