"""Configures and launches sampling: among the top-k candidates where k allows, and else over split rows."""

import math
from typing import NamedTuple

import torch

from tilewright.ops._common.operands import refuse_float64
from tilewright.ops.sampling import contract
from tilewright.ops.sampling.triton.argmax import argmax_kernel, draw_kernel, finalize_kernel, finalize_rows_kernel
from tilewright.ops.sampling.triton.top_k import bucket_maxima_kernel, radix_histogram_kernel, top_k_draw_kernel
from tilewright.ops.sampling.triton.top_p import NUM_PARTIALS, rejection_round_kernel
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import launch, target_of
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.pdl import with_pdl
from tilewright.spec import ceil_div, clamp, dtype_of, next_power_of_two

# The kernels' arguments from `state` to `min_p`.
DrawArguments = tuple[torch.Tensor | int | float | None, ...]

# The host does not know the settings of each row, so it launches as for these. Others draw right, but more slowly.
_ASSUMED_TOP_K, _ASSUMED_TOP_P = 256, 0.5


class Config(NamedTuple):
    block: int
    max_splits: int
    programs_per_sm: int  # rows are split only until there are this many
    radix_bits: int
    num_warps: int


@launch_rule("triton.sample")
def config(vocab: int) -> Config:
    block = clamp(next_power_of_two(vocab), 32, 2048)
    return Config(block, max_splits=128, programs_per_sm=16, radix_bits=8, num_warps=clamp(block // 256, 1, 8))


class TopPConfig(NamedTuple):
    rounds: int  # that a row's splits share. One program runs any further ones.


@launch_rule("triton.top_p")
def top_p_config(top_p: float) -> TopPConfig:
    """Rejections are Poisson at worst, with a mean of ln(1 / p). These rounds are enough for 199 rows in 200."""
    return TopPConfig(3 + math.ceil(-2.3 * math.log(max(top_p, 0.004))))


class TopKConfig(NamedTuple):
    max_k: int  # a larger one takes a radix select
    buckets: int
    block_buckets: int  # whose maxima one program finds
    block_steps: int
    block_filter: int  # logits that are compared with the threshold at once
    resident: int  # candidates that stay in registers
    capacity: int
    num_warps: int


@launch_rule("triton.top_k")
def top_k_config(vocab: int, top_k: int) -> TopKConfig:
    # More buckets lengthen the threshold search, and cut the logits to filter, which are top_k * vocab / buckets.
    buckets = clamp(next_power_of_two(math.isqrt(max(top_k, 32) * vocab)), 32, 16384)
    resident = next_power_of_two(clamp(top_k * 3 // 2, 128, vocab))
    steps = ceil_div(vocab, buckets)
    return TopKConfig(
        max_k=4096 if vocab <= 1 << 24 else 0,
        buckets=buckets,
        block_buckets=min(buckets, 256),
        block_steps=min(next_power_of_two(steps), 16),
        block_filter=clamp(next_power_of_two(top_k * steps * 9 // 8), 128, 4096),
        resident=resident,
        capacity=resident * ceil_div(vocab, 8 * resident),
        num_warps=clamp(max(buckets // 512, resident // 128), 1, 16),
    )


def greedy(logits: torch.Tensor) -> torch.Tensor:
    rows = _SplitRows(logits)
    if rows.block_splits == 1:
        return rows.maxima(as_tokens=True)
    return rows.finalize(rows.maxima(), rows.num_splits, None)


def draw(
    logits: torch.Tensor, state: torch.Tensor, temperature: float, top_k: int, top_p: float, min_p: float
) -> torch.Tensor:
    rows = _SplitRows(logits)
    draw_arguments = rows.draw_arguments(state, contract.Options(float(temperature), top_k, float(top_p), float(min_p)))
    if 0 < top_k <= (candidates := top_k_config(rows.vocab, top_k)).max_k:
        pivots = new_output(logits, (rows.count,), torch.int64)
        rows.draw_top_k(candidates, pivots, draw_arguments)
        return rows.finalize(pivots, 1, state)
    histograms, maxima = rows.histograms(top_k) if top_k else None, rows.maxima()
    if top_p < 1:
        return rows.finalize(rows.draw_top_p(maxima, histograms, draw_arguments, float(top_p)), 1, state)
    return rows.finalize(rows.draw(maxima, histograms, draw_arguments), rows.num_splits, state)


def draw_rows(logits: torch.Tensor, state: torch.Tensor, settings: torch.Tensor) -> torch.Tensor:
    """Launches every method. Each takes the rows that `draw` would give it."""
    refuse_float64("sample_rows", settings)
    candidates = top_k_config(logits.shape[1], _ASSUMED_TOP_K)
    rows = _SplitRows(logits, settings.contiguous(), candidates.max_k)
    draw_arguments = rows.draw_arguments(state, contract.Options(0.0, 0, 1.0, 0.0))
    histograms, maxima = rows.histograms(0) if rows.vocab > candidates.max_k else None, rows.maxima()
    draws = rows.draw(maxima, histograms, draw_arguments)
    pivots = rows.draw_top_p(maxima, histograms, draw_arguments, _ASSUMED_TOP_P)
    if candidates.max_k:
        rows.draw_top_k(candidates, pivots, draw_arguments)
    tokens = new_output(logits, rows.shape, torch.int32)
    launch(
        finalize_rows_kernel, rows.count, tokens, maxima, draws, pivots, rows.settings, state, rows.num_splits,
        *_state_strides(state), BLOCK_SPLITS=rows.block_splits, VOCAB=rows.vocab,
        num_warps=1, **rows.methods, **rows.pdl,
    )  # fmt: skip
    return tokens


def _state_strides(state: torch.Tensor | None) -> tuple[int, int]:
    """From one row's state to the next, which is 0 if they share one, and from word to word."""
    return (0, 0) if state is None else (state.stride(0) if state.ndim == 2 else 0, state.stride(-1))


class _SplitRows:
    """The logits, with each row split among programs. `max_k` matters only with `settings` for each row."""

    def __init__(self, logits: torch.Tensor, settings: torch.Tensor | None = None, max_k: int = 0) -> None:
        refuse_float64("sample", logits)
        self.settings, self.methods = settings, {"MAX_K": max_k}
        self.shape, self.vocab = logits.shape[:-1], logits.shape[-1]
        self.count = math.prod(self.shape)
        self.logits, self.stride = as_rows(logits)
        self.key_bits = contract.SIGNIFICANT_BITS[dtype_of(logits)]
        block, max_splits, programs_per_sm, self.radix_bits, num_warps = config(self.vocab)
        blocks, wanted = ceil_div(self.vocab, block), programs_per_sm * target_of(logits.device).num_sms
        steps = ceil_div(blocks, min(ceil_div(wanted, max(self.count, 1)), max_splits))
        self.num_splits, self.block_splits = ceil_div(blocks, steps), next_power_of_two(min(blocks, max_splits))
        self.programs = self.count * self.num_splits
        self.pdl = with_pdl(logits.device)
        self.constants = {"VOCAB": self.vocab, "BLOCK": block, "num_warps": num_warps, **self.pdl}
        self.digits = {"KEY_BITS": self.key_bits, "RADIX_BITS": self.radix_bits}

    def draw_arguments(self, state: torch.Tensor, shared: contract.Options) -> DrawArguments:
        return state, self.stride, *_state_strides(state), self.settings, *shared

    def maxima(self, *, as_tokens: bool = False) -> torch.Tensor:
        """Each split's argmax, packed. In a row of one split, that may as well be its token."""
        shape, dtype = (self.shape, torch.int32) if as_tokens else ((self.programs,), torch.int64)
        maxima = new_output(self.logits, shape, dtype)
        # Triton vectorises loads only where it sees multiples of 16.
        is_ragged = self.block_splits > 1 and math.gcd(self.vocab, self.stride) % 16 != 0
        launch(
            argmax_kernel, self.programs, self.logits, maxima, self.stride, self.num_splits,
            AS_TOKEN=as_tokens, RAGGED=is_ragged, **self.constants,
        )  # fmt: skip
        return maxima

    def histograms(self, top_k: int) -> torch.Tensor:
        starts = range(0, self.key_bits, self.radix_bits)
        histograms = new_output(self.logits, (self.count, len(starts), 1 << self.radix_bits), torch.int32).zero_()
        for known_bits in starts:
            arguments = self.logits, histograms, self.stride, self.num_splits, self.settings, top_k, known_bits
            launch(radix_histogram_kernel, self.programs, *arguments, **self.methods, **self.digits, **self.constants)
        return histograms

    def draw(
        self, maxima: torch.Tensor, histograms: torch.Tensor | None, draw_arguments: DrawArguments
    ) -> torch.Tensor:
        """Each split's draw, packed."""
        draws = new_output(self.logits, (self.programs,), torch.int64)
        launch(
            draw_kernel, self.programs, self.logits, maxima, histograms, draws, self.num_splits,
            *draw_arguments, BLOCK_SPLITS=self.block_splits, **self.methods, **self.digits, **self.constants,
        )  # fmt: skip
        return draws

    def draw_top_p(
        self, maxima: torch.Tensor, histograms: torch.Tensor | None, draw_arguments: DrawArguments, top_p: float
    ) -> torch.Tensor:
        """The last partial results, which start with each row's accepted token."""
        previous_splits = 0
        previous, partials = (new_output(self.logits, (NUM_PARTIALS, self.programs), torch.int64) for _ in range(2))
        for num_splits in [self.num_splits] * (top_p_config(top_p).rounds if self.num_splits > 1 else 0) + [1]:
            launch(
                rejection_round_kernel, self.count * num_splits, self.logits, maxima, histograms, previous, partials,
                self.num_splits, previous_splits, num_splits, *draw_arguments,
                BLOCK_SPLITS=self.block_splits, **self.methods, **self.digits, **self.constants,
            )  # fmt: skip
            previous, partials, previous_splits = partials, previous, num_splits
        return previous

    def draw_top_k(self, candidates: TopKConfig, pivots: torch.Tensor, draw_arguments: DrawArguments) -> None:
        """Stores each row's token, packed, at the start of `pivots`."""
        _, buckets, block_buckets, block_steps, block_filter, resident, capacity, num_warps = candidates
        scratch = new_output(self.logits, (self.count, 2 * buckets + capacity), torch.int32)
        constants = {"VOCAB": self.vocab, "BUCKETS": buckets, "CAPACITY": capacity, **self.methods, **self.pdl}
        launch(
            bucket_maxima_kernel, self.count * (buckets // block_buckets), self.logits, scratch, self.stride,
            self.settings, BLOCK_STEPS=block_steps, BLOCK_BUCKETS=block_buckets, num_warps=4, **constants,
        )  # fmt: skip
        launch(
            top_k_draw_kernel, self.count, self.logits, scratch, pivots, *draw_arguments,
            BLOCK_FILTER=block_filter, RESIDENT=resident, KEY_BITS=self.key_bits, num_warps=num_warps, **constants,
        )  # fmt: skip

    def finalize(self, draws: torch.Tensor, num_splits: int, state: torch.Tensor | None) -> torch.Tensor:
        tokens = new_output(self.logits, self.shape, torch.int32)
        # With no rows, a shared state still advances.
        programs = max(self.count, int(state is not None and state.ndim == 1))
        launch(
            finalize_kernel, programs, tokens, draws, state, self.count, num_splits, *_state_strides(state),
            BLOCK_SPLITS=self.block_splits, num_warps=1, **self.pdl,
        )  # fmt: skip
        return tokens
