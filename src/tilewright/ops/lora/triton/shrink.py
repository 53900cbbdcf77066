"""low = (x * gain) · a[adapter]ᵀ, in float32

It holds up the matmul that follows, so what counts is its latency. For a few rows, a program takes one rank of one row.
For more, it takes one adapter and a split of K for a tile of rows, on tensor cores, and keeps the rows of that adapter.
A row with no adapter goes with the first, and gets zeros. A bad adapter gives NaN.

If it `prepares`, it also leaves x * gain for the matmul and the sums of x² for `expand`, so no norm is launched.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.lora.contract import ADAPTER_FAULT
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import Target, fault_flag, launch, target_of
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import add_dot, load_float, rounded, store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp, next_power_of_two

_GEMV_ROWS, _SPLIT_ROWS = 4, 128
# Far less than L2, through which the base's weights stream meanwhile.
_PREFETCHED_BYTES = 12 << 20


class Config(NamedTuple):
    block_m: int  # 1 for the GEMV
    block_r: int
    block_k: int
    split_k: int
    warps: int
    prefetches: bool


@launch_rule("triton.lora_shrink")
def config(m: int, rank: int, k: int, target: Target) -> Config:
    prefetches, widest = target.capability >= 90 and m <= _SPLIT_ROWS, next_power_of_two(k)
    if m <= _GEMV_ROWS:
        # The interpreter's time goes by the number of programs.
        block_r = 64 if target.name == "interpreter" else 1
        return Config(1, block_r, min(widest, 16384), 1, clamp(widest // 256, 1, 16), prefetches)
    if m <= _SPLIT_ROWS:
        block_k = clamp(widest, 16, 256 if target.shared_bytes > 64 << 10 else 128)
        return Config(32, 16, block_k, min(ceil_div(k, 512), max(384 // rank, 1), 16), 4, prefetches)
    return Config(16, clamp(next_power_of_two(rank), 16, 64), clamp(widest, 16, 128), 1, 4, prefetches)


@triton.jit
def _prefetch(stack: tl.tensor, size: tl.tensor) -> None:
    """Asks the TMA for this program's share of `size` bytes. That is only a hint, so it need not wait."""
    share = tl.cdiv(size, 16 * tl.num_programs(0)) * 16
    start = tl.program_id(0) * share
    tl.inline_asm_elementwise(
        """{
        .reg .pred asks;
        mov.u32 $0, %tid.x;
        setp.eq.u32 asks, $0, 0;
        setp.gt.and.s32 asks, $2, 0, asks;
        @asks cp.async.bulk.prefetch.L2.global [$1], $2;
        }""",
        "=&r,l,r",
        [(stack.to(tl.int64) & -16) + start, tl.minimum(share, size - start) & -16],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit(do_not_specialize=["M", "count", "a_bytes", "b_bytes"])
def lora_shrink(
    x: tl.tensor,
    gain: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    adapters: tl.tensor,
    low: tl.tensor,
    squares: tl.tensor,
    scaled: tl.tensor,
    fault: tl.tensor,
    M: tl.tensor,
    count: tl.tensor,
    a_bytes: tl.tensor,
    b_bytes: tl.tensor,
    x_stride: tl.tensor,
    weight_offset: float,
    RANK: tl.constexpr,
    K: tl.constexpr,
    K_PER_SPLIT: tl.constexpr,
    SPLIT_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PREFETCH: tl.constexpr,
    FAULT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    BLOCKS_R: tl.constexpr = (RANK + BLOCK_R - 1) // BLOCK_R
    first_rank, split = tl.program_id(0) % BLOCKS_R * BLOCK_R, tl.program_id(0) // BLOCKS_R % SPLIT_K
    ranks, tile = first_rank + tl.arange(0, BLOCK_R), tl.program_id(0) // (BLOCKS_R * SPLIT_K)
    rows = ((tile if BLOCK_M == 1 else tile // count) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    if PREFETCH:
        _prefetch(a, a_bytes)
        _prefetch(b, b_bytes)
        if gain is not None:
            _prefetch(gain, K * gain.dtype.element_ty.primitive_bitwidth // 8)
    wait_for_inputs(USE_PDL)

    given = tl.load(adapters + rows, mask=rows < M, other=-1)
    if BLOCK_M == 1:
        # With one adapter, the loads of its weights wait for nothing.
        adapter = tl.minimum(tl.maximum(tl.load(adapters + tile, mask=count > 1, other=0), 0), count - 1)
        is_own, is_used = rows < M, True
    else:
        adapter = tile % count
        is_own = (tl.minimum(tl.maximum(given, 0), count - 1) == adapter) & (rows < M)
        is_used = tl.max(is_own.to(tl.int32)) > 0
    if is_used:
        a_rows = a + (adapter.to(tl.int64) * RANK + tl.minimum(ranks, RANK - 1)) * K
        acc = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
        total = tl.zeros((BLOCK_M,), tl.float32)
        for start in range(0, K_PER_SPLIT, BLOCK_K):
            k = (split * K_PER_SPLIT + start + tl.arange(0, BLOCK_K))[None, :]
            in_k = (k < K) | (SPLIT_K * K_PER_SPLIT == K)
            weights = tl.load(a_rows[:, None] + k, mask=in_k, other=0.0)
            inputs = load_float(x + rows[:, None] * x_stride + k, in_k & is_own[:, None])
            if squares is not None:
                total += tl.sum(inputs * inputs, axis=1)
            if gain is not None:
                inputs *= load_float(gain + k, in_k) + weight_offset
            if scaled is not None:
                store_float(
                    scaled + rows[:, None] * K + k,
                    inputs,
                    in_k & (is_own & (first_rank + tl.zeros_like(given) == 0))[:, None],
                )
            if BLOCK_M == 1:
                acc += tl.sum(inputs * weights.to(tl.float32), axis=1)[None, :]
            else:
                acc = add_dot(rounded(inputs, weights.dtype), tl.trans(weights), acc, "ieee")
        lines = rows * SPLIT_K + split
        is_bad = is_own & ((given < -1) | (given >= count))
        acc = tl.where(is_bad[:, None], float("nan"), tl.where(given[:, None] == -1, 0.0, acc))
        tl.store(fault + tl.zeros_like(given), FAULT, mask=is_bad)
        tl.store(low + lines[:, None] * RANK + ranks[None, :], acc, mask=is_own[:, None] & (ranks < RANK)[None, :])
        if squares is not None and first_rank == 0:
            tl.store(squares + lines, total, mask=is_own)


def _plan(m: int, a: torch.Tensor) -> tuple[Config, int]:
    """With the length of a split. The splits give the results their shape, so symbolic sizes are fixed here."""
    _, rank, k = map(int, a.shape)
    plan = config(int(m), rank, k, target_of(a.device))
    if a.dtype == torch.float32 and plan.block_m > 1:
        plan = plan._replace(block_k=min(plan.block_k, 64))
    k_per_split = ceil_div(k, plan.split_k * plan.block_k) * plan.block_k
    return plan._replace(split_k=ceil_div(k, k_per_split)), k_per_split


def can_prepare(x: torch.Tensor, a: torch.Tensor) -> bool:
    """It rounds x times the gain before the divisor is known, which needs float32's range."""
    return torch.float16 not in (x.dtype, a.dtype)


def new_results(x: torch.Tensor, a: torch.Tensor, prepares: bool) -> list[torch.Tensor]:
    """The products for each row and split. Then perhaps the sums of x² likewise, and x * gain."""
    m = x.numel() // x.shape[-1]
    shape = m, _plan(m, a)[0].split_k
    low = new_output(x, (*shape, a.shape[1]), torch.float32)
    return [low, new_output(x, shape, torch.float32), new_output(x, x.shape)] if prepares else [low]


def forward(
    x: torch.Tensor,
    gain: torch.Tensor | None,
    a: torch.Tensor,
    b: torch.Tensor,
    adapters: torch.Tensor,
    weight_offset: float,
    prepares: bool,
) -> list[torch.Tensor]:
    """`b` is only prefetched."""
    m, (count, rank, k), results = adapters.numel(), a.shape, new_results(x, a, prepares)
    low, squares, scaled = results if prepares else (*results, None, None)
    (block_m, block_r, block_k, split_k, warps, prefetches), k_per_split = _plan(m, a)
    tiles = m if block_m == 1 else ceil_div(m, block_m) * count
    # With more adapters than rows, most would be fetched for nothing.
    is_wanted = count <= m and a.nbytes + b.nbytes <= _PREFETCHED_BYTES and b.is_contiguous()
    x, x_stride = as_rows(x)
    launch(
        lora_shrink, tiles * split_k * ceil_div(rank, block_r),
        x, None if gain is None else gain.contiguous(), a.contiguous(), b, adapters.contiguous(), low, squares,
        scaled, fault_flag(x), m, count, a.nbytes * is_wanted, b.nbytes * is_wanted, x_stride, weight_offset,
        RANK=rank, K=k, K_PER_SPLIT=k_per_split, SPLIT_K=split_k, BLOCK_M=block_m, BLOCK_R=block_r, BLOCK_K=block_k,
        PREFETCH=prefetches, FAULT=ADAPTER_FAULT.code, num_warps=warps, **with_pdl(x.device),
    )  # fmt: skip
    return results
