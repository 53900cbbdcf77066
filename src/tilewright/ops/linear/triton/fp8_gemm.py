"""y = epilogue(fp8(norm(x)) · weightᵀ) on fp8 tensor cores, for a weight that asks for fp8 activations

A first launch applies the norm, and rounds x to e4m3 with a scale for each row, or for each 128 if the weight's
scales go by 128 too. The GEMM is persistent: a program takes tiles in turn through one pipeline, so a tile's store
overlaps the next one's loads. It reads the weight's codes in place, by TMA where there is one. Scales by row wait for
the epilogue, and scales by 128 multiply each step's product. Too few tiles for the GPU take split-K.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewright.ops.linear.triton.epilogue import Epilogue, store_output
from tilewright.ops.linear.triton.skinny_gemm import skinny_gemm_reduce
from tilewright.quant.weight import Rows
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import Target, launch, target_of
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp, next_power_of_two

BLOCK_K = tl.constexpr(128)
# A program holds a whole row of x.
MOST_K = 1 << 16
_LARGEST = tl.constexpr(448.0)
_GROUP_M = tl.constexpr(8)


class Config(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int
    split_k: int  # 1 with scales by group
    programs: int  # at most
    use_tma: bool = True
    # The weight is the MMA's A operand, of which a thread has few rows. Scales by group lie far apart, and need that.
    # A narrow tile then takes one wide wgmma, which reads less of shared memory than two narrow ones.
    is_transposed: bool = False


@launch_rule("triton.fp8_gemm")
def config(m: int, n: int, k: int, by_group: bool, target: Target) -> Config:
    if not target.is_hopper:
        return Config(128, 64 if by_group else 128, 8, 3, 1, 1 << 30, use_tma=False, is_transposed=by_group)
    if by_group:
        return Config(128, 64, 4, 3, 1, 1 << 30, is_transposed=True)
    tiles = ceil_div(m, 128) * ceil_div(n, 256)
    if 4 * tiles >= 3 * target.num_sms:
        return Config(128, 256, 8, 4, 1, target.num_sms)
    if 4 * tiles > target.num_sms:
        return Config(128, 128, 8, 6, 1, target.num_sms)
    if k > 8192 and 8 * tiles <= target.num_sms:
        return Config(128, 128, 8, 6, 2, target.num_sms)
    return Config(128, 64, 4, 8, 1, target.num_sms, is_transposed=True)


@triton.jit
def quantize_inputs(
    x: tl.tensor,
    gain: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    x_stride: tl.tensor,
    scale_stride: tl.tensor,
    eps: float,
    weight_offset: float,
    NORMED: tl.constexpr,
    BY_GROUP: tl.constexpr,
    K: tl.constexpr,
    GROUPS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A program holds a whole row. The norm's divisor goes into the scales, which are `(groups, rows)`."""
    row, groups = tl.program_id(0).to(tl.int64), tl.arange(0, GROUPS)[:, None]
    k = groups * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    wait_for_inputs(USE_PDL)
    values = load_float(x + row * x_stride + k, k < K)
    squares = values * values
    if gain is not None:
        # Ahead of the sum, whose barrier no load can pass.
        values *= load_float(gain + k, k < K) + weight_offset
    inverse_rms = tl.rsqrt(tl.sum(squares) / K + eps) if NORMED else 1.0
    # A max skips NaN, and not every cast to e4m3 keeps it, so it goes into the scale.
    sizes = tl.where(values == values, tl.abs(values), float("inf"))
    scale = tl.maximum((tl.max(sizes, axis=1, keep_dims=True) if BY_GROUP else tl.max(sizes)) / _LARGEST, 1e-37)
    store_float(codes + row * K + k, values * (1 / scale), k < K)
    if BY_GROUP:
        tl.store(scales + groups * scale_stride + row, scale * inverse_rms, groups * BLOCK_K < K)
    else:
        tl.store(scales + row, scale * inverse_rms)


@triton.jit
def _pieces(tile: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Runs of WIDTH columns, in order."""
    if tile.shape[1] == WIDTH:
        pieces = (tile,)
    else:
        left, right = tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))
        pieces = _pieces(left, WIDTH) + _pieces(right, WIDTH)
    return pieces


@triton.jit(do_not_specialize=["M"])
def fp8_gemm(
    y: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    scale: float,
    x: tl.tensor,  # with TMA, these two are descriptors, and by group so are the scales
    weight: tl.tensor,
    x_scales: tl.tensor,
    weight_scales: tl.tensor,
    partials: tl.tensor,
    M: tl.tensor,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SPLIT_K: tl.constexpr,
    STEPS: tl.constexpr,
    ROW_WORDS: tl.constexpr,
    BY_GROUP: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    K: tl.constexpr,
    USE_TMA: tl.constexpr,
    STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A split has STEPS steps. A gated tile has rows of gate, then the same rows of up."""
    PAIR: tl.constexpr = 2 if GATED else 1
    COLUMNS: tl.constexpr = BLOCK_N // PAIR
    TILES_N: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    tiles_m, epilogue = tl.cdiv(M, BLOCK_M), (y, bias, residual, residual_stride, scale)
    wait_for_inputs(USE_PDL)
    for tile in tl.range(
        tl.program_id(0), tiles_m * TILES_N * SPLIT_K, tl.num_programs(0), flatten=USE_TMA and not BY_GROUP
    ):
        tile_m, tile_n = tl.swizzle2d(0, tile // SPLIT_K, tiles_m, TILES_N, _GROUP_M)
        split, first_row, first_column = tile % SPLIT_K, tile_m * BLOCK_M, tile_n * COLUMNS
        rows, n = first_row + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
        weight_rows = (tl.minimum(first_column + n % COLUMNS, OUTPUTS - 1) + n // COLUMNS * OUTPUTS).to(tl.int64)
        acc = tl.zeros((BLOCK_N, BLOCK_M) if TRANSPOSED else (BLOCK_M, BLOCK_N), tl.float32)
        for index in tl.range(STEPS, num_stages=STAGES if BY_GROUP and USE_TMA else None):
            step = split * STEPS + index
            if USE_TMA:
                inputs = x.load([first_row, step * BLOCK_K])
                weights = weight.load([0, first_column, step * BLOCK_K]).reshape(BLOCK_N, BLOCK_K)
            else:
                k = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
                inputs = tl.load(x + tl.minimum(rows, M - 1).to(tl.int64)[:, None] * K + k, k < K, 0.0)
                weights = tl.load(weight + weight_rows[:, None] * (4 * ROW_WORDS) + k, k < K, 0.0)
            if not BY_GROUP:
                acc = tl.dot(weights, inputs.T, acc) if TRANSPOSED else tl.dot(inputs, weights.T, acc)
            elif USE_TMA:
                # TMA moves at least four.
                four = weight_scales.load([0, first_column, step // 4 * 4]).reshape(BLOCK_N, 2, 2)
                own = tl.where(step & 2 == 0, *tl.split(tl.where(step & 1 == 0, *tl.split(four))))
                acc += tl.dot(weights, inputs.T) * own[:, None] * x_scales.load([step, first_row])
            else:
                own = tl.load(weight_scales + weight_rows * ROW_WORDS + step)
                theirs = tl.load(x_scales + step.to(tl.int64) * tiles_m * BLOCK_M + rows)
                acc += tl.dot(weights, inputs.T) * own[:, None] * theirs[None, :]
        if TRANSPOSED:
            acc = acc.T
        if not BY_GROUP:
            acc = acc * tl.load(weight_scales + weight_rows * ROW_WORDS)[None, :] * tl.load(x_scales + rows)[:, None]
        # A store passes through shared memory, where the stages leave room for 64 columns.
        pieces, rows = _pieces(acc, 64 if BLOCK_N > 64 else BLOCK_N // 2), rows.to(tl.int64)[:, None]
        for piece in tl.static_range(len(pieces) // PAIR):
            gate, up = pieces[piece], pieces[piece + (len(pieces) // 2 if GATED else 0)]
            columns = first_column + piece * gate.shape[1] + tl.arange(0, gate.shape[1])[None, :]
            in_columns = columns < OUTPUTS
            mask = in_columns & (rows < M)
            if SPLIT_K == 1:
                store_output(gate, up, rows, columns, in_columns, mask, epilogue, OUTPUTS, OUTPUTS, GATED, ACTIVATION)
            else:
                partial = partials + (rows * SPLIT_K + split) * (PAIR * OUTPUTS) + columns
                tl.store(partial, gate, mask)
                if GATED:
                    tl.store(partial + OUTPUTS, up, mask)


def _by_side(rows: torch.Tensor, pair: int, block_n: int, width: int) -> TensorDescriptor:
    """Its box holds rows of gate, then the same rows of up."""
    shape, strides = [pair, len(rows) // pair, rows.shape[1]], [len(rows) // pair * rows.stride(0), rows.stride(0), 1]
    return TensorDescriptor(rows, shape, strides, [pair, block_n // pair, width])


def multiply(
    x: torch.Tensor,
    part: Rows,
    epilogue: Epilogue,
    gain: torch.Tensor | None,
    eps: float | None,
    weight_offset: float,
) -> None:
    """There is a norm if `eps` is given."""
    words, by_group = part.words, part.format.name == "fp8_g128"
    m, (n, row_words), k = x.numel() // x.shape[-1], words.shape, x.shape[-1]
    pair, steps = 1 + epilogue.gated, ceil_div(k, BLOCK_K.value)
    block_m, block_n, warps, stages, split_k, programs, use_tma, is_transposed = config(
        min(next_power_of_two(m), 4096), n, k, by_group, target_of(x.device)
    )
    padded_m, pdl = ceil_div(m, block_m) * block_m, with_pdl(x.device)
    codes = new_output(x, (m, k // 2)).view(torch.float8_e4m3fn)
    scales = new_output(x, (steps if by_group else 1, padded_m), torch.float32)
    x, x_stride = as_rows(x)
    launch(
        quantize_inputs, m,
        x, None if gain is None else gain.contiguous(), codes, scales, x_stride, padded_m, eps or 0.0, weight_offset,
        NORMED=eps is not None, BY_GROUP=by_group, K=k, GROUPS=next_power_of_two(steps),
        num_warps=clamp(next_power_of_two(steps) // 4, 1, 16), **pdl,
    )  # fmt: skip
    partials = None if split_k == 1 else new_output(x, (m, split_k, n), torch.float32)
    weight_scales = words.view(torch.float32)[:, part.format.planes(k).scales :]
    operands: list[Any] = [codes, words.view(torch.float8_e4m3fn), scales, weight_scales]
    if use_tma:
        operands[0] = TensorDescriptor.from_tensor(codes, [block_m, BLOCK_K.value])
        operands[1] = _by_side(operands[1][:, :k], pair, block_n, BLOCK_K.value)
    if use_tma and by_group:
        operands[2] = TensorDescriptor.from_tensor(scales, [1, block_m])
        operands[3] = _by_side(weight_scales[:, :steps], pair, block_n, 4)
    arguments = epilogue.arguments()
    constants = epilogue.constants() | {"OUTPUTS": n // pair, "SPLIT_K": split_k, **pdl}
    launch(
        fp8_gemm, min(padded_m // block_m * ceil_div(n, block_n) * split_k, programs),
        *arguments, *operands, partials, m,
        **constants, STEPS=ceil_div(steps, split_k), ROW_WORDS=row_words, BY_GROUP=by_group, TRANSPOSED=is_transposed,
        BLOCK_M=block_m, BLOCK_N=block_n, K=k, USE_TMA=use_tma, STAGES=stages, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    if partials is not None:
        programs = m * ceil_div(n // pair, 1024)
        launch(skinny_gemm_reduce, programs, partials, *arguments, BLOCK=1024, RELEASES=False, **constants)
