"""dweight[e] = Σ dy[r].T @ x[r], over the rows r of expert e: a grouped GEMM whose K is an expert's rows

It is persistent: programs take the gradient's tiles in turn. For each, a program walks all its expert's rows in order,
so there are no atomics, and an expert with no rows gets zeros. K is short, so all of a program's tiles share one
pipeline, and a tile's store overlaps the next one's loads.

One operand may hold a row for each token, and be gathered. That one is A, on a tile's narrow side; if it is x, the tile
is stored transposed. Offsets are only clamped here: the caller checks them. Wide 16-bit operands on Hopper go to
`hopper.py`.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.moe.triton.grouped_gemm import suits_hopper
from tilewright.ops.moe.triton.operands import ALIGNMENT, operand_format, padded, promoted_dot
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import Target, launch, target_of
from tilewright.runtime.triton.numerics import store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.runtime.triton.tma import subtiles
from tilewright.spec import ceil_div, clamp, next_power_of_two

_ALIGNMENT = tl.constexpr(ALIGNMENT)


class Config(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    programs: int


@launch_rule("triton.moe_weight_gradient")
def config(target: Target, itemsize: int, experts: int, m: int, n: int) -> Config:
    if itemsize == 4:
        # These tiles are slow, so a last, part-filled wave of them would cost more than further programs do.
        best = Config(64, 64, 32, 4, 3 if target.capability else 2, 32 * target.num_sms)
        if experts * ceil_div(m, 64) * ceil_div(n, 64) < target.num_sms:
            # There is no split-K, so only smaller tiles and more warps can fill the device.
            return best._replace(block_m=32, block_n=32, block_k=64, warps=8)
    elif target.capability:
        best = Config(128, 128, 32, 8, 4, 2 * target.num_sms)
    else:
        # AMD has no room to transpose a wider tile.
        best = Config(128, 64, 32, 8, 2, 2 * target.num_sms)
    block_m, block_n = clamp(next_power_of_two(m), 16, best.block_m), clamp(next_power_of_two(n), 32, best.block_n)
    return best._replace(block_m=block_m, block_n=block_n, warps=best.warps if block_m * block_n >= 128 * 128 else 4)


@triton.jit
def _load_padded(
    x: tl.tensor, rows: tl.tensor, in_rows: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    PADDED: tl.constexpr = (WIDTH + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
    columns, mask = column + tl.arange(0, BLOCK)[None, :], in_rows[:, None]
    if PADDED % BLOCK != 0:
        mask &= columns < PADDED
    return tl.load(x + columns + rows.to(tl.int64)[:, None] * PADDED, mask=mask, other=0.0)


@triton.jit
def _store_tile(
    dweight: tl.tensor,
    expert: tl.tensor,
    first_m: tl.tensor,
    first_n: tl.tensor,
    tile: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    if TRANSPOSED:
        _store_tile(dweight, expert, first_n, first_m, tile.T, N, M, False)
    else:
        m, n = first_m + tl.arange(0, tile.shape[0])[:, None], first_n + tl.arange(0, tile.shape[1])[None, :]
        at = (tl.cast(expert, tl.int64) * M + m) * N + n
        store_float(dweight + at, tile, (m < M) & (n < N))


@triton.jit(do_not_specialize=["row_count"])
def moe_weight_gradient(
    offsets: tl.tensor,
    tokens: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    dweight: tl.tensor,
    row_count: tl.tensor,
    EXPERTS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    TILES_N: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    TILES: tl.constexpr = (M + BLOCK_M - 1) // BLOCK_M * TILES_N
    wait_for_inputs(USE_PDL)
    k = tl.arange(0, BLOCK_K)
    for tile in tl.range(tl.program_id(0), EXPERTS * TILES, tl.num_programs(0), flatten=True):
        expert, first_m, first_n = tile // TILES, tile % TILES // TILES_N * BLOCK_M, tile % TILES_N * BLOCK_N
        first = tl.minimum(tl.maximum(tl.load(offsets + expert), 0), row_count).to(tl.int32)
        end = tl.minimum(tl.maximum(tl.load(offsets + expert + 1), first), row_count).to(tl.int32)
        # At least one iteration, and Triton must know it, or it does not flatten the loops.
        stop = tl.maximum(end, first + 1)
        tl.assume(stop > first)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for start in range(first, stop, BLOCK_K):
            in_k = k < end - start
            if tokens is not None:
                # Clamped: a mask would be carried through every stage, and this loop is short of time for that.
                sources = tl.load(tokens + tl.minimum((start + k).to(tl.uint32), row_count - 1))
                a_tile = _load_padded(a, sources, in_k, first_m, M, BLOCK_M)
            else:
                a_tile = _load_padded(a, start + k, in_k, first_m, M, BLOCK_M)
            b_tile = _load_padded(b, start + k, in_k, first_n, N, BLOCK_N)
            acc = promoted_dot(a_tile.T, b_tile, acc, PRECISION)
        left, right = subtiles(acc)
        _store_tile(dweight, expert, first_m, first_n, left, M, N, TRANSPOSED)
        _store_tile(dweight, expert, first_m, first_n + BLOCK_N // 2, right, M, N, TRANSPOSED)


def weight_gradient(
    a: torch.Tensor,
    b: torch.Tensor,
    offsets: torch.Tensor,
    weight: torch.Tensor,
    tokens: torch.Tensor | None = None,
    *,
    transposed: bool = False,
) -> torch.Tensor:
    """`a` is dy and `b` is x, or if `transposed`, the reverse. Only the shape and dtype of `weight` are used.

    With `tokens`, which are trusted, row r of `a` is `a[tokens[r]]`.
    """
    dweight, (row_count, n), m = new_output(weight, weight.shape), b.shape, a.shape[-1]
    tokens = tokens if row_count else None
    a, b = (padded(each).contiguous() for each in (a.reshape(math.prod(a.shape[:-1]), m), b))
    if suits_hopper(m, n, a, b, dweight):
        from tilewright.ops.moe.triton import hopper

        hopper.weight_gradient(a, b, offsets.contiguous(), tokens, dweight, transposed)
        return dweight
    (itemsize, precision), target = operand_format(a, b), target_of(a.device)
    block_m, block_n, block_k, warps, stages, programs = config(target, itemsize, len(dweight), m, n)
    if tokens is not None and target.capability:
        # Triton divides the stages between the tokens' loads and those that depend on them. AMD has no room for more.
        stages = 2 * stages - 1
    launch(
        moe_weight_gradient, min(programs, len(dweight) * ceil_div(m, block_m) * ceil_div(n, block_n)),
        offsets.contiguous(), tokens, a, b, dweight, row_count,
        EXPERTS=len(dweight), M=m, N=n, TRANSPOSED=transposed, PRECISION=precision,
        BLOCK_M=block_m, BLOCK_N=block_n, BLOCK_K=block_k, num_warps=warps, num_stages=stages, **with_pdl(a.device),
    )  # fmt: skip
    return dweight
