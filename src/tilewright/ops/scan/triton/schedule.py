"""Which tokens each chunk and each sequence has.

A dense batch needs only arithmetic. With offsets or slots, one program checks them and fills tables, so that no
other kernel meets a bad index. Its *segments* are the tokens before the first offset, the sequences, and the tokens
after the last offset. If any offset is bad, the last segment has every token.

A *status* is 1 in a sequence, 0 in padding, whose results are 0, and -1 after a bad index, whose results are NaN.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops._common.sequences import BAD_OFFSETS
from tilewright.ops.scan.contract import BAD_SLOT
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.launch import fault_flag, launch, target_of
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div

_BAD_OFFSETS, _BAD_SLOT = tl.constexpr(BAD_OFFSETS.code), tl.constexpr(BAD_SLOT.code)
_LANES = tl.constexpr(512)
_SEGMENT_FIELDS, _CHUNK_FIELDS = tl.constexpr(6), tl.constexpr(3)


@triton.jit
def _bound(offsets: tl.tensor, index: tl.tensor, sizes: tl.tuple) -> tl.tensor:
    """Entry `index` of 0, *offsets, tokens."""
    sequences, length, tokens = sizes
    if offsets is None:
        bound = tl.maximum(index - 1, 0).to(tl.int64) * length
    else:
        bound = tl.load(offsets + index - 1, mask=(index >= 1) & (index <= sequences + 1), other=0).to(tl.int64)
    return tl.where(index > sequences + 1, tokens, bound)


@triton.jit
def _append(items: tl.tensor, count: tl.tensor, values: tl.tensor, is_kept: tl.tensor) -> tl.tensor:
    tl.store(items + count + tl.cumsum(is_kept.to(tl.int32), 0), values, mask=is_kept)
    return count + tl.sum(is_kept.to(tl.int32))


@triton.jit(do_not_specialize=["sequences", "length", "tokens", "pool", "shortest", "chunk_length"])
def list_chunks(
    segments: tl.tensor,
    chunks: tl.tensor,
    carried: tl.tensor,
    stepped: tl.tensor,
    offsets: tl.tensor,
    slots: tl.tensor,
    flag: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    tokens: tl.tensor,
    pool: tl.tensor,
    shortest: tl.tensor,
    chunk_length: tl.tensor,
    USE_PDL: tl.constexpr,
) -> None:
    """The lists start with their counts. A sequence of under `shortest` tokens has no chunks, and is `stepped`."""
    lanes, sizes = tl.arange(0, _LANES), (sequences, length, tokens)
    wait_for_inputs(USE_PDL)
    is_valid = 1
    for start in range(0, sequences + 2, _LANES):
        in_order = _bound(offsets, start + lanes, sizes) <= _bound(offsets, start + lanes + 1, sizes)
        is_valid = tl.minimum(is_valid, tl.min(in_order.to(tl.int32)))
    tl.store(flag, _BAD_OFFSETS, mask=is_valid == 0)

    num_chunks, num_carried, num_stepped = 0, 0, 0
    for start in range(0, sequences + 2, _LANES):
        segment = start + lanes
        first = tl.where(segment > sequences + 1, tokens, _bound(offsets, segment, sizes) * is_valid).to(tl.int32)
        end = tl.where(segment > sequences, tokens, _bound(offsets, segment + 1, sizes) * is_valid).to(tl.int32)
        is_sequence = (segment >= 1) & (segment <= sequences)
        status, source, target = (is_sequence.to(tl.int32) + 1) * is_valid - 1, segment - 1, segment - 1
        if slots is not None:
            source = tl.load(slots + segment - 1, mask=is_sequence, other=-1)
            target = tl.load(slots + sequences + segment - 1, mask=is_sequence, other=-1)
            is_bad = (tl.minimum(source, target) < -1) | (tl.maximum(source, target) >= pool)
            tl.store(flag, _BAD_SLOT, mask=tl.max(is_bad.to(tl.int32)) > 0)
            status = tl.where(is_bad, -1, tl.where(target == -1, tl.minimum(status, 0), status))
            source, target = tl.where(status == 1, source, -1), tl.where(status == 1, target, -1)
        is_short = is_sequence & (end - first < shortest)
        count = tl.where(is_short, 0, tl.cdiv(end - first, chunk_length))
        fields = first, end - first, status, num_chunks + tl.cumsum(count, 0) - count, source, target
        for field in tl.static_range(_SEGMENT_FIELDS):
            tl.store(segments + segment * _SEGMENT_FIELDS + field, fields[field], mask=segment < sequences + 2)
        num_carried = _append(carried, num_carried, segment - 1, is_sequence & ~is_short & (target >= 0))
        num_stepped = _append(stepped, num_stepped, segment - 1, is_short & ((target >= 0) | (end > first)))
        num_chunks += tl.sum(count)
    tl.store(chunks, num_chunks)
    tl.store(carried, num_carried)
    tl.store(stepped, num_stepped)
    tl.debug_barrier()

    for start in range(0, num_chunks, _LANES):
        chunk = start + lanes
        # Bisects for the last segment that starts at or before the chunk.
        owner, span = tl.zeros((_LANES,), tl.int32), sequences + 2
        while span > 1:
            owner += tl.where(tl.load(segments + (owner + span // 2) * _SEGMENT_FIELDS + 3) <= chunk, span // 2, 0)
            span -= span // 2
        record, entry = segments + owner * _SEGMENT_FIELDS, chunks + 1 + chunk * _CHUNK_FIELDS
        before = (chunk - tl.load(record + 3)) * chunk_length
        tl.store(entry, tl.load(record) + before, mask=chunk < num_chunks)
        tl.store(entry + 1, tl.minimum(tl.load(record + 1) - before, chunk_length), mask=chunk < num_chunks)
        tl.store(entry + 2, tl.load(record + 2), mask=chunk < num_chunks)


@triton.jit
def find_chunk(chunks: tl.tensor, chunk: tl.tensor, length: tl.tensor, CHUNK: tl.constexpr) -> tl.tuple:
    """Its first token, their count and the status. Past the last chunk, the count is 0."""
    if chunks is None:
        sequence, before = chunk // tl.cdiv(length, CHUNK), chunk % tl.cdiv(length, CHUNK) * CHUNK
        first, count, status = sequence * length + before, tl.minimum(length - before, CHUNK), 1
    else:
        entry = chunks + 1 + chunk * _CHUNK_FIELDS
        first, count, status = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
        count = tl.where(chunk < tl.load(chunks), count, 0)
    return first.to(tl.int64), count, status


class Sequence(NamedTuple):
    first: tl.tensor
    length: tl.tensor
    status: tl.tensor
    first_chunk: tl.tensor
    source: tl.tensor  # the state that it starts from, or -1
    target: tl.tensor


@triton.jit
def find_sequence(segments: tl.tensor, index: tl.tensor, length: tl.tensor, CHUNK: tl.constexpr) -> Sequence:
    if segments is None:
        first, status, first_chunk = index * length, 1, index * tl.cdiv(length, CHUNK)
        source, target = index, index
    else:
        record = segments + (index + 1) * _SEGMENT_FIELDS
        first, length, status = tl.load(record), tl.load(record + 1), tl.load(record + 2)
        first_chunk, source, target = tl.load(record + 3), tl.load(record + 4), tl.load(record + 5)
    first, first_chunk = tl.cast(first, tl.int64), tl.cast(first_chunk, tl.int64)
    return Sequence(first, length, status, first_chunk, tl.cast(source, tl.int64), tl.cast(target, tl.int64))


@triton.jit
def filler(status: tl.tensor) -> tl.tensor:
    """Every result, where the status is not 1."""
    return tl.where(status < 0, float("nan"), 0.0)


class Schedule(NamedTuple):
    segments: torch.Tensor | None
    chunks: torch.Tensor | None
    carried: torch.Tensor | None  # the sequences whose state goes from chunk to chunk
    stepped: torch.Tensor | None  # the short ones that have a token or a state to store
    sequences: int
    length: int  # of a dense batch's sequences
    tokens: int
    max_chunks: int
    at_once: int  # how many carried sequences get programs. Any more take turns


def make_schedule(
    log_decay: torch.Tensor,
    offsets: torch.Tensor | None,
    chunk: int,
    *,
    shortest: int,
    slots: torch.Tensor | None = None,
    pool: int = 0,
) -> Schedule:
    if offsets is None:
        sequences, length, heads = log_decay.shape
        tokens, max_chunks, at_once = sequences * length, sequences * ceil_div(length, chunk), sequences
        if slots is None:
            return Schedule(None, None, None, None, sequences, length, tokens, max_chunks, at_once)
    else:
        (tokens, heads), sequences, length = log_decay.shape, offsets.shape[0] - 1, 0
        max_chunks = min(tokens // chunk + sequences + 2, tokens)
        # Most sequences of a model's step are short, and a program that finds no work still holds an SM for a while.
        at_once = min(sequences, max(tokens // 256, ceil_div(2 * target_of(log_decay.device).num_sms, max(heads, 1))))
    sizes = (sequences + 2) * _SEGMENT_FIELDS.value, 1 + max_chunks * _CHUNK_FIELDS.value, 1 + sequences, 1 + sequences
    segments, chunks, carried, stepped = (new_output(log_decay, (size,), torch.int32) for size in sizes)
    offsets, slots = (None if x is None else x.contiguous() for x in (offsets, slots))
    launch(
        list_chunks, 1, segments, chunks, carried, stepped, offsets, slots, fault_flag(log_decay),
        sequences, length, tokens, pool, shortest, chunk, num_warps=8,
        **with_pdl(log_decay.device),
    )  # fmt: skip
    return Schedule(segments, chunks, carried, stepped, sequences, length, tokens, max_chunks, at_once)
