"""The table of commands."""

import importlib
from collections.abc import Sequence

import typer

_MODULES = {
    "generate": "language",
    "chat": "language",
    "serve": "serve",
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
        # Without one, typer would take a lone command for the whole program.
        callback=lambda: None,
    )
    for name in arguments[:1] if arguments and arguments[0] in _MODULES else _MODULES:
        app.command()(getattr(importlib.import_module(f"tilewright.cli.{_MODULES[name]}"), name))
    return app
