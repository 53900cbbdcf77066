"""p = exp(z - z[label]), in bfloat16, as the epilogue of the logits' GEMM. No pass over the logits follows it.

bfloat16 has float32's range, so p needs no row max, and is left unnormalised: with -Σp in the label's column, a row of
it is dlogits over that row's `factor`, which the gradients' GEMMs take on their small operands. A tile whose logits
are far above the label's is shifted down, and only such rows, with losses over HEADROOM, are read again.

The GEMM is persistent, and moves its tiles by TMA. It is as fast as cuBLAS's with a float32 output. It takes no bias,
and no cap, whose tanh would cost more here than the pass that it saves.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewright.ops.cross_entropy.contract import BAD_LABEL
from tilewright.ops.cross_entropy.triton.kernels import DLOGITS_SCALE, is_counted
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import Target, launch, target_of
from tilewright.runtime.triton.numerics import dot, load_float, rounded, store_float
from tilewright.runtime.triton.tma import subtiles, suit_tma
from tilewright.spec import Tensor, ceil_div, clamp, next_power_of_two

# A row's sum of p then stays under 2⁸⁰, which leaves half of the range to the operands that it multiplies or divides.
_HEADROOM = tl.constexpr(40.0)
_LOG2_E = tl.constexpr(1.4426950408889634)


class Config(NamedTuple):
    enabled: bool
    block_m: int
    block_n: int
    block_k: int
    group_m: int  # the tiles of rows that share a tile of the weight while it is in L2


@launch_rule("triton.cross_entropy_gemm")
def config(count: int, vocabulary: int, target: Target) -> Config:
    """While the logits fit in L2, a pass over them is cheap."""
    return Config(target.is_hopper and count >= 256 and count * vocabulary >= 2**25, 128, 256, 64, 16)


def suits(count: int, weight: Tensor, dtype: torch.dtype) -> bool:
    if not (isinstance(weight, torch.Tensor) and dtype == torch.bfloat16 and suit_tma(weight)):
        return False
    return config(count, len(weight), target_of(weight.device)).enabled


@triton.jit
def _column_of(labels: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.where((labels >= 0) & (labels < VOCAB), labels, -1).to(tl.int32)


@triton.jit
def label_logits_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    labels: tl.tensor,
    out: tl.tensor,
    weight_stride: tl.tensor,
    scale: float,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A row with no label gets the first logit, which serves as well."""
    row = tl.program_id(0).to(tl.int64)
    label = tl.maximum(_column_of(tl.load(labels + row), VOCAB), 0).to(tl.int64)
    acc = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        k = start + tl.arange(0, BLOCK)
        mask = k < WIDTH
        acc += load_float(x + row * WIDTH + k, mask) * load_float(weight + label * weight_stride + k, mask)
    tl.store(out + row, tl.sum(acc) * scale)


@triton.jit
def _tile_of(index: tl.tensor, tiles_m: tl.tensor, TILES_N: tl.constexpr, GROUP_M: tl.constexpr) -> tl.tuple:
    first, within = index // (GROUP_M * TILES_N) * GROUP_M, index % (GROUP_M * TILES_N)
    size = tl.minimum(tiles_m - first, GROUP_M)
    return first + within % size, within // size


@triton.jit(do_not_specialize=["count"])
def softmax_gemm(
    label_logits: tl.tensor,
    labels: tl.tensor,
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    bases: tl.tensor,
    sums: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr,
) -> None:
    """`bases` and `sums` are (count, tiles of the vocabulary). A tile has exp(z - base), and its sum leaves
    out the label's term.
    """
    TILES_N: tl.constexpr = (VOCAB + BLOCK_N - 1) // BLOCK_N
    tiles_m = tl.cdiv(count, BLOCK_M)
    # A counter of the epilogue's own lets the next tile's loads start before it.
    finished = tl.program_id(0) - tl.num_programs(0)
    for index in tl.range(tl.program_id(0), tiles_m * TILES_N, tl.num_programs(0), flatten=True):
        m, n = _tile_of(index, tiles_m, TILES_N, GROUP_M)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for start in range(0, WIDTH, BLOCK_K):
            acc = dot(x.load([m * BLOCK_M, start]), weight.load([n * BLOCK_N, start]).T, acc, "ieee")

        finished += tl.num_programs(0)
        m, n = _tile_of(finished, tiles_m, TILES_N, GROUP_M)
        rows, columns = m * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)[None, :]
        label = _column_of(tl.load(labels + rows, mask=rows < count, other=-1), VOCAB) - n * BLOCK_N
        target = load_float(label_logits + rows, rows < count)
        z = acc if scale is None else acc * scale
        is_term = columns != label[:, None]
        if VOCAB % BLOCK_N:
            is_term &= columns < VOCAB - n * BLOCK_N
        z = tl.where(is_term, z, float("-inf"))
        base = tl.maximum(tl.max(z, axis=1) - _HEADROOM, target)
        p = tl.exp2((z - base[:, None]) * _LOG2_E)
        at = rows.to(tl.int64) * TILES_N + n
        tl.store(bases + at, base, mask=rows < count)
        tl.store(sums + at, tl.sum(p, axis=1), mask=rows < count)
        if out is not None:
            left, right = subtiles(rounded(p, tl.bfloat16))
            out.store([m * BLOCK_M, n * BLOCK_N], left)
            out.store([m * BLOCK_M, n * BLOCK_N + BLOCK_N // 2], right)


@triton.jit(do_not_specialize=["ignore_index"])
def finish_rows_kernel(
    label_logits: tl.tensor,
    labels: tl.tensor,
    bases: tl.tensor,
    sums: tl.tensor,
    row_weights: tl.tensor,
    losses: tl.tensor,
    p: tl.tensor,
    factors: tl.tensor,
    fault: tl.tensor,
    p_stride: tl.tensor,
    ignore_index: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_TILES: tl.constexpr,
    DLOGITS_SCALE: tl.constexpr,
    FAULT: tl.constexpr,
) -> None:
    TILES_N: tl.constexpr = (VOCAB + BLOCK_N - 1) // BLOCK_N
    row, tiles = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_TILES)
    is_kept, label = is_counted(tl.load(labels + row), ignore_index), _column_of(tl.load(labels + row), VOCAB)
    is_good = is_kept & (label >= 0)
    tl.store(fault, FAULT, mask=is_kept & (label < 0))
    # A bad label's NaN reaches the loss, its row of dx, and all of dW.
    fill = tl.where(is_kept, float("nan"), 0.0)

    target = tl.load(label_logits + row)
    base = tl.load(bases + row * TILES_N + tiles, mask=tiles < TILES_N, other=float("-inf"))
    most = tl.max(base)
    others = tl.sum(load_float(sums + row * TILES_N + tiles, tiles < TILES_N) * tl.exp(base - most))
    total = others + tl.exp(target - most)
    tl.store(losses + row, tl.where(is_good, tl.log(total) + (most - target), fill))
    if p is not None:
        p += row * p_stride
        if most > target:
            for tile in range(TILES_N):
                columns = tile * BLOCK_N + tl.arange(0, BLOCK_N)
                rescale = tl.exp(tl.load(bases + row * TILES_N + tile) - most)
                store_float(p + columns, load_float(p + columns, columns < VOCAB) * rescale, columns < VOCAB)
            tl.debug_barrier()
        store_float(p + label, -others, is_good)
        row_scale = DLOGITS_SCALE if row_weights is None else DLOGITS_SCALE * tl.load(row_weights + row)
        tl.store(factors + row, tl.where(is_good, row_scale / total, fill))


def softmax_rows(
    x: torch.Tensor,
    weight: torch.Tensor,
    labels: torch.Tensor,
    row_weights: torch.Tensor | None,
    losses: torch.Tensor,
    p: torch.Tensor | None,
    fault: torch.Tensor,
    ignore_index: int,
    logit_scale: float,
) -> torch.Tensor:
    """Fills `losses` and any `p`, and returns the rows' factors. `x` is contiguous, and 0 in each ignored row."""
    (count, width), vocabulary, target = x.shape, len(weight), target_of(x.device)
    _, block_m, block_n, block_k, group_m = config(count, vocabulary, target)
    tiles_n = ceil_div(vocabulary, block_n)
    label_logits, factors = (new_output(x, (count,), torch.float32) for _ in range(2))
    bases, sums = (new_output(x, (count, tiles_n), torch.float32) for _ in range(2))
    launch(
        label_logits_kernel, count, x, weight, labels, label_logits, weight.stride(0), logit_scale,
        VOCAB=vocabulary, WIDTH=width, BLOCK=clamp(next_power_of_two(width), 32, 2048),
    )  # fmt: skip
    blocks = (x, [block_m, block_k]), (weight, [block_n, block_k]), (p, [block_m, block_n // 2])
    launch(
        softmax_gemm, min(target.num_sms, ceil_div(count, block_m) * tiles_n), label_logits, labels,
        *(None if each is None else TensorDescriptor.from_tensor(each, block) for each, block in blocks),
        bases, sums, count, None if logit_scale == 1.0 else logit_scale, VOCAB=vocabulary, WIDTH=width,
        BLOCK_M=block_m, BLOCK_N=block_n, BLOCK_K=block_k, GROUP_M=group_m, num_warps=8, num_stages=3,
    )  # fmt: skip
    launch(
        finish_rows_kernel, count, label_logits, labels, bases, sums, row_weights, losses, p, factors, fault,
        0 if p is None else p.stride(0), ignore_index, VOCAB=vocabulary, BLOCK_N=block_n,
        BLOCK_TILES=next_power_of_two(tiles_n), DLOGITS_SCALE=DLOGITS_SCALE, FAULT=BAD_LABEL.code, num_warps=1,
    )  # fmt: skip
    return factors
