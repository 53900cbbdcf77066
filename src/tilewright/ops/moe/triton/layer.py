"""The layer's launches in order, forward and backward. Each temporary is freed as soon as it has been read."""

import math
from typing import NamedTuple

import torch

from tilewright.ops._common.operands import refuse_float64
from tilewright.ops.moe.triton import config as triton_plans
from tilewright.ops.moe.triton import few_tokens as triton_few_tokens
from tilewright.ops.moe.triton.combine import sum_routes
from tilewright.ops.moe.triton.dispatch import dispatch
from tilewright.ops.moe.triton.gate_backward import through_gate
from tilewright.ops.moe.triton.gate_up import gated_rows
from tilewright.ops.moe.triton.grouped import multiply
from tilewright.ops.moe.triton.tiles import Groups
from tilewright.ops.moe.triton.weight_gradient import weight_gradient
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule


class Plan(NamedTuple):
    few_tokens: int  # up to this many skip the sort


@launch_rule("triton.moe")
def plan(num_experts: int, top_k: int) -> Plan:
    # Without the sort an expert is read once for each route to it, which pays while few routes share one.
    return Plan(few_tokens=max(num_experts // (2 * max(top_k, 1)), 2))


def forward(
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
    if math.prod(x.shape[:-1]) <= plan(len(down), experts.shape[-1]).few_tokens and down.numel():
        return triton_few_tokens.forward(x, gate_up, down, experts, weights, residual, activation, scale)
    return _sorted_forward(x, gate_up, down, experts, weights, residual, activation, scale, None)[0]


def saving_forward(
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
    halves = new_output(x, (experts.numel(), gate_up.shape[1]))
    return *_sorted_forward(x, gate_up, down, experts, weights, residual, activation, scale, halves), halves


def _sorted_forward(
    x: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    experts: torch.Tensor,
    weights: torch.Tensor,
    residual: torch.Tensor | None,
    activation: str | None,
    scale: float,
    halves: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    slots, tokens, offsets = dispatch(experts, len(down))
    groups = Groups(offsets, len(tokens))
    rows = gated_rows(x, gate_up, tokens, groups, 1, activation, halves)
    rows = multiply(rows, down, groups, triton_plans.product)
    return sum_routes(rows, slots, weights, residual, scale), slots, tokens, offsets


def backward(
    gate_up: torch.Tensor,
    down: torch.Tensor,
    weights: torch.Tensor,
    slots: torch.Tensor,
    tokens: torch.Tensor,
    offsets: torch.Tensor,
    halves: torch.Tensor,
    dy: torch.Tensor,
    activation: str | None,
    scale: float,
    wants_x: bool,
    wants_down: bool,
) -> list[torch.Tensor]:
    """Returns the gradients of `halves` and `weights`, then, if wanted, that of x and the rows for `down_gradient`."""
    groups = Groups(offsets, len(tokens))
    dy = dy.reshape(math.prod(dy.shape[:-1]), dy.shape[-1])
    dgated = multiply(dy, down.mT, groups, triton_plans.gated_gradient, tokens=tokens)
    weighted = new_output(dy, dgated.shape) if wants_down else None
    dhalves, dweights = through_gate(dgated, halves, slots, weights, activation, scale, weighted)
    del dgated
    dx = (
        sum_routes(multiply(dhalves, gate_up.mT, groups, triton_plans.input_gradient), slots, None) if wants_x else None
    )
    return [result for result in (dhalves, dweights, dx, weighted) if result is not None]


def gate_up_gradient(
    gate_up: torch.Tensor, dhalves: torch.Tensor, x: torch.Tensor, tokens: torch.Tensor, offsets: torch.Tensor
) -> torch.Tensor:
    return weight_gradient(x, dhalves, offsets, gate_up, tokens, turned=True)


def down_gradient(
    down: torch.Tensor, weighted: torch.Tensor, dy: torch.Tensor, tokens: torch.Tensor, offsets: torch.Tensor
) -> torch.Tensor:
    return weight_gradient(dy, weighted, offsets, down, tokens)
