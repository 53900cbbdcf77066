"""The quantised formats, and the one layout in which devices hold them all.

A weight is `scale * sub_scale * (element(code) - zero_point) - min * sub_min`. A format is an `Element`, which says
what a code stands for, and a `Scale` for each other factor that it has, which says how many weights share one.

Codes come in groups of 32. Quad t of a group is its codes 4t to 4t + 3, and lies across the 4 bytes of a word.
A row is int32 words, in planes:

  low, high   each group's words of codes, as `pieces` says. A table's codes are 4 words: quad i is the four nibbles of
              word i's low half, and quad 4 + i of its high half. Dense values lie in order. `Lattice` has its own
  extras      only for a `Lattice`
  sub_scales  each `sub_scale`, followed by its `sub_min` if there are mins; or else the zero points
  scales      each `scale`, followed by its `min` if there are mins

A row starts at a multiple of 4 words, as does each plane but a lattice's. A row holds all its factors, even one that is
shared by a whole tensor, so rows of any tensors of one format can be joined.

To add a format, describe it here, and if it is GGUF's, read its blocks in blocks.py. A new kind of element or dtype of
scale also goes in packing.py, triton/decode.py and shaders/*.wgsl.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.spec import ceil_div

GROUP = 32
ROW = 0  # as a block: a whole row, of any width

# "e8m0" is 2^(n - 127), and "odd4" is 2n + 1.
SCALE_BITS = {
    "float32": 32, "float16": 16, "bfloat16": 16, "e8m0": 8, "e4m3": 8, "uint8": 8, "int8": 8, "uint4": 4, "odd4": 4,
}  # fmt: skip


@dataclass(frozen=True)
class Lattice:
    """Each `size` weights are a point of a codebook, with signs.

    The low plane has the low byte of each point's index. The high plane has a word of signs a group: quad t's are bit
    t // 2 + 4 (t % 2) of each byte. A group's extra bits are `top_bits` more of each index, then perhaps its sub-scale.
    Where 8 weights have 7 signs, the last makes their parity even, and the extra bits take its place atop the word.
    """

    size: int
    sign_bits: int  # for 8 weights
    top_bits: int
    unit: float  # what 1 in the codebook stands for
    holds_sub_scale: bool = False  # an "odd4"
    shares_top: bool = False  # the sub-scale's fourth bit is instead the topmost of all the group's indices

    @property
    def extra_bits(self) -> int:
        """Of a group, in the plane of extras."""
        return 0 if self.sign_bits == 7 else GROUP // self.size * self.top_bits + 4 * self.holds_sub_scale


class Element(NamedTuple):
    """Tables and codebooks give a byte for each weight, which then counts as an integer."""

    kind: str  # "integer", "table", "lattice", "e2m1", "e4m3", or the dtype of dense values
    bits: int
    zero_point: int = 0
    table: tuple[int, ...] = ()  # eight from -127 to 0, then eight from 0 to 127
    lattice: Lattice | None = None

    @property
    def is_dense(self) -> bool:
        return self.bits > 8

    @property
    def table_bytes(self) -> bytes:
        return bytes(value + self.zero_point for value in self.table)

    @property
    def low_words(self) -> int:
        """Of a group."""
        return {3: 2, 5: 4, 6: 4}.get(self.bits, self.bits)

    @property
    def high_words(self) -> int:
        return int(self.lattice.sign_bits > 0) if self.lattice else self.bits - self.low_words

    def pieces(self, quad: int) -> tuple[tuple[int, int, int], ...]:
        """A quad's bits, lowest first: a word of the group, low then high; a bit of its bytes; and a count."""
        half, index = divmod(quad, 4)
        if self.bits == 3:
            last = (half, 6, 2), (2, 6 + half, 1)
            return (((half, 0, 3),), ((half, 3, 3),), ((2, 3 * half, 3),), last)[index]
        nibble = index, 4 * half, 4
        return {
            2: ((half, 2 * index, 2),),
            4: (nibble,),
            5: (nibble, (4, quad, 1)),
            6: (nibble, (4 + half, 2 * index, 2)),
            8: ((quad, 0, 8),),
        }[self.bits]


class Scale(NamedTuple):
    dtype: str
    block: int  # weights that share one: a power of two from 16, or ROW. A row's last block may be short

    def count(self, width: int) -> int:
        return ceil_div(width, self.block) if self.block else 1


class Planes(NamedTuple):
    """Where they start in a row, in words. `low` starts at 0."""

    high: int
    extras: int
    sub_scales: int
    scales: int
    row_words: int


@dataclass(frozen=True)
class Entries:
    """How a group finds its numbers in a plane: they are the `bits` bits of entry `group >> shift`."""

    dtype: str
    dtype_bits: int
    bits: int
    shift: int


class Format(NamedTuple):
    name: str
    element: Element
    scale: Scale | None
    sub_scale: Scale | None = None
    zero_points: Scale | None = None  # in place of the element's one; no format has sub-scales too
    has_min: bool = False
    block: int = GROUP  # which must divide the width
    file_bytes: int = 0  # of a block, in GGUF

    @property
    def guarded_by_identity(self) -> bool:
        """Spares the eager fast path a check of each field."""
        return True

    @property
    def bits(self) -> int:
        return self.element.bits

    @property
    def zero_point(self) -> int:
        return self.element.zero_point

    @property
    def has_sub_scales(self) -> bool:
        return self.sub_scale is not None

    @property
    def halves_differ(self) -> bool:
        """Whether the halves of a group have different factors."""
        return self.sub_scale is not None and self.sub_scale.block == GROUP // 2

    def entries(self, scale: Scale | None) -> Entries:
        if scale is None:
            return Entries("", 0, 0, 0)
        bits, by_half = SCALE_BITS[scale.dtype], scale.block == GROUP // 2
        shift = 24 if scale.block == ROW else max(scale.block // GROUP, 1).bit_length() - 1
        return Entries(scale.dtype, bits, bits * (1 + self.has_min) * (1 + by_half), shift)

    def planes(self, width: int) -> Planes:
        groups, lattice = width // GROUP, self.element.lattice
        bits = [32 * groups * self.element.low_words, 32 * groups * self.element.high_words]
        bits.append(groups * lattice.extra_bits if lattice else 0)
        for scale in (self.sub_scale or self.zero_points, self.scale):
            bits.append(scale.count(width) * SCALE_BITS[scale.dtype] * (1 + self.has_min) if scale else 0)
        # Padding would be a large share of a lattice's short rows.
        padding = 1 if lattice else 4
        *starts, end = itertools.accumulate(padding * ceil_div(each, 32 * padding) for each in bits)
        # fp8 rows feed tensor cores by TMA, which is slower where they straddle sectors of 32 bytes.
        alignment = 8 if self.element.kind == "e4m3" else 4
        return Planes(*starts, alignment * ceil_div(end, alignment))  # type: ignore[call-arg]


def _unsigned(bits: int) -> Element:
    return Element("integer", bits)


def _centred(bits: int) -> Element:
    return Element("integer", bits, zero_point=2 ** (bits - 1))


def _lattice(name: str, lattice: Lattice, sub_block: int | None, file_bytes: int) -> Format:
    # A power of two, just past the codebook's values. A larger one would cost a GEMV digits.
    zero_point = 16 if name in ("iq1_s", "iq1_m", "iq3_s") else 64
    element = Element("lattice", 8 // lattice.size, zero_point, lattice=lattice)
    sub_scale = Scale("odd4", sub_block) if sub_block else None
    return Format(name, element, _F16_BY_256, sub_scale, block=256, file_bytes=file_bytes)


def _super_blocks(name: str, element: Element, sub_scale: Scale, file_bytes: int) -> Format:
    has_min = element.zero_point == 0
    return Format(name, element, _F16_BY_256, sub_scale, has_min=has_min, block=256, file_bytes=file_bytes)


_F16_BY_32, _F16_BY_256 = Scale("float16", 32), Scale("float16", 256)
_E2M1, _E4M3 = Element("e2m1", 4), Element("e4m3", 8)
_IQ4 = Element("table", 4, 128, (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))

# GGUF's types.
FORMATS = {
    each.name: each
    for each in (
        Format("q8_0", _centred(8), _F16_BY_32, file_bytes=34),
        Format("q4_0", _centred(4), _F16_BY_32, file_bytes=18),
        Format("q5_0", _centred(5), _F16_BY_32, file_bytes=22),
        Format("q5_1", _unsigned(5), _F16_BY_32, has_min=True, file_bytes=24),
        _super_blocks("q4_k", _unsigned(4), Scale("uint8", 32), 144),
        _super_blocks("q5_k", _unsigned(5), Scale("uint8", 32), 176),
        _super_blocks("q6_k", _centred(6), Scale("int8", 16), 210),
        Format("q4_1", _unsigned(4), _F16_BY_32, has_min=True, file_bytes=20),
        _super_blocks("q2_k", _unsigned(2), Scale("uint4", 16), 84),
        _super_blocks("q3_k", _centred(3), Scale("int8", 16), 110),
        Format("iq4_nl", _IQ4, _F16_BY_32, file_bytes=18),
        _super_blocks("iq4_xs", _IQ4, Scale("int8", 32), 136),
        Format("mxfp4", _E2M1, Scale("e8m0", 32), file_bytes=17),
        Format("nvfp4", _E2M1, Scale("float32", ROW), Scale("e4m3", 16), block=64, file_bytes=36),
        _lattice("iq1_s", Lattice(8, 0, 3, 1 / 8, holds_sub_scale=True, shares_top=True), None, 50),
        _lattice("iq1_m", Lattice(8, 0, 4, 1 / 8), 16, 56),
        _lattice("iq2_xxs", Lattice(8, 7, 0, 1 / 8, holds_sub_scale=True), None, 66),
        _lattice("iq2_xs", Lattice(8, 7, 1, 1 / 8), 16, 74),
        _lattice("iq2_s", Lattice(8, 8, 2, 1 / 8), 16, 82),
        _lattice("iq3_xxs", Lattice(4, 7, 0, 1 / 4, holds_sub_scale=True), None, 98),
        _lattice("iq3_s", Lattice(4, 8, 1, 1), 32, 110),
    )
}


def _integer_format(bits: int, block: int, scale: tuple[str, str], has_zero_points: bool) -> Format:
    name = f"int{bits}_{f'g{block}' if block else 'row'}_{scale[0]}{'_zp' * has_zero_points}"
    zero_points = Scale("uint8", block) if has_zero_points else None
    return Format(name, (_unsigned if zero_points else _centred)(bits), Scale(scale[1], block), None, zero_points)


_FLOATS = {"f16": "float16", "bf16": "bfloat16", "f32": "float32"}
ALL_FORMATS = FORMATS | {
    each.name: each
    for each in (
        Format("fp8", _E4M3, Scale("float32", ROW)),
        Format("fp8_g128", _E4M3, Scale("float32", 128)),
        *itertools.starmap(
            _integer_format, itertools.product((4, 8), (32, 64, 128, ROW), _FLOATS.items(), (False, True))
        ),
        # For dense rows that are joined with packed ones.
        *(Format(dtype, Element(dtype, SCALE_BITS[dtype]), None) for dtype in _FLOATS.values()),
    )
}
