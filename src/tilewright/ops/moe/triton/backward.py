"""The backward launches of `grouped_linear` and `moe`, and the kernel that goes back through the gate.

For the route (t, e) in row r, with weight w:  g = dy[t] @ down[e];  gated = f(gate, up), as in `gate.py`

  dgate = scale * w * g * ∂f/∂gate;  dup = scale * w * g * ∂f/∂up;  dw = scale * g · gated

The experts' outputs were never kept: dw comes from the narrow side of `down`. The kernel also stores
scale * w * gated, whose matmul with dy is the gradient of `down`. A program owns BLOCK_ROUTES whole rows. This is not
the epilogue of the GEMM that makes g, because gate and up do not fit in the registers beside a full tile.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.moe.triton.combine import sum_routes
from tilewright.ops.moe.triton.forward import training_stacks
from tilewright.ops.moe.triton.gate import Gate, apply_gate, gate_slopes
from tilewright.ops.moe.triton.grouped_gemm import gated_gradient_config, input_gradient_config, multiply
from tilewright.ops.moe.triton.schedule import Groups
from tilewright.ops.moe.triton.weight_gradient import weight_gradient
from tilewright.quant.slabs import slabs
from tilewright.quant.triton.dequantize import part_of
from tilewright.quant.weight import Quantized
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.spec import Tensor, ceil_div, clamp, dtype_of, next_power_of_two


class Config(NamedTuple):
    block_routes: int
    block: int
    warps: int


@launch_rule("triton.moe_gate_backward")
def gate_config(inner: int) -> Config:
    # A row stays within one warp, so that its sum needs no barrier.
    block = min(next_power_of_two(inner), 256)
    return Config(block_routes=clamp(1024 // block, 4, 64), block=block, warps=4)


@triton.jit(do_not_specialize=["route_count"])
def moe_gate_backward(
    dgated: tl.tensor,
    preact: tl.tensor,
    slots: tl.tensor,
    weights: tl.tensor,
    dpreact: tl.tensor,
    dweights: tl.tensor,
    weighted: tl.tensor,
    route_count: tl.tensor,
    scale: tl.tensor,
    INNER: tl.constexpr,
    GATE: tl.constexpr,
    BLOCK_ROUTES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    routes = tl.program_id(0).to(tl.int64) * BLOCK_ROUTES + tl.arange(0, BLOCK_ROUTES)[:, None]
    rows = tl.load(slots + routes, mask=routes < route_count, other=-1).to(tl.int64)
    weight = scale * load_float(weights + routes, rows >= 0)
    acc = tl.zeros((BLOCK_ROUTES, BLOCK), tl.float32)
    for start in range(0, INNER, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        mask = (rows >= 0) & (columns < INNER)
        at_gate = rows * (GATE.sides * INNER) + columns
        upstream = load_float(dgated + rows * INNER + columns, mask)
        gate = load_float(preact + at_gate, mask)
        up = load_float(preact + at_gate + INNER, mask) if GATE.gated else gate
        result = apply_gate(gate, up, GATE)
        by_gate, by_up = gate_slopes(gate, up, GATE)
        acc += upstream * result
        if weighted is not None:
            store_float(weighted + rows * INNER + columns, weight * result, mask)
        upstream *= weight
        store_float(dpreact + at_gate, upstream * by_gate, mask)
        if GATE.gated:
            store_float(dpreact + at_gate + INNER, upstream * by_up, mask)
    # A slot below -1 is that of a bad expert.
    dweight = tl.where(rows < -1, float("nan"), scale * tl.sum(acc, axis=1, keep_dims=True))
    store_float(dweights + routes, dweight, routes < route_count)


def _gate_backward(
    dgated: torch.Tensor,
    preact: torch.Tensor,
    slots: torch.Tensor,
    weights: torch.Tensor,
    gate: Gate,
    scale: float,
    weighted: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the gradients of `preact` and of `weights`, given g. Also fills `weighted`, if it is given."""
    route_count, inner = slots.numel(), dgated.shape[1]
    dpreact, dweights = new_output(preact, preact.shape), new_output(weights, weights.shape)
    block_routes, block, warps = gate_config(inner)
    launch(
        moe_gate_backward, ceil_div(route_count, block_routes),
        dgated, preact, slots, weights.contiguous(), dpreact, dweights, weighted, route_count, scale,
        INNER=inner, GATE=gate, BLOCK_ROUTES=block_routes, BLOCK=block, num_warps=warps,
    )  # fmt: skip
    return dpreact, dweights


def _multiply_back(
    dy: torch.Tensor, stack: Tensor, groups: Groups, rule: Any, tokens: torch.Tensor | None = None
) -> torch.Tensor:
    """Each row of dy times its expert's matrix. A packed stack is decoded a slab of experts at a time."""
    if not isinstance(stack, Quantized):
        return multiply(dy, stack.mT, groups, rule, tokens=tokens)
    out = new_output(dy, (groups.row_count, stack.shape[2]))
    if not groups.is_trusted:
        out.zero_()
    for own, slab in slabs(stack, dtype_of(dy)):
        multiply(dy, slab.mT, groups.part(own.start, own.stop), rule, tokens=tokens, out=out)
    groups.check(out)
    return out


def quantized_grouped_linear(
    x: torch.Tensor, words: torch.Tensor, format: str, offsets: torch.Tensor, dy: torch.Tensor
) -> torch.Tensor:
    stack = Quantized((part_of(words, format),), (len(offsets) - 1, dy.shape[1], x.shape[1]), dtype_of(x))
    return _multiply_back(dy, stack, Groups(offsets, len(x), is_trusted=False), input_gradient_config)


def grouped_linear(
    x: torch.Tensor, weight: torch.Tensor, offsets: torch.Tensor, dy: torch.Tensor, wants_x: bool, wants_weight: bool
) -> list[torch.Tensor]:
    """Returns the gradients that are wanted, in the order of the flags."""
    groups = Groups(offsets, len(x), is_trusted=False)
    gradients = [multiply(dy, weight.mT, groups, input_gradient_config)] if wants_x else []
    if wants_weight:
        gradients.append(weight_gradient(dy, x, offsets, weight))
        groups.check(gradients[-1])
    return gradients


def layer(
    gate_up: torch.Tensor,
    down: torch.Tensor,
    weights: torch.Tensor,
    slots: torch.Tensor,
    tokens: torch.Tensor,
    offsets: torch.Tensor,
    preact: torch.Tensor,
    dy: torch.Tensor,
    ups: torch.Tensor | None,
    formats: str,
    activation: str | None,
    gated: bool,
    limit: float | None,
    alpha: float,
    scale: float,
    wants_x: bool,
    wants_down: bool,
) -> list[torch.Tensor]:
    """Returns the gradients of `preact` and `weights`, then, if wanted, that of x and the rows for `down_gradient`."""
    groups = Groups(offsets, len(tokens), is_trusted=True)
    dy = dy.reshape(math.prod(dy.shape[:-1]), dy.shape[-1])
    gate = Gate(activation, gated, limit, alpha)
    first, second = training_stacks(dy, gate_up, ups, down, formats, groups.num_experts, gate)
    dgated = _multiply_back(dy, second, groups, gated_gradient_config, tokens)
    weighted = new_output(dy, dgated.shape) if wants_down else None
    dpreact, dweights = _gate_backward(dgated, preact, slots, weights, gate, scale, weighted)
    del dgated
    dx = sum_routes(_multiply_back(dpreact, first, groups, input_gradient_config), slots, None) if wants_x else None
    return [result for result in (dpreact, dweights, dx, weighted) if result is not None]


def gate_up_gradient(
    gate_up: torch.Tensor, dpreact: torch.Tensor, x: torch.Tensor, tokens: torch.Tensor, offsets: torch.Tensor
) -> torch.Tensor:
    return weight_gradient(x, dpreact, offsets, gate_up, tokens, transposed=True)


def bias_gradient(bias: torch.Tensor, dpreact: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """A bias is the weight of an input that is always 1."""
    return weight_gradient(dpreact, dpreact.new_ones((len(dpreact), 1)), offsets, bias[..., None]).reshape(bias.shape)


def down_gradient(
    down: torch.Tensor, weighted: torch.Tensor, dy: torch.Tensor, tokens: torch.Tensor, offsets: torch.Tensor
) -> torch.Tensor:
    return weight_gradient(dy, weighted, offsets, down, tokens)
