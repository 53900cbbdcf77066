"""The draw under top-k, from a list of little more than k tokens, so that the row is read about once.

Column c belongs to lane c mod LANES, and a first launch finds each lane's maximum. If k lanes reach some floor, then
so do k tokens, and no token under the floor is kept. So one program a row reads only those lanes again, and lists
their tokens that reach it. On that list it finds top-k's threshold, a bit at a time, and holds the trials of
`triton_nucleus.py`. The first HELD logits stay in registers. Only many ties make the list longer, and then the rest is
read again at each step. If it outgrows its ROOM, the whole row serves as the list.

A row's scratch holds the maxima, the lanes that reach the floor, and the list's columns.
"""

import triton
import triton.language as tl

from tilewright.ops.sampling.triton.keys import NAN_KEY, NO_CANDIDATE, key_above, least_live_key, load_keys, mass_from
from tilewright.ops.sampling.triton.noise import best_entrant, stream_of
from tilewright.runtime.triton.pdl import wait_for_inputs


@triton.jit
def maxima_kernel(
    logits: tl.tensor,
    scratch: tl.tensor,
    row_stride: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
    ROOM: tl.constexpr,
    TILE_STEPS: tl.constexpr,
    TILE_LANES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    TILES: tl.constexpr = LANES // TILE_LANES
    row = (tl.program_id(0) // TILES).to(tl.int64)
    lanes = tl.program_id(0) % TILES * TILE_LANES + tl.arange(0, TILE_LANES)
    wait_for_inputs(USE_PDL)
    maxima = tl.full([TILE_STEPS, TILE_LANES], NAN_KEY, tl.int32)
    for step in range(0, (VOCAB + LANES - 1) // LANES, TILE_STEPS):
        columns = (step + tl.arange(0, TILE_STEPS))[:, None] * LANES + lanes[None, :]
        maxima = tl.maximum(maxima, load_keys(logits + row * row_stride, columns, VOCAB))
    tl.store(scratch + row * (2 * LANES + ROOM) + lanes, tl.max(maxima, axis=0))


@triton.jit
def _append(cells: tl.tensor, length: tl.tensor, values: tl.tensor, mask: tl.tensor, ROOM: tl.constexpr) -> tl.tensor:
    """Returns the new length, which counts what had no room too."""
    counts = mask.to(tl.int32)
    places = length + tl.cumsum(counts) - 1
    tl.store(cells + places, values, mask=mask & (places < ROOM))
    return length + tl.sum(counts)


@triton.jit
def _listed(shortlist: tl.tuple, start: tl.tensor, COUNT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """COUNT keys of the list, and their columns."""
    row_start, cells, stored, _, vocab = shortlist
    places = start + tl.arange(0, COUNT)
    columns = tl.load(cells + places, mask=places < stored, other=vocab)
    columns = tl.where(stored == 0, places, columns)
    return load_keys(row_start, columns, vocab), columns


@triton.jit
def _floor_of(
    keys: tl.tensor, rest: tl.tuple, least: tl.tensor, most: tl.tensor, KEY_BITS: tl.constexpr, REREAD: tl.constexpr
) -> tl.tensor:
    """A key that from `least` to `most` tokens reach. Where ties leave none, the largest that `least` reach."""
    floor = tl.full([], NAN_KEY, tl.int32)
    # Keys are signed and the search starts at -2^31, so the first bit flips the sign.
    bit = floor.to(tl.uint32, bitcast=True)
    while bit >> (32 - KEY_BITS) != 0:
        pivot = floor ^ bit.to(tl.int32, bitcast=True)
        count = tl.sum((keys >= pivot).to(tl.int32))
        if rest is not None:
            for start in range(keys.shape[0], rest[3], REREAD):
                count += tl.sum((_listed(rest, start, REREAD)[0] >= pivot).to(tl.int32))
        floor = tl.where(count >= least, pivot, floor)
        bit = tl.where((count >= least) & (count <= most), 0, bit >> 1)
    return floor


@triton.jit
def _trial(
    floor: tl.tensor, held: tl.tuple, shortlist: tl.tuple, race: tl.tuple, VOCAB: tl.constexpr, REREAD: tl.constexpr
) -> tl.tuple:
    """The best of the tokens at or above `floor`, and their mass."""
    keys, columns = held
    best, mass = best_entrant(keys, columns, floor, race, VOCAB), mass_from(floor, keys, race[0], race[1])
    for start in range(keys.shape[0], shortlist[3], REREAD):
        more_keys, more_columns = _listed(shortlist, start, REREAD)
        best = tl.maximum(best, best_entrant(more_keys, more_columns, floor, race, VOCAB))
        mass += mass_from(floor, more_keys, race[0], race[1])
    return best, mass


@triton.jit(do_not_specialize=["state_stride", "state_step", "top_k"])
def shortlist_kernel(
    logits: tl.tensor,
    scratch: tl.tensor,
    winners: tl.tensor,
    state: tl.tensor,
    row_stride: tl.tensor,
    state_stride: tl.tensor,
    state_step: tl.tensor,
    inverse_temperature: tl.tensor,
    top_k: tl.tensor,
    least_gap: tl.tensor,
    top_p: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
    ROOM: tl.constexpr,
    SIFTED: tl.constexpr,
    HELD: tl.constexpr,
    KEY_BITS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    STEPS: tl.constexpr = (VOCAB + LANES - 1) // LANES
    # Logits of the list's rest that are read at once. HELD alone would take a thousand steps through a row of ties.
    REREAD: tl.constexpr = max(HELD, min(LANES // 2, 2048))
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    row_start, scratch = logits + row * row_stride, scratch + row * (2 * LANES + ROOM)
    lane_cells, cells = scratch + LANES, scratch + 2 * LANES
    wait_for_inputs(USE_PDL)
    stream = stream_of(state, state_stride, state_step, row)
    maxima = tl.load(scratch + lanes)
    top = tl.max(maxima)
    floor = _floor_of(maxima, None, top_k, top_k + top_k // 8, KEY_BITS, REREAD)
    # Without this bound, a row with fewer than k tokens left by a mask would list them all.
    floor = tl.maximum(floor, least_live_key(top, inverse_temperature))
    lane_count = _append(lane_cells, 0, lanes, maxima >= floor, LANES)
    tl.debug_barrier()

    length = 0
    for first in range(tl.cdiv(lane_count * STEPS, SIFTED)):
        # Neighbouring threads take neighbouring lanes, which share cache lines.
        places = first * SIFTED + tl.arange(0, SIFTED)
        steps = places // lane_count
        columns = tl.where(steps < STEPS, steps * LANES + tl.load(lane_cells + (places - steps * lane_count)), VOCAB)
        is_listed = (load_keys(row_start, columns, VOCAB) >= floor) & (columns < VOCAB)
        length = _append(cells, length, columns, is_listed, ROOM)
    tl.debug_barrier()

    shortlist = row_start, cells, tl.where(length > ROOM, 0, length), tl.where(length > ROOM, VOCAB, length), VOCAB
    held, race = _listed(shortlist, 0, HELD), (top, inverse_temperature, least_gap, stream)
    floor = _floor_of(held[0], shortlist, top_k, top_k, KEY_BITS, REREAD)
    holder, goal, is_open = tl.full([], NO_CANDIDATE, tl.int64), 0.0, tl.full([], True, tl.int1)
    while is_open:
        challenger, mass = _trial(floor, held, shortlist, race, VOCAB, REREAD)
        is_beaten = mass >= goal
        # Any mass above a holder has the top's 1 in it.
        goal = tl.where(holder == NO_CANDIDATE, tl.maximum(top_p * mass, 1.0), goal)
        holder = tl.where(is_beaten, challenger, holder)
        floor, is_open = key_above(holder, row_start), is_beaten & (top_p < 1)
    tl.store(winners + row, holder)
