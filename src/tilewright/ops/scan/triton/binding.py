"""Binds the gated delta rule's kernels to torch. The backward op has no derivative, so a second one raises."""

from typing import Any

import torch

from tilewright.ops.scan.triton.backward import backward
from tilewright.ops.scan.triton.forward import forward, state_shape
from tilewright.runtime.triton.binding import bind


def _fake_forward(_q: object, k: torch.Tensor, v: torch.Tensor, *rest: Any) -> list[torch.Tensor]:
    *_, offsets, _scale, _normalize_qk, return_state, _corrects = rest
    out = v.new_empty(v.shape)
    return [out, v.new_empty(state_shape(k, v, offsets), dtype=torch.float32)] if return_state else [out]


def _fake_backward(*args: Any) -> list[torch.Tensor]:
    return [x.new_empty(x.shape) for x in args[:6] if x is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    *tensors, ctx.scale, ctx.normalize_qk, _return_state, ctx.corrects = inputs
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors)


def _gradients(ctx: Any, grads: list[Any]) -> tuple[torch.Tensor | None, ...]:
    saved = ctx.saved_tensors
    dout, dfinal = grads[0], grads[1] if len(grads) > 1 else None
    if dout is None:
        dout = saved[2].new_zeros(saved[2].shape)
    gradients = _backward(*saved, dout, dfinal, ctx.scale, ctx.normalize_qk, ctx.corrects)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


_backward = bind("gated_delta_rule_backward", backward, fake=_fake_backward)
_forward = bind("gated_delta_rule", forward, fake=_fake_forward, save=_save, backward=_gradients)


def delta_rule(*arguments: Any, corrects: bool = True) -> list[torch.Tensor]:
    """Takes `forward`'s other arguments."""
    return _forward(*arguments, corrects)
