"""For each job of the sweep: our call, and the eager torch that gives the same result.

Where torch needs something that a model would work out once, such as a table of cosines or each expert's count of
rows, it gets that for nothing.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

import tilewright as tw
from tilewright.bench.timing import Call
from tilewright.ops.cross_entropy.testing.baselines import eager as eager_loss
from tilewright.ops.mlp.testing.baselines import layer_by_layer
from tilewright.ops.moe.testing.baselines import combine
from tilewright.ops.sampling.testing.baselines import nucleus
from tilewright.spec import ceil_div

_TABLE_ROWS = 32768
_HEADS, _KV_HEADS, _PARTS = 8, 2, 4
_EXPERTS, _TOP_K = 8, 2

# Our call, and eager torch's.
Pair = tuple[Call, Call]


class Arrays:
    """Draws a point's inputs, and keeps those that have a gradient."""

    def __init__(self, dtype: str, place: torch.device, backward: bool) -> None:
        self.dtype, self.place, self.backward = getattr(torch, dtype), place, backward
        self.leaves: list[torch.Tensor] = []

    def normal(self, *shape: int, scale: float = 1.0, dtype: torch.dtype | None = None) -> torch.Tensor:
        x = torch.empty(shape, dtype=dtype or self.dtype, device=self.place).normal_(std=scale)
        self.leaves.append(x.requires_grad_(self.backward))
        return x

    def weight(self, *shape: int) -> torch.Tensor:
        return self.normal(*shape, scale=shape[-1] ** -0.5)

    def integers(self, limit: int, *shape: int) -> torch.Tensor:
        return torch.randint(limit, shape, device=self.place)

    def distinct(self, limit: int, count: int) -> torch.Tensor:
        return torch.randperm(limit, device=self.place)[:count]


def find_pair(name: str) -> Callable[[Arrays, int, int], Pair]:
    """A function of this module. It takes the count of rows, and then the width."""
    return globals()[name]


def calls_at(pair: str, width: int, dtype: str, rows: int, place: torch.device, *, backward: bool) -> list[Call]:
    arrays = Arrays(dtype, place, backward)
    calls = find_pair(pair)(arrays, rows, width)
    return [with_backward(call, arrays.leaves) for call in calls] if backward else list(calls)


def with_backward(call: Callable[[], Any], leaves: list[torch.Tensor]) -> Call:
    def first_output() -> torch.Tensor:
        result = call()
        return result[0] if isinstance(result, tuple) else result

    output = first_output()
    incoming = torch.linspace(-1, 1, output.numel(), device=output.device).view(output.shape).to(output.dtype)
    return lambda: torch.autograd.grad(first_output(), leaves, incoming)


def rms_norm(arrays: Arrays, rows: int, width: int) -> Pair:
    x, weight = arrays.normal(rows, width), arrays.normal(width)
    return lambda: tw.rms_norm(x, weight), lambda: functional.rms_norm(x, (width,), weight, 1e-6)


def linear(arrays: Arrays, rows: int, width: int) -> Pair:
    x, weight = arrays.normal(rows, width), arrays.weight(3 * width, width)
    return lambda: tw.linear(x, weight), lambda: functional.linear(x, weight)


def fused_linear(arrays: Arrays, rows: int, width: int) -> Pair:
    x, gain, weight = arrays.normal(rows, width), arrays.normal(width), arrays.weight(2 * width, width)
    norm = tw.Norm(gain)
    return (
        lambda: tw.linear(x, weight, norm=norm, activation="silu", gated=True),
        lambda: _gate_halves(functional.linear(functional.rms_norm(x, (width,), gain, 1e-6), weight)),
    )


def gated(arrays: Arrays, rows: int, width: int) -> Pair:
    gate, up = arrays.normal(rows, width), arrays.normal(rows, width)
    return lambda: tw.gated(gate, up), lambda: functional.silu(gate) * up


def gather_rows(arrays: Arrays, count: int, width: int) -> Pair:
    table, idx = arrays.normal(_TABLE_ROWS, width), arrays.integers(_TABLE_ROWS, count)
    return lambda: tw.gather_rows(table, idx), lambda: functional.embedding(idx, table)


def scatter_add_rows(arrays: Arrays, count: int, width: int, **options: bool) -> Pair:
    """`index_add_` rounds at every step and in any order, as only `atomic=True` may."""
    src, idx, dst = arrays.normal(count, width), arrays.integers(_TABLE_ROWS, count), arrays.normal(_TABLE_ROWS, width)
    return lambda: tw.scatter_add_rows(src, idx, dst, **options), lambda: dst.index_add_(0, idx, src)


def scatter_add_atomic(arrays: Arrays, count: int, width: int) -> Pair:
    return scatter_add_rows(arrays, count, width, atomic=True)


def scatter_copy_rows(arrays: Arrays, count: int, width: int, **options: bool) -> Pair:
    """`index_copy_` does not settle duplicates, as only `unique=True` may."""
    rows = max(count, _TABLE_ROWS)
    src, idx, dst = arrays.normal(count, width), arrays.distinct(rows, count), arrays.normal(rows, width)
    return lambda: tw.scatter_copy_rows(src, idx, dst, **options), lambda: dst.index_copy_(0, idx, src)


def scatter_copy_unique(arrays: Arrays, count: int, width: int) -> Pair:
    return scatter_copy_rows(arrays, count, width, unique=True)


def sample_greedy(arrays: Arrays, rows: int, vocabulary: int) -> Pair:
    logits = arrays.normal(rows, vocabulary)
    return lambda: tw.sample(logits), lambda: logits.argmax(-1)


def sample_filtered(arrays: Arrays, rows: int, vocabulary: int) -> Pair:
    logits = arrays.normal(rows, vocabulary, scale=3.0)
    state = torch.tensor([1, 2, 0, 0], dtype=torch.int32, device=arrays.place)
    options: dict[str, Any] = {"temperature": 0.8, "top_k": 50, "top_p": 0.9}
    return lambda: tw.sample(logits, state, **options), nucleus(logits, **options)


def linear_cross_entropy(arrays: Arrays, rows: int, vocabulary: int) -> Pair:
    x, weight, labels = arrays.normal(rows, 512), arrays.weight(vocabulary, 512), arrays.integers(vocabulary, rows)
    return lambda: tw.linear_cross_entropy(x, weight, labels), eager_loss(x, weight, labels)


def mlp(arrays: Arrays, rows: int, width: int) -> Pair:
    x, weights = arrays.normal(rows, width), [arrays.weight(width, width) for _ in range(3)]
    return lambda: tw.mlp(x, weights), layer_by_layer(x, weights)


def mlp_backward(arrays: Arrays, rows: int, width: int) -> Pair:
    x, weights = arrays.normal(rows, width), [arrays.weight(width, width) for _ in range(3)]
    grad_out, leaves = arrays.normal(rows, width), [each.detach().requires_grad_() for each in (x, *weights)]
    forward: Any = layer_by_layer(leaves[0], leaves[1:])
    return lambda: tw.mlp_backward(x, weights, None, grad_out), lambda: torch.autograd.grad(forward(), leaves, grad_out)


def add(arrays: Arrays, rows: int, width: int) -> Pair:
    a, b = arrays.normal(rows, width), arrays.normal(rows, width)
    return lambda: tw.add(a, b), lambda: a + b


def copy(arrays: Arrays, rows: int, width: int) -> Pair:
    src, dst = arrays.normal(rows, width), arrays.normal(rows, width)
    return lambda: tw.copy(src, dst), lambda: dst.copy_(src)


def scaled(arrays: Arrays, rows: int, width: int) -> Pair:
    x = arrays.normal(rows, width)
    return lambda: tw.scaled(x, 0.3), lambda: x * 0.3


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


def _gate_halves(halves: torch.Tensor) -> torch.Tensor:
    gate, up = halves.chunk(2, dim=-1)
    return functional.silu(gate) * up


def moe_route(arrays: Arrays, tokens: int, experts: int) -> Pair:
    logits = arrays.normal(tokens, experts)

    def eager() -> tuple[torch.Tensor, torch.Tensor]:
        best, chosen = logits.topk(_TOP_K)
        return best.softmax(-1, dtype=torch.float32), chosen

    return lambda: tw.moe_route(logits, _TOP_K), eager


def _dispatch(experts: torch.Tensor, routes: torch.Tensor, bounds: torch.Tensor) -> tuple[torch.Tensor, ...]:
    ordered, order = experts.flatten().sort(stable=True)
    slots = torch.empty_like(order).scatter_(0, order, routes).view_as(experts)
    return slots, order // _TOP_K, torch.searchsorted(ordered, bounds, out_int32=True)


def moe_dispatch(arrays: Arrays, tokens: int, count: int) -> Pair:
    experts = arrays.integers(count, tokens, _TOP_K).to(arrays.dtype)
    routes, bounds = (torch.arange(end, device=arrays.place) for end in (experts.numel(), count + 1))
    bounds = bounds.to(arrays.dtype)
    return lambda: tw.moe_dispatch(experts, count), lambda: _dispatch(experts, routes, bounds)


def moe_combine(arrays: Arrays, tokens: int, width: int) -> Pair:
    rows, weights = arrays.normal(tokens * _TOP_K, width), arrays.normal(tokens, _TOP_K, dtype=torch.float32)
    slots = arrays.distinct(len(rows), len(rows)).view(tokens, _TOP_K).int()
    return lambda: tw.moe_combine(rows, slots, weights), lambda: combine(rows, slots, weights)


def _by_groups(x: torch.Tensor, weight: torch.Tensor, ends: torch.Tensor, counts: list[int]) -> torch.Tensor:
    """torch's grouped kernel takes only aligned bfloat16."""
    if x.is_cuda and x.dtype == torch.bfloat16 and weight.shape[1] % 8 == weight.shape[2] % 8 == 0:
        return torch._grouped_mm(x, weight.mT, ends)
    groups = zip(x.split(counts), weight.unbind(), counts, strict=True)
    return torch.cat([functional.linear(rows, matrix) for rows, matrix, count in groups if count])


def grouped_linear(arrays: Arrays, rows: int, width: int) -> Pair:
    x, weight = arrays.normal(rows, width), arrays.weight(_EXPERTS, width, width)
    counts = arrays.integers(_EXPERTS, rows).bincount(minlength=_EXPERTS)
    offsets = functional.pad(counts.cumsum(0), (1, 0)).int()
    groups = offsets[1:].clone(), counts.tolist()
    return lambda: tw.grouped_linear(x, weight, offsets), lambda: _by_groups(x, weight, *groups)


def moe(arrays: Arrays, tokens: int, width: int) -> Pair:
    x, weights = arrays.normal(tokens, width), arrays.normal(tokens, _TOP_K, dtype=torch.float32)
    gate_up, down = arrays.weight(_EXPERTS, 2 * width, width), arrays.weight(_EXPERTS, width, width)
    experts = torch.rand(tokens, _EXPERTS, device=arrays.place).topk(_TOP_K).indices.int()
    counts = experts.flatten().bincount(minlength=_EXPERTS).tolist()
    routes = torch.arange(experts.numel(), device=arrays.place)
    bounds = torch.arange(1, _EXPERTS + 1, dtype=torch.int32, device=arrays.place)

    def eager() -> torch.Tensor:
        slots, sources, ends = _dispatch(experts, routes, bounds)
        inner = _gate_halves(_by_groups(x[sources], gate_up, ends, counts))
        return combine(_by_groups(inner, down, ends, counts), slots, weights)

    return lambda: tw.moe(x, gate_up, down, experts, weights), eager
