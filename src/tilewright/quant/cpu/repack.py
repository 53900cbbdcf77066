"""`repack` on the CPU. As in `decode.py`, each lane is a row, so that one step of the table serves a whole vector."""

import numpy as np

from tilewright.quant.cpu.interleaving import tile_at
from tilewright.runtime.cpu.kernel import kernel
from tilewright.runtime.cpu.maths import convert
from tilewright.runtime.cpu.simd import Value, Variable, View, full, lanes, loop, reshaped, shuffle, simd, when
from tilewright.runtime.cpu.targets import current_target
from tilewright.spec import ceil_div


def _repacked(source: View, table: View, column: Value) -> Value:
    word = Variable(full(table[0, column], "int32", lanes()))
    for step in loop(1, table.shape[0], 2):
        bit, mask = table[step, column], table[step + 1, column]
        with when(mask != 0):
            low, high = (source[(bit >> 5) + at].load(0) for at in (0, 1))
            word.value ^= (low >> (bit & 31) | high << 1 << 31 - (bit & 31)) & mask
    return word.value


@simd
def _repack_tile(rows: View, source: View, table: View, words: View) -> None:
    """`source` takes the rows' transposed words, after a spare one."""
    tile_at(rows, full(0, "int64"), source[1])
    for start in loop(0, words.shape[1], 4):
        a, b, c, d = (_repacked(source, table, start + index) for index in range(4))
        low, high = shuffle(a, range(2 * lanes()), b), shuffle(c, range(2 * lanes()), d)
        for row in range(lanes()):
            with when(words.shape[0] > row):
                words[row].store(start, shuffle(low, range(row, 4 * lanes(), lanes()), high))


@kernel
def _repack(first: int, last: int, scratch: View, data: View, table: View, words: View, padded: int) -> None:
    rows = reshaped(scratch, "int32", lanes(), padded)
    source = reshaped(scratch[lanes() * padded :], "int32", padded + 2, lanes())
    for start in range(first * lanes(), last * lanes(), lanes()):
        own = data[start : start + lanes()]
        for row in range(len(own)):
            convert(own[row], reshaped(rows[row], "uint8", data.shape[1]))
        _repack_tile(rows, source, table, words[start : start + lanes()])


def repack(blocks: np.ndarray, table: np.ndarray, words: np.ndarray, row_bytes: int) -> None:
    data = blocks.view(np.uint8)[: len(words) * row_bytes].reshape(-1, row_bytes)
    tile, padded = current_target().lanes, 4 * ceil_div(row_bytes, 16)
    _repack(ceil_div(len(data), tile), data, table, words, padded, cost=table.size, scratch=tile * (2 * padded + 2))
