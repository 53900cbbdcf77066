"""`perplexity`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from tilewright.cli import loading
from tilewright.cli.console import DeviceOption, JsonOption, note_slow_device, progress_bar
from tilewright.cli.inputs import read_file

# The window of most published figures.
_USUAL_CONTEXT = 2048


def perplexity(
    file: Annotated[Path, typer.Argument(help="A text file, or - for stdin.")],
    source: loading.ModelOption = loading.DEFAULT_MODEL,
    revision: loading.RevisionOption = None,
    adapter: loading.AdapterOption = None,
    device: DeviceOption = None,
    context: Annotated[
        int | None, typer.Option(min=2, help="The tokens in a window. [default: 2048, or the model's limit if less]")
    ] = None,
    stride: Annotated[
        int | None, typer.Option(min=1, help="How many tokens the window moves by. [default: half of it]")
    ] = None,
    dtype: loading.DtypeOption = None,
    quantize: loading.QuantizeOption = None,
    cache_dtype: loading.CacheDtypeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure how well a model predicts a text."""
    from tilewright.llm.perplexity import measure_perplexity

    if not (text := read_file(file)):
        raise ValueError(f"{file}: there is no text to score")
    model = loading.load_model(
        source, revision, device, dtype, quantize, cache_dtype, context, adapter=adapter, for_chat=False
    )
    note_slow_device(device)
    with progress_bar() as bar:
        task = bar.add_task("Scoring", total=None)
        result = measure_perplexity(
            model,
            text,
            context or min(model.context, _USUAL_CONTEXT),
            stride,
            lambda done, total: bar.update(task, completed=done, total=total),
        )
    if as_json:
        print(json.dumps({**result._asdict(), "dtype": model.dtype, "device": model.device}))
    else:
        print(
            f"perplexity {result.perplexity:.4f} over {result.tokens:,} tokens, "
            f"with a context of {result.context:,} and a stride of {result.stride:,}"
        )
