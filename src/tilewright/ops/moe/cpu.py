"""The mixture-of-experts ops on the CPU. Routes are sorted by expert, so the matmuls read each chosen expert once."""

import math
from typing import NamedTuple

import numpy as np

from tilewright.ops.activation.cpu import activate
from tilewright.ops.linear.cpu.matmul import matmul
from tilewright.ops.moe import contract
from tilewright.ops.moe.contract import Activation, ClampedSwiGLU, Layer, Routing
from tilewright.ops.norm.contract import Norm
from tilewright.runtime.cpu.arrays import as_rows, operand
from tilewright.runtime.cpu.kernel import kernel, subroutine
from tilewright.runtime.cpu.maths import exp, fill, fma, larger, sigmoid, smaller
from tilewright.runtime.cpu.recording import empty
from tilewright.runtime.cpu.simd import Number, Value, Variable, View, full, lanes, loop, reshaped, simd, vectors, when
from tilewright.runtime.rules import launch_rule
from tilewright.spec import Tensor, ceil_div, dtype_of

_BAD_EXPERT, _BAD_SLOT, _BAD_OFFSETS = contract.BAD_EXPERT.code, contract.BAD_SLOT.code, contract.BAD_OFFSETS.code
# Bounds the float32 rows that a long prompt holds at once.
_SLAB_BYTES = 96 << 20


@subroutine
def _choose(keys: View, best: View) -> None:
    """Fills `best` with the indices of the largest keys. Ties go to the lower index, and NaN is never chosen."""
    found = 0
    for index in range(len(keys)):
        key = keys[index]
        if key != key or (found == len(best) and key <= keys[best[found - 1]]):
            continue
        found += found < len(best)
        at = found - 1
        while at > 0 and keys[best[at - 1]] < key:
            best[at] = best[at - 1]
            at -= 1
        best[at] = index


@subroutine
def _exponentiate(x: View) -> None:
    """Relative to the largest."""
    largest = x[0]
    for i in range(len(x)):
        largest = larger(x[i], largest)
    for i in range(len(x)):
        x[i] = exp(x[i] - largest)


@subroutine
def _divide_by_sum(x: View, eps: Number) -> None:
    total = 0.0
    for i in range(len(x)):
        total += x[i]
    divisor = np.float32(total + eps)
    for i in range(len(x)):
        x[i] /= divisor


@subroutine
def _rule_out_groups(scores: View, keys: View, sums: View, best: View) -> None:
    """Makes NaN the keys of all but the groups whose two best scores have the highest sums."""
    size = len(keys) // len(sums)
    for group in range(len(sums)):
        top = second = np.float32(-math.inf)
        for expert in range(group * size, (group + 1) * size):
            score = larger(scores[expert], -math.inf)
            top, second = larger(score, top), larger(smaller(score, top), second)
        sums[group] = larger(top + second, -math.inf)
    _choose(sums, best)
    for at in range(len(best)):
        sums[best[at]] = math.nan
    for group in range(len(sums)):
        if sums[group] == sums[group]:
            fill(keys[group * size : (group + 1) * size], math.nan)


@kernel
def _route(
    first: int, last: int, scratch: View, logits: View, bias: View | None, scales: View | None, weights: View,
    experts: View, is_softmax: bool, renormalize: bool, eps: float, groups: int, top_groups: int,
) -> None:  # fmt: skip
    count, top_k = logits.shape[1], experts.shape[1]
    rows = reshaped(scratch, "float32", 4, count)
    scores, keys = rows[0], rows[1]
    for token in range(first, last):
        own, chosen, shares = logits[token], experts[token], weights[token]
        for i in range(count):
            scores[i] = own[i] if is_softmax else sigmoid(own[i])
        if is_softmax:
            _exponentiate(scores)
            _divide_by_sum(scores, np.float32(0))
        # Logits order the experts as their scores do, without the false ties of scores that round to 0 or 1.
        for i in range(count):
            keys[i] = larger(own[i] if bias is None else scores[i] + bias[i], -math.inf)
        if groups > 1:
            best = reshaped(rows[3], "int32", top_groups)
            _rule_out_groups(scores if bias is None else keys, keys, rows[2][:groups], best)
        _choose(keys, chosen)
        if renormalize and eps == 0:
            # sigmoid(x) = exp(min(x, 0)) * sigmoid(|x|), and in that form the weights survive where every score is 0.
            for k in range(top_k):
                shares[k] = own[chosen[k]] if is_softmax else smaller(0, own[chosen[k]])
            _exponentiate(shares)
            for k in range(0 if is_softmax else top_k):
                shares[k] *= sigmoid(larger(-own[chosen[k]], own[chosen[k]]))
        else:
            for k in range(top_k):
                shares[k] = scores[chosen[k]]
        if renormalize:
            _divide_by_sum(shares, eps)
        if scales is not None:
            for k in range(top_k):
                shares[k] *= scales[chosen[k]]


def route(logits: Tensor, bias: Tensor | None, scales: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    rows, count = as_rows(logits), logits.shape[-1]
    weights, experts = (empty((*logits.shape[:-1], routing.top_k), dtype) for dtype in ("float32", "int32"))
    _route(
        len(rows), rows, operand(bias), operand(scales), as_rows(weights), as_rows(experts), routing.score == "softmax",
        routing.renormalize, routing.eps, routing.groups, routing.top_groups, cost=64 * count, scratch=4 * count,
    )  # fmt: skip
    return weights, experts


@subroutine
def _list_segments(offsets: View, segments: View) -> None:
    """The experts that have rows, as `matmul` takes them. Spare lines have none."""
    line = 0
    for expert in range(len(offsets) - 1):
        if offsets[expert] < offsets[expert + 1]:
            segments[line, 0], segments[line, 1], segments[line, 2] = expert, offsets[expert], offsets[expert + 1]
            line += 1
    for spare in range(line, len(segments)):
        segments[spare, 0] = segments[spare, 1] = segments[spare, 2] = 0


@kernel
def _sort(
    first: int, last: int, scratch: View, experts: View, slots: View, tokens: View, offsets: View, owners: View,
    segments: View,
) -> int:  # fmt: skip
    """A counting sort, in one task."""
    count = len(offsets) - 1
    cursors = reshaped(scratch, "int32", count + 1)
    fill(cursors, 0)
    for token in range(len(experts)):
        for k in range(experts.shape[1]):
            if not -1 <= experts[token, k] < count:
                return _BAD_EXPERT
            cursors[experts[token, k] + 1] += 1
    offsets[0] = 0
    for expert in range(count):
        cursors[expert], offsets[expert + 1] = offsets[expert], offsets[expert] + cursors[expert + 1]
    for token in range(len(experts)):
        for k in range(experts.shape[1]):
            expert, slots[token, k] = experts[token, k], -1
            if expert >= 0:
                slot = cursors[expert]
                slots[token, k], tokens[slot], owners[slot], cursors[expert] = slot, token, expert, slot + 1
    fill(tokens[offsets[count] :], -1)
    fill(owners[offsets[count] :], -1)
    _list_segments(offsets, segments)
    return 0


def _sorted(experts: Tensor, count: int) -> list[Tensor]:
    """What `dispatch` gives, then each row's expert or -1, and the segments."""
    shapes = experts.shape, (experts.size,), (count + 1,), (experts.size,), (min(count, experts.size), 3)
    slots, *others = (empty(shape, "int32") for shape in shapes)
    _sort(1, as_rows(experts), as_rows(slots), *others, cost=1, scratch=count + 1)
    return [slots, *others]


def dispatch(experts: Tensor, num_experts: int) -> tuple[Tensor, ...]:
    return tuple(_sorted(experts, num_experts)[:3])


@simd
def _combine_token(
    token: Number, rows: View, slots: View, weights: View | None, bias: View | None, owners: View | None,
    shared: View | None, gate: View | None, residual: View | None, out: View, scale: Number,
) -> None:  # fmt: skip
    share = 1 if gate is None else sigmoid(gate[token, 0])
    for at, count in vectors(out.shape[1]):
        total = Variable(full(0, "float32", lanes()))
        for k in loop(0, slots.shape[1]):
            with when((slot := slots[token, k]) >= 0):
                row = rows[slot].load(at, count)
                row = row if bias is None or owners is None else row + bias[owners[slot]].load(at, count)
                total.value += row if weights is None else weights[token, k] * row
        result = total.value if shared is None else fma(share, shared[token].load(at, count), total.value)
        result = scale * result if residual is None else fma(scale, result, residual[token].load(at, count))
        out[token].store(at, result, count)


@kernel
def _combine(
    first: int, last: int, scratch: View, rows: View, slots: View, weights: View | None, bias: View | None,
    owners: View | None, shared: View | None, gate: View | None, residual: View | None, out: View, scale: float,
) -> int:  # fmt: skip
    for token in range(first, last):
        for k in range(slots.shape[1]):
            if not -1 <= slots[token, k] < len(rows):
                return _BAD_SLOT
        _combine_token(token, rows, slots, weights, bias, owners, shared, gate, residual, out, scale)
    return 0


def _launch_combine(
    rows: Tensor, slots: Tensor, weights: Tensor | None, out: Tensor, bias: Tensor | None = None,
    owners: Tensor | None = None, shared: Tensor | None = None, gate: Tensor | None = None,
    residual: Tensor | None = None, scale: float = 1.0,
) -> Tensor:  # fmt: skip
    """`out = residual + scale * (Σ_k weights * (rows + bias[owners])[slots] + sigmoid(gate) * shared)`."""
    rows, slots, weights, bias, residual = map(as_rows, (rows, slots, weights, bias, residual))
    cost = (slots.shape[1] + 1) * rows.shape[1]
    _combine(len(slots), rows, slots, weights, bias, owners, shared, gate, residual, as_rows(out), scale, cost=cost)
    return out


def combine(rows: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
    return _launch_combine(rows, slots, weights, empty((*slots.shape[:-1], rows.shape[1]), dtype_of(rows)))


@kernel
def _find_groups(first: int, last: int, scratch: View, offsets: View, segments: View, slots: View) -> int:
    """A row's slot is itself, or -1 if no expert owns it."""
    previous = 0
    for at in range(len(offsets)):
        if not previous <= offsets[at] <= len(slots):
            return _BAD_OFFSETS
        previous = offsets[at]
    _list_segments(offsets, segments)
    for row in range(len(slots)):
        slots[row, 0] = row if offsets[0] <= row < previous else -1
    return 0


def multiply_groups(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    segments, slots = empty((min(weight.shape[0], len(x)), 3), "int32"), empty((len(x), 1), "int32")
    _find_groups(1, operand(offsets), segments, slots, cost=1)
    rows = matmul(as_rows(x), weight, segments=segments)
    return _launch_combine(rows, slots, None, empty(rows.shape, dtype_of(x)))


@simd
def _activate_row(gate: View, up: View | None, bias: View | None, row: Number, expert: Number, how: Activation) -> None:
    def biased(half: View, offset: Number, at: Value, count: Value | None) -> Value:
        value = half[row].load(at, count)
        return value if bias is None else value + bias[expert].load(offset + at, count)

    for at, count in vectors(gate.shape[1]):
        value, factor = biased(gate, 0, at, count), 1 if up is None else biased(up, gate.shape[1], at, count)
        if isinstance(how, ClampedSwiGLU):
            value, factor = smaller(how.limit, value), smaller(how.limit, larger(-how.limit, factor)) + 1
            value *= sigmoid(how.alpha * value)
        else:
            value = activate(value, how)
        gate[row].store(at, value * factor, count)


@kernel
def _activate(
    first: int, last: int, scratch: View, gate: View, up: View | None, bias: View | None, owners: View | None,
    activation: Activation,
) -> None:  # fmt: skip
    for row in range(first, last):
        expert = 0 if owners is None else owners[row]
        if expert >= 0:
            _activate_row(gate, up, bias, row, expert, activation)


def _activated(rows: Tensor, layer: Layer, bias: Tensor | None = None, owners: Tensor | None = None) -> Tensor:
    """In place of the gates."""
    gate, up = np.split(rows, 2, axis=1) if layer.gated else (rows, None)
    _activate(len(rows), gate, up, operand(bias), owners, layer.activation, cost=4 * gate.shape[1])
    return gate


class Config(NamedTuple):
    slabs: int


@launch_rule("cpu.moe")
def config(tokens: int, top_k: int, hidden: int, inner: int) -> Config:
    """A token holds both results of each of its experts, whose widths add up to `inner`, and each matmul's input."""
    return Config(min(tokens, ceil_div(4 * tokens * ((top_k + 2) * hidden + 3 * inner), _SLAB_BYTES)))


def _mix_slab(
    x: Tensor, experts: Tensor, weights: Tensor, residual: Tensor | None, out: Tensor, layer: Layer, norm: Norm | None,
    scale: float,
) -> None:  # fmt: skip
    dtype, shared, gate = dtype_of(x), None, None
    if layer.shared is not None:
        shared = matmul(_activated(matmul(x, layer.shared.gate_up, norm), layer), layer.shared.down, dtype=dtype)
        gate = None if layer.shared.gate is None else matmul(x, layer.shared.gate, norm)
    slots, tokens, _, owners, segments = _sorted(experts, layer.down.shape[0])
    rows = _activated(matmul(x, layer.gate_up, norm, segments, tokens), layer, layer.gate_up_bias, owners)
    rows = matmul(rows, layer.down, segments=segments, dtype=dtype)
    _launch_combine(rows, slots, weights, out, layer.down_bias, owners, shared, gate, residual, scale)


def mix(
    x: Tensor, layer: Layer, experts: Tensor, weights: Tensor, norm: Norm | None, residual: Tensor | None, scale: float
) -> Tensor:
    out = empty(x.shape, dtype_of(x if residual is None else residual))
    x, experts, weights, residual, results = map(as_rows, (x, experts, weights, residual, out))
    tokens, hidden = x.shape
    inner = experts.shape[-1] * layer.down.shape[2] + (0 if layer.shared is None else layer.shared.down.shape[1])
    slabs = config(tokens, experts.shape[-1], hidden, inner).slabs
    for slab in range(slabs):
        rows = slice(slab * tokens // slabs, (slab + 1) * tokens // slabs)
        added = None if residual is None else residual[rows]
        _mix_slab(x[rows], experts[rows], weights[rows], added, results[rows], layer, norm, scale)
    return out
