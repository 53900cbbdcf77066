"""Top-k, in two ways. Neither sorts.

Up to k = 4,096, a row is read about once, and the token is drawn from little more than k candidates. Column c is in
bucket c mod BUCKETS, and a first launch finds each bucket's maximum. If k buckets reach a threshold then so do k
tokens, so none under it is kept. One program a row then reads only those buckets again, and lists the tokens that
reach it. On that list it finds the exact threshold, a bit at a time, and runs the rejection sampling of `top_p.py`.
The first RESIDENT candidates stay in registers. Only many ties make more, which are read again at each step, and past
CAPACITY the whole row serves as the list. A row's scratch holds the maxima, the chosen buckets and the candidates.

A larger k takes a radix select of the k-th key, with a launch for each digit. Among the keys that start with the
digits found so far, a row's splits count the next digit into `histograms`, `(rows, digits, 2^RADIX_BITS)`, which
starts as zeros. The atomics are on integers, so the result is repeatable.
"""

import triton
import triton.language as tl

from tilewright.ops.sampling.triton.scoring import (
    NAN_KEY,
    NO_TOKEN,
    fixed_point,
    gumbel_argmax,
    key_above,
    load_keys,
    masses_of,
    min_live_key,
    nucleus_mass,
    row_seed,
)
from tilewright.ops.sampling.triton.settings import CANDIDATES, filters_of, method_of, radix_top_k
from tilewright.runtime.triton.pdl import wait_for_inputs


@triton.jit
def bucket_maxima_kernel(
    logits: tl.tensor,
    scratch: tl.tensor,
    row_stride: tl.tensor,
    settings: tl.tensor,
    MAX_K: tl.constexpr,
    VOCAB: tl.constexpr,
    BUCKETS: tl.constexpr,
    CAPACITY: tl.constexpr,
    BLOCK_STEPS: tl.constexpr,
    BLOCK_BUCKETS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    TILES: tl.constexpr = BUCKETS // BLOCK_BUCKETS
    row = (tl.program_id(0) // TILES).to(tl.int64)
    buckets = tl.program_id(0) % TILES * BLOCK_BUCKETS + tl.arange(0, BLOCK_BUCKETS)
    wait_for_inputs(USE_PDL)
    if settings is not None:  # noqa: SIM102
        if method_of(settings, row, MAX_K, VOCAB) != CANDIDATES:
            return
    maxima = tl.full([BLOCK_STEPS, BLOCK_BUCKETS], NAN_KEY, tl.int32)
    for step in range(0, (VOCAB + BUCKETS - 1) // BUCKETS, BLOCK_STEPS):
        columns = (step + tl.arange(0, BLOCK_STEPS))[:, None] * BUCKETS + buckets[None, :]
        maxima = tl.maximum(maxima, load_keys(logits + row * row_stride, columns, VOCAB))
    tl.store(scratch + row * (2 * BUCKETS + CAPACITY) + buckets, tl.max(maxima, axis=0))


@triton.jit
def _append(
    slots: tl.tensor, length: tl.tensor, values: tl.tensor, mask: tl.tensor, CAPACITY: tl.constexpr
) -> tl.tensor:
    """Returns the new length, which also counts what did not fit."""
    counts = mask.to(tl.int32)
    places = length + tl.cumsum(counts) - 1
    tl.store(slots + places, values, mask=mask & (places < CAPACITY))
    return length + tl.sum(counts)


@triton.jit
def _load_candidates(candidates: tl.tuple, start: tl.tensor, COUNT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The keys and columns of COUNT candidates."""
    row_start, slots, stored, _, vocab = candidates
    places = start + tl.arange(0, COUNT)
    columns = tl.load(slots + places, mask=places < stored, other=vocab)
    columns = tl.where(stored == 0, places, columns)
    return load_keys(row_start, columns, vocab), columns


@triton.jit
def _find_threshold(
    keys: tl.tensor,
    rest: tl.tuple,
    min_count: tl.tensor,
    max_count: tl.tensor,
    KEY_BITS: tl.constexpr,
    BLOCK_SPILL: tl.constexpr,
) -> tl.tensor:
    """A key that from `min_count` to `max_count` tokens reach. If ties leave none, the largest that enough do."""
    threshold = tl.full([], NAN_KEY, tl.int32)
    # Keys are signed and the search starts at -2^31, so the first bit flips the sign.
    bit = threshold.to(tl.uint32, bitcast=True)
    while bit >> (32 - KEY_BITS) != 0:
        probe = threshold ^ bit.to(tl.int32, bitcast=True)
        count = tl.sum((keys >= probe).to(tl.int32))
        if rest is not None:
            for start in range(keys.shape[0], rest[3], BLOCK_SPILL):
                count += tl.sum((_load_candidates(rest, start, BLOCK_SPILL)[0] >= probe).to(tl.int32))
        threshold = tl.where(count >= min_count, probe, threshold)
        bit = tl.where((count >= min_count) & (count <= max_count), 0, bit >> 1)
    return threshold


@triton.jit
def _rejection_round(
    threshold: tl.tensor,
    resident: tl.tuple,
    candidates: tl.tuple,
    scoring: tl.tuple,
    VOCAB: tl.constexpr,
    BLOCK_SPILL: tl.constexpr,
) -> tl.tuple:
    """The best of the tokens at or above `threshold`, and their mass, which no order of the candidates changes."""
    keys, columns = resident
    best = gumbel_argmax(keys, columns, threshold, scoring, VOCAB)
    mass = tl.sum(fixed_point(masses_of(threshold, keys, scoring[0], scoring[1])))
    for start in range(keys.shape[0], candidates[3], BLOCK_SPILL):
        more_keys, more_columns = _load_candidates(candidates, start, BLOCK_SPILL)
        best = tl.maximum(best, gumbel_argmax(more_keys, more_columns, threshold, scoring, VOCAB))
        mass += tl.sum(fixed_point(masses_of(threshold, more_keys, scoring[0], scoring[1])))
    return best, mass


@triton.jit(do_not_specialize=["state_stride", "state_step", "top_k"])
def top_k_draw_kernel(
    logits: tl.tensor,
    scratch: tl.tensor,
    draws: tl.tensor,
    state: tl.tensor,
    row_stride: tl.tensor,
    state_stride: tl.tensor,
    state_step: tl.tensor,
    settings: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    MAX_K: tl.constexpr,
    VOCAB: tl.constexpr,
    BUCKETS: tl.constexpr,
    CAPACITY: tl.constexpr,
    BLOCK_FILTER: tl.constexpr,
    RESIDENT: tl.constexpr,
    KEY_BITS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    STEPS: tl.constexpr = (VOCAB + BUCKETS - 1) // BUCKETS
    # Candidates past the resident ones are read this many at once, or a row of ties would take a thousand steps.
    BLOCK_SPILL: tl.constexpr = max(RESIDENT, min(BUCKETS // 2, 2048))
    row, buckets = tl.program_id(0).to(tl.int64), tl.arange(0, BUCKETS)
    row_start, scratch = logits + row * row_stride, scratch + row * (2 * BUCKETS + CAPACITY)
    bucket_list, slots = scratch + BUCKETS, scratch + 2 * BUCKETS
    wait_for_inputs(USE_PDL)
    if settings is not None:  # noqa: SIM102
        if method_of(settings, row, MAX_K, VOCAB) != CANDIDATES:
            return
    inverse_temperature, top_k, top_p, min_gap = filters_of(settings, row, temperature, top_k, top_p, min_p, VOCAB)
    seed = row_seed(state, state_stride, state_step, row)
    maxima = tl.load(scratch + buckets)
    max_key = tl.max(maxima)
    threshold = _find_threshold(maxima, None, top_k, top_k + top_k // 8, KEY_BITS, BLOCK_SPILL)
    # Without this bound, a row with fewer than k tokens left by a mask would list them all.
    threshold = tl.maximum(threshold, min_live_key(max_key, inverse_temperature))
    num_buckets = _append(bucket_list, 0, buckets, maxima >= threshold, BUCKETS)
    tl.debug_barrier()

    length = 0
    for first in range(tl.cdiv(num_buckets * STEPS, BLOCK_FILTER)):
        # Neighbouring threads take neighbouring buckets, which share cache lines.
        places = first * BLOCK_FILTER + tl.arange(0, BLOCK_FILTER)
        steps = places // num_buckets
        columns = tl.where(
            steps < STEPS, steps * BUCKETS + tl.load(bucket_list + (places - steps * num_buckets)), VOCAB
        )
        is_candidate = (load_keys(row_start, columns, VOCAB) >= threshold) & (columns < VOCAB)
        length = _append(slots, length, columns, is_candidate, CAPACITY)
    tl.debug_barrier()

    overflows = length > CAPACITY
    candidates = row_start, slots, tl.where(overflows, 0, length), tl.where(overflows, VOCAB, length), VOCAB
    resident, scoring = _load_candidates(candidates, 0, RESIDENT), (max_key, inverse_temperature, min_gap, seed)
    threshold = _find_threshold(resident[0], candidates, top_k, top_k, KEY_BITS, BLOCK_SPILL)
    pivot, target_mass, is_pending = (
        tl.full([], NO_TOKEN, tl.int64),
        tl.full([], 0, tl.int64),
        tl.full([], True, tl.int1),
    )
    while is_pending:
        candidate, mass = _rejection_round(threshold, resident, candidates, scoring, VOCAB, BLOCK_SPILL)
        is_rejected = mass >= target_mass
        target_mass = tl.where(pivot == NO_TOKEN, nucleus_mass(mass, top_p), target_mass)
        pivot = tl.where(is_rejected, candidate, pivot)
        threshold, is_pending = key_above(pivot, row_start), is_rejected & (top_p < 1)
    tl.store(draws + row, pivot)


@triton.jit
def _bins(
    histograms: tl.tensor, row: tl.tensor, known_bits: tl.tensor, KEY_BITS: tl.constexpr, RADIX_BITS: tl.constexpr
) -> tl.tensor:
    DIGITS: tl.constexpr = (KEY_BITS + RADIX_BITS - 1) // RADIX_BITS
    return histograms + ((row * DIGITS + known_bits // RADIX_BITS) << RADIX_BITS) + tl.arange(0, 1 << RADIX_BITS)


@triton.jit
def kth_key(
    histograms: tl.tensor,
    row: tl.tensor,
    top_k: tl.tensor,
    known_bits: tl.tensor,
    KEY_BITS: tl.constexpr,
    RADIX_BITS: tl.constexpr,
) -> tl.tensor:
    """The first `known_bits` of the k-th largest key, and zeros after them. With no k, the lowest key."""
    key = tl.full([], NAN_KEY, tl.int32)
    if histograms is not None:  # noqa: SIM102
        if top_k > 0:
            values = tl.arange(0, 1 << RADIX_BITS)
            for bits in range(0, known_bits, RADIX_BITS):
                counts = tl.load(_bins(histograms, row, bits, KEY_BITS, RADIX_BITS))
                is_above = tl.sum(counts) - tl.cumsum(counts) + counts < top_k
                digit = tl.max(tl.where(is_above, 0, values)).to(tl.uint32)
                top_k -= tl.sum(tl.where(is_above, counts, 0))
                # Keys are signed and start at -2^31, so the first digit's top bit flips the sign.
                key ^= (digit << (32 - RADIX_BITS) >> tl.cast(bits, tl.uint32)).to(tl.int32, bitcast=True)
    return key


@triton.jit(do_not_specialize=["num_splits", "top_k", "known_bits"])
def radix_histogram_kernel(
    logits: tl.tensor,
    histograms: tl.tensor,
    row_stride: tl.tensor,
    num_splits: tl.tensor,
    settings: tl.tensor,
    top_k: tl.tensor,
    known_bits: tl.tensor,
    MAX_K: tl.constexpr,
    KEY_BITS: tl.constexpr,
    RADIX_BITS: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    row, split = (tl.program_id(0) // num_splits).to(tl.int64), tl.program_id(0) % num_splits
    wait_for_inputs(USE_PDL)
    if settings is not None:
        top_k = radix_top_k(settings, row, MAX_K, VOCAB)
        if top_k == 0:
            return
    prefix, shift = kth_key(histograms, row, top_k, known_bits, KEY_BITS, RADIX_BITS), known_bits.to(tl.uint32)
    counts = tl.zeros([1 << RADIX_BITS], tl.int32)
    for block in range(split, (VOCAB + BLOCK - 1) // BLOCK, num_splits):
        # Columns past the end count as the lowest key, which changes no rank up to the vocabulary's size.
        keys = load_keys(logits + row * row_stride, block * BLOCK + tl.arange(0, BLOCK), VOCAB)
        unknown = (keys ^ prefix).to(tl.uint32, bitcast=True)
        has_prefix = unknown << shift >> shift == unknown
        if tl.max(has_prefix.to(tl.int32)) != 0:
            digits = (unknown << shift >> (32 - RADIX_BITS)).to(tl.int32)
            counts += tl.histogram(digits, 1 << RADIX_BITS, mask=has_prefix)
    tl.atomic_add(_bins(histograms, row, known_bits, KEY_BITS, RADIX_BITS), counts, mask=counts != 0, sem="relaxed")
