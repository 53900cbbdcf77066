"""The formats whose arguments are JSON."""

import hashlib
import re
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.llm.text.formats.base import Call, Literal, ToolFormat, Tools, system_message, to_json
from tilewright.llm.text.messages import Message, function_of, text_of
from tilewright.llm.text.scanner import MalformedError, Scanner, Waiting, parse_json

# Up to the name, in a call that has no opener. Both Python and llguidance read it.
BARE_START = r'[ \n]*(\[[ \n]*)?\{[ \n]*("type": ?"function",[ \n]*)?"name": ?'


def _deepseek(words: str) -> str:
    return f"<\uff5ctool {words}\uff5c>".replace(" ", "▁")


class Hermes(ToolFormat):
    """Also Qwen 2.5 and 3, SmolLM3 and Granite 4."""

    openers, inner_markers, separator = ("<tool_call>",), ("</tool_call>",), "\n"

    def is_used_by(self, template: str) -> bool:
        # Other formats put XML inside the same tags, or have tags of nearly this name.
        return "<tool_call>" in template and not re.search("<function=|<arg_key>|<invoke |<tool_calls>", template)

    def read(self, scanner: Scanner, tools: Tools) -> Waiting[list[Call]]:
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

    def read(self, scanner: Scanner, tools: Tools) -> Waiting[list[Call]]:
        return _calls((yield from scanner.json()))


class Phi4(ToolFormat):
    openers, inner_markers, may_be_bare = ("<|tool_call|>",), ("<|/tool_call|>",), True
    start, end = "<|tool_call|>[", "]<|/tool_call|>"

    def is_used_by(self, template: str) -> bool:
        return "<|/tool|>" in template and bool(re.search(r"""\[['"]tools['"]\]""", template))

    def read(self, scanner: Scanner, tools: Tools) -> Waiting[list[Call]]:
        calls = _calls((yield from scanner.json()))
        # A call with no opener has no closer either.
        if not (yield from scanner.accept("<|/tool_call|>")) and (yield from scanner.accept("<")):
            raise MalformedError
        return calls

    def fit(self, messages: list[Message], variables: dict[str, Any]) -> None:
        if variables["tools"]:
            system_message(messages)["tools"] = to_json(list(map(function_of, variables["tools"])))


class Nemotron(ToolFormat):
    """Nemotron Nano 2."""

    openers, inner_markers, start, end = ("<TOOLCALL>",), ("</TOOLCALL>",), "<TOOLCALL>[", "]</TOOLCALL>"

    def is_used_by(self, template: str) -> bool:
        return "<TOOLCALL>" in template and "<SPECIAL_10>" in template

    def read(self, scanner: Scanner, tools: Tools) -> Waiting[list[Call]]:
        calls = _calls((yield from scanner.json()))
        yield from scanner.expect("</TOOLCALL>")
        return calls

    def fit(self, messages: list[Message], variables: dict[str, Any]) -> None:
        # The template looks for this in the messages, and takes it out.
        if variables.get("enable_thinking") is False:
            system = system_message(messages)
            system["content"] = text_of(system) + " /no_think"


class Llama3(ToolFormat):
    openers, may_be_bare, separator = ("<|python_tag|>",), True, None

    def is_used_by(self, template: str) -> bool:
        return "ipython" in template and '"parameters": ' in template

    def read(self, scanner: Scanner, tools: Tools) -> Waiting[list[Call]]:
        calls = _calls((yield from scanner.json()))
        while (yield from scanner.accept(";")):
            calls += _calls((yield from scanner.json()))
        return calls

    def around(self, name: str) -> tuple[str, str]:
        return f'{{"name": {to_json(name)}, "parameters": ', "}"


class MistralList(ToolFormat):
    openers, start, end = ("[TOOL_CALLS]",), "[TOOL_CALLS][", "]"

    def is_used_by(self, template: str) -> bool:
        return "[TOOL_CALLS]" in template

    def read(self, scanner: Scanner, tools: Tools) -> Waiting[list[Call]]:
        return _calls((yield from scanner.json()))

    def new_id(self) -> str:
        return self.fit_id(super().new_id())

    def fit(self, messages: list[Message], variables: dict[str, Any]) -> None:
        for message in messages:
            for holder, key in [(message, "tool_call_id"), *((call, "id") for call in message.get("tool_calls", ()))]:
                if key in holder:
                    holder[key] = self.fit_id(holder[key])

    def fit_id(self, given: str) -> str:
        """One that the template accepts."""
        return given if re.fullmatch("[A-Za-z0-9]{9}", given) else hashlib.sha256(ascii(given).encode()).hexdigest()[:9]


class MistralNamed(MistralList):
    inner_markers, start, separator, end = ("[CALL_ID]", "[ARGS]"), "", "", ""

    def is_used_by(self, template: str) -> bool:
        return super().is_used_by(template) and "[ARGS]" in template

    def read(self, scanner: Scanner, tools: Tools) -> Waiting[list[Call]]:
        name = yield from scanner.before("[<")
        if (yield from scanner.accept("[CALL_ID]")):
            yield from scanner.before("[<")
        yield from scanner.expect("[ARGS]")
        return _calls({"name": name, "arguments": (yield from scanner.json())})

    def around(self, name: str) -> tuple[str, str]:
        return f"[TOOL_CALLS]{name}[ARGS]", ""


class MistralNamedWithId(MistralNamed):
    def is_used_by(self, template: str) -> bool:
        return super().is_used_by(template) and "[CALL_ID]" in template

    def around(self, name: str) -> tuple[str, str]:
        return f"[TOOL_CALLS]{name}[CALL_ID]{self.fit_id(name)}[ARGS]", ""


class _Section(ToolFormat):
    """Calls that each have markers of their own, inside those of the whole section."""

    # Before a call, before its arguments, and after it.
    marks: tuple[str, str, str]
    separator, after_text = "", ""

    def __init__(self) -> None:
        self.openers, self.inner_markers = (self.start,), (*self.marks, self.end)

    def is_used_by(self, template: str) -> bool:
        return self.start in template

    def read(self, scanner: Scanner, tools: Tools) -> Waiting[list[Call]]:
        calls = []
        while (yield from scanner.accept(self.marks[0])):
            head = yield from scanner.before("<")
            yield from scanner.expect(self.marks[1])
            calls += yield from self._read_call(head, scanner)
            yield from scanner.expect(self.marks[2])
        yield from scanner.expect(self.end)
        return calls

    def _read_call(self, head: str, scanner: Scanner) -> Waiting[list[Call]]:
        return _calls({"name": head, "arguments": (yield from scanner.json())})

    def around(self, name: str) -> tuple[str, str]:
        return self.marks[0] + name + self.marks[1], self.marks[2]


class Kimi(_Section):
    """A call is named by its id, which is `functions.NAME:INDEX`."""

    start, end = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
    marks = ("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>")

    def _read_call(self, head: str, scanner: Scanner) -> Waiting[list[Call]]:
        return super()._read_call(re.sub(r"^functions\.|:\d+$", "", head), scanner)

    def around(self, name: str) -> tuple[str, str]:
        return super().around(f"functions.{name}:0")

    def fit(self, messages: list[Message], variables: dict[str, Any]) -> None:
        """The model copies the form of earlier ids, and would leave the name out of its next."""
        count, ids = 0, dict[str | None, deque[str]]()
        for message in messages:
            if "tool_calls" in message:
                ids = {}
            for call in message.get("tool_calls", ()):
                own, count = f"functions.{call['function']['name']}:{count}", count + 1
                ids.setdefault(call.get("id"), deque()).append(own)
                call["id"] = own
            if message["role"] == "tool" and (waiting := ids.get(message.get("tool_call_id"))):
                message["tool_call_id"] = waiting.popleft()

    def _head(self, before: str, literal: Literal) -> str:
        name, _, rest = before.rpartition("0")
        return f"{literal(name)} /[0-9]{{1,6}}/ {literal(rest)}"


class DeepSeek31(_Section):
    start, end = _deepseek("calls begin"), _deepseek("calls end")
    marks = (_deepseek("call begin"), _deepseek("sep"), _deepseek("call end"))

    def is_written_by(self, template: str) -> bool:
        """They fail on arguments that are not text, and R1's drops calls that have text beside them."""
        return False

    def describe(self, functions: Sequence[Mapping[str, Any]]) -> str:
        """Under the headings that DeepSeek V3.1 was trained with."""
        entries = (
            f"### {each['name']}\nDescription: {each.get('description') or ''}\n\n"
            f"Parameters: {to_json(each.get('parameters') or {})}"
            for each in functions
        )
        example = self.write([("first_tool", {"key": "value"}), ("second_tool", {})])
        return "\n\n".join(
            ["## Tools\nYou can call these tools:", *entries, f"Always write calls like this:\n{example}"]
        )


class DeepSeek3(DeepSeek31):
    """Also R1."""

    separator = "\n"

    def is_used_by(self, template: str) -> bool:
        return super().is_used_by(template) and "```json" in template

    def _read_call(self, head: str, scanner: Scanner) -> Waiting[list[Call]]:
        name = yield from scanner.before("`<")
        yield from scanner.expect("```json")
        calls = yield from super()._read_call(name, scanner)
        yield from scanner.expect("```")
        return calls

    def around(self, name: str) -> tuple[str, str]:
        before, after = super().around("function")
        return f"{before}{name}\n```json\n", f"\n```{after}"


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
