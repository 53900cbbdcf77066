"""The `tilewright` command. Results go to stdout; progress, statistics and errors go to stderr."""

import io
import os
import sys
import warnings
from pathlib import Path

import typer

from tilewright.cli import fitting, language, tools
from tilewright.cli.console import note
from tilewright.errors import UnsupportedError, is_out_of_memory

app = typer.Typer(
    help="Fused GPU kernels with one interface.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (language.generate, language.chat, fitting.fit, tools.devices, tools.check, tools.bench):
    app.command()(command)

_MISTAKES = (ValueError, TypeError, IndexError, OSError, FloatingPointError, UnsupportedError)


def main() -> None:
    for name in ("stdin", "stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:
            setattr(sys, name, Path(os.devnull).open("r+"))  # noqa: SIM115 - it stands for a closed stream until exit
        elif name != "stdin" and isinstance(stream, io.TextIOWrapper):
            # A reply may hold characters that the terminal's encoding lacks.
            stream.reconfigure(errors="backslashreplace")
    warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
    sys.exit(_run())


def _run() -> int:
    try:
        return int(app(prog_name="tilewright", standalone_mode=False) or 0)
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except Exception as error:
        # Usage errors come from typer's private copy of click, so they go by shape.
        if hasattr(error, "format_message"):
            note(error.format_message() if len(sys.argv) < 2 else f"error: {error.format_message()}")
            return 2
        is_mistake = isinstance(error, _MISTAKES) or is_out_of_memory(error)
        if not is_mistake or os.environ.get("TILEWRIGHT_TRACEBACK"):
            raise
        note("error: " + next(iter(str(error).splitlines()), type(error).__name__))
        return 1
