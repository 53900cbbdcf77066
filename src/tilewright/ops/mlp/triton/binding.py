"""Binds the perceptron's Triton kernels to torch. It saves the parameters, and the input of each run of layers.

Kernels give the first derivatives. Higher ones differentiate the reference's backward pass.
"""

from contextlib import nullcontext
from typing import Any

import torch

from tilewright.ops._common.array_api import full_precision
from tilewright.ops._common.operands import refuse_float64
from tilewright.ops.mlp import contract, layered, reference
from tilewright.ops.mlp.contract import FUSED_WIDTH, Form, Layers, Sums
from tilewright.ops.mlp.triton import runs as triton_runs
from tilewright.ops.mlp.triton import wide as triton_wide
from tilewright.runtime.triton.binding import bind, needs_gradient


def forward(x: torch.Tensor, layers: Layers, out_dtype: str) -> torch.Tensor:
    """A wide layer is a run of its own, since computing its input again would cost more than keeping it."""
    return layered.forward(x, layers, out_dtype, _is_narrow, _forward_run)


def backward(
    x: torch.Tensor,
    layers: Layers,
    grad_out: torch.Tensor,
    sums: Sums | None,
    input_gradient: bool,
    loss_scale: torch.Tensor | None,
) -> tuple[torch.Tensor | None, tuple[torch.Tensor, ...], tuple[torch.Tensor | None, ...]]:
    if sums is not None:
        contract.require_own_memory(sums, x, layers, grad_out)
    parameters, form = _flattened(layers.weights, layers.biases), layers.form
    dx, flat = flat_backward(x, parameters, form, grad_out, input_gradient, loss_scale)
    found = form.layers(flat if sums is None else flat.detach())[:2]
    if sums is not None:
        totals, terms = ([each for side in nest for each in side if each is not None] for nest in (sums, found))
        torch._foreach_add_(totals, terms)
    return dx, *(sums or found)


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
    if not (_is_narrow(layers) or triton_wide.is_small(x, layers)):
        refuse_float64("mlp", x, *layers.weights, *layers.biases)
        if triton_wide.is_torchs_own(x, layers, out_dtype) or not needs_gradient(x, *layers.weights, *layers.biases):
            return triton_wide.forward(x, layers, out_dtype)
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
    goes_on = torch.is_grad_enabled()
    with torch.enable_grad(), full_precision(saved[0]):
        # Fresh names for them: grad_out may itself depend on x, and autograd follows that path by itself.
        x, parameters, grad_out = (t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in saved)
        dx, *sums = reference.backward(x, Form(*form).layers(parameters), grad_out, None, input_gradient, loss_scale)
        results = dx, _flattened(*sums)
        used: list[Any] = [
            pair for pair in zip(results, grads, strict=True) if pair[0] is not None and pair[1] is not None
        ]
        found = torch.autograd.grad(
            [result for result, _ in used], (x, parameters, grad_out), [grad for _, grad in used],
            create_graph=goes_on, materialize_grads=True,
        ) if used else (None,) * 3  # fmt: skip
    return *found, *[None] * 6


_backward = bind(
    "mlp_backward", triton_runs.backward, fake=_fake_backward, save=_save_backward, backward=_higher_derivatives
)
_forward = bind("mlp", triton_runs.forward, fake=_fake_forward, save=_save_forward, backward=_first_derivatives)
