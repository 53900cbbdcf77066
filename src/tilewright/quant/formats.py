"""The quantised formats, and the one layout in which devices hold them all.

A weight is `scale * step * (code - zero) - floor * floor_step`. Codes are unsigned, and come in groups of 32. A block
of one or eight groups shares a float16 `scale` and `floor`; in a block of eight, each group has two bytes of steps.

A row is int32 words, in four planes. Quad t of a group is its codes 4t to 4t + 3, and lies across a word's 4 bytes.

  low     4 words a group: word i has the low 4 bits of quad i, and above them those of quad 4 + i. With 8 bits,
          8 words, a quad each
  high    with 5 bits, a word a group: quad t's fifth bits are bit t of each byte. With 6 bits, 2 words: quad t's
          top two are bits 2 (t % 4) and up, of word t // 4
  steps   half a word a group: `step` then `floor_step`, or with no floor, a signed `step` for each half of the group
  scales  a word a block, `scale` then `floor`; or with no floor, half a word

Each plane starts at a multiple of 4 words, as does the next row.
"""

from typing import NamedTuple

from tilewright.spec import ceil_div

GROUP = 32


class Planes(NamedTuple):
    """Where they start in a row, in words. `low` starts at 0."""

    high: int
    steps: int
    scales: int
    row_words: int


class Format(NamedTuple):
    name: str
    bits: int
    block: int
    zero: int
    has_floor: bool
    file_bytes: int  # of a block, in GGUF

    @property
    def has_steps(self) -> bool:
        return self.block > GROUP

    def planes(self, width: int) -> Planes:
        groups, low_bits = width // GROUP, 8 if self.bits == 8 else 4
        high = groups * low_bits
        steps = high + _whole_quads(4 * groups * (self.bits - low_bits))
        scales = steps + _whole_quads(2 * groups * self.has_steps)
        return Planes(high, steps, scales, scales + _whole_quads(width // self.block * (2 + 2 * self.has_floor)))


def _whole_quads(byte_count: int) -> int:
    return 4 * ceil_div(byte_count, 16)


FORMATS = {
    each.name: each
    for each in (
        Format("q8_0", bits=8, block=32, zero=128, has_floor=False, file_bytes=34),
        Format("q4_0", bits=4, block=32, zero=8, has_floor=False, file_bytes=18),
        Format("q5_0", bits=5, block=32, zero=16, has_floor=False, file_bytes=22),
        Format("q5_1", bits=5, block=32, zero=0, has_floor=True, file_bytes=24),
        Format("q4_k", bits=4, block=256, zero=0, has_floor=True, file_bytes=144),
        Format("q5_k", bits=5, block=256, zero=0, has_floor=True, file_bytes=176),
        Format("q6_k", bits=6, block=256, zero=32, has_floor=False, file_bytes=210),
    )
}
