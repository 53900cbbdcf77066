"""Calls a layer's Linear modules. Plain ones share an autograd node, which saves passes over memory."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from tilewright.hf.stock import is_plain_linear
from tilewright.ops._common.dispatch import kernels
from tilewright.ops._common.operands import autocast, common_backend
from tilewright.ops.activation import gated
from tilewright.runtime.fast_path.private import is_traced


def project(x: torch.Tensor, *linears: Any) -> Sequence[torch.Tensor]:
    # Left to autocast, each projection would make and save a copy of its own.
    (x,) = autocast(x)
    if len(linears) > 1 and x.requires_grad and _is_eager_training() and all(map(is_plain_linear, linears)):
        return _Projections.apply(x, *autocast(*(each.weight for each in linears), *(each.bias for each in linears)))
    return [linear(x) for linear in linears]


def gate_and_project(gate: torch.Tensor, up: torch.Tensor, activation: str, linear: Any) -> torch.Tensor:
    # The gradient of a frozen weight needs no input.
    is_trained = _is_eager_training() and is_plain_linear(linear) and linear.weight.requires_grad
    if is_trained and common_backend("gated", gate, up) == "triton":
        gate, weight, bias = autocast(gate, linear.weight, linear.bias)
        return _GatedProjection.apply(gate, up, weight, bias, activation)
    return linear(gated(gate, up, activation=activation))


def _is_eager_training() -> bool:
    return torch.is_grad_enabled() and not torch.compiler.is_compiling() and not is_traced()


def _rows(x: torch.Tensor) -> torch.Tensor:
    return x.reshape(-1, x.shape[-1])


class _Projections(torch.autograd.Function):
    """Takes x, the weights and then the biases. Each GEMM adds to x's gradient, where torch would launch the adds."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, *parameters: Any) -> tuple[torch.Tensor, ...]:
        count = len(parameters) // 2
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1 : count + 1]) else None, *parameters[:count])
        ctx.shape = x.shape
        return tuple(functional.linear(x, parameters[at], parameters[count + at]) for at in range(count))

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        rows, needed = [_rows(each) for each in grads], ctx.needs_input_grad[1:]
        dx = rows[0] @ weights[0]
        for dy, weight in zip(rows[1:], weights[1:], strict=True):
            dx.addmm_(dy, weight)
        dweights = [dy.T @ _rows(x) if needs else None for dy, needs in zip(rows, needed, strict=False)]
        dbiases = [dy.sum(0) if needs else None for dy, needs in zip(rows, needed[len(rows) :], strict=True)]
        return dx.view(ctx.shape), *dweights, *dbiases


class _GatedProjection(torch.autograd.Function):
    """Does not keep the gate's result, a fifth of a layer's activations: its backward kernel gives that again."""

    @staticmethod
    def forward(
        ctx: Any, gate: torch.Tensor, up: torch.Tensor, weight: torch.Tensor, bias: Any, activation: str
    ) -> torch.Tensor:
        ctx.save_for_backward(gate, up, weight)
        ctx.activation = activation
        return functional.linear(gated(gate, up, activation=activation), weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gate, up, weight = ctx.saved_tensors
        dgate, dup, y = kernels("activation", "triton").gate_gradients(gate, up, dy @ weight, ctx.activation, True)
        rows = _rows(dy)
        return dgate, dup, rows.T @ _rows(y), rows.sum(0) if ctx.needs_input_grad[3] else None, None
