"""y = epilogue(x · weightᵀ) on tensor cores, for the few dozen rows of a batch's decode step

It is still bound by reading the weight, so the operands are swapped and the weight is the MMA's tall one: a program
streams BLOCK_N of its rows, and as many of up if it is gated, past BLOCK_M rows of x. A weight with too few rows to
fill the GPU takes split-K, and a second launch adds the splits in order.
Both operands have one 16-bit dtype and adjacent elements, and neither is empty.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.linear.contract import result_shape
from tilewright.ops.linear.triton.epilogue import Epilogue, store_output
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import Target, launch, target_of
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import dot, load_float
from tilewright.runtime.triton.pdl import release_and_wait, wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp

_BLOCK_M = 32
_REDUCE_BLOCK = 512


class Config(NamedTuple):
    block_n: int  # outputs per program
    block_k: int
    split_k: int
    warps: int
    stages: int


@launch_rule("triton.skinny_gemm")
def config(outputs: int, k: int, gated: bool, target: Target) -> Config:
    # Hopper's wgmma needs 64 rows; with fewer, the GEMM takes up to twice as long.
    block_n = 64
    split_k = clamp(target.num_sms // ceil_div(outputs, block_n), 1, ceil_div(k, 512))
    block_k, stages = (64, 5) if split_k == 1 else (128, min(ceil_div(k, 128 * split_k), 6))
    stage_bytes = 2 * block_k * (block_n * (1 + gated) + _BLOCK_M)
    # A short second wave would leave most of the memory's bandwidth unused, so it is worth a stage.
    in_one_wave = target.shared_bytes // ceil_div(ceil_div(outputs, block_n), target.num_sms) // stage_bytes
    if not gated and split_k == 1 and in_one_wave == stages - 1:
        stages = in_one_wave
    return Config(block_n, block_k, split_k, warps=4, stages=clamp(target.shared_bytes // stage_bytes, 1, stages))


@triton.jit(do_not_specialize=["M"])
def skinny_gemm(
    x: tl.tensor,
    weight: tl.tensor,
    partials: tl.tensor,
    y: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    scale: float,
    M: tl.tensor,
    x_stride: tl.tensor,
    weight_stride: tl.tensor,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SPLIT_K: tl.constexpr,
    K: tl.constexpr,
    K_PER_SPLIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    # Tiles of x vary fastest, so that they share the weight in cache.
    tiles_m = tl.cdiv(M, BLOCK_M)
    rows = (tl.program_id(0) % tiles_m * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[None, :]
    split = tl.program_id(0) // tiles_m % SPLIT_K
    columns = (tl.program_id(0) // tiles_m // SPLIT_K * BLOCK_N + tl.arange(0, BLOCK_N))[:, None]
    weight_rows = weight + tl.minimum(columns, OUTPUTS - 1).to(tl.int64) * weight_stride
    up_rows = weight_rows + tl.cast(weight_stride, tl.int64) * OUTPUTS
    wait_for_inputs(USE_PDL)

    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    up = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for start in range(0, K_PER_SPLIT, BLOCK_K):
        k = split * K_PER_SPLIT + start + tl.arange(0, BLOCK_K)
        in_k = (k < K) | (SPLIT_K * K_PER_SPLIT == K)
        inputs = tl.load(x + rows * x_stride + k[:, None], mask=in_k[:, None] & (rows < M), other=0.0)
        tile = tl.load(weight_rows + k[None, :], mask=in_k[None, :], other=0.0, eviction_policy="evict_first")
        acc = dot(tile, inputs, acc, "ieee")
        if GATED:
            tile = tl.load(up_rows + k[None, :], mask=in_k[None, :], other=0.0, eviction_policy="evict_first")
            up = dot(tile, inputs, up, "ieee")

    in_columns = columns < OUTPUTS
    mask = in_columns & (rows < M)
    if SPLIT_K == 1:
        epilogue = y, bias, residual, residual_stride, scale
        store_output(acc, up, rows, columns, in_columns, mask, epilogue, OUTPUTS, OUTPUTS, GATED, ACTIVATION)
    else:
        partial = partials + (rows * SPLIT_K + split) * (OUTPUTS * (1 + GATED)) + columns
        tl.store(partial, acc, mask=mask)
        if GATED:
            tl.store(partial + OUTPUTS, up, mask=mask)


@triton.jit
def skinny_gemm_reduce(
    partials: tl.tensor,
    y: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    scale: float,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SPLIT_K: tl.constexpr,
    BLOCK: tl.constexpr,
    RELEASES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (OUTPUTS + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // BLOCKS).to(tl.int64)
    columns = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    mask = columns < OUTPUTS
    if RELEASES:
        release_and_wait(USE_PDL)
    else:
        wait_for_inputs(USE_PDL)
    acc = tl.zeros((BLOCK,), tl.float32)
    up = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLIT_K):
        partial = partials + (row * SPLIT_K + split) * (OUTPUTS * (1 + GATED)) + columns
        acc += load_float(partial, mask)
        if GATED:
            up += load_float(partial + OUTPUTS, mask)
    epilogue = y, bias, residual, residual_stride, scale
    store_output(acc, up, row, columns, mask, mask, epilogue, OUTPUTS, OUTPUTS, GATED, ACTIVATION)


def forward(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    releases: bool,
    activation: str | None,
    gated: bool,
    scale: float,
    out_dtype: torch.dtype,
) -> torch.Tensor:
    """It `releases` a next kernel that has work to do before its wait, which the reduction is too short to hide."""
    y = new_output(x, result_shape(x, weight, gated), out_dtype)
    epilogue = Epilogue(y, bias, residual, activation, gated, scale)
    m, outputs, k = math.prod(x.shape[:-1]), y.shape[-1], x.shape[-1]
    block_n, block_k, split_k, warps, stages = config(outputs, k, gated, target_of(x.device))
    k_per_split = ceil_div(k, split_k * block_k) * block_k
    split_k = ceil_div(k, k_per_split)
    partials = None if split_k == 1 else new_output(x, (m, split_k, len(weight)), torch.float32)
    (x, x_stride), (weight, weight_stride) = as_rows(x), as_rows(weight)
    arguments = epilogue.arguments()
    constants = epilogue.constants() | {"OUTPUTS": outputs, "SPLIT_K": split_k, **with_pdl(x.device)}
    launch(
        skinny_gemm, ceil_div(m, _BLOCK_M) * split_k * ceil_div(outputs, block_n),
        x, weight, partials, *arguments, m, x_stride, weight_stride,
        K=k, K_PER_SPLIT=k_per_split, BLOCK_M=_BLOCK_M, BLOCK_N=block_n, BLOCK_K=block_k,
        num_warps=warps, num_stages=stages, **constants,
    )  # fmt: skip
    if partials is not None:
        programs = m * ceil_div(outputs, _REDUCE_BLOCK)
        launch(skinny_gemm_reduce, programs, partials, *arguments, BLOCK=_REDUCE_BLOCK, RELEASES=releases, **constants)
    return y
