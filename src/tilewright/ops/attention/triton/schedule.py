"""The tile scheduler: which block of which sequence a program works on, longest first.

A dense batch needs only arithmetic. A packed (varlen) batch is addressed as one long sequence, whose *segments* are the
rows before the first offset, the sequences, and the rows after the last offset. The first and the last give results of
0. If any offset is bad, the last has every row, and gives NaN.

One program lists the blocks in a table, so that an empty sequence or a loose bound on the lengths costs other kernels
nothing. That launch takes as long as a short forward pass, so with few sequences the forward kernels skip it and scan
the offsets themselves.

With pages, the table is always made, and a block's first key is its row of the block table instead. Sequences of one
query get no block there. They are listed as `Decodes`, for a launch with the decoding tiles.

A block's *status* is 1 in a sequence, 0 outside any, and -1 where an offset or a length is bad.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.attention import contract
from tilewright.ops.attention.triton.config import grid_config
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.launch import fault_flag, launch
from tilewright.runtime.triton.pdl import release_and_wait, with_pdl
from tilewright.spec import ceil_div

_BAD_OFFSETS = tl.constexpr(contract.BAD_OFFSETS.code)
_LANES = tl.constexpr(1024)
# A table is the count of blocks, and then this many numbers for each.
FIELDS = tl.constexpr(6)
_BAD_LENGTH = tl.constexpr(contract.OUT_OF_RANGE.code)
# A segment for each thread of a warp.
FEW_SEGMENTS = tl.constexpr(32)
OFFSET_NAMES = ["q_offsets", "kv_offsets", "sequences", "max_q_len", "max_kv_len"]


class Offsets(NamedTuple):
    queries: tl.tuple  # their offsets, their total, and the most that a sequence may have
    keys: tl.tuple
    sequences: tl.tensor


class Decodes(NamedTuple):
    """For each sequence of a packed batch: its row of q and its count of keys, or -1 and 0 if it has not one query."""

    rows: torch.Tensor
    lengths: torch.Tensor


@triton.jit
def _bounds(side: tl.tuple, segment: tl.tensor, sequences: tl.tensor, is_valid: tl.tensor) -> tl.tuple:
    """A segment's first row and its end, among 0, *offsets, total. Offsets that are not valid all count as 0."""
    offsets, num_rows, _longest = side
    first = tl.load(offsets + segment - 1, mask=(segment >= 1) & (segment <= sequences + 1), other=0) * is_valid
    end = tl.load(offsets + segment, mask=segment <= sequences, other=0) * is_valid
    return tl.where(segment > sequences + 1, num_rows, first), tl.where(segment > sequences, num_rows, end)


@triton.jit
def are_bad(offsets: Offsets, segment: tl.tensor) -> tl.tensor:
    q_first, q_end = _bounds(offsets.queries, segment, offsets.sequences, 1)
    kv_first, kv_end = _bounds(offsets.keys, segment, offsets.sequences, 1)
    is_long = (q_end - q_first > offsets.queries[2]) | (kv_end - kv_first > offsets.keys[2])
    return (q_end < q_first) | (kv_end < kv_first) | (is_long & (segment >= 1) & (segment <= offsets.sequences))


@triton.jit
def check_segments(is_bad: tl.tensor, flag: tl.tensor) -> tl.tensor:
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
def describe_segment(offsets: Offsets, segment: tl.tensor, is_valid: tl.tensor, by_keys: tl.tensor) -> tl.tuple:
    """The first query and their count, the same for the keys, and the status."""
    q_first, q_end = _bounds(offsets.queries, segment, offsets.sequences, is_valid)
    kv_first, kv_end = _bounds(offsets.keys, segment, offsets.sequences, is_valid)
    is_sequence = ((segment >= 1) & (segment <= offsets.sequences)).to(tl.int32)
    q_len = (q_end - q_first).to(tl.int32) * tl.where(by_keys, is_sequence, 1)
    kv_len = (kv_end - kv_first).to(tl.int32) * tl.where(by_keys, 1, is_sequence)
    return q_first.to(tl.int32), q_len, kv_first.to(tl.int32), kv_len, is_sequence + is_valid - 1


@triton.jit(do_not_specialize=range(4, 15))
def list_blocks(
    table: tl.tensor,
    ends: tl.tensor,
    decode_rows: tl.tensor,
    decode_lengths: tl.tensor,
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
    is_valid = check_segments(is_bad, flag)

    count = 0
    for first in range(0, sequences + 2, _LANES):
        blocks = count_blocks(offsets, first + lanes, is_valid, (rows_per_query, rows_per_key, block_rows))
        if decode_rows is not None:
            q_first, q_len, _kv_first, kv_len, status = describe_segment(offsets, first + lanes, is_valid, False)
            sequence, is_decode = first + lanes - 1, (status == 1) & (q_len == 1)
            exists = (sequence >= 0) & (sequence < sequences)
            tl.store(decode_rows + sequence, tl.where(is_decode, q_first, -1), mask=exists)
            tl.store(decode_lengths + sequence, tl.where(is_decode, kv_len, 0), mask=exists)
            blocks = tl.where(is_decode, 0, blocks)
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
        fields = (rank,) + describe_segment(offsets, segment, is_valid, rows_per_key != 0)  # noqa: RUF005 - Triton has no *
        if decode_rows is not None:
            fields = fields[0], fields[1], fields[2], segment - 1, fields[4], fields[5]
        for field in tl.static_range(FIELDS):
            tl.store(table + 1 + block.to(tl.int64) * FIELDS + field, fields[field], mask=block < count)


class Schedule(NamedTuple):
    table: torch.Tensor | None
    blocks: int  # to launch programs for; if there are more, they take several waves
    max_blocks: int


@triton.jit
def count_waves(programs: tl.tensor) -> tl.tensor:
    return tl.cdiv(programs - tl.program_id(0), tl.num_programs(0))


@triton.jit
def _load_length(
    lengths: tl.tensor,
    batch_idx: tl.tensor,
    default: tl.tensor,
    capacity: tl.tensor,
    status: tl.tensor,
    flag: tl.tensor,
) -> tl.tuple:
    length = default
    if lengths is not None:
        loaded = tl.load(lengths + batch_idx)
        is_valid = (loaded >= 0) & (loaded <= capacity)
        tl.store(flag, _BAD_LENGTH, mask=~is_valid)
        length, status = tl.where(is_valid, loaded, 0).to(tl.int32), tl.where(is_valid, status, -1)
    return length, status


@triton.jit
def valid_keys(
    place: tl.tuple, kv_start: tl.tensor, kv_len: tl.tensor, q_start: tl.tensor, flag: tl.tensor
) -> tl.tuple:
    """For a block that `locate` found: its keys' start and end, the position of query 0, and the status."""
    batch_idx, _rank, _q_first, q_len, _kv_first, capacity, status = place
    start, status = _load_length(kv_start, batch_idx, 0 * batch_idx, capacity, status, flag)
    length, status = _load_length(kv_len, batch_idx, capacity, capacity, status, flag)
    position, status = _load_length(q_start, batch_idx, length - q_len, capacity, status, flag)
    return start, length, position, status


@triton.jit
def nan_if_bad(x: tl.tensor, status: tl.tensor, CAN_FAULT: tl.constexpr) -> tl.tensor:
    if CAN_FAULT:
        x = tl.where(status < 0, float("nan"), x)
    return x


@triton.jit
def locate(block: tl.tensor, table: tl.tensor, sizes: tl.tuple, blocks: tl.tensor, SWIZZLE: tl.constexpr) -> tl.tuple:
    """The block's batch index and its rank there, the first query and their count, and the first key and their count.

    The last result is the status. A dense sequence has `blocks` blocks. Those of SWIZZLE sequences
    are interleaved, so that their blocks of rank 0, which have the most work, start first.
    """
    batch, q_len, kv_capacity = sizes
    zero = 0 * block
    if table is not None:
        entry = table + 1 + block.to(tl.int64) * FIELDS
        batch_idx, rank, q_first, q_len = zero, tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
        kv_first, kv_capacity, status = tl.load(entry + 3), tl.load(entry + 4), tl.load(entry + 5)
    else:
        batch_idx, rank = block // (blocks * SWIZZLE) * SWIZZLE, block % (blocks * SWIZZLE)
        if SWIZZLE > 1:
            members = tl.minimum(batch - batch_idx, SWIZZLE)
            batch_idx, rank = batch_idx + rank % members, rank // members
        q_first, kv_first, status = zero, zero, zero + 1
    return batch_idx, rank, q_first, q_len, kv_first, kv_capacity, status


@triton.jit
def scan_offsets(table: tl.tensor, offsets: Offsets, lanes: tl.tensor, flag: tl.tensor, blocking: tl.tuple) -> tl.tuple:
    """A packed batch's count of blocks, and what `locate_packed` needs. There are FEW_SEGMENTS `lanes`.

    With no offsets, the table is read however few the sequences are.
    """
    if offsets.sequences is not None and offsets.sequences + 2 <= FEW_SEGMENTS:
        is_valid = check_segments(are_bad(offsets, lanes), flag)
        blocks = count_blocks(offsets, lanes, is_valid, blocking)
        count, ends = tl.sum(blocks, axis=0), tl.cumsum(blocks, axis=0)
    else:
        count, ends, is_valid = tl.load(table), lanes, 1
    return count, (ends, is_valid)


@triton.jit
def locate_packed(block: tl.tensor, table: tl.tensor, offsets: Offsets, scanned: tl.tuple) -> tl.tuple:
    """As `locate`, for a block of rows."""
    ends, is_valid = scanned
    if offsets.sequences is not None and offsets.sequences + 2 <= FEW_SEGMENTS:
        segment = tl.sum((ends <= block).to(tl.int32), axis=0)
        rank = block - tl.max(tl.where(ends <= block, ends, 0), axis=0)
        place = (0 * block, rank) + describe_segment(offsets, segment, is_valid, False)  # noqa: RUF005 - Triton has no *
    else:
        place = locate(block, table, (1, 0, 0), 0, 1)
    return place


def offset_arguments(packing: contract.Packing | None) -> tuple[torch.Tensor | int | None, ...]:
    """For a kernel's OFFSET_NAMES."""
    if packing is None:
        return (None,) * len(OFFSET_NAMES)
    q_offsets, kv_offsets, *longest = packing
    return q_offsets.contiguous(), kv_offsets.contiguous(), q_offsets.shape[0] - 1, *longest


def make_schedule(
    q: torch.Tensor,
    k: torch.Tensor,
    packing: contract.Packing | None,
    block_rows: int,
    *,
    by_keys: bool = False,
    kernel_scans: bool = False,
    decodes: Decodes | None = None,
) -> Schedule:
    """Blocks of keys, or of GQA-packed rows. `kernel_scans` says that the kernel calls `scan_offsets`.

    With `decodes`, which this fills, k is a pool of pages.
    """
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
    if not kernel_scans or segments > FEW_SEGMENTS.value or rows == 0:
        launch(
            list_blocks, 1, table, new_output(q, (segments,), torch.int32), *(decodes or (None, None)), fault_flag(q),
            *offset_arguments(packing), q.shape[1], k.shape[1] if decodes is None else contract.MAX_LENGTH,
            rows_per_query, int(by_keys), block_rows, num_warps=8, **with_pdl(q.device),
        )  # fmt: skip
    return Schedule(table, grid_config(whole, parts).programs, whole + parts)
