"""`fit`."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from tilewright.cli.console import DeviceOption, JsonOption, note, note_slow_device, progress_bar
from tilewright.fields import fitting
from tilewright.fields.config import parse_config, read_config


def fit(
    source: Annotated[Path, typer.Argument(metavar="INPUT", help="An image, or a mesh: OBJ, PLY, STL, GLB or OFF.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the picture or mesh, in the format of the extension. [default: none]"),
    ] = None,
    field: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the field, for tw.Field.load.")] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, max=10**9, metavar="N", help="[default: 1000; 500 with no GPU]")
    ] = None,
    batch: Annotated[
        int | None,
        typer.Option(min=1, max=fitting.MAX_BATCH, metavar="N", help="Samples a step. [default: small with no GPU]"),
    ] = None,
    config: Annotated[
        str | None,
        typer.Option(metavar="JSON", help="tiny-cuda-nn's JSON, or its file. A section left out keeps fit's own."),
    ] = None,
    resolution: Annotated[
        int | None,
        typer.Option(min=8, max=512, metavar="N", help="Cells across the new mesh. [default: 256; 96 with no GPU]"),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="Of the first weights and the samples.")] = 0,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Fit a neural field to an image or a mesh."""
    sections = None if config is None else _sections(config, {"--out": out, "--field": field})
    with progress_bar() as bar:
        task, is_training = bar.add_task("", total=None), False

        def show(doing: str, done: int, total: int | None) -> None:
            nonlocal is_training
            # Not sooner, so that a mistake gets its one line alone.
            if not is_training and doing.startswith("Training"):
                is_training = True
                note_slow_device(device)
                if out is None and field is None and not as_json:
                    note("Nothing will be written: --out keeps the result, and --field the field.")
            bar.update(task, description=doing, completed=done, total=total)

        try:
            result = fitting.fit(
                source, out=out, field_path=field, steps=steps, batch=batch, config=sections, resolution=resolution,
                seed=seed, device=device, progress=show,
            )  # fmt: skip
        except KeyboardInterrupt:
            note("Stopped; earlier outputs are whole.")
            raise
    if as_json:
        print(json.dumps(result))
        return
    print(f"PSNR {result['psnr']:.2f} dB" if "psnr" in result else f"IoU {result['iou']:.4f}")
    written = " and ".join(str(path) for path in (out, field) if path is not None)
    speed = f"{result['device']}: {result['steps']:,} steps of {result['batch']:,} samples in {result['seconds']:.1f} s"
    note(f"{speed}; wrote {written}" if written else speed)


def _sections(config: str, outputs: dict[str, Path | None]) -> dict[str, Any]:
    if "{" not in config or os.path.isfile(config):  # noqa: PTH113 - Path raises for a name that is too long
        fitting.require_outputs(Path(config), outputs, "--config")
        return read_config(Path(config))
    try:
        return parse_config(config)
    except ValueError as error:
        raise ValueError(f"--config: {error}") from None
