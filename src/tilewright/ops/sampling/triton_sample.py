"""Plans and launches sampling: from a shortlist where top-k allows one, and else over the whole row, in parts."""

import math
from typing import NamedTuple

import torch

from tilewright.ops.operands import refuse_float64
from tilewright.ops.sampling import contract
from tilewright.ops.sampling.triton_parts import draw_kernel, peak_kernel, pick_kernel, tally_kernel
from tilewright.ops.sampling.triton_shortlist import shortlist_kernel
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.chaining import chained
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


class ShortlistPlan(NamedTuple):
    enabled: bool
    lanes: int
    held: int  # logits of the list that stay in registers
    warps: int


@launch_rule("triton.shortlist")
def shortlist_plan(vocab: int, top_k: int) -> ShortlistPlan:
    lanes = clamp(next_power_of_two(vocab), 32, 4096 if vocab > 65536 else 2048)
    # Ties add lanes to the list, so it has room for twice top_k.
    held = next_power_of_two(clamp(2 * top_k, 128, lanes) * ceil_div(vocab, lanes))
    return ShortlistPlan(top_k > 0 and held <= 8192, lanes, held, warps=clamp(lanes // 256, 1, 16))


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
        self.key_bits = contract.SIGNIFICANT_BITS[dtype_of(logits)]
        block, most_parts, self.digit_bits, warps = plan(vocab)
        steps = ceil_div(vocab, block * most_parts)
        self.parts = ceil_div(vocab, block * steps)
        self.part_slots = next_power_of_two(self.parts)
        self.programs = self.count * self.parts
        self.chained = chained(logits.device)
        self.constants = {"VOCAB": vocab, "PARTS": self.parts, "STEPS": steps, "BLOCK": block, "num_warps": warps}
        self.constants |= self.chained

    def peaks(self, *, as_tokens: bool = False) -> torch.Tensor:
        """The best candidate of each part. In a row of one part, that may as well be its token."""
        shape, dtype = (self.shape, torch.int32) if as_tokens else ((self.count, self.parts), torch.int64)
        peaks = new_output(self.logits, shape, dtype)
        launch(peak_kernel, self.programs, self.logits, peaks, self.stride, AS_TOKEN=as_tokens, **self.constants)
        return peaks

    def search(
        self, peaks: torch.Tensor, counts: torch.Tensor | None, values: tuple[float, ...], *, by_mass: bool
    ) -> torch.Tensor | None:
        """The tallies of a threshold's last digit."""
        tallies = None
        for known_bits in range(0, self.key_bits, self.digit_bits):
            earlier = (counts, tallies) if by_mass else (tallies, None)
            tallies = new_output(self.logits, (self.count, self.parts + 1, 1 << self.digit_bits), torch.float32)
            launch(
                tally_kernel, self.programs, self.logits, peaks, *earlier, tallies, self.stride, known_bits, *values,
                BY_MASS=by_mass, DIGIT_BITS=self.digit_bits, PART_SLOTS=self.part_slots, **self.constants,
            )  # fmt: skip
        return tallies

    def pick(self, winners: torch.Tensor, state: torch.Tensor | None) -> torch.Tensor:
        tokens, parts = new_output(self.logits, self.shape, torch.int32), winners.shape[1]
        # With no rows, a shared state still advances.
        programs = max(self.count, int(state is not None and state.ndim == 1))
        launch(
            pick_kernel, programs, tokens, winners, state, self.count, *_state_strides(state),
            PARTS=parts, PART_SLOTS=next_power_of_two(parts), num_warps=1, **self.chained,
        )  # fmt: skip
        return tokens


def greedy(logits: torch.Tensor) -> torch.Tensor:
    rows = _Rows(logits)
    return rows.peaks(as_tokens=True) if rows.parts == 1 else rows.pick(rows.peaks(), None)


def draw(
    logits: torch.Tensor, state: torch.Tensor, temperature: float, top_k: int, top_p: float, min_p: float
) -> torch.Tensor:
    rows, vocab = _Rows(logits), logits.shape[-1]
    values = contract.inverse_temperature(temperature), float(top_k), float(top_p)
    scalars = rows.stride, *_state_strides(state), *values, contract.least_gap(min_p)
    is_listed, lanes, held, warps = shortlist_plan(vocab, top_k)
    if is_listed:
        listed = new_output(logits, (rows.count, lanes), torch.int32)
        winners = new_output(logits, (rows.count, 1), torch.int64)
        launch(
            shortlist_kernel, rows.count, rows.logits, state, listed, winners, *scalars,
            VOCAB=vocab, LANES=lanes, HELD=held, KEY_BITS=rows.key_bits, num_warps=warps, **rows.chained,
        )  # fmt: skip
    else:
        peaks = rows.peaks()
        counts = rows.search(peaks, None, values, by_mass=False) if top_k else None
        masses = rows.search(peaks, counts, values, by_mass=True) if top_p < 1 else None
        winners = new_output(logits, peaks.shape, torch.int64)
        launch(
            draw_kernel, rows.programs, rows.logits, peaks, counts, masses, state, winners, *scalars,
            DIGITS=1 << rows.digit_bits, PART_SLOTS=rows.part_slots, **rows.constants,
        )  # fmt: skip
    return rows.pick(winners, state)
