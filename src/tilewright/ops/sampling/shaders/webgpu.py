"""Launches the sampling shaders: the parts' peaks, a tally for each digit of each threshold, the draw, the pick."""

import math
from pathlib import Path
from typing import NamedTuple

from tilewright.ops.sampling import contract
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.shader.array import Array
from tilewright.runtime.webgpu.launch import Operand, launch
from tilewright.spec import ceil_div, clamp, dtype_of, next_power_of_two

_PEAK, _TALLY, _DRAW, _PICK = (Path(__file__).with_name(f"{name}.wgsl") for name in ("peak", "tally", "draw", "pick"))
_HASH = {
    "FIRST_MULTIPLIER": contract.FIRST_MULTIPLIER,
    "SECOND_MULTIPLIER": contract.SECOND_MULTIPLIER,
    "INCREMENT": contract.INCREMENT,
}


class Plan(NamedTuple):
    threads: int
    parts: int  # at most
    digit_bits: int  # from 2 to log2(threads)


@launch_rule("webgpu.sample")
def plan(vocab: int) -> Plan:
    return Plan(threads=clamp(next_power_of_two(ceil_div(vocab, 4)), 32, 256), parts=128, digit_bits=4)


def _words(**arrays: Array | None) -> dict[str, Operand]:
    """Operands that a shader loads and stores as u32, with no conversion."""
    return {name: Operand(array, raw=True) for name, array in arrays.items()}


class _Rows:
    """The logits, cut into parts."""

    def __init__(self, logits: Array) -> None:
        self.logits = logits
        self.count, vocab = math.prod(logits.shape[:-1]), logits.shape[-1]
        threads, most_parts, self.digit_bits = plan(vocab)
        span = 4 * threads * ceil_div(vocab, 4 * threads * most_parts)
        self.parts = ceil_div(vocab, span)
        self.groups = self.count * self.parts
        self.reads = {"logits": Operand(logits, 4, vocab)}
        self.constants = {"THREADS": threads, "VOCAB": vocab, "PARTS": self.parts, "SPAN": span}
        self.filter_constants = {**self.constants, "DIGIT_BITS": self.digit_bits, "LOWEST_GAP": contract.LOWEST_GAP}

    def new_candidates(self) -> Array:
        return new_output(self.logits, (self.count, self.parts, 2), "int32")

    def peaks(self) -> Array:
        """The best candidate of each part."""
        peaks = self.new_candidates()
        launch(_PEAK, self.groups, reads=self.reads, writes=_words(peaks=peaks), constants=self.constants)
        return peaks

    def search(self, peaks: Array, counts: Array | None, params: dict[str, float], *, by_mass: bool) -> Array | None:
        """Finds a threshold a digit at a time, and returns the last tallies. Top-p's search needs top-k's `counts`."""
        tallies, digits = None, 1 << self.digit_bits
        for known_bits in range(0, contract.SIGNIFICANT_BITS[dtype_of(self.logits)], self.digit_bits):
            earlier = _words(counts=counts, masses=tallies) if by_mass else _words(counts=tallies, masses=None)
            tallies = new_output(self.logits, (self.count, self.parts + 1, digits), "int32")
            launch(
                _TALLY,
                self.groups,
                reads=self.reads | _words(peaks=peaks) | earlier,
                writes={"tallies": Operand(tallies, 4, digits, raw=True)},
                constants={**self.filter_constants, "BY_MASS": by_mass},
                params={**params, "known_bits": known_bits},
            )
        return tallies

    def pick(self, winners: Array, state: Array | None) -> Array:
        tokens = new_output(self.logits, self.logits.shape[:-1], "int32")
        states = 0 if state is None else math.prod(state.shape[:-1])
        launch(
            _PICK,
            # With no rows, a shared state still advances.
            max(self.count, states),
            reads=_words(winners=winners),
            writes={"tokens": tokens, **_words(state=state)},
            constants={"THREADS": 32, "PARTS": self.parts},
            params={"rows": self.count, "states": states},
        )
        return tokens


def greedy(logits: Array) -> Array:
    rows = _Rows(logits)
    return rows.pick(rows.peaks(), None)


def draw(logits: Array, state: Array, temperature: float, top_k: int, top_p: float, min_p: float) -> Array:
    rows = _Rows(logits)
    params = {"inverse_temperature": contract.inverse_temperature(temperature), "top_k": float(top_k), "top_p": top_p}
    peaks = rows.peaks()
    counts = rows.search(peaks, None, params, by_mass=False) if top_k else None
    masses = rows.search(peaks, counts, params, by_mass=True) if top_p < 1 else None
    winners = rows.new_candidates()
    launch(
        _DRAW,
        rows.groups,
        reads=rows.reads | _words(peaks=peaks, counts=counts, masses=masses, state=state),
        writes=_words(winners=winners),
        constants={**rows.filter_constants, **_HASH},
        params={**params, "least_gap": contract.least_gap(min_p), "state_stride": 4 if state.ndim == 2 else 0},
    )
    return rows.pick(winners, state)
