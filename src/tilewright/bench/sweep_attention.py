"""The sweep's pairs for rotation, the KV cache, attention and its merges."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

import tilewright as tw
from tilewright.bench.sweep_inputs import Arrays, Pair
from tilewright.bench.timing import Call
from tilewright.spec import ceil_div

_HEADS, _KV_HEADS, _PARTS = 8, 2, 4


def _rotation(arrays: Arrays, tokens: int, dim: int) -> tuple[torch.Tensor, torch.Tensor, Callable[..., torch.Tensor]]:
    """Positions, frequencies, and torch's rotation. An odd head's last channel passes through."""
    positions, pairs = torch.arange(tokens, device=arrays.place), dim // 2
    inv_freq = 1e4 ** -torch.linspace(0, 1, pairs, device=arrays.place)
    angles = (positions[:, None, None] * inv_freq).repeat(1, 1, 2)
    cos, sin = angles.cos().to(arrays.dtype), angles.sin().to(arrays.dtype)

    def turn(x: torch.Tensor) -> torch.Tensor:
        a, b = x.chunk(2, dim=-1)
        return x * cos + torch.cat([-b, a], dim=-1) * sin

    return positions, inv_freq, (lambda x: torch.cat([turn(x[..., :-1]), x[..., -1:]], dim=-1)) if dim % 2 else turn


def rope(arrays: Arrays, tokens: int, dim: int) -> Pair:
    x, (positions, inv_freq, turn) = arrays.normal(1, tokens, _HEADS, dim), _rotation(arrays, tokens, dim)
    return lambda: tw.rope(x, positions, inv_freq), lambda: turn(x)


def write_kv(arrays: Arrays, tokens: int, dim: int) -> Pair:
    k, v, keys, values = (arrays.normal(1, length, _KV_HEADS, dim) for length in (tokens,) * 2 + (tokens + 9,) * 2)
    positions = torch.arange(tokens, device=arrays.place)
    return (
        lambda: tw.write_kv(k, v, keys, values, positions),
        lambda: (keys.index_copy_(1, positions, k), values.index_copy_(1, positions, v)),
    )


def rope_and_cache(arrays: Arrays, tokens: int, dim: int) -> Pair:
    qkv = arrays.normal(1, tokens, (_HEADS + 2 * _KV_HEADS) * dim)
    keys, values = (arrays.normal(1, tokens + 9, _KV_HEADS, dim) for _ in range(2))
    positions, inv_freq, turn = _rotation(arrays, tokens, dim)

    def eager() -> torch.Tensor:
        qk, v = qkv.unflatten(-1, (-1, dim)).split([_HEADS + _KV_HEADS, _KV_HEADS], dim=2)
        q, k = turn(qk).split([_HEADS, _KV_HEADS], dim=2)
        keys.index_copy_(1, positions, k)
        values.index_copy_(1, positions, v)
        return q

    return lambda: tw.rope_and_cache(qkv, positions, inv_freq, keys, values), eager


def _sdpa(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> Call:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return lambda: functional.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2)


def _decode(arrays: Arrays, batch: int, keys: int, dim: int) -> Pair:
    q, (k, v) = arrays.normal(batch, 1, _HEADS, dim), (arrays.normal(batch, keys, _KV_HEADS, dim) for _ in range(2))
    return lambda: tw.attention(q, k, v), _sdpa(q, k, v, enable_gqa=True)


def attention_long_decode(arrays: Arrays, keys: int, dim: int) -> Pair:
    return _decode(arrays, 1, keys, dim)


def attention_batch_decode(arrays: Arrays, batch: int, dim: int) -> Pair:
    return _decode(arrays, batch, 33, dim)


def _sequences(arrays: Arrays, tokens: int, dim: int) -> list[torch.Tensor]:
    """q, k and v, of equal sequences of up to 1,001 tokens."""
    return [arrays.normal(ceil_div(tokens, 1001), min(tokens, 1001), _HEADS, dim) for _ in range(3)]


def attention_prefill(arrays: Arrays, tokens: int, dim: int) -> Pair:
    q, k, v = _sequences(arrays, tokens, dim)
    return lambda: tw.attention(q, k, v, causal=True), _sdpa(q, k, v, is_causal=True)


def attention_packed(arrays: Arrays, tokens: int, dim: int) -> Pair:
    dense = _sequences(arrays, tokens, dim)
    (batch, length), (q, k, v) = dense[0].shape[:2], (x.flatten(0, 1) for x in dense)
    offsets = length * torch.arange(batch + 1, dtype=torch.int32, device=arrays.place)
    return (
        lambda: tw.attention_packed(q, k, v, offsets, offsets, length, length, causal=True),
        _sdpa(*dense, is_causal=True),
    )


def merge_attention(arrays: Arrays, rows: int, dim: int) -> Pair:
    outs, lses = arrays.normal(_PARTS, rows, dim), arrays.normal(_PARTS, rows, dtype=torch.float32)
    return (
        lambda: tw.merge_attention(outs, lses),
        lambda: ((outs * lses.softmax(0)[..., None].to(outs.dtype)).sum(0), lses.logsumexp(0)),
    )


def merge_partials(arrays: Arrays, rows: int, dim: int) -> Pair:
    accs, maxes = arrays.normal(_PARTS, rows, dim), arrays.normal(_PARTS, rows, dtype=torch.float32)
    sums = 1 + torch.rand_like(maxes)

    def eager() -> tuple[torch.Tensor, torch.Tensor]:
        lse = (maxes + sums.log()).logsumexp(0)
        return (accs * (maxes - lse).exp()[..., None].to(accs.dtype)).sum(0), lse

    return lambda: tw.merge_partials(accs, maxes, sums), eager
