"""The layer for a few tokens, as matrix-vector products that read only the chosen experts' weights.

  gated[t, k] = activation(gate[e] @ x[t]) * (up[e] @ x[t])
  out[t] = residual[t] + scale * Σ_k weights[t, k] * down[e] @ gated[t, k], in a fixed order

Two launches and no sort. The time is that of reading the weights, so a program takes only a few of their rows and
asks for all of them at once: in the second launch, the same few rows of each of the token's experts.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.activation.triton.functions import activate
from tilewright.ops.moe.contract import BAD_EXPERT
from tilewright.ops.moe.triton.few_rows import load_weights, vector_product
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import fault_flag, launch
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp, next_power_of_two

_BAD_EXPERT = tl.constexpr(BAD_EXPERT.code)


class Plan(NamedTuple):
    rows: int
    block: int
    warps: int


@launch_rule("triton.moe_few_gate_up")
def gate_up_plan(hidden: int) -> Plan:
    block = min(next_power_of_two(hidden), 2048)
    return Plan(rows=min(4096 // block, 32), block=block, warps=4)


@launch_rule("triton.moe_few_down")
def down_plan(inner: int, choices: int) -> Plan:
    block = min(next_power_of_two(inner), max(8192 // choices, 8))
    return Plan(rows=clamp(32768 // (choices * block), 1, 4 if block >= 512 else 32), block=block, warps=8)


@triton.jit
def moe_few_gate_up(
    x: tl.tensor,
    gate_up: tl.tensor,
    experts: tl.tensor,
    gated: tl.tensor,
    fault: tl.tensor,
    x_stride: tl.tensor,
    expert_stride: tl.tensor,
    weight_stride: tl.tensor,
    weight_step: tl.tensor,
    EXPERTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    TOP_K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    wait_for_inputs(USE_PDL)
    TILES: tl.constexpr = (INNER + ROWS - 1) // ROWS
    route = (tl.program_id(0) // TILES).to(tl.int64)
    expert = tl.load(experts + route).to(tl.int64)
    weight_row_count = tl.where((expert >= 0) & (expert < EXPERTS), 2 * INNER, 0)
    first = tl.program_id(0) % TILES * ROWS
    # Rows of gate and of up alternate, so that one reduction serves both.
    paired = 2 * first + tl.arange(0, 2 * ROWS)[:, None]
    weight_rows = gate_up + expert * expert_stride + (paired // 2 + paired % 2 * INNER).to(tl.int64) * weight_stride
    vector = x + route // TOP_K * x_stride
    total = vector_product(vector, weight_rows, paired < weight_row_count, weight_step, HIDDEN, BLOCK)
    gate, up = tl.split(tl.reshape(total, (ROWS, 2)))
    rows = first + tl.arange(0, ROWS)
    store_float(gated + route * INNER + rows, activate(gate, ACTIVATION) * up, rows < INNER)
    tl.store(fault, _BAD_EXPERT, mask=(expert < -1) | (expert >= EXPERTS))


@triton.jit
def moe_few_down(
    gated: tl.tensor,
    down: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    expert_stride: tl.tensor,
    weight_stride: tl.tensor,
    weight_step: tl.tensor,
    residual_stride: tl.tensor,
    scale: tl.tensor,
    EXPERTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    TOP_K: tl.constexpr,
    CHOICES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (HIDDEN + ROWS - 1) // ROWS
    token = (tl.program_id(0) // TILES).to(tl.int64)
    rows = tl.program_id(0) % TILES * ROWS + tl.arange(0, ROWS)
    choices = tl.arange(0, CHOICES)[:, None, None]
    routes = token * TOP_K + choices
    wait_for_inputs(USE_PDL)

    expert = tl.load(experts + routes, mask=choices < TOP_K, other=-1).to(tl.int64)
    is_kept = (expert >= 0) & (expert < EXPERTS)
    weight_rows = down + tl.where(is_kept, expert, 0) * expert_stride
    weight_rows += tl.minimum(rows, HIDDEN - 1).to(tl.int64)[None, :, None] * weight_stride
    weight = load_float(weights + routes, is_kept)
    carried = tl.zeros((ROWS,), tl.float32)
    if residual is not None:
        carried = load_float(residual + token * residual_stride + rows, rows < HIDDEN)
    total = tl.zeros((ROWS,), tl.float32)
    for start in range(0, INNER, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, None, :]
        mask = is_kept & (columns < INNER)
        matrix = load_weights(weight_rows, columns, weight_step, mask)
        terms = matrix * (weight * load_float(gated + routes * INNER + columns, mask))
        total += tl.sum(tl.sum(terms, axis=2), axis=0)
    store_float(out + token * HIDDEN + rows, carried + scale * total, rows < HIDDEN)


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
    (num_experts, hidden, inner), top_k, token_count = down.shape, experts.shape[-1], math.prod(x.shape[:-1])
    gated = new_output(x, (token_count * top_k, inner))
    out = new_output(x if residual is None else residual, x.shape)
    experts, choices = experts.contiguous(), next_power_of_two(top_k)
    x, x_stride = as_rows(x)
    residual, residual_stride = (None, 0) if residual is None else as_rows(residual)
    sizes = {"EXPERTS": num_experts, "HIDDEN": hidden, "INNER": inner, "TOP_K": top_k}
    rows, block, warps = gate_up_plan(hidden)
    launch(
        moe_few_gate_up, token_count * top_k * ceil_div(inner, rows),
        x, gate_up, experts, gated, fault_flag(x), x_stride, *gate_up.stride(),
        **sizes, ACTIVATION=activation, ROWS=rows, BLOCK=block, num_warps=warps, **with_pdl(x.device),
    )  # fmt: skip
    rows, block, warps = down_plan(inner, choices)
    launch(
        moe_few_down, token_count * ceil_div(hidden, rows),
        gated, down, experts, weights.contiguous(), residual, out, *down.stride(), residual_stride, scale,
        **sizes, CHOICES=choices, ROWS=rows, BLOCK=block, num_warps=warps, **with_pdl(x.device),
    )  # fmt: skip
    return out
