"""Device functions that decode the layout of `formats.py`, for every Triton kernel and format.

A tile is a flat list of groups, each given by its row and its number there. A thread holds whole groups, so a group's
scales are read once, and its low bits in 16-byte loads. Triton gives a flat list to threads in order, whereas its
versions lay out two axes differently. A weight is `scale * code - offset`, with a scale and offset for each half group.

Converting an integer to a float is slow. But the bits of any integer n below 2^24, read as a float32, are the subnormal
n * 2^-149, so a code is masked where it lies and used as it is.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from tilewright.quant.formats import GROUP, Format

# A scale may be nearly 2^23, so it can absorb only part of the 2^149. Decoded values are this many powers of 2 low.
SCALED_DOWN = tl.constexpr(45)


@dataclass(frozen=True)
class Layout:
    """A format at one width, as a kernel's constant."""

    groups: int
    bits: int
    zero_point: int
    has_min: bool
    has_sub_scales: bool
    high: int
    sub_scales: int
    scales: int
    row_words: int


def layout_of(format: Format, width: int) -> Layout:
    return Layout(
        width // GROUP, format.bits, format.zero_point, format.has_min, format.has_sub_scales, *format.planes(width)
    )


@triton.jit
def _load_words(starts: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return tl.load(starts[:, None] + tl.arange(0, COUNT)[None, :])


@triton.jit
def load_tile(rows: tl.tensor, groups: tl.tensor, LAYOUT: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The words of a tile, from a pointer to each group's row. Groups past a row's end repeat its last one."""
    # This also hides that the groups are adjacent, so that Triton does not give a thread several groups' scales.
    groups = tl.minimum(groups, LAYOUT.groups - 1)
    low = _load_words(rows + groups * (8 if LAYOUT.bits == 8 else 4), 4)
    blocks = groups >> 3 if LAYOUT.has_sub_scales else groups
    scales = tl.load(rows + LAYOUT.scales + (blocks if LAYOUT.has_min else blocks >> 1))
    # A plane that the format lacks is never looked at.
    high, sub_scales = scales, scales
    if LAYOUT.bits == 8:
        high = _load_words(rows + groups * 8 + 4, 4)
    elif LAYOUT.bits > 4:
        high = _load_words(rows + LAYOUT.high + groups * (LAYOUT.bits - 4), LAYOUT.bits - 4)
    if LAYOUT.has_sub_scales:
        sub_scales = tl.load(rows + LAYOUT.sub_scales + (groups >> 1))
    return low, high, sub_scales, scales


@triton.jit
def _low_half(words: tl.tensor) -> tl.tensor:
    return words.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def decode_half(
    tile: tl.tuple, groups: tl.tensor, HALF: tl.constexpr, LAYOUT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One half of each group: its four quads, with a code in each byte, then its scale and its offset."""
    low, high, sub_scales, scales = tile
    groups, quad = tl.minimum(groups, LAYOUT.groups - 1), tl.arange(0, 4)[None, :]
    if LAYOUT.bits == 8:
        quads = high if HALF else low
    elif LAYOUT.bits == 4:
        quads = low & (-0x0F0F0F10 if HALF else 0x0F0F0F0F)
    else:
        quads = (low >> 4 * HALF) & 0x0F0F0F0F
    if LAYOUT.bits == 5:
        quads |= (high >> 4 * HALF << 4 - quad) & 0x10101010
    if LAYOUT.bits == 6:
        tops = tl.split(high)[HALF][:, None]
        quads |= tl.where(quad < 3, tops << tl.maximum(4 - 2 * quad, 0), tops >> 2) & 0x30303030

    sub_scales >>= (groups & 1) * 16
    if LAYOUT.has_min:
        scale, offset = _low_half(scales), _low_half(scales >> 16)
        if LAYOUT.has_sub_scales:
            scale *= (sub_scales & 255).to(tl.float32)
            offset *= (sub_scales >> 8 & 255).to(tl.float32)
    else:
        scale = _low_half(scales >> ((groups >> 3 if LAYOUT.has_sub_scales else groups) & 1) * 16)
        if LAYOUT.has_sub_scales:
            scale *= (sub_scales >> 8 * HALF).to(tl.int8).to(tl.float32)
        offset = scale * LAYOUT.zero_point
    return quads, scale, offset


@triton.jit
def subnormal_code(quads: tl.tensor, BYTE: tl.constexpr) -> tl.tensor:
    """The code in one byte of each quad, times 2^(code_shift - 149)."""
    bits = quads >> 8 & 255 << 16 if BYTE == 3 else quads & 255 << 8 * BYTE
    return bits.to(tl.float32, bitcast=True)


@triton.constexpr_function
def code_shift(index: int, bits: int) -> int:
    """The bit at which `subnormal_code` leaves a group's code number `index`. Upper nibbles are not moved down."""
    return 8 * min(index % 4, 2) + 4 * (bits == 4 and index >= 16)


@triton.jit
def _half_values(tile: tl.tuple, groups: tl.tensor, HALF: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    quads, scale, offset = decode_half(tile, groups, HALF, LAYOUT)
    scale, offset = scale[:, None], offset[:, None] * 2.0**-SCALED_DOWN
    values: tl.tuple = ()
    for byte in tl.static_range(4):
        factor = scale * 2.0 ** (149 - SCALED_DOWN - code_shift(16 * HALF + byte, LAYOUT.bits))
        values += (subnormal_code(quads, byte) * factor - offset,)
    return tl.join(tl.join(values[0], values[2]), tl.join(values[1], values[3]))


@triton.jit
def load_values(rows: tl.tensor, groups: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """A tile's exact weights times 2^-SCALED_DOWN, `(groups, 32)` in float32."""
    tile = load_tile(rows, groups, LAYOUT)
    halves = tl.join(_half_values(tile, groups, 0, LAYOUT), _half_values(tile, groups, 1, LAYOUT))
    return tl.reshape(tl.permute(halves, (0, 4, 1, 2, 3)), (groups.shape[0], 32))
