"""How each family of models writes a tool call. To add one, subclass `ToolFormat` and list it in `FORMATS`."""

import hashlib
import json
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright.llm.text.scanner import MalformedError, Scanner, Waiting, parse_json

Call = tuple[str, dict[str, Any]]
Literal = Callable[[str], str]

# Up to the name, in a call that has no opener. Both Python and llguidance read it.
BARE_START = r'[ \n]*(\[[ \n]*)?\{[ \n]*("type": ?"function",[ \n]*)?"name": ?'


class ToolFormat(ABC):
    """`write` and `grammar` suit arguments in JSON. A format with other arguments overrides them."""

    # Each starts calls, anywhere in the answer.
    openers: tuple[str, ...]
    # The other strings that may be special tokens.
    inner_markers: tuple[str, ...] = ()
    # Whether an answer may also start with calls that have no opener.
    may_be_bare = False
    # Whether the template takes the tools as JSON text, under the system message's key "tools".
    has_tools_in_system = False
    # Around and between the calls of one turn. With no separator, a turn has one call.
    start, end = "", ""
    separator: str | None = ", "

    @abstractmethod
    def is_used_by(self, template: str) -> bool: ...

    @abstractmethod
    def read(self, scanner: Scanner) -> Waiting[list[Call]]:
        """What follows an opener. Raises MalformedError."""

    def around(self, name: str) -> tuple[str, str]:
        """The text before and after one call's arguments."""
        return f'{{"name": {_json(name)}, "arguments": ', "}"

    def new_id(self) -> str:
        return self.fit_id(f"call_{secrets.token_hex(12)}")

    def fit_id(self, given: str) -> str:
        """One that the template accepts."""
        return given

    def write(self, calls: Sequence[Call]) -> str:
        """For a template that leaves earlier calls out."""
        written = (_json(arguments).join(self.around(name)) for name, arguments in calls)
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
            calls.append(f"{literal((start + before).removeprefix(omitted))} {rule} {literal(after)}")
        return f"({' | '.join(calls)})"


class Hermes(ToolFormat):
    """Also Qwen 2.5 and 3, SmolLM3 and Granite 4."""

    openers, inner_markers, separator = ("<tool_call>",), ("</tool_call>",), "\n"

    def is_used_by(self, template: str) -> bool:
        # Other formats put XML inside the same tags, or have tags of nearly this name.
        return "<tool_call>" in template and not re.search("<function=|<arg_key>|<invoke |<tool_calls>", template)

    def read(self, scanner: Scanner) -> Waiting[list[Call]]:
        calls = _calls((yield from scanner.json()))
        yield from scanner.expect("</tool_call>")
        return calls

    def around(self, name: str) -> tuple[str, str]:
        before, after = super().around(name)
        return f"<tool_call>\n{before}", f"{after}\n</tool_call>"


class Granite3(ToolFormat):
    """Granite 3.1 is told to use the special token, and often spells the other opener, or leaves it out."""

    openers, may_be_bare = ("<|tool_call|>", "<tool_call>"), True
    start, end = "<|tool_call|>[", "]"

    def is_used_by(self, template: str) -> bool:
        return "<|tool_call|>" in template

    def read(self, scanner: Scanner) -> Waiting[list[Call]]:
        return _calls((yield from scanner.json()))


class Phi4(ToolFormat):
    openers, inner_markers, may_be_bare, has_tools_in_system = ("<|tool_call|>",), ("<|/tool_call|>",), True, True
    start, end = "<|tool_call|>[", "]<|/tool_call|>"

    def is_used_by(self, template: str) -> bool:
        return "<|/tool|>" in template and bool(re.search(r"""\[['"]tools['"]\]""", template))

    def read(self, scanner: Scanner) -> Waiting[list[Call]]:
        calls = _calls((yield from scanner.json()))
        # A call with no opener has no closer either.
        if not (yield from scanner.accept("<|/tool_call|>")) and (yield from scanner.accept("<")):
            raise MalformedError
        return calls


class Llama3(ToolFormat):
    openers, may_be_bare, separator = ("<|python_tag|>",), True, None

    def is_used_by(self, template: str) -> bool:
        return "ipython" in template and '"parameters": ' in template

    def read(self, scanner: Scanner) -> Waiting[list[Call]]:
        calls = _calls((yield from scanner.json()))
        while (yield from scanner.accept(";")):
            calls += _calls((yield from scanner.json()))
        return calls

    def around(self, name: str) -> tuple[str, str]:
        return f'{{"name": {_json(name)}, "parameters": ', "}"


class MistralList(ToolFormat):
    openers, start, end = ("[TOOL_CALLS]",), "[TOOL_CALLS][", "]"

    def is_used_by(self, template: str) -> bool:
        return "[TOOL_CALLS]" in template

    def read(self, scanner: Scanner) -> Waiting[list[Call]]:
        return _calls((yield from scanner.json()))

    def fit_id(self, given: str) -> str:
        return given if re.fullmatch("[A-Za-z0-9]{9}", given) else hashlib.sha256(ascii(given).encode()).hexdigest()[:9]


class MistralNamed(MistralList):
    inner_markers, start, separator, end = ("[CALL_ID]", "[ARGS]"), "", "", ""

    def is_used_by(self, template: str) -> bool:
        return super().is_used_by(template) and "[ARGS]" in template

    def read(self, scanner: Scanner) -> Waiting[list[Call]]:
        name = yield from scanner.name()
        if (yield from scanner.accept("[CALL_ID]")):
            yield from scanner.name()
        yield from scanner.expect("[ARGS]")
        return _calls({"name": name, "arguments": (yield from scanner.json())})

    def around(self, name: str) -> tuple[str, str]:
        return f"[TOOL_CALLS]{name}[ARGS]", ""


class MistralNamedWithId(MistralNamed):
    def is_used_by(self, template: str) -> bool:
        return super().is_used_by(template) and "[CALL_ID]" in template

    def around(self, name: str) -> tuple[str, str]:
        return f"[TOOL_CALLS]{name}[CALL_ID]{self.fit_id(name)}[ARGS]", ""


# The first that a template uses is its format.
FORMATS = (MistralNamedWithId(), MistralNamed(), MistralList(), Phi4(), Granite3(), Hermes(), Llama3())


def _calls(value: Any) -> list[Call]:
    """From one call in JSON, or a list of them."""
    calls = []
    for item in value if value and isinstance(value, list) else [value]:
        if not isinstance(item, dict) or not isinstance(item.get("name"), str):
            raise MalformedError
        given = [x for key, x in item.items() if key not in ("name", "id", "type")]
        # Any other key may hold what the model meant as an argument.
        if len(given) > 1 or (given and not item.keys() & {"arguments", "parameters"}):
            raise MalformedError
        arguments = given[0] if given else {}
        arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(arguments, dict):
            raise MalformedError
        calls.append((item["name"], arguments))
    return calls


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
