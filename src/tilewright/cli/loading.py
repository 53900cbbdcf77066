"""The options that name a language model, and its loading, for every command that runs one."""

import contextlib
import logging
import os
import time
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tilewright.cli.console import progress_bar

if TYPE_CHECKING:
    from tilewright.llm import Model

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_QUIET_SECONDS = 1.0

ModelOption = Annotated[
    str, typer.Option("--model", "-m", help="A folder, a GGUF file, or on the hub, owner/repo[:Q4_K_M] or a URL.")
]
RevisionOption = Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub. [default: main]")]
AdapterOption = Annotated[str | None, typer.Option(help="A PEFT LoRA to apply: a folder, or a name on the hub.")]
DraftOption = Annotated[
    str | None, typer.Option(help="Guess tokens ahead, for speed: a smaller model of the same family, or lookup.")
]
DtypeOption = Annotated[str | None, typer.Option(help="float32, float16 or bfloat16. [default: the checkpoint's]")]
QuantizeOption = Annotated[str | None, typer.Option(help="Pack the weights as they load: q8_0, q4_0 or q4_k.")]
CacheDtypeOption = Annotated[str | None, typer.Option(help="fp8 holds the KV cache in 8 bits. [default: as --dtype]")]
ContextOption = Annotated[int | None, typer.Option(min=1, help="The most tokens in prompt and reply together.")]


def load_model(
    source: str,
    revision: str | None,
    device: str | None,
    dtype: str | None,
    quantize: str | None,
    cache_dtype: str | None,
    context: int | None,
    *,
    adapter: str | None = None,
    draft: str | None = None,
    for_chat: bool = True,
) -> "Model":
    from tilewright.llm import load
    from tilewright.llm.text.chat_template import start_early

    if for_chat:
        start_early()
    quieten_hub()
    with contextlib.closing(_LoadingBars()) as bars:
        return load(
            source, device=device, dtype=dtype, quantize=quantize, cache_dtype=cache_dtype, context=context,
            revision=revision, adapter=adapter, draft=draft,
            progress=partial(bars.advance, "Loading"), compile_progress=partial(bars.advance, "Compiling kernels"),
        )  # fmt: skip


def quieten_hub() -> None:
    """Its retries would bury the one line that names the cause."""
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)


class _LoadingBars:
    """They appear after the download's own, one at a time, and only for a load that is long enough to need them."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._stage: str | None = None
        self._shown_from: float | None = None

    def advance(self, stage: str, done: int, total: int) -> None:
        self._shown_from = self._shown_from or time.monotonic() + _QUIET_SECONDS
        if stage != self._stage and time.monotonic() > self._shown_from:
            self.close()
            self._bar, self._stage = progress_bar(in_bytes=stage == "Loading"), stage
            self._bar.add_task(stage)
            self._bar.start()
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=done, total=total)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
