"""What `generate` and `chat` share: their flags, and how a reply is run and shown."""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from tilewright.cli import harmless, loading
from tilewright.cli.console import DeviceOption, note
from tilewright.cli.inputs import read_file

if TYPE_CHECKING:
    from tilewright.llm import Completion, Model
    from tilewright.llm.text.completion import Delta
    from tilewright.llm.text.generation import Generation

_AS_GIVEN = (
    "max_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty",
    "frequency_penalty", "seed", "stop",
)  # fmt: skip
_SEQUENCE_STARTS = re.compile(r"[\x1b\x80-\x9f]")


def _sampling(text: str, **limits: Any) -> Any:
    return typer.Option(help=f"{text} [default: the checkpoint's]", **limits)


@dataclass(frozen=True)
class Flags:
    source: loading.ModelOption = loading.DEFAULT_MODEL
    revision: loading.RevisionOption = None
    adapter: loading.AdapterOption = None
    draft: loading.DraftOption = None
    device: DeviceOption = None
    max_tokens: Annotated[
        int | None,
        typer.Option(
            min=0,
            help="The most tokens in a reply. [default: the checkpoint's, or else 256 in generate and 1024 in chat, "
            "not counting reasoning]",
        ),
    ] = None
    temperature: Annotated[float | None, _sampling("0 always takes the likeliest token.", min=0)] = None
    top_k: Annotated[int | None, _sampling("Sample among this many tokens; 0 is all.", min=0)] = None
    top_p: Annotated[
        float | None, _sampling("Sample among the likeliest tokens with this much mass.", min=0, max=1)
    ] = None
    min_p: Annotated[float | None, _sampling("Drop tokens this much less likely than the best.", min=0, max=1)] = None
    repetition_penalty: Annotated[
        float | None, _sampling("Above 1, the tokens of prompt and reply are less likely again.")
    ] = None
    presence_penalty: Annotated[float | None, _sampling("Taken from the logit of each token that the reply has.")] = (
        None
    )
    frequency_penalty: Annotated[float | None, _sampling("The same, once for each time that it has the token.")] = None
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None
    stop: Annotated[list[str] | None, typer.Option(help="End the reply at this text. May be repeated.")] = None
    schema: Annotated[Path | None, typer.Option(metavar="FILE", help="A JSON Schema that the answer must match.")] = (
        None
    )
    think: Annotated[
        bool | None, typer.Option("--think/--no-think", help="Turn reasoning on or off. [default: the chat template's]")
    ] = None
    system: Annotated[str | None, typer.Option(help="A system message.")] = None
    dtype: loading.DtypeOption = None
    quantize: loading.QuantizeOption = None
    cache_dtype: loading.CacheDtypeOption = None
    context: loading.ContextOption = None

    def options(self) -> dict[str, Any]:
        """Those of `Model.prepare`. One that was not given is left to the checkpoint."""
        from tilewright.llm.loading.text_files import parse_json
        from tilewright.llm.text.messages import thinking_variables

        options = {name: value for name in _AS_GIVEN if (value := getattr(self, name)) not in (None, [])}
        if self.schema is not None:
            options["schema"] = parse_json(self.schema, read_file(self.schema))
        if self.think is not None:
            options["chat_template_kwargs"] = thinking_variables(self.think)
        return options

    def load_model(self, *, for_chat: bool = True) -> "Model":
        return loading.load_model(
            self.source, self.revision, self.device, self.dtype, self.quantize, self.cache_dtype, self.context,
            adapter=self.adapter, draft=self.draft, for_chat=for_chat,
        )  # fmt: skip


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """typer reads a command's flags from its signature, so there the fields of `Flags` replace the first parameter."""
    shared, (_, *own) = inspect.signature(Flags).parameters, inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def run(**given: Any) -> None:
        command(Flags(**{name: given.pop(name) for name in shared}), **given)

    vars(run)["__signature__"] = inspect.Signature([*shared.values(), *own])
    return run


def opening(system: str | None) -> list[dict[str, Any]]:
    return [] if system is None else [{"role": "system", "content": system}]


class Replier:
    """Runs each reply with the same options. `usual_tokens` limits an answer where nothing else does."""

    def __init__(self, model: "Model", options: Mapping[str, Any], usual_tokens: int) -> None:
        self.model = model
        self.max_tokens: int = options.get("max_tokens", model.defaults.get("max_tokens", usual_tokens))
        self._options = {**options, "max_tokens": self.max_tokens}
        self._counts_reasoning = "max_tokens" in options or "max_tokens" in model.defaults
        if "chat_template_kwargs" in options and not self._has_thinking_switch():
            note("This model's chat template has no switch for reasoning, so --think and --no-think do nothing.")

    def count_tokens(self, messages: list[dict[str, Any]]) -> int:
        return len(self.model.chat_tokens(messages, chat_template_kwargs=self._options.get("chat_template_kwargs")))

    def prepare(self, prompt: str | list[dict[str, Any]]) -> "Generation":
        return self.model.prepare(prompt, **self._options)

    def run(self, generation: "Generation", on_delta: Callable[["Delta"], object] = lambda _: None) -> "Completion":
        request = generation.request
        with closing(self.model.deltas(generation)) as deltas:
            for delta in deltas:
                # Otherwise most models that reason would be cut off before they answer.
                if delta.reasoning and not self._counts_reasoning:
                    room = self.model.context - len(request.prompt)
                    request.max_tokens = min(generation.reasoning_end + self.max_tokens, room)
                on_delta(delta)
        return cast("Completion", generation.completion)

    def show(self, generation: "Generation") -> "Completion":
        """The answer goes to stdout, and reasoning and statistics to stderr."""
        display = _Display()
        try:
            completion = self.run(generation, display.add)
        finally:
            display.end()
        note(self._statistics(completion))
        return completion

    def _has_thinking_switch(self) -> bool:
        from tilewright.llm.text.messages import thinking_variables

        question = [{"role": "user", "content": "?"}]
        on, off = (
            self.model.chat_tokens(question, chat_template_kwargs=thinking_variables(value)) for value in (True, False)
        )
        return on != off

    def _statistics(self, completion: "Completion") -> str:
        is_full = completion.prompt_tokens + len(completion.tokens) >= self.model.context
        cut = "; the context is full" if is_full else "; cut at --max-tokens"
        cached = f" (+{completion.cached_tokens} cached)" if completion.cached_tokens else ""
        drafted, accepted = completion.drafted_tokens, completion.accepted_tokens
        guesses = f" ({accepted} of {drafted} guesses right)" if drafted else ""
        return (
            f"{self.model.device}: prompt {completion.prompt_tokens - completion.cached_tokens} tokens{cached} "
            f"at {completion.prefill_tokens_per_s:.1f} tok/s, "
            f"reply {len(completion.tokens)} tokens at {completion.decode_tokens_per_s:.1f} tok/s{guesses}"
            f"{cut if completion.finish_reason == 'length' else ''}"
        )


class _Display:
    def __init__(self) -> None:
        self._is_reasoning = False

    def add(self, delta: "Delta") -> None:
        if delta.reasoning:
            self._write_reasoning(("" if self._is_reasoning else "Thinking: ") + delta.reasoning)
            self._is_reasoning = True
        if delta.text:
            self._end_reasoning()
            print(_for_stdout(delta.text), end="", flush=True)

    def end(self) -> None:
        self._end_reasoning()
        print(flush=True)

    def _end_reasoning(self) -> None:
        if self._is_reasoning:
            note("\n")
        self._is_reasoning = False

    def _write_reasoning(self, text: str) -> None:
        # Away from a terminal, echo takes the style out again.
        typer.echo(typer.style(harmless(text), dim=True), nl=False, err=True)


def _for_stdout(text: str) -> str:
    """A file or a script gets the exact text. A pipe that a person has set up may well end at their terminal."""
    if sys.stdout.isatty():
        return harmless(text)
    is_watched = sys.stderr.isatty() and not sys.stdout.seekable()
    return _SEQUENCE_STARTS.sub(lambda found: harmless(found[0]), text) if is_watched else text
