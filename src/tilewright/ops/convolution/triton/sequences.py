"""Device functions that find a token's sequence, and where that sequence's state lies. They trust no index."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.ops._common.sequences import BAD_OFFSETS

_BAD_OFFSETS = tl.constexpr(BAD_OFFSETS.code)
_LANES = tl.constexpr(512)


class Sequences(NamedTuple):
    """With no offsets they are equally long. With no slots, each reads and writes the state of its own index."""

    offsets: tl.tensor
    slots: tl.tensor
    count: tl.tensor
    tokens: tl.tensor
    pool: tl.tensor


class Span(NamedTuple):
    """A sequence. One that is padding, has a bad index or does not exist has the `target` -1, and gives `fill`."""

    start: tl.tensor
    length: tl.tensor
    source: tl.tensor
    target: tl.tensor
    fill: tl.tensor


@triton.jit
def check_offsets(sequences: Sequences, flag: tl.tensor) -> tl.tensor:
    """1 if they are all good. Otherwise 0, and the fault is flagged."""
    is_valid = tl.full((), 1, tl.int32)
    if sequences.offsets is not None:
        is_bad = tl.zeros((_LANES,), tl.int32)
        for first in range(0, sequences.count + 1, _LANES):
            at = first + tl.arange(0, _LANES)
            start = tl.load(sequences.offsets + at, mask=at <= sequences.count, other=0)
            stop = tl.load(sequences.offsets + at + 1, mask=at < sequences.count, other=sequences.tokens)
            is_bad |= ((start < 0) | (stop < start)).to(tl.int32)
        is_valid = 1 - tl.max(is_bad)
        tl.store(flag, _BAD_OFFSETS, mask=is_valid == 0)
    return is_valid


@triton.jit
def span_of(sequences: Sequences, index: tl.tensor, is_valid: tl.tensor) -> Span:
    """`index` may be a tile. One past the last sequence is none, and so is every one if the offsets are bad."""
    exists = index < sequences.count * is_valid
    index = index.to(tl.int64)
    if sequences.offsets is None:
        each = sequences.tokens // tl.maximum(sequences.count, 1)
        start, length = index * each, tl.where(exists, each, 0)
    else:
        start = tl.load(sequences.offsets + index, mask=exists, other=0).to(tl.int64)
        length = tl.load(sequences.offsets + index + 1, mask=exists, other=0) - start
    fill = tl.zeros_like(index).to(tl.float32) + tl.where(is_valid != 0, 0.0, float("nan"))
    if sequences.slots is None:
        source = tl.where(exists, index, -1)
        target = source
    else:
        source = tl.load(sequences.slots + index, mask=exists, other=-1).to(tl.int64)
        target = tl.load(sequences.slots + sequences.count + index, mask=exists, other=-1).to(tl.int64)
        in_pool = (tl.minimum(source, target) >= -1) & (tl.maximum(source, target) < sequences.pool)
        source, target = tl.where(in_pool & (target >= 0), source, -1), tl.where(in_pool, target, -1)
        fill = tl.where(in_pool, fill, float("nan"))
    return Span(start, length, source, target, fill)


@triton.jit
def sequence_of(sequences: Sequences, token: tl.tensor) -> tl.tensor:
    """For a token of no sequence, this is their count or more."""
    if sequences.offsets is None:
        index = token // tl.maximum(sequences.tokens // tl.maximum(sequences.count, 1), 1)
    else:
        index, remaining = tl.zeros_like(token), sequences.count + 1
        while remaining > 1:
            half = remaining // 2
            index = tl.where(tl.load(sequences.offsets + index + half) <= token, index + half, index)
            remaining -= half
        index = tl.where(token < tl.load(sequences.offsets), sequences.count, index)
    return index
