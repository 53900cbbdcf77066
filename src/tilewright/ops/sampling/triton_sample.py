"""token = argmax(gap + noise) over the tokens that the filters keep; greedy is argmax(logit).

One row must fill the GPU, so it is cut into parts, a program each. Programs never wait for each other: a launch
writes a value for each part, and every program of the next launch reduces those again, in a fixed order.

A filter's threshold is the largest key at or above which the weight reaches a goal. For top-k a token weighs 1, and
for top-p its mass. Each launch of `tally_kernel` tries every value of the threshold's next digit at once. It writes
`(rows, PARTS + 1, DIGITS)` tallies: for each part the weight at or above each pivot, and last the pivots' bits.
Digit 0 needs no trial, so its slot holds the part's whole weight.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.operands import refuse_float64
from tilewright.ops.sampling import contract
from tilewright.ops.sampling.triton_keys import (
    NAN_KEY,
    NO_CANDIDATE,
    best_candidate,
    candidate_column,
    candidate_key,
    candidates_of,
    gaps_of,
    key_of,
    load_keys,
)
from tilewright.ops.sampling.triton_noise import advance, gumbel, stream_of
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.chaining import chained, wait_for_inputs
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.layout import as_rows
from tilewright.spec import ceil_div, clamp, dtype_of, next_power_of_two


class Plan(NamedTuple):
    block: int
    parts: int  # at most
    digit_bits: int
    warps: int


@launch_rule("triton.sample")
def plan(vocab: int) -> Plan:
    block = clamp(next_power_of_two(vocab), 32, 2048)
    return Plan(block, parts=128, digit_bits=4, warps=clamp(block // 256, 1, 8))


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
    VOCAB: tl.constexpr,
    PARTS: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row, part = _place(PARTS)
    wait_for_inputs(CHAINED)
    best = tl.full([BLOCK], NO_CANDIDATE, tl.int64)
    for step in range(STEPS):
        columns = _columns(part, step, STEPS, BLOCK)
        # A column past the end is a NaN to the right of a real one, so it never wins.
        keys = load_keys(logits + row * row_stride, columns, VOCAB)
        best = tl.maximum(best, candidates_of(keys, tl.minimum(columns, VOCAB)))
    tl.store(peaks + row * PARTS + part, tl.max(best))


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
    a, b = stream_of(state + row * state_stride, state_step, tl.where(state_stride == 0, row, 0))
    top = candidate_key(best_candidate(peaks, row, PARTS, PART_SLOTS))
    by_count = _threshold(counts, row, top_k, False, PARTS, PART_SLOTS, DIGITS)
    by_mass = _threshold(masses, row, top_p, True, PARTS, PART_SLOTS, DIGITS)
    threshold = tl.minimum(tl.maximum(by_count, by_mass), top)

    best = tl.full([BLOCK], NO_CANDIDATE, tl.int64)
    for step in range(STEPS):
        columns = _columns(part, step, STEPS, BLOCK)
        keys = load_keys(logits + row * row_stride, columns, VOCAB)
        gaps = gaps_of(keys, top, inverse_temperature)
        is_kept = (columns < VOCAB) & (keys >= threshold) & (gaps >= least_gap)
        scores = key_of(gaps + gumbel(a, b, columns))
        best = tl.maximum(best, tl.where(is_kept, candidates_of(scores, columns), NO_CANDIDATE))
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


def _state_strides(state: torch.Tensor | None) -> tuple[int, int]:
    """From one row's state to the next, which is 0 if they share one, and from word to word."""
    return (0, 0) if state is None else (state.stride(0) if state.ndim == 2 else 0, state.stride(-1))


class _Rows:
    """The logits, cut into parts."""

    def __init__(self, logits: torch.Tensor) -> None:
        refuse_float64("sample", logits)
        self.shape, vocab = logits.shape[:-1], logits.shape[-1]
        self.count = math.prod(self.shape)
        self.logits, self.stride = as_rows(logits)
        block, most_parts, self.digit_bits, warps = plan(vocab)
        steps = ceil_div(vocab, block * most_parts)
        self.parts = ceil_div(vocab, block * steps)
        self.part_slots = next_power_of_two(self.parts)
        self.programs = self.count * self.parts
        self.chained = chained(logits.device)
        self.constants = {"VOCAB": vocab, "PARTS": self.parts, "STEPS": steps, "BLOCK": block, "num_warps": warps}
        self.constants |= self.chained

    def peaks(self) -> torch.Tensor:
        peaks = new_output(self.logits, (self.count, self.parts), torch.int64)
        launch(peak_kernel, self.programs, self.logits, peaks, self.stride, **self.constants)
        return peaks

    def search(
        self, peaks: torch.Tensor, counts: torch.Tensor | None, values: tuple[float, ...], *, by_mass: bool
    ) -> torch.Tensor | None:
        """The tallies of a threshold's last digit."""
        tallies = None
        for known_bits in range(0, contract.SIGNIFICANT_BITS[dtype_of(self.logits)], self.digit_bits):
            earlier = (counts, tallies) if by_mass else (tallies, None)
            tallies = new_output(self.logits, (self.count, self.parts + 1, 1 << self.digit_bits), torch.float32)
            launch(
                tally_kernel, self.programs, self.logits, peaks, *earlier, tallies, self.stride, known_bits, *values,
                BY_MASS=by_mass, DIGIT_BITS=self.digit_bits, PART_SLOTS=self.part_slots, **self.constants,
            )  # fmt: skip
        return tallies

    def pick(self, winners: torch.Tensor, state: torch.Tensor | None) -> torch.Tensor:
        tokens = new_output(self.logits, self.shape, torch.int32)
        # With no rows, a shared state still advances.
        programs = max(self.count, int(state is not None and state.ndim == 1))
        launch(
            pick_kernel, programs, tokens, winners, state, self.count, *_state_strides(state),
            PARTS=self.parts, PART_SLOTS=self.part_slots, num_warps=1, **self.chained,
        )  # fmt: skip
        return tokens


def greedy(logits: torch.Tensor) -> torch.Tensor:
    rows = _Rows(logits)
    return rows.pick(rows.peaks(), None)


def draw(
    logits: torch.Tensor, state: torch.Tensor, temperature: float, top_k: int, top_p: float, min_p: float
) -> torch.Tensor:
    rows = _Rows(logits)
    values = contract.inverse_temperature(temperature), float(top_k), float(top_p)
    peaks = rows.peaks()
    counts = rows.search(peaks, None, values, by_mass=False) if top_k else None
    masses = rows.search(peaks, counts, values, by_mass=True) if top_p < 1 else None
    winners = new_output(logits, peaks.shape, torch.int64)
    launch(
        draw_kernel, rows.programs,
        rows.logits, peaks, counts, masses, state, winners, rows.stride, *_state_strides(state), *values,
        contract.least_gap(min_p), DIGITS=1 << rows.digit_bits, PART_SLOTS=rows.part_slots, **rows.constants,
    )  # fmt: skip
    return rows.pick(winners, state)
