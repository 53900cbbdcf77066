"""`generate`."""

import dataclasses
import json
import sys
from typing import Annotated

import typer

from tilewright.cli import loading, replies
from tilewright.cli.console import DeviceOption, JsonOption, note, note_slow_device
from tilewright.cli.inputs import read_stdin

_USUAL_TOKENS = 256


def generate(
    call: typer.Context,
    prompt: Annotated[str | None, typer.Argument(help="It follows any text that is piped in.")] = None,
    source: loading.ModelOption = loading.DEFAULT_MODEL,
    revision: loading.RevisionOption = None,
    adapter: loading.AdapterOption = None,
    draft: loading.DraftOption = None,
    device: DeviceOption = None,
    max_tokens: replies.MaxTokens = None,
    temperature: replies.Temperature = None,
    top_k: replies.TopK = None,
    top_p: replies.TopP = None,
    min_p: replies.MinP = None,
    repetition_penalty: replies.RepetitionPenalty = None,
    presence_penalty: replies.PresencePenalty = None,
    frequency_penalty: replies.FrequencyPenalty = None,
    seed: replies.Seed = None,
    stop: replies.Stop = None,
    schema: replies.Schema = None,
    think: replies.Think = None,
    system: replies.System = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt, with no chat template.")] = False,
    dtype: loading.DtypeOption = None,
    quantize: loading.QuantizeOption = None,
    cache_dtype: loading.CacheDtypeOption = None,
    context: loading.ContextOption = None,
    as_json: JsonOption = False,
) -> None:
    """Answer one prompt."""
    needs_template = system is not None or think is not None
    if raw and needs_template:
        raise ValueError(f"--{'think' if system is None else 'system'} needs the chat template, which --raw turns off")
    # A schema may come from stdin, so it is read first.
    options = replies.reply_options(call.params)
    text = _with_piped_text(None if prompt == "-" else prompt)
    model = loading.load_model(
        source, revision, device, dtype, quantize, cache_dtype, context, adapter=adapter, draft=draft, for_chat=not raw
    )
    if not raw and not model.has_chat_template and not needs_template:
        note(f"{source} has no chat template, so the prompt is continued as it is.")
        raw = True
    replier = replies.Replier(model, options, _USUAL_TOKENS)
    generation = replier.prepare(text if raw else [*replies.opening(system), {"role": "user", "content": text}])
    note_slow_device(device)
    if as_json:
        print(json.dumps({**dataclasses.asdict(replier.run(generation)), "device": model.device}))
    else:
        replier.show(generation)


def _with_piped_text(prompt: str | None) -> str:
    if sys.stdin.isatty() and prompt is None:
        raise ValueError('give a prompt, as in: tilewright generate "Why is the sky blue?"')
    piped = "" if sys.stdin.isatty() else read_stdin().removesuffix("\n")
    if not (text := "\n\n".join(filter(None, [piped, prompt]))):
        raise ValueError("the prompt is empty")
    return text
