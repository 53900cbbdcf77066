"""Top-p by rejection sampling, with no sort and no search for the threshold.

Top-p keeps a token if the larger logits have less than p of the mass. So a round reads the row once, and sums the mass
above the pivot, which is the token drawn last. If that is under the target, the pivot is accepted. If not, no token at
or under it is kept, and the candidate, the draw among those above it, becomes the pivot. The noise is the same in
every round, so this ends at the best token that top-p keeps, after ln(1 / p) rejections on average.

A launch is one round, and skips a row that has accepted. With one split a row, it loops until the row accepts.
Each split leaves its partial results in four int64 planes of `(rows, num_splits)`. Masses are fixed-point there, so
their sum does not depend on the number of splits, and a row draws the same token in any batch.
"""

import triton
import triton.language as tl

from tilewright.ops.sampling.triton.scoring import (
    NO_TOKEN,
    best_of_splits,
    fixed_point,
    gumbel_argmax,
    key_above,
    load_keys,
    masses_of,
    nucleus_mass,
    packed_key,
    row_seed,
)
from tilewright.ops.sampling.triton.settings import REJECTION, filters_of, method_of
from tilewright.ops.sampling.triton.top_k import kth_key
from tilewright.runtime.triton.pdl import wait_for_inputs

NUM_PARTIALS = 4


@triton.jit
def _load_partials(
    partials: tl.tensor, row: tl.tensor, rows: tl.tensor, num_splits: tl.tensor, BLOCK_SPLITS: tl.constexpr
) -> tl.tuple:
    """The pivot, the target, the candidate and the mass above the pivot. With no splits, those before any round."""
    plane, slots = rows.to(tl.int64) * num_splits, tl.arange(0, BLOCK_SPLITS)
    pivot = tl.load(partials + row * num_splits, mask=num_splits > 0, other=NO_TOKEN)
    target_mass = tl.load(partials + plane + row * num_splits, mask=num_splits > 0, other=0)
    candidate = best_of_splits(partials + 2 * plane, row, num_splits, BLOCK_SPLITS)
    mass = tl.sum(tl.load(partials + 3 * plane + row * num_splits + slots, mask=slots < num_splits, other=0))
    return pivot, target_mass, candidate, mass


@triton.jit
def _store_partials(partials: tl.tensor, values: tl.tuple) -> None:
    for plane in tl.static_range(len(values)):
        tl.store(partials + plane * tl.num_programs(0).to(tl.int64) + tl.program_id(0), values[plane])


@triton.jit(
    do_not_specialize=["maxima_splits", "previous_splits", "num_splits", "state_stride", "state_step", "top_k"],
)
def rejection_round_kernel(
    logits: tl.tensor,
    maxima: tl.tensor,
    histograms: tl.tensor,
    previous: tl.tensor,
    partials: tl.tensor,
    maxima_splits: tl.tensor,
    previous_splits: tl.tensor,
    num_splits: tl.tensor,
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
    KEY_BITS: tl.constexpr,
    RADIX_BITS: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    row, split = (tl.program_id(0) // num_splits).to(tl.int64), tl.program_id(0) % num_splits
    row_start = logits + row * row_stride
    wait_for_inputs(USE_PDL)
    if settings is not None:  # noqa: SIM102
        if method_of(settings, row, MAX_K, VOCAB) != REJECTION:
            return
    inverse_temperature, top_k, top_p, min_gap = filters_of(settings, row, temperature, top_k, top_p, min_p, VOCAB)
    pivot, target_mass, candidate, mass = _load_partials(
        previous, row, tl.num_programs(0) // num_splits, previous_splits, BLOCK_SPLITS
    )
    is_pending = (pivot == NO_TOKEN) | (mass >= target_mass)
    mass = tl.where(is_pending, mass, 0)
    while is_pending:
        max_key = packed_key(best_of_splits(maxima, row, maxima_splits, BLOCK_SPLITS))
        scoring = max_key, inverse_temperature, min_gap, row_seed(state, state_stride, state_step, row)
        # The first round has no pivot, and sums all that top-k keeps.
        if pivot == NO_TOKEN:
            target_mass = nucleus_mass(mass, top_p)
        pivot = candidate
        if pivot == NO_TOKEN:
            threshold = kth_key(histograms, row, top_k, KEY_BITS, KEY_BITS, RADIX_BITS)
        else:
            threshold = key_above(pivot, row_start)

        candidate, mass = tl.full([], NO_TOKEN, tl.int64), tl.full([], 0, tl.int64)
        for block in range(split, tl.where(threshold <= max_key, (VOCAB + BLOCK - 1) // BLOCK, 0), num_splits):
            columns = block * BLOCK + tl.arange(0, BLOCK)
            keys = load_keys(row_start, columns, VOCAB)
            block_mass = tl.sum(masses_of(threshold, keys, max_key, inverse_temperature))
            # Noise is most of the work, and lifts no token that has no mass. Few blocks have any above a pivot.
            if block_mass > 0:
                mass += fixed_point(block_mass)
                candidate = tl.maximum(candidate, gumbel_argmax(keys, columns, threshold, scoring, VOCAB))
        is_pending = (num_splits == 1) & ((pivot == NO_TOKEN) | (mass >= target_mass))
    _store_partials(partials, (pivot, target_mass, candidate, mass))
