"""Tells each program of an attention kernel which block of which sequence is its own.

A dense batch needs only arithmetic. A packed batch is addressed as one long item, and one program first checks its
offsets and lists its blocks, so that an empty sequence or a loose bound on the lengths costs the other kernels nothing.
The rows before the first offset and after the last are listed as two more segments, whose results are 0.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.attention import contract
from tilewright.ops.attention.triton_plan import grid_plan
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.launch import fault_flag, launch
from tilewright.spec import ceil_div

_BAD_LENGTH = tl.constexpr(contract.OUT_OF_RANGE.code)
_BAD_OFFSETS = tl.constexpr(contract.BAD_OFFSETS.code)
# A schedule is the count of blocks, and then this many numbers for each.
_FIELDS = tl.constexpr(6)
_LANES = tl.constexpr(1024)


class Schedule(NamedTuple):
    table: torch.Tensor | None
    blocks: int  # to launch programs for; if the table lists more, they take several turns


@triton.jit
def _segment(side: tl.tuple, index: tl.tensor, sequences: tl.tensor, is_valid: tl.tensor) -> tl.tuple:
    """Its first row and its end, among the bounds 0, *offsets, total. Offsets that are not valid all count as 0."""
    offsets, total = side
    first = tl.load(offsets + index - 1, mask=(index >= 1) & (index <= sequences + 1), other=0) * is_valid
    end = tl.load(offsets + index, mask=index <= sequences, other=0) * is_valid
    return tl.where(index > sequences + 1, total, first), tl.where(index > sequences, total, end)


@triton.jit(do_not_specialize=range(5, 13))
def list_blocks(
    table: tl.tensor,
    ends: tl.tensor,
    q_offsets: tl.tensor,
    kv_offsets: tl.tensor,
    flag: tl.tensor,
    sequences: tl.tensor,
    q_total: tl.tensor,
    kv_total: tl.tensor,
    max_q_len: tl.tensor,
    max_kv_len: tl.tensor,
    rows_per_query: tl.tensor,
    rows_per_key: tl.tensor,
    block_rows: tl.tensor,
) -> None:
    queries, keys, lanes = (q_offsets, q_total), (kv_offsets, kv_total), tl.arange(0, _LANES)
    is_bad = tl.zeros((_LANES,), tl.int1)
    for first in range(0, sequences + 2, _LANES):
        index = first + lanes
        q_first, q_end = _segment(queries, index, sequences, 1)
        kv_first, kv_end = _segment(keys, index, sequences, 1)
        is_long = (q_end - q_first > max_q_len) | (kv_end - kv_first > max_kv_len)
        is_bad |= (q_end < q_first) | (kv_end < kv_first) | (is_long & (index >= 1) & (index <= sequences))
    is_valid = 1 - tl.max(is_bad.to(tl.int32))
    tl.store(flag, _BAD_OFFSETS, mask=is_valid == 0)

    count = 0
    for first in range(0, sequences + 2, _LANES):
        index = first + lanes
        q_first, q_end = _segment(queries, index, sequences, is_valid)
        kv_first, kv_end = _segment(keys, index, sequences, is_valid)
        rows = (q_end - q_first) * rows_per_query + (kv_end - kv_first) * rows_per_key
        blocks = tl.cdiv(rows.to(tl.int32), block_rows)
        tl.store(ends + index, count + tl.cumsum(blocks, axis=0), mask=index < sequences + 2)
        count += tl.sum(blocks)
    tl.store(table, count)
    tl.debug_barrier()

    for first in range(0, count, _LANES):
        block = first + lanes
        # Bisects for the first segment that ends after the block.
        index, span = tl.zeros((_LANES,), tl.int32), sequences + 2
        while span > 1:
            index += tl.where(tl.load(ends + index + span // 2 - 1) <= block, span // 2, 0)
            span -= span // 2
        q_first, q_end = _segment(queries, index, sequences, is_valid)
        kv_first, kv_end = _segment(keys, index, sequences, is_valid)
        is_sequence = ((index >= 1) & (index <= sequences)).to(tl.int32)
        rank = block - tl.load(ends + index - 1, mask=index > 0, other=0)
        q_len = (q_end - q_first) * tl.where(rows_per_key == 0, 1, is_sequence)
        kv_len = (kv_end - kv_first) * tl.where(rows_per_key == 0, is_sequence, 1)
        fields = rank, q_first, q_len, kv_first, kv_len, is_sequence
        for field in tl.static_range(_FIELDS):
            tl.store(table + 1 + block.to(tl.int64) * _FIELDS + field, fields[field].to(tl.int32), mask=block < count)


@triton.jit
def count_turns(table: tl.tensor, programs_per_block: tl.tensor) -> tl.tensor:
    turns = 1
    if table is not None:
        turns = tl.cdiv(tl.load(table) * programs_per_block - tl.program_id(0), tl.num_programs(0))
    return turns


@triton.jit
def _load_length(
    lengths: tl.tensor, item: tl.tensor, default: tl.tensor, capacity: tl.tensor, flag: tl.tensor
) -> tl.tensor:
    length = default
    if lengths is not None:
        loaded = tl.load(lengths + item)
        is_valid = (loaded >= 0) & (loaded <= capacity)
        tl.store(flag, _BAD_LENGTH, mask=~is_valid)
        length = tl.where(is_valid, loaded, 0).to(tl.int32)
    return length


@triton.jit
def valid_keys(
    item: tl.tensor, capacity: tl.tensor, kv_start: tl.tensor, kv_len: tl.tensor, flag: tl.tensor
) -> tl.tuple:
    """Their start and their end."""
    start = _load_length(kv_start, item, tl.zeros_like(item), capacity, flag)
    return start, _load_length(kv_len, item, capacity, capacity, flag)


@triton.jit
def locate(block: tl.tensor, table: tl.tensor, sizes: tl.tuple, blocks: tl.tensor, COHORT: tl.constexpr) -> tl.tuple:
    """The block's item and its rank there, the first query and their count, and the first key and their count.

    The last result is 0 for rows of no sequence. A dense item has `blocks` blocks, and a cohort's items take turns,
    so that all their blocks of rank 0, which have the most work, start first.
    """
    batch, q_len, key_count = sizes
    zero = tl.zeros_like(block)
    if table is not None:
        entry = table + 1 + block.to(tl.int64) * _FIELDS
        item, rank, q_first, q_len = zero, tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
        kv_first, key_count, is_sequence = tl.load(entry + 3), tl.load(entry + 4), tl.load(entry + 5)
    else:
        item, rank = block // (blocks * COHORT) * COHORT, block % (blocks * COHORT)
        if COHORT > 1:
            members = tl.minimum(batch - item, COHORT)
            item, rank = item + rank % members, rank // members
        q_first, kv_first, is_sequence = zero, zero, zero + 1
    return item, rank, q_first, q_len, kv_first, key_count, is_sequence


def schedule(
    q: torch.Tensor, k: torch.Tensor, packing: contract.Packing | None, block_rows: int, *, by_keys: bool = False
) -> Schedule:
    """Blocks of keys, or of queries times the heads that share a KV head."""
    rows_per_query = 0 if by_keys else q.shape[2] // k.shape[2]
    rows = k.shape[1] if by_keys else q.shape[1] * rows_per_query
    whole = ceil_div(rows, block_rows)
    if packing is None:
        return Schedule(None, q.shape[0] * whole)
    sequences = packing.q_offsets.shape[0] - 1
    # Each segment may end in a part of a block.
    parts = min(sequences + 2, rows)
    table = new_output(q, (1 + (whole + parts) * _FIELDS.value,), torch.int32)
    launch(
        list_blocks, 1, table, new_output(q, (sequences + 2,), torch.int32),
        packing.q_offsets.contiguous(), packing.kv_offsets.contiguous(), fault_flag(q),
        sequences, q.shape[1], k.shape[1], packing.max_q_len, packing.max_kv_len,
        rows_per_query, int(by_keys), block_rows, num_warps=8,
    )  # fmt: skip
    return Schedule(table, grid_plan(whole, parts).programs)
