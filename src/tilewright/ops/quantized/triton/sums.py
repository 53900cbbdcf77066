"""The mat-vec's arithmetic, within one thread: a mask and a multiply-add for each weight.

  Σ x * weight = Σ over half groups of slope * Σ x * code - offset * Σ x

Codes are multiplied as denormals, and x is raised by 2^75 to meet them. So sums have all of float32's digits while
x, times the norm's weight, is between 2^-51 and 2^53 in size. Smaller values lose digits, and larger give NaN or inf.
"""

import triton
import triton.language as tl

from tilewright.quant.triton.decode import code_shift, decode_half, subnormal_code
from tilewright.runtime.triton.numerics import load_float

RAISED = tl.constexpr(75)


@triton.jit
def _unbind(x: tl.tensor) -> tuple[tl.tensor, ...]:
    """The columns, of which there are 4 or 8."""
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    if x.shape[1] == 4:
        evens, odds = tl.split(even), tl.split(odd)
    else:
        evens, odds = _unbind(even), _unbind(odd)
    slices: tl.tuple = ()
    for index in tl.static_range(x.shape[1] // 2):
        slices += (evens[index], odds[index])
    return slices


@triton.jit
def load_inputs(
    x: tl.tensor, gain: tl.tensor, weight_offset: tl.tensor, groups: tl.tensor, LAYOUT: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Each group's 32 inputs, raised to meet `subnormal_code`; the sum of each half of them; and the sum of x²."""
    RUN: tl.constexpr = 128 // x.dtype.element_ty.primitive_bitwidth
    in_depth = (groups < LAYOUT.groups)[:, None]
    inputs: tl.tuple = ()
    sums: tl.tuple = ()
    squares = tl.zeros(groups.shape, tl.float32)
    for half in tl.static_range(2):
        total = tl.zeros_like(squares)
        for start in tl.static_range(16 * half, 16 * half + 16, RUN):
            columns = groups[:, None] * 32 + start + tl.arange(0, RUN)[None, :]
            run = load_float(x + columns, in_depth)
            squares += tl.sum(run * run, axis=1)
            if gain is not None:
                run *= load_float(gain + columns, in_depth) + weight_offset
            total += tl.sum(run, axis=1)
            values = _unbind(run)
            for index in tl.static_range(RUN):
                inputs += (values[index] * 2.0 ** (RAISED - code_shift(start + index, LAYOUT.bits)),)
        sums += (total,)
    return inputs, sums, squares


@triton.jit
def _for_each_line(values: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """One value for each group of x, repeated to the length of `tile`."""
    return tl.reshape(tl.broadcast_to(values[None, :], (tile.shape[0] // values.shape[0], values.shape[0])), tile.shape)


@triton.jit
def group_sums(
    tile: tl.tuple,
    inputs: tl.tuple,
    input_sums: tl.tuple,
    groups: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Σ x * weight over each group of each line, times 2^(RAISED - 149)."""
    HALVES_DIFFER: tl.constexpr = LAYOUT.has_sub_scales and not LAYOUT.has_min
    LOWER: tl.constexpr = 2.0 ** (RAISED - 149)
    for half in tl.static_range(2):
        words, slope, offset = decode_half(tile, groups, half, LAYOUT)
        quads = _unbind(words)
        for index in tl.static_range(16):
            term = subnormal_code(quads[index // 4], index % 4) * _for_each_line(inputs[16 * half + index], groups)
            if index == 0 and (half == 0 or HALVES_DIFFER):
                total = term
            else:
                total += term
        if half == 0:
            first_half = slope * total - offset * _for_each_line(input_sums[0] * LOWER, groups)
    if HALVES_DIFFER:
        result = first_half + slope * total - offset * _for_each_line(input_sums[1] * LOWER, groups)
    else:
        result = slope * total - offset * _for_each_line((input_sums[0] + input_sums[1]) * LOWER, groups)
    return result
