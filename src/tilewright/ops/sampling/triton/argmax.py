"""token = argmax(gap + Gumbel noise) over the tokens that the filters keep; greedy is argmax(logit).

Even one row must fill the GPU, so its blocks are interleaved among `num_splits` programs, fewer where rows are many.
Programs never wait for each other: a launch writes a packed token for each split, and the next launch reduces those.
"""

import triton
import triton.language as tl

from tilewright.ops.sampling.triton.scoring import (
    NO_TOKEN,
    advance_counter,
    best_of_splits,
    gumbel_argmax,
    key_of,
    load_values,
    pack,
    packed_column,
    packed_key,
    row_seed,
)
from tilewright.ops.sampling.triton.settings import GREEDY, PLAIN_DRAW, filters_of, method_of
from tilewright.ops.sampling.triton.top_k import kth_key
from tilewright.runtime.triton.layout import aligned
from tilewright.runtime.triton.pdl import wait_for_inputs

# Logits in a vectorised load.
_VECTOR = tl.constexpr(8)
_NO_COLUMN = tl.constexpr(2**31 - 1)


@triton.jit(do_not_specialize=["num_splits"])
def argmax_kernel(
    logits: tl.tensor,
    maxima: tl.tensor,
    row_stride: tl.tensor,
    num_splits: tl.tensor,
    AS_TOKEN: tl.constexpr,
    RAGGED: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """RAGGED rows start anywhere. Their aligned body takes vectorised loads, and the logits at its ends scalar ones."""
    row, split = (tl.program_id(0) // num_splits).to(tl.int64), tl.program_id(0) % num_splits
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
    best, blocks = tl.full([BLOCK], float("nan"), tl.float32), tl.full([BLOCK], split, tl.int32)
    for block in range(split, (VOCAB + BLOCK - 1) // BLOCK, num_splits):
        values = load_values(logits + body, block * BLOCK + offsets, length).to(tl.float32)
        is_better = (values == values) & ~(values <= best)
        best, blocks = tl.where(is_better, values, best), tl.where(is_better, block, blocks)
    keys = key_of(best)
    max_key = tl.max(keys)
    place = tl.min(tl.where(keys == max_key, blocks * BLOCK + offsets, _NO_COLUMN))
    # A column past the end is a NaN to the right of a real one, so it never wins.
    packed = pack(max_key, head + place)
    if RAGGED:
        packed = tl.maximum(packed, tl.max(pack(key_of(end_values), ends)))
    tl.store(maxima + tl.program_id(0), packed_column(packed) if AS_TOKEN else packed)


@triton.jit(do_not_specialize=["num_splits", "state_stride", "state_step", "top_k"])
def draw_kernel(
    logits: tl.tensor,
    maxima: tl.tensor,
    histograms: tl.tensor,
    draws: tl.tensor,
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
    BLOCKS: tl.constexpr = (VOCAB + BLOCK - 1) // BLOCK
    row, split = (tl.program_id(0) // num_splits).to(tl.int64), tl.program_id(0) % num_splits
    row_start, offsets = logits + row * row_stride, tl.arange(0, BLOCK)
    wait_for_inputs(USE_PDL)
    if settings is not None:  # noqa: SIM102
        if method_of(settings, row, MAX_K, VOCAB) != PLAIN_DRAW:
            return
    # Each block is prefetched, so that the first does not wait for the maxima.
    prefetched = load_values(row_start, split * BLOCK + offsets, VOCAB)
    inverse_temperature, top_k, top_p, min_gap = filters_of(settings, row, temperature, top_k, top_p, min_p, VOCAB)
    max_key = packed_key(best_of_splits(maxima, row, num_splits, BLOCK_SPLITS))
    scoring = max_key, inverse_temperature, min_gap, row_seed(state, state_stride, state_step, row)
    threshold = kth_key(histograms, row, top_k, KEY_BITS, KEY_BITS, RADIX_BITS)
    best = tl.full([], NO_TOKEN, tl.int64)
    for block in range(split, BLOCKS, num_splits):
        keys = key_of(prefetched)
        prefetched = load_values(row_start, tl.minimum(block + num_splits, BLOCKS - 1) * BLOCK + offsets, VOCAB)
        best = tl.maximum(best, gumbel_argmax(keys, block * BLOCK + offsets, threshold, scoring, VOCAB))
    tl.store(draws + tl.program_id(0), best)


@triton.jit(do_not_specialize=["rows", "num_splits", "state_stride", "state_step"])
def finalize_kernel(
    tokens: tl.tensor,
    draws: tl.tensor,
    state: tl.tensor,
    rows: tl.tensor,
    num_splits: tl.tensor,
    state_stride: tl.tensor,
    state_step: tl.tensor,
    BLOCK_SPLITS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    wait_for_inputs(USE_PDL)
    if row < rows:
        tl.store(tokens + row, packed_column(best_of_splits(draws, row, num_splits, BLOCK_SPLITS)))
    if state is not None:  # noqa: SIM102, because this test is made when compiling and the next when running
        if (row == 0) | (state_stride != 0):
            advance_counter(state + row * state_stride, state_step)


@triton.jit(do_not_specialize=["num_splits", "state_stride", "state_step"])
def finalize_rows_kernel(
    tokens: tl.tensor,
    maxima: tl.tensor,
    draws: tl.tensor,
    pivots: tl.tensor,
    settings: tl.tensor,
    state: tl.tensor,
    num_splits: tl.tensor,
    state_stride: tl.tensor,
    state_step: tl.tensor,
    MAX_K: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    VOCAB: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Takes each row's token from where its method left it."""
    row = tl.program_id(0).to(tl.int64)
    wait_for_inputs(USE_PDL)
    method = method_of(settings, row, MAX_K, VOCAB)
    if method == GREEDY:
        packed = best_of_splits(maxima, row, num_splits, BLOCK_SPLITS)
    else:
        advance_counter(state + row * state_stride, state_step)
        if method == PLAIN_DRAW:  # noqa: SIM108
            packed = best_of_splits(draws, row, num_splits, BLOCK_SPLITS)
        else:
            packed = tl.load(pivots + row)
    tl.store(tokens + row, packed_column(packed))
