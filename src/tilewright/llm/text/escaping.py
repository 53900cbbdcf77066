"""Keeps the text of a conversation from becoming a control token, whatever its template does with it.

A template joins, trims and cuts strings, so looking for whole tokens beforehand is not enough. Before the render, a
mark goes after every character that could start one. After it, the marks that break a token stay, and the rest go.
"""

import functools
import itertools
import re
import secrets
from collections.abc import Collection, Iterable
from typing import Any

# Digits pass unchanged through tojson, repr and changes of case. The first is there once, so two marks cannot overlap.
MARK = "7" + "".join(secrets.choice("012345689") for _ in range(17))

_BRACKETS = "<["
_TAG = re.compile(r"</?[\w|]{1,40}>|\[/?[A-Z_]{1,40}\]")


class Escaper:
    def __init__(self, controls: Collection[str], template: str) -> None:
        controls = [token for token in controls if len(token) > 1]
        self._controls = re.compile(_any_of(controls))
        # The template may look for these in a message.
        tags = {tag for tag in _TAG.findall(template) if not any(token.startswith(tag) for token in controls)}
        unusual = _any_of(token for token in controls if token[0] not in _BRACKETS)
        self._starts = functools.cache(
            lambda kept: re.compile(f"(?=[<[]|{unusual})(?!{_any_of({*tags, *kept})})(.)", re.DOTALL)
        )

    def marked(self, value: Any, kept: frozenset[str] = frozenset()) -> Any:
        """A copy of JSON data. Its text may still hold the control tokens that are `kept`."""
        if isinstance(value, str):
            return self._starts(kept).sub(_with_mark, value)
        if isinstance(value, dict):
            return {self.marked(key): self.marked(item, kept) for key, item in value.items()}
        return [self.marked(item, kept) for item in value] if isinstance(value, list) else value

    def needed_marks(self, rendered: str) -> str:
        pieces = rendered.split(MARK)
        plain, places = "".join(pieces), set(itertools.accumulate(map(len, pieces[:-1])))
        if not places:
            return plain
        spans = (found.span() for found in self._controls.finditer(plain))
        cuts = [at for start, stop in spans for at in range(start + 1, stop + 1) if at in places]
        return MARK.join(plain[start:stop] for start, stop in itertools.pairwise([0, *cuts, len(plain)]))


def _with_mark(found: re.Match[str]) -> str:
    return found[0] + MARK


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"
