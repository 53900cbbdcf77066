"""Generates one sequence. It remembers the tokens in its KV cache, so that a turn of a chat prefills only its own."""

from collections.abc import Iterator

import numpy as np

from tilewright.llm.cache.ring import RingCache
from tilewright.llm.engine.prefill import CHUNK_TOKENS, Chunk, Prefiller, prefill_all
from tilewright.llm.engine.runner import DecodeStep, Runner, Sampling, after_draws
from tilewright.llm.models.layers import KVCaches
from tilewright.runtime.arrays import to_numpy
from tilewright.spec import next_power_of_two

_SMALLEST_CACHE = 256
_LOGITS_AT_ONCE = 16 << 20
# A shorter prefix saves little, and unrelated prompts share one: a reply's rounding should not depend on those.
_LEAST_REUSE = 32


class Sequence:
    def __init__(self, runner: Runner, context: int, weight_bytes: int) -> None:
        self._runner, self._context = runner, context
        self._weights_in_tokens = weight_bytes // (len(runner.decoder.windows) * runner.decoder.slot_bytes)
        self._cache = RingCache(runner.decoder, context)
        self._prefiller = Prefiller(runner, weight_bytes)
        self._decode_step = DecodeStep(runner, rows=1)
        # The tokens that were written to the cache, how many were the prompt, and how many of those were there before.
        self._tokens: list[int] = []
        self._prompt_length = self._reused = 0

    def logits(self, tokens: list[int]) -> np.ndarray:
        self._tokens, self._prompt_length = [], 0
        vocabulary = self._runner.decoder.head.shape[0]
        result, done = np.empty((len(tokens), vocabulary), np.float32), 0
        rows = max(_LOGITS_AT_ONCE // vocabulary, 1)
        for piece, stop in self._chunks(tokens, 0):
            hidden = prefill_all(self._runner, Chunk.upload(self._runner, [piece], [stop]), self._cache.writing(stop))[
                0
            ]
            for start in range(0, len(hidden), rows):
                scores = to_numpy(self._runner.logits(hidden[start : start + rows]))
                result[done : done + len(scores)] = scores
                done += len(scores)
        return result

    def reusable(self, prompt: list[int]) -> int:
        """How many of the prompt's first tokens need no prefill."""
        if prompt == self._tokens[: self._prompt_length]:
            # The same work as last time rounds the same way, and so gives the same reply.
            count = self._reused
        else:
            # The last token is always prefilled, for its logits.
            most = min(len(prompt) - 1, len(self._tokens))
            count = next((at for at in range(most) if prompt[at] != self._tokens[at]), most)
        return count if count >= _LEAST_REUSE and self._cache.can_resume(count) else 0

    def generate(
        self, prompt: list[int], reused: int, count: int, sampling: Sampling, seeded: np.ndarray
    ) -> Iterator[int]:
        """`count` new tokens, at least one. `reused` is from `reusable`, and `seeded` is a fresh random state."""
        random = self._runner.integers(seeded[None])
        for piece, stop in self._chunks(prompt, reused):
            last = self._prefiller.run(piece, stop, self._cache.writing(stop))
        self._tokens, self._prompt_length, self._reused = list(prompt), len(prompt), reused
        (token,) = self._runner.sample_first(last, random, sampling)
        del last
        # The first token is not kept waiting while the step is compiled and recorded.
        yield token
        if count == 1:
            return

        self._decode_step.load([token], [len(prompt)], after_draws(seeded[None], 1))
        steps = map(self._caches_for_step, range(len(prompt), len(prompt) + count - 1))
        for (successor,) in self._decode_step.run(sampling, steps):
            self._tokens.append(token)
            token = successor
            yield token

    def _chunks(self, tokens: list[int], first: int) -> Iterator[tuple[list[int], int]]:
        """Makes room for the tokens from `first` on, and gives them a chunk at a time, each with its stop."""
        if not first:
            self._cache.restart()
        self._reserve(len(tokens), keep=first)
        size = min(CHUNK_TOKENS, self._cache.longest_chunk(len(tokens))) or 1
        for start in range(first, len(tokens), size):
            stop = min(start + size, len(tokens))
            yield tokens[start:stop], stop

    def _caches_for_step(self, position: int) -> KVCaches:
        self._reserve(position + 1, keep=position)
        return self._cache.writing(position + 1)

    def _reserve(self, length: int, keep: int) -> None:
        if self._cache.has_room(length):
            return
        self._prefiller.forget()
        self._decode_step.forget()
        # Double, but leave no more than a sixteenth of the model's memory unused.
        roomy = min(next_power_of_two(length), length + 1 + (length + self._weights_in_tokens) // 16)
        self._cache.grow(min(max(roomy, _SMALLEST_CACHE), self._context), keep)
