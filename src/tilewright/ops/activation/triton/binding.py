"""Binds the gate's Triton kernel to torch."""

from typing import Any

import torch

from tilewright.ops.activation.triton.gate import backward, forward
from tilewright.runtime.triton.binding import bind


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    gate, up, ctx.activation = inputs
    ctx.save_for_backward(gate, up)


def _gradients(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return *_backward(*ctx.saved_tensors, dy, ctx.activation), None


_backward = bind(
    "gated_backward", backward, fake=lambda gate, up, *_: (gate.new_empty(gate.shape), up.new_empty(up.shape))
)
apply_gate = bind("gated", forward, fake=lambda gate, *_: gate.new_empty(gate.shape), save=_save, backward=_gradients)
