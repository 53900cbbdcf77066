"""Tells each program of an attention kernel which block of which sequence is its own.

A dense batch needs only arithmetic, and a packed one has a table of its blocks. The launch that writes the table takes
as long as a short forward pass, so with few sequences that pass has none, and each program reads the offsets itself.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.attention import contract
from tilewright.ops.attention.triton.config import grid_plan
from tilewright.ops.attention.triton.offsets import (
    FIELDS,
    Offsets,
    are_bad,
    count_blocks,
    describe,
    list_blocks,
    report,
)
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.launch import fault_flag, launch
from tilewright.runtime.triton.pdl import with_pdl
from tilewright.spec import ceil_div

_BAD_LENGTH = tl.constexpr(contract.OUT_OF_RANGE.code)
# A segment for each thread of a warp.
FEW_SEGMENTS = tl.constexpr(32)
OFFSET_NAMES = ["q_offsets", "kv_offsets", "sequences", "max_q_len", "max_kv_len"]


class Schedule(NamedTuple):
    table: torch.Tensor | None
    blocks: int  # to launch programs for; if there are more, they take several turns
    most_blocks: int


@triton.jit
def count_turns(programs: tl.tensor) -> tl.tensor:
    return tl.cdiv(programs - tl.program_id(0), tl.num_programs(0))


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
    item: tl.tensor,
    q_len: tl.tensor,
    capacity: tl.tensor,
    kv_start: tl.tensor,
    kv_len: tl.tensor,
    q_start: tl.tensor,
    flag: tl.tensor,
) -> tl.tuple:
    """Their start, their end, and the position of the first query among them."""
    start = _load_length(kv_start, item, 0 * item, capacity, flag)
    length = _load_length(kv_len, item, capacity, capacity, flag)
    return start, length, _load_length(q_start, item, length - q_len, capacity, flag)


@triton.jit
def locate(block: tl.tensor, table: tl.tensor, sizes: tl.tuple, blocks: tl.tensor, COHORT: tl.constexpr) -> tl.tuple:
    """The block's item and its rank there, the first query and their count, and the first key and their count.

    The last result is 0 for rows of no sequence. A dense item has `blocks` blocks, and a cohort's items take turns,
    so that all their blocks of rank 0, which have the most work, start first.
    """
    batch, q_len, key_count = sizes
    zero = 0 * block
    if table is not None:
        entry = table + 1 + block.to(tl.int64) * FIELDS
        item, rank, q_first, q_len = zero, tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
        kv_first, key_count, is_sequence = tl.load(entry + 3), tl.load(entry + 4), tl.load(entry + 5)
    else:
        item, rank = block // (blocks * COHORT) * COHORT, block % (blocks * COHORT)
        if COHORT > 1:
            members = tl.minimum(batch - item, COHORT)
            item, rank = item + rank % members, rank // members
        q_first, kv_first, is_sequence = zero, zero, zero + 1
    return item, rank, q_first, q_len, kv_first, key_count, is_sequence


@triton.jit
def survey(table: tl.tensor, offsets: Offsets, lanes: tl.tensor, flag: tl.tensor, blocking: tl.tuple) -> tl.tuple:
    """A packed batch's count of blocks, and what `locate_packed` needs. There are FEW_SEGMENTS `lanes`."""
    if offsets.sequences + 2 <= FEW_SEGMENTS:
        is_valid = report(are_bad(offsets, lanes), flag)
        blocks = count_blocks(offsets, lanes, is_valid, blocking)
        count, ends = tl.sum(blocks, axis=0), tl.cumsum(blocks, axis=0)
    else:
        count, ends, is_valid = tl.load(table), lanes, 1
    return count, (ends, is_valid)


@triton.jit
def locate_packed(block: tl.tensor, table: tl.tensor, offsets: Offsets, surveyed: tl.tuple) -> tl.tuple:
    """As `locate`, for a block of rows."""
    ends, is_valid = surveyed
    if offsets.sequences + 2 <= FEW_SEGMENTS:
        segment = tl.sum((ends <= block).to(tl.int32), axis=0)
        rank = block - tl.max(tl.where(ends <= block, ends, 0), axis=0)
        place = (0 * block, rank) + describe(offsets, segment, is_valid, False)  # noqa: RUF005 - Triton has no *
    else:
        place = locate(block, table, (1, 0, 0), 0, 1)
    return place


def offset_arguments(packing: contract.Packing | None) -> tuple[torch.Tensor | int | None, ...]:
    """For a kernel's OFFSET_NAMES."""
    if packing is None:
        return (None,) * len(OFFSET_NAMES)
    q_offsets, kv_offsets, *longest = packing
    return q_offsets.contiguous(), kv_offsets.contiguous(), q_offsets.shape[0] - 1, *longest


def schedule(
    q: torch.Tensor,
    k: torch.Tensor,
    packing: contract.Packing | None,
    block_rows: int,
    *,
    by_keys: bool = False,
    surveys: bool = False,
) -> Schedule:
    """Blocks of keys, or of queries times the heads that share a KV head. `surveys` is for a kernel that does."""
    rows_per_query = 0 if by_keys else q.shape[2] // k.shape[2]
    rows = k.shape[1] if by_keys else q.shape[1] * rows_per_query
    whole = ceil_div(rows, block_rows)
    if packing is None:
        return Schedule(None, q.shape[0] * whole, q.shape[0] * whole)
    segments = packing.q_offsets.shape[0] + 1
    # Each segment may end in a part of a block.
    parts = min(segments, rows)
    table = new_output(q, (1 + (whole + parts) * FIELDS.value,), torch.int32)
    # With no rows, no other kernel would check the offsets.
    if not surveys or segments > FEW_SEGMENTS.value or rows == 0:
        launch(
            list_blocks, 1, table, new_output(q, (segments,), torch.int32), fault_flag(q), *offset_arguments(packing),
            q.shape[1], k.shape[1], rows_per_query, int(by_keys), block_rows, num_warps=8, **with_pdl(q.device),
        )  # fmt: skip
    return Schedule(table, grid_plan(whole, parts).programs, whole + parts)
