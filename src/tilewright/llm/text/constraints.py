"""A limit on the length of reasoning, and how one request follows several constraints."""

import codecs
from collections.abc import Iterable, Sequence

import numpy as np

from tilewright.llm.engine.request import Constraint
from tilewright.llm.text.reply_parser import ReplyShape, Thinking
from tilewright.llm.text.tokenizer import Tokenizer
from tilewright.ops.decoding.contract import MASK_BITS
from tilewright.spec import ceil_div


def token_mask(tokens: Iterable[int], vocab: int) -> np.ndarray:
    """With a bit set for each of `tokens`, as `adjust_logits` takes it."""
    bits = np.zeros(MASK_BITS * ceil_div(vocab, MASK_BITS), bool)
    bits[list(tokens)] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


class ReasoningLimit:
    """A `Constraint` for one request. Once the reasoning has `most` tokens, it makes the model write the closer."""

    def __init__(self, most: int, thinking: Thinking, shape: ReplyShape, tokenizer: Tokenizer, vocab: int) -> None:
        self._left, self._opener, self._tokenizer, self._vocab = most, thinking.opener, tokenizer, vocab
        self._ends = (thinking.closer, *(shape.openers if shape.has_loose_thinking else ()))
        self._is_thinking, self._is_over = shape.is_thinking, False
        self._closer, *self._sequels = (
            tokenizer.encode_marked(text, frozenset(), None) for text in (thinking.closer, *thinking.sequels)
        )
        self._written = 0
        self._decoder, self._tail = codecs.getincrementaldecoder("utf-8")("replace"), ""

    def allowed(self) -> np.ndarray | None:
        if self._is_over:
            is_held = self._sequels and all(self._sequels)
            return token_mask((sequel[0] for sequel in self._sequels), self._vocab) if is_held else None
        # A character that has been started is finished first.
        if not self._is_thinking or self._left > 0 or self._decoder.getstate()[0]:
            return None
        return token_mask([self._closer[self._written]], self._vocab)

    def advance(self, token: int) -> None:
        if self._is_over:
            self._sequels = [sequel[1:] for sequel in self._sequels if sequel[:1] == [token]]
            return
        text = self._tail + self._decoder.decode(self._tokenizer.token_bytes(token))
        if self._is_thinking:
            self._written = self._written + 1 if token == self._closer[self._written] else int(token == self._closer[0])
            self._left -= 1
            self._tail = text[-max(map(len, self._ends)) :]
            self._is_over = any(end in text for end in self._ends) or self._written == len(self._closer)
        else:
            self._tail = text = text.lstrip()
            self._is_thinking = text.startswith(self._opener)
            self._is_over = not (self._is_thinking or self._opener.startswith(text))
        if self._is_over and self._left >= 0:
            self._sequels = []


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
