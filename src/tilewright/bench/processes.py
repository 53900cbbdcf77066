"""Runs a contender in a process of its own."""

import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from tilewright.errors import UnsupportedError


def output_of(
    command: list[str],
    timeout: float | None = None,
    environment: Mapping[str, str] | None = None,
    resident_bytes: list[int] | None = None,
) -> bytes:
    """The command's stdout. Its memory is sampled into `resident_bytes`, if that is given."""
    with tempfile.TemporaryFile() as output:
        with succeeding(command, timeout, env=environment, stdout=output) as process:
            while resident_bytes is not None and process.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    resident_bytes.append(psutil.Process(process.pid).memory_info().rss)
                time.sleep(0.002)
        output.seek(0)
        return output.read()


@contextmanager
def succeeding(command: list[str], timeout: float | None = None, **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """After the block it waits for the command, and raises the last line that a failed one wrote."""
    with tempfile.TemporaryFile() as errors, running(command, stderr=errors, **options) as process:
        yield process
        if process.wait(timeout):
            errors.seek(0)
            cause = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise UnsupportedError(f"the command failed with status {process.returncode}: {cause}")


@contextmanager
def running(command: list[str], **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """It is killed after the block."""
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.kill()
