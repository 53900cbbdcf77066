"""Speculative decoding: one step runs a sequence's last token and a draft of the next few.

Each position is sampled as a plain decode would sample it, with the same seed and number of the draw, and the reply
takes those tokens up to the first that differs from the draft. So the draft decides only how many a step gives, never
which, and the distribution is the target's own.
"""

import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tilewright.llm.engine.costs import Costs
from tilewright.llm.engine.drafters import Drafter
from tilewright.llm.engine.request import Logprobs, Sequence
from tilewright.llm.engine.runner import MOST_SHORT_ROWS, SHORT_LENGTHS, Runner, short_length
from tilewright.llm.engine.sampler import Results, Sampler
from tilewright.llm.engine.scheduler import Scheduler, Span

Masks = Callable[[list[Span]], dict[int, np.ndarray]]
Accept = Callable[[Sequence, int, Logprobs | None, float], None]

# The costs are estimates, so a smaller gain is not worth a try.
_LEAST_GAIN = 1.1


class Speculator:
    def __init__(self, drafter: Drafter, costs: Costs, scheduler: Scheduler, runner: Runner, sampler: Sampler) -> None:
        self.drafter, self._costs = drafter, costs
        self._scheduler, self._runner, self._sampler = scheduler, runner, sampler

    def can_pay(self) -> bool:
        """Whether a lone sequence would gain, if every draft were right."""
        return bool(self._best_count([[1.0] * SHORT_LENGTHS[-1]], is_in_turn=False, is_masked=False))

    def best_count(self) -> int:
        """How many tokens to draft for each running sequence, or 0. It waits for nothing."""
        running = self._scheduler.running
        if len(running) > MOST_SHORT_ROWS or not all(map(_is_decoding, running)):
            return 0
        odds = [self.drafter.odds(each)[: max(each.room - 1, 0)] for each in running]
        is_masked = any(each.request.constraint for each in running)
        return self._best_count(odds, any(map(_has_history, running)), is_masked) if any(odds) else 0

    def _best_count(self, odds: list[list[float]], is_in_turn: bool, is_masked: bool) -> int:
        rows, costs = len(odds), self._costs
        best, best_rate = 0, _LEAST_GAIN / (costs.step(rows) + costs.wait * is_masked)
        for length in SHORT_LENGTHS:
            tokens = 1 + sum(sum(each[: length - 1]) for each in odds) / rows
            waits = tokens if is_in_turn else 1
            rate = tokens / (costs.step(rows * length) + costs.wait * waits + self.drafter.cost(rows, length - 1))
            if rate > best_rate:
                best, best_rate = length - 1, rate
        return best

    def drafted(self, spans: list[Span], count: int) -> list[Span]:
        """Decodes that have no token pending, each with as much of a draft as there is room for."""
        # A sequence that was waiting may have joined.
        if len(spans) > MOST_SHORT_ROWS or not all(_is_decoding(span.sequence) for span in spans):
            return spans
        return self._scheduler.with_drafts(spans, self.drafter.propose([span.sequence for span in spans], count))

    def verify(self, spans: list[Span], masks: Masks, accept: Accept) -> None:
        """Runs the step, and waits for it. `masks` and `accept` may end a sequence."""
        running, length = self._scheduler.running, short_length(spans)
        hidden, recording = self._runner.short_hidden(spans, keeps_all=True)
        # A span's padding comes first.
        firsts = {span.sequence: (row + 1) * length - 1 - len(span.draft) for row, span in enumerate(spans)}
        draw: Callable[[list[Span], list[int]], Results]
        if any(_has_history(span.sequence) for span in spans):
            adapters = [span.sequence.request.adapter for span in spans for _ in range(length)]
            logits = self._sampler.logits(hidden, adapters)

            def draw(live: list[Span], rows: list[int]) -> Results:
                allowed = masks(live)
                wanted = [span.sequence if span.sequence in running else None for span in live]
                return self._sampler.run_on_logits(logits, rows, wanted, allowed)() if any(wanted) else ([], None)
        else:
            draws: list[Sequence | None] = [None] * (len(spans) * length)
            for span in spans:
                for at in range(1 + len(span.draft)):
                    draws[firsts[span.sequence] + at] = replace(span.sequence, pending=at)
            tokens, logprobs = self._sampler.run(hidden, draws, {}, recording.samplers if recording else None)[0]()

            def draw(live: list[Span], rows: list[int]) -> Results:
                return [tokens[row] for row in rows], logprobs and [logprobs[row] for row in rows]

        live = spans
        for span in spans:
            span.sequence.request.drafted_tokens += len(span.draft)
        for at in range(length):
            results = draw(live, [firsts[span.sequence] + at for span in live])
            if not (live := self._taken(live, at, results, accept)):
                break
        self._scheduler.settle(spans)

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


def _is_decoding(sequence: Sequence) -> bool:
    return sequence.draws > 0 and sequence.length - sequence.computed == 1


def _has_history(sequence: Sequence) -> bool:
    """Its penalties or mask depend on the token before, so its positions are sampled in turn."""
    return sequence.request.sampling.is_adjusted or sequence.request.constraint is not None
