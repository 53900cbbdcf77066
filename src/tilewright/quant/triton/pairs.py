"""Decodes a tile of `decode.py` into an MMA's 16-bit operand, two weights an instruction on NVIDIA GPUs.

A byte, read as a bfloat16, is the subnormal byte * 2^-133. So a pair of weights costs one byte permute, which spreads
two codes over a word, and one packed FMA, with the scale and the offset rounded to 16 bits. A narrow float's bits are
moved to where bfloat16 has its own. float16 lacks the range for all that: its codes go below the exponent of 1024,
which one more FMA takes away. That FMA also takes away a zero point, exactly.
"""

import triton
import triton.language as tl

from tilewright.quant.formats import Element
from tilewright.quant.triton.decode import SCALED_DOWN, Layout, half_factors, half_scales, half_values, lookup_ptx
from tilewright.runtime.triton.numerics import rounded


@triton.jit
def _twice(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A word with `value`, rounded, in both halves."""
    CODE: tl.constexpr = "cvt.rn." + ("f16" if dtype == tl.float16 else "bf16") + "x2.f32 $0, $1, $1;"
    return tl.inline_asm_elementwise(CODE, "=r,r", [value], tl.int32, is_pure=True, pack=1)


@triton.constexpr_function
def _exponent(layout: Layout, half: int) -> int:
    """A pair holds its elements times 2 to the minus this, as bfloat16."""
    return {"e2m1": 126, "e4m3": 120}.get(layout.kind, 133 - 4 * half * (layout.bits == 4))


@triton.constexpr_function
def _quad_ptx(layout: Layout, half: int, is_float16: bool) -> str:
    """From a quad, a scale, an addend and a code's addend, to four weights."""
    fma, lines = f"fma.rn.{'f16' if is_float16 else 'bf16'}x2", [".reg .b32 pair, unit;"]
    for first in (0, 2):
        # A selector's top bit gives the sign of its byte, and 4 is the byte that follows the quad.
        above = (8 + first, 9 + first) if layout.kind == "e4m3" else (4, 4)
        lines.append(f"prmt.b32 pair, $4, {0x64 * is_float16}, 0x{above[1]:x}{first + 1}{above[0]:x}{first};")
        if layout.kind == "e4m3":
            lines.append("shl.b32 pair, pair, 4; and.b32 pair, pair, 0x87F087F0;")
        elif layout.kind == "e2m1":
            # Two copies of a nibble: one with its sign at bit 15, and one with the rest at bit 6.
            lines.append(f"mul.lo.u32 pair, pair, {0x1040 >> 4 * half}; and.b32 pair, pair, 0x81C081C0;")
        elif is_float16 or layout.has_zero_points:
            unit = 15 - (133 - _exponent(layout, half)) << 10 if is_float16 else 127 << 7
            lines.append(f"mov.b32 unit, {0x10001 * unit}; {fma} pair, pair, unit, $7;")
        lines.append(f"{fma} pair, pair, $5, $6; mov.b32 {{${first}, ${first + 1}}}, pair;")
    return "{" + " ".join(lines) + "}"


@triton.jit
def _pair_factors(
    scale: tl.tensor, shift: tl.tensor, HALF: tl.constexpr, LAYOUT: tl.constexpr, dtype: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The last three operands of `_quad_ptx`, from what `half_scales` gives."""
    EXPONENT: tl.constexpr = _exponent(LAYOUT, HALF)
    zeros = (0 * shift.to(tl.int32, bitcast=True)).to(tl.float32)
    zero_point, offset = (zeros, shift) if LAYOUT.has_min else (shift, zeros)
    if dtype == tl.float16:
        zero_point += 2.0 ** (10 + EXPONENT - 133)
    else:
        if LAYOUT.zero_point > 0:
            # It is a power of 2, so this is rounded as the scale is.
            offset = scale * LAYOUT.zero_point
        scale, offset = scale * 2.0 ** (EXPONENT - SCALED_DOWN), offset * 2.0**-SCALED_DOWN
        zero_point = (zero_point * 2.0**-64) * 2.0 ** (64 - EXPONENT)
    return _twice(scale, dtype), _twice(-offset, dtype), _twice(-zero_point, dtype)


@triton.jit
def _weights_of(operands: tl.tuple, HALF: tl.constexpr, LAYOUT: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Each quad's weights, along two more axes."""
    CODE: tl.constexpr = _quad_ptx(LAYOUT, HALF, dtype == tl.float16)
    a, b, c, d = tl.inline_asm_elementwise(CODE, "=h,=h,=h,=h,r,r,r,r", operands, (tl.int16,) * 4, is_pure=True, pack=1)
    return tl.join(tl.join(a, c), tl.join(b, d)).to(dtype, bitcast=True)


@triton.constexpr_function
def decodes_in_pairs(layout: Layout, is_bfloat16: bool) -> bool:
    """For a 16-bit dtype."""
    return not layout.is_dense if is_bfloat16 else layout.has_integer_codes


@triton.jit
def _half_operand(
    tile: tl.tuple,
    groups: tl.tensor,
    codebook: tl.tensor,
    HALF: tl.constexpr,
    LAYOUT: tl.constexpr,
    dtype: tl.constexpr,
    USE_PTX: tl.constexpr,
) -> tl.tensor:
    if USE_PTX and dtype != tl.float32 and decodes_in_pairs(LAYOUT, dtype == tl.bfloat16):
        quads, scale, shift = half_factors(tile, groups, HALF, LAYOUT, codebook, False)
        scale, offset, zero_point = _pair_factors(scale, shift, HALF, LAYOUT, dtype)
        result = _weights_of((quads, scale[:, None], offset[:, None], zero_point[:, None]), HALF, LAYOUT, dtype)
    else:
        result = rounded(half_values(tile, groups, HALF, LAYOUT, codebook, dtype == tl.float16), dtype)
    return result


@triton.jit
def decode_operand(
    tile: tl.tuple,
    groups: tl.tensor,
    codebook: tl.tensor,
    LAYOUT: tl.constexpr,
    dtype: tl.constexpr,
    USE_PTX: tl.constexpr,
) -> tl.tensor:
    """A tile's weights, `(groups, 32)` in `dtype`. They are times 2^-SCALED_DOWN, unless that is float16."""
    first = _half_operand(tile, groups, codebook, 0, LAYOUT, dtype, USE_PTX)
    halves = tl.join(first, _half_operand(tile, groups, codebook, 1, LAYOUT, dtype, USE_PTX))
    return tl.reshape(tl.permute(halves, (0, 4, 1, 2, 3)), (groups.shape[0], 32))


@triton.constexpr_function
def _piece(bits: int, quad: int, index: int, field: int) -> int:
    """Of `Element.pieces`. A piece that the quad lacks has no bits."""
    return (*Element("integer", bits).pieces(quad), (0, 0, 0))[index][field]


@triton.jit
def quad_of(words: tl.tuple, QUAD: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    if LAYOUT.kind == "table":
        nibbles = words[QUAD % 4] >> 16 * (QUAD // 4)
        quad = tl.inline_asm_elementwise(lookup_ptx(LAYOUT.table), "=r,r", [nibbles], tl.uint32, is_pure=True, pack=1)
    elif LAYOUT.bits == 4:
        quad = words[QUAD % 4] & 0x0F0F0F0F << 4 * (QUAD // 4)
    else:
        quad = 0 * words[0]
        for index in tl.static_range(2):
            bits = words[_piece(LAYOUT.bits, QUAD, index, 0)] >> _piece(LAYOUT.bits, QUAD, index, 1)
            bits &= 0x01010101 * ((1 << _piece(LAYOUT.bits, QUAD, index, 2)) - 1)
            quad |= bits << index * _piece(LAYOUT.bits, QUAD, 0, 2)
    return quad


@triton.jit
def decode_words(
    words: tl.tuple,
    sub_scales: tl.tensor,
    scales: tl.tensor,
    groups: tl.tensor,
    LAYOUT: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """As `decode_operand`, for Gluon, from a group's unsigned words of codes, low then high. Not for a lattice."""
    quads: tl.tuple = ()
    for half in tl.static_range(2):
        scale, shift = half_scales(sub_scales, scales, groups, half, LAYOUT)
        scale, offset, zero_point = _pair_factors(scale, shift, half, LAYOUT, dtype)
        for quad in tl.static_range(4 * half, 4 * half + 4):
            quads += (_weights_of((quad_of(words, quad, LAYOUT), scale, offset, zero_point), half, LAYOUT, dtype),)
    evens = tl.join(tl.join(quads[0], quads[4]), tl.join(quads[2], quads[6]))
    odds = tl.join(tl.join(quads[1], quads[5]), tl.join(quads[3], quads[7]))
    return tl.join(evens, odds).permute(0, 1, 4, 5, 6, 2, 3).reshape(groups.shape[0], groups.shape[1], 32)
