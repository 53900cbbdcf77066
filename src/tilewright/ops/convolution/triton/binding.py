"""Binds the convolution's kernels to torch: the shapes that torch.compile needs, and the derivative."""

from typing import Any

import torch

from tilewright.ops._common.sequences import counts
from tilewright.ops.convolution.triton.backward import backward
from tilewright.ops.convolution.triton.forward import forward
from tilewright.runtime.triton.binding import bind


def _fake_forward(x: torch.Tensor, weight: torch.Tensor, *rest: Any) -> list[torch.Tensor]:
    *_, offsets, _, return_state = rest
    state = counts(x, offsets)[0], weight.shape[1] - 1, weight.shape[0]
    return [x.new_empty(shape) for shape in (x.shape, state)[: 1 + return_state]]


def _fake_backward(x: torch.Tensor, weight: torch.Tensor, *rest: Any) -> list[torch.Tensor]:
    _, initial_state, *_, needs_dweight = rest
    outputs = [like.new_empty(like.shape) for like in (x, initial_state) if like is not None]
    sums = x.new_empty((weight.shape[1] + 1, weight.shape[0]), dtype=torch.float32)
    return [*outputs, sums] if needs_dweight else outputs


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    *arrays, ctx.activation, _ = inputs
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*arrays)


def _gradients(ctx: Any, grads: list[Any]) -> tuple[torch.Tensor | None, ...]:
    needs_dx, needs_dweight, needs_dbias, needs_dinitial = ctx.needs_input_grad[:4]
    x, weight, bias, *_ = arrays = ctx.saved_tensors
    dy, dfinal = torch.zeros_like(x) if grads[0] is None else grads[0], grads[1] if len(grads) > 1 else None
    outputs = _backward(*arrays, dy, dfinal, ctx.activation, needs_dweight or needs_dbias)
    dweight = outputs[-1][:-1].T.to(weight.dtype).contiguous() if needs_dweight else None
    dbias = outputs[-1][-1].to(bias.dtype) if needs_dbias else None
    return outputs[0] if needs_dx else None, dweight, dbias, outputs[1] if needs_dinitial else None, None, None, None


_backward = bind("causal_conv_backward", backward, fake=_fake_backward)
convolve = bind("causal_conv", forward, fake=_fake_forward, save=_save, backward=_gradients)
