"""Normalises a matmul's activations, and lays them out as the 32-bit words that its dot products take.

Their `dot_dtype` is one of three: "float32"; "bfloat16", two to a word; and "int8", four to a word.
"""

import numpy as np

from tilewright.ops.norm.contract import Norm
from tilewright.ops.norm.cpu import normalize_in_place
from tilewright.quant.formats import GROUP
from tilewright.runtime.cpu.arrays import operand
from tilewright.runtime.cpu.kernel import kernel
from tilewright.runtime.cpu.maths import convert, fill, larger, nearest, reduced
from tilewright.runtime.cpu.recording import empty
from tilewright.runtime.cpu.simd import Value, View, full, loop, reshaped, shuffle, simd
from tilewright.spec import ceil_div

# A group of "int8" has eight words of codes, then four floats: their scale, and the sums of the rounded values of the
# whole group and of each half, which a weight's min multiplies.
SCALE, SUMS, GROUP_WORDS = 8, {1: (9,), 2: (10, 11)}, 12
_WORDS_OF_A_GROUP = {"float32": GROUP, "bfloat16": GROUP // 2, "int8": GROUP_WORDS}


@simd
def segment_of(segments: View | None, index: Value, y: View) -> tuple[Value, ...]:
    """An expert, and the start and end of its rows of `y`. With no segments, one matrix has them all."""
    found = (0, 0, y.shape[0]) if segments is None else (segments[index, at] for at in range(3))
    return tuple(full(each, "int64") for each in found)


@simd
def _lay_out(values: View, words: View, dot_dtype: str) -> None:
    if dot_dtype != "int8":
        convert(values, reshaped(words, dot_dtype, values.shape[0]))
        return
    for group in loop(0, values.shape[0] // GROUP):
        x, own = values.load(group * GROUP, width=GROUP), words[group * GROUP_WORDS :]
        # As integers, so that NaN is the largest, and spoils the results as it should.
        largest = larger(reduced(abs(x).bitcast("int32"), larger), 8 << 23).bitcast("float32")
        codes, scale = nearest(x * (127 / largest)), largest / 127
        reshaped(own, "int8", GROUP).store(0, codes)
        low, high = (reduced(shuffle(codes, range(at, at + GROUP // 2))) for at in (0, GROUP // 2))
        for at, value in enumerate((1, low + high, low, high)):
            own[SCALE + at] = scale * value


@kernel
def _prepare(
    first: int, last: int, scratch: View, x: View, words: View, dot_dtype: str, is_normed: bool, gain: View | None,
    eps: float, weight_offset: float,
) -> None:  # fmt: skip
    values = scratch[: (x.shape[1] + GROUP - 1) // GROUP * GROUP]
    fill(values[x.shape[1] :], 0)
    for row in range(first, last):
        convert(x[row], values)
        if is_normed:
            normalize_in_place(values[: x.shape[1]], gain, eps, weight_offset)
        _lay_out(values, words[row], dot_dtype)


def prepared(x: np.ndarray, norm: Norm | None, dot_dtype: str) -> np.ndarray:
    """float32 words. Each row is padded with zeros to whole groups."""
    rows, groups = len(x), ceil_div(x.shape[1], GROUP)
    # An odd count of cache lines, so that the rows of a register tile fall into different sets of the cache.
    words = empty((rows, 16 * (ceil_div(groups * _WORDS_OF_A_GROUP[dot_dtype], 16) | 1)), "float32")
    gain, eps, offset = (None, 0, 0) if norm is None else (operand(norm.weight), norm.eps, norm.weight_offset)
    size = groups * GROUP
    _prepare(rows, x, words, dot_dtype, norm is not None, gain, float(eps), float(offset), cost=3 * size, scratch=size)
    return words
