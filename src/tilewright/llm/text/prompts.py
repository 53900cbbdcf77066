"""Tells the kinds of prompt apart, and checks raw text and token ids."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

from tilewright.errors import ContextLengthError
from tilewright.llm.text.messages import Messages
from tilewright.llm.text.tokenizer import Tokenizer
from tilewright.runtime.arrays import to_numpy

Prompt = str | Iterable[int] | Messages


class PromptReader(NamedTuple):
    tokenizer: Tokenizer
    vocab_size: int

    def ids(self, prompt: str | list[Any], context: int) -> list[int]:
        items = self.tokenizer.encode(prompt, context) if isinstance(prompt, str) else prompt
        if not items:
            raise ValueError("the prompt is empty")
        return self.fitted(items, context)

    def fitted(self, tokens: list[Any], context: int) -> list[int]:
        if len(tokens) > context:
            raise ContextLengthError(len(tokens), context)
        return self.checked(tokens)

    def checked(self, tokens: list[Any]) -> list[int]:
        # The loop below would take a quarter as long as a GPU's prefill.
        if set(map(type, tokens)) == {int} and min(tokens) >= 0 and max(tokens) < self.vocab_size:
            return tokens
        for token in tokens:
            if isinstance(token, bool) or not isinstance(token, Integral):
                raise TypeError(f"a token id must be an integer, got {type(token).__name__}")
            if not 0 <= int(token) < self.vocab_size:
                raise IndexError(f"token {token} is outside the vocabulary of {self.vocab_size}")
        return [int(token) for token in tokens]


def is_chat(prompt: str | list[Any]) -> bool:
    return bool(prompt) and isinstance(prompt[0], Mapping)


def as_list(items: Any) -> list[Any]:
    if hasattr(items, "shape"):
        items = to_numpy(items).tolist()
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise TypeError(f"expected a list of token ids, or of chat messages for a prompt, got {type(items).__name__}")
    return list(items)
