"""Reads the text that a command is given, from a file or a pipe, and never past a limit."""

import errno
import io
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from tilewright.cli.console import note

# Four times the text that a context of a million tokens holds.
MAX_INPUT_BYTES = 16 << 20
_SILENT_SECONDS = 3.0


def read_file(path: Path) -> str:
    """It may be a pipe, and "-" is stdin."""
    if str(path) == "-":
        return read_stdin()
    with path.open("rb") as file:
        return _read(str(path), file)


def read_stdin() -> str:
    """Waits for its end. To give up on a silent pipe would drop the text of a slow program."""
    notice = threading.Timer(_SILENT_SECONDS, note, ["Waiting for the end of stdin. If it has no text, add </dev/null"])
    notice.daemon = True
    notice.start()
    try:
        return _read("stdin", sys.stdin.buffer)
    except OSError as error:
        # nohup leaves a stdin that is open only for writing.
        if error.errno != errno.EBADF:
            raise
        return ""
    finally:
        notice.cancel()


def piped_lines() -> Iterator[str]:
    """Those of stdin, each as soon as it is whole, and without the space around it."""
    assert isinstance(sys.stdin, io.TextIOWrapper)
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    try:
        while line := sys.stdin.readline(MAX_INPUT_BYTES + 1):
            _require_size("a line of stdin", len(line))
            yield line.strip()
    except UnicodeDecodeError:
        raise ValueError("stdin is not UTF-8 text") from None


def _read(name: str, file: IO[bytes]) -> str:
    data = file.read(MAX_INPUT_BYTES + 1)
    _require_size(name, len(data))
    from tilewright.llm.loading.text_files import decode_text

    return decode_text(name, data)


def _require_size(name: str, size: int) -> None:
    if size > MAX_INPUT_BYTES:
        raise ValueError(f"{name} is past the limit of {MAX_INPUT_BYTES >> 20} MiB")
