"""The mixture-of-experts ops in plain array code. Only the experts that have rows are read, one at a time."""

import math
from itertools import pairwise

from tilewright.ops._common.array_api import arange, cast, namespace, widened, working_dtype
from tilewright.ops._common.operands import autocast
from tilewright.ops.activation.reference import activate, sigmoid
from tilewright.ops.linear.reference import matmul
from tilewright.ops.moe import contract
from tilewright.quant.weight import dense
from tilewright.spec import Tensor, dtype_of

__all__ = ["grouped_linear", "moe", "moe_combine", "moe_dispatch", "moe_route"]


def moe_route(
    logits: Tensor, top_k: int, *, score: str = "softmax", renormalize: bool = True, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    contract.check_route(logits, top_k, score, bias)
    return route(logits, bias, top_k, score, renormalize)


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
    activation: str | None = "silu",
    residual: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    contract.check_layer(x, gate_up, down, experts, weights, activation, residual, scale)
    x, gate_up, down = autocast(x, gate_up, down)
    return mix(x, gate_up, down, experts, weights, residual, activation, float(scale))


def route(logits: Tensor, bias: Tensor | None, top_k: int, score: str, renormalize: bool) -> tuple[Tensor, Tensor]:
    xp = namespace(logits)
    logits, bias = widened(logits, bias)
    scores = _softmax(logits) if score == "softmax" else sigmoid(logits)
    # Logits order the experts as their scores do, without the false ties of scores that round to 0 or 1.
    ranked = logits if bias is None else scores + bias
    ranked = xp.where(xp.isnan(ranked), xp.full_like(ranked, -math.inf), ranked)
    experts = xp.argsort(-ranked, axis=-1, stable=True)[..., :top_k]
    if renormalize:
        chosen = xp.take_along_axis(logits, experts, axis=-1)
        weights = _softmax(chosen) if score == "softmax" else _normalized_sigmoid(chosen)
    else:
        weights = xp.take_along_axis(scores, experts, axis=-1)
    return weights, cast(experts, "int32")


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
    xp, weight = namespace(x), dense(weight)
    dtype, bounds, row_count = working_dtype(x, weight), offsets.tolist(), x.shape[0]
    contract.BAD_OFFSETS.raise_if(any(start > end for start, end in pairwise([0, *bounds, row_count])))
    # Indexing the stack instead would cost autograd a whole stack of zeros for each expert.
    matrices = xp.unstack(weight)
    # With no rows at all, one empty matmul keeps the result in autograd's graph.
    used = [expert for expert, (start, end) in enumerate(pairwise(bounds)) if start < end] or [0]
    outputs = [matmul(cast(x[bounds[e] : bounds[e + 1]], dtype), matrices[e]) for e in used]
    head, tail = (_zero_rows(outputs[0], count) for count in (bounds[0], row_count - bounds[-1]))
    return cast(xp.concat([head, *outputs, tail]), dtype_of(x))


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
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    experts: Tensor,
    weights: Tensor,
    residual: Tensor | None,
    activation: str | None,
    scale: float,
) -> Tensor:
    xp = namespace(x)
    num_experts, hidden, inner = down.shape
    slots, tokens, offsets = dispatch(experts, num_experts)
    flat = xp.reshape(cast(x, working_dtype(x, gate_up, down)), (math.prod(x.shape[:-1]), hidden))
    both = multiply_groups(flat[cast(tokens, "int64")], gate_up, offsets)
    rows = multiply_groups(activate(both[:, :inner], activation) * both[:, inner:], down, offsets)
    total = scale * combine(rows, slots, weights)
    return cast(total, dtype_of(x)) if residual is None else cast(total + widened(residual)[0], dtype_of(residual))


def _zero_rows(like: Tensor, count: int) -> Tensor:
    return namespace(like).zeros((count, like.shape[1]), dtype=like.dtype, device=like.device)
