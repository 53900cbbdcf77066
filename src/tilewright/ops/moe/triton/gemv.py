"""The main loop of a dense GEMV, and `grouped_linear` for decode, where few rows share an expert.

A program takes only a few weight rows, and issues all their loads at once. It finds its row's expert in the offsets,
with no tile table. It needs the elements of a weight row to be adjacent.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.moe.contract import BAD_OFFSETS
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import fault_flag, launch
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp, next_power_of_two

_BAD_OFFSETS = tl.constexpr(BAD_OFFSETS.code)


class Config(NamedTuple):
    block_n: int  # outputs per program
    block_k: int
    warps: int


@launch_rule("triton.moe_grouped_gemv")
def grouped_config(n: int, k: int) -> Config:
    """A small N gets a small BLOCK_N, or a row would be the work of one or two programs."""
    block_k = min(next_power_of_two(k), 2048)
    return Config(min(8192 // block_k, clamp(next_power_of_two(n) // 16, 8, 64)), block_k, warps=4)


@triton.jit
def load_weights(weight_rows: tl.tensor, k: tl.tensor, k_stride: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Each is read once, so it may leave the cache first."""
    pointers = weight_rows + k.to(tl.int64) * k_stride
    return tl.load(pointers, mask=mask, other=0.0, eviction_policy="evict_first").to(tl.float32)


@triton.jit
def dense_mainloop(
    vector: tl.tensor,
    gain: tl.tensor,
    weight_offset: tl.tensor,
    weight_rows: tl.tensor,
    in_n: tl.tensor,
    k_stride: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """weight @ vector in float32, given a column of pointers to the weight's rows, and partial sums of vector²."""
    acc, squares = tl.zeros((weight_rows.shape[0],), tl.float32), tl.zeros((1, BLOCK_K), tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        tile = load_weights(weight_rows, k, k_stride, in_n & (k < K))
        inputs = load_float(vector + k, k < K)
        squares += inputs * inputs
        if gain is not None:
            inputs *= load_float(gain + k, k < K) + weight_offset
        acc += tl.sum(tile * inputs, axis=1)
    return acc, squares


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
    acc = dense_mainloop(x + row * x_stride, None, 0.0, weight_rows, is_owned[:, None], 1, K, BLOCK_K)[0]
    is_bad = tl.max(((starts < 0) | (starts > ends)).to(tl.int32)) > 0
    # A row of x that no expert owns may hold NaN.
    store_float(out + row * N + n, tl.where(is_bad, float("nan"), tl.where(is_owned, acc, 0.0)), n < N)
    tl.store(fault, _BAD_OFFSETS, mask=is_bad)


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
