"""The CPU's kernels read packed rows a tile at a time: a row for each lane, interleaved word by word.

A model's weights are interleaved once, so that a GEMV reads memory in order. Others are transposed at each use.
"""

import numpy as np

from tilewright.errors import UnsupportedError
from tilewright.quant.weight import Rows
from tilewright.runtime.cpu.arrays import copied
from tilewright.runtime.cpu.kernel import kernel
from tilewright.runtime.cpu.maths import convert, smaller, transposed
from tilewright.runtime.cpu.simd import Value, View, lanes, loop, reshaped, simd
from tilewright.runtime.cpu.targets import current_target
from tilewright.spec import NUMPY_DTYPES


def stack_of(part: Rows, experts: int) -> np.ndarray:
    """The words with no gaps and an axis of experts before the rest, or for dense rows, their values."""
    words = np.asarray(part.words) if part.words.flags.c_contiguous else copied(part.words)
    if words.ndim == 3 and words.shape[2] != current_target().lanes:
        raise UnsupportedError("these weights were loaded for another TILEWRIGHT_CPU_TARGET; load them again")
    words = words.reshape(experts, len(words) // max(experts, 1), *words.shape[1:])
    return words.view(NUMPY_DTYPES[part.format.name]) if part.format.element.is_dense else words


def height_of(stack: np.ndarray) -> int:
    return int(stack.shape[1] * (stack.shape[3] if stack.ndim == 4 else 1))


@simd
def rows_from(matrix: View, first: Value) -> View:
    """The memory of the tile that starts at row `first`, in either order."""
    return reshaped(matrix[first // lanes() if len(matrix.shape) == 3 else first], "int32", lanes() * matrix.shape[1])


@simd
def tile_at(matrix: View, first: Value, scratch: View) -> View:
    """That tile's words, interleaved, perhaps in `scratch`. Past the matrix's end, earlier rows repeat."""
    if len(matrix.shape) == 3:
        return rows_from(matrix, smaller(first, (matrix.shape[0] - 1) * lanes()))
    rows = [matrix[smaller(first + row, matrix.shape[0] - 1)] for row in range(lanes())]
    words = reshaped(scratch, "int32", lanes() * matrix.shape[1])
    for start in loop(0, matrix.shape[1], 4):
        for index, word in enumerate(transposed(lambda row: rows[row].load(start, width=4))):  # noqa: B023
            words.store((start + index) * lanes(), word)
    return words


@kernel
def _interleave(first: int, last: int, scratch: View, words: View) -> None:
    for start in range(first * lanes(), last * lanes(), lanes()):
        convert(tile_at(words, start, scratch), rows_from(words, start))


def interleaved_view(part: Rows, experts: int) -> Rows | None:
    """The same memory as `interleave` will leave it, if no tile would hold rows of two experts."""
    tile, (rows, row_words) = current_target().lanes, part.words.shape
    if part.format.element.is_dense or rows % (tile * experts):
        return None
    return Rows(part.words.reshape(-1, row_words, tile), part.format)


def interleave(words: np.ndarray) -> None:
    """In place."""
    tile = current_target().lanes
    _interleave(len(words) // tile, words, cost=tile * words.shape[1], scratch=tile * words.shape[1])
