"""Binds the norm's kernels to torch: the shapes that torch.compile needs, and the derivative."""

from typing import Any

import torch

from tilewright.ops.norm.triton.backward import backward
from tilewright.ops.norm.triton.forward import forward
from tilewright.runtime.triton.binding import bind


def _fake_forward(x: torch.Tensor, _weight: object, residual: torch.Tensor | None, *rest: Any) -> list[torch.Tensor]:
    return_sum = rest[-1]
    likes = [x, x if residual is None else residual] if return_sum else [x]
    return [like.new_empty(x.shape) for like in likes]


def _fake_backward(x: torch.Tensor, *rest: Any) -> list[torch.Tensor]:
    _, weight, dy, _, dresidual_dtype, needs_dw, *_ = rest
    outputs = [x.new_empty(x.shape, dtype=dtype) for dtype in (dy.dtype, dresidual_dtype) if dtype is not None]
    return [*outputs, weight.new_empty(weight.shape)] if needs_dw else outputs


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    x, weight, residual, post_residual, ctx.eps, ctx.weight_offset, ctx.scale, return_sum = inputs
    ctx.set_materialize_grads(False)
    ctx.y_dtype = x.dtype
    # x and the residual have the same gradient, so in one dtype they share a tensor.
    ctx.dresidual_dtype = None if residual is None or residual.dtype == x.dtype else residual.dtype
    ctx.dpost_dtype = None if post_residual is None else post_residual.dtype
    # z is one tensor to keep and to read in place of two, unless it was rounded more coarsely than x.
    if return_sum and residual is not None and residual.dtype in (x.dtype, torch.float32):
        ctx.save_for_backward(output[1], None, weight)
    else:
        ctx.save_for_backward(x, residual, weight)


def _gradients(ctx: Any, grads: list[Any]) -> tuple[torch.Tensor | None, ...]:
    needs_dx, needs_dw, needs_dresidual, needs_dpost = ctx.needs_input_grad[:4]
    x, residual, weight = ctx.saved_tensors
    dy, dsum = grads[0], grads[1] if len(grads) > 1 else None
    if dy is None:
        dy = x.new_zeros((), dtype=ctx.y_dtype).expand(x.shape)
    dresidual_dtype = ctx.dresidual_dtype if needs_dresidual else None
    outputs = _backward(x, residual, weight, dy, dsum, dresidual_dtype, needs_dw, ctx.eps, ctx.weight_offset, ctx.scale)
    dx = outputs[0] if needs_dx else None
    dw = outputs[-1] if needs_dw else None
    dresidual = outputs[0 if dresidual_dtype is None else 1] if needs_dresidual else None
    dpost = (dy if ctx.scale == 1.0 else dy.float() * ctx.scale).to(ctx.dpost_dtype) if needs_dpost else None
    return dx, dw, dresidual, dpost, None, None, None, None


_backward = bind("rms_norm_backward", backward, fake=_fake_backward)
normalize = bind("rms_norm", forward, fake=_fake_forward, save=_save, backward=_gradients)
