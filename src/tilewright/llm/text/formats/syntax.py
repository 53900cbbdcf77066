"""Arguments that are not JSON: how a format spells them, and one reader for all their values. Nothing is evaluated."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilewright.llm.text.messages import MAX_DEPTH
from tilewright.llm.text.scanner import MalformedError, Scanner, Waiting, parse_json

GEMMA_QUOTE = '<|"|>'
# Besides line breaks, what a name or a key with no quotes cannot hold.
NOT_IN_BARE_KEYS = ":=,{}()<>\"'"

_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_PYTHON_ESCAPE = re.compile(r"""\\(x\w{2}|u\w{4}|U\w{8}|N\{[\w -]*\}|[0-3]?[0-7]{1,2}|[\n\\'"abfnrtv])""", re.ASCII)


@dataclass(frozen=True)
class Syntax:
    """Of an object's members. The defaults are JSON's."""

    braces: tuple[str, str] = ("{", "}")
    around_key: tuple[str, str] = ('"', '":')
    not_in_keys: str = '"\\'
    separator: str = ","
    # Whether a space follows a separator, and a key.
    is_spaced: bool = True
    is_sorted: bool = False
    # If set, it goes on both sides of a string, and nothing is escaped.
    quote: str = ""
    # If set, it follows each value, and a string has no quotes at all.
    value_end: str = ""
    # Of the objects and arrays inside, if it differs.
    inner: "Syntax | None" = None

    def write(self, members: Mapping[str, Any]) -> str:
        keys = sorted(members, key=str.lower) if self.is_sorted else members
        written = (key.join(self.around_key) + self._value(members[key]) + self.value_end for key in keys)
        return (self.separator + " " * self.is_spaced).join(written).join(self.braces)

    def _value(self, value: Any) -> str:
        if isinstance(value, str) and (self.quote or self.value_end):
            return self.quote + value + self.quote
        if self.quote and isinstance(value, dict | list):
            return self.write(value) if isinstance(value, dict) else f"[{','.join(map(self._value, value))}]"
        is_word = value is None or isinstance(value, bool)
        return str(value) if is_word and not (self.quote or self.value_end) else json.dumps(value, ensure_ascii=False)


JSON = Syntax()


def read_members(scanner: Scanner, equals: str, closer: str, depth: int = 0) -> Waiting[dict[str, Any]]:
    members = {}
    while not (yield from scanner.accept(closer)):
        if (key := (yield from _string(scanner))) is None and not (
            key := (yield from scanner.before(NOT_IN_BARE_KEYS))
        ):
            raise MalformedError
        yield from scanner.expect(equals)
        members[key] = yield from read_value(scanner, depth + 1)
        yield from end_item(scanner, closer)
    return members


def end_item(scanner: Scanner, closer: str) -> Waiting[None]:
    if not (yield from scanner.is_at(closer)):
        yield from scanner.expect(",")


def parse_value(text: str) -> Any:
    """Raises MalformedError."""
    scanner = Scanner()
    scanner.text, scanner.has_ended = text, True
    try:
        next(read_value(scanner))
    except StopIteration as end:
        if not text[scanner.at :].strip():
            return end.value
    raise MalformedError


def read_value(scanner: Scanner, depth: int = 1) -> Waiting[Any]:
    """In the spelling of JSON, Python or Gemma."""
    if depth >= MAX_DEPTH:
        raise MalformedError
    if (yield from scanner.accept("{")):
        return (yield from read_members(scanner, ":", "}", depth))
    if (yield from scanner.accept("[")):
        items = []
        while not (yield from scanner.accept("]")):
            items.append((yield from read_value(scanner, depth + 1)))
            yield from end_item(scanner, "]")
        return items
    if (text := (yield from _string(scanner))) is not None:
        return text
    word = yield from scanner.before(NOT_IN_BARE_KEYS + "[] ")
    return _PYTHON_WORDS[word] if word in _PYTHON_WORDS else parse_json(word)


def _string(scanner: Scanner) -> Waiting[str | None]:
    if (yield from scanner.accept(GEMMA_QUOTE)):
        return (yield from scanner.up_to(GEMMA_QUOTE))
    for quote in "\"'":
        if (yield from scanner.accept(quote)):
            return _unescaped((yield from scanner.string(quote)), quote)
    return None


def _unescaped(text: str, quote: str) -> str:
    try:
        return str(parse_json(quote + text + quote))
    except MalformedError:
        try:
            text = _PYTHON_ESCAPE.sub(lambda found: found[0].encode().decode("unicode_escape"), text)
        except UnicodeDecodeError:
            raise MalformedError from None
        # This joins surrogates that pair up, and refuses the others.
        return str(parse_json(json.dumps(text)))
