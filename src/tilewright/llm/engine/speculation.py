"""Speculative decoding: one step runs a sequence's last token and a draft of the next few.

Each position is sampled as a plain decode would sample it, with the same seed and number of the draw, and the reply
takes those tokens up to the first that differs from the draft. So the draft decides only how many a step gives, never
which, and the distribution is the target's own.
"""

import itertools
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np

from tilewright.llm.engine.costs import Costs
from tilewright.llm.engine.drafters import Drafter
from tilewright.llm.engine.request import Logprobs, Sequence
from tilewright.llm.engine.runner import MOST_SHORT_ROWS, SHORT_LENGTHS, Recording, Runner, short_length, short_lengths
from tilewright.llm.engine.sampler import Results, Sampler
from tilewright.llm.engine.scheduler import Scheduler, Span
from tilewright.spec import Tensor

Masks = Callable[[list[Span]], dict[int, np.ndarray]]
Accept = Callable[[Sequence, int, Logprobs | None, float], None]
# Either argument may end a sequence. They come late, since holding the engine's methods would make a cycle.
Settle = Callable[[Masks, Accept], None]
# The tokens of some spans, each from one of the step's rows.
_Draw = Callable[[list[Span], list[int], Masks], Results]

# The costs are estimates, so a smaller gain is not worth a try.
_LEAST_GAIN = 1.1
# A reply's length is not known. A drafter starts once the reply has cost so many times as much as starting does.
_PATIENCE = 2
# After the KV cache had no room for any draft.
_PAUSED_STEPS = 32


class Speculator:
    def __init__(self, drafter: Drafter, costs: Costs, scheduler: Scheduler, runner: Runner, sampler: Sampler) -> None:
        self.drafter, self._costs = drafter, costs
        self._scheduler, self._runner, self._sampler = scheduler, runner, sampler
        self.paused_steps: float = 0

    def can_pay(self) -> bool:
        """Whether a lone sequence would gain, if every draft were right."""
        return bool(self._best_count([[1.0] * SHORT_LENGTHS[-1]], 0, is_in_turn=False, is_masked=False))

    def best_count(self) -> int:
        """How many tokens to draft for each running sequence, or 0. It waits for nothing."""
        running = list(self._scheduler.running)
        self.paused_steps -= 1
        if self.paused_steps >= 0 or not _can_draft(running):
            return 0
        odds = [self.drafter.odds(each)[: max(each.room - 1, 0)] if self._has_started(each) else [] for each in running]
        if not any(odds):
            return 0
        context, is_masked = (
            sum([x.length for x in running]) // len(running),
            any(x.request.constraint for x in running),
        )
        return self._best_count(odds, context, any(map(_has_history, running)), is_masked)

    def step(self, spans: list[Span], count: int) -> Settle | None:
        """Queues decodes that have no token pending, with drafts. With no draft, it queues nothing.

        What it returns waits for them, and must be called before anything else is scheduled.
        """
        scheduler, sequences = self._scheduler, [span.sequence for span in spans]
        # A sequence that was waiting may have joined.
        if not _can_draft(sequences):
            return None
        count = min(count, short_lengths(len(spans))[-1] - 1)
        while count and not scheduler.make_room_for_drafts(spans, count):
            count //= 2
        if not count:
            self.paused_steps = _PAUSED_STEPS
            return None
        drafts = iter(self.drafter.propose(list(filter(self._has_started, sequences)), count))
        spans = scheduler.with_drafts(spans, [next(drafts) if self._has_started(each) else () for each in sequences])
        return partial(self._settle, spans, *self._verify(spans)) if any(x.draft for x in spans) else None

    def _has_started(self, sequence: Sequence) -> bool:
        return sequence.draws * self._costs.lone >= _PATIENCE * self.drafter.start_cost(sequence)

    def _best_count(self, odds: list[list[float]], context: int, is_in_turn: bool, is_masked: bool) -> int:
        rows, costs = len(odds), self._costs
        best, best_rate = 0, _LEAST_GAIN / (costs.step(rows, 1, context) + costs.wait * is_masked)
        for length in short_lengths(rows):
            tokens = 1 + sum(sum(each[: length - 1]) for each in odds) / rows
            cost = costs.step(rows, length, context) + self.drafter.cost(rows, length - 1, context)
            if (rate := tokens / (cost + costs.wait * (tokens if is_in_turn else 1))) > best_rate:
                best, best_rate = length - 1, rate
        return best

    def _verify(self, spans: list[Span]) -> tuple[_Draw, dict[Sequence, int]]:
        """Also returns the row of each sequence's first token."""
        hidden, recording = self._runner.short_hidden(spans, keeps_all=True)
        length = short_length(spans)
        # A span's padding comes first.
        firsts = {span.sequence: (row + 1) * length - 1 - len(span.draft) for row, span in enumerate(spans)}
        if any(map(_has_history, firsts)):
            return self._in_turn(hidden, spans), firsts
        return self._at_once(hidden, recording, spans, firsts), firsts

    def _settle(
        self, spans: list[Span], draw: _Draw, firsts: dict[Sequence, int], masks: Masks, accept: Accept
    ) -> None:
        for span in spans:
            span.sequence.request.drafted_tokens += len(span.draft)
        live = spans
        for at in itertools.count():
            results = draw(live, [firsts[span.sequence] + at for span in live], masks)
            if not (live := self._taken(live, at, results, accept)):
                break
        self._scheduler.settle(spans)

    def _at_once(
        self, hidden: Tensor, recording: Recording | None, spans: list[Span], firsts: dict[Sequence, int]
    ) -> _Draw:
        draws: list[Sequence | None] = [None] * (len(spans) * short_length(spans))
        for span in spans:
            for at in range(1 + len(span.draft)):
                draws[firsts[span.sequence] + at] = replace(span.sequence, pending=at)
        wait = cache(self._sampler.run(hidden, draws, {}, recording.samplers if recording else None)[0])

        def draw(_live: list[Span], rows: list[int], _masks: Masks) -> Results:
            tokens, logprobs = wait()
            return [tokens[row] for row in rows], logprobs and [logprobs[row] for row in rows]

        return draw

    def _in_turn(self, hidden: Tensor, spans: list[Span]) -> _Draw:
        length, running = short_length(spans), self._scheduler.running
        logits = self._sampler.logits(hidden, [span.sequence.request.adapter for span in spans for _ in range(length)])

        def draw(live: list[Span], rows: list[int], masks: Masks) -> Results:
            allowed = masks(live)
            wanted = [span.sequence if span.sequence in running else None for span in live]
            return self._sampler.run_on_logits(logits, rows, wanted, allowed)() if any(wanted) else ([], None)

        return draw

    def _taken(self, spans: list[Span], at: int, results: Results, accept: Accept) -> list[Span]:
        """Gives each sequence its token. Returns the spans whose drafts had it."""
        running, (tokens, logprobs), right = self._scheduler.running, results, []
        for row, span in enumerate(spans):
            if (sequence := span.sequence) in running:
                is_right = span.draft[at : at + 1] == (tokens[row],)
                sequence.request.accepted_tokens += is_right
                sequence.computed, sequence.pending = span.start + at + 1, 1
                accept(sequence, tokens[row], logprobs[row] if logprobs else None, time.perf_counter())
                right += [span] if is_right and sequence in running else []
        return right


def _can_draft(sequences: list[Sequence]) -> bool:
    return len(sequences) <= MOST_SHORT_ROWS and all(x.draws and x.length - x.computed == 1 for x in sequences)


def _has_history(sequence: Sequence) -> bool:
    """Its penalties or mask depend on the token before, so its positions are sampled in turn."""
    return sequence.request.sampling.is_adjusted or sequence.request.constraint is not None
