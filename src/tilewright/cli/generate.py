"""`generate`."""

import dataclasses
import json
import sys
from typing import Annotated

import typer

from tilewright.cli import replies
from tilewright.cli.console import JsonOption, note, note_slow_device
from tilewright.cli.inputs import read_stdin

_USUAL_TOKENS = 256


@replies.with_flags
def generate(
    flags: replies.Flags,
    prompt: Annotated[str | None, typer.Argument(help="It follows any text that is piped in.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt, with no chat template.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Answer one prompt."""
    system = flags.system
    needs_template = system is not None or flags.think is not None
    if raw and needs_template:
        raise ValueError(f"--{'think' if system is None else 'system'} needs the chat template, which --raw turns off")
    # A schema may come from stdin, so it is read first.
    options = flags.options()
    text = _with_piped_text(None if prompt == "-" else prompt)
    model = flags.load_model(for_chat=not raw)
    if not raw and not model.has_chat_template and not needs_template:
        note(f"{flags.source} has no chat template, so the prompt is continued as it is.")
        raw = True
    replier = replies.Replier(model, options, _USUAL_TOKENS)
    generation = replier.prepare(text if raw else [*replies.opening(system), {"role": "user", "content": text}])
    note_slow_device(flags.device)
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
