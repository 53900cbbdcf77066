"""Runs a decoder for one sequence or for many: sampling, and the recorded decode step.

Each row's last token, position and random state live on the device, so a step needs nothing from the host. Steps are
queued ahead of the tokens that are being read back, which keeps the GPU busy meanwhile.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tilewright.llm.models.layers import AttentionMetadata, Decoder, KVCaches
from tilewright.ops.elementwise import add, copy
from tilewright.ops.sampling import sample
from tilewright.runtime.arrays import asarray, record, to_numpy, zeros
from tilewright.spec import Tensor

_STEPS_AHEAD = 2


class Sampling(NamedTuple):
    temperature: float
    top_k: int
    top_p: float
    min_p: float


class Runner:
    """A decoder on its device. A row's random state is its seed's, with the count of its draws as the counter."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.device = decoder.device

    def integers(self, values: object) -> Tensor:
        return asarray(values, "int32", device=self.device.info.name)

    def logits(self, hidden: Tensor) -> Tensor:
        with self.device.without_autocast():
            return self.decoder.logits(hidden)

    def sample_first(self, hidden: Tensor, random: Tensor, sampling: Sampling) -> list[int]:
        """The first new token of each row. An upload waits for the device, so make `random` before `hidden`."""
        logits = self.logits(hidden)
        tokens = to_numpy(sample(logits, random, **sampling._asdict())).tolist()
        return self.checked(tokens, logits)

    def checked(self, tokens: list[int], logits: Tensor, nan_check: Tensor | None = None) -> list[int]:
        """Logits that are all NaN give token 0, so only that token costs a look at them, and at `nan_check`."""
        for row in (row for row, token in enumerate(tokens) if not token):
            if np.isnan(to_numpy(logits[row])).all() or not (
                nan_check is None or np.isfinite(to_numpy(nan_check[row])).all()
            ):
                advice = "its activations are past float16's range; use bfloat16"
                cause = advice if self.decoder.dtype == "float16" else "its weights may be damaged"
                raise FloatingPointError(f"the model's logits are NaN: {cause}")
        return tokens


class DecodeStep:
    """Decodes a fixed count of rows. The step is recorded again for other caches or another sampling."""

    def __init__(self, runner: Runner, rows: int) -> None:
        self._runner, self._rows, self._used = runner, rows, 0
        self._tokens = runner.integers(np.zeros(rows))
        # The positions of those tokens, and those plus one.
        self._counters = runner.integers(np.zeros((2, rows)))
        self._ones = runner.integers(np.ones(rows))
        self._random = runner.integers(np.zeros((rows, 4)))
        # The sum of the steps' last hidden states. Later steps write over a step's logits, but a NaN stays here.
        self._nan_check = self._new_nan_check()
        self._recorded: tuple[Sampling, KVCaches, Callable[[], Tensor]] | None = None

    def load(self, tokens: list[int], positions: list[int], random: np.ndarray) -> None:
        """Set where the first rows stand. The rest are idle, and their tokens are not reported."""
        self._used = used = len(tokens)
        last, counters = np.zeros(self._rows, np.int32), np.zeros((2, self._rows), np.int32)
        states = np.zeros((self._rows, 4), np.int32)
        last[:used], counters[:, :used], states[:used] = tokens, positions, random
        counters[1] += 1
        for values, target in (last, self._tokens), (counters, self._counters), (states, self._random):
            copy(self._runner.integers(values), target)
        copy(self._new_nan_check(), self._nan_check)

    def run(self, sampling: Sampling, steps: Iterable[KVCaches]) -> Iterator[list[int]]:
        """Each step's tokens. `steps` gives the caches for one step after another, as they are queued."""
        device = self._runner.device
        ahead = _STEPS_AHEAD if device.info.is_gpu else 0
        reads: deque[Callable[[], np.ndarray]] = deque()
        for caches in steps:
            logits = self._step(sampling, caches)
            # Held here, the caches could not be freed as they grow.
            del caches
            reads.append(device.start_read(self._tokens))
            if len(reads) > ahead:
                yield self._runner.checked(reads.popleft()()[: self._used].tolist(), logits, self._nan_check)
        while reads:
            yield self._runner.checked(reads.popleft()()[: self._used].tolist(), logits, self._nan_check)

    def forget(self) -> None:
        """Drop the recording, which holds on to its caches."""
        self._recorded = None

    def _new_nan_check(self) -> Tensor:
        return zeros((self._rows, 1, self._runner.decoder.embedding.shape[1]), device=self._runner.device.info.name)

    def _step(self, sampling: Sampling, caches: KVCaches) -> Tensor:
        with self._runner.device.without_autocast():
            if self._recorded is not None and self._recorded[0] == sampling and self._recorded[1] is caches:
                return self._recorded[2]()
            return self._record(sampling, caches)

    def _record(self, sampling: Sampling, caches: KVCaches) -> Tensor:
        # The step names no `self`: a cycle would keep the device's memory until the garbage collector ran.
        decoder, rows, random, ones = self._runner.decoder, self._rows, self._random, self._ones
        first_logits: list[Tensor] = []

        def step(tokens: Tensor, counters: Tensor, nan_check: Tensor) -> Tensor:
            hidden = decoder.hidden(
                tokens.reshape(rows, 1), AttentionMetadata(counters[0].reshape(rows, 1), counters[1]), caches
            )
            logits = decoder.logits(hidden).reshape(rows, -1)
            copy(sample(logits, random, **sampling._asdict()), tokens)
            copy(add(counters, ones), counters)
            copy(add(nan_check, hidden), nan_check)
            if not first_logits:
                first_logits.append(logits)
            return logits

        self.forget()
        self._recorded = sampling, caches, record(step, self._tokens, self._counters, self._nan_check)
        return first_logits[0]


def after_draws(seeded: np.ndarray, draws: object) -> np.ndarray:
    """Fresh random states, (rows, 4), as they are after so many draws."""
    states = seeded.copy()
    states[:, 2] = draws
    return states
