"""The routes, and the life of a request: admitted, read, prepared in another thread, run, and answered."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

import prometheus_client
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from tilewright.llm import Completion, Model
from tilewright.llm.text.completion import Delta
from tilewright.server.access import Access, Settings
from tilewright.server.chat import Chat
from tilewright.server.completions import Completions
from tilewright.server.dispatch import Dispatcher, Job
from tilewright.server.errors import APIError, failure, refusal
from tilewright.server.messages import Messages, count_tokens
from tilewright.server.metrics import Metrics
from tilewright.server.protocol import JSON, MAX_CHOICES, Exchange, dump, model_names, unknown_model
from tilewright.server.responses import Responses

MAX_BODY_BYTES = 32_000_000
# Of all the bodies whose requests have not been answered.
MAX_PENDING_BYTES = 8 * MAX_BODY_BYTES
# Of all the choices of one request, each of which has its own copy, and its own scores.
MAX_PROMPT_TOKENS = 2_000_000
BODY_SECONDS = 60.0
# Clients and proxies give up on a stream that is silent, as one is behind a long queue.
PING_SECONDS = 15.0
# More would only take the GIL from the engine. Fewer, and a few long prompts would hold up all the rest.
_PREPARING_THREADS = 4
# nginx's status for a client that left. Only the metrics see it.
_CLIENT_LEFT = 499

_PROTOCOLS: dict[str, type[Exchange[Any]]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completions,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
}
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

Made = TypeVar("Made")


class _Allowance:
    """Something that all requests share, and that any thread may take from."""

    def __init__(self, most: int, shortage: str) -> None:
        self._left, self._shortage, self._lock = most, shortage, threading.Lock()

    @contextlib.contextmanager
    def taking(self) -> Iterator[Callable[[int], None]]:
        """All that is taken through the function goes back at the end of the block."""
        taken = 0

        def take(count: int) -> None:
            nonlocal taken
            with self._lock:
                if count > self._left:
                    raise APIError(429, f"{self._shortage}; try again shortly", "rate_limit_exceeded")
                self._left, taken = self._left - count, taken + count

        try:
            yield take
        finally:
            with self._lock:
                self._left += taken


class _Deferred(Response):
    """Leaves the ASGI calls to a function. StreamingResponse would add a generator and a task group to each reply."""

    def __init__(self, respond: Callable[[Send], Awaitable[None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._respond(send)


class _Pinger:
    """Wakes a stream's writer now and then, which costs less than a time limit on each of its waits."""

    def __init__(self, job: Job) -> None:
        self._job, self.is_due = job, False
        self.timer = asyncio.get_running_loop().call_later(PING_SECONDS, self._ring)

    def _ring(self) -> None:
        self.is_due = True
        self._job.changed.set()
        self.timer = asyncio.get_running_loop().call_later(PING_SECONDS, self._ring)


class App:
    """An ASGI application. It answers 503 until `start`."""

    _model: Model
    _dispatcher: Dispatcher

    def __init__(self, settings: Settings, access: Access) -> None:
        self._name, self._access, self._created = settings.name, access, int(time.time())
        self._most_choices = min(MAX_CHOICES, settings.max_queue)
        self._queue = _Allowance(settings.max_queue, f"the queue of {settings.max_queue} replies is full")
        self._bodies = _Allowance(MAX_PENDING_BYTES, "too many large requests are under way")
        self._preparing = ThreadPoolExecutor(_PREPARING_THREADS, "tilewright-prepare")
        self._metrics, self._is_ready = Metrics(), False
        # Its telemetry would record exceptions' messages, which may quote a prompt.
        silent: Any = dict.fromkeys(("tracing", "metrics", "logs", "operation_spans", "auto_configure"), False)
        self._routes = routes = FastAPI(openapi_url=None, redirect_slashes=False, telemetry=silent)
        for path, protocol in _PROTOCOLS.items():
            routes.add_route(path, partial(self._generate, protocol), ["POST"])
        routes.add_route("/v1/messages/count_tokens", self._count_tokens, ["POST"])
        routes.add_route("/v1/models", self._models, ["GET"])
        routes.add_route("/v1/models/{name:path}", self._one_model, ["GET"])
        routes.add_route("/health", self._health, ["GET"])
        routes.add_route("/metrics", self._report, ["GET"])
        routes.add_exception_handler(HTTPException, _no_route)

    def start(self, model: Model, dispatcher: Dispatcher) -> None:
        self._model, self._dispatcher = model, dispatcher
        self._metrics.watch(model.engine)
        self._is_ready = True

    def close(self) -> None:
        self._preparing.shutdown()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        try:
            self._access.check(request.headers, needs_key=scope["path"] != "/health")
            if not self._is_ready:
                raise APIError(503, "the model is still loading", "loading")
        except APIError as error:
            await _error_response(request, error)(scope, receive, send)
        else:
            await self._routes(scope, receive, send)

    async def _health(self, request: Request) -> Response:
        return _json({"status": "ok"})

    async def _report(self, request: Request) -> Response:
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _models(self, request: Request) -> Response:
        names = model_names(self._name, self._model)
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return _json({"object": "list", "data": list(map(self._description, names)), **page})

    async def _one_model(self, request: Request) -> Response:
        name, names = request.path_params["name"], model_names(self._name, self._model)
        return _json(self._description(name)) if name in names else _error_response(request, unknown_model(name, names))

    def _description(self, name: str) -> JSON:
        """With the fields of both OpenAI's form and Anthropic's."""
        context, date = self._model.context, datetime.fromtimestamp(self._created, UTC).isoformat()
        ours = {"id": name, "object": "model", "created": self._created, "owned_by": "tilewright"}
        theirs = {"type": "model", "display_name": name, "created_at": date, "max_input_tokens": context}
        return {**ours, "max_model_len": context, **theirs}

    async def _count_tokens(self, request: Request) -> Response:
        async def respond(send: Send) -> int:
            with self._queue.taking() as take, self._bodies.taking() as take_bytes:
                take(1)
                count = await self._read(request, take_bytes, partial(count_tokens, model=self._model, name=self._name))
            await _json(count)(request.scope, request.receive, send)
            return 200

        return _Deferred(partial(self._answer, request, respond))

    async def _generate(self, protocol: type[Exchange[Any]], request: Request) -> Response:
        async def respond(send: Send) -> int:
            arrived = time.perf_counter()
            # The places are kept until the reply has been sent, which bounds the memory that slow readers hold.
            with self._queue.taking() as take, self._bodies.taking() as take_bytes:
                take(1)
                exchange = await self._read(request, take_bytes, partial(self._prepare, protocol, take))
                job = Job(exchange.generations, exchange.body.stream)
                watcher = asyncio.create_task(self._abandon_on_leaving(request, job))
                try:
                    self._dispatcher.submit(job)
                    await (_stream(exchange, job, send) if job.is_streamed else _whole(exchange, job, request, send))
                finally:
                    watcher.cancel()
                    self._dispatcher.abandon(job)
                    self._metrics.record(job, arrived)
            return job.error.status if job.error else _CLIENT_LEFT if job.unfinished else 200

        return _Deferred(partial(self._answer, request, respond))

    async def _answer(self, request: Request, respond: Callable[[Send], Awaitable[int]], send: Send) -> None:
        """No exception gets past, since uvicorn would log its message."""
        try:
            status = await respond(send)
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except Exception as error:
            response = _error_response(request, failure(error))
            status = response.status_code
            await response(request.scope, request.receive, send)
        self._metrics.requests.labels(request.scope["path"], status).inc()

    async def _abandon_on_leaving(self, request: Request, job: Job) -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._dispatcher.abandon(job)

    async def _read(self, request: Request, take: Callable[[int], None], understand: Callable[[bytes], Made]) -> Made:
        _require_size(int(request.headers.get("content-length", 0)))
        if request.headers.get("content-encoding", "identity") != "identity":
            raise APIError(415, "the body must not be compressed")
        chunks, size = [], 0
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.stream():
                    _require_size(size := size + len(chunk))
                    take(len(chunk))
                    chunks.append(chunk)
        except TimeoutError:
            raise APIError(408, f"the body did not arrive within {BODY_SECONDS:.0f} seconds") from None
        try:
            return await asyncio.get_running_loop().run_in_executor(self._preparing, understand, b"".join(chunks))
        except Exception as error:
            raise refusal(error) from None

    def _prepare(self, protocol: type[Exchange[Any]], take: Callable[[int], None], data: bytes) -> Exchange[Any]:
        exchange, tokens = protocol(data, self._model, self._name), 0
        if exchange.choices > self._most_choices:
            problem = f"n times the prompts is {exchange.choices}, and the limit is {self._most_choices}"
            raise APIError(400, problem, param="n")
        take(exchange.choices - 1)
        for generation in exchange.prepare():
            exchange.generations.append(generation)
            request = generation.request
            tokens += len(request.prompt) * (1 + (request.sampling.logprobs or 0) if request.score else 1)
            if tokens > max(MAX_PROMPT_TOKENS, self._model.context):
                what = "the prompts, times n and their scores," if request.score else "the prompts, times n,"
                raise APIError(400, f"{what} are past the limit of {MAX_PROMPT_TOKENS:,} tokens")
        return exchange


def _require_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise APIError(413, f"the body is past the limit of {MAX_BODY_BYTES // 10**6} MB", "request_too_large")


async def _whole(exchange: Exchange[Any], job: Job, request: Request, send: Send) -> None:
    while not job.is_over:
        await job.changed.wait()
        job.changed.clear()
    if job.error:
        raise job.error
    if not job.unfinished:
        response = await asyncio.to_thread(lambda: _json(exchange.whole()))
        await response(request.scope, request.receive, send)


async def _stream(exchange: Exchange[Any], job: Job, send: Send) -> None:
    """`send` waits while the client is behind, and meanwhile the job gathers what is new."""
    text, is_over = exchange.opening(), False
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    pinger = _Pinger(job)
    try:
        while not is_over:
            if text or pinger.is_due:
                body, pinger.is_due = (text or ": ping\n\n").encode(), False
                await send({"type": "http.response.body", "body": body, "more_body": True})
            await job.changed.wait()
            # Taken together, since the job goes on while another thread writes.
            news = [(index, delta, job.generations[index].completion) for index, delta in job.take().items()]
            is_over, is_whole, error = job.is_over, not job.unfinished, job.error
            write = partial(_events, exchange, news, is_whole, error)
            text = await asyncio.to_thread(write) if exchange.is_slow else write()
    except Exception as raised:
        job.error = failure(raised)
        text = exchange.error_events(job.error)
    finally:
        pinger.timer.cancel()
    await send({"type": "http.response.body", "body": text.encode(), "more_body": False})


def _events(
    exchange: Exchange[Any], news: list[tuple[int, Delta, Completion | None]], is_whole: bool, error: APIError | None
) -> str:
    text = ""
    for index, delta, completion in news:
        text += exchange.events(index, delta)
        if completion:
            text += exchange.ending(index, completion)
    return text + (exchange.error_events(error) if error else exchange.closing() if is_whole else "")


def _json(body: JSON, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(dump(body), status, headers, "application/json")


def _error_response(request: Request, error: APIError) -> Response:
    is_anthropic = request.scope["path"].startswith("/v1/messages") or "anthropic-version" in request.headers
    body = (Messages if is_anthropic else Exchange).error_body(error)
    headers = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}}.get(error.status)
    return _json(body, error.status, {"retry-after": "1"} if error.status in (429, 503) else headers)


async def _no_route(request: Request, error: Any) -> Response:
    problem = f"there is no {request.method} {request.scope['path'][:200]}"
    if error.status_code == 404:
        problem += "; base_url ends in /v1 for OpenAI's clients, and not for Anthropic's"
    return _error_response(request, APIError(error.status_code, problem))
