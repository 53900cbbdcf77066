"""`serve`."""

import contextlib
import gc
import signal
from collections.abc import Callable
from typing import Annotated

import typer

from tilewright.cli import loading
from tilewright.cli.console import DeviceOption, note, note_slow_device
from tilewright.spec import format_bytes

_SIGNALS = signal.SIGINT, signal.SIGTERM
_OPEN_FILES = 10240


def serve(
    source: loading.ModelOption = loading.DEFAULT_MODEL,
    revision: loading.RevisionOption = None,
    adapter: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=PATH", help="A PEFT LoRA, for requests whose model is NAME. May be repeated."),
    ] = None,
    draft: loading.DraftOption = None,
    device: DeviceOption = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="TILEWRIGHT_API_KEY", help="The key that clients must give.")
    ] = None,
    no_api_key: Annotated[bool, typer.Option("--no-api-key", help="Let other machines in with no key.")] = False,
    allow_host: Annotated[
        list[str] | None, typer.Option(help="Another name that clients know this server by. May be repeated.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="The model's name in replies. [default: --model]")] = None,
    context: loading.ContextOption = None,
    cache_tokens: Annotated[
        int | None, typer.Option(min=1, help="The size of the KV cache. [default: grows with the load]")
    ] = None,
    max_queue: Annotated[int, typer.Option(min=1, help="The most replies that run or wait at once.")] = 1024,
    dtype: loading.DtypeOption = None,
    quantize: loading.QuantizeOption = None,
    cache_dtype: loading.CacheDtypeOption = None,
) -> None:
    """Answer OpenAI's and Anthropic's clients over HTTP."""
    from tilewright.server import Server, Settings, warm_up

    adapters = _named(adapter or [], name or source)
    _allow_connections()
    with Server(Settings(name or source, host, port, api_key, no_api_key, allow_host or (), max_queue)) as server:
        note(f"Listening on {server.url}, and loading {source}")
        model = loading.load_model(source, revision, device, dtype, quantize, cache_dtype, context, draft=draft)
        for own_name, path in adapters.items():
            model.load_adapter(path, own_name)
        note_slow_device(device)
        warm_up(model, cache_tokens)
        # A search for cycles among all that was imported and loaded would halt every stream.
        gc.freeze()
        _stop_on_signal(server.stop)
        cache = format_bytes(model.engine.statistics.cache_bytes)
        note(f"Ready on {server.url}/v1: {model.device}, a context of {model.context:,} tokens, a KV cache of {cache}")
        server.run(model)


def _named(flags: list[str], served: str) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for flag in flags:
        name, _, path = flag.partition("=")
        if not (name and path):
            raise ValueError(f"--adapter takes NAME=PATH, where requests give NAME as their model; got {flag!r}")
        if name in (served, *adapters):
            raise ValueError(f"--adapter: two models would have the name {name!r}")
        adapters[name] = path
    return adapters


def _allow_connections() -> None:
    """Each is an open file, of which a shell allows 256 or 1,024 by default. Windows has no such limit."""
    with contextlib.suppress(ImportError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < _OPEN_FILES:
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, _OPEN_FILES) if hard >= 0 else _OPEN_FILES, hard))


def _stop_on_signal(stop: Callable[[], None]) -> None:
    def handle(*_: object) -> None:
        for each in _SIGNALS:
            signal.signal(each, signal.SIG_DFL)
        stop()
        note("Finishing the replies that are under way. A second signal ends them.")

    for each in _SIGNALS:
        signal.signal(each, handle)
