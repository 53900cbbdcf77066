"""y = epilogue((base + low · b[adapter]) / rms), where `low` and any sums of x² come in splits

A program takes a tile of y, and goes through the adapters that its rows have, with the other rows masked.
`low` was made before the matmul that makes `base`, so under PDL all of that is done while the matmul drains.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.linear.triton.epilogue import store_output
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import Target, launch, target_of
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import dot, load_float, rounded
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp, next_power_of_two


class Config(NamedTuple):
    block_m: int  # 1 takes no tensor cores
    block_n: int
    warps: int
    stages: int


@launch_rule("triton.lora_expand")
def config(m: int, target: Target) -> Config:
    if m <= 4:
        return Config(1, 128, 4, 1)
    stages = 5 if target.shared_bytes > 128 << 10 else 2
    return Config(32, 64, 4, stages) if m <= 128 else Config(64, 64, 4, 1)


@triton.jit
def _add_products(low: tl.tensor, b_rows: tl.tensor, mask: tl.tensor, acc: tl.tensor) -> tl.tensor:
    weights = tl.load(b_rows, mask=mask, other=0.0)
    if low.shape[0] == 1:
        acc += tl.sum(tl.trans(low) * weights.to(tl.float32), axis=0)[None, :]
    else:
        acc = dot(rounded(low, weights.dtype), weights, acc, "ieee")
    return acc


@triton.jit(do_not_specialize=["M", "count"])
def lora_expand(
    base: tl.tensor,
    low: tl.tensor,
    squares: tl.tensor,
    b: tl.tensor,
    adapters: tl.tensor,
    y: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    scale: float,
    M: tl.tensor,
    count: tl.tensor,
    eps: float,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    OUTPUTS: tl.constexpr,
    RANK: tl.constexpr,
    K: tl.constexpr,
    SPLIT_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_R: tl.constexpr,
    IS_EARLY: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    N: tl.constexpr = OUTPUTS * (1 + GATED)
    BLOCKS_N: tl.constexpr = (OUTPUTS + BLOCK_N - 1) // BLOCK_N
    rows = (tl.program_id(0) // BLOCKS_N * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    columns = (tl.program_id(0) % BLOCKS_N * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    in_columns = columns < OUTPUTS
    wait_for_inputs(USE_PDL and not IS_EARLY)

    # Before the wait, L1 may still hold what an earlier layer had at these addresses.
    own = tl.load(adapters + rows, mask=rows < M, other=-1, cache_modifier=".cg")
    has_one, own = own != -1, tl.minimum(tl.maximum(own, 0), count - 1)
    first, last = tl.min(tl.where(has_one, own, count)), tl.max(tl.where(has_one, own, -1))
    factor = tl.full((BLOCK_M, 1), 1.0, tl.float32)
    if squares is not None:
        total = tl.zeros((BLOCK_M, 1), tl.float32)
        for split in tl.static_range(SPLIT_K):
            total += tl.load(squares + rows * SPLIT_K + split, mask=rows < M, other=1.0, cache_modifier=".cg")
        factor = tl.rsqrt(total / K + eps)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    up = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in tl.range(0, RANK, BLOCK_R, num_stages=1):
        ranks = start + tl.arange(0, BLOCK_R)
        sums = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
        for split in tl.static_range(SPLIT_K):
            partials = low + (rows * SPLIT_K + split) * RANK + ranks[None, :]
            sums += tl.load(partials, mask=(rows < M) & (ranks < RANK)[None, :], other=0.0, cache_modifier=".cg")
        in_b = (ranks < RANK)[:, None] & in_columns
        for adapter in range(first, last + 1):
            b_rows = b + (tl.cast(adapter, tl.int64) * RANK + ranks[:, None]) * N + columns
            chosen = tl.where(own == adapter, sums, 0.0)
            acc = _add_products(chosen, b_rows, in_b, acc)
            if GATED:
                up = _add_products(chosen, b_rows + OUTPUTS, in_b, up)

    wait_for_inputs(USE_PDL and IS_EARLY)
    mask = (rows < M) & in_columns
    acc += load_float(base + rows * N + columns, mask)
    if GATED:
        up += load_float(base + rows * N + OUTPUTS + columns, mask)
    epilogue = y, bias, residual, residual_stride, scale
    store_output(
        acc * factor, up * factor, rows, columns, in_columns, mask, epilogue, OUTPUTS, OUTPUTS, GATED, ACTIVATION
    )


def forward(
    base: torch.Tensor,
    low: torch.Tensor,
    squares: torch.Tensor | None,
    b: torch.Tensor,
    adapters: torch.Tensor,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    k: int,
    eps: float,
    activation: str | None,
    is_early: bool,
    scale: float,
    gated: bool,
    out_dtype: torch.dtype,
) -> torch.Tensor:
    """It `is_early` if the last launch made `base`, and began only once `low`, `b` and `adapters` were whole."""
    (m, split_k, rank), outputs = low.shape, b.shape[2] // (1 + gated)
    y = new_output(base, (*base.shape[:-1], outputs), out_dtype)
    block_m, block_n, warps, stages = config(m, target_of(base.device))
    residual, residual_stride = (None, 0) if residual is None else as_rows(residual)
    launch(
        lora_expand, ceil_div(m, block_m) * ceil_div(outputs, block_n),
        base.contiguous(), low, squares, b.contiguous(), adapters.contiguous(), y,
        None if bias is None else bias.contiguous(), residual, residual_stride, scale, m, len(b), eps,
        GATED=gated, ACTIVATION=activation, OUTPUTS=outputs, RANK=rank, K=k, SPLIT_K=split_k, BLOCK_M=block_m,
        BLOCK_N=block_n, BLOCK_R=clamp(next_power_of_two(rank), 16, 128 // b.element_size()),
        IS_EARLY=is_early and b.is_contiguous() and adapters.is_contiguous(),
        num_warps=warps, num_stages=stages, **with_pdl(base.device),
    )  # fmt: skip
    return y
