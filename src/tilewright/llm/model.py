"""The model that `tw.load` returns."""

from collections import deque
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import numpy as np

from tilewright.llm.layers import Decoder
from tilewright.llm.reply import Completion, Reply, write_reply
from tilewright.llm.sequence import Sampling, Sequence
from tilewright.llm.tokenizer import Messages, Tokenizer
from tilewright.ops.operands import require_count
from tilewright.ops.sampling import random_state, sample
from tilewright.runtime.arrays import to_numpy
from tilewright.spec import dtype_of

Prompt = str | Iterable[int] | Messages


class Model:
    """A prompt is raw text, token ids, or chat messages such as `[{"role": "user", "content": "Hi"}]`."""

    def __init__(
        self,
        decoder: Decoder,
        tokenizer: Tokenizer,
        end_tokens: Collection[int],
        device: str,
        context: int,
        weight_bytes: int,
    ) -> None:
        self._decoder, self._tokenizer, self._end_tokens = decoder, tokenizer, end_tokens
        self._idle: deque[Sequence] = deque(maxlen=1)
        self.device = device
        self.context = context
        self.weight_bytes = weight_bytes
        self.dtype = dtype_of(decoder.embedding)
        self.vocab_size: int = decoder.embedding.shape[0]
        self.has_chat_template = tokenizer.has_template

    def tokenize(self, text: str) -> list[int]:
        """Adds a start token if the tokenizer does."""
        if not isinstance(text, str):
            raise TypeError(f"tokenize takes text, got {type(text).__name__}")
        return self._tokenizer.encode(text)

    def detokenize(self, tokens: Iterable[int]) -> str:
        """Leaves out control tokens."""
        return self._tokenizer.decode(self._checked_ids(_as_list(tokens)))

    def logits(self, tokens: Iterable[int]) -> np.ndarray:
        """The float32 scores of each token's successor, `(len(tokens), vocab)`."""
        ids = self._fitted(_as_list(tokens))
        with self._sequence() as sequence:
            return sequence.logits(ids)

    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        seed: int | None = None,
        stop: str | Iterable[str] = (),
        ignore_eos: bool = False,
    ) -> Completion:
        """Continue `prompt` until an end token, a `stop` string, `max_tokens` or the end of the context."""
        return self.stream(
            prompt, max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p,
            seed=seed, stop=stop, ignore_eos=ignore_eos,
        ).finish()  # fmt: skip

    def stream(
        self,
        prompt: Prompt,
        *,
        max_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        seed: int | None = None,
        stop: str | Iterable[str] = (),
        ignore_eos: bool = False,
    ) -> Reply:
        """As `generate`, but an iterator over the text as it comes. Bad arguments raise now, not at the first piece."""
        require_count("generate", "max_tokens", max_tokens, least=0)
        sampling = Sampling(temperature, top_k, top_p, min_p)
        # An empty call, for the op's own checks.
        sample(np.zeros((0, 1), np.float32), random_state(seed, device="cpu"), **sampling._asdict())
        stops = [stop] if isinstance(stop, str) else list(stop or ())
        if not all(isinstance(text, str) and text for text in stops):
            raise ValueError(f"generate: each stop must be a string that is not empty, got {stops!r}")
        if stops and not self._tokenizer.is_present:
            raise ValueError("generate: stop strings need a tokenizer, and this model has none")
        prompt = prompt if isinstance(prompt, str) else _as_list(prompt)
        ids = self._prompt_ids(prompt)
        tokens = self._new_tokens(ids, min(max_tokens, self.context - len(ids)), sampling, seed)
        decode = self._tokenizer.decode if self._tokenizer.is_present else lambda _: ""
        # Control tokens leave no text, so a stop string that spells one is looked for by its id.
        ends = {*(() if ignore_eos else self._end_tokens), *self._tokenizer.control_tokens(stops)}
        return Reply(write_reply(tokens, decode, ends, stops, len(ids), () if _is_chat(prompt) else ids))

    def generate_batch(self, prompts: Iterable[Prompt], **options: Any) -> list[Completion]:
        """`generate` for each prompt, one after another. All are checked before any is run."""
        if isinstance(prompts, str):
            raise TypeError("generate_batch takes a list of prompts, got one string")
        checked = []
        for index, prompt in enumerate(prompts):
            try:
                checked.append(prompt if isinstance(prompt, str) else _as_list(prompt))
                self._prompt_ids(checked[-1])
            except (ValueError, TypeError, IndexError) as error:
                kind = next(kind for kind in (ValueError, TypeError, IndexError) if isinstance(error, kind))
                raise kind(f"prompt {index}: {error}") from None
        return [self.generate(prompt, **options) for prompt in checked]

    def __repr__(self) -> str:
        layers = len(self._decoder.layers)
        return f"Model(layers={layers}, dtype={self.dtype!r}, device={self.device!r}, context={self.context})"

    def _new_tokens(
        self, ids: list[int], count: int, sampling: Sampling, seed: int | None
    ) -> Generator[int, None, None]:
        if count:
            with self._sequence() as sequence:
                yield from sequence.generate(ids, count, sampling, seed)

    @contextmanager
    def _sequence(self) -> Iterator[Sequence]:
        """Replies that overlap each get a cache. One that fails may leave its own half changed, so it is dropped."""
        try:
            sequence = self._idle.pop()
        except IndexError:
            sequence = Sequence(self._decoder, self.context, self.weight_bytes)
        try:
            yield sequence
        except GeneratorExit:
            self._idle.append(sequence)
            raise
        self._idle.append(sequence)

    def _prompt_ids(self, prompt: Prompt) -> list[int]:
        items = self._tokenizer.encode(prompt, self.context) if isinstance(prompt, str) else _as_list(prompt)
        if _is_chat(items):
            items = self._tokenizer.encode_chat(_checked_messages(items), self.context)
        if not items:
            raise ValueError("the prompt is empty")
        return self._fitted(items)

    def _fitted(self, tokens: list[Any]) -> list[int]:
        if len(tokens) > self.context:
            raise ValueError(f"the prompt has {len(tokens)} tokens, and the context holds {self.context}")
        return self._checked_ids(tokens)

    def _checked_ids(self, tokens: list[Any]) -> list[int]:
        for token in tokens:
            if isinstance(token, bool) or not isinstance(token, Integral):
                raise TypeError(f"a token id must be an integer, got {type(token).__name__}")
            if not 0 <= int(token) < self.vocab_size:
                raise IndexError(f"token {token} is outside the vocabulary of {self.vocab_size}")
        return [int(token) for token in tokens]


def _is_chat(prompt: str | list[Any]) -> bool:
    return bool(prompt) and isinstance(prompt[0], Mapping)


def _as_list(items: Any) -> list[Any]:
    if hasattr(items, "shape"):
        items = to_numpy(items).tolist()
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise TypeError(f"expected a list of token ids, or of chat messages for a prompt, got {type(items).__name__}")
    return list(items)


def _checked_messages(messages: list[Any]) -> Messages:
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise ValueError(f"message {index} must be a mapping with a 'role' and a 'content'")
        if not isinstance(message.get("content"), str) and "tool_calls" not in message:
            raise ValueError(f"message {index} must have text as its 'content'")
    return messages
