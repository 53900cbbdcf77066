"""Continuous batching. Each step decodes all running sequences, and one that ends gives its place to one that waits.

Decode is multi-step: the host hands out pages and sets the rows, and then up to 64 steps only replay.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat, takewhile

import numpy as np

from tilewright.llm.cache.paged import PagedCache, Span
from tilewright.llm.engine.output import OutputState
from tilewright.llm.engine.prefill import CHUNK_TOKENS, Chunk, prefill_last
from tilewright.llm.engine.runner import DecodeStep, Runner, Sampling, after_draws
from tilewright.spec import next_power_of_two

_MULTI_STEP = 64
# Growing the cache means recording the step again, so it makes room for this many steps more.
_LOOKAHEAD = 192
# For a device that does not say how much memory is free, the cache may take the weights' size, or this.
_LEAST_BUDGET = 1 << 30


@dataclass(eq=False)
class Request:
    number: int
    prompt: list[int]
    count: int  # the most new tokens
    random: np.ndarray
    output: OutputState

    @property
    def left(self) -> int:
        return 0 if self.output.has_stopped else self.count - len(self.output.tokens)

    @property
    def position(self) -> int:
        """Of the newest token, which is not yet in the cache."""
        return len(self.prompt) + len(self.output.tokens) - 1


class Batch:
    def __init__(self, runner: Runner, weight_bytes: int) -> None:
        self._runner, self._weight_bytes = runner, weight_bytes
        self.cache = PagedCache(runner.decoder)
        self._decode_steps: dict[int, DecodeStep] = {}

    def generate(self, requests: list[Request], sampling: Sampling, size: int) -> None:
        """Fill each request's output, with at most `size` running at a time."""
        free = self._runner.device.free_bytes()
        # The rest is for the pools' spare pages, their growth and the activations.
        budget = max(self._weight_bytes, _LEAST_BUDGET) if free is None else (free + self.cache.nbytes) * 2 // 3
        waiting = deque(request for request in requests if request.count)
        running: list[Request] = []
        while waiting or running:
            if newcomers := self._admit(waiting, running, size, budget):
                self._prefill_newcomers(newcomers, sampling)
                running += newcomers
            else:
                self._decode(running, sampling, is_awaited=bool(waiting))
            for request in running:
                if not request.left:
                    self.cache.release(request.number)
            running = [request for request in running if request.left]

    def _admit(self, waiting: deque[Request], running: list[Request], size: int, budget: int) -> list[Request]:
        """In order, as many as could all reach their longest within the budget. One alone is always tried."""

        def most_bytes(request: Request) -> int:
            return self.cache.bytes_for(len(request.prompt) + request.count, _MULTI_STEP)

        newcomers: list[Request] = []
        budget -= sum(map(most_bytes, running)) if waiting else 0
        while waiting and len(running) + len(newcomers) < size:
            budget -= most_bytes(waiting[0])
            if budget < 0 and (running or newcomers):
                break
            newcomers.append(waiting.popleft())
        return newcomers

    def _prefill_newcomers(self, requests: list[Request], sampling: Sampling) -> None:
        for request in requests:
            request.output.begin()
        firsts = [
            pair for group in _groups(requests) for pair in zip(group, self._prefill(group, sampling), strict=True)
        ]
        for request, token in firsts:
            request.output.add(token)

    def _prefill(self, group: list[Request], sampling: Sampling) -> list[int]:
        """Each one's first new token. A prompt of several chunks is alone in its group."""
        random = self._runner.integers(np.stack([request.random for request in group]))
        for start in range(0, len(group[0].prompt), CHUNK_TOKENS):
            pieces = [request.prompt[start : start + CHUNK_TOKENS] for request in group]
            spans = [Span(each.number, start, start + len(piece)) for each, piece in zip(group, pieces, strict=True)]
            self._cover(spans)
            chunk = Chunk.upload(self._runner, pieces, [span.stop for span in spans])
            last = prefill_last(self._runner, chunk, self.cache.caches(spans))
        self.cache.trim([span._replace(start=span.stop) for span in spans])
        return self._runner.sample_first(last, random, sampling)

    def _decode(self, running: list[Request], sampling: Sampling, is_awaited: bool) -> None:
        """One multi-step decode. It is cut short when a reply ends, unless its row may as well run idle."""
        # On a GPU each count of rows takes a recording, and a spare row costs little.
        is_gpu = self._runner.device.info.is_gpu
        rows = next_power_of_two(len(running)) if is_gpu else len(running)
        count = min(_MULTI_STEP, *(request.left for request in running))
        spans = [Span(request.number, request.position, request.position + count) for request in running]
        self._cover(spans, soon=sum(min(request.left - count, _LOOKAHEAD) for request in running))
        if rows not in self._decode_steps:
            self._decode_steps[rows] = DecodeStep(self._runner, rows)
        decode_step, outputs = self._decode_steps[rows], [request.output for request in running]
        random = after_draws(np.stack([each.random for each in running]), [len(output.tokens) for output in outputs])
        decode_step.load([output.tokens[-1] for output in outputs], [span.start for span in spans], random)

        is_over = all if is_gpu and not is_awaited else any
        steps = repeat(self.cache.static_caches(spans, rows), count)
        wanted = takewhile(lambda _: not is_over(output.has_stopped for output in outputs), steps)
        for tokens in decode_step.run(sampling, wanted):
            for output, token in zip(outputs, tokens, strict=True):
                if not output.has_stopped:
                    output.add(token)

    def _cover(self, spans: list[Span], soon: int = 0) -> None:
        if not self.cache.trim(spans):
            for decode_step in self._decode_steps.values():
                decode_step.forget()
        self.cache.cover(spans, soon)


def _groups(requests: list[Request]) -> Iterator[list[Request]]:
    """Prompts to prefill together, the longest first: a chunk's worth, of which less than half is padding."""
    group: list[Request] = []
    for request in sorted(requests, key=lambda each: -len(each.prompt)):
        longest = len(group[0].prompt) if group else 0
        if (len(group) + 1) * longest > CHUNK_TOKENS or 2 * len(request.prompt) < longest:
            yield group
            group = []
        group.append(request)
    yield group
