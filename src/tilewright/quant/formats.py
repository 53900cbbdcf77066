"""The quantised formats, and the one layout in which devices hold them all.

A weight is `scale * sub_scale * (code - zero_point) - min * sub_min`. Codes are unsigned, and come in groups of 32. A
block of one or eight groups shares a float16 `scale` and `min`. In a block of eight, which GGUF calls a super-block,
each group has two bytes of sub-scales.

A row is int32 words, in four planes. Quad t of a group is its codes 4t to 4t + 3, and lies across a word's 4 bytes.

  low         4 words a group: word i has the low 4 bits of quad i, and above them those of quad 4 + i. With 8 bits,
              8 words, a quad each
  high        with 5 bits, a word a group: quad t's fifth bits are bit t of each byte. With 6 bits, 2 words: quad t's
              top two are bits 2 (t % 4) and up, of word t // 4
  sub_scales  half a word a group: `sub_scale` then `sub_min`, or with no min, a signed `sub_scale` for each half group
  scales      a word a block, `scale` then `min`; or with no min, half a word

Each plane starts at a multiple of 4 words, as does the next row.

To add a format, describe it here, and read its file blocks in blocks.py. A new kind of code or scale also goes in
packing.py, triton/decode.py, shaders/matrix.wgsl and shaders/dot.wgsl. The cases named "every format" then cover it.
"""

from typing import NamedTuple

from tilewright.spec import ceil_div

GROUP = 32


class Planes(NamedTuple):
    """Where they start in a row, in words. `low` starts at 0."""

    high: int
    sub_scales: int
    scales: int
    row_words: int


class Format(NamedTuple):
    name: str
    bits: int
    block: int
    zero_point: int
    has_min: bool
    file_bytes: int  # of a block, in GGUF

    @property
    def has_sub_scales(self) -> bool:
        return self.block > GROUP

    def planes(self, width: int) -> Planes:
        groups, low_bits = width // GROUP, 8 if self.bits == 8 else 4
        high = groups * low_bits
        sub_scales = high + _padded_words(4 * groups * (self.bits - low_bits))
        scales = sub_scales + _padded_words(2 * groups * self.has_sub_scales)
        return Planes(high, sub_scales, scales, scales + _padded_words(width // self.block * (2 + 2 * self.has_min)))


def _padded_words(byte_count: int) -> int:
    return 4 * ceil_div(byte_count, 16)


FORMATS = {
    each.name: each
    for each in (
        Format("q8_0", bits=8, block=32, zero_point=128, has_min=False, file_bytes=34),
        Format("q4_0", bits=4, block=32, zero_point=8, has_min=False, file_bytes=18),
        Format("q5_0", bits=5, block=32, zero_point=16, has_min=False, file_bytes=22),
        Format("q5_1", bits=5, block=32, zero_point=0, has_min=True, file_bytes=24),
        Format("q4_k", bits=4, block=256, zero_point=0, has_min=True, file_bytes=144),
        Format("q5_k", bits=5, block=256, zero_point=0, has_min=True, file_bytes=176),
        Format("q6_k", bits=6, block=256, zero_point=32, has_min=False, file_bytes=210),
    )
}
