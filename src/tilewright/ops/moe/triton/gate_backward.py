"""For the route (t, e) in row r, with weight w:  g = dy[t] @ down[e];  gated = activation(gate) * up

  dgate = scale * w * g * up * activation'(gate);  dup = scale * w * g * activation(gate);  dw = scale * g · gated

The experts' outputs were never kept: dw comes from the narrow side of `down`. The kernel also stores
scale * w * gated, whose product with dy is the gradient of `down`. A program owns ROUTES whole rows. This is not the
epilogue of the product that makes g, because gate and up do not fit in the registers beside a full tile.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.activation.triton.functions import activate, slope
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.spec import ceil_div, clamp, next_power_of_two


class Plan(NamedTuple):
    routes: int
    block: int
    warps: int


@launch_rule("triton.moe_gate_backward")
def plan(inner: int) -> Plan:
    # A row stays within one warp, so that its sum needs no barrier.
    block = min(next_power_of_two(inner), 256)
    return Plan(routes=clamp(1024 // block, 4, 64), block=block, warps=4)


@triton.jit(do_not_specialize=["route_count"])
def moe_gate_backward(
    dgated: tl.tensor,
    halves: tl.tensor,
    slots: tl.tensor,
    weights: tl.tensor,
    dhalves: tl.tensor,
    dweights: tl.tensor,
    weighted: tl.tensor,
    route_count: tl.tensor,
    scale: tl.tensor,
    INNER: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROUTES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    routes = tl.program_id(0).to(tl.int64) * ROUTES + tl.arange(0, ROUTES)[:, None]
    rows = tl.load(slots + routes, mask=routes < route_count, other=-1).to(tl.int64)
    weight = scale * load_float(weights + routes, rows >= 0)
    terms = tl.zeros((ROUTES, BLOCK), tl.float32)
    for start in range(0, INNER, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        mask = (rows >= 0) & (columns < INNER)
        at_gate = rows * (2 * INNER) + columns
        upstream = load_float(dgated + rows * INNER + columns, mask)
        gate, up = load_float(halves + at_gate, mask), load_float(halves + at_gate + INNER, mask)
        opened = activate(gate, ACTIVATION)
        terms += upstream * opened * up
        if weighted is not None:
            store_float(weighted + rows * INNER + columns, weight * opened * up, mask)
        upstream *= weight
        store_float(dhalves + at_gate, upstream * up * slope(gate, ACTIVATION), mask)
        store_float(dhalves + at_gate + INNER, upstream * opened, mask)
    store_float(dweights + routes, scale * tl.sum(terms, axis=1, keep_dims=True), routes < route_count)


def through_gate(
    dgated: torch.Tensor,
    halves: torch.Tensor,
    slots: torch.Tensor,
    weights: torch.Tensor,
    activation: str | None,
    scale: float,
    weighted: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the gradients of `halves` and of `weights`, given g. Also fills `weighted`, if it is given."""
    route_count, inner = dgated.shape
    dhalves, dweights = new_output(halves, halves.shape), new_output(weights, weights.shape)
    routes, block, warps = plan(inner)
    launch(
        moe_gate_backward, ceil_div(route_count, routes),
        dgated, halves, slots, weights.contiguous(), dhalves, dweights, weighted, route_count, scale,
        INNER=inner, ACTIVATION=activation, ROUTES=routes, BLOCK=block, num_warps=warps,
    )  # fmt: skip
    return dhalves, dweights
