"""From the last layer's output to each sequence's next token, on the device. Each row has settings of its own.

A draw is a function of the request's seed and of how many draws came before, so batching and preemption change none.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tilewright.llm.engine.request import GREEDY, Filters, Logprobs, Request, Sampling, Sequence
from tilewright.llm.engine.scheduler import MAX_RUNNING
from tilewright.llm.models.adapters import NO_ADAPTER, Adapters
from tilewright.ops.decoding import adjust_logits, commit_tokens, top_logprobs
from tilewright.ops.decoding.contract import MAX_LOGPROBS
from tilewright.ops.elementwise import copy
from tilewright.ops.rows import gather_rows
from tilewright.ops.sampling import sample, sample_rows
from tilewright.runtime.arrays import run_and_record
from tilewright.spec import Tensor, ceil_div

# A row's token, which is -1 if its logits were NaN, and its log-probabilities if any row asked for them.
Results = tuple[list[int], list[Logprobs] | None]
Wait = Callable[[], Results]
_Launches = Callable[[Tensor, dict[str, Tensor]], tuple[Tensor, ...]]

_MOST_RECORDINGS = 4


class _Variant(NamedTuple):
    """What decides a step's launches. `filters` is None if the rows differ in them."""

    filters: Filters | None
    history_lines: int
    is_masked: bool
    alternatives: int | None
    adapts_head: bool


class _History(NamedTuple):
    """A line for each sequence with penalties or a bias, as `adjust_logits` takes them."""

    counts: Tensor
    bias: Tensor


class Sampler:
    def __init__(self, adapters: Adapters) -> None:
        self._adapters, self._device, self._vocab = adapters, adapters.base.device, adapters.base.head.shape[0]
        # The last step's tokens, from where the next step reads them.
        self.tokens = self._device.zeros((MAX_RUNNING,), "int32")
        # A recording holds its logits, and on CUDA its capture would stall every other reply.
        self._most_recorded_rows = 32 if self._device.info.backend == "webgpu" else 1
        self._history: _History | None = None
        self._lines: dict[Sequence, int] = {}

    def run(
        self,
        hidden: Tensor,
        sequences: list[Sequence | None],
        masks: dict[int, np.ndarray],
        recordings: dict[Any, Any] | None,
    ) -> tuple[Wait, Callable[[], Wait]]:
        """Queues the work. Returns a wait for it, and a function that queues the same rows' next draws.

        None marks a row whose token is not wanted. `recordings` keeps the work for later calls on the same `hidden`.
        """
        rows, count = {row: sequence for row, sequence in enumerate(sequences) if sequence}, len(sequences)
        variant, host = self._plan(hidden.shape[0], rows, masks)
        arrays, replay = (recordings or {}).get(variant) or (self._arrays_like(host), None)
        self._write(host, arrays)
        if replay is None and recordings is not None and hidden.shape[0] <= self._most_recorded_rows:
            if len(recordings) >= _MOST_RECORDINGS:
                del recordings[next(iter(recordings))]
            scores, replay = run_and_record(self._step(variant), hidden, arrays)
            recordings[variant] = arrays, replay
        else:
            replay = replay or partial(self._step(variant), hidden, arrays)
            scores = replay()
        return self._start_reading(count, scores), lambda: self._start_reading(count, replay())

    def logits(self, hidden: Tensor, adapters: list[int]) -> Tensor:
        """Each of the first rows has one of `adapters`."""
        if not self._adapters.adapts_head or set(adapters) == {NO_ADAPTER}:
            return self._adapters.base.logits(hidden)
        chosen = np.array(adapters + [NO_ADAPTER] * (hidden.shape[0] - len(adapters)), np.int32)
        return self._adapters.decoder(self._device.upload(chosen)).logits(hidden)

    def run_on_logits(
        self, logits: Tensor, rows: list[int], sequences: list[Sequence | None], masks: dict[int, np.ndarray]
    ) -> Wait:
        """As `run`, on one of the `rows` of `logits` for each sequence."""
        variant, host = self._plan(len(rows), {at: each for at, each in enumerate(sequences) if each}, masks)
        arrays = self._arrays_like(host := host | {"rows": np.array(rows, np.int32)})
        self._write(host, arrays)
        return self._start_reading(len(rows), self._draw(variant)(gather_rows(logits, arrays["rows"]), arrays))

    def warm_up(self, hidden: Tensor) -> None:
        """Compiles each kind of step for so many rows."""
        greedy, plain = Sampling(), Sampling(1.0)
        filtered = [replace(plain, top_k=40), replace(plain, top_p=0.9), replace(plain, top_k=40, top_p=0.9, min_p=0.1)]
        others = [Sampling(logprobs=0), Sampling(logprobs=1), Sampling(repetition_penalty=1.1)]
        mask = {0: np.full(ceil_div(self._vocab, 32), -1, np.int32)}
        steps: list[tuple[list[Sampling], dict[int, np.ndarray]]]
        steps = [([each], {}) for each in (greedy, plain, replace(plain, min_p=0.1), *filtered, *others)]
        for settings, masks in [*steps, ([greedy], mask), (others[-1:], mask), ([greedy, plain], {})]:
            sequences: list[Sequence | None] = [Sequence(Request([0], 1, each), [0]) for each in settings]
            self.run(hidden, sequences[: hidden.shape[0]], masks, None)[0]()
            self.release_all()
        if self._adapters.adapts_head:
            self.run(hidden, [Sequence(Request([0], 1, adapter=0), [0])], {}, None)[0]()

    def release(self, sequence: Sequence) -> None:
        self._lines.pop(sequence, None)

    def release_all(self) -> None:
        self._lines.clear()

    def clear(self) -> None:
        """Call this only with the recordings, which hold the history."""
        self._history = None
        self.release_all()

    def _plan(
        self, count: int, rows: dict[int, Sequence], masks: dict[int, np.ndarray]
    ) -> tuple[_Variant, dict[str, np.ndarray]]:
        """The variant, and the values of its inputs for `count` rows."""
        host: dict[str, np.ndarray] = {}

        def by_row(name: str, dtype: type, spare: Any, given: dict[int, Any]) -> None:
            host[name] = np.full((count, *np.shape(spare)), spare, dtype)
            host[name][list(given)] = list(given.values())

        settings = {row: sequence.request.sampling for row, sequence in rows.items()}
        filters = {row: each.filters for row, each in settings.items()}
        shared = set(filters.values())
        if len(shared) > 1:
            by_row("filters", np.float32, GREEDY, filters)
        if shared != {GREEDY}:
            states = {row: (each.seed % 2**32, each.seed >> 32, rows[row].draws, 0) for row, each in settings.items()}
            by_row("random", np.uint32, (0, 0, 0, 0), states)
            host["random"] = host["random"].view(np.int32)
        if lines := {row: self._line(rows[row]) for row, each in settings.items() if each.is_adjusted}:
            by_row("lines", np.int32, -1, lines)
            by_row("penalties", np.float32, (1, 0, 0), {row: settings[row].penalties for row in lines})
        if masks:
            by_row("mask", np.int32, np.full(ceil_div(self._vocab, 32), -1), masks)
        if self._adapters.adapts_head and any(each.request.adapter != NO_ADAPTER for each in rows.values()):
            by_row("adapters", np.int32, NO_ADAPTER, {row: each.request.adapter for row, each in rows.items()})
        wanted = [each.logprobs for each in settings.values() if each.logprobs is not None]
        alternatives = None if not wanted else min(MAX_LOGPROBS, self._vocab) if max(wanted) else 0
        history_lines = self._history.counts.shape[0] if self._history and lines else 0
        same = shared.pop() if len(shared) == 1 else None
        return _Variant(same, history_lines, bool(masks), alternatives, "adapters" in host), host

    def _arrays_like(self, host: dict[str, np.ndarray]) -> dict[str, Tensor]:
        return {name: self._device.empty(values.shape, values.dtype.name) for name, values in host.items()}

    def _write(self, host: dict[str, np.ndarray], arrays: dict[str, Tensor]) -> None:
        for name, values in host.items():
            self._device.write(values, arrays[name])

    def _step(self, variant: _Variant) -> _Launches:
        adapters, draw = self._adapters, self._draw(variant)

        def step(hidden: Tensor, arrays: dict[str, Tensor]) -> tuple[Tensor, ...]:
            decoder = adapters.decoder(arrays["adapters"]) if variant.adapts_head else adapters.base
            return draw(decoder.logits(hidden), arrays)

        return step

    def _draw(self, variant: _Variant) -> _Launches:
        sampled, history = self.tokens, self._history if variant.history_lines else None

        def draw(logits: Tensor, arrays: dict[str, Tensor]) -> tuple[Tensor, ...]:
            adjusted = logits
            lines, counts, bias = (arrays["lines"], *history) if history else (None, None, None)
            if history or variant.is_masked:
                penalties, mask = arrays.get("penalties"), arrays.get("mask")
                adjusted = adjust_logits(logits, slots=lines, counts=counts, bias=bias, penalties=penalties, mask=mask)
            if variant.filters is None:
                tokens = sample_rows(adjusted, arrays["random"], arrays["filters"])
            else:
                temperature, top_k, top_p, min_p = variant.filters
                state = arrays.get("random")
                tokens = sample(adjusted, state, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
            commit_tokens(logits, tokens, sampled, slots=lines, state=counts)
            return () if variant.alternatives is None else top_logprobs(logits, tokens, variant.alternatives)

        return draw

    def _start_reading(self, count: int, scores: tuple[Tensor, ...]) -> Wait:
        reads = [self._device.start_read(x) for x in (self.tokens, *scores)]

        def finish() -> Results:
            tokens, *arrays = (read()[:count] for read in reads)
            return tokens.tolist(), as_logprobs(*arrays) if arrays else None

        return finish

    def _line(self, sequence: Sequence) -> int:
        """A sequence gets its line with no token pending, so the host knows all of its history."""
        if sequence not in self._lines:
            line = min(set(range(len(self._lines) + 1)) - set(self._lines.values()))
            history, request = self._history_with(line + 1), sequence.request
            counts = 2 * np.bincount(np.array(request.tokens, np.int32), minlength=self._vocab).astype(np.int32)
            counts[request.prompt] |= 1
            bias = np.zeros(self._vocab, np.float32)
            bias[list(request.sampling.logit_bias)] = list(request.sampling.logit_bias.values())
            self._device.write(counts, history.counts[line])
            self._device.write(bias, history.bias[line])
            self._lines[sequence] = line
        return self._lines[sequence]

    def _history_with(self, lines: int) -> _History:
        old = self._history
        if old and old.counts.shape[0] >= lines:
            return old
        shape = 2 * old.counts.shape[0] if old else 1, self._vocab
        self._history = _History(self._device.zeros(shape, "int32"), self._device.zeros(shape, "float32"))
        for source, target in zip(old, self._history, strict=True) if old else ():
            copy(source, target[: source.shape[0]])
        return self._history


def as_logprobs(values: np.ndarray, ids: np.ndarray) -> list[Logprobs]:
    """From the two results of `top_logprobs`."""
    pairs = (list(zip(*row, strict=True)) for row in zip(ids.tolist(), values.tolist(), strict=True))
    return [Logprobs(*own, top) for own, *top in pairs]
