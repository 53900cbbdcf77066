"""Binds the gate's Triton kernel to torch."""

from typing import Any

import torch

from tilewright.ops.activation.triton.gate import backward, forward, stacked_backward, stacked_forward
from tilewright.runtime.triton.binding import bind


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    gate, up, ctx.activation = inputs
    ctx.save_for_backward(gate, up)


def _gradients(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return *gate_gradients(*ctx.saved_tensors, dy, ctx.activation, False), None


def _fake_backward(gate: torch.Tensor, up: torch.Tensor, *rest: Any) -> list[torch.Tensor]:
    returns_y = rest[-1]
    return [like.new_empty(like.shape) for like in (gate, up, gate)[: 2 + returns_y]]


gate_gradients = bind("gated_backward", backward, fake=_fake_backward)
apply_gate = bind("gated", forward, fake=lambda gate, *_: gate.new_empty(gate.shape), save=_save, backward=_gradients)


def _save_stacked(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    both, ctx.activation = inputs
    ctx.save_for_backward(both)


def _stacked_gradients(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return _stacked_backward(*ctx.saved_tensors, dy, ctx.activation), None


# The gradients of two slices would take autograd several more passes to join.
_stacked_backward = bind("stacked_gate_backward", stacked_backward, fake=lambda both, *_: both.new_empty(both.shape))
apply_stacked_gate = bind(
    "stacked_gate",
    stacked_forward,
    fake=lambda both, _: both.new_empty((*both.shape[:-1], both.shape[-1] // 2)),
    save=_save_stacked,
    backward=_stacked_gradients,
)
