"""Chooses each step's work from a token budget: every running decode first, then chunks of prefill, oldest first.

When the pages run out, the newest sequence is preempted, and later recomputed from whatever of it is still cached.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable
from collections.abc import Sequence as Listing
from itertools import islice
from typing import NamedTuple

from tilewright.llm.cache.paged import PagedCache, Pages
from tilewright.llm.engine.request import Sequence

MAX_RUNNING = 256
CHUNK_TOKENS = 2048
# Without tensor cores, a full chunk would keep the running replies waiting for a second or more.
_SLOW_CHUNK_TOKENS = 256


class Span(NamedTuple):
    """The positions of a sequence that a step computes. If they are its last, the step samples the next token."""

    sequence: Sequence
    pages: Pages
    start: int
    stop: int
    samples: bool
    # Guesses of the tokens after `stop`, which the step computes too.
    draft: tuple[int, ...] = ()


class Scheduler:
    def __init__(self, cache: PagedCache, prefills_quickly: bool) -> None:
        self._cache = cache
        self._chunk_beside_decodes = CHUNK_TOKENS if prefills_quickly else _SLOW_CHUNK_TOKENS
        self._has_scored = False
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, Pages] = {}
        self.max_running = MAX_RUNNING
        self.preemptions = 0

    def schedule(self, drain: Callable[[], bool], has_prompt_end: Callable[[Sequence], bool]) -> list[Span]:
        """`drain` waits for the queued steps, and says whether there were any.

        One that `has_prompt_end` needs no forward pass for its first token, so all of its prompt may be cached.
        """
        preemptions = self.preemptions
        spans = self._continued(drain)
        if preemptions == self.preemptions and not self._has_scored:
            self._admit(spans, has_prompt_end)
        return spans

    def steady_steps(self, spans: list[Span]) -> int:
        """Before a step's `commit`: how many more would differ from it only in their positions."""
        if self.waiting or len(spans) != len(self.running):
            return 0
        steps = []
        for row, (sequence, pages, _, stop, *_) in enumerate(spans):
            # Its token must come from its own row on the device.
            if not sequence.pending or sequence.row != row or sequence.request.constraint:
                return 0
            if pages.slots and not pages.slots.is_steady:
                return 0
            steps.append(min(pages.capacity - stop, sequence.room - 1))
        return max(min(steps), 0)

    def commit(self, spans: list[Span]) -> None:
        """The step has been queued. A sequence may have ended meanwhile."""
        for row, (sequence, pages, start, stop, samples, _) in enumerate(spans):
            if sequence not in self.running:
                continue
            sequence.computed, sequence.row = stop, row
            sequence.pending += samples
            self._cache.commit(pages, sequence.tokens, min(stop, len(sequence.tokens)), has_run=start < stop)

    def make_room_for_drafts(self, spans: list[Span], count: int) -> bool:
        """Whether each decode can have so many tokens more, with no preemption."""
        cache, counts = self._cache, [self._draft_room(span, count) for span in spans]
        needs = cache.to_extend((span.pages, span.stop + own) for span, own in zip(spans, counts, strict=True))
        return cache.make_room(needs, self._expected_lengths, CHUNK_TOKENS) and cache.make_room_for_trials(sum(counts))

    def with_drafts(self, spans: list[Span], drafts: list[Listing[int]]) -> list[Span]:
        """Takes the room that was made."""
        pairs = zip(spans, drafts, strict=True)
        spans = [span._replace(draft=tuple(draft[: self._draft_room(span, len(draft))])) for span, draft in pairs]
        for span in spans:
            self._cache.take_pages(span.pages, span.stop + len(span.draft))
            self._cache.fork(span.pages, len(span.draft))
        return spans

    def settle(self, spans: list[Span]) -> None:
        """In place of `commit`, once each sequence has taken the tokens that its draft earned."""
        for sequence, pages, _, stop, *_ in spans:
            if sequence in self.running:
                self._cache.commit(pages, sequence.tokens, sequence.computed, has_run=True)
                self._cache.settle(pages, sequence.computed - stop)

    def remove(self, sequence: Sequence) -> None:
        if (pages := self.running.pop(sequence, None)) is None:
            self.waiting.remove(sequence)
        else:
            self._cache.close(pages, sequence.tokens, min(sequence.computed, len(sequence.tokens)))

    def restart(self, sequences: Iterable[Sequence]) -> None:
        """After the cache was cleared, with every sequence waiting."""
        self.waiting, self.running = deque(sequences), {}

    def _continued(self, drain: Callable[[], bool]) -> list[Span]:
        """The next spans of the running sequences, with their pages."""
        while True:
            spans, is_scoring = self._next_spans()
            # A step of its own would write over the tokens that the others have yet to read on the device.
            if is_scoring and drain():
                continue
            growing = [span for span in spans if span.stop > span.pages.capacity]
            if not growing:
                break
            needs = self._cache.to_extend((span.pages, span.stop) for span in growing)
            if self._cache.make_room(needs, self._expected_lengths, CHUNK_TOKENS, must=len(self.running) == 1):
                break
            if not drain():
                newest = next(reversed(self.running))
                self.remove(newest)
                self.waiting.appendleft(newest)
                self.preemptions += 1
        for span in growing:
            self._cache.extend(span.pages, span.start, span.stop)
        self._has_scored = is_scoring
        return spans

    def _next_spans(self) -> tuple[list[Span], bool]:
        """A prompt that is scored takes turns with the rest, since it needs every token's logits."""
        spans, prefills, scored = [], [], None
        for sequence, pages in self.running.items():
            length, request = sequence.length, sequence.request
            if request.score and sequence.computed < len(request.prompt):
                scored = scored or sequence
            elif length - len(request.prompt) >= request.max_tokens:
                continue
            elif length - sequence.computed == 1:
                spans.append(Span(sequence, pages, length - 1, length, True))
            else:
                prefills.append(sequence)
        if scored and not (self._has_scored and (spans or prefills or self.waiting)):
            return [self._chunk(scored, min(self._budget(spans), len(scored.request.prompt) - scored.computed))], True
        for sequence in prefills:
            if (budget := self._budget(spans)) > 0:
                spans.append(self._chunk(sequence, budget))
        return spans, False

    def _admit(self, spans: list[Span], has_prompt_end: Callable[[Sequence], bool]) -> None:
        cache = self._cache
        while self.waiting and len(self.running) < self.max_running and (budget := self._budget(spans)) > 0:
            sequence, is_alone = self.waiting[0], not self.running
            request, tokens = sequence.request, sequence.tokens
            repeats = is_alone and len(self.waiting) == 1 and has_prompt_end(sequence)
            known, adapter = tokens if repeats else tokens[:-1], request.adapter
            prefix = cache.no_prefix(adapter) if request.score else cache.find_prefix(known, adapter)
            # With a page to spare for each running sequence, the newcomer is not preempted at once.
            needs = [need + len(self.running) for need in cache.to_admit(prefix, len(tokens), CHUNK_TOKENS)]
            if not cache.make_room(needs, self._expected_lengths, CHUNK_TOKENS, must=is_alone):
                return
            if not cache.make_room_for_state(prefix, min(len(self.running) + len(self.waiting), self.max_running)):
                return
            self.running[self.waiting.popleft()] = pages = cache.open(prefix)
            sequence.computed = prefix.length
            if not request.times:
                request.times.append(time.perf_counter())
                request.cached_tokens = prefix.length
            if not request.score:
                spans.append(self._chunk(sequence, budget))
                cache.extend(pages, spans[-1].start, spans[-1].stop)
            if request.score or repeats:
                return

    def _chunk(self, sequence: Sequence, budget: int) -> Span:
        pages, start = self.running[sequence], sequence.computed
        stop = self._cache.chunk_end(pages, start, min(start + budget, sequence.length), sequence.length)
        samples = stop == sequence.length and sequence.request.max_tokens > 0
        return Span(sequence, pages, start, stop, samples)

    def _draft_room(self, span: Span, count: int) -> int:
        return self._cache.draft_end(span.start, span.start + min(1 + count, span.sequence.room)) - span.stop

    def _budget(self, spans: list[Span]) -> int:
        """The tokens of prefill that a step has room for, beside `spans`."""
        decodes = sum(span.stop - span.start == 1 for span in spans)
        total = min(decodes + self._chunk_beside_decodes, CHUNK_TOKENS) if decodes else CHUNK_TOKENS
        return total - sum(span.stop - span.start for span in spans)

    def _expected_lengths(self) -> list[int]:
        soon = [*self.running, *islice(self.waiting, max(self.max_running - len(self.running), 0))]
        return [each.expected_length for each in soon]
