"""Writes a grammar in llguidance's dialect of Lark.

Its lexer takes the longest match and never goes back. So free text and the marker that ends it must be one lexeme.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

ANY_TEXT = "/(?s:.*)/"
# Some models break the line before their reasoning, or after their calls.
LINE_END = '"\\n"?'
# Forcing would tokenise a schema's own text, and find the special tokens that it spells.
_HEADER = '%llguidance {"no_forcing": true}'
# One line, since a small model that may write any whitespace can do so for ever.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?", "lenient": False}
_TAG = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")


class SchemaError(ValueError):
    """It may come part of the way through a reply, and is still the caller's to mend."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"the schema cannot be enforced: {cause}")


def pieces(text: str) -> list[str]:
    """Cuts around all that may be a special token."""
    return list(filter(None, _TAG.split(text)))


def plain(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(*options: str) -> str:
    return f"({' | '.join(options)})"


class Rules:
    """Methods give a part of a rule's body. `special_id` gives None for what llguidance takes as text."""

    def __init__(self, special_id: Callable[[str], int | None]) -> None:
        self._special_id = special_id
        self._lines: list[str] = []
        self._names: dict[tuple[str, str, str], str] = {}

    def text(self, start: str) -> str:
        return "\n".join([_HEADER, f"start: {start}", *self._lines])

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body or plain('')}")

    def rule(self, body: str) -> str:
        return self._named("rule", body)

    def lexeme(self, body: str) -> str:
        return self._named("LEXEME", body)

    def lazy(self, body: str) -> str:
        """A lexeme that ends at its first match, and then ends all others too."""
        return self._named("lazy", body, "[lazy]")

    def json(self, schema: Mapping[str, Any]) -> str:
        try:
            return self.rule("%json " + json.dumps({**schema, "x-guidance": _STYLE}, allow_nan=False))
        except ValueError as error:
            raise ValueError(f"the schema is not valid JSON: {error}") from None

    def literal(self, text: str) -> str:
        """With the special tokens that it spells."""
        return " ".join(plain(x) if (token := self._special_id(x)) is None else f"<[{token}]>" for x in pieces(text))

    def up_to(self, marker: str, text: str = ANY_TEXT) -> str:
        """`text`, and the first `marker`. The parser knows that by its spelling, even if it is also a special token."""
        spelt = self.lazy(f"{text} {plain(marker)}")
        if self._plain_start(marker) == marker:
            return spelt
        return either(spelt, f"({text})? {self.literal(marker)}")

    def ended(self, text: str, end: str) -> str:
        """`text` is a lexeme's body, which cannot hold `end`."""
        start = self._plain_start(end)
        return f"{self.lexeme(f'({text}) {plain(start)}')} {self.literal(end.removeprefix(start))}"

    def _plain_start(self, text: str) -> str:
        special = next((piece for piece in pieces(text) if self._special_id(piece) is not None), None)
        return text.partition(special)[0] if special else text

    def _named(self, kind: str, body: str, options: str = "") -> str:
        if (key := (kind, body, options)) not in self._names:
            self._names[key] = f"{kind}_{len(self._names)}"
            self.define(self._names[key] + options, body)
        return self._names[key]
