"""y = epilogue(norm(x) · weightᵀ) as a GEMV, for a row or two of x and a quantised weight

  Σ x * weight = Σ over half groups of scale * Σ x * code - offset * Σ x

It is bound by instructions as much as by memory, so a weight costs one mask and one FMA. A program takes one row of x.
Each thread keeps one group of it in registers, and goes down the weight in passes of BLOCK_N rows, loading the next
pass meanwhile. After pass p, lane p of each warp keeps the warp's sums, so warps meet only at the end.

Codes are multiplied as subnormals, and x is scaled up by 2^75 to meet them. So sums have all of float32's digits while
x, times the norm's weight, is between 2^-51 and 2^53 in size. Smaller values lose digits, and larger give NaN or inf.
`moe` uses the same arithmetic on an expert's weight.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.linear.triton.epilogue import Epilogue, store_interleaved, weight_row
from tilewright.ops.linear.triton.update import load_update, update_arguments, update_constants
from tilewright.quant.formats import GROUP
from tilewright.quant.triton.decode import (
    codebook_for,
    decode_half,
    element_shift,
    layout_of,
    load_dense,
    load_tile,
    subnormal_code,
)
from tilewright.quant.weight import Rows
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import Target, launch, target_of
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import load_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, next_power_of_two

SCALED_UP = tl.constexpr(75)
_PREFETCH_PASSES = tl.constexpr(2)
_THREADS_PER_SM, _REGISTERS_PER_SM = 512, 65536


class Config(NamedTuple):
    block_groups: int  # of K, that a program holds at once
    block_n: int  # weight rows in a pass
    warps: int
    passes: int


@launch_rule("triton.quantized_gemv")
def config(n: int, k: int, bits: int, target: Target) -> Config:
    """Spreads `n` weight rows evenly over one wave of programs."""
    if target.name == "interpreter":
        return Config(min(next_power_of_two(k // GROUP), 32), block_n=128, warps=1, passes=min(k // GROUP, 2))

    def rows_per_thread(groups: int) -> int:
        return ceil_div(n * groups, _THREADS_PER_SM * target.num_sms)

    # Fewer groups leave fewer threads idle at a row's end, but each block of K loads x, which costs about four rows.
    widest = min(next_power_of_two(k // GROUP), _THREADS_PER_SM)
    choices = [groups for groups in (widest, 256, 128, 64, 32) if groups <= widest]
    groups = min(choices, key=lambda groups: ceil_div(k, GROUP * groups) * (rows_per_thread(groups) + 4))
    threads, rows = max(groups, 128), rows_per_thread(groups)
    rows_per_pass = 4 if bits <= 4 and rows > 32 else 2
    passes = ceil_div(rows, rows_per_pass)
    waves = ceil_div(passes, min(groups, 32))
    return Config(groups, rows_per_pass * threads // groups, threads // 32, ceil_div(passes, waves))


@triton.jit
def unbind(x: tl.tensor) -> tuple[tl.tensor, ...]:
    """The columns, of which there are 4 or 8."""
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    if x.shape[1] == 4:
        evens, odds = tl.split(even), tl.split(odd)
    else:
        evens, odds = unbind(even), unbind(odd)
    columns: tl.tuple = ()
    for index in tl.static_range(x.shape[1] // 2):
        columns += (evens[index], odds[index])
    return columns


@triton.jit
def load_inputs(
    x: tl.tensor, gain: tl.tensor, weight_offset: tl.tensor, groups: tl.tensor, LAYOUT: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Each group's 32 inputs, scaled up to meet `subnormal_code`; the sum of each half of them; and the sum of x²."""
    VECTOR: tl.constexpr = 128 // x.dtype.element_ty.primitive_bitwidth
    in_k = (groups < LAYOUT.groups)[:, None]
    inputs: tl.tuple = ()
    sums: tl.tuple = ()
    squares = tl.zeros(groups.shape, tl.float32)
    for half in tl.static_range(2):
        half_sum = tl.zeros_like(squares)
        for start in tl.static_range(16 * half, 16 * half + 16, VECTOR):
            k = groups[:, None] * 32 + start + tl.arange(0, VECTOR)[None, :]
            vector = load_float(x + k, in_k)
            squares += tl.sum(vector * vector, axis=1)
            if gain is not None:
                vector *= load_float(gain + k, in_k) + weight_offset
            half_sum += tl.sum(vector, axis=1)
            values = unbind(vector)
            for index in tl.static_range(VECTOR):
                inputs += (values[index] * 2.0 ** (SCALED_UP - element_shift(start + index, LAYOUT, True)),)
        sums += (half_sum,)
    return inputs, sums, squares


@triton.jit
def for_each_row(values: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """One value for each group of x, repeated to the length of `tile`."""
    return tl.reshape(tl.broadcast_to(values[None, :], (tile.shape[0] // values.shape[0], values.shape[0])), tile.shape)


@triton.jit
def dense_dots(tile: tl.tuple, inputs: tl.tuple, groups: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    VECTOR: tl.constexpr = 128 // LAYOUT.bits
    acc = tl.zeros(groups.shape, tl.float32)
    for start in tl.static_range(0, 32, VECTOR):
        values = unbind(load_dense(tile, start, VECTOR, LAYOUT))
        for index in tl.static_range(VECTOR):
            acc += values[index] * for_each_row(inputs[start + index], groups)
    return acc


@triton.jit
def group_dots(
    tile: tl.tuple, codebook: tl.tensor, inputs: tl.tuple, input_sums: tl.tuple, groups: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    """Σ x * weight over each group of each row, times 2^(SCALED_UP - 149)."""
    UNIT: tl.constexpr = 2.0 ** (SCALED_UP - 149)
    for half in tl.static_range(2):
        words, scale, offset = decode_half(tile, groups, half, LAYOUT, codebook, IN_PLACE=True)
        quads = unbind(words)
        for index in tl.static_range(16):
            code = subnormal_code(quads[index // 4], half, index % 4, LAYOUT)
            term = code * for_each_row(inputs[16 * half + index], groups)
            if index == 0 and (half == 0 or LAYOUT.halves_differ):
                acc = term
            else:
                acc += term
        if half == 0 or not LAYOUT.halves_differ:
            result = scale * acc
        else:
            result += scale * acc
        if LAYOUT.has_integer_codes:
            input_sum = input_sums[half] if LAYOUT.halves_differ else input_sums[0] + input_sums[1]
            result -= offset * for_each_row(input_sum * UNIT, groups)
    return result


@triton.jit
def pass_rows(
    words: tl.tensor,
    n: tl.tensor,
    offsets: tl.tensor,
    BLOCK_N: tl.constexpr,
    N: tl.constexpr,
    GATED: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Pointers to the weight's rows `n + offsets`, in the interleaved order."""
    if N % BLOCK_N == 0:
        # The rows are then at constant distances from one address.
        rows = words + (n >> 1 if GATED else n).to(tl.int64) * LAYOUT.row_words
        rows += weight_row(offsets, N, GATED).to(tl.int64) * LAYOUT.row_words
    else:
        rows = words + weight_row(tl.minimum(n + offsets, N - 1), N, GATED).to(tl.int64) * LAYOUT.row_words
    return rows


@triton.jit
def _prefetch(
    words: tl.tensor, n: tl.tensor, end_n: tl.tensor, N: tl.constexpr, GATED: tl.constexpr, LAYOUT: tl.constexpr
) -> None:
    """Asks the TMA to bring rows into L2. That is only a hint, so it need not wait for the inputs."""
    PAIR: tl.constexpr = 2 if GATED else 1
    for side in tl.static_range(PAIR):
        start = words + (n // PAIR + side * (N // 2)).to(tl.int64) * LAYOUT.row_words
        tl.inline_asm_elementwise(
            """{
            .reg .pred asks;
            mov.u32 $0, %tid.x;
            setp.eq.u32 asks, $0, 0;
            setp.gt.and.s32 asks, $2, 0, asks;
            @asks cp.async.bulk.prefetch.L2.global [$1], $2;
            }""",
            "=&r,l,r",
            [start.to(tl.int64) & -16, (end_n - n) * (4 * LAYOUT.row_words // PAIR)],
            tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit(do_not_specialize=["M", "passes", "first_column", "count"])
def quantized_gemv(
    x: tl.tensor,
    words: tl.tensor,
    codebook: tl.tensor,
    gain: tl.tensor,
    M: tl.tensor,
    x_stride: tl.tensor,
    passes: tl.tensor,
    eps: float,
    weight_offset: float,
    y: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    scale: float,
    y_stride: tl.tensor,
    first_column: tl.tensor,
    low: tl.tensor,
    b: tl.tensor,
    adapters: tl.tensor,
    count: tl.tensor,
    RANK: tl.constexpr,
    BLOCK_R: tl.constexpr,
    B_WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    NORMED: tl.constexpr,
    N: tl.constexpr,
    LAYOUT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    # Rows of y vary fastest, to share the weight in L2.
    row = (tl.program_id(0) % M).to(tl.int64)
    first_n = tl.program_id(0) // M * passes * BLOCK_N
    end_n = tl.minimum(first_n + passes * BLOCK_N, N)
    if USE_PDL:
        _prefetch(words, first_n, tl.minimum(first_n + _PREFETCH_PASSES * BLOCK_N, end_n), N, GATED, LAYOUT)
    wait_for_inputs(USE_PDL)
    x_row = x + row * x_stride
    LANES: tl.constexpr = min(BLOCK_GROUPS, 32)
    offsets, lane = tl.arange(0, BLOCK_N * BLOCK_GROUPS) // BLOCK_GROUPS, tl.arange(0, LANES)[None, None, :]
    acc = tl.zeros((BLOCK_N, BLOCK_GROUPS // LANES, LANES), tl.float32)
    squares = tl.zeros((BLOCK_GROUPS,), tl.float32)
    for start in tl.range(0, LAYOUT.groups, BLOCK_GROUPS, num_stages=1):
        groups = start + tl.arange(0, BLOCK_N * BLOCK_GROUPS) % BLOCK_GROUPS
        next_tile = load_tile(pass_rows(words, first_n, offsets, BLOCK_N, N, GATED, LAYOUT), groups, LAYOUT)
        inputs, input_sums, more_squares = load_inputs(
            x_row, gain, weight_offset, start + tl.arange(0, BLOCK_GROUPS), LAYOUT
        )
        squares += more_squares
        for index in tl.range(tl.cdiv(end_n - first_n, BLOCK_N), num_stages=1):
            n = first_n + index * BLOCK_N
            if USE_PDL and LAYOUT.groups <= BLOCK_GROUPS:
                later = n + _PREFETCH_PASSES * BLOCK_N
                _prefetch(words, later, tl.minimum(later + BLOCK_N, end_n), N, GATED, LAYOUT)
            tile, next_n = next_tile, tl.where(n + BLOCK_N < end_n, n + BLOCK_N, n)
            next_tile = load_tile(pass_rows(words, next_n, offsets, BLOCK_N, N, GATED, LAYOUT), groups, LAYOUT)
            if LAYOUT.is_dense:
                dots = dense_dots(tile, inputs, groups, LAYOUT)
            else:
                dots = group_dots(tile, codebook, inputs, input_sums, groups, LAYOUT)
            dots = tl.reshape(dots, acc.shape)
            acc = tl.where(lane == index, acc + tl.sum(dots, axis=2, keep_dims=True), acc)
    # A tile of one row, in the interleaved order from `first_n`.
    acc = tl.reshape(tl.trans(tl.sum(acc, axis=1)), (1, LANES * BLOCK_N)) * 2.0 ** (149 - SCALED_UP)
    if low is not None:
        # Gate and up lie apart here. Interleaved, they would make Triton lay a warp across the ranks.
        PAIR: tl.constexpr = 2 if GATED else 1
        SIDE: tl.constexpr = acc.shape[1] // PAIR
        lanes = tl.arange(0, acc.shape[1])[None, :]
        n = first_n // PAIR + lanes % SIDE
        own, in_n, sums = first_column + n + lanes // SIDE * (N // 2), n < end_n // PAIR, tl.zeros_like(acc)
        # As many ranks at once as the main loop's registers hold.
        STEP: tl.constexpr = min(BLOCK_R, max(32 * BLOCK_N * BLOCK_GROUPS // acc.shape[1], 1))
        for rank in tl.range(0, RANK, STEP, num_stages=1):
            factors, update = load_update((low, b, adapters, count), row, own, in_n, rank, STEP, RANK, B_WIDTH)
            sums += tl.sum(factors * update.to(tl.float32), axis=0, keep_dims=True)
        acc += tl.reshape(tl.trans(tl.reshape(sums, (PAIR, SIDE))), acc.shape)
    if NORMED:
        acc *= tl.rsqrt(tl.sum(squares) / (32 * LAYOUT.groups) + eps)
    rows = row + tl.zeros((1,), tl.int64)
    epilogue = y, bias, residual, residual_stride, scale
    store_interleaved(acc, rows, rows >= 0, first_n, end_n, epilogue, y_stride, first_column, N, GATED, ACTIVATION)


def multiply(
    x: torch.Tensor,
    weight: Rows,
    epilogue: Epilogue,
    first_column: int,
    gain: torch.Tensor | None,
    eps: float | None,
    weight_offset: float,
) -> None:
    """There is a norm if `eps` is given."""
    m, n, k, target = x.numel() // x.shape[-1], len(weight.words), x.shape[-1], target_of(x.device)
    block_groups, block_n, warps, passes = config(m * n, k, weight.format.bits, target)
    registers = {"maxnreg": _REGISTERS_PER_SM // _THREADS_PER_SM} if target.capability else {}
    x, x_stride = as_rows(x)
    launch(
        quantized_gemv, m * ceil_div(n, block_n * passes),
        x, weight.words, codebook_for(*weight), None if gain is None else gain.contiguous(),
        m, x_stride, passes, eps or 0.0, weight_offset,
        *epilogue.arguments(), epilogue.y.shape[-1], first_column, *update_arguments(epilogue.update),
        **update_constants(epilogue.update), **epilogue.constants(), NORMED=eps is not None,
        N=n, LAYOUT=layout_of(weight.format, k), BLOCK_N=block_n, BLOCK_GROUPS=block_groups,
        num_warps=warps, **with_pdl(x.device), **registers,
    )  # fmt: skip
