"""`finetune`."""

import json
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from tilewright.cli import loading
from tilewright.cli.console import JsonOption, note, progress_bar
from tilewright.errors import UnsupportedError


def finetune(
    data: Annotated[
        Path, typer.Argument(metavar="DATA", help="JSON Lines of messages, prompt and completion, or text.")
    ],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="A new or empty folder, for the adapter.")],
    source: loading.ModelOption = loading.DEFAULT_MODEL,
    revision: loading.RevisionOption = None,
    device: Annotated[str | None, typer.Option(help="cuda, cuda:N or cpu. [default: cuda if there is any]")] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="[default: three passes over the data, and at least 30]")
    ] = None,
    batch: Annotated[int, typer.Option(min=1, metavar="N", help="Examples in a step, over all ranks.")] = 16,
    length: Annotated[
        int | None,
        typer.Option(min=2, metavar="N", help="The most tokens in an example, and in a pack. [default: 2048]"),
    ] = None,
    rank: Annotated[int, typer.Option(min=1, max=1024, metavar="R", help="Of the LoRA.")] = 16,
    alpha: Annotated[
        float | None, typer.Option(metavar="X", help="The LoRA is scaled by alpha / rank. [default: twice the rank]")
    ] = None,
    lr: Annotated[float, typer.Option(metavar="X", help="The highest learning rate.")] = 2e-4,
    held_out: Annotated[
        float | None, typer.Option(metavar="SHARE", help="Of the examples. [default: 0.05, up to 200 examples]")
    ] = None,
    held_out_data: Annotated[Path | None, typer.Option(metavar="FILE", help="Held-out examples of your own.")] = None,
    seed: Annotated[
        int, typer.Option(min=0, max=2**32 - 1, metavar="N", help="Of the first weights and the order.")
    ] = 0,
    dtype: Annotated[str | None, typer.Option(help="bfloat16 or float32. [default: float32 on a CPU]")] = None,
    quantize: loading.QuantizeOption = None,
    save_every: Annotated[float, typer.Option(metavar="SECONDS", help="0 saves after every step.")] = 120,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the last save in the folder.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Train a LoRA adapter."""
    if find_spec("torch") is None:
        raise UnsupportedError("finetune needs torch: pip install 'tilewright[torch]'")
    from tilewright.finetune import folder, run

    loading.quieten_hub()
    settings = run.Settings(steps, batch, length, rank, alpha, lr, held_out, seed, dtype, quantize)
    bar = progress_bar(with_time=True)
    bar.disable |= os.environ.get("RANK", "0") != "0"
    with bar:
        stages: dict[str, int] = {}

        def show(doing: str, done: int, total: int) -> None:
            # Each stage has its own pace, from which the bar tells the time that is left.
            if (stage := doing.partition(",")[0]) not in stages:
                for task in bar.task_ids:
                    bar.remove_task(task)
                stages[stage] = 1 << 20 if stage == "Loading" else 1
                bar.add_task(doing, completed=done // stages[stage], total=total // stages[stage])
            unit = stages[stage]
            bar.update(bar.task_ids[0], description=doing, completed=done // unit, total=total // unit)

        try:
            job = run.Job(data, held_out_data, out, source, revision, device, resume, save_every, show, note)
            result = run.finetune(job, settings)
        except KeyboardInterrupt:
            if (out / folder.STATE_FILE).exists():
                note("Stopped. The same command with --resume goes on from the last save.")
            raise
    if result is None:
        return
    if as_json:
        print(json.dumps(result))
        return
    line = f"loss {result['first_loss']:.4f} to {result['loss']:.4f}"
    if result["held_out"]:
        line += f"; held out, {result['first_held_out_loss']:.4f} to {result['held_out_loss']:.4f}"
    print(line)
    note(f"{result['device']}: {result['tokens']:,} tokens in {result['seconds']:.1f} s; wrote {out}")
