"""Continuous batching: `add`, `step` and `abort`. A lone sequence is a batch of one.

A step is queued before the last one's tokens have been read back, since it takes them from the device. So the device
stays busy while the host works, and a sequence may run a step or two past its end, whose tokens are dropped.
"""

import math
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilewright.errors import OutOfMemoryError
from tilewright.llm.cache.paged import PAGE_SIZE, PagedCache
from tilewright.llm.engine.costs import Costs
from tilewright.llm.engine.drafters import Drafter
from tilewright.llm.engine.request import Logprobs, Request, Sampling, Sequence
from tilewright.llm.engine.runner import SHORT_LENGTHS, Recordings, Runner
from tilewright.llm.engine.sampler import Sampler, Wait
from tilewright.llm.engine.scheduler import MAX_RUNNING, Scheduler, Span
from tilewright.llm.engine.speculation import Settle, Speculator
from tilewright.llm.models.adapters import Adapters, Updates
from tilewright.llm.models.layers import Decoder
from tilewright.ops.elementwise import copy
from tilewright.runtime.exhaustion import MemoryGuard
from tilewright.spec import FP8, FP8_MAX, Tensor, ceil_div, dtype_of

_LOGITS_AT_ONCE = 16 << 20
# A batch's KV cache is kept for later calls, if it is within this or a quarter of the weights.
_KEPT_BYTES = 256 << 20
_REMEMBERED_PROMPTS = 8
# Steps of so few tokens are short enough for the host's jitter to matter, and are queued two ahead.
_SHORT_STEP = 32


class Statistics(NamedTuple):
    running: int
    waiting: int
    preemptions: int
    cache_bytes: int
    held_bytes: int


class _Step(NamedTuple):
    """One that is queued. A row that samples nothing has no sequence."""

    sequences: list[Sequence | None]
    wait: Wait


@dataclass
class _Steady:
    """A decode that can be repeated as it is, since it leaves its successor's inputs on the device."""

    sequences: list[Any]
    forward: Callable[[], Tensor]
    sample: Callable[[], Wait]
    # Until a sequence needs a page or reaches its limit.
    steps_left: int
    ahead: int


class Engine:
    """`add` and `abort` are for any thread, at any time. Threads take turns at `step` through `run_until`."""

    def __init__(self, decoder: Decoder, context: int, weight_bytes: int, cache_dtype: str) -> None:
        self._cache_dtype, self._weight_bytes = cache_dtype, weight_bytes
        self._decoder, self._device, self._context = decoder, decoder.device, context
        self._kept_bytes: float = max(weight_bytes // 4, _KEPT_BYTES)
        self._on_stream = self._device.this_stream()
        self._adapters = Adapters(decoder)
        recordings, self._sampler = Recordings(weight_bytes), Sampler(self._adapters)
        self._cache = PagedCache(
            decoder.states, cache_dtype, decoder.dtype, self._device, weight_bytes, on_move=recordings.clear
        )
        self._runner = Runner(self._adapters, self._cache, recordings, self._sampler.tokens)
        self._scheduler = Scheduler(self._cache, prefills_quickly=self._runner.prefills_quickly)
        self._speculator: Speculator | None = None
        self._added: deque[Request] = deque()
        self._aborted: deque[Request] = deque()
        self._sequences: dict[Request, Sequence] = {}
        self._queued: deque[_Step] = deque()
        self._spans: list[Span] = []
        self._steady: _Steady | None = None
        # A step with drafts is left running, so that the caller reads the last one's tokens while the device works.
        self._unsettled: Settle | None = None
        self._changed: dict[Request, None] = {}
        # The last layer's output for recent prompts, by adapter and tokens. With it, a repeated call rounds alike.
        self._prompt_ends: OrderedDict[tuple[int, ...], Tensor] = OrderedDict()
        self._has_batched = self._is_stepping = False
        self._turns = threading.Condition()

    def add(self, request: Request) -> None:
        self._added.append(request)

    def abort(self, request: Request) -> None:
        """It ends at the next step, unless it has ended already."""
        if request.finish_reason is None:
            self._aborted.append(request)

    @property
    def has_work(self) -> bool:
        return bool(self._added or self._sequences)

    @property
    def statistics(self) -> Statistics:
        scheduler, cache = self._scheduler, self._cache
        waiting = len(scheduler.waiting) + len(self._added)
        size, held = self._speculator.drafter.held() if self._speculator else (0, 0)
        return Statistics(
            len(scheduler.running), waiting, scheduler.preemptions, cache.nbytes + size, cache.held_bytes + held
        )

    @property
    def adapter_names(self) -> tuple[str, ...]:
        return self._adapters.names

    def add_adapter(self, name: str, read: Callable[[], Updates]) -> None:
        """For any thread, between the steps of `run_until`. `read` may use the device."""
        with self._turns:
            self._turns.wait_for(lambda: not self._is_stepping)
            if name in self._adapters.names:
                raise ValueError(f"an adapter named {name!r} is loaded already")
            guard = MemoryGuard(self._device, f"the adapter {name!r} does not fit")
            with self._on_stream(), self._device.without_autocast(), guard:
                self._steady = None
                self._runner.forget_adapters()
                self._adapters.add(name, read())

    def use_drafter(self, drafter: Drafter) -> bool:
        """Before any request is added. One whose drafts could never pay is not taken, which gives False."""
        costs = Costs(self._decoder, self._weight_bytes)
        speculator = Speculator(drafter, costs, self._scheduler, self._runner, self._sampler)
        self._speculator = speculator if speculator.can_pay() else None
        return self._speculator is not None

    def reserve(self, cache_tokens: int | None = None) -> None:
        """Allocate the KV cache now, and keep it. Only a sequence that runs alone makes it pass `cache_tokens`."""
        self._kept_bytes, self._steady = math.inf, None
        with self._on_stream(), MemoryGuard(self._device, "the KV cache does not fit", forget=self._free):
            self._cache.reserve(cache_tokens, MAX_RUNNING, self._context)
            if self._speculator:
                self._speculator.drafter.reserve(cache_tokens)

    def rehearse(self, sampling: Sampling) -> None:
        """The steps of a first short reply, for `Device.compiling`. Call it before any request is added."""
        with self._on_stream(), self._device.without_autocast():
            self._cache.allocate_least()
            for tokens in 128, 64, 1:
                hidden = self._runner.rehearse(tokens)
            for output in hidden, *map(self._runner.rehearse_verifying, SHORT_LENGTHS if self._speculator else ()):
                for each in sampling, Sampling():
                    self._sampler.run(output, [Sequence(Request([0], 1, each), [0])], {}, None)
            self._free()

    def warm_up(self) -> None:
        """Compile what requests will need. Call it after `reserve`, and before any is added."""
        if self._device.info.is_gpu:
            guard = MemoryGuard(self._device, "a full batch does not fit beside the KV cache")
            with self._on_stream(), self._device.without_autocast(), guard:
                outputs = self._runner.warm_up(pages := ceil_div(self._context, PAGE_SIZE))
                if self._speculator:
                    self._runner.warm_up_short(pages, keeps_all=True)
                    self._speculator.drafter.warm_up()
                for hidden in outputs:
                    self._sampler.warm_up(hidden)
        # The second starts inside the first's page, which is then copied.
        for length in 40, 48:
            self.add(request := Request([0] * min(length, self._context - 2), 2))
            self.run_until(lambda: request.finish_reason)
            if request.error:
                raise request.error
        self._restart()

    def run_until(self, is_ready: Callable[[], object]) -> None:
        """Step, or wait while another thread does. `is_ready` must come true by the time that the work runs out."""
        while not is_ready():
            is_mine = False
            try:
                with self._turns:
                    if self._is_stepping:
                        self._turns.wait()
                        continue
                    is_mine = self._is_stepping = True
                if not is_ready():
                    self.step()
            finally:
                if is_mine:
                    with self._turns:
                        self._is_stepping = False
                        self._turns.notify_all()

    def step(self) -> list[Request]:
        """Returns the requests that have new tokens or have ended. A failure ends its requests, and is not raised."""
        with self._on_stream(), self._device.without_autocast():
            try:
                with MemoryGuard(self._device, "", forget=self._free):
                    self._step()
            except OutOfMemoryError as error:
                self._after_exhaustion(error)
            except Exception as error:
                # With no step under way, it was the first that waits, on its way in.
                failed = [span.sequence.request for span in self._spans] or list(self._sequences)[:1]
                self._restart()
                if not failed:
                    raise
                for request in filter(self._sequences.__contains__, failed):
                    self._finish(self._sequences[request], "error", error)
            except BaseException:
                # Ctrl-C may leave a step half done. Other threads' requests start again.
                self._restart()
                raise
        changed, self._changed = list(self._changed), {}
        return changed

    def _step(self) -> None:
        self._settle()
        count = self._draft_count()
        if self._steady and self._steady.steps_left and not (count or self._added or self._aborted):
            ahead = self._repeat(self._steady)
        else:
            self._spans, self._steady = [], None
            self._take_requests()
            spans = self._spans = self._scheduler.schedule(self._drain, self._has_prompt_end)
            self._has_batched |= len(spans) > 1
            if spans and count and self._speculator:
                self._unsettled = self._speculator.step(spans, count)
            ahead = self._launch(spans) if spans and not self._unsettled else 0
            if not self._device.info.is_gpu:
                self._settle()
        while len(self._queued) > ahead:
            self._collect(self._queued.popleft())
        if not self.has_work:
            self._queued.clear()
            self._spans = []
            if self._cache.is_past_its_limit:
                self._free()
                self.reserve()
            elif self._has_batched and self.statistics.cache_bytes > self._kept_bytes:
                self._free()
            self._has_batched, self._scheduler.max_running = False, MAX_RUNNING
            if self._speculator:
                self._speculator.paused_steps = 0

    def _settle(self) -> None:
        settle, self._unsettled = self._unsettled, None
        if settle:
            settle(self._masks, self._accept)

    def _draft_count(self) -> int:
        """A draft follows the last token, so the queue is given up for it, but only where that looks worthwhile."""
        if not self._speculator or self._added:
            return 0
        count = self._speculator.best_count()
        return self._speculator.best_count() if count and self._drain() else count

    def _take_requests(self) -> None:
        # Those aborted so far were added before, so none is missed.
        aborted = len(self._aborted)
        while self._added:
            request = self._added[0]
            if request.max_tokens or request.score:
                self._sequences[request] = Sequence(request, list(request.prompt))
                self._scheduler.waiting.append(self._sequences[request])
            else:
                request.finish_reason, self._changed[request] = "length", None
            self._added.popleft()
        for _ in range(aborted):
            if sequence := self._sequences.get(self._aborted.popleft()):
                self._finish(sequence, "abort")

    def _launch(self, spans: list[Span]) -> int:
        """Returns how many steps may stay queued."""
        first, recording = spans[0], None
        request, tokens = first.sequence.request, sum([span.stop - span.start for span in spans])
        if request.score and first.start < len(request.prompt):
            hidden = self._score(first, request.score)
        elif not tokens:
            hidden = self._prompt_ends[request.adapter, *request.prompt]
        else:
            hidden, recording = self._runner.last_hidden(spans, tokens)
            if len(spans) == 1 and first.stop == len(request.prompt):
                self._remember(request, hidden)
        masks = self._masks(spans)
        running = self._scheduler.running
        sequences = [span.sequence if span.samples and span.sequence in running else None for span in spans]
        # A first token is not kept waiting while the decode step is compiled and recorded.
        is_first = len(spans) == 1 and sequences[0] and first.start < len(request.prompt)
        ahead = 0 if is_first or not self._device.info.is_gpu else 2 if tokens <= _SHORT_STEP else 1
        if any(sequences):
            samplers = recording.samplers if recording and tokens == len(spans) else None
            wait, again = self._sampler.run(hidden, sequences, masks, samplers)
            if recording and (steps := self._scheduler.steady_steps(spans)):
                self._steady = _Steady(sequences, recording.replay, again, steps, ahead)
        else:
            wait = _without_results(self._device.start_read(self._sampler.tokens))
        self._queued.append(_Step(sequences, wait))
        self._scheduler.commit(spans)
        if not request.max_tokens and first.stop == len(request.prompt):
            self._finish(first.sequence, "length")
        return ahead

    def _repeat(self, steady: _Steady) -> int:
        """Scheduling and uploading would take a small model on WebGPU longer than its kernels."""
        steady.forward()
        self._queued.append(_Step(steady.sequences, steady.sample()))
        steady.steps_left -= 1
        for sequence in steady.sequences:
            sequence.computed += 1
            sequence.pending += 1
        return steady.ahead

    def _masks(self, spans: list[Span]) -> dict[int, np.ndarray]:
        """A constraint needs the last token on the host. The forward pass is queued, and runs meanwhile."""
        masks = {}
        for row, span in enumerate(spans):
            if span.samples and (constraint := span.sequence.request.constraint):
                self._drain()
                try:
                    if span.sequence in self._scheduler.running and (allowed := constraint.allowed()) is not None:
                        masks[row] = allowed
                except Exception as error:
                    self._finish(span.sequence, "error", error)
        return masks

    def _score(self, span: Span, score: Callable[[int, Tensor], None]) -> Tensor:
        hidden, rows = self._runner.all_hidden(span), max(_LOGITS_AT_ONCE // self._decoder.head.shape[0], 1)
        for at in range(0, hidden.shape[0], rows):
            own = hidden[at : at + rows]
            score(span.start + at, self._sampler.logits(own, [span.sequence.request.adapter] * own.shape[0]))
        return hidden[hidden.shape[0] - 1 :]

    def _remember(self, request: Request, hidden: Tensor) -> None:
        kept = copy(hidden, self._device.empty(hidden.shape, dtype_of(hidden)))
        self._prompt_ends[request.adapter, *request.prompt] = kept
        if len(self._prompt_ends) > _REMEMBERED_PROMPTS:
            self._prompt_ends.popitem(last=False)

    def _has_prompt_end(self, sequence: Sequence) -> bool:
        return not sequence.draws and (sequence.request.adapter, *sequence.tokens) in self._prompt_ends

    def _drain(self) -> bool:
        had_any = bool(self._queued)
        while self._queued:
            self._collect(self._queued.popleft())
        return had_any

    def _collect(self, step: _Step) -> None:
        tokens, logprobs = step.wait()
        now, running = time.perf_counter(), self._scheduler.running
        for row, sequence in enumerate(step.sequences):
            if sequence is not None and sequence in running:
                self._accept(sequence, tokens[row], logprobs[row] if logprobs else None, now)

    def _accept(self, sequence: Sequence, token: int, logprobs: Logprobs | None, now: float) -> None:
        request = sequence.request
        try:
            if token < 0:
                advice = "its activations are past float16's range; use bfloat16"
                cause = advice if self._decoder.dtype == "float16" else "its weights may be damaged"
                if self._cache_dtype == FP8:
                    cause = (
                        f"a key or value is likely past the fp8 cache's range of ±{FP8_MAX:g}, so load it without "
                        f"cache_dtype (--cache-dtype); otherwise {cause}"
                    )
                raise FloatingPointError(f"the model's logits are NaN: {cause}")
            if request.constraint:
                request.constraint.advance(token)
        except Exception as error:
            self._finish(sequence, "error", error)
            return
        if logprobs and request.sampling.logprobs is not None:
            request.logprobs.append(logprobs._replace(top=logprobs.top[: request.sampling.logprobs]))
        request.times.append(now)
        request.tokens.append(token)
        sequence.tokens.append(token)
        sequence.pending -= 1
        self._changed[request] = None
        if token in request.stop_tokens or len(request.tokens) >= request.max_tokens:
            self._finish(sequence, "stop" if token in request.stop_tokens else "length")

    def _finish(self, sequence: Sequence, reason: str, error: Exception | None = None) -> None:
        request, scheduler = sequence.request, self._scheduler
        self._steady = None
        scheduler.remove(sequence)
        scheduler.max_running = min(scheduler.max_running + 1, MAX_RUNNING)
        self._sampler.release(sequence)
        if self._speculator:
            self._speculator.drafter.release(sequence)
        del self._sequences[request]
        request.error, request.finish_reason = error, reason
        self._changed[request] = None

    def _after_exhaustion(self, error: OutOfMemoryError) -> None:
        """They try again with no drafts, and then half at a time. Only a sequence that does not fit alone fails."""
        scheduler = self._scheduler
        tried = min(len(self._sequences), scheduler.max_running)
        self._restart()
        if tried and self._speculator and self._speculator.paused_steps < math.inf:
            self._speculator.paused_steps = math.inf
            return
        if tried > 1:
            scheduler.max_running = tried // 2
            return
        if not tried:
            raise error
        request = scheduler.waiting[0].request
        size = f"a prompt of {len(request.prompt):,} tokens and a reply of up to {request.max_tokens:,}"
        error.args = (f"{error}{size} do not fit; shorten either, or quantize the model",)
        self._finish(scheduler.waiting[0], "error", error.with_traceback(None))

    def _restart(self) -> None:
        """Every request goes back to waiting, with the tokens that it has been given."""
        self._clear(keep_memory=True)
        self._sampler.release_all()
        self._sequences = {request: Sequence(request, request.prompt + request.tokens) for request in self._sequences}
        self._scheduler.restart(self._sequences.values())

    def _free(self) -> None:
        self._clear(keep_memory=False)
        self._sampler.clear()

    def _clear(self, *, keep_memory: bool) -> None:
        self._queued.clear()
        self._steady = self._unsettled = None
        self._cache.clear(keep_memory=keep_memory)
        if self._speculator:
            self._speculator.drafter.clear(keep_memory=keep_memory)


def _without_results(read: Callable[[], np.ndarray]) -> Wait:
    """Waiting for a step that samples nothing keeps the host from queueing a whole long prompt ahead of newcomers."""
    return lambda: (read().tolist(), None)
