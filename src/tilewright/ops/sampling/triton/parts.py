"""token = argmax(gap + noise) over the tokens that the filters keep; greedy is argmax(logit).

Even one row must fill the GPU, so its blocks are dealt out to `parts` programs, which are fewer where rows are many.
Programs never wait for each other: a launch writes a value for each part, and the next launch reduces those again.
"""

import triton
import triton.language as tl

from tilewright.ops.sampling.triton.keys import (
    NO_CANDIDATE,
    best_candidate,
    candidate_column,
    candidate_key,
    candidates_of,
    key_of,
    load_values,
)
from tilewright.ops.sampling.triton.noise import advance, best_entrant, stream_of
from tilewright.ops.sampling.triton.tally import kth_key
from tilewright.runtime.triton.layout import aligned
from tilewright.runtime.triton.pdl import wait_for_inputs

# Logits in a wide load.
_VECTOR = tl.constexpr(8)
_NO_COLUMN = tl.constexpr(2**31 - 1)


@triton.jit(do_not_specialize=["parts"])
def peak_kernel(
    logits: tl.tensor,
    peaks: tl.tensor,
    row_stride: tl.tensor,
    parts: tl.tensor,
    AS_TOKEN: tl.constexpr,
    RAGGED: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """RAGGED rows start anywhere. Their aligned body is read in wide loads, and the few logits at its ends singly."""
    row, part = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts
    start, offsets = row * row_stride, tl.arange(0, BLOCK)
    wait_for_inputs(USE_PDL)
    if RAGGED:
        body = aligned(start + (_VECTOR - 1), _VECTOR)
        head = (body - start).to(tl.int32)
        length = aligned(VOCAB - head, _VECTOR)
        ends = tl.arange(0, 2 * _VECTOR)
        # Spare ones repeat the last column. Past it, they could also pass 2^31.
        ends = tl.where(ends < head, ends, length + tl.minimum(ends, VOCAB - 1 - length))
        end_values = load_values(logits + start, ends, VOCAB)
    else:
        body, head, length = start, 0, VOCAB

    # Compared as floats, in half the instructions that keys would take.
    best, blocks = tl.full([BLOCK], float("nan"), tl.float32), tl.full([BLOCK], part, tl.int32)
    for block in range(part, (VOCAB + BLOCK - 1) // BLOCK, parts):
        values = load_values(logits + body, block * BLOCK + offsets, length).to(tl.float32)
        is_better = (values == values) & ~(values <= best)
        best, blocks = tl.where(is_better, values, best), tl.where(is_better, block, blocks)
    keys = key_of(best)
    top = tl.max(keys)
    place = tl.min(tl.where(keys == top, blocks * BLOCK + offsets, _NO_COLUMN))
    # A column past the end is a NaN to the right of a real one, so it never wins.
    peak = candidates_of(top, head + place)
    if RAGGED:
        peak = tl.maximum(peak, tl.max(candidates_of(key_of(end_values), ends)))
    tl.store(peaks + tl.program_id(0), candidate_column(peak) if AS_TOKEN else peak)


@triton.jit(do_not_specialize=["parts", "state_stride", "state_step", "top_k"])
def draw_kernel(
    logits: tl.tensor,
    peaks: tl.tensor,
    tallies: tl.tensor,
    winners: tl.tensor,
    parts: tl.tensor,
    state: tl.tensor,
    row_stride: tl.tensor,
    state_stride: tl.tensor,
    state_step: tl.tensor,
    inverse_temperature: tl.tensor,
    top_k: tl.tensor,
    least_gap: tl.tensor,
    KEY_BITS: tl.constexpr,
    DIGIT_BITS: tl.constexpr,
    PART_SLOTS: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (VOCAB + BLOCK - 1) // BLOCK
    row, part = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts
    row_start, offsets = logits + row * row_stride, tl.arange(0, BLOCK)
    wait_for_inputs(USE_PDL)
    # Each block is loaded a step ahead, so that the first does not wait for the peaks.
    ahead = load_values(row_start, part * BLOCK + offsets, VOCAB)
    top = candidate_key(best_candidate(peaks, row, parts, PART_SLOTS))
    race = top, inverse_temperature, least_gap, stream_of(state, state_stride, state_step, row)
    floor = kth_key(tallies, row, top_k, KEY_BITS, KEY_BITS, DIGIT_BITS)
    best = tl.full([], NO_CANDIDATE, tl.int64)
    for block in range(part, BLOCKS, parts):
        keys = key_of(ahead)
        ahead = load_values(row_start, tl.minimum(block + parts, BLOCKS - 1) * BLOCK + offsets, VOCAB)
        best = tl.maximum(best, best_entrant(keys, block * BLOCK + offsets, floor, race, VOCAB))
    tl.store(winners + tl.program_id(0), best)


@triton.jit(do_not_specialize=["rows", "parts", "state_stride", "state_step"])
def pick_kernel(
    tokens: tl.tensor,
    winners: tl.tensor,
    state: tl.tensor,
    rows: tl.tensor,
    parts: tl.tensor,
    state_stride: tl.tensor,
    state_step: tl.tensor,
    PART_SLOTS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    wait_for_inputs(USE_PDL)
    if row < rows:
        tl.store(tokens + row, candidate_column(best_candidate(winners, row, parts, PART_SLOTS)))
    if state is not None:  # noqa: SIM102, because this test is made when compiling and the next when running
        if (row == 0) | (state_stride != 0):
            advance(state + row * state_stride, state_step)
