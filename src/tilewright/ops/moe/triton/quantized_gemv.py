"""A tile of a quantised GEMV, for experts. A thread takes one group of x, and the same group of each weight row.

Which expert to read is known only just before, so nothing has been fetched ahead. A program therefore issues all of a
tile's loads at once, and has no pipeline.

A 16-bit x meets integer codes as 16-bit integers, with a unit for each group. `dp2a` then takes two weights at once.
That rounds x to 2^-16 of its group's largest value. Anything else takes the float32 arithmetic of `linear`'s GEMV.
"""

import triton
import triton.language as tl

from tilewright.ops.linear.triton.quantized_gemv import (
    SCALED_UP,
    dense_dots,
    for_each_row,
    group_dots,
    load_inputs,
    unbind,
)
from tilewright.quant.triton.decode import decode_half
from tilewright.runtime.triton.numerics import load_float, runs_ptx

_LARGEST = tl.constexpr(32760)
# Adding this to a float32 leaves the nearest integer in its low bits.
_ROUNDER = tl.constexpr(1.5 * 2**23)


@triton.jit
def _dp2a(pair: tl.tensor, quad: tl.tensor, total: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Adds the products of two signed halves of `pair` with the lower or upper two bytes of `quad`."""
    if runs_ptx():
        CODE: tl.constexpr = "dp2a." + ("hi" if HALF else "lo") + ".s32.u32 $0, $1, $2, $3;"
        total = tl.inline_asm_elementwise(CODE, "=r,r,r,r", [pair, quad, total], tl.int32, is_pure=True, pack=1)
    else:
        total += (pair << 16 >> 16) * (quad >> 16 * HALF & 255) + (pair >> 16) * (quad >> 16 * HALF + 8 & 255)
    return total


@triton.jit
def _integer_inputs(
    x: tl.tensor, gain: tl.tensor, weight_offset: tl.tensor, groups: tl.tensor, LAYOUT: tl.constexpr
) -> tuple[tl.tensor, ...]:
    in_k = (groups < LAYOUT.groups)[:, None]
    values: tl.tuple = ()
    squares, largest = tl.zeros(groups.shape, tl.float32), tl.full(groups.shape, 2.0**-110, tl.float32)
    for start in tl.static_range(0, 32, 8):
        k = groups[:, None] * 32 + start + tl.arange(0, 8)[None, :]
        vector = load_float(x + k, in_k)
        squares += tl.sum(vector * vector, axis=1)
        if gain is not None:
            vector *= load_float(gain + k, in_k) + weight_offset
        values += unbind(vector)
    for index in tl.static_range(32):
        largest = tl.maximum(largest, tl.abs(values[index]), propagate_nan=tl.PropagateNan.ALL)
    factor = _LARGEST / largest
    pairs: tl.tuple = ()
    sums: tl.tuple = ()
    for half in tl.static_range(2):
        total = tl.zeros(groups.shape, tl.int32)
        for index in tl.static_range(16 * half, 16 * half + 16, 2):
            lower = (values[index] * factor + _ROUNDER).to(tl.int32, bitcast=True)
            upper = (values[index + 1] * factor + _ROUNDER).to(tl.int32, bitcast=True)
            pair = lower & 0xFFFF | upper << 16
            total = _dp2a(pair, tl.full(groups.shape, 0x101, tl.int32), total, 0)
            pairs += (pair,)
        sums += (total.to(tl.float32),)
    return (pairs, largest * (1 / _LARGEST)), sums, squares


@triton.jit
def _integer_dots(
    tile: tl.tuple, codebook: tl.tensor, inputs: tl.tuple, input_sums: tl.tuple, groups: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    pairs, unit = inputs
    result, total = tl.zeros(groups.shape, tl.float32), tl.zeros(groups.shape, tl.int32)
    # Upper nibbles are not moved down, so their sum comes first, and is shifted.
    for half in tl.static_range(1, -1, -1):
        words, scale, offset = decode_half(tile, groups, half, LAYOUT, codebook)
        quads = unbind(words)
        for index in tl.static_range(8):
            total = _dp2a(for_each_row(pairs[8 * half + index], groups), quads[index // 2], total, index % 2)
        if half == 1 and LAYOUT.bits == 4:
            total >>= 4
        if half == 0 or LAYOUT.halves_differ:
            input_sum = input_sums[half] if LAYOUT.halves_differ else input_sums[0] + input_sums[1]
            result += scale * total.to(tl.float32) - offset * for_each_row(input_sum, groups)
            total = tl.zeros_like(total)
    return result * for_each_row(unit, groups)


@triton.jit
def prepare_inputs(
    x: tl.tensor, gain: tl.tensor, weight_offset: tl.tensor, groups: tl.tensor, MATRIX: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Each group of x as `tile_dots` takes it, the sum of each half of it, and its sum of x²."""
    LAYOUT: tl.constexpr = MATRIX.layout
    if MATRIX.takes_integers:
        loaded = _integer_inputs(x, gain, weight_offset, groups, LAYOUT)
    else:
        loaded = load_inputs(x, gain, weight_offset, groups, LAYOUT)
    return loaded


@triton.jit
def tile_dots(
    tile: tl.tuple, codebook: tl.tensor, loaded: tl.tuple, groups: tl.tensor, MATRIX: tl.constexpr
) -> tl.tensor:
    """Σ x * weight over each group of each row."""
    LAYOUT: tl.constexpr = MATRIX.layout
    if MATRIX.takes_integers:
        dots = _integer_dots(tile, codebook, loaded[0], loaded[1], groups, LAYOUT)
    elif LAYOUT.is_dense:
        dots = dense_dots(tile, loaded[0], groups, LAYOUT) * 2.0 ** (149 - SCALED_UP)
    else:
        dots = group_dots(tile, codebook, loaded[0], loaded[1], groups, LAYOUT) * 2.0 ** (149 - SCALED_UP)
    return tl.reshape(dots, (groups.shape[0] // loaded[2].shape[0], loaded[2].shape[0]))
