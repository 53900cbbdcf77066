"""For each job of the sweep: our call, and the eager torch that gives the same result.

Where torch needs something that a model would work out once, such as a table of cosines or each expert's count of
rows, it gets that for nothing.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

import tilewright as tw
from tilewright.bench import sweep_attention, sweep_experts
from tilewright.bench.sweep_experts import gate_halves
from tilewright.bench.sweep_inputs import Arrays, Pair
from tilewright.bench.timing import Call
from tilewright.ops.cross_entropy.testing.baselines import eager as eager_loss
from tilewright.ops.mlp.testing.baselines import layer_by_layer
from tilewright.ops.sampling.testing.baselines import nucleus

_TABLE_ROWS = 32768


def find_pair(name: str) -> Callable[[Arrays, int, int], Pair]:
    """A function of this module or its two neighbours. It takes the count of rows, and then the width."""
    return (vars(sweep_attention) | vars(sweep_experts) | globals())[name]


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
        lambda: gate_halves(functional.linear(functional.rms_norm(x, (width,), gain, 1e-6), weight)),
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
