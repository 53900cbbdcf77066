"""The table of commands."""

import importlib
from collections.abc import Sequence
from typing import Annotated

import typer

from tilewright import __version__

_MODULES = {
    "generate": "generate",
    "chat": "chat",
    "serve": "serve",
    "perplexity": "perplexity",
    "finetune": "finetune",
    "fit": "fitting",
    "devices": "tools",
    "check": "tools",
    "bench": "tools",
}


def build_app(arguments: Sequence[str] = ()) -> typer.Typer:
    """Where `arguments` start with a command, the app has only that one, since each takes time to import."""
    app = typer.Typer(
        help="Fused GPU kernels with one interface.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        callback=_options,
    )
    first = arguments[0] if arguments else None
    for name in [first] if first in _MODULES else () if first == "--version" else _MODULES:
        app.command()(getattr(importlib.import_module(f"tilewright.cli.{_MODULES[name]}"), name))
    return app


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"tilewright {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass
