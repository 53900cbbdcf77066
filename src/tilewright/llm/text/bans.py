"""The settings of a checkpoint that forbid a token only at some places in a reply."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.llm.engine.request import Constraint
from tilewright.llm.text.constraints import token_mask

# By their names in generation_config.json.
BAN_KEYS = ("min_length", "min_new_tokens", "begin_suppress_tokens", "bad_words_ids", "no_repeat_ngram_size")


class Bans:
    """A `Constraint` for one request."""

    def __init__(self, settings: Mapping[str, Any], prompt: Sequence[int], eos: Collection[int], vocab: int) -> None:
        self._eos, self._vocab, self._start = eos, vocab, len(prompt)
        new_tokens = settings.get("min_new_tokens")
        self._shortest = settings.get("min_length", 0) if new_tokens is None else len(prompt) + new_tokens
        self._not_first, self._ngram = (
            settings.get("begin_suppress_tokens", ()),
            settings.get("no_repeat_ngram_size", 0),
        )
        # What may not follow each run of tokens.
        self._followers: dict[tuple[int, ...], set[int]] = {}
        for word in settings.get("bad_words_ids", ()):
            self._forbid(word)
        self._lengths = {*map(len, self._followers), *([self._ngram - 1] if self._ngram else [])}
        self._tokens: list[int] = []
        for token in prompt:
            self.advance(token)

    def allowed(self) -> np.ndarray | None:
        count = len(self._tokens)
        banned = {*(self._eos if count < self._shortest else ()), *(self._not_first if count == self._start else ())}
        for length in self._lengths:
            banned.update(self._followers.get(tuple(self._tokens[max(count - length, 0) :]), ()))
        return ~token_mask((token for token in banned if 0 <= token < self._vocab), self._vocab) if banned else None

    def advance(self, token: int) -> None:
        self._tokens.append(token)
        if 0 < self._ngram <= len(self._tokens):
            self._forbid(self._tokens[-self._ngram :])

    def _forbid(self, run: Sequence[int]) -> None:
        self._followers.setdefault(tuple(run[:-1]), set()).add(run[-1])


def bans_for(settings: Mapping[str, Any], prompt: Sequence[int], eos: Collection[int], vocab: int) -> Constraint | None:
    """None where nothing can be banned, since a constraint makes each step wait for the last."""
    is_needed = any(settings.get(key) for key in BAN_KEYS if key != "min_length")
    return Bans(settings, prompt, eos, vocab) if is_needed or settings.get("min_length", 0) > len(prompt) else None
