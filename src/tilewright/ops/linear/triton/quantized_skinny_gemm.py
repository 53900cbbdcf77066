"""y = epilogue(norm(x) · weightᵀ) on tensor cores, for up to 16 rows of a 16-bit x and a quantised weight

It is bound by reading the weight, and by the gaps between launches, so it is one launch with no shared operands. A
program takes BLOCK_N rows of the weight, and its warps split K. In a warp's MMA, four neighbouring threads share a row
of each operand, and any order of K gives the same sums. So each thread loads whole groups of the weight and the same
groups of x, and multiplies them where they are. Warps meet only at the end, where the norm's divisor is applied too.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.linear.triton.epilogue import Epilogue, store_interleaved, weight_row
from tilewright.quant.triton.decode import SCALED_DOWN, codebook_for, layout_of, load_tile
from tilewright.quant.triton.pairs import decode_operand
from tilewright.quant.weight import Rows
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import Target, launch, target_of
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import dot, rounded
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp, next_power_of_two

ROWS = 16
# How many adjacent elements of K Triton gives a thread of this MMA. A wrong guess costs shuffles, and nothing else.
_K_WIDTH = tl.constexpr(4 if triton.__version__.startswith("3.6.") else 2)


class Config(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    registers: int


@launch_rule("triton.quantized_skinny_gemm")
def config(m: int, n: int, k: int, target: Target) -> Config:
    block_m, registers = (8, 128) if m <= 8 else (16, 168)
    if target.name == "interpreter":
        return Config(block_m, 128, 4, registers)
    warps = 4 if n >= 64 * target.num_sms else 8
    return Config(block_m, 32, clamp(next_power_of_two(k) // 128, 1, warps), registers)


@triton.jit
def _positions(ROWS: tl.constexpr, WARPS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The row, and the group of a step, at each place of a flat tile, which Triton gives to threads in order."""
    index = tl.arange(0, 4 * WARPS * ROWS)
    return index // (32 * WARPS) * 8 + index // 4 % 8, index // 32 % WARPS * 4 + index % 4


@triton.jit
def _by_warp(values: tl.tensor, WARPS: tl.constexpr) -> tl.tensor:
    """A flat tile as `(WARPS, rows, 128)`, with K in the order in which an MMA holds it. No value leaves its thread."""
    ROWS: tl.constexpr = values.shape[0] // (4 * WARPS)
    values = tl.reshape(values, (ROWS // 8, WARPS, 8, 4, 32 // _K_WIDTH, _K_WIDTH))
    return tl.reshape(tl.permute(values, (1, 0, 2, 4, 3, 5)), (WARPS, ROWS, 128))


@triton.jit
def _load_groups(
    rows: tl.tensor, groups: tl.tensor, mask: tl.tensor, FIRST: tl.constexpr = 0, COUNT: tl.constexpr = 32
) -> tl.tensor:
    """Some of each group's values. Triton would spread a load of over 16 bytes across threads."""
    if COUNT * rows.dtype.element_ty.primitive_bitwidth == 128:
        values = tl.load((rows + 32 * groups)[:, None] + FIRST + tl.arange(0, COUNT)[None, :], mask[:, None], 0.0)
    else:
        lower = _load_groups(rows, groups, mask, FIRST, COUNT // 2)
        both = tl.join(lower, _load_groups(rows, groups, mask, FIRST + COUNT // 2, COUNT // 2))
        values = tl.reshape(tl.permute(both, (0, 2, 1)), (groups.shape[0], COUNT))
    return values


@triton.jit(do_not_specialize=["M", "first_column"])
def quantized_skinny_gemm(
    x: tl.tensor,
    words: tl.tensor,
    codebook: tl.tensor,
    gain: tl.tensor,
    M: tl.tensor,
    x_stride: tl.tensor,
    eps: float,
    weight_offset: float,
    y: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    scale: float,
    y_stride: tl.tensor,
    first_column: tl.tensor,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    NORMED: tl.constexpr,
    N: tl.constexpr,
    LAYOUT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    WARPS: tl.constexpr,
    USE_PTX: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    dtype: tl.constexpr = x.dtype.element_ty
    first_n = tl.program_id(0) * BLOCK_N
    n, weight_groups = _positions(BLOCK_N, WARPS)
    m, x_groups = _positions(BLOCK_M, WARPS)
    # A row past the end repeats the last, which spares the loop a mask.
    weight_rows = words + weight_row(tl.minimum(first_n + n, N - 1), N, GATED).to(tl.int64) * LAYOUT.row_words
    x_rows = x + tl.minimum(m, M - 1).to(tl.int64) * x_stride
    acc = tl.zeros((WARPS, BLOCK_N, BLOCK_M), tl.float32)
    # The sums of x² are the diagonal of x · xᵀ.
    products = tl.zeros((WARPS, BLOCK_M, BLOCK_M), tl.float32)
    wait_for_inputs(USE_PDL)
    next_tile = load_tile(weight_rows, weight_groups, LAYOUT)
    for start in tl.range(0, LAYOUT.groups, 4 * WARPS, num_stages=1):
        groups = start + x_groups
        in_k = (groups < LAYOUT.groups) | (LAYOUT.groups % (4 * WARPS) == 0)
        values = _load_groups(x_rows, groups, in_k)
        if gain is not None:
            gains = _load_groups(gain, groups, in_k)
        tile, next_tile = next_tile, load_tile(weight_rows, start + 4 * WARPS + weight_groups, LAYOUT)
        if USE_PTX:
            # Without this, ptxas saves registers by sinking each load to its use, and few are in flight.
            tl.inline_asm_elementwise("bar.warp.sync -1; mov.b32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1)
        if NORMED:
            products = dot(_by_warp(values, WARPS), tl.permute(_by_warp(values, WARPS), (0, 2, 1)), products, "ieee")
        if gain is not None:
            if USE_PTX and gains.dtype == dtype:
                values = tl.fma(values, gains, values * tl.cast(weight_offset, dtype))
            else:
                values = rounded(values.to(tl.float32) * (gains.to(tl.float32) + weight_offset), dtype)
        weights = decode_operand(tile, start + weight_groups, codebook, LAYOUT, dtype, USE_PTX)
        acc = dot(_by_warp(weights, WARPS), tl.permute(_by_warp(values, WARPS), (0, 2, 1)), acc, "ieee")

    rows = tl.arange(0, BLOCK_M).to(tl.int64)
    result = tl.trans(tl.sum(acc, axis=0)) * (2.0**SCALED_DOWN if dtype == tl.bfloat16 else 1.0)
    if NORMED:
        squares = tl.sum(tl.sum(tl.where(rows[None, :, None] == rows[None, None, :], products, 0.0), axis=2), axis=0)
        result *= tl.rsqrt(squares[:, None] / (32 * LAYOUT.groups) + eps)
    epilogue = y, bias, residual, residual_stride, scale
    store_interleaved(result, rows, rows < M, first_n, N, epilogue, y_stride, first_column, N, GATED, ACTIVATION)


def multiply(
    x: torch.Tensor,
    weight: Rows,
    epilogue: Epilogue,
    first_column: int,
    gain: torch.Tensor | None,
    eps: float | None,
    weight_offset: float,
) -> None:
    """There is a norm if `eps` is given. Then x is bfloat16, and `weight_offset` is 0 or 1."""
    m, n, k, target = x.numel() // x.shape[-1], len(weight.words), x.shape[-1], target_of(x.device)
    block_m, block_n, warps, registers = config(m, n, k, target)
    x, x_stride = as_rows(x)
    launch(
        quantized_skinny_gemm, ceil_div(n, block_n),
        x, weight.words, codebook_for(*weight), None if gain is None else gain.contiguous(),
        m, x_stride, eps or 0.0, weight_offset, *epilogue.arguments(), epilogue.y.shape[-1], first_column,
        **epilogue.constants(), NORMED=eps is not None, N=n, LAYOUT=layout_of(weight.format, k),
        BLOCK_M=block_m, BLOCK_N=block_n, WARPS=warps, USE_PTX=target.capability >= 80,
        num_warps=warps, **with_pdl(x.device), **({"maxnreg": registers} if target.capability else {}),
    )  # fmt: skip
