"""Carries requests from the event loop to the thread that steps the engine, and their news back.

The two threads share the GIL, and each write to a socket takes it from the engine. So a reply's first and last tokens
are delivered at once, and those between at a pace that leaves the engine most of the time.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from itertools import chain

from tilewright.llm.engine.engine import Engine
from tilewright.llm.engine.request import Request
from tilewright.llm.text.completion import Delta
from tilewright.llm.text.generation import Generation
from tilewright.llm.text.lark import SchemaError
from tilewright.server.errors import APIError, failure, refusal

# The time between deliveries: at least the first, and the second for each reply that the last one served.
_LEAST_GAP_SECONDS, _GAP_SECONDS_PER_REPLY = 0.005, 250e-6
# On Windows, a wait with no limit would keep Ctrl-C from the main thread.
_IDLE_SECONDS = 0.1


class Job:
    """The generations of one HTTP request, and what they have given that its client has not been sent."""

    def __init__(self, generations: list[Generation], is_streamed: bool) -> None:
        self.generations, self.is_streamed = generations, is_streamed
        self.unfinished = len(generations)
        self.error: APIError | None = None
        self.is_abandoned = False
        self.unsent: dict[int, list[Delta]] = {}
        self.changed = asyncio.Event()

    @property
    def is_over(self) -> bool:
        return not self.unfinished or self.is_abandoned or self.error is not None

    def take(self) -> dict[int, Delta]:
        """By generation, all that is new, in one piece. So a reader that is behind gets fewer, longer chunks."""
        unsent, self.unsent = self.unsent, {}
        self.changed.clear()
        return {index: deltas[0] if len(deltas) == 1 else _joined(deltas) for index, deltas in unsent.items()}


def _joined(deltas: list[Delta]) -> Delta:
    texts, reasonings, calls, logprobs = zip(*deltas, strict=True)
    return Delta("".join(texts), "".join(reasonings), list(chain(*calls)), list(chain(*logprobs)))


class Dispatcher:
    """`step_until` is for the engine's thread, and the rest for the event loop."""

    def __init__(self, engine: Engine, loop: asyncio.AbstractEventLoop) -> None:
        self._engine, self._loop = engine, loop
        self._has_work = threading.Event()
        self._readers: dict[Request, tuple[Job, int]] = {}
        self._news: deque[list[Request]] = deque()
        self._is_pacing = False
        self._fatal: APIError | None = None

    def submit(self, job: Job) -> None:
        if self._fatal:
            raise self._fatal
        for index, generation in enumerate(job.generations):
            self._readers[generation.request] = job, index
            self._engine.add(generation.request)
        self._has_work.set()

    def abandon(self, job: Job) -> None:
        """Abort whatever of it still runs."""
        for generation in job.generations:
            if self._readers.pop(generation.request, None):
                self._engine.abort(generation.request)
        job.is_abandoned = True
        job.changed.set()

    def step_until(self, is_done: Callable[[], bool]) -> None:
        engine = self._engine
        try:
            while engine.has_work or not is_done():
                if not engine.has_work:
                    self._has_work.wait(_IDLE_SECONDS)
                    self._has_work.clear()
                elif news := engine.step():
                    self._announce(news)
        except BaseException as error:
            self._fatal = APIError(500, f"the engine stopped with {type(error).__name__}", "server_error")
            self._call(self._fail_all)
            raise

    def _announce(self, news: list[Request]) -> None:
        if urgent := [request for request in news if request.finish_reason or len(request.tokens) == 1]:
            self._call(self._deliver, urgent)
        if len(urgent) < len(news):
            self._news.append(news)
            if not self._is_pacing:
                self._is_pacing = True
                self._call(self._pace)

    def _call(self, function: Callable[..., None], *arguments: object) -> None:
        try:
            self._loop.call_soon_threadsafe(function, *arguments)
        except RuntimeError:
            # The last clients have left, and their aborts are all that the engine still has to do.
            if not self._loop.is_closed():
                raise

    def _pace(self) -> None:
        # Cleared first: news that comes from here on is either taken below, or makes another call.
        self._is_pacing = False
        requests = list(dict.fromkeys(chain(*[self._news.popleft() for _ in range(len(self._news))])))
        if requests and not self._is_pacing:
            self._is_pacing = True
            self._loop.call_later(max(_LEAST_GAP_SECONDS, _GAP_SECONDS_PER_REPLY * len(requests)), self._pace)
        self._deliver(requests)

    def _deliver(self, requests: list[Request]) -> None:
        """Reads each reply whether or not its client does, so that a stop string ends it."""
        for request in requests:
            if (reader := self._readers.get(request)) is None:
                continue
            job, index = reader
            generation = job.generations[index]
            try:
                delta = generation.poll()
            except Exception as error:
                self._fail(job, request, error)
                continue
            if job.is_streamed and (any(delta) or generation.completion):
                job.unsent.setdefault(index, []).append(delta)
                job.changed.set()
            if generation.completion:
                del self._readers[request]
                self._engine.abort(request)
                job.unfinished -= 1
                job.changed.set()
            elif request.error:
                self._fail(job, request, request.error)

    def _fail(self, job: Job, request: Request, error: Exception) -> None:
        # The engine sees only token ids, but a constraint has seen the client's text.
        is_private = error is not request.error or request.constraint is not None
        job.error = refusal(error) if isinstance(error, SchemaError) else failure(error, is_private=is_private)
        self.abandon(job)

    def _fail_all(self) -> None:
        for job, _ in list(self._readers.values()):
            job.error = self._fatal
            self.abandon(job)
