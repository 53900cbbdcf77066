"""A limit on the length of reasoning, and how one request follows several constraints."""

import codecs
from collections.abc import Sequence

import numpy as np

from tilewright.llm.engine.request import Constraint
from tilewright.llm.text.reply_parser import Thinking
from tilewright.llm.text.tokenizer import Tokenizer
from tilewright.spec import ceil_div


class ReasoningLimit:
    """A `Constraint` for one request. Once the reasoning has `most` tokens, it makes the model write the closer."""

    def __init__(self, most: int, thinking: Thinking, is_thinking: bool, tokenizer: Tokenizer, vocab: int) -> None:
        self._left, self._thinking, self._tokenizer, self._vocab = most, thinking, tokenizer, vocab
        self._is_thinking, self._is_over = is_thinking, False
        self._closer, self._written = tokenizer.encode_marked(thinking.closer, frozenset(), None), 0
        self._decoder, self._tail = codecs.getincrementaldecoder("utf-8")("replace"), ""

    def allowed(self) -> np.ndarray | None:
        # A character that has been started is finished first.
        if self._is_over or not self._is_thinking or self._left > 0 or self._decoder.getstate()[0]:
            return None
        word, bit = divmod(self._closer[self._written], 32)
        mask = np.zeros(ceil_div(self._vocab, 32), np.uint32)
        mask[word] = 1 << bit
        return mask.view(np.int32)

    def advance(self, token: int) -> None:
        if self._is_over:
            return
        opener, closer = self._thinking
        text = self._tail + self._decoder.decode(self._tokenizer.token_bytes(token))
        if self._is_thinking:
            self._written = self._written + 1 if token == self._closer[self._written] else int(token == self._closer[0])
            self._left -= 1
            self._tail, self._is_over = text[-len(closer) :], closer in text or self._written == len(self._closer)
        else:
            self._tail = text = text.lstrip()
            self._is_thinking = text.startswith(opener)
            self._is_over = not (self._is_thinking or opener.startswith(text))


class _Combined:
    def __init__(self, constraints: Sequence[Constraint]) -> None:
        self._constraints = constraints

    def allowed(self) -> np.ndarray | None:
        mask = None
        for constraint in self._constraints:
            if (own := constraint.allowed()) is not None and (both := own if mask is None else mask & own).any():
                mask = both
        return mask

    def advance(self, token: int) -> None:
        for constraint in self._constraints:
            constraint.advance(token)


def combined(*constraints: Constraint | None) -> Constraint | None:
    """At a token where one would forbid all that those before it allow, it gives way."""
    given = [each for each in constraints if each]
    return _Combined(given) if len(given) > 1 else next(iter(given), None)
