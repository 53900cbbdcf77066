"""Reads the rows of `formats.py`, for every kernel and format.

A tile is a flat list of groups, each given by its row and its number there. A thread holds whole groups, so a group's
scales are read once, and its low bits in 16-byte loads. Triton deals a flat list to threads in order, whereas its
versions deal two axes differently. A weight is `slope * code - offset`, with a slope and offset for each half group.

Converting an integer to a float is slow. But the bits of any integer n below 2^24, read as a float32, are exactly
n * 2^-149, so a code is masked where it lies and used as it is.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from tilewright.quant.formats import GROUP, Format

# A slope may be nearly 2^23, so it has room for only the rest of the 2^149.
LOWERED = tl.constexpr(45)


@dataclass(frozen=True)
class Layout:
    """A format at one width, as a kernel's constant."""

    groups: int
    bits: int
    zero: int
    has_floor: bool
    has_steps: bool
    high: int
    steps: int
    scales: int
    row_words: int


def layout_of(format: Format, width: int) -> Layout:
    return Layout(width // GROUP, format.bits, format.zero, format.has_floor, format.has_steps, *format.planes(width))


@triton.jit
def _load_words(starts: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return tl.load(starts[:, None] + tl.arange(0, COUNT)[None, :])


@triton.jit
def load_tile(rows: tl.tensor, groups: tl.tensor, LAYOUT: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The words of a tile, from a pointer to each group's row. Groups past a row's end repeat its last one."""
    # This also hides that the groups are adjacent, so that Triton does not give a thread several groups' scales.
    groups = tl.minimum(groups, LAYOUT.groups - 1)
    low = _load_words(rows + groups * (8 if LAYOUT.bits == 8 else 4), 4)
    blocks = groups >> 3 if LAYOUT.has_steps else groups
    scales = tl.load(rows + LAYOUT.scales + (blocks if LAYOUT.has_floor else blocks >> 1))
    # A plane that the format lacks is never looked at.
    high, steps = scales, scales
    if LAYOUT.bits == 8:
        high = _load_words(rows + groups * 8 + 4, 4)
    elif LAYOUT.bits > 4:
        high = _load_words(rows + LAYOUT.high + groups * (LAYOUT.bits - 4), LAYOUT.bits - 4)
    if LAYOUT.has_steps:
        steps = tl.load(rows + LAYOUT.steps + (groups >> 1))
    return low, high, steps, scales


@triton.jit
def _low_half(words: tl.tensor) -> tl.tensor:
    return words.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def decode_half(
    tile: tl.tuple, groups: tl.tensor, HALF: tl.constexpr, LAYOUT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One half of each group: its four quads, with a code in each byte, then its slope and its offset."""
    low, high, steps, scales = tile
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

    steps >>= (groups & 1) * 16
    if LAYOUT.has_floor:
        slope, offset = _low_half(scales), _low_half(scales >> 16)
        if LAYOUT.has_steps:
            slope *= (steps & 255).to(tl.float32)
            offset *= (steps >> 8 & 255).to(tl.float32)
    else:
        slope = _low_half(scales >> ((groups >> 3 if LAYOUT.has_steps else groups) & 1) * 16)
        if LAYOUT.has_steps:
            slope *= (steps >> 8 * HALF).to(tl.int8).to(tl.float32)
        offset = slope * LAYOUT.zero
    return quads, slope, offset


@triton.jit
def tiny_code(quads: tl.tensor, BYTE: tl.constexpr) -> tl.tensor:
    """The code in one byte of each quad, times 2^(place - 149)."""
    bits = quads >> 8 & 255 << 16 if BYTE == 3 else quads & 255 << 8 * BYTE
    return bits.to(tl.float32, bitcast=True)


@triton.constexpr_function
def place(index: int, bits: int) -> int:
    """The bit at which `tiny_code` leaves a group's code number `index`. Upper nibbles are not moved down."""
    return 8 * min(index % 4, 2) + 4 * (bits == 4 and index >= 16)


@triton.jit
def _half_values(tile: tl.tuple, groups: tl.tensor, HALF: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    quads, slope, offset = decode_half(tile, groups, HALF, LAYOUT)
    slope, offset = slope[:, None], offset[:, None] * 2.0**-LOWERED
    values: tl.tuple = ()
    for byte in tl.static_range(4):
        raised = slope * 2.0 ** (149 - LOWERED - place(16 * HALF + byte, LAYOUT.bits))
        values += (tiny_code(quads, byte) * raised - offset,)
    return tl.join(tl.join(values[0], values[2]), tl.join(values[1], values[3]))


@triton.jit
def load_values(rows: tl.tensor, groups: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """A tile's exact weights times 2^-LOWERED, `(groups, 32)` in float32."""
    tile = load_tile(rows, groups, LAYOUT)
    halves = tl.join(_half_values(tile, groups, 0, LAYOUT), _half_values(tile, groups, 1, LAYOUT))
    return tl.reshape(tl.permute(halves, (0, 4, 1, 2, 3)), (groups.shape[0], 32))
