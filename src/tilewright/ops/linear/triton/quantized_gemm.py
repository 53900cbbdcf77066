"""y = epilogue(x · weightᵀ) on tensor cores, for many rows of x and a quantised weight

A program takes BLOCK_M rows of x and BLOCK_N rows of the weight. At each step of K it decodes four groups of each
weight row into x's dtype, and multiplies. The weight is the MMA's A operand, which Hopper takes from
registers. There, four neighbouring threads hold pairs of K in turn, so a step's K is permuted to match, in x too: each
thread then multiplies the group that it decoded. Any order of K gives the same sums.

A weight with too few rows to fill the GPU takes split-K, and a second launch adds the splits in order.
`moe` runs the same main loop on an expert's weight.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.linear.triton.epilogue import Epilogue, store_interleaved, weight_row
from tilewright.quant.formats import Format
from tilewright.quant.triton.decode import SCALED_DOWN, codebook_for, layout_of, load_tile
from tilewright.quant.triton.pairs import decode_operand
from tilewright.quant.weight import Rows
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import Target, launch, target_of
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import dot, dot_precision, load_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp, next_power_of_two

BLOCK_K = tl.constexpr(128)
GROUP_M = tl.constexpr(8)
_REDUCE_BLOCK = 512


class Config(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int
    split_k: int

    def constants(self, x: torch.Tensor, format: Format) -> dict[str, Any]:
        """For a kernel around `gemm_mainloop`."""
        operands: dict[str, Any] = {"LAYOUT": layout_of(format, x.shape[-1]), "PRECISION": dot_precision(x.dtype)}
        operands["USE_PTX"] = target_of(x.device).capability >= 80
        tile = {"BLOCK_M": self.block_m, "BLOCK_N": self.block_n, "WARPS": self.warps}
        return {**operands, **tile, "num_warps": self.warps, "num_stages": self.stages}


@launch_rule("triton.quantized_gemm")
def gemm_config(m: int, n: int, k: int, itemsize: int, target: Target) -> Config:
    """`m` is a power of two."""
    if target.name == "interpreter":
        return Config(64, 256, 4, 1, 1)
    if itemsize == 4:
        return Config(16, 64, 4, 2, 1)
    block_m = clamp(m, 16, 64)
    programs = ceil_div(m, block_m) * ceil_div(n, 64)
    split_k = clamp(4 * target.num_sms // programs, 1, ceil_div(k, 512))
    return Config(block_m, 64, 4, 3 if target.capability else 2, split_k)


@triton.jit
def _permuted_k() -> tl.tensor:
    """The element of a step at each position of the MMA's K."""
    k = tl.arange(0, BLOCK_K)
    return tl.max_contiguous(tl.multiple_of((k >> 1 & 3) * 32 + (k >> 3) * 2 + (k & 1), 2), 2)


@triton.jit
def _permuted_n(BLOCK_N: tl.constexpr, WARPS: tl.constexpr) -> tl.tensor:
    """The weight row of each of a tile's groups. A thread's two rows are adjacent, like a gate and its up."""
    n = tl.arange(0, 4 * BLOCK_N) // 4
    return n // (16 * WARPS) * (16 * WARPS) + n // 8 % WARPS * 16 + n % 8 * 2 + n // (8 * WARPS) % 2


@triton.jit
def _as_mma_operand(values: tl.tensor, WARPS: tl.constexpr) -> tl.tensor:
    """Puts K in the order of `_permuted_k`, and each warp's 16 rows together. No value leaves its thread."""
    BLOCK_N: tl.constexpr = values.shape[0] // 4
    values = tl.reshape(values, (BLOCK_N // (16 * WARPS), 2, WARPS, 8, 4, 16, 2))
    return tl.reshape(tl.permute(values, (0, 2, 1, 3, 5, 4, 6)), (BLOCK_N, BLOCK_K))


@triton.jit
def gemm_mainloop(
    x_rows: tl.tensor,
    words: tl.tensor,
    first_n: tl.tensor,
    first_step: tl.tensor,
    end_step: tl.tensor,
    N: tl.constexpr,
    GATED: tl.constexpr,
    LAYOUT: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_N: tl.constexpr,
    WARPS: tl.constexpr,
    codebook: tl.tensor,
    USE_PTX: tl.constexpr,
) -> tl.tensor:
    """The tile from `first_n` in the interleaved order, over some steps of K, given a pointer to each row of x.

    The weight is read even if there are no steps.
    """
    dtype: tl.constexpr = x_rows.dtype.element_ty
    n = tl.minimum(first_n + _permuted_n(BLOCK_N, WARPS), N - 1)
    weight_rows = words + weight_row(n, N, GATED).to(tl.int64) * LAYOUT.row_words
    groups = 4 * first_step + tl.arange(0, 4 * BLOCK_N) % 4
    acc = tl.zeros((BLOCK_N, x_rows.shape[0]), tl.float32)
    # In registers. Triton's own pipeline would copy each word to shared memory, which is far slower for scattered ones.
    next_tile = load_tile(weight_rows, groups, LAYOUT)
    for index in range(end_step - first_step):
        k = (first_step + index) * BLOCK_K + _permuted_k()[None, :]
        if LAYOUT.groups % 4 == 0:
            inputs = tl.load(x_rows[:, None] + k)
        else:
            inputs = tl.load(x_rows[:, None] + k, mask=k < 32 * LAYOUT.groups, other=0.0)
        tile, next_tile = next_tile, load_tile(weight_rows, groups + 4 * index + 4, LAYOUT)
        weights = _as_mma_operand(decode_operand(tile, groups + 4 * index, codebook, LAYOUT, dtype, USE_PTX), WARPS)
        if dtype == tl.float32:
            # One long chain of float32 additions would lose digits. The multiply keeps Triton from making it.
            acc += dot(weights, tl.trans(inputs), None, PRECISION) * 2.0**SCALED_DOWN
        else:
            acc = dot(weights, tl.trans(inputs), acc, PRECISION)
            if USE_PTX:
                # This use makes Triton wait for the wgmmas here, before ptxas can overwrite their register operands.
                acc = tl.inline_asm_elementwise("", "=r,0", [acc], tl.float32, is_pure=True, pack=1)
    if dtype == tl.bfloat16:
        acc *= 2.0**SCALED_DOWN
    acc = tl.permute(tl.reshape(acc, (BLOCK_N // 16, 2, 8, x_rows.shape[0])), (3, 0, 2, 1))
    return tl.reshape(acc, (x_rows.shape[0], BLOCK_N))


@triton.jit(do_not_specialize=["M", "split_k", "steps_per_split", "first_column"])
def quantized_gemm(
    x: tl.tensor,
    words: tl.tensor,
    codebook: tl.tensor,
    partials: tl.tensor,
    M: tl.tensor,
    x_stride: tl.tensor,
    split_k: tl.tensor,
    steps_per_split: tl.tensor,
    y: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    scale: float,
    y_stride: tl.tensor,
    first_column: tl.tensor,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    N: tl.constexpr,
    LAYOUT: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    WARPS: tl.constexpr,
    USE_PTX: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    TILES_N: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    STEPS: tl.constexpr = (32 * LAYOUT.groups + BLOCK_K - 1) // BLOCK_K
    wait_for_inputs(USE_PDL)
    split = tl.program_id(0) % split_k
    tile_m, tile_n = tl.swizzle2d(0, tl.program_id(0) // split_k, tl.cdiv(M, BLOCK_M), TILES_N, GROUP_M)
    first_row, first_step = tile_m * BLOCK_M, split * steps_per_split
    end_step = tl.minimum(first_step + steps_per_split, STEPS)
    rows = first_row.to(tl.int64) + tl.arange(0, BLOCK_M)
    in_rows = rows < M
    # A row past the end repeats the last, which spares the loop a mask.
    x_rows, first_n = x + tl.minimum(rows, M - 1) * x_stride, tile_n * BLOCK_N
    acc = gemm_mainloop(
        x_rows, words, first_n, first_step, end_step, N, GATED, LAYOUT, PRECISION, BLOCK_N, WARPS, codebook, USE_PTX
    )
    if partials is None:
        epilogue = y, bias, residual, residual_stride, scale
        store_interleaved(acc, rows, in_rows, first_n, N, epilogue, y_stride, first_column, N, GATED, ACTIVATION)
    else:
        n = first_n + tl.arange(0, BLOCK_N)[None, :]
        tl.store(partials + (rows[:, None] * split_k + split) * N + n, acc, in_rows[:, None] & (n < N))


@triton.jit(do_not_specialize=["split_k", "first_column"])
def quantized_gemm_reduce(
    partials: tl.tensor,
    split_k: tl.tensor,
    y: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    scale: float,
    y_stride: tl.tensor,
    first_column: tl.tensor,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (N + BLOCK - 1) // BLOCK
    rows = tl.program_id(0) // BLOCKS + tl.zeros((1,), tl.int64)
    first_n = tl.program_id(0) % BLOCKS * BLOCK
    n = first_n + tl.arange(0, BLOCK)[None, :]
    wait_for_inputs(USE_PDL)
    acc = tl.zeros((1, BLOCK), tl.float32)
    for split in tl.range(split_k, loop_unroll_factor=4):
        acc += load_float(partials + (rows[:, None] * split_k + split) * N + n, n < N)
    epilogue = y, bias, residual, residual_stride, scale
    store_interleaved(acc, rows, rows >= 0, first_n, N, epilogue, y_stride, first_column, N, GATED, ACTIVATION)


def add_splits(partials: torch.Tensor, epilogue: Epilogue, first_column: int) -> None:
    """`partials` is `(rows, splits, n)`, in the interleaved order."""
    m, split_k, n = partials.shape
    launch(
        quantized_gemm_reduce, m * ceil_div(n, _REDUCE_BLOCK),
        partials, split_k, *epilogue.arguments(), epilogue.y.shape[-1], first_column,
        **epilogue.constants(), N=n, BLOCK=_REDUCE_BLOCK, **with_pdl(partials.device),
    )  # fmt: skip


def multiply(x: torch.Tensor, weight: Rows, epilogue: Epilogue, first_column: int) -> None:
    m, n, k = x.numel() // x.shape[-1], len(weight.words), x.shape[-1]
    config = gemm_config(min(next_power_of_two(m), 4096), n, k, x.element_size(), target_of(x.device))
    steps = ceil_div(k, BLOCK_K.value)
    steps_per_split = ceil_div(steps, config.split_k)
    split_k = ceil_div(steps, steps_per_split)
    partials = None if split_k == 1 else new_output(x, (m, split_k, n), torch.float32)
    x, x_stride = as_rows(x)
    arguments = *epilogue.arguments(), epilogue.y.shape[-1], first_column
    constants = epilogue.constants() | {"N": n} | with_pdl(x.device)
    launch(
        quantized_gemm, ceil_div(m, config.block_m) * ceil_div(n, config.block_n) * split_k,
        x, weight.words, codebook_for(*weight), partials, m, x_stride, split_k, steps_per_split, *arguments,
        **constants, **config.constants(x, weight.format),
    )  # fmt: skip
    if partials is not None:
        add_splits(partials, epilogue, first_column)
