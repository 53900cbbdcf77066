"""GEMVs for decode, where few rows share an expert and the time is that of reading the chosen experts' weights.

`moe` takes two launches and no sort:

  gated[t, k] = activation(gate[e] @ x[t]) * (up[e] @ x[t])
  out[t] = residual[t] + scale * Σ_k weights[t, k] * down[e] @ gated[t, k], in a fixed order

A program takes only a few weight rows, and issues all their loads at once: in the second launch, the same few rows of
each of the token's experts. `grouped_linear` takes one launch, in which a program finds its row's expert in the
offsets, with no tile table. It needs the elements of a weight row to be adjacent.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.activation.triton.functions import activate
from tilewright.ops.moe.contract import BAD_EXPERT, BAD_OFFSETS
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import fault_flag, launch
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp, next_power_of_two

_BAD_EXPERT, _BAD_OFFSETS = tl.constexpr(BAD_EXPERT.code), tl.constexpr(BAD_OFFSETS.code)


class Config(NamedTuple):
    block_n: int  # outputs per program
    block_k: int
    warps: int


@launch_rule("triton.moe_grouped_gemv")
def grouped_config(n: int, k: int) -> Config:
    """A small N gets a small BLOCK_N, or a row would be the work of one or two programs."""
    block_k = min(next_power_of_two(k), 2048)
    return Config(min(8192 // block_k, clamp(next_power_of_two(n) // 16, 8, 64)), block_k, warps=4)


@launch_rule("triton.moe_gate_up_gemv")
def gate_up_config(hidden: int) -> Config:
    block_k = min(next_power_of_two(hidden), 2048)
    return Config(min(4096 // block_k, 32), block_k, warps=4)


@launch_rule("triton.moe_down_gemv")
def down_config(inner: int, block_routes: int) -> Config:
    block_k = min(next_power_of_two(inner), max(8192 // block_routes, 8))
    return Config(clamp(32768 // (block_routes * block_k), 1, 4 if block_k >= 512 else 32), block_k, warps=8)


@triton.jit
def _load_weights(weight_rows: tl.tensor, k: tl.tensor, k_stride: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Each is read once, so it may leave the cache first."""
    pointers = weight_rows + k.to(tl.int64) * k_stride
    return tl.load(pointers, mask=mask, other=0.0, eviction_policy="evict_first").to(tl.float32)


@triton.jit
def _mainloop(
    vector: tl.tensor,
    weight_rows: tl.tensor,
    in_n: tl.tensor,
    k_stride: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """weight @ vector in float32, given a column of pointers to the weight's rows, and their mask."""
    acc = tl.zeros((weight_rows.shape[0],), tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        tile = _load_weights(weight_rows, k, k_stride, in_n & (k < K))
        acc += tl.sum(tile * load_float(vector + k, k < K), axis=1)
    return acc


@triton.jit(do_not_specialize=["row_count"])
def moe_grouped_gemv(
    x: tl.tensor,
    weight: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    fault: tl.tensor,
    row_count: tl.tensor,
    x_stride: tl.tensor,
    expert_stride: tl.tensor,
    n_stride: tl.tensor,
    EXPERTS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_OFFSETS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    TILES_N: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    row = (tl.program_id(0) // TILES_N).to(tl.int64)
    n = tl.program_id(0) % TILES_N * BLOCK_N + tl.arange(0, BLOCK_N)
    wait_for_inputs(USE_PDL)
    at = tl.arange(0, BLOCK_OFFSETS)
    starts = tl.load(offsets + at, mask=at <= EXPERTS, other=row_count)
    ends = tl.load(offsets + at + 1, mask=at < EXPERTS, other=row_count)
    expert = tl.sum((starts <= row).to(tl.int64)) - 1
    is_owned = n < tl.where((expert >= 0) & (expert < EXPERTS), N, 0)

    weight_rows = weight + expert * expert_stride + n.to(tl.int64)[:, None] * n_stride
    acc = _mainloop(x + row * x_stride, weight_rows, is_owned[:, None], 1, K, BLOCK_K)
    is_bad = tl.max(((starts < 0) | (starts > ends)).to(tl.int32)) > 0
    # A row of x that no expert owns may hold NaN.
    store_float(out + row * N + n, tl.where(is_bad, float("nan"), tl.where(is_owned, acc, 0.0)), n < N)
    tl.store(fault, _BAD_OFFSETS, mask=is_bad)


@triton.jit
def moe_gate_up_gemv(
    x: tl.tensor,
    gate_up: tl.tensor,
    experts: tl.tensor,
    gated: tl.tensor,
    fault: tl.tensor,
    x_stride: tl.tensor,
    expert_stride: tl.tensor,
    n_stride: tl.tensor,
    k_stride: tl.tensor,
    EXPERTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    TOP_K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    wait_for_inputs(USE_PDL)
    TILES_N: tl.constexpr = (INNER + BLOCK_N - 1) // BLOCK_N
    route = (tl.program_id(0) // TILES_N).to(tl.int64)
    expert = tl.load(experts + route).to(tl.int64)
    end_n = tl.where((expert >= 0) & (expert < EXPERTS), 2 * INNER, 0)
    first = tl.program_id(0) % TILES_N * BLOCK_N
    # Gate and up are interleaved, so that one reduction serves both.
    n = 2 * first + tl.arange(0, 2 * BLOCK_N)[:, None]
    weight_rows = gate_up + expert * expert_stride + (n // 2 + n % 2 * INNER).to(tl.int64) * n_stride
    acc = _mainloop(x + route // TOP_K * x_stride, weight_rows, n < end_n, k_stride, HIDDEN, BLOCK_K)
    gate, up = tl.split(tl.reshape(acc, (BLOCK_N, 2)))
    columns = first + tl.arange(0, BLOCK_N)
    store_float(gated + route * INNER + columns, activate(gate, ACTIVATION) * up, columns < INNER)
    tl.store(fault, _BAD_EXPERT, mask=(expert < -1) | (expert >= EXPERTS))


@triton.jit
def _repeated(values: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    """A row that holds each value TIMES times in turn."""
    row = tl.broadcast_to(values[:, None], (values.shape[0], TIMES)).reshape(values.shape[0] * TIMES)
    return tl.max_constancy(row, TIMES)[None, :]


@triton.jit
def moe_down_gemv(
    gated: tl.tensor,
    down: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    expert_stride: tl.tensor,
    n_stride: tl.tensor,
    k_stride: tl.tensor,
    residual_stride: tl.tensor,
    scale: tl.tensor,
    EXPERTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_ROUTES: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    TILES_N: tl.constexpr = (HIDDEN + BLOCK_N - 1) // BLOCK_N
    token = (tl.program_id(0) // TILES_N).to(tl.int64)
    n = tl.program_id(0) % TILES_N * BLOCK_N + tl.arange(0, BLOCK_N)
    choices = tl.arange(0, BLOCK_ROUTES)
    routes = token * TOP_K + choices
    wait_for_inputs(USE_PDL)

    expert = tl.load(experts + routes, mask=choices < TOP_K, other=-1)
    weight = _repeated(load_float(weights + routes, choices < TOP_K), BLOCK_K)
    expert = _repeated(expert, BLOCK_K).to(tl.int64)
    is_kept = (expert >= 0) & (expert < EXPERTS)
    # A bad expert weighs NaN, which reaches all of its token's outputs.
    weight = tl.where(is_kept, weight, tl.where(expert == -1, 0.0, float("nan")))
    weight_rows = down + expert * expert_stride + tl.minimum(n, HIDDEN - 1).to(tl.int64)[:, None] * n_stride
    addend = tl.zeros((BLOCK_N,), tl.float32)
    if residual is not None:
        addend = load_float(residual + token * residual_stride + n, n < HIDDEN)
    # The experts' tiles lie side by side along K. Triton 3.9 would pass a 3-D tile through shared memory.
    columns = tl.arange(0, BLOCK_ROUTES * BLOCK_K)[None, :]
    vectors = gated + (token * TOP_K + columns // BLOCK_K) * INNER
    acc = tl.zeros((BLOCK_N,), tl.float32)
    for start in range(0, INNER, BLOCK_K):
        k = start + columns % BLOCK_K
        mask = is_kept & (k < INNER)
        tile = _load_weights(weight_rows, k, k_stride, mask)
        acc += tl.sum(tile * (weight * load_float(vectors + k, mask)), axis=1)
    store_float(out + token * HIDDEN + n, addend + scale * acc, n < HIDDEN)


def multiply_groups(x: torch.Tensor, weight: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    row_count, (num_experts, n, k) = len(x), weight.shape
    out = new_output(x, (row_count, n))
    block_n, block_k, warps = grouped_config(n, k)
    x, x_stride = as_rows(x)
    launch(
        moe_grouped_gemv, row_count * ceil_div(n, block_n),
        x, weight, offsets.contiguous(), out, fault_flag(x), row_count, x_stride, *weight.stride()[:2],
        EXPERTS=num_experts, N=n, K=k, BLOCK_OFFSETS=next_power_of_two(num_experts + 1),
        BLOCK_N=block_n, BLOCK_K=block_k, num_warps=warps, **with_pdl(x.device),
    )  # fmt: skip
    return out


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
    (num_experts, hidden, inner), top_k, token_count = down.shape, experts.shape[-1], math.prod(x.shape[:-1])
    gated = new_output(x, (token_count * top_k, inner))
    out = new_output(x if residual is None else residual, x.shape)
    experts, block_routes = experts.contiguous(), next_power_of_two(top_k)
    x, x_stride = as_rows(x)
    residual, residual_stride = (None, 0) if residual is None else as_rows(residual)
    sizes = {"EXPERTS": num_experts, "HIDDEN": hidden, "INNER": inner, "TOP_K": top_k}
    block_n, block_k, warps = gate_up_config(hidden)
    launch(
        moe_gate_up_gemv, token_count * top_k * ceil_div(inner, block_n),
        x, gate_up, experts, gated, fault_flag(x), x_stride, *gate_up.stride(),
        **sizes, ACTIVATION=activation, BLOCK_N=block_n, BLOCK_K=block_k, num_warps=warps, **with_pdl(x.device),
    )  # fmt: skip
    block_n, block_k, warps = down_config(inner, block_routes)
    launch(
        moe_down_gemv, token_count * ceil_div(hidden, block_n),
        gated, down, experts, weights.contiguous(), residual, out, *down.stride(), residual_stride, scale,
        **sizes, BLOCK_ROUTES=block_routes, BLOCK_N=block_n, BLOCK_K=block_k, num_warps=warps, **with_pdl(x.device),
    )  # fmt: skip
    return out
