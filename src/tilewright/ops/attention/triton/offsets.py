"""Turns a packed batch's offsets into blocks of rows or of keys.

The batch is addressed as one long item. Its *segments* are the rows before the first offset, the sequences, and the
rows after the last offset. The first and the last give results of 0. If any offset is bad, the last has every row.
One program lists the blocks, so that an empty sequence or a loose bound on the lengths costs other kernels nothing.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.ops.attention import contract
from tilewright.ops.attention.triton.tiles import release_and_wait

_BAD_OFFSETS = tl.constexpr(contract.BAD_OFFSETS.code)
_LANES = tl.constexpr(1024)
# A table is the count of blocks, and then this many numbers for each.
FIELDS = tl.constexpr(6)


class Offsets(NamedTuple):
    queries: tl.tuple  # their offsets, their total, and the most that a sequence may have
    keys: tl.tuple
    sequences: tl.tensor


@triton.jit
def _bounds(side: tl.tuple, segment: tl.tensor, sequences: tl.tensor, is_valid: tl.tensor) -> tl.tuple:
    """A segment's first row and its end, among 0, *offsets, total. Offsets that are not valid all count as 0."""
    offsets, total, _longest = side
    first = tl.load(offsets + segment - 1, mask=(segment >= 1) & (segment <= sequences + 1), other=0) * is_valid
    end = tl.load(offsets + segment, mask=segment <= sequences, other=0) * is_valid
    return tl.where(segment > sequences + 1, total, first), tl.where(segment > sequences, total, end)


@triton.jit
def are_bad(offsets: Offsets, segment: tl.tensor) -> tl.tensor:
    q_first, q_end = _bounds(offsets.queries, segment, offsets.sequences, 1)
    kv_first, kv_end = _bounds(offsets.keys, segment, offsets.sequences, 1)
    is_long = (q_end - q_first > offsets.queries[2]) | (kv_end - kv_first > offsets.keys[2])
    return (q_end < q_first) | (kv_end < kv_first) | (is_long & (segment >= 1) & (segment <= offsets.sequences))


@triton.jit
def report(is_bad: tl.tensor, flag: tl.tensor) -> tl.tensor:
    """Sets the fault flag and gives 0 if any segment is bad, and otherwise gives 1."""
    is_valid = 1 - tl.max(is_bad.to(tl.int32), axis=0)
    tl.store(flag, _BAD_OFFSETS, mask=is_valid == 0)
    return is_valid


@triton.jit
def count_blocks(offsets: Offsets, segment: tl.tensor, is_valid: tl.tensor, blocking: tl.tuple) -> tl.tensor:
    rows_per_query, rows_per_key, block_rows = blocking
    q_first, q_end = _bounds(offsets.queries, segment, offsets.sequences, is_valid)
    kv_first, kv_end = _bounds(offsets.keys, segment, offsets.sequences, is_valid)
    return tl.cdiv(((q_end - q_first) * rows_per_query + (kv_end - kv_first) * rows_per_key).to(tl.int32), block_rows)


@triton.jit
def describe(offsets: Offsets, segment: tl.tensor, is_valid: tl.tensor, by_keys: tl.tensor) -> tl.tuple:
    """The first query and their count, the same for the keys, and whether the segment is a sequence."""
    q_first, q_end = _bounds(offsets.queries, segment, offsets.sequences, is_valid)
    kv_first, kv_end = _bounds(offsets.keys, segment, offsets.sequences, is_valid)
    is_sequence = ((segment >= 1) & (segment <= offsets.sequences)).to(tl.int32)
    q_len = (q_end - q_first).to(tl.int32) * tl.where(by_keys, is_sequence, 1)
    kv_len = (kv_end - kv_first).to(tl.int32) * tl.where(by_keys, 1, is_sequence)
    return q_first.to(tl.int32), q_len, kv_first.to(tl.int32), kv_len, is_sequence


@triton.jit(do_not_specialize=range(2, 13))
def list_blocks(
    table: tl.tensor,
    ends: tl.tensor,
    flag: tl.tensor,
    q_offsets: tl.tensor,
    kv_offsets: tl.tensor,
    sequences: tl.tensor,
    max_q_len: tl.tensor,
    max_kv_len: tl.tensor,
    q_total: tl.tensor,
    kv_total: tl.tensor,
    rows_per_query: tl.tensor,
    rows_per_key: tl.tensor,
    block_rows: tl.tensor,
    USE_PDL: tl.constexpr,
) -> None:
    offsets = Offsets((q_offsets, q_total, max_q_len), (kv_offsets, kv_total, max_kv_len), sequences)
    lanes, is_bad = tl.arange(0, _LANES), tl.zeros((_LANES,), tl.int1)
    release_and_wait(USE_PDL)
    for first in range(0, sequences + 2, _LANES):
        is_bad |= are_bad(offsets, first + lanes)
    is_valid = report(is_bad, flag)

    count = 0
    for first in range(0, sequences + 2, _LANES):
        blocks = count_blocks(offsets, first + lanes, is_valid, (rows_per_query, rows_per_key, block_rows))
        tl.store(ends + first + lanes, count + tl.cumsum(blocks, axis=0), mask=first + lanes < sequences + 2)
        count += tl.sum(blocks)
    tl.store(table, count)
    tl.debug_barrier()

    for first in range(0, count, _LANES):
        block = first + lanes
        # Bisects for the first segment that ends after the block.
        segment, span = tl.zeros((_LANES,), tl.int32), sequences + 2
        while span > 1:
            segment += tl.where(tl.load(ends + segment + span // 2 - 1) <= block, span // 2, 0)
            span -= span // 2
        rank = block - tl.load(ends + segment - 1, mask=segment > 0, other=0)
        fields = (rank,) + describe(offsets, segment, is_valid, rows_per_key != 0)  # noqa: RUF005 - Triton has no *
        for field in tl.static_range(FIELDS):
            tl.store(table + 1 + block.to(tl.int64) * FIELDS + field, fields[field], mask=block < count)
