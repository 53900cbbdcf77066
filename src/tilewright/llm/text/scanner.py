"""Reads text that is still arriving. Each method is a generator that yields while it needs more.

So a parser is written as if it had the whole text, and cannot depend on how that was cut into pieces.
"""

import json
import re
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
Waiting = Generator[None, None, T]

_SPACES = re.compile(r"\s*")
# Up to the next bracket or quote of JSON, and up to the end of a string.
_BETWEEN = re.compile(r"[\s\d.+\-,:Etrufalsen]*")
_INSIDE = {quote: re.compile(rf"(?:[^{quote}\\]++|\\.)*+", re.DOTALL) for quote in "\"'"}


class MalformedError(Exception):
    """The text is not what the parser expects, or ends too soon."""


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.has_ended = False

    def accept(self, *options: str) -> Waiting[bool]:
        """Passes one of `options` and the whitespace before it, or else passes nothing."""
        at = yield from self._run(_SPACES, self.at)
        while True:
            for option in options:
                if self.text.startswith(option, at):
                    self.at = at + len(option)
                    return True
            if self.has_ended or not self._may_become(options, at):
                return False
            yield

    def expect(self, *options: str) -> Waiting[None]:
        if not (yield from self.accept(*options)):
            raise MalformedError

    def is_at(self, *options: str) -> Waiting[bool]:
        """As `accept`, but passes nothing."""
        at = self.at
        is_found, self.at = (yield from self.accept(*options)), at
        return is_found

    def up_to(self, marker: str) -> Waiting[str]:
        """The text before the first `marker`. Passes both."""
        start = at = self.at
        while (end := self.text.find(marker, at)) < 0:
            if self.has_ended:
                raise MalformedError
            at = max(start, len(self.text) - len(marker))
            yield
        self.at = end + len(marker)
        return self.text[start:end]

    def until(self, markers: Sequence[str], emit: Callable[[str], None]) -> Waiting[str | None]:
        """Gives `emit` the text before the first marker, and forgets it. Returns the marker, or None at the end."""
        pattern, longest = re.compile("|".join(map(re.escape, markers)) or "(?!)"), max(map(len, markers), default=0)
        while not (found := pattern.search(self.text, self.at)):
            end = len(self.text)
            tails = () if self.has_ended else range(max(self.at, end - longest), end)
            safe = next((at for at in tails if self._may_become(markers, at)), end)
            emit(self.text[self.at : safe])
            self.text, self.at = self.text[safe:], 0
            if self.has_ended:
                return None
            yield
        emit(self.text[self.at : found.start()])
        self.text, self.at = self.text[found.end() :], 0
        return found[0]

    def is_at_end(self) -> Waiting[bool]:
        """Whether only whitespace is left."""
        return (yield from self._run(_SPACES, self.at)) == len(self.text)

    def before(self, characters: str) -> Waiting[str]:
        """A name or a word, trimmed, up to one of `characters` or the end of its line."""
        start = yield from self._run(_SPACES, self.at)
        self.at = yield from self._run(re.compile(rf"[^\n{re.escape(characters)}]*"), start)
        return self.text[start : self.at].rstrip()

    def json(self) -> Waiting[Any]:
        """An object or an array."""
        start, depth = self.at, 1
        yield from self.expect("{", "[")
        while depth:
            self.at = yield from self._run(_BETWEEN, self.at)
            mark, self.at = self.text[self.at : self.at + 1], self.at + 1
            if mark == '"':
                yield from self.string(mark)
            elif mark and mark in "{[]}":
                depth += 1 if mark in "{[" else -1
            else:
                raise MalformedError
        return parse_json(self.text[start : self.at])

    def string(self, quote: str) -> Waiting[str]:
        """What follows an opening `quote`, still escaped. Passes the closing one too."""
        start = self.at
        while True:
            self.at = _end(_INSIDE[quote], self.text, self.at)
            if self.text.startswith(quote, self.at):
                self.at += 1
                return self.text[start : self.at - 1]
            if self.has_ended:
                raise MalformedError
            yield

    def _run(self, pattern: re.Pattern[str], at: int) -> Waiting[int]:
        """Where a run of characters ends."""
        while (at := _end(pattern, self.text, at)) == len(self.text) and not self.has_ended:
            yield
        return at

    def _may_become(self, options: Sequence[str], at: int) -> bool:
        return any(option.startswith(self.text[at : at + len(option)]) for option in options)


def parse_json(text: str) -> Any:
    """Takes a raw line break in a string, as models write it, and nothing that could not be sent on as JSON."""
    try:
        value = json.loads(text, strict=False)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise MalformedError(str(error)) from None
    return value


def _end(pattern: re.Pattern[str], text: str, at: int) -> int:
    found = pattern.match(text, at)
    return found.end() if found else at
