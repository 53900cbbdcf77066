"""The forward launches of `grouped_linear` and `moe`, in order. Each temporary is freed as soon as it has been read."""

import math
from typing import NamedTuple

import torch

from tilewright.ops._common.operands import refuse_float64
from tilewright.ops.linear.triton.binding import multiply as linear
from tilewright.ops.moe.contract import Layer, SharedExpert
from tilewright.ops.moe.triton import gemv, grouped_gemm, quantized, sides, unsorted
from tilewright.ops.moe.triton.combine import Terms, sum_routes
from tilewright.ops.moe.triton.dispatch import sort_tokens
from tilewright.ops.moe.triton.gate import Gate
from tilewright.ops.moe.triton.schedule import Groups
from tilewright.ops.norm.contract import Norm
from tilewright.ops.norm.triton.binding import normalize
from tilewright.quant.slabs import slabs
from tilewright.quant.triton.dequantize import part_of, parts_of
from tilewright.quant.weight import Quantized
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.spec import Shape, Tensor, dtype_of


class Config(NamedTuple):
    few_tokens: int  # up to this many take GEMVs, and skip the sort


@launch_rule("triton.moe")
def config(num_experts: int, top_k: int, is_quantized: bool) -> Config:
    # Without the sort an expert is read once for each route to it, which pays while few routes share one.
    return Config(few_tokens=max(num_experts // ((1 if is_quantized else 2) * max(top_k, 1)), 2))


def grouped_linear(x: torch.Tensor, weight: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    refuse_float64("grouped_linear", x, weight)
    if 0 < len(x) <= len(weight) and weight.numel() > 0 and weight.stride(2) == 1:
        return gemv.multiply_groups(x, weight, offsets)
    return grouped_gemm.multiply(x, weight, Groups(offsets, len(x), is_trusted=False))


def quantized_grouped_linear(x: torch.Tensor, words: torch.Tensor, format: str, offsets: torch.Tensor) -> torch.Tensor:
    refuse_float64("grouped_linear", x)
    return quantized.multiply(x, part_of(words, format), Groups(offsets, len(x), is_trusted=False))


def layer(
    x: torch.Tensor,
    residual: torch.Tensor | None,
    gate_up: list[torch.Tensor],
    down: torch.Tensor,
    gate_up_bias: torch.Tensor | None,
    down_bias: torch.Tensor | None,
    shared_gate_up: list[torch.Tensor],
    shared_down: torch.Tensor | None,
    shared_gate: torch.Tensor | None,
    experts: torch.Tensor,
    weights: torch.Tensor,
    gain: torch.Tensor | None,
    eps: float | None,
    weight_offset: float,
    formats: str,
    num_experts: int,
    activation: str | None,
    gated: bool,
    limit: float | None,
    alpha: float,
    scale: float,
) -> torch.Tensor:
    """There is a norm if `eps` is given. `formats` lists those of the stacks and the shared matrices, with commas.

    A quantised weight is its words, and is not empty. A dense one has a format of "". A `gate_up` lists its parts.
    """
    small = gate_up_bias, down_bias, shared_down, shared_gate, experts, weights, gain
    refuse_float64("moe", x, residual, *gate_up, down, *shared_gate_up, *small)
    gate_up_bias, down_bias, shared_down, shared_gate, experts, weights, gain = map(_contiguous, small)
    shared_gate_up = list(map(_contiguous, shared_gate_up))
    gate, names = Gate(activation, gated, limit, alpha), formats.split(",")
    stacks, shared = _pair(x, gate_up, down, names[:2], (num_experts,), gate), None
    if shared_down is not None:
        shared = SharedExpert(*_pair(x, shared_gate_up, shared_down, names[2:], (), gate), shared_gate)
    own = Layer(*stacks, gate_up_bias, down_bias, shared, activation, gated)
    norm = None if eps is None else Norm(gain, eps, weight_offset)
    few_tokens = config(num_experts, experts.shape[-1], all(names[:2])).few_tokens
    if math.prod(x.shape[:-1]) <= few_tokens and experts.numel() and suits_gemvs(own):
        return unsorted.layer(x, own, gate, experts, weights, norm, residual, scale)
    return _sorted_layer(normed(x, norm), own, gate, experts, weights, residual, scale, None)[0]


def suits_gemvs(layer: Layer) -> bool:
    shared_gate_up, shared_down, _ = layer.shared or (None, None, None)
    has_work = all(0 not in each.shape for each in (layer.down, shared_down) if each is not None)
    # The GEMVs split a shared expert's gate from its up only along with the stack's.
    return has_work and sides.is_mixed(shared_gate_up) <= sides.is_mixed(layer.gate_up)


def _contiguous(x: Tensor) -> Tensor:
    return None if x is None else x.contiguous()


def _pair(
    x: torch.Tensor, gate_up: list[torch.Tensor], down: torch.Tensor, formats: list[str], stack: Shape, gate: Gate
) -> tuple[Tensor, Tensor]:
    """The two weights of the experts, or with no `stack`, of one."""
    hidden, rows = x.shape[-1], sum(map(len, gate_up)) // math.prod(stack) if formats[0] else gate_up[0].shape[-2]

    def weight(arrays: list[torch.Tensor], format: str, shape: Shape) -> Tensor:
        return Quantized(tuple(parts_of(arrays, format)), (*stack, *shape), dtype_of(x)) if format else arrays[0]

    return weight(gate_up, formats[0], (rows, hidden)), weight([down], formats[1], (hidden, rows // gate.sides))


def normed(x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
    if norm is None:
        return x
    return normalize(x, norm.weight, None, None, float(norm.eps), float(norm.weight_offset), 1.0, False)[0]


def shared_terms(x: torch.Tensor, layer: Layer, gate: Gate) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """The shared expert's rows and weights, where there are any, by `linear`, which has derivatives."""
    if layer.shared is None:
        return None, None
    (gate_up, down, own_gate), dtype = layer.shared, dtype_of(x)
    inner = linear(x, gate_up, None, None, gate.activation, gate.gated, 1.0, None, dtype)
    weights = None if own_gate is None else linear(x, own_gate, None, None, "sigmoid", False, 1.0, None, "float32")
    return linear(inner, down, None, None, None, False, 1.0, None, dtype), weights


def training_layer(
    x: torch.Tensor,
    residual: torch.Tensor | None,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    gate_up_bias: torch.Tensor | None,
    experts: torch.Tensor,
    weights: torch.Tensor,
    ups: torch.Tensor | None,
    num_experts: int,
    max_routes: int | None,
    formats: str,
    activation: str | None,
    gated: bool,
    limit: float | None,
    alpha: float,
    scale: float,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns the result, then what backward needs: slots, tokens, offsets, and each route's gate beside its up.

    `formats` lists those of the two stacks, as for `layer`. `ups` is any second part of a packed `gate_up`.
    At most `max_routes` routes are not dropped, and only as many rows are made.
    """
    refuse_float64("moe", x, residual, gate_up, down, gate_up_bias, weights)
    gate = Gate(activation, gated, limit, alpha)
    stacks = training_stacks(x, gate_up, ups, down, formats, num_experts, gate)
    preact = new_output(x, (experts.numel() if max_routes is None else max_routes, stacks[0].shape[1]))
    own = Layer(*stacks, _contiguous(gate_up_bias), None, None, activation, gated)
    return *_sorted_layer(x, own, gate, experts, weights, residual, scale, preact), preact


def training_stacks(
    x: torch.Tensor,
    gate_up: torch.Tensor,
    ups: torch.Tensor | None,
    down: torch.Tensor,
    formats: str,
    num_experts: int,
    gate: Gate,
) -> tuple[Tensor, Tensor]:
    return _pair(x, [gate_up] if ups is None else [gate_up, ups], down, formats.split(","), (num_experts,), gate)


def _sorted_layer(
    x: torch.Tensor,
    layer: Layer,
    gate: Gate,
    experts: torch.Tensor,
    weights: torch.Tensor,
    residual: torch.Tensor | None,
    scale: float,
    preact: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    gate_up, down, bias = layer.gate_up, layer.down, layer.gate_up_bias
    slots, tokens, offsets = sort_tokens(experts, down.shape[0])
    if preact is not None and len(preact) < len(tokens):
        tokens = tokens[: len(preact)].clone()
    groups = Groups(offsets, len(tokens), is_trusted=True)
    if preact is not None:
        rows = new_output(x, (groups.row_count, gate_up.shape[1] // gate.sides))
        for span, slab in slabs(gate_up, dtype_of(x)):
            own_bias, part = None if bias is None else bias[span], groups.part(span.start, span.stop)
            grouped_gemm.multiply_gate_up(x, slab, own_bias, tokens, part, gate, preact=preact, out=rows)
        del slab
    elif sides.is_mixed(gate_up):
        each = zip(gate_up.parts, sides.split_bias(bias), strict=True)
        gates, ups = (quantized.multiply_gate_up(x, part, own, tokens, groups, Gate()) for part, own in each)
        rows = sides.join(gates, ups, gate)
        del gates, ups
    elif isinstance(gate_up, Quantized):
        rows = quantized.multiply_gate_up(x, gate_up.parts[0], bias, tokens, groups, gate)
    else:
        rows = grouped_gemm.multiply_gate_up(x, gate_up, bias, tokens, groups, gate)
    if isinstance(down, Quantized):
        rows = quantized.multiply(rows, down.parts[0], groups)
    else:
        rows = grouped_gemm.multiply(rows, down, groups)
    shared = map(_contiguous, shared_terms(x, layer, gate))
    terms = Terms(None if layer.down_bias is None else experts, layer.down_bias, *shared)
    return sum_routes(rows, slots, weights, residual, scale, terms=terms), slots, tokens, offsets
