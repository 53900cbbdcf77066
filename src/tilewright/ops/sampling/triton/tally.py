"""The k-th largest key of each row, a digit at a time, for a top-k that is too large for a shortlist.

Each launch counts, among the keys that start with the digits known so far, those with each value of the next one.
A row's parts add their counts into `tallies`, of shape `(rows, digits in a key, values of a digit)`, which starts as
zeros. Sums of integers are the same in any order.
"""

import triton
import triton.language as tl

from tilewright.ops.sampling.triton.keys import NAN_KEY, load_keys
from tilewright.runtime.triton.pdl import wait_for_inputs


@triton.jit
def _cells(
    tallies: tl.tensor, row: tl.tensor, known_bits: tl.tensor, KEY_BITS: tl.constexpr, DIGIT_BITS: tl.constexpr
) -> tl.tensor:
    DIGITS: tl.constexpr = (KEY_BITS + DIGIT_BITS - 1) // DIGIT_BITS
    return tallies + ((row * DIGITS + known_bits // DIGIT_BITS) << DIGIT_BITS) + tl.arange(0, 1 << DIGIT_BITS)


@triton.jit
def kth_key(
    tallies: tl.tensor,
    row: tl.tensor,
    top_k: tl.tensor,
    known_bits: tl.tensor,
    KEY_BITS: tl.constexpr,
    DIGIT_BITS: tl.constexpr,
) -> tl.tensor:
    """Its first `known_bits`, and zeros after them. With no tallies, the lowest key."""
    key = tl.full([], NAN_KEY, tl.int32)
    if tallies is not None:
        values = tl.arange(0, 1 << DIGIT_BITS)
        for bits in range(0, known_bits, DIGIT_BITS):
            counts = tl.load(_cells(tallies, row, bits, KEY_BITS, DIGIT_BITS))
            is_above = tl.sum(counts) - tl.cumsum(counts) + counts < top_k
            digit = tl.max(tl.where(is_above, 0, values)).to(tl.uint32)
            top_k -= tl.sum(tl.where(is_above, counts, 0))
            # Keys are signed and start at -2^31, so the first digit's top bit flips the sign.
            key ^= (digit << (32 - DIGIT_BITS) >> tl.cast(bits, tl.uint32)).to(tl.int32, bitcast=True)
    return key


@triton.jit(do_not_specialize=["parts", "top_k", "known_bits"])
def tally_kernel(
    logits: tl.tensor,
    tallies: tl.tensor,
    row_stride: tl.tensor,
    parts: tl.tensor,
    top_k: tl.tensor,
    known_bits: tl.tensor,
    KEY_BITS: tl.constexpr,
    DIGIT_BITS: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    row, part = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts
    wait_for_inputs(USE_PDL)
    prefix, shift = kth_key(tallies, row, top_k, known_bits, KEY_BITS, DIGIT_BITS), known_bits.to(tl.uint32)
    counts = tl.zeros([1 << DIGIT_BITS], tl.int32)
    for block in range(part, (VOCAB + BLOCK - 1) // BLOCK, parts):
        # Columns past the end count as the lowest key, which changes no rank up to the vocabulary's size.
        keys = load_keys(logits + row * row_stride, block * BLOCK + tl.arange(0, BLOCK), VOCAB)
        unknown = (keys ^ prefix).to(tl.uint32, bitcast=True)
        has_prefix = unknown << shift >> shift == unknown
        if tl.max(has_prefix.to(tl.int32)) != 0:
            digits = (unknown << shift >> (32 - DIGIT_BITS)).to(tl.int32)
            counts += tl.histogram(digits, 1 << DIGIT_BITS, mask=has_prefix)
    tl.atomic_add(_cells(tallies, row, known_bits, KEY_BITS, DIGIT_BITS), counts, mask=counts != 0, sem="relaxed")
