"""Plans and launches sampling: from a shortlist where top-k allows one, and else over the whole row, in parts."""

import math
from typing import NamedTuple

import torch

from tilewright.ops._common.operands import refuse_float64
from tilewright.ops.sampling import contract
from tilewright.ops.sampling.triton.nucleus import RECORD_PLANES, trial_kernel
from tilewright.ops.sampling.triton.parts import draw_kernel, peak_kernel, pick_kernel
from tilewright.ops.sampling.triton.shortlist import maxima_kernel, shortlist_kernel
from tilewright.ops.sampling.triton.tally import tally_kernel
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import launch, target_of
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.pdl import with_pdl
from tilewright.spec import ceil_div, clamp, dtype_of, next_power_of_two

# The kernels' arguments from `state` to `least_gap`.
Settings = tuple[torch.Tensor | int | float, ...]


class Plan(NamedTuple):
    block: int
    parts: int  # at most
    programs_per_sm: int  # rows are cut only until there are this many
    digit_bits: int
    warps: int


@launch_rule("triton.sample")
def plan(vocab: int) -> Plan:
    block = clamp(next_power_of_two(vocab), 32, 2048)
    return Plan(block, parts=128, programs_per_sm=16, digit_bits=8, warps=clamp(block // 256, 1, 8))


class NucleusPlan(NamedTuple):
    trials: int  # that a row's parts share. One program holds any further ones.


@launch_rule("triton.nucleus")
def nucleus_plan(top_p: float) -> NucleusPlan:
    """Failures follow Poisson's law at worst, with a mean of ln(1 / p). These settle 199 rows in 200."""
    return NucleusPlan(3 + math.ceil(-2.3 * math.log(max(top_p, 0.004))))


class ShortlistPlan(NamedTuple):
    enabled: bool
    lanes: int
    tile_lanes: int  # whose maxima one program finds
    tile_steps: int
    sifted: int  # logits that are compared with the floor at once
    held: int  # logits of the list that stay in registers
    room: int
    warps: int


@launch_rule("triton.shortlist")
def shortlist_plan(vocab: int, top_k: int) -> ShortlistPlan:
    # The search for a floor grows with the lanes, and the logits to sift, top_k * vocab / lanes, shrink with them.
    lanes = clamp(next_power_of_two(math.isqrt(max(top_k, 32) * vocab)), 32, 16384)
    held = next_power_of_two(clamp(top_k * 3 // 2, 128, vocab))
    steps = ceil_div(vocab, lanes)
    sifted = clamp(next_power_of_two(top_k * steps * 9 // 8), 128, 4096)
    return ShortlistPlan(
        0 < top_k <= 4096 and vocab <= 1 << 24, lanes, min(lanes, 256), min(next_power_of_two(steps), 16), sifted, held,
        room=held * ceil_div(vocab, 8 * held), warps=clamp(max(lanes // 512, held // 128), 1, 16),
    )  # fmt: skip


def greedy(logits: torch.Tensor) -> torch.Tensor:
    rows = _Rows(logits)
    return rows.peaks(as_tokens=True) if rows.part_slots == 1 else rows.pick(rows.peaks(), rows.parts, None)


def draw(
    logits: torch.Tensor, state: torch.Tensor, temperature: float, top_k: int, top_p: float, min_p: float
) -> torch.Tensor:
    rows = _Rows(logits)
    filters = contract.inverse_temperature(temperature), top_k, contract.least_gap(min_p)
    settings = state, rows.stride, *_state_strides(state), *filters
    if (shortlist := shortlist_plan(rows.vocab, top_k)).enabled:
        return rows.pick(rows.shortlist_winners(shortlist, settings, float(top_p)), 1, state)
    tallies = rows.tallies(top_k) if top_k else None
    if top_p < 1:
        return rows.pick(rows.nucleus_winners(tallies, settings, float(top_p)), 1, state)
    return rows.pick(rows.winners(tallies, settings), rows.parts, state)


def _state_strides(state: torch.Tensor | None) -> tuple[int, int]:
    """From one row's state to the next, which is 0 if they share one, and from word to word."""
    return (0, 0) if state is None else (state.stride(0) if state.ndim == 2 else 0, state.stride(-1))


class _Rows:
    """The logits, cut into parts."""

    def __init__(self, logits: torch.Tensor) -> None:
        refuse_float64("sample", logits)
        self.shape, self.vocab = logits.shape[:-1], logits.shape[-1]
        self.count = math.prod(self.shape)
        self.logits, self.stride = as_rows(logits)
        self.key_bits = contract.SIGNIFICANT_BITS[dtype_of(logits)]
        block, most_parts, programs_per_sm, self.digit_bits, warps = plan(self.vocab)
        blocks, wanted = ceil_div(self.vocab, block), programs_per_sm * target_of(logits.device).num_sms
        steps = ceil_div(blocks, min(ceil_div(wanted, max(self.count, 1)), most_parts))
        self.parts, self.part_slots = ceil_div(blocks, steps), next_power_of_two(min(blocks, most_parts))
        self.programs = self.count * self.parts
        self.pdl = with_pdl(logits.device)
        self.constants = {"VOCAB": self.vocab, "BLOCK": block, "num_warps": warps, **self.pdl}
        self.digits = {"KEY_BITS": self.key_bits, "DIGIT_BITS": self.digit_bits}

    def peaks(self, *, as_tokens: bool = False) -> torch.Tensor:
        """The best candidate of each part. In a row of one part, that may as well be its token."""
        shape, dtype = (self.shape, torch.int32) if as_tokens else ((self.programs,), torch.int64)
        peaks = new_output(self.logits, shape, dtype)
        # Triton loads wide only where it sees multiples of 16.
        is_ragged = self.part_slots > 1 and math.gcd(self.vocab, self.stride) % 16 != 0
        launch(
            peak_kernel, self.programs, self.logits, peaks, self.stride, self.parts,
            AS_TOKEN=as_tokens, RAGGED=is_ragged, **self.constants,
        )  # fmt: skip
        return peaks

    def tallies(self, top_k: int) -> torch.Tensor:
        starts = range(0, self.key_bits, self.digit_bits)
        tallies = new_output(self.logits, (self.count, len(starts), 1 << self.digit_bits), torch.int32).zero_()
        for known_bits in starts:
            arguments = self.logits, tallies, self.stride, self.parts, top_k, known_bits
            launch(tally_kernel, self.programs, *arguments, **self.digits, **self.constants)
        return tallies

    def winners(self, tallies: torch.Tensor | None, settings: Settings) -> torch.Tensor:
        """Of each part."""
        winners = new_output(self.logits, (self.programs,), torch.int64)
        launch(
            draw_kernel, self.programs, self.logits, self.peaks(), tallies, winners, self.parts, *settings,
            PART_SLOTS=self.part_slots, **self.digits, **self.constants,
        )  # fmt: skip
        return winners

    def nucleus_winners(self, tallies: torch.Tensor | None, settings: Settings, top_p: float) -> torch.Tensor:
        """The last record, which starts with each row's winner."""
        peaks, earlier_parts = self.peaks(), 0
        earlier, record = (new_output(self.logits, (RECORD_PLANES, self.programs), torch.int64) for _ in range(2))
        for parts in [self.parts] * (nucleus_plan(top_p).trials if self.parts > 1 else 0) + [1]:
            launch(
                trial_kernel, self.count * parts, self.logits, peaks, tallies, earlier, record,
                self.parts, earlier_parts, parts, *settings, top_p,
                PART_SLOTS=self.part_slots, **self.digits, **self.constants,
            )  # fmt: skip
            earlier, record, earlier_parts = record, earlier, parts
        return earlier

    def shortlist_winners(self, shortlist: ShortlistPlan, settings: Settings, top_p: float) -> torch.Tensor:
        _, lanes, tile_lanes, tile_steps, sifted, held, room, warps = shortlist
        scratch = new_output(self.logits, (self.count, 2 * lanes + room), torch.int32)
        winners = new_output(self.logits, (self.count,), torch.int64)
        constants = {"VOCAB": self.vocab, "LANES": lanes, "ROOM": room, **self.pdl}
        launch(
            maxima_kernel, self.count * (lanes // tile_lanes), self.logits, scratch, self.stride,
            TILE_STEPS=tile_steps, TILE_LANES=tile_lanes, num_warps=4, **constants,
        )  # fmt: skip
        launch(
            shortlist_kernel, self.count, self.logits, scratch, winners, *settings, top_p,
            SIFTED=sifted, HELD=held, KEY_BITS=self.key_bits, num_warps=warps, **constants,
        )  # fmt: skip
        return winners

    def pick(self, winners: torch.Tensor, parts: int, state: torch.Tensor | None) -> torch.Tensor:
        tokens = new_output(self.logits, self.shape, torch.int32)
        # With no rows, a shared state still advances.
        programs = max(self.count, int(state is not None and state.ndim == 1))
        launch(
            pick_kernel, programs, tokens, winners, state, self.count, parts, *_state_strides(state),
            PART_SLOTS=self.part_slots, num_warps=1, **self.pdl,
        )  # fmt: skip
        return tokens
