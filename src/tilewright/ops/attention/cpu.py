"""Attention on the CPU: an online softmax over tiles of keys, in float32.

A short serial kernel checks the lengths, and lists *blocks* of rows. A row is a query head of a token, counted within
one KV head. A task takes a block, and one split of its keys.

- *Decode:* a block is one token. Lanes run along the channels, straight from the KV cache, and rows share each load.
  A task has all KV heads, because memory is a third faster when it is fetched in order.
- *Prefill:* a task has one KV head. A lane is a row, so the softmax crosses no lanes, and no key is transposed.

A tile never crosses a page, so no slot that the block cannot see is read.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tilewright.ops.attention import contract
from tilewright.ops.attention.split_kv import count_splits
from tilewright.runtime.cpu.arrays import operand
from tilewright.runtime.cpu.kernel import Static, kernel
from tilewright.runtime.cpu.maths import (
    convert,
    exp,
    fill,
    fma,
    lane_sums,
    larger,
    libm,
    reduced,
    smaller,
    tanh,
    transposed,
    zero_sums,
)
from tilewright.runtime.cpu.recording import empty
from tilewright.runtime.cpu.simd import (
    Number,
    Value,
    Variable,
    View,
    first_lanes,
    full,
    lanes,
    loop,
    reshaped,
    simd,
    target,
    vectors,
    when,
    where,
)
from tilewright.runtime.cpu.targets import Target, current_target
from tilewright.spec import Tensor, ceil_div, dtype_of

# In keys. A split is whole tiles of `_TILE`.
_TILE, _DECODE_TILE, _PREFILL_SPLIT = 64, 32, 256
_FULL_WAVE = 32
# A row max starts here, not at -inf, so that subtracting it never gives NaN.
_LOWEST = float(np.finfo(np.float32).min)
# Without a causal mask the queries stand past every key, and without a window it reaches back past them all.
_PAST_ALL_KEYS, _NO_WINDOW = 1 << 40, 1 << 50
_OUT_OF_RANGE, _BAD_OFFSETS = contract.OUT_OF_RANGE.code, contract.BAD_OFFSETS.code
# Of a block. The sequence of padding is -1. Token t of q stands at `_POSITION + t`, and key j is in slot `_SLOT + j`.
_ROW, _ROWS, _SEQUENCE, _SLOT, _START, _STOP, _POSITION, _FIELDS = range(8)
_NO_TABLE, _NO_SINKS = np.empty((0, 0), np.int32), np.empty(0, np.float32)


class _Listing(NamedTuple):
    decodes: np.ndarray
    chunks: np.ndarray
    group: int
    most_decodes: int  # a sequence of more tokens goes in chunks
    chunk_rows: int
    window: int
    shift: int  # of the queries' positions


def _chunk_rows(of: Target) -> int:
    """Their sums for four keys take half of 32 registers, or three quarters of 16."""
    return of.lanes * (4 if of.registers >= 32 else 3)


@simd
def _list_blocks(
    blocks: View, listed: Value, rows: Value, group: Value, window: Value, sequence: Value, token: Value, tokens: Value,
    slot: Number, start: Number, stop: Value, position: Value,
) -> Value:  # fmt: skip
    """Adds a sequence to `blocks`, and returns how many are listed now."""
    at, end, position = Variable(full(listed, "int64")), (token + tokens) * group, position - token
    for row in loop(token * group, end, rows):
        count = smaller(rows, end - row)
        low = larger(position + row // group - window + 1, start)
        high = smaller(position + (row + count - 1) // group + 1, stop)
        for field, value in enumerate((row, count, sequence, slot, low, high, position)):
            blocks[at.value, field] = value
        at.value += 1
    return at.value


@kernel
def _list_batch(
    first: int, last: int, scratch: View, decodes: View, chunks: View, group: int, most_decodes: int, chunk_rows: int,
    window: int, shift: int, kv_start: View | None, kv_len: View | None, q_start: View | None, batch: int, q_len: int,
    capacity: int,
) -> int:  # fmt: skip
    blocks, rows = (decodes, group) if q_len <= most_decodes else (chunks, chunk_rows)
    listed = 0
    for b in range(batch):
        start = 0 if kv_start is None else kv_start[b]
        stop = capacity if kv_len is None else kv_len[b]
        position = stop - q_len if q_start is None else q_start[b]
        if not (0 <= start <= capacity and 0 <= stop <= capacity and (q_start is None or 0 <= position <= capacity)):
            return _OUT_OF_RANGE
        listed = _list_blocks(
            blocks, listed, rows, group, window, b, b * q_len, q_len, 0, start, stop, position + shift
        )
    return 0


@kernel
def _list_packed(
    first: int, last: int, scratch: View, decodes: View, chunks: View, group: int, most_decodes: int, chunk_rows: int,
    window: int, shift: int, q_offsets: View, kv_offsets: View, max_q_len: int, max_kv_len: int, q_total: int,
    kv_total: int,
) -> int:  # fmt: skip
    sequences = len(q_offsets) - 1
    for i in range(sequences + 1):
        if not (0 <= q_offsets[i] <= q_total and 0 <= kv_offsets[i] <= kv_total):
            return _BAD_OFFSETS
        if i and not 0 <= q_offsets[i] - q_offsets[i - 1] <= max_q_len:
            return _BAD_OFFSETS
        if i and not 0 <= kv_offsets[i] - kv_offsets[i - 1] <= max_kv_len:
            return _BAD_OFFSETS
    for decoding in range(2):
        blocks, rows = (decodes, group) if decoding else (chunks, chunk_rows)
        listed = 0
        for i in range(-1, sequences + 1):
            token = q_offsets[i] if i >= 0 else 0
            tokens = (q_offsets[i + 1] if i < sequences else q_total) - token
            sequence, slot, keys = -1, 0, 0
            if 0 <= i < sequences:
                sequence, slot, keys = i, kv_offsets[i], kv_offsets[i + 1] - kv_offsets[i]
            if (tokens <= most_decodes) == decoding:
                position = keys - tokens + shift
                listed = _list_blocks(
                    blocks, listed, rows, group, window, sequence, token, tokens, slot, 0, keys, position
                )
        for unused in range(listed, len(blocks)):
            blocks[unused, _ROWS] = 0
    return 0


@simd
def rounded_up(size: Value, step: Number) -> Value:
    return (size + step - 1) // step * step


@simd
def carve(scratch: View, rows: Number, columns: Number) -> tuple[View, View]:
    """A matrix, and the rest of the scratch from the next cache line on."""
    return reshaped(scratch, "float32", rows, columns), scratch[rounded_up(full(rows * columns, "int64"), 16) :]


@simd
def _keys_of_split(block: View, split: Value, splits: Value) -> tuple[Value, Value]:
    base = block[_START] & -_TILE
    keys = rounded_up((larger(block[_STOP] - base, 0) + splits - 1) // splits, _TILE)
    return larger(base + split * keys, block[_START]), smaller(base + (split + 1) * keys, block[_STOP])


@simd
def _find_tile(k: View, table: View, block: View, at: Value, size: Number) -> tuple[Value, Value, Value]:
    """The page, first slot and keys of the tile from key `at` on. With no table, a page is a sequence, or all."""
    page, stop = Variable(smaller(block[_SEQUENCE], k.shape[0] - 1)), block[_STOP]
    slot, count = Variable(block[_SLOT] + at), Variable(smaller((at | size - 1) + 1, stop) - at)
    with when((table.shape[1] > 0) & (at < stop)):
        page.value, slot.value = table[block[_SEQUENCE], at // k.shape[1]], at % k.shape[1]
        count.value = smaller(count.value, k.shape[1] - slot.value)
    return page.value, slot.value, count.value


@simd
def _of_head(cache: View, page: Value, slot: Value, count: Value, head: Value) -> View:
    return View(cache[page, slot, head].data, cache.dtype, (count, cache.shape[3]), cache.strides[1:2])


@simd
def _tile_ahead(cache: View, page: Value, slot: Value, head: Value) -> View:
    """What to prefetch while a head is worked on: as much memory as it has in a decode's tile, but in one piece."""
    by_slot = cache.strides[1] > cache.strides[2]
    start = cache[page, slot, where(by_slot, head * _DECODE_TILE, head)].data
    return View(start, cache.dtype, (_DECODE_TILE, cache.shape[3]), [where(by_slot, *cache.strides[2:0:-1])])


@simd
def _first_state(sinks: View, block: View, head: Value, split: Value) -> tuple[Value, Value]:
    """A row's max and sum before any key."""
    sink = Variable(-math.inf)
    with when((sinks.shape[0] > 0) & (split == 0) & (block[_SEQUENCE] >= 0)):
        sink.value = sinks[head]
    return larger(_LOWEST, sink.value), where(sink.value != -math.inf, 1.0, 0.0)


@simd
def _cap(scores: View, rows: Value, columns: Number, softcap: Value) -> None:
    with when(softcap > 0):
        for row in loop(0, rows):
            for at in loop(0, columns, lanes()):
                scores[row].store(at, softcap * tanh(scores[row].load(at) / softcap))


@simd
def _normalize(acc: View, row_max: Value, row_sum: Value, out: View, lse: View, row: Value) -> None:
    divisor = where(row_sum == 0, 1.0, full(row_sum))
    for at, count in vectors(out.shape[1]):
        out[row].store(at, acc.load(at, count) / divisor, count)
    lse[row] = row_max + libm("logf", full(row_sum))


def _has_non_finite(x: View, length: Value) -> Value:
    """Whether any value is not finite."""
    probe = Variable(full(0, "float32", lanes()))
    for at, count in vectors(length):
        probe.value = fma(x.load(at, count), 0.0, probe.value)
    return reduced(probe.value) != 0


@simd
def _finish(
    acc: View, row_max: Value, row_sum: Value, row: Value, split: Value, out: View, lse: View, accs: View, stats: View
) -> None:
    with when(_has_non_finite(acc, out.shape[1])):
        fill(acc[: out.shape[1]], math.nan)
    with when(accs.shape[0] == 0):
        _normalize(acc, row_max, row_sum, out, lse, row)
    with when(accs.shape[0] > 0):
        convert(acc[: out.shape[1]], accs[split, row])
        stats[0, split, row], stats[1, split, row] = row_max, row_sum


def _add_outer(sums: list[list[Variable]], left: Iterable[Value], right: list[Value]) -> None:
    for row, factor in zip(sums, left, strict=True):
        for each, other in zip(row, right, strict=True):
            each.value = fma(factor, other, each.value)


def _breadth(rows: int) -> int:
    return 4 if 5 * rows + 4 <= target().registers else 2


@simd
def dot_rows(x: View, keys: View, more: View | None, out: View, scale: Number, rows: int, ahead: View) -> None:
    """`out[r, j] = scale * x[r] · keys[j]`, for the first `rows` of float32 `x`. A key may go on in `more`.

    out's rows are written up to a multiple of 4. The same places of `ahead` are prefetched.
    """
    breadth = _breadth(rows)
    for key in loop(0, keys.shape[0], breadth):
        sums, picked = zero_sums(rows, breadth), [smaller(key + j, keys.shape[0] - 1) for j in range(breadth)]
        for part, offset in [(keys, 0)] if more is None else [(keys, 0), (more, keys.shape[1])]:
            for at, count in vectors(part.shape[1]):
                loaded = [part[j].load(at, count) for j in picked]
                _add_outer(sums, (x[r].load(offset + at, count) for r in range(rows)), loaded)
                if count is None:
                    for j in picked:
                        ahead[j].prefetch(at)
        for r, row in enumerate(sums):
            out[r].store(key, lane_sums([each.value for each in row]) * scale)


@simd
def mix_rows(weights: View, values: View, out: View, rescale: View, rows: int, ahead: View) -> None:
    """`out[r] = rescale[r] * out[r] + Σ weights[r, j] values[j]`, in whole vectors. `ahead` is as in `dot_rows`."""

    def columns(at: Value, breadth: int, count: Value | None) -> None:
        sums, starts = zero_sums(rows, breadth), [at + index * lanes() for index in range(breadth)]
        for j in loop(0, values.shape[0]):
            _add_outer(sums, (weights[r, j] for r in range(rows)), [values[j].load(each, count) for each in starts])
            for each in starts[:: max(64 // (lanes() * values.itemsize), 1)]:
                ahead[j].prefetch(each)
        for r, (index, start) in itertools.product(range(rows), enumerate(starts)):
            out[r].store(start, fma(out[r].load(start), rescale[r], sums[r][index].value))

    step = _breadth(rows) * lanes()
    whole = values.shape[1] & -step
    for at in loop(0, whole, step):
        columns(at, _breadth(rows), None)
    for at in loop(whole, values.shape[1], lanes()):
        columns(at, 1, values.shape[1] - at)


@simd
def _softmax_along(scores: View, keys: Value, state: View, row: Value) -> None:
    """Turns a row's scores into probabilities. `state` has the rows' maxes, sums, and factors to rescale by."""
    new_max, total = Variable(full(state[0, row], "float32", lanes())), Variable(full(0, "float32", lanes()))

    def kept() -> Iterator[tuple[Value, Value]]:
        for at in loop(0, keys, lanes()):
            yield at, where(first_lanes(keys - at), scores.load(at), -math.inf)

    for _, score in kept():
        new_max.value = larger(score, new_max.value)
    row_max = reduced(new_max.value, larger)
    for at, score in kept():
        scores.store(at, probabilities := exp(score - row_max))
        total.value += probabilities
    rescale = exp(state[0, row] - row_max)
    state[0, row], state[1, row], state[2, row] = row_max, fma(state[1, row], rescale, reduced(total.value)), rescale


@simd
def _rest_of_keys(values: View, latent: bool) -> View | None:
    return values if latent else None


@kernel
def _decode(
    first: int, last: int, scratch: View, blocks: View, q: View, k: View, v: View, table: View, sinks: View, out: View,
    lse: View, accs: View, stats: View, splits: int, scale: float, softcap: float, rows: int, step: int, latent: bool,
) -> int:  # fmt: skip
    """Rows go `rows` at a time, which is `step` as a constant."""
    group = q.shape[1] // k.shape[2]
    padded = rounded_up(group, step)
    queries, rest = carve(scratch, k.shape[2] * padded, rounded_up(q.shape[2], 16))
    acc, rest = carve(rest, len(queries), rounded_up(v.shape[3], 16))
    state, rest = carve(rest, 3, len(queries))
    scores, rest = carve(rest, step, _DECODE_TILE)
    for task in range(first, last):
        block, split = blocks[task // splits], task % splits
        if not block[_ROWS]:
            continue
        token = block[_ROW] // group
        for r in range(len(acc)):
            head = r // padded * group + smaller(r % padded, group - 1)
            convert(q[token, head], queries[r])
            fill(acc[r], 0)
            state[0, r], state[1, r] = _first_state(sinks, block, head, split)
        at, stop = _keys_of_split(block, split, splits)
        page, slot, count = _find_tile(k, table, block, at, _DECODE_TILE)
        while at < stop:
            if not -1 <= page < len(k):
                return _OUT_OF_RANGE
            at += count
            next_page, next_slot, next_count = _find_tile(k, table, block, at, _DECODE_TILE)
            for r in range(0, len(acc) if page >= 0 else 0, step):
                kv_head = r // padded
                keys, values = _of_head(k, page, slot, count, kv_head), _of_head(v, page, slot, count, kv_head)
                ahead = _tile_ahead(k, next_page, next_slot, kv_head)
                dot_rows(queries[r:], keys, _rest_of_keys(values, latent), scores, scale, rows, ahead)
                _cap(scores, step, count, softcap)
                for row in range(step):
                    _softmax_along(scores[row], count, state, r + row)
                mix_rows(scores, values, acc[r:], state[2][r:], rows, _tile_ahead(v, next_page, next_slot, kv_head))
            page, slot, count = next_page, next_slot, next_count
        for head in range(q.shape[1]):
            r = head // group * padded + head % group
            _finish(acc[r], state[0, r], state[1, r], token * q.shape[1] + head, split, out, lse, accs, stats)
    return 0


@simd
def _block_rows() -> int:
    return _chunk_rows(target())


@simd
def _widen(src: View, dst: View) -> None:
    """With zeros up to a whole vector."""
    for at, count in vectors(src.shape[0]):
        dst.store(at, src.load(at, count))


@simd
def _widen_tile(tile: View, dst: View, column: Number, ahead: View) -> None:
    for j in loop(0, rounded_up(tile.shape[0], 4)):
        _widen(tile[smaller(j, tile.shape[0] - 1)], dst[j][column:])
        for at in loop(0, ahead.shape[1], 64 // ahead.itemsize):
            ahead[j].prefetch(at, 2)


@simd
def _transpose(src: View, dst: View, rows: Value, columns: Value) -> None:
    """Of src, rounded up to whole vectors and to four."""
    for row in loop(0, rows, lanes()):
        for at in loop(0, columns, 4):
            words = [src[row + lane].load(at, None, 4) for lane in range(lanes())]
            for index, vector in enumerate(transposed(words.__getitem__)):
                dst[at + index].store(row, vector)


def _row_vectors() -> range:
    return range(0, _block_rows(), lanes())


def _four_by_rows(left: View, right: View, by_column: bool) -> Iterator[tuple[int, int, Value]]:
    """Each vector of `left[:4] @ right`, or of `left.T[:4] @ right`, after its row and first column."""
    sums = zero_sums(4, len(_row_vectors()))
    for j in loop(0, right.shape[0]):
        factors = (left[j, i] if by_column else left[i, j] for i in range(4))
        _add_outer(sums, factors, [right[j].load(at) for at in _row_vectors()])
    for i, row in enumerate(sums):
        yield from ((i, at, each.value) for at, each in zip(_row_vectors(), row, strict=True))


@simd
def _score_tile(tile: View, queries: View, scores: View, keys: Value, dim: Value, scale: Value) -> None:
    for key in loop(0, keys, 4):
        for i, at, total in _four_by_rows(tile[key:], queries[:dim], False):
            scores[key + i].store(at, total * scale)


@simd
def _mix_tile(tile: View, column: Value, scores: View, acc: View, rescale: View, keys: Value, dim: Value) -> None:
    for channel in loop(0, dim, 4):
        values = View(tile[0].address(column + channel), tile.dtype, tile.shape, tile.strides[:1])
        for i, at, total in _four_by_rows(values, scores[:keys], True):
            acc[channel + i].store(at, fma(acc[channel + i].load(at), rescale.load(at), total))


@simd
def _mask_tile(
    tile: View, column: Value, scores: View, acc: View, bounds: View, key: Value, keys: Value, dim: Value
) -> None:
    """Since 0 × NaN is NaN, a value that is not finite is taken out, and gives NaN only to the rows that see it."""
    for j in loop(0, keys):
        value = tile[j][column : column + dim]
        is_non_finite = _has_non_finite(value, dim)
        for at in loop(0, _block_rows(), lanes()):
            sees = (bounds[0].load(at) <= key + j) & (bounds[1].load(at) > key + j)
            scores[j].store(at, where(sees, scores[j].load(at), -math.inf))
            with when(is_non_finite):
                acc[0].store(at, where(sees, math.nan, acc[0].load(at)))
                fill(value, 0)


@simd
def _softmax_across(scores: View, keys: Value, state: View) -> None:
    """As `_softmax_along`, for a row in each lane."""
    maxes = {at: Variable(state[0].load(at)) for at in _row_vectors()}
    for j in loop(0, keys):
        for at, each in maxes.items():
            each.value = larger(scores[j].load(at), each.value)
    for at, each in maxes.items():
        state[2].store(at, each.value)
    for row in loop(0, _block_rows(), lanes()):
        row_max, total = state[2].load(row), Variable(full(0, "float32", lanes()))
        for j in loop(0, keys):
            scores[j].store(row, probabilities := exp(scores[j].load(row) - row_max))
            total.value += probabilities
        rescale = exp(state[0].load(row) - row_max)
        for index, new in enumerate((row_max, fma(state[1].load(row), rescale, total.value), rescale)):
            state[index].store(row, new)


@kernel
def _prefill(
    first: int, last: int, scratch: View, blocks: View, q: View, k: View, v: View, table: View, sinks: View, out: View,
    lse: View, accs: View, stats: View, splits: int, scale: float, softcap: float, window: int,
) -> int:  # fmt: skip
    """A row of `tile` is a key followed by its value, which is also what a latent query multiplies."""
    group, rows, dim, k_dim, v_dim = q.shape[1] // k.shape[2], _block_rows(), q.shape[2], k.shape[3], v.shape[3]
    # An odd count of cache lines, so that a column falls in many sets.
    tile, rest = carve(scratch, _TILE, rounded_up(k_dim + v_dim, 32) + 16)
    queries, rest = carve(rest, rounded_up(dim, 4), rows)
    acc, rest = carve(rest, rounded_up(v_dim, 16), rows)
    scores, rest = carve(rest, _TILE, rows)
    state, rest = carve(rest, 3, rows)
    bounds = reshaped(rest, "int32", 2, rows)
    for task in range(first, last):
        block, part = blocks[task % len(blocks)], task // len(blocks)
        if not block[_ROWS]:
            continue
        kv_head, split = part // splits, part % splits
        at, stop = _keys_of_split(block, split, splits)
        for r in range(rows):
            row = block[_ROW] + smaller(r, block[_ROWS] - 1)
            position, head = block[_POSITION] + row // group, kv_head * group + row % group
            _widen(q[row // group, head], tile[r])
            state[0, r], state[1, r] = _first_state(sinks, block, head, split)
            bounds[0, r], bounds[1, r] = larger(position - window + 1, 0), smaller(position + 1, stop)
        _transpose(tile, queries, rows, dim)
        fill(reshaped(acc, "float32", len(acc) * rows), 0)
        page, slot, count = _find_tile(k, table, block, at, _TILE)
        while at < stop:
            if not -1 <= page < len(k):
                return _OUT_OF_RANGE
            keys, values = _of_head(k, page, slot, count, kv_head), _of_head(v, page, slot, count, kv_head)
            key, at, is_skipped = at, at + count, page < 0
            page, slot, count = _find_tile(k, table, block, at, _TILE)
            if is_skipped:
                continue
            _widen_tile(keys, tile, 0, _of_head(k, page, slot, count, kv_head))
            _widen_tile(values, tile, k_dim, _of_head(v, page, slot, count, kv_head))
            _score_tile(tile, queries, scores, len(keys), dim, scale)
            _cap(scores, len(keys), rows, softcap)
            if key < bounds[0, rows - 1] or at > bounds[1, 0]:
                _mask_tile(tile, k_dim, scores, acc, bounds, key, len(keys), v_dim)
            _softmax_across(scores, len(keys), state)
            _mix_tile(tile, k_dim, scores, acc, state[2], len(keys), v_dim)
        _transpose(acc, tile, v_dim, rows)
        for r in range(block[_ROWS]):
            row = (block[_ROW] + r) // group * q.shape[1] + kv_head * group + (block[_ROW] + r) % group
            _finish(tile[r], state[0, r], state[1, r], row, split, out, lse, accs, stats)
    return 0


@simd
def _add_scaled(acc: View, part: View, factor: Value) -> None:
    for at, count in vectors(part.shape[0]):
        acc.store(at, fma(part.load(at, count), factor, acc.load(at)))


@kernel
def _merge(
    first: int, last: int, scratch: View, accs: View, maxes: View, sums: View | None, out: View, lse: View
) -> None:
    acc = scratch[: rounded_up(out.shape[1], 16)]
    for row in range(first, last):
        row_max, row_sum = np.float32(_LOWEST), 0.0
        for part in range(len(accs)):
            if sums is None or sums[part, row] != 0:
                row_max = larger(np.float32(maxes[part, row]), row_max)
        fill(acc, 0)
        for part in range(len(accs)):
            count = 1 if sums is None else sums[part, row]
            if count != 0 and maxes[part, row] != -math.inf:
                factor = exp(maxes[part, row] - row_max)
                row_sum += factor * count
                _add_scaled(acc, accs[part, row], factor)
        _normalize(acc, row_max, row_sum, out, lse, row)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    kv_start: Tensor | None,
    kv_len: Tensor | None,
    q_start: Tensor | None,
    block_table: Tensor | None,
    causal: bool,
    window: int | None,
    softcap: float | None,
    scale: float,
    splits: int | None,
) -> tuple[Tensor, Tensor]:
    (batch, q_len), capacity = q.shape[:2], contract.capacity(k, block_table)
    group, most, rows = _block_sizes(q, k)
    counts = (batch * q_len, 0) if q_len <= most else (0, batch * ceil_div(q_len * group, rows))
    listing = _new_listing(q, k, counts, causal, window)
    if q.size:
        _list_batch(1, *listing, *map(operand, (kv_start, kv_len, q_start)), batch, q_len, capacity, cost=1)
    busy, reach = counts[0] + counts[1] * k.shape[2], contract.reach(q_len, capacity, window)
    return _attend_blocks(listing, busy, reach, q, k, v, sinks, block_table, softcap, scale, splits)


def attend_packed(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    return attend_packed_pages(q, k[None], v[None], sinks, None, *rest)


def attend_packed_pages(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    block_table: Tensor | None,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    max_q_len: int,
    max_kv_len: int,
    causal: bool,
    window: int | None,
    softcap: float | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    # The padding before the sequences counts as one, and so does that after them.
    (group, most, rows), tokens, sequences = _block_sizes(q, k), len(q), len(q_offsets) + 1
    counts = min(tokens, sequences * most), tokens * group // rows + min(sequences, tokens // (most + 1))
    listing, totals = _new_listing(q, k, counts, causal, window), (tokens, contract.last_kv_offset(k, block_table))
    _list_packed(1, *listing, operand(q_offsets), operand(kv_offsets), max_q_len, max_kv_len, *totals, cost=1)
    busy, reach = ceil_div(tokens * group, rows) * k.shape[2], contract.reach(max_q_len, max_kv_len, window)
    return _attend_blocks(listing, busy, reach, q, k, v, sinks, block_table, softcap, scale, None)


def _block_sizes(q: Tensor, k: Tensor) -> tuple[int, int, int]:
    """A listing's `group`, `most_decodes` and `chunk_rows`. A row costs about twice as much in a decode."""
    group, rows = max(q.shape[-2] // k.shape[-2], 1), _chunk_rows(current_target())
    return group, rows // 2 // max(group, 3), rows


def _new_listing(q: Tensor, k: Tensor, counts: tuple[int, int], causal: bool, window: int | None) -> _Listing:
    decodes, chunks = (empty((count, _FIELDS), "int64") for count in counts)
    return _Listing(decodes, chunks, *_block_sizes(q, k), window or _NO_WINDOW, 0 if causal else _PAST_ALL_KEYS)


def _attend_blocks(
    listing: _Listing,
    busy: int,
    reach: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    block_table: Tensor | None,
    softcap: float | None,
    scale: float,
    splits: int | None,
) -> tuple[Tensor, Tensor]:
    """`busy` is about how many tasks have work if no keys are split, and `reach` the most keys that a block sees."""
    out, lse = empty(contract.out_shape(q, v), dtype_of(q)), empty(q.shape[:-1], "float32")
    if not lse.size:
        return out, lse
    (kv_heads, v_dim), width, group = v.shape[2:], k.shape[3] + v.shape[3], listing.group
    tiles = ceil_div(reach, _PREFILL_SPLIT if splits is None and len(listing.chunks) else _TILE)
    splits = count_splits(splits, busy, tiles, _FULL_WAVE)
    parts, results = splits if splits > 1 else 0, (out.reshape(-1, v_dim), lse.reshape(-1))
    accs, stats = empty((parts, lse.size, v_dim), "float32"), empty((2, parts, lse.size), "float32")
    shared = (
        operand(q, math.prod(q.shape[:-2]), *q.shape[-2:]), operand(k), operand(v),
        _NO_TABLE if block_table is None else operand(block_table), _NO_SINKS if sinks is None else operand(sinks),
        *results, accs, stats, splits, scale, softcap or 0.0,
    )  # fmt: skip
    step, cost = ceil_div(group, ceil_div(group, 4)), width * max(reach // splits, 1)
    _decode(
        len(listing.decodes) * splits, listing.decodes, *shared, Static(step), step,
        Static(contract.is_latent(q, k)), cost=cost * q.shape[-2],
        scratch=kv_heads * (group + step) * (2 * width + 2 * _TILE),
    )  # fmt: skip
    _prefill(
        len(listing.chunks) * kv_heads * splits, listing.chunks, *shared, listing.window,
        cost=cost * listing.chunk_rows, scratch=_TILE * (3 * width + 3 * _TILE),
    )  # fmt: skip
    _merge(lse.size if parts else 0, accs, *stats, *results, cost=parts * v_dim, scratch=v_dim + 16)
    return out, lse


def merge(accs: Tensor, maxes: Tensor, sums: Tensor | None) -> tuple[Tensor, Tensor]:
    out, lse = empty(accs.shape[1:], dtype_of(accs)), empty(maxes.shape[1:], "float32")
    parts, rows, dim = len(accs), lse.size, accs.shape[-1]
    _merge(
        rows, operand(accs, parts, rows, dim), operand(maxes, parts, rows), operand(sums, parts, rows),
        out.reshape(rows, dim), lse.reshape(rows), cost=parts * (dim + 16), scratch=dim + 16,
    )  # fmt: skip
    return out, lse
