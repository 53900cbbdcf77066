"""The sweep's pairs for the mixture of experts."""

import torch
from torch.nn import functional

import tilewright as tw
from tilewright.bench.sweep_inputs import Arrays, Pair

_EXPERTS, _TOP_K = 8, 2


def gate_halves(halves: torch.Tensor) -> torch.Tensor:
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


def _combine(rows: torch.Tensor, slots: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (rows[slots] * weights[..., None].to(rows.dtype)).sum(1)


def moe_combine(arrays: Arrays, tokens: int, width: int) -> Pair:
    rows, weights = arrays.normal(tokens * _TOP_K, width), arrays.normal(tokens, _TOP_K, dtype=torch.float32)
    slots = arrays.distinct(len(rows), len(rows)).view(tokens, _TOP_K).int()
    return lambda: tw.moe_combine(rows, slots, weights), lambda: _combine(rows, slots, weights)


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
        inner = gate_halves(_by_groups(x[sources], gate_up, ends, counts))
        return _combine(_by_groups(inner, down, ends, counts), slots, weights)

    return lambda: tw.moe(x, gate_up, down, experts, weights), eager
