"""What a format of tool calls must say, and how its calls are written and held to a grammar."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright.llm.text.formats.syntax import Syntax
from tilewright.llm.text.lark import either
from tilewright.llm.text.messages import Message
from tilewright.llm.text.scanner import Scanner, Waiting

Call = tuple[str, dict[str, Any]]
# The schema of each one's parameters, by its name.
Tools = Mapping[str, Mapping[str, Any]]
Literal = Callable[[str], str]


class ToolFormat(ABC):
    # Each starts calls, anywhere in the answer.
    openers: tuple[str, ...]
    # The other strings that may be special tokens.
    inner_markers: tuple[str, ...] = ()
    # Whether an answer may also start with calls that have no opener.
    may_be_bare = False
    # Around and between the calls of one turn. With no separator, a turn has one call.
    start, end = "", ""
    separator: str | None = ", "
    # Between a turn's text and its calls.
    after_text = "\n"
    # Of the arguments, if they are not JSON.
    syntax: Syntax | None = None

    @abstractmethod
    def is_used_by(self, template: str) -> bool: ...

    @abstractmethod
    def read(self, scanner: Scanner, tools: Tools) -> Waiting[list[Call]]:
        """What follows an opener. Raises MalformedError."""

    def around(self, name: str) -> tuple[str, str]:
        """The text before and after one call's arguments."""
        return f'{{"name": {to_json(name)}, "arguments": ', "}"

    def new_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"

    def fit(self, messages: list[Message], variables: dict[str, Any]) -> None:  # noqa: B027 - most need nothing
        """Changes, in place, what the family's templates would drop, refuse or misread."""

    def mended(self, text: str) -> str:
        """Of any render."""
        return text

    def finished(self, prompt: str) -> str:
        """Of a prompt that should open the assistant's turn."""
        return prompt

    def is_written_by(self, template: str) -> bool:
        """If not, earlier calls go into the content."""
        return "tool_calls" in template

    def describe(self, functions: Sequence[Mapping[str, Any]]) -> str:
        """For the system message, if the family's models call tools that its templates have no place for."""
        return ""

    def write(self, calls: Sequence[Call]) -> str:
        write = self.syntax.write if self.syntax else to_json
        written = (write(arguments).join(self.around(name)) for name, arguments in calls)
        return self.start + (self.separator or "").join(written) + self.end

    def grammar(self, arguments: Mapping[str, str], is_single: bool, literal: Literal, omitted: str = "") -> str:
        """A turn of calls, in Lark, less any `omitted` that it starts with. `arguments` names each tool's rule."""
        first = self._any_call(arguments, literal, self.start, omitted)
        return f"{first} {self.later_calls(arguments, is_single, literal)} {literal(self.end)}"

    def later_calls(self, arguments: Mapping[str, str], is_single: bool, literal: Literal) -> str:
        if is_single or self.separator is None:
            return ""
        return f"({literal(self.separator)} {self._any_call(arguments, literal)})*"

    def _any_call(self, arguments: Mapping[str, str], literal: Literal, start: str = "", omitted: str = "") -> str:
        calls = []
        for name, rule in arguments.items():
            before, after = self.around(name)
            calls.append(f"{self._head((start + before).removeprefix(omitted), literal)} {rule} {literal(after)}")
        return either(*calls)

    def _head(self, before: str, literal: Literal) -> str:
        return literal(before)


def system_message(messages: list[Message]) -> Message:
    """The first, which is added if need be."""
    if messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": ""})
    return messages[0]


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
