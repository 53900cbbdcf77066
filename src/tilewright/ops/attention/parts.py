"""Attention of torch tensors over one part of the keys, outside autograd, for a caller that merges the parts."""

from typing import NamedTuple

import torch

from tilewright.ops._common.operands import common_backend
from tilewright.ops.attention import reference


class Options(NamedTuple):
    softcap: float | None
    scale: float


def attend_into(
    out: torch.Tensor,
    lse: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool,
    options: Options,
) -> None:
    """`out` and `lse` are contiguous."""
    if not (q.numel() and k.numel()):
        out.zero_()
        lse.fill_(-torch.inf)
    elif common_backend("attention", q, k, v) == "triton":
        from tilewright.ops.attention.triton.forward import forward_into

        forward_into(out, lse, q, k, v, causal, *options)
    else:
        out[:], lse[:] = _reference(q, k, v, causal, options)


def part_gradients(
    dout: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool,
    options: Options,
) -> list[torch.Tensor]:
    """This part's term of dq, and its dk and dv. `out` and `lse` are those over all the keys."""
    if not (q.numel() and k.numel()):
        return [torch.zeros_like(x) for x in (q, k, v)]
    if common_backend("attention", q, k, v) == "triton":
        from tilewright.ops.attention.triton.backward import backward

        return backward(dout, None, out, lse, q, k, v, None, None, None, None, None, None, causal, None, *options, 0, 0)
    q, k, v = (x.detach().to(lse.dtype).requires_grad_() for x in (q, k, v))
    with torch.enable_grad():
        own_out, own_lse = _reference(q, k, v, causal, options)
    # The merge's derivative: a part weighs exp(own_lse - lse).
    weighted = (own_lse - lse).exp()[..., None] * dout
    return list(torch.autograd.grad((own_out, own_lse), (q, k, v), (weighted, (weighted * (own_out - out)).sum(-1))))


def _reference(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, options: Options
) -> tuple[torch.Tensor, torch.Tensor]:
    return reference.attend(q, k, v, None, None, None, None, None, causal, None, *options, None)
