"""The row ops on the CPU. A scatter sorts its indices by row, so that one task has all that goes to a row.

No table is ever copied, and only the rows that are named are touched.
"""

import numpy as np

from tilewright.ops.rows.contract import ADD_FAULT, COPY_FAULT, GATHER_FAULT, require_own_memory
from tilewright.quant.cpu.dequantize import dequantize
from tilewright.quant.weight import Quantized, Rows
from tilewright.runtime.cpu.arrays import as_rows, has_gaps, operand
from tilewright.runtime.cpu.kernel import kernel, subroutine
from tilewright.runtime.cpu.maths import convert, fill
from tilewright.runtime.cpu.recording import empty
from tilewright.runtime.cpu.simd import Value, View, loop, reshaped, simd, vectors
from tilewright.runtime.faults import Fault
from tilewright.spec import Tensor, ceil_div, dtype_of

_BAD_GATHER = GATHER_FAULT.code
_DIGIT_BITS, _DIGITS = 8, 256
# The columns that one task sums.
_RUN = 1024


def _spaced(table: Tensor) -> Tensor:
    """A table with gaps in its rows gets a last axis of one element, which `_move` knows."""
    return np.asarray(table)[..., None] if has_gaps(table) else table


@simd
def _move(src: View, dst: View) -> None:
    if len(src.shape) == len(dst.shape) == 1:
        convert(src, dst)
        return
    for i in loop(0, src.shape[0]):
        convert(*(reshaped(row[i:], row.dtype, 1) for row in (src, dst)))


@simd
def _row(table: View, index: Value) -> View:
    """Interleaved words come as (tiles, lanes, words, 1)."""
    return table[index // table.shape[1], index % table.shape[1]] if len(table.shape) == 4 else table[index]


@kernel
def _gather(first: int, last: int, scratch: View, table: View, rows: int, idx: View, out: View) -> int:
    for i in range(first, last):
        if 0 <= idx[i] < rows:
            _move(_row(table, idx[i]), out[i])
        elif idx[i] == -1:
            fill(out[i], 0)
        else:
            return _BAD_GATHER
    return 0


@kernel
def _locate(
    first: int,
    last: int,
    scratch: View,
    idx: View,
    within: View,
    places: View,
    part: int,
    start: int,
    stop: int,
    rows: int,
) -> int:
    """For the table's rows from `start` to `stop`: each index within them, and its place among all parts' results."""
    for i in range(first, last):
        if not -1 <= idx[i] < rows:
            return _BAD_GATHER
        within[i] = idx[i] - start if start <= idx[i] < stop else -1
        if part == 0 or within[i] >= 0:
            places[i] = part * len(idx) + i if within[i] >= 0 else -1
    return 0


@kernel
def _sort(
    first: int, last: int, scratch: View, idx: View, row_map: View | None, pairs: View, rows: int, passes: int,
    fault: int,
) -> int:  # fmt: skip
    """A stable radix sort of (row, position), to and fro between the halves of `pairs`. A skipped row is `rows`."""
    for i in range(len(idx)):
        row = idx[i]
        if row_map is not None:
            if not -1 <= row < len(row_map):
                return fault
            row = row_map[row] if row >= 0 else -1
        if not -1 <= row < rows:
            return fault
        pairs[0, i, 0], pairs[0, i, 1] = row if row >= 0 else rows, i
    starts = reshaped(scratch, "int64", _DIGITS + 1)
    for step in range(passes):
        src, dst, shift = pairs[step & 1], pairs[1 - (step & 1)], step * _DIGIT_BITS
        fill(starts, 0)
        for i in range(len(idx)):
            starts[(src[i, 0] >> shift & _DIGITS - 1) + 1] += 1
        for digit in range(_DIGITS):
            starts[digit + 1] += starts[digit]
        for i in range(len(idx)):
            digit = src[i, 0] >> shift & _DIGITS - 1
            dst[starts[digit], 0], dst[starts[digit], 1] = src[i, 0], src[i, 1]
            starts[digit] += 1
    return 0


@kernel
def _copy(first: int, last: int, scratch: View, src: View, pairs: View, dst: View) -> None:
    for i in range(first, last):
        if pairs[i, 0] < len(dst) and (i + 1 == len(pairs) or pairs[i + 1, 0] != pairs[i, 0]):
            _move(src[pairs[i, 1]], dst[pairs[i, 0]])


@simd
def _accumulate(x: View, total: View) -> None:
    for at, count in vectors(total.shape[0]):
        total.store(at, total.load(at, count) + x.load(at, count), count)


@subroutine
def _sum_pairwise(src: View, pairs: View, start: int, sums: View) -> None:
    """Into `sums[0]`, the source rows that go where the first of `pairs` does, in the reference's order.

    `sums` is a stack, with a partial sum for each bit that is set in the count so far.
    """
    count = depth = 0
    while count < len(pairs) and pairs[count, 0] == pairs[0, 0]:
        convert(src[pairs[count, 1]][start : start + sums.shape[1]], sums[depth])
        count += 1
        carries = count
        while not carries & 1:
            _accumulate(sums[depth], sums[depth - 1])
            carries, depth = carries >> 1, depth - 1
        depth += 1
    for level in range(depth - 1, 0, -1):
        _accumulate(sums[level], sums[level - 1])


@kernel
def _add(first: int, last: int, scratch: View, src: View, pairs: View, dst: View) -> None:
    """A task is a run of columns for one of `pairs`, and only a row's first has any work."""
    for task in range(first, last):
        i, start = task % len(pairs), task // len(pairs) * _RUN
        if pairs[i, 0] < len(dst) and (i == 0 or pairs[i - 1, 0] != pairs[i, 0]):
            row = dst[pairs[i, 0]][start : start + _RUN]
            sums = reshaped(scratch, "float32", 64, len(row))
            _sum_pairwise(src, pairs[i:], start, sums)
            _move(row, sums[1])
            _accumulate(sums[1], sums[0])
            _move(sums[0], row)


def gather(table: Tensor, idx: Tensor) -> Tensor:
    shape, idx = (*idx.shape, table.shape[1]), operand(idx, idx.size)
    if isinstance(table, Quantized):
        return _gather_quantized(table, idx).reshape(shape)
    out = empty(shape, dtype_of(table))
    _gather(len(idx), _spaced(table), len(table), idx, as_rows(out), cost=shape[-1] + 16)
    return out


def _gather_words(part: Rows, idx: Tensor) -> Rows:
    words, out = part.words, empty((len(idx), part.words.shape[1]), "int32")
    table = words.swapaxes(1, 2)[..., None] if words.ndim == 3 else _spaced(words)
    _gather(len(idx), table, part.height, idx, out, cost=words.shape[1] + 16)
    return Rows(out, part.format)


def _gather_quantized(table: Quantized, idx: Tensor) -> Tensor:
    """The row of zero words that -1 gives decodes to zeros."""
    (rows, width), count = table.shape, len(idx)
    if len(table.parts) == 1:
        return dequantize(Quantized((_gather_words(table.parts[0], idx),), (count, width), table.dtype), table.dtype)
    parts, places, start = [], empty((count,), "int64"), 0
    for index, part in enumerate(table.parts):
        within = empty((count,), "int64")
        _locate(count, idx, within, places, index, start, start + part.height, rows, cost=4)
        parts.append(_gather_words(part, within))
        start += part.height
    return gather(dequantize(Quantized(tuple(parts), (len(parts) * count, width), table.dtype), table.dtype), places)


def scatter_add(src: Tensor, idx: Tensor, dst: Tensor, row_map: Tensor | None, atomic: bool) -> None:
    """`atomic` changes nothing, as the fixed order costs little here."""
    require_own_memory("scatter_add_rows", dst, src=src, idx=idx, row_map=row_map)
    pairs, width = _sorted(idx, row_map, dst, ADD_FAULT), min(dst.shape[1], _RUN)
    tasks = idx.size * ceil_div(dst.shape[1], _RUN)
    _add(tasks, as_rows(src), pairs, _spaced(dst), cost=2 * width + 16, scratch=64 * width)


def scatter_copy(src: Tensor, idx: Tensor, dst: Tensor, unique: bool) -> None:
    require_own_memory("scatter_copy_rows", dst, src=src, idx=idx)
    _copy(idx.size, as_rows(src), _sorted(idx, None, dst, COPY_FAULT), _spaced(dst), cost=dst.shape[1] + 16)


def _sorted(idx: Tensor, row_map: Tensor | None, dst: Tensor, fault: Fault) -> Tensor:
    """Every index is checked here, before anything is written."""
    if not dst.flags.writeable:
        raise ValueError("dst is written, so it cannot be read-only")
    pairs, passes = empty((2, idx.size, 2), "int64"), ceil_div(len(dst).bit_length(), _DIGIT_BITS)
    arguments = operand(idx, idx.size), operand(row_map), pairs, len(dst), passes, fault.code
    _sort(1, *arguments, cost=idx.size, scratch=2 * (_DIGITS + 1))
    return pairs[passes % 2]
