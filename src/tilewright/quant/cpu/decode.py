"""Reads any packed format on the CPU, as vector code in which each lane is a row.

All lanes have the same word of their rows. So a format's fields are at the same bits in each, a scale is one vector for
a whole group, and a sum needs no reduction across lanes.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tilewright.quant.codebooks import codebook
from tilewright.quant.formats import GROUP, SCALE_BITS, Format, Scale
from tilewright.runtime.cpu.simd import (
    Number,
    Value,
    View,
    call,
    constant,
    full,
    lanes,
    loop,
    reshaped,
    shuffle,
    table,
    target,
    where,
    widened,
)

_ONES = 0x01010101
# Twice each value of e2m1, plus 12.
_E2M1_BYTES = bytes(12 + sign * value for sign in (1, -1) for value in (0, 1, 2, 3, 4, 6, 8, 12))


class Layout(NamedTuple):
    """Kernels are compiled for one, which makes the planes' places constants."""

    format: Format
    width: int

    @property
    def row_words(self) -> int:
        return self.format.planes(self.width).row_words

    @property
    def has_byte_codes(self) -> bool:
        """Whether each weight is an integer byte, times a scale, less a min."""
        return self.format.element.kind in ("integer", "table", "lattice", "e2m1")

    @property
    def blocks(self) -> int:
        """How many runs of a group have factors of their own."""
        return 1 + self.format.halves_differ


class Factors(NamedTuple):
    """A weight is `scale * (code - zero_point) - min`."""

    scale: Value
    zero_point: Number
    min: Value | None


class Tile:
    """`words` is from `interleaving.tile_at`."""

    def __init__(self, words: View, layout: Layout) -> None:
        self._format, self._groups = layout.format, layout.width // GROUP
        self._planes, self._element = layout.format.planes(layout.width), layout.format.element
        self._words = reshaped(words, "int32", layout.row_words, lanes())

    def groups(self) -> Iterator[Value]:
        return loop(0, self._groups)

    def quads(self, group: Value) -> list[Value]:
        """Eight vectors, with a code in each byte."""
        element = self._element
        words = [self._word(group * element.low_words + at) for at in range(element.low_words)]
        words += [self._word(self._planes.high + group * element.high_words + at) for at in range(element.high_words)]
        if element.lattice:
            return self._lattice_quads(group, words)
        if element.table:
            return [_looked_up(element.table_bytes, _spread(word, half)) for half in (0, 1) for word in words]
        quads = []
        for quad in range(8):
            done, pieces = 0, []
            for word, bit, count in element.pieces(quad):
                moved = words[word] << done - bit if done > bit else words[word] >> bit - done
                pieces.append(moved & _ONES * (2**count - 1 << done) if count < 8 else moved)
                done += count
            quads.append(functools.reduce(operator.or_, pieces))
        return [_looked_up(_E2M1_BYTES, quad) for quad in quads] if element.kind == "e2m1" else quads

    def factors(self, group: Value) -> list[Factors]:
        """For each block of the group."""
        format, planes, lattice = self._format, self._planes, self._element.lattice
        assert format.scale is not None
        scale, *mins = self._numbers(planes.scales, format.scale, group)
        zero_point: Number = format.zero_point
        if format.zero_points:
            (zero_point,) = self._numbers(planes.sub_scales, format.zero_points, group)
        if self._element.kind == "e2m1":
            scale, zero_point = 0.5 * scale, 12
        if lattice:
            scale *= float(lattice.unit)
            if lattice.holds_sub_scale:
                code = self._extras(group) >> GROUP // lattice.size * lattice.top_bits
                scale *= _as_float(code & 7 if lattice.shares_top else code, "odd4")
        if not format.sub_scale:
            return [Factors(scale, zero_point, mins[0] if mins else None)]
        subs = self._numbers(planes.sub_scales, format.sub_scale, group)
        return [
            Factors(scale * subs[at], zero_point, mins[0] * subs[at + 1] if mins else None)
            for at in range(0, len(subs), 1 + format.has_min)
        ]

    def values(self, group: Value) -> Iterator[Value]:
        """The group's 32 weights, exactly as `packing.decode` gives them."""
        factors = self.factors(group)
        for index, quad in enumerate(self.quads(group)):
            scale, zero_point, least = factors[index * len(factors) // 8]
            for shift in range(0, 32, 8):
                code = _as_float(quad >> shift & 255, "e4m3" if self._element.kind == "e4m3" else "uint8")
                yield (code - zero_point) * scale if least is None else code * scale - least

    def _word(self, index: Value) -> Value:
        return self._words[index].load(0)

    def _field(self, plane: int, entry: Value, entry_bits: int) -> Callable[[int, int], Value]:
        """Reads so many bits, from so many into an entry of a plane."""

        def read(offset: int, bits: int) -> Value:
            bit = entry * entry_bits + offset
            word = self._word(plane + (bit >> 5)) >> (bit & 31)
            return word & 2**bits - 1 if bits < 32 else word

        return read

    def _numbers(self, plane: int, scale: Scale, group: Value) -> list[Value]:
        entries, bits = self._format.entries(scale), SCALE_BITS[scale.dtype]
        read = self._field(plane, group >> entries.shift, entries.bits)
        return [_as_float(read(offset, bits), scale.dtype) for offset in range(0, entries.bits, bits)]

    def _extras(self, group: Value) -> Value:
        lattice = self._element.lattice
        assert lattice is not None
        if lattice.extra_bits:
            return self._field(self._planes.extras, group, lattice.extra_bits)(0, lattice.extra_bits)
        return self._word(self._planes.high + group) >> 28

    def _lattice_quads(self, group: Value, words: list[Value]) -> list[Value]:
        lattice, extras = self._element.lattice, self._extras(group)
        assert lattice is not None
        points, book = GROUP // lattice.size, table(codebook(self._format.name).view(np.int32).ravel())
        quads = []
        for point in range(points):
            top = extras >> point * lattice.top_bits & 2**lattice.top_bits - 1
            if lattice.shares_top:
                top |= extras >> points * lattice.top_bits + 3 << lattice.top_bits
            index = words[point // 4] >> point % 4 * 8 & 255 | top << 8
            quads += [book.gather(index * (lattice.size // 4) + word) for word in range(lattice.size // 4)]
        if not lattice.sign_bits:
            return quads
        signs = words[-1]
        if lattice.sign_bits == 7:
            signs &= 0x0FFFFFFF
            signs |= functools.reduce(operator.xor, [signs >> shift for shift in range(0, 28, 4)]) << 28
        flips = [(signs >> quad // 2 + 4 * (quad % 2) & _ONES).bitcast("int8") != 0 for quad in range(8)]
        codes = [quad.bitcast("int8") for quad in quads]
        mirror = 2 * self._format.zero_point
        return [where(flip, mirror - code, code).bitcast("int32") for flip, code in zip(flips, codes, strict=True)]


def _as_float(code: Value, dtype: str) -> Value:
    match dtype:
        case "float32":
            return code.bitcast("float32")
        case "float16" | "bfloat16":
            return widened(code.to("int16"), dtype)
        case "e8m0":
            return where(code == 0, 1 << 22, code << 23).bitcast("float32")
        case "e4m3":
            return 256 * widened(((code & 127) << 7 | (code & 128) << 8).to("int16"), "float16")
        case "int8":
            code = (code << 24).signed_shift(24)
        case "odd4":
            code = 2 * code + 1
    return code.to("float32")


def _spread(word: Value, half: int) -> Value:
    """The four nibbles of one half of each word, a byte each."""
    even, odd = ((word >> shift & _ONES * 15).bitcast("int8") for shift in (0, 4))
    picks = [at + 2 * half + byte // 2 + byte % 2 * even.lanes for at in range(0, even.lanes, 4) for byte in range(4)]
    return shuffle(even, picks, odd).bitcast("int32")


def _looked_up(entries: bytes, nibbles: Value) -> Value:
    codes, features = nibbles.bitcast("int8"), target().features
    for feature, name in (
        ("avx512bw", "x86.avx512.pshuf.b.512"), ("avx2", "x86.avx2.pshuf.b"), ("neon", "aarch64.neon.tbl1.v16i8"),
    ):  # fmt: skip
        if feature in features:
            repeated = constant(list(entries) * (codes.lanes // 16), "int8")
            return Value(call(f"llvm.{name}", codes.llvm.type, repeated, codes)).bitcast("int32")
    choices = [full(entry, "int8", codes.lanes) for entry in entries]
    for bit in 1, 2, 4, 8:
        choices = [where(codes & bit != 0, b, a) for a, b in zip(choices[::2], choices[1::2], strict=True)]
    return choices[0].bitcast("int32")
