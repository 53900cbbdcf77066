"""The mixture-of-experts ops in plain array code. Only the experts that have rows are read, one at a time."""

import math
from itertools import pairwise

from tilewright.ops._common.array_api import arange, cast, decoded, namespace, widened, working_dtype
from tilewright.ops._common.operands import autocast
from tilewright.ops.activation.reference import activate, sigmoid
from tilewright.ops.linear.reference import matmul
from tilewright.ops.moe import contract
from tilewright.ops.moe.contract import Activation, ClampedSwiGLU, Layer, Routing, SharedExpert
from tilewright.ops.norm.contract import Norm
from tilewright.ops.norm.reference import normalized
from tilewright.quant.slabs import cut
from tilewright.quant.weight import Quantized
from tilewright.spec import Tensor, dtype_of

__all__ = ["grouped_linear", "moe", "moe_combine", "moe_dispatch", "moe_route"]


def moe_route(
    logits: Tensor,
    top_k: int,
    *,
    score: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    eps: float = 0.0,
    scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    routing = contract.check_route(logits, bias, scales, Routing(top_k, score, renormalize, eps, groups, top_groups))
    return route(logits, bias, scales, routing)


def moe_dispatch(experts: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    contract.check_dispatch(experts, num_experts)
    return dispatch(experts, num_experts)


def grouped_linear(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    contract.check_grouped(x, weight, offsets)
    x, weight = autocast(x, weight)
    return multiply_groups(x, weight, offsets)


def moe_combine(rows: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
    contract.check_combine(rows, slots, weights)
    return combine(rows, slots, weights)


def moe(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    experts: Tensor,
    weights: Tensor,
    *,
    activation: Activation = "silu",
    gated: bool = True,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    shared: SharedExpert | None = None,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    layer = Layer(gate_up, down, gate_up_bias, down_bias, shared, activation, gated)
    x, layer = contract.check_layer(x, layer, experts, weights, norm, residual, scale)
    return mix(x, layer, experts, weights, norm, residual, float(scale))


def route(logits: Tensor, bias: Tensor | None, scales: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    xp = namespace(logits)
    logits, bias, scales = widened(logits, bias, scales)
    scores = _softmax(logits) if routing.score == "softmax" else sigmoid(logits)
    # Logits order the experts as their scores do, without the false ties of scores that round to 0 or 1.
    experts = _best_first(logits if bias is None else scores + bias)
    if routing.groups > 1:
        is_out = _outside_top_groups(scores if bias is None else scores + bias, experts, routing)
        experts = xp.take_along_axis(experts, xp.argsort(cast(is_out, "int32"), axis=-1, stable=True), axis=-1)
    experts = experts[..., : routing.top_k]
    weights = xp.take_along_axis(scores, experts, axis=-1)
    if routing.eps:
        weights = weights / (xp.sum(weights, axis=-1, keepdims=True) + routing.eps)
    elif routing.renormalize:
        chosen = xp.take_along_axis(logits, experts, axis=-1)
        weights = _softmax(chosen) if routing.score == "softmax" else _normalized_sigmoid(chosen)
    return weights if scales is None else weights * scales[experts], cast(experts, "int32")


def _nan_lowest(values: Tensor) -> Tensor:
    xp = namespace(values)
    return xp.where(xp.isnan(values), xp.full_like(values, -math.inf), values)


def _best_first(values: Tensor) -> Tensor:
    return namespace(values).argsort(-_nan_lowest(values), axis=-1, stable=True)


def _outside_top_groups(scores: Tensor, experts: Tensor, routing: Routing) -> Tensor:
    """Whether each of `experts` is in a group that may not be chosen."""
    xp, size = namespace(scores), scores.shape[-1] // routing.groups
    ascending = xp.sort(xp.reshape(_nan_lowest(scores), (*scores.shape[:-1], routing.groups, size)), axis=-1)
    ranks = xp.argsort(_best_first(ascending[..., -1] + ascending[..., -2]), axis=-1)
    return xp.take_along_axis(ranks, experts // size, axis=-1) >= routing.top_groups


def _softmax(logits: Tensor) -> Tensor:
    xp = namespace(logits)
    exps = xp.exp(logits - xp.max(logits, axis=-1, keepdims=True))
    return exps / xp.sum(exps, axis=-1, keepdims=True)


def _normalized_sigmoid(logits: Tensor) -> Tensor:
    """sigmoid(x) = exp(min(x, 0)) * sigmoid(|x|), and in that form the weights survive where every sigmoid is 0."""
    xp = namespace(logits)
    negative_part = xp.where(logits < 0, logits, xp.zeros_like(logits))
    weights = _softmax(negative_part) * sigmoid(xp.where(logits < 0, -logits, logits))
    return weights / xp.sum(weights, axis=-1, keepdims=True)


def dispatch(experts: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    xp = namespace(experts)
    flat = xp.reshape(cast(experts, "int64"), (math.prod(experts.shape),))
    contract.BAD_EXPERT.raise_if(xp.any((flat < -1) | (flat >= num_experts)))
    keys = xp.where(flat < 0, num_experts, flat)
    routes = xp.argsort(keys, stable=True)
    slots = xp.where(flat < 0, -1, xp.argsort(routes))
    tokens = xp.where(flat[routes] < 0, -1, routes // max(experts.shape[-1], 1))
    offsets = xp.searchsorted(keys[routes], arange(num_experts + 1, flat))
    return cast(xp.reshape(slots, experts.shape), "int32"), cast(tokens, "int32"), cast(offsets, "int32")


def multiply_groups(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    xp, weight = namespace(x), decoded(weight, x)
    dtype, bounds, row_count = working_dtype(x, weight), offsets.tolist(), x.shape[0]
    contract.BAD_OFFSETS.raise_if(any(start > end for start, end in pairwise([0, *bounds, row_count])))
    # Indexing the stack instead would cost autograd a whole stack of zeros for each expert.
    matrices = _packed_experts(weight) if isinstance(weight, Quantized) else xp.unstack(weight)
    # With no rows at all, one empty matmul keeps the result in autograd's graph.
    used = [expert for expert, (start, end) in enumerate(pairwise(bounds)) if start < end] or [0]
    outputs = [matmul(cast(x[bounds[e] : bounds[e + 1]], dtype), matrices[e]) for e in used]
    head, tail = (_zero_rows(outputs[0], count) for count in (bounds[0], row_count - bounds[-1]))
    return cast(xp.concat([head, *outputs, tail]), dtype_of(x))


def _packed_experts(stack: Quantized) -> list[Quantized]:
    return [Quantized(cut(stack, e, e + 1).parts, stack.shape[1:], stack.dtype) for e in range(stack.shape[0])]


def combine(rows: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
    xp = namespace(rows)
    contract.BAD_SLOT.raise_if(xp.any((slots < -1) | (slots >= rows.shape[0])))
    dtype = dtype_of(rows)
    rows, weights = widened(rows, weights)
    # Slot -1 finds a row of zeros.
    rows = xp.concat([rows, _zero_rows(rows, 1)])
    terms = xp.where(slots < 0, xp.zeros_like(weights), weights)[..., None] * rows[cast(slots, "int64")]
    return cast(sum(xp.unstack(terms, axis=-2), start=xp.sum(terms[..., :0, :], axis=-2)), dtype)


def mix(
    x: Tensor, layer: Layer, experts: Tensor, weights: Tensor, norm: Norm | None, residual: Tensor | None, scale: float
) -> Tensor:
    xp, (num_experts, hidden, _) = namespace(x), layer.down.shape
    dtype = working_dtype(x, layer.gate_up, layer.down)
    slots, tokens, offsets = dispatch(experts, num_experts)
    flat = xp.reshape(cast(x, dtype), (math.prod(x.shape[:-1]), hidden))
    if norm is not None:
        flat = normalized(flat, None if norm.weight is None else cast(norm.weight, dtype), norm.eps, norm.weight_offset)

    def multiply(rows: Tensor, stack: Tensor, bias: Tensor | None) -> Tensor:
        rows = multiply_groups(rows, stack, offsets)
        if bias is None:
            return rows
        owners = xp.searchsorted(offsets[1:], cast(arange(len(rows), offsets), "int32"), side="right")
        # A row that no expert owns finds a row of zeros.
        return rows + xp.concat([cast(bias, dtype), _zero_rows(rows, 1)])[owners]

    rows = multiply(flat[cast(tokens, "int64")], layer.gate_up, layer.gate_up_bias)
    total = combine(multiply(_activated(rows, layer), layer.down, layer.down_bias), slots, weights)
    if layer.shared is not None:
        gate_up, down, gate = layer.shared
        rows = matmul(_activated(matmul(flat, decoded(gate_up, flat)), layer), decoded(down, flat))
        total = total + xp.reshape(rows if gate is None else rows * sigmoid(matmul(flat, gate)), total.shape)
    total = scale * total
    return cast(total, dtype_of(x)) if residual is None else cast(total + widened(residual)[0], dtype_of(residual))


def _activated(rows: Tensor, layer: Layer) -> Tensor:
    xp, activation, inner = namespace(rows), layer.activation, rows.shape[1] // 2
    gate, up = rows[:, :inner], rows[:, inner:]
    if isinstance(activation, ClampedSwiGLU):
        limit, alpha = activation
        gate = xp.clip(gate, None, limit)
        return gate * sigmoid(alpha * gate) * (xp.clip(up, -limit, limit) + 1)
    return activate(gate, activation) * up if layer.gated else activate(rows, activation)


def _zero_rows(like: Tensor, count: int) -> Tensor:
    return namespace(like).zeros((count, like.shape[1]), dtype=like.dtype, device=like.device)
