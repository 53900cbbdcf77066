"""The socket, and the two threads: uvicorn's event loop has its own, and the caller's steps the engine."""

import asyncio
import contextlib
import socket
import sys
import threading
from typing import Self

import uvicorn

from tilewright.errors import UnsupportedError
from tilewright.llm import Model
from tilewright.server.access import Access, Settings
from tilewright.server.app import App
from tilewright.server.dispatch import Dispatcher

# Longer than clients keep an idle connection, so that none sends a request into one that is closing.
_KEEP_ALIVE_SECONDS = 120
_STALLED_SECONDS = 60
# The engine gives up the GIL at each launch, and by default would wait 5 ms to get it back.
_SWITCH_SECONDS = 0.0002


class Server:
    """It listens from when it is made, and answers within a `with` block: with 503 until `run`."""

    def __init__(self, settings: Settings) -> None:
        try:
            family, kind, protocol, _, address = socket.getaddrinfo(
                settings.host, settings.port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP
            )[0]
            self._app = App(settings, Access(settings, str(address[0])))
            self._socket = _listening(socket.socket(family, kind, protocol), address)
        except OSError as error:
            where = f"{settings.host}, port {settings.port}"
            raise OSError(f"cannot listen on {where}: {error.strerror}; see --host and --port") from None
        self.port: int = self._socket.getsockname()[1]
        self.url = (
            f"http://[{settings.host}]:{self.port}" if ":" in settings.host else f"http://{settings.host}:{self.port}"
        )
        # h11 bounds a request's headers, which httptools does not. asyncio's loop gives up the GIL at each write.
        config = uvicorn.Config(
            self._app, http="h11", ws="none", lifespan="off", interface="asgi3", log_config=None, access_log=False,
            proxy_headers=False, server_header=False, timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )  # fmt: skip
        self._http, self._loop = uvicorn.Server(config), asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._answer, name="tilewright-http", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._http.should_exit = self._http.force_exit = True
        # After a failure, a client that has stalled may keep it waiting.
        self._thread.join(timeout=5)
        self._app.close()

    def run(self, model: Model) -> None:
        """Serve `model` from this thread, until `stop` has been called and the last reply has been sent."""
        dispatcher, interval = Dispatcher(model.engine, self._loop), sys.getswitchinterval()
        self._app.start(model, dispatcher)
        sys.setswitchinterval(_SWITCH_SECONDS)
        try:
            dispatcher.step_until(lambda: not self._thread.is_alive())
        finally:
            sys.setswitchinterval(interval)
        if not self._http.should_exit:
            raise RuntimeError("the HTTP server's thread has failed")

    def stop(self) -> None:
        """Take no more requests. For any thread, or a signal handler."""
        self._http.should_exit = True

    def _answer(self) -> None:
        with self._socket, asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._http.serve([self._socket]))


def warm_up(model: Model, cache_tokens: int | None = None) -> None:
    """Do now what would keep a first request waiting: allocate, compile, and start the template and the grammar."""
    # Raises if the checkpoint has a setting for which every request would be refused.
    ends = model.prepare([0]).request.stop_tokens
    model.engine.reserve(cache_tokens)
    model.engine.warm_up()
    # A model that takes no chats or no schemas still serves the rest, and tells a request that needs them why not.
    with contextlib.suppress(ValueError, IndexError, UnsupportedError):
        # Text that spells a special token needs a tokenizer of its own.
        text = "Hi" + "".join(model.token_bytes(token).decode(errors="replace") for token in ends)
        model.prepare([{"role": "user", "content": text}], schema={"type": "object"})


def _listening(listener: socket.socket, address: tuple[object, ...]) -> socket.socket:
    try:
        # On Windows, this would let two servers share a port.
        if sys.platform != "win32":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        # Connections inherit it: Linux drops one whose client has taken nothing for this long.
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALLED_SECONDS * 1000)
        listener.bind(address)
        listener.listen()
    except OSError:
        listener.close()
        raise
    return listener
