"""The draw of `triton_parts.py` for a small top-k, in one program a row, which reads the row once.

Column c belongs to lane c mod LANES. If k lanes have a maximum of at least some floor, then so have k tokens, and no
token under the floor is kept. So only the lanes that reach it are listed, about k of them. The thresholds are then
found a bit at a time, on the list alone. Its first HELD logits stay in registers. Only many ties make it longer, and
then the rest is read again for each bit.
"""

import triton
import triton.language as tl

from tilewright.ops.sampling.triton_keys import NAN_KEY, gaps_of, least_live_key, load_keys
from tilewright.ops.sampling.triton_noise import entrants, stream_of
from tilewright.runtime.triton.chaining import wait_for_inputs

_LOADS_IN_FLIGHT = tl.constexpr(4)


@triton.jit
def _listed_logits(
    shortlist: tl.tuple, start: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr, HELD: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """HELD keys of the list, and their columns."""
    row_start, lanes, length = shortlist
    STEPS: tl.constexpr = (VOCAB + LANES - 1) // LANES
    places = start + tl.arange(0, HELD)
    columns = tl.load(lanes + places // STEPS, mask=places < length, other=VOCAB) + places % STEPS * LANES
    return load_keys(row_start, columns, VOCAB), columns


@triton.jit
def _weights(keys: tl.tensor, mass: tl.tuple) -> tl.tensor:
    """1 for each token, or its mass if top-k keeps it."""
    if mass is None:
        weights = tl.full(keys.shape, 1.0, tl.float32)
    else:
        top, by_count, inverse_temperature = mass
        weights = tl.where(keys >= by_count, tl.exp(gaps_of(keys, top, inverse_temperature)), 0.0)
    return weights


@triton.jit
def _weight_from(
    pivot: tl.tensor, held: tl.tuple, rest: tl.tuple, mass: tl.tuple, VOCAB: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """Of the tokens at or above `pivot`."""
    keys, weights = held
    weight = tl.sum(tl.where(keys >= pivot, weights, 0.0))
    if rest is not None:
        for start in range(keys.shape[0], rest[2], keys.shape[0]):
            more, _ = _listed_logits(rest, start, VOCAB, LANES, keys.shape[0])
            weight += tl.sum(tl.where(more >= pivot, _weights(more, mass), 0.0))
    return weight


@triton.jit
def _threshold(
    keys: tl.tensor,
    rest: tl.tuple,
    mass: tl.tuple,
    goal: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
    KEY_BITS: tl.constexpr,
) -> tl.tensor:
    """The largest key at or above which there are `goal` tokens, or with `mass`, that share of the mass."""
    held, threshold = (keys, _weights(keys, mass)), tl.full([], NAN_KEY, tl.int32)
    if mass is not None:
        goal *= _weight_from(threshold, held, rest, mass, VOCAB, LANES)
    # Keys are signed and the search starts at -2^31, so the first bit flips the sign.
    bit = threshold.to(tl.uint32, bitcast=True)
    for _ in range(KEY_BITS):
        pivot = threshold ^ bit.to(tl.int32, bitcast=True)
        threshold = tl.where(_weight_from(pivot, held, rest, mass, VOCAB, LANES) >= goal, pivot, threshold)
        bit >>= 1
    return threshold


@triton.jit(do_not_specialize=["state_stride", "state_step"])
def shortlist_kernel(
    logits: tl.tensor,
    state: tl.tensor,
    listed: tl.tensor,
    winners: tl.tensor,
    row_stride: tl.tensor,
    state_stride: tl.tensor,
    state_step: tl.tensor,
    inverse_temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    least_gap: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
    HELD: tl.constexpr,
    KEY_BITS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    STEPS: tl.constexpr = (VOCAB + LANES - 1) // LANES
    AT_ONCE: tl.constexpr = min(STEPS, _LOADS_IN_FLIGHT)
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    row_start, listed = logits + row * row_stride, listed + row * LANES
    wait_for_inputs(CHAINED)
    maxima = tl.full([LANES], NAN_KEY, tl.int32)
    for step in range(0, STEPS, AT_ONCE):
        for ahead in tl.static_range(AT_ONCE):
            maxima = tl.maximum(maxima, load_keys(row_start, (step + ahead) * LANES + lanes, VOCAB))
    top = tl.max(maxima)
    # Without the second bound, a row with fewer than k tokens left by a mask would list every lane.
    floor = _threshold(maxima, None, None, top_k, VOCAB, LANES, KEY_BITS)
    is_listed = (maxima >= tl.maximum(floor, least_live_key(top, inverse_temperature))).to(tl.int32)
    tl.store(listed + tl.cumsum(is_listed) - 1, lanes, mask=is_listed != 0)
    shortlist = row_start, listed, tl.sum(is_listed) * STEPS
    tl.debug_barrier()

    keys, columns = _listed_logits(shortlist, 0, VOCAB, LANES, HELD)
    threshold = _threshold(keys, shortlist, None, top_k, VOCAB, LANES, KEY_BITS)
    if top_p < 1:
        mass = top, threshold, inverse_temperature
        threshold = tl.maximum(threshold, _threshold(keys, shortlist, mass, top_p, VOCAB, LANES, KEY_BITS))

    filters = top, threshold, inverse_temperature, least_gap
    stream = stream_of(state + row * state_stride, state_step, tl.where(state_stride == 0, row, 0))
    best = tl.max(entrants(keys, columns, filters, stream, VOCAB))
    for start in range(HELD, shortlist[2], HELD):
        keys, columns = _listed_logits(shortlist, start, VOCAB, LANES, HELD)
        best = tl.maximum(best, tl.max(entrants(keys, columns, filters, stream, VOCAB)))
    tl.store(winners + row, best)
