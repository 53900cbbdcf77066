"""Binds the norm's Triton kernels to torch."""

from typing import Any

import torch

from tilewright.ops.norm.triton import backward as triton_backward
from tilewright.ops.norm.triton import forward as triton_forward
from tilewright.runtime.triton.binding import bind


def _fake_forward(x: torch.Tensor, _weight: object, residual: torch.Tensor | None, *rest: Any) -> list[torch.Tensor]:
    return_sum = rest[-1]
    likes = [x, x if residual is None else residual] if return_sum else [x]
    return [like.new_empty(x.shape) for like in likes]


def _fake_backward(x: torch.Tensor, *rest: Any) -> list[torch.Tensor]:
    _, weight, dy, _, twin_dtype, wants_dw, *_ = rest
    outputs = [x.new_empty(x.shape, dtype=dtype) for dtype in (dy.dtype, twin_dtype) if dtype is not None]
    return [*outputs, weight.new_empty(weight.shape)] if wants_dw else outputs


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    x, weight, residual, post_residual, *ctx.options, return_sum = inputs
    ctx.set_materialize_grads(False)
    ctx.y_dtype = x.dtype
    ctx.twin_dtype = None if residual is None or residual.dtype == x.dtype else residual.dtype
    ctx.post_dtype = None if post_residual is None else post_residual.dtype
    # The sum is one tensor to keep and to read in place of two, unless it was rounded more coarsely than x.
    if return_sum and residual is not None and residual.dtype in (x.dtype, torch.float32):
        ctx.save_for_backward(output[1], None, weight)
    else:
        ctx.save_for_backward(x, residual, weight)


def _gradients(ctx: Any, grads: list[Any]) -> tuple[torch.Tensor | None, ...]:
    wants_x, wants_weight, wants_residual, wants_post = ctx.needs_input_grad[:4]
    dy, dsum = grads[0], grads[1] if len(grads) > 1 else None
    x, *saved = ctx.saved_tensors
    if dy is None:
        dy = x.new_zeros((), dtype=ctx.y_dtype).expand(x.shape)
    twin_dtype = ctx.twin_dtype if wants_residual else None
    outputs = _backward(x, *saved, dy, dsum, twin_dtype, wants_weight, *ctx.options)
    dpost = None
    if wants_post:
        scale = ctx.options[-1]
        dpost = (dy if scale == 1.0 else dy.float() * scale).to(ctx.post_dtype)
    dresidual = outputs[twin_dtype is not None] if wants_residual else None
    return outputs[0] if wants_x else None, outputs[-1] if wants_weight else None, dresidual, dpost, *[None] * 4


_backward = bind("rms_norm_backward", triton_backward.backward, fake=_fake_backward)
normalize = bind("rms_norm", triton_forward.forward, fake=_fake_forward, save=_save, backward=_gradients)
