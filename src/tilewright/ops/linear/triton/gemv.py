"""y = epilogue(norm(x) · weightᵀ) as a GEMV, for a row or two of x

A program takes one row of x and BLOCK_N rows of the weight, with gate and up interleaved. All its threads lie along
K, 16 bytes each, and keep their own partial sums until the end. It is bound by memory, so what counts is how many loads
are in flight. The norm's divisor is the same for a whole row, so it is found on the way and applied to the sums.
Elements of a row are adjacent, and no operand is empty.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.linear.contract import result_shape
from tilewright.ops.linear.triton.epilogue import Epilogue, bias_and_activate
from tilewright.ops.linear.triton.update import load_update, update_arguments, update_constants
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import Target, launch, target_of
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp, next_power_of_two


class Config(NamedTuple):
    block_n: int
    warps: int
    unroll: int  # the most blocks of K in an iteration
    batched: bool  # an iteration issues all its weight loads first


@launch_rule("triton.gemv")
def config(n: int, k: int, target: Target) -> Config:
    # The interpreter's time goes by the number of programs.
    block_n = 64 if target.name == "interpreter" else 4 if n >= 8192 else 2
    # A small GEMV gains more from reading x early. Unaligned weights would take a register each.
    is_small = n * k <= 1 << 24 and k == next_power_of_two(k)
    if is_small or k % 16:
        return Config(block_n, clamp(next_power_of_two(k) // 1024, 1, 8), unroll=4, batched=False)
    warps = 1 if k < 2048 else 4 if k < 8192 else 8
    return Config(block_n, warps, unroll=8 if block_n == 2 or warps == 1 else 4, batched=True)


@triton.jit
def _load_weights(weight_rows: tl.tensor, k: tl.tensor, K: tl.constexpr) -> tl.tensor:
    # Each weight is used once, so it should not push anything else out of the cache.
    return tl.load(weight_rows + k, mask=k < K, other=0.0, eviction_policy="evict_first")


@triton.jit
def _thread_reduce(terms: tl.tensor, PARTIALS: tl.constexpr) -> tl.tensor:
    """Adds neighbours, which one thread holds, until each row has PARTIALS terms."""
    if terms.shape[1] != PARTIALS:
        terms = tl.sum(tl.reshape(terms, (terms.shape[0], PARTIALS, terms.shape[1] // PARTIALS)), axis=2)
    return terms


@triton.jit(do_not_specialize=["M", "count"])
def gemv(
    x: tl.tensor,
    weight: tl.tensor,
    gain: tl.tensor,
    M: tl.tensor,
    x_stride: tl.tensor,
    weight_stride: tl.tensor,
    eps: float,
    weight_offset: float,
    y: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    scale: float,
    low: tl.tensor,
    b: tl.tensor,
    adapters: tl.tensor,
    count: tl.tensor,
    RANK: tl.constexpr,
    BLOCK_R: tl.constexpr,
    B_WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    OUTPUTS: tl.constexpr,
    K: tl.constexpr,
    NORMED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    THREADS: tl.constexpr,
    UNROLL: tl.constexpr,
    BATCHED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    # Rows of x vary fastest, so that they share the weight in cache.
    row = (tl.program_id(0) % M).to(tl.int64)
    PAIR: tl.constexpr = 2 if GATED else 1
    first = tl.program_id(0) // M * (BLOCK_N // PAIR)
    columns, n = first + tl.arange(0, BLOCK_N // PAIR), tl.arange(0, BLOCK_N)[:, None]
    in_columns = columns < OUTPUTS
    n = tl.minimum(first + n // PAIR, OUTPUTS - 1) + n % PAIR * OUTPUTS
    weight_rows = weight + n.to(tl.int64) * weight_stride
    wait_for_inputs(USE_PDL)

    # Loaded ahead of the main loop, which hides their latency.
    if low is not None:
        factors, update = load_update((low, b, adapters, count), row, tl.trans(n), True, 0, BLOCK_R, RANK, B_WIDTH)
    if residual is not None:
        addend = load_float(residual + row * residual_stride + columns, in_columns)
    # A batch of loads needs the registers, so each thread then keeps one partial sum for a row.
    PARTIALS: tl.constexpr = THREADS if BATCHED else BLOCK_K
    acc = tl.zeros((BLOCK_N, PARTIALS), tl.float32)
    squares = tl.zeros((1, PARTIALS), tl.float32)
    for start in tl.range(0, K, UNROLL * BLOCK_K, num_stages=1):
        block = start + tl.arange(0, BLOCK_K)[None, :]
        if BATCHED:
            tiles: tl.tuple = ()
            for index in tl.static_range(UNROLL):
                tiles += (_load_weights(weight_rows, block + index * BLOCK_K, K),)
            # Without this, ptxas saves registers by sinking each load to its use, and few are in flight.
            tl.debug_barrier()
        for index in tl.static_range(UNROLL):
            k = block + index * BLOCK_K
            inputs = load_float(x + row * x_stride + k, k < K)
            squares += _thread_reduce(inputs * inputs, PARTIALS)
            if gain is not None:
                inputs *= load_float(gain + k, k < K) + weight_offset
            tile = tiles[index] if BATCHED else _load_weights(weight_rows, k, K)
            acc += _thread_reduce(inputs * tile.to(tl.float32), PARTIALS)

    inverse_rms = tl.rsqrt(tl.sum(squares) / K + eps) if NORMED else 1.0
    result = tl.sum(acc, axis=1)
    if low is not None:
        result += tl.sum(factors * update.to(tl.float32), axis=0)
    result *= inverse_rms
    up = result
    if GATED:
        result, up = tl.split(tl.reshape(result, (BLOCK_N // 2, 2)))
    result = bias_and_activate(result, up, columns, in_columns, bias, OUTPUTS, GATED, ACTIVATION) * scale
    if residual is not None:
        result += addend
    store_float(y + row * OUTPUTS + columns, result, in_columns)


def forward(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    gain: torch.Tensor | None,
    residual: torch.Tensor | None,
    update: list[torch.Tensor],
    eps: float | None,
    weight_offset: float,
    activation: str | None,
    gated: bool,
    scale: float,
    out_dtype: torch.dtype,
) -> torch.Tensor:
    """There is a norm if `eps` is given."""
    y = new_output(x, result_shape(x, weight, gated), out_dtype)
    epilogue = Epilogue(y, bias, residual, activation, gated, scale)
    m, (n, k) = math.prod(x.shape[:-1]), weight.shape
    block_n, warps, unroll, batched = config(n, k, target_of(x.device))
    block_k = 32 * warps * 16 // weight.element_size()
    # The fewest iterations, and each as short as that allows.
    unroll = ceil_div(k, block_k * ceil_div(k, block_k * unroll))
    (x, x_stride), (weight, weight_stride) = as_rows(x), as_rows(weight)
    launch(
        gemv, m * ceil_div(n, block_n),
        x, weight, None if gain is None else gain.contiguous(), m, x_stride, weight_stride, eps or 0.0, weight_offset,
        *epilogue.arguments(), *update_arguments(update), **update_constants(update), **epilogue.constants(),
        OUTPUTS=y.shape[-1], K=k, NORMED=eps is not None,
        BLOCK_N=block_n, BLOCK_K=block_k, THREADS=32 * warps, UNROLL=unroll, BATCHED=batched,
        num_warps=warps, **with_pdl(x.device),
    )  # fmt: skip
    return y
