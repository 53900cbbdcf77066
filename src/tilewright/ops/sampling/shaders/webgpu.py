"""Launches the sampling shaders: each split's argmax, a radix select for each filter, the draw, the reduction."""

import math
from pathlib import Path
from typing import NamedTuple

from tilewright.ops.sampling import contract
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.shader.array import Array
from tilewright.runtime.webgpu.launch import Operand, launch
from tilewright.spec import ceil_div, clamp, dtype_of, next_power_of_two

_ARGMAX, _RADIX_SELECT, _DRAW, _FINALIZE = (
    Path(__file__).with_name(f"{name}.wgsl") for name in ("argmax", "radix_select", "draw", "finalize")
)
_HASH = {
    "FIRST_MULTIPLIER": contract.FIRST_MULTIPLIER,
    "SECOND_MULTIPLIER": contract.SECOND_MULTIPLIER,
    "INCREMENT": contract.INCREMENT,
}
_LIMITS = {
    "LOWEST_GAP": contract.LOWEST_GAP,
    "LEAST_NORMAL": contract.LEAST_NORMAL,
    "MOST_TEMPERATURE": contract.MOST_TEMPERATURE,
}


class Config(NamedTuple):
    threads: int
    max_splits: int
    radix_bits: int  # from 2 to log2(threads)


@launch_rule("webgpu.sample")
def config(vocab: int) -> Config:
    return Config(threads=clamp(next_power_of_two(ceil_div(vocab, 4)), 32, 256), max_splits=128, radix_bits=4)


def _words(**arrays: Array | None) -> dict[str, Operand]:
    """Operands that a shader loads and stores as u32, with no conversion."""
    return {name: Operand(array, raw=True) for name, array in arrays.items()}


class _SplitRows:
    """The logits, with each row split among workgroups."""

    def __init__(self, logits: Array, settings: Array | None = None) -> None:
        self.logits, self.settings = logits, {"settings": Operand(settings, 4, 4)}
        self.count, vocab = math.prod(logits.shape[:-1]), logits.shape[-1]
        threads, max_splits, self.radix_bits = config(vocab)
        split_size = 4 * threads * ceil_div(vocab, 4 * threads * max_splits)
        self.num_splits = ceil_div(vocab, split_size)
        self.groups = self.count * self.num_splits
        self.reads = {"logits": Operand(logits, 4, vocab)}
        self.constants = {"THREADS": threads, "VOCAB": vocab, "SPLITS": self.num_splits, "SPLIT_SIZE": split_size}
        self.filter_constants = {**self.constants, "RADIX_BITS": self.radix_bits, **_LIMITS}

    def new_best_tokens(self) -> Array:
        return new_output(self.logits, (self.count, self.num_splits, 2), "int32")

    def maxima(self) -> Array:
        """Each split's largest key, and its column."""
        maxima = self.new_best_tokens()
        launch(_ARGMAX, self.groups, reads=self.reads, writes=_words(maxima=maxima), constants=self.constants)
        return maxima

    def radix_select(
        self, maxima: Array, counts: Array | None, params: dict[str, float], *, by_mass: bool
    ) -> Array | None:
        """Finds a threshold a digit at a time, and returns the last histograms. Top-p needs top-k's `counts`."""
        histograms, radix = None, 1 << self.radix_bits
        for known_bits in range(0, contract.SIGNIFICANT_BITS[dtype_of(self.logits)], self.radix_bits):
            previous = _words(counts=counts, masses=histograms) if by_mass else _words(counts=histograms, masses=None)
            histograms = new_output(self.logits, (self.count, self.num_splits + 1, radix), "int32")
            launch(
                _RADIX_SELECT,
                self.groups,
                reads=self.reads | self.settings | _words(maxima=maxima) | previous,
                writes={"histograms": Operand(histograms, 4, radix, raw=True)},
                constants={**self.filter_constants, "BY_MASS": by_mass},
                params={**params, "known_bits": known_bits},
            )
        return histograms

    def finalize(self, draws: Array, state: Array | None) -> Array:
        tokens = new_output(self.logits, self.logits.shape[:-1], "int32")
        states = 0 if state is None else math.prod(state.shape[:-1])
        launch(
            _FINALIZE,
            # With no rows, a shared state still advances.
            max(self.count, states),
            reads=_words(draws=draws) | self.settings,
            writes={"tokens": tokens, **_words(state=state)},
            constants={**self.constants, **_LIMITS, "THREADS": 32},
            params={"rows": self.count, "states": states},
        )
        return tokens


def greedy(logits: Array) -> Array:
    rows = _SplitRows(logits)
    return rows.finalize(rows.maxima(), None)


def draw(logits: Array, state: Array, temperature: float, top_k: int, top_p: float, min_p: float) -> Array:
    params = {"temperature": temperature, "top_k": float(top_k), "top_p": top_p, "min_p": min_p}
    return _draw(_SplitRows(logits), state, params, has_top_k=top_k > 0, has_top_p=top_p < 1)


def draw_rows(logits: Array, state: Array, settings: Array) -> Array:
    """The host does not know the settings, so it launches both selects. Each skips the rows that do not need it."""
    return _draw(_SplitRows(logits, settings), state, {}, has_top_k=True, has_top_p=True)


def _draw(rows: _SplitRows, state: Array, params: dict[str, float], *, has_top_k: bool, has_top_p: bool) -> Array:
    maxima = rows.maxima()
    counts = rows.radix_select(maxima, None, params, by_mass=False) if has_top_k else None
    masses = rows.radix_select(maxima, counts, params, by_mass=True) if has_top_p else None
    draws = rows.new_best_tokens()
    launch(
        _DRAW,
        rows.groups,
        reads=rows.reads | rows.settings | _words(maxima=maxima, counts=counts, masses=masses, state=state),
        writes=_words(draws=draws),
        constants={**rows.filter_constants, **_HASH},
        params={**params, "state_stride": 4 if state.ndim == 2 else 0},
    )
    return rows.finalize(draws, state)
