"""Device functions that decode the layout of `formats.py`, for every Triton kernel and format.

A tile is a flat list of groups, each given by its row and its number there. A thread holds whole groups, so a group's
scales are read once, and its low bits in 16-byte loads. Triton gives a flat list to threads in order, whereas its
versions lay out two axes differently. A weight is `scale * code - offset`, with a scale and offset for each half group.

Converting an integer to a float is slow. But the bits of any integer n below 2^24, read as a float32, are the subnormal
n * 2^-149, so a code is masked where it lies and used as it is. A narrow float's bits go where float32 has its own,
which keeps its subnormals. A table or a codebook gives bytes, which are then integers too.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from tilewright.quant.codebooks import codebook_on
from tilewright.quant.formats import GROUP, Entries, Format, Lattice
from tilewright.runtime.fast_path import every_time
from tilewright.runtime.torch import torch_device
from tilewright.runtime.triton.numerics import runs_ptx

# A scale may be nearly 2^23, so it can absorb only part of the 2^149. Decoded values are this many powers of 2 low.
SCALED_DOWN = tl.constexpr(45)


@dataclass(frozen=True)
class Layout:
    """A format at one width, as a kernel's constant."""

    groups: int
    kind: str
    bits: int  # of a code, as `decode_half` gives it
    zero_point: int
    has_min: bool
    has_sub_scales: bool
    has_zero_points: bool
    halves_differ: bool
    table: str  # its 16 bytes, in hexadecimal
    lattice: Lattice | None
    sub_entries: Entries
    scale_entries: Entries
    high: int
    extras: int
    sub_scales: int
    scales: int
    row_words: int

    @property
    def is_dense(self) -> bool:
        return self.bits > 8

    @property
    def has_integer_codes(self) -> bool:
        return self.kind in ("integer", "table", "lattice")


def layout_of(format: Format, width: int) -> Layout:
    element = format.element
    return Layout(
        width // GROUP, element.kind, 8 if element.table or element.lattice else element.bits, element.zero_point,
        format.has_min, format.has_sub_scales, format.zero_points is not None, format.halves_differ,
        element.table_bytes.hex(), element.lattice,
        format.entries(format.sub_scale or format.zero_points), format.entries(format.scale), *format.planes(width),
    )  # fmt: skip


def codebook_for(words: torch.Tensor, format: Format) -> torch.Tensor | None:
    """A kernel's `codebook` argument."""
    return every_time(codebook_on, torch_device(words.device), format.name) if format.element.lattice else None


@triton.jit
def _load_words(starts: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return tl.load(starts[:, None] + tl.arange(0, COUNT)[None, :])


@triton.constexpr_function
def _log2(number: int) -> int:
    return number.bit_length() - 1


@triton.jit
def _load_entry(plane: tl.tensor, groups: tl.tensor, BITS: tl.constexpr, SHIFT: tl.constexpr) -> tl.tensor:
    """The word that holds each group's entry."""
    return tl.load(plane + (groups >> SHIFT + _log2(32 // BITS)))


@triton.jit
def _entry(words: tl.tensor, groups: tl.tensor, BITS: tl.constexpr, SHIFT: tl.constexpr) -> tl.tensor:
    """Each group's entry, at the bottom of its word."""
    return words if BITS == 32 else words >> (groups >> SHIFT & 32 // BITS - 1) * BITS


@triton.jit
def load_tile(rows: tl.tensor, groups: tl.tensor, LAYOUT: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The words of a tile, from a pointer to each group's row. Groups past a row's end repeat its last one."""
    # This also hides that the groups are adjacent, so that Triton does not give a thread several groups' scales.
    groups = tl.minimum(groups, LAYOUT.groups - 1)
    if LAYOUT.is_dense:
        # They would take too many registers to load ahead.
        tile: tl.tuple = (rows + groups * LAYOUT.bits,)
    else:
        SCALE: tl.constexpr = LAYOUT.scale_entries
        SUB: tl.constexpr = LAYOUT.sub_entries
        WORDS: tl.constexpr = LAYOUT.high // LAYOUT.groups
        low = tl.load(rows + groups) if WORDS == 1 else _load_words(rows + groups * WORDS, min(WORDS, 4))
        scales = _load_entry(rows + LAYOUT.scales, groups, SCALE.bits, SCALE.shift)
        # A plane that the format lacks is never looked at.
        high, sub_scales, extras = scales, scales, scales
        if LAYOUT.kind == "lattice":
            if LAYOUT.lattice.sign_bits > 0:
                high = tl.load(rows + LAYOUT.high + groups)
            if LAYOUT.lattice.extra_bits > 0:
                extras = _load_entry(rows + LAYOUT.extras, groups, LAYOUT.lattice.extra_bits, 0)
        elif WORDS == 8:
            high = _load_words(rows + groups * 8 + 4, 4)
        elif LAYOUT.bits == 3:
            high = tl.load(rows + LAYOUT.high + groups)
        elif LAYOUT.bits == 5 or LAYOUT.bits == 6:
            high = _load_words(rows + LAYOUT.high + groups * (LAYOUT.bits - 4), LAYOUT.bits - 4)
        if SUB.bits > 0:
            sub_scales = _load_entry(rows + LAYOUT.sub_scales, groups, SUB.bits, SUB.shift)
        tile = low, high, sub_scales, scales, extras
    return tile


@triton.jit
def _number(entry: tl.tensor, INDEX: tl.constexpr, ENTRIES: tl.constexpr) -> tl.tensor:
    """One of an entry's numbers, in float32."""
    DTYPE: tl.constexpr = ENTRIES.dtype
    bits = entry >> INDEX * ENTRIES.dtype_bits
    if DTYPE == "float16":
        value = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif DTYPE == "bfloat16" or DTYPE == "float32":
        value = (bits << 32 - ENTRIES.dtype_bits).to(tl.float32, bitcast=True)
    elif DTYPE == "e8m0":
        value = tl.maximum((bits & 255) << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif DTYPE == "e4m3":
        value = _e4m3(bits << 24) * 2.0**120
    elif DTYPE == "int8":
        value = bits.to(tl.int8).to(tl.float32)
    elif DTYPE == "odd4":
        value = (bits << 1 & 30 | 1).to(tl.float32)
    else:
        value = (bits & (1 << ENTRIES.dtype_bits) - 1).to(tl.float32)
    return value


@triton.jit
def _e4m3(words: tl.tensor) -> tl.tensor:
    """The top byte's value, times 2^-120."""
    return (words >> 4 & -0x78100000).to(tl.float32, bitcast=True)


@triton.jit
def _as_quads(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.join(tl.join(a, c), tl.join(b, d)), (a.shape[0], 4))


@triton.constexpr_function
def _table_word(table: str, index: int) -> int:
    return int.from_bytes(bytes.fromhex(table)[4 * index : 4 * index + 4], "little", signed=True)


@triton.constexpr_function
def lookup_ptx(table: str) -> str:
    """A selector's top bit gives the sign of a byte, so each half of the sizes gives 0 for the other's codes."""
    sizes = bytes(abs(byte - 128) for byte in bytes.fromhex(table))
    a, b, c, d = (int.from_bytes(sizes[at : at + 4], "little") for at in (0, 4, 8, 12))
    # ptxas would copy a constant operand into a register for each permute, so it must not know that `one` is 1.
    return f"""{{
    .reg .b32 one, first, down, up;
    mov.u32 one, %lanemask_eq;
    popc.b32 one, one;
    mul.lo.u32 first, one, {a};
    prmt.b32 down, first, {b}, $1;
    mul.lo.u32 first, one, {c};
    xor.b32 up, $1, 0x8888;
    prmt.b32 up, first, {d}, up;
    sub.s32 up, up, down;
    add.s32 $0, up, 0x80808080;
    }}"""


@triton.jit
def _look_up(nibbles: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """The table's byte for each of the four lowest nibbles."""
    TABLE: tl.constexpr = LAYOUT.table
    if runs_ptx():
        quads = tl.inline_asm_elementwise(lookup_ptx(TABLE), "=r,r", [nibbles], tl.int32, is_pure=True, pack=1)
    else:
        quads = tl.zeros_like(nibbles)
        for byte in tl.static_range(4):
            code = nibbles >> 4 * byte
            lower = tl.where(code & 4 == 0, _table_word(TABLE, 0), _table_word(TABLE, 1))
            upper = tl.where(code & 4 == 0, _table_word(TABLE, 2), _table_word(TABLE, 3))
            quads |= (tl.where(code & 8 == 0, lower, upper).to(tl.int32) >> (code & 3) * 8 & 255) << 8 * byte
    return quads


@triton.jit
def _lattice_half(
    tile: tl.tuple, groups: tl.tensor, codebook: tl.tensor, HALF: tl.constexpr, LAYOUT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The quads, and what multiplies the scale."""
    low, signs, _, _, extras = tile
    LATTICE: tl.constexpr = LAYOUT.lattice
    POINTS: tl.constexpr = 32 // LATTICE.size
    if LATTICE.sign_bits == 7:
        extras, signs = signs >> 28, signs & 0x0FFFFFFF
        parity = signs ^ signs << 16
        parity ^= parity << 8
        signs |= (parity ^ parity << 4) & -0x10000000
    else:
        extras = _entry(extras, groups, LATTICE.extra_bits, 0)
    rest = extras >> POINTS * LATTICE.top_bits
    indices = low >> 16 * HALF if LATTICE.size == 8 else tl.split(low)[HALF]
    words: tl.tuple = ()
    for point in tl.static_range(POINTS // 2):
        top = extras >> (HALF * POINTS // 2 + point) * LATTICE.top_bits & (1 << LATTICE.top_bits) - 1
        index = indices >> 8 * point & 255 | (top | rest & 8 if LATTICE.shares_top else top) << 8
        if LATTICE.size == 8:
            both = tl.load(codebook.to(tl.pointer_type(tl.int64)) + index)
            words += (both.to(tl.int32), (both >> 32).to(tl.int32))
        else:
            words += (tl.load(codebook + index),)
    quads: tl.tuple = ()
    for quad in tl.static_range(4):
        word = words[quad]
        if LATTICE.sign_bits > 0:
            # This takes zero point + n to zero point - n.
            negated = signs >> 2 * HALF + quad // 2 + 4 * (quad % 2) & 0x01010101
            word = (word ^ negated * (2 * LAYOUT.zero_point - 1)) + negated
        quads += (word,)
    sub_scale = rest & (7 if LATTICE.shares_top else 15 if LATTICE.holds_sub_scale else 0)
    return _as_quads(quads[0], quads[1], quads[2], quads[3]), (2 * sub_scale + 1).to(tl.float32) * LATTICE.unit


@triton.jit
def _half_quads(tile: tl.tuple, HALF: tl.constexpr, LAYOUT: tl.constexpr, IN_PLACE: tl.constexpr) -> tl.tensor:
    low, high, quad = tile[0], tile[1], tl.arange(0, 4)[None, :]
    if LAYOUT.kind == "table":
        quads = _look_up(low >> 16 * HALF, LAYOUT)
    elif LAYOUT.bits == 8:
        quads = high if HALF else low
    elif LAYOUT.bits == 4:
        quads = low & (-0x0F0F0F10 if HALF else 0x0F0F0F0F)
    elif LAYOUT.bits == 2:
        word, THREES = tl.split(low)[HALF], 0x03030303
        if IN_PLACE:
            quads = _as_quads(word & THREES, word & 0x0C0C0C0C, word & 0x30303030, word & -0x3F3F3F40)
        else:
            quads = _as_quads(word, word >> 2, word >> 4, word >> 6) & THREES
    elif LAYOUT.bits == 3:
        word, SEVENS = tl.split(low)[HALF], 0x07070707
        second = word & 0x38383838 if IN_PLACE else word >> 3 & SEVENS
        last = word >> 6 & 0x03030303 | high >> 4 + HALF & 0x04040404
        quads = _as_quads(word & SEVENS, second, high >> 3 * HALF & SEVENS, last)
    else:
        quads = (low >> 4 * HALF) & 0x0F0F0F0F
    if LAYOUT.bits == 5:
        quads |= (high >> 4 * HALF << 4 - quad) & 0x10101010
    if LAYOUT.bits == 6:
        tops = tl.split(high)[HALF][:, None]
        quads |= tl.where(quad < 3, tops << tl.maximum(4 - 2 * quad, 0), tops >> 2) & 0x30303030
    return quads


@triton.jit
def half_scales(
    sub_scales: tl.tensor, scales: tl.tensor, groups: tl.tensor, HALF: tl.constexpr, LAYOUT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The scale, and the min or else the zero point, from the words that hold them. Gluon calls this too."""
    SCALE: tl.constexpr = LAYOUT.scale_entries
    SUB: tl.constexpr = LAYOUT.sub_entries
    scales = _entry(scales, groups, SCALE.bits, SCALE.shift)
    scale = _number(scales, 0, SCALE)
    shift = _number(scales, 1, SCALE) if LAYOUT.has_min else (0 * groups + LAYOUT.zero_point).to(tl.float32)
    if LAYOUT.has_zero_points:
        shift = _number(_entry(sub_scales, groups, SUB.bits, SUB.shift), 0, SUB)
    if LAYOUT.has_sub_scales:
        sub_scales = _entry(sub_scales, groups, SUB.bits, SUB.shift)
        FIRST: tl.constexpr = HALF * LAYOUT.halves_differ * (1 + LAYOUT.has_min)
        scale *= _number(sub_scales, FIRST, SUB)
        if LAYOUT.has_min:
            shift *= _number(sub_scales, FIRST + 1, SUB)
    return scale, shift


@triton.jit
def half_factors(
    tile: tl.tuple,
    groups: tl.tensor,
    HALF: tl.constexpr,
    LAYOUT: tl.constexpr,
    codebook: tl.tensor,
    IN_PLACE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """As `decode_half`, but with the min, or else the zero point, for the offset."""
    groups = tl.minimum(groups, LAYOUT.groups - 1)
    scale, shift = half_scales(tile[2], tile[3], groups, HALF, LAYOUT)
    if LAYOUT.kind == "lattice":
        quads, factor = _lattice_half(tile, groups, codebook, HALF, LAYOUT)
        scale *= factor
    else:
        quads = _half_quads(tile, HALF, LAYOUT, IN_PLACE)
    return quads, scale, shift


@triton.jit
def decode_half(
    tile: tl.tuple,
    groups: tl.tensor,
    HALF: tl.constexpr,
    LAYOUT: tl.constexpr,
    codebook: tl.tensor = None,
    IN_PLACE: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One half of each group: its four quads, with a code in each byte, then its scale and its offset."""
    quads, scale, shift = half_factors(tile, groups, HALF, LAYOUT, codebook, IN_PLACE)
    return quads, scale, shift if LAYOUT.has_min else scale * shift


@triton.jit
def subnormal_code(quads: tl.tensor, HALF: tl.constexpr, BYTE: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    """The element in one byte of each quad, times 2^(element_shift - 149)."""
    if LAYOUT.kind == "e4m3":
        value = _e4m3(quads << 24 - 8 * BYTE)
    elif LAYOUT.kind == "e2m1":
        # The multiply makes two copies of a nibble: one with its sign at bit 31, and one with the rest at bit 22.
        pair = quads >> 8 * (BYTE % 2) & 0x000F000F << 4 * HALF
        value = (pair * (0x10400000 >> 4 * HALF + 16 * (BYTE // 2)) & -0x7E400000).to(tl.float32, bitcast=True)
    elif LAYOUT.kind == "table" and BYTE % 3 == 0 and runs_ptx():
        # The lookups keep the integer pipe full, and a dot product takes the FMA pipe.
        CODE: tl.constexpr = "dp4a.u32.u32 $0, $1, " + ("0x1000000, 0;" if BYTE else "1, 0;")
        value = tl.inline_asm_elementwise(CODE, "=r,r", [quads], tl.float32, is_pure=True, pack=1)
    elif LAYOUT.bits == 8 and BYTE == 3:
        value = (quads.to(tl.uint32, bitcast=True) >> 24).to(tl.float32, bitcast=True)
    else:
        bits = quads >> 8 & 255 << 16 if BYTE == 3 else quads & 255 << 8 * BYTE
        value = bits.to(tl.float32, bitcast=True)
    return value


@triton.constexpr_function
def code_shift(index: int, bits: int) -> int:
    """The bit at which `subnormal_code` leaves a group's integer number `index`. Upper nibbles are not moved down."""
    return (0, 8, 16, 0 if bits == 8 else 16)[index % 4] + 4 * (bits == 4 and index >= 16)


@triton.constexpr_function
def element_shift(index: int, layout: Layout, in_place: bool) -> int:
    """As `code_shift`, for any element. `in_place` leaves codes of 2 and 3 bits where they lie in their bytes, too."""
    if not layout.has_integer_codes:
        return {"e2m1": 149 - 126, "e4m3": 149 - 120}.get(layout.kind, 149)
    quad = index // 4 % 4
    return code_shift(index, layout.bits) + in_place * {2: 2 * quad, 3: 3 * (quad == 1)}.get(layout.bits, 0)


@triton.jit
def load_dense(tile: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    """Some of each group's values, in float32."""
    DTYPE: tl.constexpr = tl.float32 if LAYOUT.bits == 32 else tl.float16 if LAYOUT.kind == "float16" else tl.bfloat16
    return _load_words(tile[0].to(tl.pointer_type(DTYPE)) + FIRST, COUNT).to(tl.float32)


@triton.jit
def half_values(
    tile: tl.tuple,
    groups: tl.tensor,
    HALF: tl.constexpr,
    LAYOUT: tl.constexpr,
    codebook: tl.tensor = None,
    EXACT: tl.constexpr = False,
) -> tl.tensor:
    """`(groups, 4, 2, 2)`: the values times 2^-SCALED_DOWN, or if EXACT, the values."""
    UNIT: tl.constexpr = 1.0 if EXACT else 2.0**-SCALED_DOWN
    if LAYOUT.is_dense:
        result = tl.reshape(load_dense(tile, 16 * HALF, 16, LAYOUT), (groups.shape[0], 4, 2, 2)) * UNIT
    else:
        quads, scale, shift = half_factors(tile, groups, HALF, LAYOUT, codebook, False)
        scale, shift = scale[:, None], shift[:, None]
        values: tl.tuple = ()
        for byte in tl.static_range(4):
            code = subnormal_code(quads, HALF, byte, LAYOUT)
            up = 2.0 ** (149 - SCALED_DOWN - element_shift(16 * HALF + byte, LAYOUT, False))
            if EXACT and LAYOUT.scale_entries.dtype != "float16":
                # The scale may have any size, and a product with it is rounded.
                value = (code * up * 2.0**SCALED_DOWN - shift) * scale
            else:
                value = code * (scale * up)
                if LAYOUT.has_integer_codes:
                    value -= (shift if LAYOUT.has_min else scale * shift) * 2.0**-SCALED_DOWN
                value *= UNIT * 2.0**SCALED_DOWN
            values += (value,)
        result = tl.join(tl.join(values[0], values[2]), tl.join(values[1], values[3]))
    return result


@triton.jit
def load_values(
    rows: tl.tensor, groups: tl.tensor, LAYOUT: tl.constexpr, codebook: tl.tensor = None, EXACT: tl.constexpr = False
) -> tl.tensor:
    """A tile's weights times 2^-SCALED_DOWN, or if EXACT, the weights: `(groups, 32)` in float32."""
    tile = load_tile(rows, groups, LAYOUT)
    first = half_values(tile, groups, 0, LAYOUT, codebook, EXACT)
    halves = tl.join(first, half_values(tile, groups, 1, LAYOUT, codebook, EXACT))
    return tl.reshape(tl.permute(halves, (0, 4, 1, 2, 3)), (groups.shape[0], 32))
