"""The layer's launches in order, forward and backward. Each temporary is freed as soon as it has been read."""

import math
from typing import NamedTuple

import torch

from tilewright.ops.moe import triton_few_tokens, triton_plans
from tilewright.ops.moe.triton_combine import sum_routes
from tilewright.ops.moe.triton_dispatch import dispatch
from tilewright.ops.moe.triton_gate_backward import through_gate
from tilewright.ops.moe.triton_gate_up import gated_rows
from tilewright.ops.moe.triton_grouped import multiply
from tilewright.ops.moe.triton_tiles import Groups
from tilewright.ops.moe.triton_weight_gradient import fill_weight_gradient
from tilewright.ops.operands import refuse_float64
from tilewright.ops.rows.triton_gather import gather
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule


class Plan(NamedTuple):
    few_tokens: int  # up to this many skip the sort


@launch_rule("triton.moe")
def plan(num_experts: int, top_k: int) -> Plan:
    # Without the sort an expert is read once for each route to it, which pays while few routes share one.
    return Plan(few_tokens=max(num_experts // (2 * max(top_k, 1)), 2))


class BackwardPlan(NamedTuple):
    parts: int  # dy is sorted by expert in this many blocks of columns, one after another


@launch_rule("triton.moe_backward")
def backward_plan(hidden: int, down_bytes: int) -> BackwardPlan:
    # Memory peaks in the last product, when every gradient exists. Small experts would not pay for more launches.
    return BackwardPlan(parts=4 if down_bytes >= 256 << 20 and hidden % 512 == 0 else 1)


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
    """Returns the result, then what `backward` needs: slots, tokens, offsets, and each route's gate beside its up."""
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
    x: torch.Tensor,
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
    wants_gate_up: bool,
    wants_down: bool,
) -> list[torch.Tensor]:
    """Returns the gradients that are wanted, in the order of the flags, and then that of `weights`."""
    groups = Groups(offsets, len(tokens))
    # dy has the dtype of the residual, which may be wider than that of the products.
    x, dy = (each.to(x.dtype).reshape(math.prod(x.shape[:-1]), x.shape[-1]) for each in (x, dy))
    dgated = multiply(dy, down.mT, groups, triton_plans.gated_gradient, tokens=tokens)
    weighted = new_output(x, dgated.shape) if wants_down else None
    dhalves, dweights = through_gate(dgated, halves, slots, weights, activation, scale, weighted)
    del dgated
    dx = dgate_up = ddown = None
    if wants_x:
        dx = sum_routes(multiply(dhalves, gate_up.mT, groups, triton_plans.input_gradient), slots, None)
    if wants_gate_up:
        dgate_up = new_output(gate_up, gate_up.shape)
        fill_weight_gradient(dhalves, gather(x, tokens), groups, dgate_up)
    del dhalves
    if weighted is not None:
        ddown = new_output(down, down.shape)
        parts = backward_plan(down.shape[1], down.numel() * down.element_size()).parts
        for columns, part in zip(dy.tensor_split(parts, 1), ddown.tensor_split(parts, 1), strict=True):
            fill_weight_gradient(gather(columns, tokens), weighted, groups, part)
    return [gradient for gradient in (dx, dgate_up, ddown, dweights) if gradient is not None]
