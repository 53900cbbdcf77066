"""token = argmax(gap + noise) over the tokens that the filters keep; greedy is argmax(logit).

One row must fill the GPU, so it is cut into parts, a program each. Programs never wait for each other: a launch
writes a value for each part, and every program of the next launch reduces those again, in a fixed order.

A filter's threshold is the largest key at or above which the weight reaches a goal. For top-k a token weighs 1, and
for top-p its mass. Each launch of `tally_kernel` tries every value of the threshold's next digit at once. It writes
`(rows, PARTS + 1, DIGITS)` tallies: for each part the weight at or above each pivot, and last the pivots' bits.
Digit 0 needs no trial, so its slot holds the part's whole weight.
"""

import triton
import triton.language as tl

from tilewright.ops.sampling.triton_keys import (
    NAN_KEY,
    NO_CANDIDATE,
    best_candidate,
    candidate_column,
    candidate_key,
    candidates_of,
    gaps_of,
    load_keys,
)
from tilewright.ops.sampling.triton_noise import advance, entrants, stream_of
from tilewright.runtime.triton.chaining import wait_for_inputs


@triton.jit
def _place(PARTS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return (tl.program_id(0) // PARTS).to(tl.int64), tl.program_id(0) % PARTS


@triton.jit
def _columns(part: tl.tensor, step: tl.tensor, STEPS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    return (part.to(tl.int64) * STEPS + step) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _threshold(
    tallies: tl.tensor,
    row: tl.tensor,
    goal: tl.tensor,
    IS_SHARE: tl.constexpr,
    PARTS: tl.constexpr,
    PART_SLOTS: tl.constexpr,
    DIGITS: tl.constexpr,
) -> tl.tensor:
    """The threshold as far as `tallies` settle it. With IS_SHARE, `goal` is a share of the whole weight."""
    if tallies is None:
        threshold = tl.full([], NAN_KEY, tl.int32)
    else:
        parts, digits = tl.arange(0, PART_SLOTS)[:, None], tl.arange(0, DIGITS)
        first = tallies + row * ((PARTS + 1) * DIGITS)
        weights = tl.sum(tl.load(first + parts * DIGITS + digits[None, :], mask=parts < PARTS, other=0.0), axis=0)
        pivots = tl.load(first + PARTS * DIGITS + digits).to(tl.int32, bitcast=True)
        needed = goal * tl.max(weights) if IS_SHARE else goal
        threshold = tl.max(tl.where((weights >= needed) | (digits == 0), pivots, NAN_KEY))
    return threshold


@triton.jit
def peak_kernel(
    logits: tl.tensor,
    peaks: tl.tensor,
    row_stride: tl.tensor,
    AS_TOKEN: tl.constexpr,
    VOCAB: tl.constexpr,
    PARTS: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row, part = _place(PARTS)
    wait_for_inputs(CHAINED)
    start = part.to(tl.int64) * (STEPS * BLOCK)
    first, left = logits + row * row_stride + start, tl.minimum(VOCAB - start, STEPS * BLOCK).to(tl.int32)
    # In 32 bits, since a row that is not aligned is read an element at a time, and instructions are then the limit.
    columns = tl.arange(0, BLOCK)
    best, places = load_keys(first, columns, left), columns
    for _ in range(1, STEPS):
        columns += BLOCK
        keys = load_keys(first, columns, left)
        best, places = tl.maximum(best, keys), tl.where(keys > best, columns, places)
    top = tl.max(best)
    # A column past the end is a NaN to the right of a real one, so it never wins.
    column = start + tl.min(tl.where(best == top, places, STEPS * BLOCK))
    tl.store(peaks + row * PARTS + part, column.to(tl.int32) if AS_TOKEN else candidates_of(top, column))


@triton.jit(do_not_specialize=["known_bits"])
def tally_kernel(
    logits: tl.tensor,
    peaks: tl.tensor,
    counts: tl.tensor,
    masses: tl.tensor,
    tallies: tl.tensor,
    row_stride: tl.tensor,
    known_bits: tl.tensor,
    inverse_temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    BY_MASS: tl.constexpr,
    DIGIT_BITS: tl.constexpr,
    PART_SLOTS: tl.constexpr,
    VOCAB: tl.constexpr,
    PARTS: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    DIGITS: tl.constexpr = 1 << DIGIT_BITS
    row, part = _place(PARTS)
    digits = tl.arange(0, DIGITS)
    wait_for_inputs(CHAINED)
    by_count = _threshold(counts, row, top_k, False, PARTS, PART_SLOTS, DIGITS)
    if BY_MASS:
        top = candidate_key(best_candidate(peaks, row, PARTS, PART_SLOTS))
        prefix = _threshold(masses, row, top_p, True, PARTS, PART_SLOTS, DIGITS)
    else:
        prefix = by_count
    # Keys are signed and the search starts at -2^31, so the first digit's top bit must flip the sign.
    pivots = prefix ^ ((digits.to(tl.uint32) << (32 - DIGIT_BITS)) >> known_bits.to(tl.uint32)).to(tl.int32)
    bounds = tl.where(digits == 0, NAN_KEY, pivots)

    totals = tl.zeros([DIGITS], tl.float32)
    for step in range(STEPS):
        keys = load_keys(logits + row * row_stride, _columns(part, step, STEPS, BLOCK), VOCAB)
        if BY_MASS:
            weights = tl.where(keys >= by_count, tl.exp(gaps_of(keys, top, inverse_temperature)), 0.0)
        else:
            weights = tl.full([BLOCK], 1.0, tl.float32)
        totals += tl.sum(tl.where(keys[None, :] >= bounds[:, None], weights[None, :], 0.0), axis=1)
    first = tallies + row * ((PARTS + 1) * DIGITS)
    tl.store(first + part * DIGITS + digits, totals)
    if part == 0:
        tl.store(first + PARTS * DIGITS + digits, pivots.to(tl.float32, bitcast=True))


@triton.jit(do_not_specialize=["state_stride", "state_step"])
def draw_kernel(
    logits: tl.tensor,
    peaks: tl.tensor,
    counts: tl.tensor,
    masses: tl.tensor,
    state: tl.tensor,
    winners: tl.tensor,
    row_stride: tl.tensor,
    state_stride: tl.tensor,
    state_step: tl.tensor,
    inverse_temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    least_gap: tl.tensor,
    DIGITS: tl.constexpr,
    PART_SLOTS: tl.constexpr,
    VOCAB: tl.constexpr,
    PARTS: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row, part = _place(PARTS)
    wait_for_inputs(CHAINED)
    stream = stream_of(state + row * state_stride, state_step, tl.where(state_stride == 0, row, 0))
    top = candidate_key(best_candidate(peaks, row, PARTS, PART_SLOTS))
    by_count = _threshold(counts, row, top_k, False, PARTS, PART_SLOTS, DIGITS)
    by_mass = _threshold(masses, row, top_p, True, PARTS, PART_SLOTS, DIGITS)
    filters = top, tl.maximum(by_count, by_mass), inverse_temperature, least_gap

    best = tl.full([BLOCK], NO_CANDIDATE, tl.int64)
    for step in range(STEPS):
        columns = _columns(part, step, STEPS, BLOCK)
        keys = load_keys(logits + row * row_stride, columns, VOCAB)
        best = tl.maximum(best, entrants(keys, columns, filters, stream, VOCAB))
    tl.store(winners + row * PARTS + part, tl.max(best))


@triton.jit(do_not_specialize=["rows", "state_stride", "state_step"])
def pick_kernel(
    tokens: tl.tensor,
    winners: tl.tensor,
    state: tl.tensor,
    rows: tl.tensor,
    state_stride: tl.tensor,
    state_step: tl.tensor,
    PARTS: tl.constexpr,
    PART_SLOTS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    wait_for_inputs(CHAINED)
    if row < rows:
        tl.store(tokens + row, candidate_column(best_candidate(winners, row, PARTS, PART_SLOTS)))
    if state is not None:  # noqa: SIM102, because this test is made when compiling and the next when running
        if (row == 0) | (state_stride != 0):
            advance(state + row * state_stride, state_step)
