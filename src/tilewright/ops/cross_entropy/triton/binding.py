"""Binds the chunked loss to torch."""

from typing import Any

import torch

from tilewright.ops.cross_entropy.triton.chunks import backward, forward
from tilewright.ops.cross_entropy.triton.kernels import scale_gradient
from tilewright.quant.triton.dequantize import dense_like
from tilewright.quant.weight import Quantized, stored
from tilewright.runtime.triton.binding import bind, needs_gradient
from tilewright.spec import Tensor


def _fake_gradients(x: torch.Tensor, weight: torch.Tensor, needs_grad: list[bool]) -> list[torch.Tensor]:
    shapes = [
        shape for shape, needed in zip((x.shape, weight.shape, weight.shape[:1]), needs_grad, strict=True) if needed
    ]
    return [x.new_empty(shape, dtype=torch.float32) for shape in ((), *shapes)]


def _fake_forward(x: torch.Tensor, weight: torch.Tensor, *rest: Any) -> list[torch.Tensor]:
    _, labels, _, needs_grad, *_, reduction, _ = rest
    loss = x.new_empty(labels.shape if reduction == "none" else (), dtype=torch.float32)
    return [loss, *_fake_gradients(x, weight, needs_grad)]


def _fake_backward(x: torch.Tensor, weight: torch.Tensor, *rest: Any) -> list[torch.Tensor]:
    _, _, _, _, needs_grad, *_ = rest
    return _fake_gradients(x, weight, needs_grad)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    x, weight, bias, labels, ctx.dtype, ctx.needs_grad, *options, ctx.reduction, format = inputs
    ctx.options = *options, format
    ctx.dtypes = [None if each is None else each.dtype for each in (x, weight, bias)]
    # Or torch would make zeros the size of the weight, as the gradient of its gradient.
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*((x, weight, bias, labels) if ctx.reduction == "none" else output[1:]))


def _gradients(ctx: Any, grads: list[torch.Tensor | None]) -> tuple[torch.Tensor | None, ...]:
    if grads[0] is None:
        return (None,) * 11
    if ctx.reduction == "none":
        needs_grad, dloss = list(ctx.needs_input_grad[:3]), None
        factor, *unscaled = _backward(*ctx.saved_tensors, grads[0], ctx.dtype, needs_grad, *ctx.options)
    else:
        needs_grad, dloss, (factor, *unscaled) = ctx.needs_grad, grads[0], ctx.saved_tensors
    pairs = zip(ctx.dtypes, needs_grad, strict=True)
    gradients = [_scaled(unscaled.pop(0), factor, dloss, dtype) if needed else None for dtype, needed in pairs]
    return *gradients, *[None] * 8


def _fake_scaled(gradient: torch.Tensor, *rest: Any) -> torch.Tensor:
    return gradient.new_empty(gradient.shape, dtype=rest[-1])


_scaled = bind("linear_cross_entropy_scale", scale_gradient, fake=_fake_scaled)
_backward = bind("linear_cross_entropy_backward", backward, fake=_fake_backward)
_forward = bind("linear_cross_entropy", forward, fake=_fake_forward, save=_save, backward=_gradients)


def loss(
    x: torch.Tensor,
    weight: Tensor,
    bias: torch.Tensor | None,
    labels: torch.Tensor,
    ignore_index: int,
    softcap: float | None,
    logit_scale: float,
    reduction: str,
) -> torch.Tensor:
    # A checkpoint's head has one format. The op takes one array, so a mix is decoded whole.
    format = weight.format if isinstance(weight, Quantized) and len(weight.parts) == 1 else ""
    weight = stored(weight) if format else dense_like(x, weight)
    # Autocast's rounding is left to the op, so that a float32 weight's gradient never passes through 16 bits.
    kind = x.device.type
    dtype = (
        torch.get_autocast_dtype(kind)
        if torch.is_autocast_enabled(kind)
        else torch.promote_types(x.dtype, weight.dtype)
    )
    needs_grad = [reduction != "none" and needs_gradient(each) for each in (x, weight, bias)]
    options = ignore_index, softcap, logit_scale, reduction, format
    return _forward(x, weight, bias, labels, dtype, needs_grad, *options)[0]
