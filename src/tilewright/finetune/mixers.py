"""What `ops.mixers` computes, from zero states and in ops that have derivatives. `projected` is (tokens, channels)."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from tilewright.llm.models.layers import normed
from tilewright.llm.models.recurrent import Recurrent
from tilewright.ops.activation import gated
from tilewright.ops.convolution import causal_conv
from tilewright.ops.mixers import conv_mixer, delta_mixer, mamba_mixer
from tilewright.ops.mixers.contract import Conv, Decay, Sizes, sizes
from tilewright.ops.norm.contract import Norm
from tilewright.ops.scan import gated_delta_rule, mamba_scan
from tilewright.ops.scan.reference import for_value_heads, unit
from tilewright.runtime.registry import backend_of

_CHUNK = 64
_softplus = torch.nn.functional.softplus


def stateless(layer: Recurrent) -> Recurrent:
    bound: Any = layer.mix
    options = dict(bound.keywords)
    if layer.state.scan:
        options["size"] = sizes(options["conv"], torch.empty((0, *layer.state.scan)))
    own: Any = {conv_mixer: _conv, delta_mixer: _delta, mamba_mixer: _mamba}[bound.func]
    return replace(layer, mix=partial(own, **options))


def _conv(projected: torch.Tensor, conv: Conv, offsets: torch.Tensor, states: object) -> torch.Tensor:
    b, c, x = projected.chunk(3, dim=-1)
    return c * causal_conv(b * x, *conv, offsets=offsets)


def _delta(
    projected: torch.Tensor,
    conv: Conv,
    decay: Decay,
    norm: Norm,
    size: Sizes,
    tiled_heads: bool,
    offsets: torch.Tensor,
    states: object,
) -> torch.Tensor:
    qkv, z, b, a = projected.split([2 * size.keys + size.values, size.values, *[size.value_heads] * 2], dim=-1)
    q, k, v = causal_conv(qkv, *conv, activation="silu", offsets=offsets).split([*[size.keys] * 2, size.values], dim=-1)
    q, k, v = (x.unflatten(-1, (-1, dim)) for x, dim in ((q, size.key_dim), (k, size.key_dim), (v, size.value_dim)))
    log_decay, beta = decay.rate * _softplus(a.float() + decay.step_bias), b.float().sigmoid()
    if tiled_heads:
        q, k = (x.repeat(1, size.value_heads // size.heads, 1) for x in (q, k))
    if backend_of(v) == "triton":
        out = gated_delta_rule(q, k, v, log_decay, beta, normalize_qk=True, offsets=offsets)
    else:
        q, k = unit(q.float()), unit(k.float())
        out = _scan(size.key_dim**-0.5 * q, k, v.float(), log_decay, beta, offsets, corrects=True).to(v.dtype)
    return gated(z, normed(out, norm).flatten(1))


def _mamba(
    projected: torch.Tensor,
    conv: Conv,
    decay: Decay,
    skip: torch.Tensor,
    norm: Norm,
    size: Sizes,
    step_limits: tuple[float, float],
    offsets: torch.Tensor,
    states: object,
) -> torch.Tensor:
    z, xbc, a = projected.split([size.values, size.values + 2 * size.keys, size.value_heads], dim=-1)
    convolved = causal_conv(xbc, *conv, activation="silu", offsets=offsets)
    x, b, c = convolved.split([size.values, size.keys, size.keys], dim=-1)
    b, c = (each.unflatten(-1, (size.heads, -1)) for each in (b, c))
    x, step = x.unflatten(-1, (size.value_heads, -1)), _softplus(a.float() + decay.step_bias).clamp(*step_limits)
    if backend_of(x) == "triton":
        y = mamba_scan(c, b, (step[..., None] * x).to(x.dtype), decay.rate * step, offsets=offsets)
    else:
        y = _scan(c.float(), b.float(), x.float(), decay.rate * step, step, offsets, corrects=False)
    groups = gated(z.float(), (y + skip[:, None] * x).flatten(1)).unflatten(-1, (size.heads, -1))
    gain = 1.0 if norm.weight is None else norm.weight_offset + norm.weight.float()
    return (normed(groups, Norm(None, norm.eps)).flatten(1) * gain).to(projected.dtype)


def _scan(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    log_decay: torch.Tensor,
    beta: torch.Tensor,
    offsets: torch.Tensor,
    *,
    corrects: bool,
) -> torch.Tensor:
    """`ops.scan`'s recurrence in chunks, in float32. Through the reference, autograd would keep every token's state.

    A token adds `outer(k, u)` to the state. Within a chunk, u and the outputs are matmuls, so only the states between
    chunks are a loop. A sequence's first token decays the state to exactly zero, which keeps sequences apart.
    """
    tokens, log_decay = len(q), log_decay.index_fill(0, offsets[:-1].long(), -math.inf)

    def chunked(x: torch.Tensor) -> torch.Tensor:
        """(chunks, heads, _CHUNK, dim)."""
        return torch.nn.functional.pad(x, (0, 0, 0, 0, 0, -tokens % _CHUNK)).unflatten(0, (-1, _CHUNK)).transpose(1, 2)

    q, k = (for_value_heads(x, v.shape[1]) for x in (q, k))
    q, k, v, log_decay, beta = map(chunked, (q, k, v, log_decay[..., None], beta[..., None]))
    # Entry (i, j) is the decay from token j to token i. A difference of running sums would be NaN after an infinity.
    between = log_decay.expand(-1, -1, -1, _CHUNK).tril(-1).cumsum(-2).exp().tril()
    since_start, updates = log_decay.cumsum(-2).exp(), beta * v
    corrections: Any = [None] * len(v)
    if corrects:
        solve = partial(torch.linalg.solve_triangular, beta * between * (k @ k.mT), upper=False, unitriangular=True)
        updates, corrections = solve(updates), solve(beta * since_start * k)
    state, states, corrected = v.new_zeros((v.shape[1], k.shape[-1], v.shape[-1])), [], []
    for u, correction, keys, kept in zip(
        updates, corrections, k.mT * between[..., -1:, :], since_start[..., -1:, :], strict=True
    ):
        states.append(state)
        corrected.append(u if correction is None else u - correction @ state)
        state = torch.baddbmm(kept * state, keys, corrected[-1])
    out = since_start * (q @ torch.stack(states)) + (between * (q @ k.mT)) @ torch.stack(corrected)
    return out.transpose(1, 2).flatten(0, 1)[:tokens]
