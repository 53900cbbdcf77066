"""What the commands share: their options, and how they speak to the user."""

import os
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from tilewright.cli import note
from tilewright.runtime.registry import get_device

if TYPE_CHECKING:
    import rich.progress

__all__ = ["DeviceOption", "JsonOption", "note", "note_slow_device", "progress_bar"]

DeviceOption = Annotated[
    str | None, typer.Option("--device", help="A name from `tilewright devices`. [default: the best one]")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def note_slow_device(asked: str | None) -> None:
    if asked is None and not os.environ.get("TILEWRIGHT_DEVICE") and not get_device().info.is_gpu:
        note("No GPU was found, so this runs on the CPU.")


def progress_bar(*, in_bytes: bool = False, with_time: bool = False) -> "rich.progress.Progress":
    """A bar on stderr that leaves no trace, and stays away from logs and pipes."""
    import rich.console
    import rich.progress

    return rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.DownloadColumn() if in_bytes else rich.progress.MofNCompleteColumn(),
        *[rich.progress.TimeRemainingColumn()] * with_time,
        console=rich.console.Console(stderr=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        disable=not sys.stderr.isatty(),
    )
