"""The forward launches of `grouped_linear` and `moe`, in order. Each temporary is freed as soon as it has been read."""

import math
from typing import NamedTuple

import torch

from tilewright.ops._common.operands import refuse_float64
from tilewright.ops.moe.triton import gemv, grouped_gemm, quantized
from tilewright.ops.moe.triton.combine import sum_routes
from tilewright.ops.moe.triton.dispatch import sort_routes, sort_tokens
from tilewright.ops.moe.triton.schedule import Groups
from tilewright.quant.triton.dequantize import part_of
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule


class Config(NamedTuple):
    few_tokens: int  # up to this many take GEMVs, and skip the sort


@launch_rule("triton.moe")
def config(num_experts: int, top_k: int) -> Config:
    # Without the sort an expert is read once for each route to it, which pays while few routes share one.
    return Config(few_tokens=max(num_experts // (2 * max(top_k, 1)), 2))


def _has_few_tokens(experts: torch.Tensor, num_experts: int) -> bool:
    return math.prod(experts.shape[:-1]) <= config(num_experts, experts.shape[-1]).few_tokens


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
    gate_up: torch.Tensor,
    down: torch.Tensor,
    experts: torch.Tensor,
    weights: torch.Tensor,
    residual: torch.Tensor | None,
    activation: str | None,
    scale: float,
) -> torch.Tensor:
    refuse_float64("moe", x, gate_up, down, weights, residual)
    if _has_few_tokens(experts, len(down)) and down.numel():
        return gemv.layer(x, gate_up, down, experts, weights, residual, activation, scale)
    return _sorted_layer(x, gate_up, down, experts, weights, residual, activation, scale, None)[0]


def training_layer(
    x: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    experts: torch.Tensor,
    weights: torch.Tensor,
    residual: torch.Tensor | None,
    activation: str | None,
    scale: float,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns the result, then what backward needs: slots, tokens, offsets, and each route's gate beside its up."""
    refuse_float64("moe", x, gate_up, down, weights, residual)
    preact = new_output(x, (experts.numel(), gate_up.shape[1]))
    return *_sorted_layer(x, gate_up, down, experts, weights, residual, activation, scale, preact), preact


def _sorted_layer(
    x: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    experts: torch.Tensor,
    weights: torch.Tensor,
    residual: torch.Tensor | None,
    activation: str | None,
    scale: float,
    preact: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    slots, tokens, offsets = sort_tokens(experts, len(down))
    groups = Groups(offsets, len(tokens), is_trusted=True)
    rows = grouped_gemm.multiply_gate_up(x, gate_up, tokens, groups, 1, activation, preact=preact)
    rows = grouped_gemm.multiply(rows, down, groups)
    return sum_routes(rows, slots, weights, residual, scale), slots, tokens, offsets


def quantized_layer(
    x: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    experts: torch.Tensor,
    weights: torch.Tensor,
    residual: torch.Tensor | None,
    activation: str | None,
    scale: float,
    gate_up_format: str | None,
    down_format: str | None,
    num_experts: int,
) -> torch.Tensor:
    """A stack is its words, or with no format, dense. Neither stack is empty, and there is at least one route."""
    refuse_float64("moe", x, gate_up, down, weights, residual)
    if _has_few_tokens(experts, num_experts) and gate_up_format and down_format:
        stacks = part_of(gate_up, gate_up_format), part_of(down, down_format)
        rows, slots = quantized.unsorted_rows(x, *stacks, num_experts, experts, activation)
        return sum_routes(rows, slots, weights, residual, scale)

    slots, routes, offsets = sort_routes(experts, num_experts, routes_per_source=1)
    groups, top_k = Groups(offsets, len(routes), is_trusted=True), experts.shape[-1]
    if gate_up_format:
        rows = quantized.multiply_gate_up(x, part_of(gate_up, gate_up_format), routes, groups, top_k, activation)
    else:
        rows = grouped_gemm.multiply_gate_up(x, gate_up, routes, groups, top_k, activation)
    if down_format:
        rows = quantized.multiply(rows, part_of(down, down_format), groups)
    else:
        rows = grouped_gemm.multiply(rows, down, groups)
    return sum_routes(rows, slots, weights, residual, scale)
