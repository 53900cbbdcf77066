"""The `tilewright` command. Results go to stdout; progress, statistics and errors go to stderr."""

import gc
import io
import os
import re
import sys
import warnings

from tilewright.errors import UnsupportedError, is_out_of_memory

_MISTAKES = (ValueError, TypeError, IndexError, OSError, FloatingPointError, UnsupportedError)
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def main() -> None:
    for name in ("stdin", "stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: PTH123, SIM115 - it stands for a closed stream until exit
        elif name != "stdin" and isinstance(stream, io.TextIOWrapper):
            # A reply may hold characters that the locale's encoding lacks. A file or a pipe loses none.
            is_data = name == "stdout" and not stream.isatty()
            stream.reconfigure(encoding="utf-8" if is_data else None, errors="backslashreplace")
    warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
    # Imports make a million objects that stay, and by default every 700 start a search for cycles.
    gc.set_threshold(100_000)
    sys.exit(_run())


def _run() -> int:
    try:
        return _run_command()
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        # Usage errors come from typer's private copy of click, so they go by shape.
        if hasattr(error, "format_message"):
            note(error.format_message() if len(sys.argv) < 2 else f"error: {error.format_message()}")
            return 2
        if _was_interrupted(error):
            return 130
        is_mistake = isinstance(error, _MISTAKES) or is_out_of_memory(error)
        if not is_mistake or os.environ.get("TILEWRIGHT_TRACEBACK"):
            raise
        note("error: " + next(iter(str(error).splitlines()), type(error).__name__))
        return 1


def _run_command() -> int:
    # Imported here, where Ctrl-C is handled.
    import typer

    from tilewright.cli.commands import build_app

    try:
        return int(build_app(sys.argv[1:])(prog_name="tilewright", standalone_mode=False) or 0)
    except typer.Abort:
        return 130


def _was_interrupted(error: BaseException | None) -> bool:
    """A compiled module that is interrupted as it loads raises ImportError, or anything else."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or _was_interrupted(error.__context__))


def note(text: str) -> None:
    print(harmless(text), file=sys.stderr, flush=True)


def harmless(text: str) -> str:
    """Spells out what a terminal would obey. A model can be led to write it, and a checkpoint's files may hold it."""
    return _CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], text)
