"""The model that `tw.load` returns."""

import os
import reprlib
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, Literal, Unpack, cast

import numpy as np

from tilewright.errors import ContextLengthError, UnsupportedError
from tilewright.llm.engine.engine import Engine
from tilewright.llm.engine.request import Request
from tilewright.llm.models.adapters import NO_ADAPTER, Updates
from tilewright.llm.models.config import Config
from tilewright.llm.models.layers import Decoder
from tilewright.llm.text.completion import Completion, Delta
from tilewright.llm.text.defaults import with_defaults
from tilewright.llm.text.generation import Generation
from tilewright.llm.text.messages import Messages
from tilewright.llm.text.options import Options, checked
from tilewright.llm.text.preparation import Preparer
from tilewright.llm.text.prompts import Prompt, PromptReader, as_list
from tilewright.llm.text.tokenizer import Tokenizer
from tilewright.ops._common.operands import require_count
from tilewright.runtime.arrays import to_numpy
from tilewright.spec import Tensor


class Reply(Iterator[str]):
    """The pieces of a reply's text. After the last, `completion` is set; before it, that is None."""

    def __init__(self, pieces: Generator[str, None, Completion]) -> None:
        self._pieces = pieces
        self.completion: Completion | None = None

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            self.completion = self.completion or end.value
            raise

    def finish(self) -> Completion:
        """Generate the rest."""
        for _ in self:
            pass
        if self.completion is None:
            raise ValueError("this reply was closed or interrupted before its end")
        return self.completion

    def close(self) -> None:
        """Stop generating."""
        self._pieces.close()


class Model:
    """A prompt is raw text, token ids, or chat messages such as `[{"role": "user", "content": "Hi"}]`."""

    def __init__(
        self,
        decoder: Decoder,
        config: Config,
        tokenizer: Tokenizer,
        eos_tokens: Collection[int],
        device: str,
        context: int,
        weight_bytes: int,
        defaults: Mapping[str, Any] | None = None,
        cache_dtype: str | None = None,
        open_adapter: Callable[[str | os.PathLike[str]], Callable[[], Updates]] | None = None,
    ) -> None:
        self._config, self._open_adapter = config, open_adapter
        self._decoder, self._tokenizer, self._eos_tokens = decoder, tokenizer, eos_tokens
        self.engine = Engine(decoder, context, weight_bytes, cache_dtype or decoder.dtype)
        self.device = device
        self.context = context
        self.weight_bytes = weight_bytes
        self.dtype = decoder.dtype
        self.vocab_size: int = decoder.embedding.shape[0]
        self.has_chat_template = tokenizer.template is not None
        # The checkpoint's settings for generation, which a call's own options override.
        self.defaults = dict(defaults or {})
        # The one that a call gets if it names none.
        self.default_adapter: str | None = None
        self._preparer = Preparer(decoder, tokenizer, context)
        self._prompts = PromptReader(tokenizer, self.vocab_size)

    @property
    def adapters(self) -> tuple[str, ...]:
        """The names of those that are loaded."""
        return self.engine.adapter_names

    def load_adapter(self, source: str | os.PathLike[str], name: str) -> None:
        """Load a PEFT LoRA, from a folder or the hub, for the calls that have `adapter=name`."""
        if not isinstance(name, str) or not name:
            raise TypeError(f"load_adapter: the name must be text that is not empty, got {reprlib.repr(name)}")
        if self._open_adapter is None:
            raise UnsupportedError("load_adapter: this model did not come from a checkpoint")
        self.engine.add_adapter(name, self._open_adapter(source))

    def tokenize(self, text: str) -> list[int]:
        """Adds a BOS token if the tokenizer does."""
        if not isinstance(text, str):
            raise TypeError(f"tokenize takes text, got {type(text).__name__}")
        return self._tokenizer.encode(text)

    def detokenize(self, tokens: Iterable[int]) -> str:
        """Leaves out special tokens."""
        return self._tokenizer.decode(self._prompts.checked(as_list(tokens)))

    def token_bytes(self, token: int) -> bytes:
        """What a token stands for, which may be part of a character. A special token gives its name."""
        return self._tokenizer.token_bytes(self._prompts.checked([token])[0])

    def chat_tokens(
        self,
        messages: Messages,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The prompt that `generate` would use. Only one that is far past the context raises."""
        return self._preparer.chat_tokens(messages, tools, chat_template_kwargs)

    def logits(self, tokens: Iterable[int], *, adapter: str | Literal[False] | None = None) -> np.ndarray:
        """The float32 scores of each token's successor, `(len(tokens), vocab)`."""
        ids, number = self._prompts.fitted(as_list(tokens), self.context), self._adapter_number(adapter)
        result = np.empty((len(ids), self._decoder.head.shape[0]), np.float32)

        def keep(start: int, logits: Tensor) -> None:
            result[start : start + logits.shape[0]] = to_numpy(logits)

        if ids:
            self.run(Request(ids, 0, score=keep, adapter=number))
        return result

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        """Continue `prompt` until an EOS token, a `stop` string, `max_tokens` or the end of the context."""
        return self.stream(prompt, **options).finish()

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Reply:
        """As `generate`, but an iterator over the text as it comes. Bad arguments raise now, not at the first piece."""
        generation = self.prepare(prompt, **options)
        return Reply(self._pieces(generation))

    def generate_batch(
        self, prompts: Iterable[Prompt], *, batch_size: int = 32, **options: Unpack[Options]
    ) -> list[Completion]:
        """What `generate` gives each prompt, with up to `batch_size` decoded at a time. All are checked first."""
        if isinstance(prompts, str):
            raise TypeError("generate_batch takes a list of prompts, got one string")
        require_count("generate_batch", "batch_size", batch_size, least=1)
        # Once for all the prompts, since `stop` may be an iterator.
        options, generations = checked(options, self.vocab_size), []
        for index, prompt in enumerate(prompts):
            try:
                generations.append(self.prepare(prompt, **options))
            except ContextLengthError as error:
                error.prefix = f"prompt {index}: "
                raise
            except (ValueError, TypeError, IndexError) as error:
                kind = next(kind for kind in (ValueError, TypeError, IndexError) if isinstance(error, kind))
                raise kind(f"prompt {index}: {error}") from None
        self._run_batch(generations, batch_size)
        return [generation.completion for generation in generations if generation.completion]

    def prepare(self, prompt: Prompt, **options: Unpack[Options]) -> Generation:
        """Checks and tokenises, in any thread. Its request is for the caller to add to `engine`."""
        return next(self.prepare_samples([prompt], 1, **options))

    def prepare_samples(
        self, prompts: Iterable[Prompt], count: int, **options: Unpack[Options]
    ) -> Iterator[Generation]:
        """`count` for each prompt, whose seeds count up from `seed`. What they share is worked out only once."""
        merged = with_defaults(options, self.defaults, self.vocab_size)
        adapter = self._adapter_number(merged.get("adapter"))
        for prompt in prompts:
            yield from self._preparer.prepare(prompt, count, merged, self._eos_tokens, self.defaults, adapter)

    def run(self, request: Request) -> None:
        """Runs a request to its end, and raises its error."""
        self.engine.add(request)
        try:
            self.engine.run_until(lambda: request.finish_reason)
        finally:
            self.engine.abort(request)
        if request.error:
            raise request.error

    def deltas(self, generation: Generation) -> Generator[Delta, None, None]:
        """Runs a generation, and gives what is new each time. Closing this aborts it."""
        self.engine.add(generation.request)
        try:
            while generation.completion is None:
                self.engine.run_until(lambda: generation.has_news)
                delta = generation.poll()
                if generation.completion:
                    self.engine.abort(generation.request)
                yield delta
        finally:
            self.engine.abort(generation.request)

    def __repr__(self) -> str:
        layers = len(self._decoder.layers)
        return f"Model(layers={layers}, dtype={self.dtype!r}, device={self.device!r}, context={self.context})"

    def _adapter_number(self, adapter: object) -> int:
        name = self.default_adapter if adapter is None else adapter
        if name is None or name is False:
            return NO_ADAPTER
        if not isinstance(name, str):
            raise TypeError(f"adapter must be a name, or False for the base model, got {reprlib.repr(name)}")
        if name not in self.adapters:
            loaded = ", ".join(map(repr, self.adapters)) or "none"
            raise ValueError(f"no adapter is named {reprlib.repr(name)}; load_adapter has loaded {loaded}")
        return self.adapters.index(name)

    def _pieces(self, generation: Generation) -> Generator[str, None, Completion]:
        with closing(self.deltas(generation)) as deltas:
            yield from (delta.text for delta in deltas if delta.text)
        return cast(Completion, generation.completion)

    def _run_batch(self, generations: list[Generation], batch_size: int) -> None:
        waiting, running = deque(generations), list[Generation]()
        try:
            while waiting or running:
                while waiting and len(running) < batch_size:
                    running.append(waiting.popleft())
                    self.engine.add(running[-1].request)
                self.engine.run_until(lambda: next(_due(running), None))
                for generation in _due(running):
                    generation.poll()
                    if generation.completion:
                        self.engine.abort(generation.request)
                running[:] = [generation for generation in running if not generation.completion]
        finally:
            for generation in running:
                self.engine.abort(generation.request)


def _due(running: list[Generation]) -> Iterator[Generation]:
    """A batch's replies are read a few tokens at a time, and not all in one step, which would leave the device idle."""
    return (each for at, each in enumerate(running) if each.request.finish_reason or each.unread >= 4 + at % 8)
