"""Runs a command in this process, with streams that may claim to be terminals."""

import io
import sys
from unittest import mock

from tilewright import cli


class _Bytes(io.BytesIO):
    is_terminal = False

    def isatty(self):
        return self.is_terminal

    def seekable(self):
        return False


def command(*arguments, piped=b"", terminals=()):
    """The exit status, stdout and stderr. A stream that is not in `terminals` is a pipe."""
    pipes = {
        "stdin": _Bytes(piped.encode() if isinstance(piped, str) else piped),
        "stdout": _Bytes(),
        "stderr": _Bytes(),
    }
    for name in terminals:
        pipes[name].is_terminal = True
    streams = {name: io.TextIOWrapper(pipe, "utf-8", write_through=True) for name, pipe in pipes.items()}
    with mock.patch.multiple(sys, argv=["tilewright", *map(str, arguments)], **streams):
        return cli._run(), pipes["stdout"].getvalue().decode(), pipes["stderr"].getvalue().decode()
