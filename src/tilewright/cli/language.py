"""`generate` and `chat`."""

import contextlib
import json
import logging
import os
import re
import sys
import time
from typing import Annotated, Any

import typer

from tilewright.cli.console import DeviceOption, JsonOption, note, note_slow_device, progress_bar
from tilewright.errors import OutOfMemoryError
from tilewright.llm import Completion, Model, Reply, load
from tilewright.llm.text.chat_template import start_early

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CHAT_HELP = "Ctrl-C stops a reply, /reset forgets the conversation, and /exit or Ctrl-D leaves."
_MAX_STDIN_BYTES = 64 << 20
_QUIET_SECONDS = 1.0
# A terminal would obey these, and a model can be led to write them.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

_Model = Annotated[str, typer.Option("--model", help="A folder, a GGUF file, or on the hub, owner/repo[/file.gguf].")]
_Dtype = Annotated[str | None, typer.Option(help="float32, float16 or bfloat16. [default: the checkpoint's]")]
_Quantize = Annotated[str | None, typer.Option(help="Pack the weights as they load: q8_0, q4_0 or q4_k.")]
_Context = Annotated[int | None, typer.Option(min=1, help="The most tokens in prompt and reply together.")]
_MaxTokens = Annotated[int, typer.Option(min=0, help="The most tokens in a reply.")]
_Temperature = Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")]
_TopK = Annotated[int, typer.Option(min=0, help="Sample among this many tokens; 0 is all.")]
_TopP = Annotated[float, typer.Option(min=0, max=1, help="Sample among the likeliest tokens with this much mass.")]
_MinP = Annotated[float, typer.Option(min=0, max=1, help="Drop tokens this much less likely than the best.")]
_Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]
_System = Annotated[str | None, typer.Option(help="A system message.")]


def generate(
    prompt: Annotated[str | None, typer.Argument(help="Read from stdin if left out.")] = None,
    source: _Model = DEFAULT_MODEL,
    device: DeviceOption = None,
    max_tokens: _MaxTokens = 256,
    temperature: _Temperature = 0.0,
    top_k: _TopK = 0,
    top_p: _TopP = 1.0,
    min_p: _MinP = 0.0,
    seed: _Seed = None,
    stop: Annotated[list[str] | None, typer.Option(help="End the reply at this text. May be repeated.")] = None,
    system: _System = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt, with no chat template.")] = False,
    dtype: _Dtype = None,
    quantize: _Quantize = None,
    context: _Context = None,
    as_json: JsonOption = False,
) -> None:
    """Answer one prompt."""
    if raw and system is not None:
        raise ValueError("--system needs the chat template, which --raw turns off")
    text = _read_prompt() if prompt is None or prompt == "-" else prompt
    if not text:
        raise ValueError("the prompt is empty")
    if not raw:
        start_early()
    model = _load(source, device, dtype, quantize, context)
    if not raw and not model.has_chat_template and system is None:
        note(f"{source} has no chat template, so the prompt is continued as it is.")
        raw = True
    reply = model.stream(
        text if raw else [*_opening(system), {"role": "user", "content": text}],
        max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, seed=seed,
        stop=stop or (),
    )  # fmt: skip
    note_slow_device(device)
    completion = reply.finish() if as_json else _show(reply)
    if as_json:
        print(json.dumps({**vars(completion), "device": model.device}))
    else:
        note(_statistics(model, completion))


def chat(
    source: _Model = DEFAULT_MODEL,
    device: DeviceOption = None,
    max_tokens: _MaxTokens = 1024,
    temperature: _Temperature = 0.0,
    top_k: _TopK = 0,
    top_p: _TopP = 1.0,
    min_p: _MinP = 0.0,
    seed: _Seed = None,
    system: _System = None,
    dtype: _Dtype = None,
    quantize: _Quantize = None,
    context: _Context = None,
) -> None:
    """Hold a conversation, a line at a time."""
    start_early()
    model = _load(source, device, dtype, quantize, context)
    if not model.has_chat_template:
        raise ValueError(f"{source} has no chat template; use `tilewright generate --raw`")
    note_slow_device(device)
    note(_CHAT_HELP)
    messages, has_failed = _opening(system), False
    while (line := _read_line()) not in (None, "/exit"):
        if line == "/reset":
            messages = _opening(system)
        elif line == "/help":
            note(_CHAT_HELP)
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                reply = model.stream(
                    asked, max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p,
                    seed=seed,
                )  # fmt: skip
                completion = _show(reply)
            except KeyboardInterrupt:
                note("Stopped; that turn is forgotten.")
            except (ValueError, OutOfMemoryError) as error:
                note(f"error: {error}")
                has_failed = True
            else:
                messages = [*asked, {"role": "assistant", "content": completion.text}]
                note(_statistics(model, completion))
    raise typer.Exit(int(has_failed))


def _load(source: str, device: str | None, dtype: str | None, quantize: str | None, context: int | None) -> Model:
    # Its retries would bury the one line that names the cause.
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    with contextlib.closing(_LoadingBar()) as bar:
        model = load(source, device=device, dtype=dtype, quantize=quantize, context=context, progress=bar.advance)
    if quantize and model.device == "cpu":
        note("On the CPU, --quantize rounds the weights but saves no memory.")
    return model


class _LoadingBar:
    """It appears after the download's own bars, and only for a load that is long enough to need one."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._shown_from: float | None = None

    def advance(self, done: int, total: int) -> None:
        self._shown_from = self._shown_from or time.monotonic() + _QUIET_SECONDS
        if self._bar is None and time.monotonic() > self._shown_from:
            self._bar = progress_bar(in_bytes=True)
            self._bar.add_task("Loading")
            self._bar.start()
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=done, total=total)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()


def _opening(system: str | None) -> list[dict[str, Any]]:
    return [] if system is None else [{"role": "system", "content": system}]


def _read_prompt() -> str:
    if sys.stdin.isatty():
        raise ValueError('give a prompt, as in: tilewright generate "Why is the sky blue?"')
    data = sys.stdin.buffer.read(_MAX_STDIN_BYTES + 1)
    if len(data) > _MAX_STDIN_BYTES:
        raise ValueError(f"the prompt is past the limit of {_MAX_STDIN_BYTES >> 20} MiB")
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"the prompt is not UTF-8 text: byte {error.start} is invalid") from None


def _read_line() -> str | None:
    if is_typed := sys.stdin.isatty() and sys.stdout.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 - gives input() line editing and history
    try:
        return input("> " if is_typed else "").removeprefix("\ufeff").strip()
    except EOFError:
        return None


def _show(reply: Reply) -> Completion:
    try:
        for piece in reply:
            shown = _CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], piece)
            print(shown if sys.stdout.isatty() else piece, end="", flush=True)
        return reply.finish()
    finally:
        reply.close()
        print(flush=True)


def _statistics(model: Model, completion: Completion) -> str:
    is_full = completion.prompt_tokens + len(completion.tokens) >= model.context
    cut = "; the context is full" if is_full else "; cut at --max-tokens"
    cached = f" (+{completion.cached_tokens} cached)" if completion.cached_tokens else ""
    return (
        f"{model.device}: prompt {completion.prompt_tokens - completion.cached_tokens} tokens{cached} "
        f"at {completion.prefill_tokens_per_s:.1f} tok/s, "
        f"reply {len(completion.tokens)} tokens at {completion.decode_tokens_per_s:.1f} tok/s"
        f"{cut if completion.finish_reason == 'length' else ''}"
    )
