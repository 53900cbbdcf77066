"""The draw under top-p, by trial and error, with no sort and no search for the threshold.

Top-p keeps a token if the larger logits have less than p of the mass. So a trial reads the row once, and sums the
mass above the `holder`, the best token so far. If that falls short of the goal, the holder is drawn. If not, no token
at or under it is kept, and the `challenger`, the best one above it, takes its place. The noise is the same in every
trial, so this ends at the best token that top-p keeps, after ln(1 / p) failures on average.

A launch is one trial, and passes a settled row by. With one part a row, it goes on until the row is settled.
Each part leaves a record: four int64 planes of `(rows, parts)`. Masses are fixed-point numbers there, so their sum
does not depend on the count of parts, and a row draws the same token in any batch.
"""

import triton
import triton.language as tl

from tilewright.ops.sampling.triton.keys import (
    NO_CANDIDATE,
    best_candidate,
    candidate_key,
    key_above,
    load_keys,
    mass_from,
)
from tilewright.ops.sampling.triton.noise import best_entrant, stream_of
from tilewright.ops.sampling.triton.tally import kth_key
from tilewright.runtime.triton.pdl import wait_for_inputs

RECORD_PLANES = 4
_TOP_MASS = tl.constexpr(2.0**32)


@triton.jit
def _read_record(
    record: tl.tensor, row: tl.tensor, rows: tl.tensor, parts: tl.tensor, PART_SLOTS: tl.constexpr
) -> tl.tuple:
    """With no parts, the record before the first trial."""
    plane, slots = rows.to(tl.int64) * parts, tl.arange(0, PART_SLOTS)
    holder = tl.load(record + row * parts, mask=parts > 0, other=NO_CANDIDATE)
    goal = tl.load(record + plane + row * parts, mask=parts > 0, other=0)
    challenger = best_candidate(record + 2 * plane, row, parts, PART_SLOTS)
    mass = tl.sum(tl.load(record + 3 * plane + row * parts + slots, mask=slots < parts, other=0))
    return holder, goal, challenger, mass


@triton.jit
def _write_record(record: tl.tensor, values: tl.tuple) -> None:
    for plane in tl.static_range(len(values)):
        tl.store(record + plane * tl.num_programs(0).to(tl.int64) + tl.program_id(0), values[plane])


@triton.jit(
    do_not_specialize=["peak_parts", "earlier_parts", "parts", "state_stride", "state_step", "top_k"],
)
def trial_kernel(
    logits: tl.tensor,
    peaks: tl.tensor,
    tallies: tl.tensor,
    earlier: tl.tensor,
    record: tl.tensor,
    peak_parts: tl.tensor,
    earlier_parts: tl.tensor,
    parts: tl.tensor,
    state: tl.tensor,
    row_stride: tl.tensor,
    state_stride: tl.tensor,
    state_step: tl.tensor,
    inverse_temperature: tl.tensor,
    top_k: tl.tensor,
    least_gap: tl.tensor,
    top_p: tl.tensor,
    KEY_BITS: tl.constexpr,
    DIGIT_BITS: tl.constexpr,
    PART_SLOTS: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    row, part = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts
    row_start = logits + row * row_stride
    wait_for_inputs(USE_PDL)
    holder, goal, challenger, mass = _read_record(earlier, row, tl.num_programs(0) // parts, earlier_parts, PART_SLOTS)
    is_open = (holder == NO_CANDIDATE) | (mass >= goal)
    mass = tl.where(is_open, mass, 0)
    while is_open:
        top = candidate_key(best_candidate(peaks, row, peak_parts, PART_SLOTS))
        race = top, inverse_temperature, least_gap, stream_of(state, state_stride, state_step, row)
        # The first trial has no holder, and weighs all that top-k keeps. The goal is never 0, so the top is kept.
        if holder == NO_CANDIDATE:
            goal = tl.maximum((mass.to(tl.float32) * top_p).to(tl.int64), 1)
        holder = challenger
        if holder == NO_CANDIDATE:
            floor = kth_key(tallies, row, top_k, KEY_BITS, KEY_BITS, DIGIT_BITS)
        else:
            floor = key_above(holder, row_start)

        challenger, mass = tl.full([], NO_CANDIDATE, tl.int64), tl.full([], 0, tl.int64)
        for block in range(part, tl.where(floor <= top, (VOCAB + BLOCK - 1) // BLOCK, 0), parts):
            columns = block * BLOCK + tl.arange(0, BLOCK)
            keys = load_keys(row_start, columns, VOCAB)
            block_mass = mass_from(floor, keys, top, inverse_temperature)
            # Noise is most of the work, and lifts no token that has no mass. Few blocks have any above a holder.
            if block_mass > 0:
                mass += (block_mass * _TOP_MASS).to(tl.int64)
                challenger = tl.maximum(challenger, best_entrant(keys, columns, floor, race, VOCAB))
        is_open = (parts == 1) & ((holder == NO_CANDIDATE) | (mass >= goal))
    _write_record(record, (holder, goal, challenger, mass))
