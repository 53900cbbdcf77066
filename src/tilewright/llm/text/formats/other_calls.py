"""The formats whose arguments are not JSON."""

from typing import Any

from tilewright.llm.text.formats.base import Call, ToolFormat, Tools
from tilewright.llm.text.formats.schemas import Values, kind_of, possible_values
from tilewright.llm.text.formats.syntax import (
    GEMMA_QUOTE,
    JSON,
    NOT_IN_BARE_KEYS,
    Syntax,
    end_item,
    parse_value,
    read_members,
    read_value,
)
from tilewright.llm.text.messages import Message, function_of, text_of, with_results
from tilewright.llm.text.scanner import MalformedError, Scanner, Waiting


class QwenXML(ToolFormat):
    """Qwen 3.5, Qwen 3 Coder and Nemotron 3."""

    openers, inner_markers, separator = ("<tool_call>",), ("</tool_call>", "</function>", "</parameter>"), "\n"
    syntax = Syntax(("", ""), ("<parameter=", ">\n"), "<>", "", False, value_end="\n</parameter>\n", inner=JSON)

    def is_used_by(self, template: str) -> bool:
        return all(tag in template for tag in ("<tool_call>", "<function=", "<parameter="))

    def read(self, scanner: Scanner, tools: Tools) -> Waiting[list[Call]]:
        yield from scanner.expect("<function=")
        name, arguments = (yield from scanner.before("<>")), {}
        yield from scanner.expect(">")
        while (yield from scanner.accept("<parameter=")):
            key = yield from scanner.before("<>")
            yield from scanner.expect(">")
            values = possible_values(tools.get(name, {}), key)
            arguments[key] = yield from _tagged(scanner, values, "\n", "</parameter>", ("<parameter=", "</function>"))
        yield from scanner.expect("</function>")
        yield from scanner.expect("</tool_call>")
        return [(name, arguments)]

    def around(self, name: str) -> tuple[str, str]:
        return f"<tool_call>\n<function={name}>\n", "</function>\n</tool_call>"


class GLM(ToolFormat):
    """Before GLM 4.7, a line break was the `gap` between tags."""

    openers = ("<tool_call>",)
    inner_markers = ("</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")

    def __init__(self, gap: str) -> None:
        self._gap = self.separator = gap
        around_key = ("<arg_key>", f"</arg_key>{gap}<arg_value>")
        self.syntax = Syntax(("", ""), around_key, "<", "", False, value_end=f"</arg_value>{gap}", inner=JSON)

    def is_used_by(self, template: str) -> bool:
        has_tags = "<tool_call>" in template and "<tool_calls>" not in template
        return has_tags and f"</arg_key>{self._gap}" in template.replace("\\n", "\n")

    def read(self, scanner: Scanner, tools: Tools) -> Waiting[list[Call]]:
        name, arguments = (yield from scanner.before("<")), {}
        while (yield from scanner.accept("<arg_key>")):
            key = yield from scanner.before("<")
            yield from scanner.expect("</arg_key>")
            yield from scanner.expect("<arg_value>")
            values = possible_values(tools.get(name, {}), key)
            arguments[key] = yield from _tagged(scanner, values, "", "</arg_value>", ("<arg_key>", "</tool_call>"))
        yield from scanner.expect("</tool_call>")
        return [(name, arguments)]

    def around(self, name: str) -> tuple[str, str]:
        return f"<tool_call>{name}{self._gap}", "</tool_call>"


class Gemma4(ToolFormat):
    openers, inner_markers, separator = ("<|tool_call>",), ("<tool_call|>", GEMMA_QUOTE), ""
    syntax = Syntax(("{", "}"), ("", ":"), NOT_IN_BARE_KEYS, is_spaced=False, is_sorted=True, quote=GEMMA_QUOTE)

    def is_used_by(self, template: str) -> bool:
        return "<|tool_call>" in template

    def read(self, scanner: Scanner, tools: Tools) -> Waiting[list[Call]]:
        yield from scanner.expect("call:")
        name = yield from scanner.before("{<")
        yield from scanner.expect("{")
        arguments = yield from read_members(scanner, ":", "}")
        yield from scanner.expect("<tool_call|>")
        return [(name, arguments)]

    def around(self, name: str) -> tuple[str, str]:
        return f"<|tool_call>call:{name}", "<tool_call|>"

    def fit(self, messages: list[Message], variables: dict[str, Any]) -> None:
        if variables["tools"]:
            variables["tools"] = [{"type": "function", "function": function_of(x)} for x in variables["tools"]]

    def finished(self, prompt: str) -> str:
        """After calls that came with text, the template ends the turn, and opens no other."""
        turns = prompt.removesuffix("<|channel>thought\n<channel|>")
        return f"{turns}<|turn>model\n{prompt[len(turns) :]}" if turns.endswith("<turn|>\n") else prompt


class FirstGemma4(Gemma4):
    """The template that Gemma 4 was first published with reads results only from the message that made the calls."""

    def is_used_by(self, template: str) -> bool:
        return super().is_used_by(template) and "tool_responses" in template and "tool_call_id" not in template

    def fit(self, messages: list[Message], variables: dict[str, Any]) -> None:
        super().fit(messages, variables)
        turns = with_results(messages)
        for message, results in turns:
            for call, own in zip(message.get("tool_calls", ()), results, strict=True):
                responses = [{"name": call["function"]["name"], "response": text_of(result)} for result in own]
                message.setdefault("tool_responses", []).extend(responses)
        messages[:] = [message for message, _ in turns]

    def mended(self, text: str) -> str:
        """The model's turn goes on after results, and this template opens it again."""
        return text.replace("<tool_response|><|turn>model\n", "<tool_response|>")


class LFM2(ToolFormat):
    """A list of calls in Python's spelling."""

    openers, inner_markers = ("<|tool_call_start|>",), ("<|tool_call_end|>",)
    start, end, after_text = "<|tool_call_start|>[", "]<|tool_call_end|>", ""
    syntax = Syntax(("(", ")"), ("", "="), NOT_IN_BARE_KEYS, inner=JSON)

    def is_used_by(self, template: str) -> bool:
        # The older templates never write a call.
        return any(sign in template for sign in ("<|tool_call_start|>", "<|tool_list_start|>", "List of tools: ["))

    def read(self, scanner: Scanner, tools: Tools) -> Waiting[list[Call]]:
        calls = []
        yield from scanner.expect("[")
        while not (yield from scanner.accept("]")):
            name = yield from scanner.before("(<")
            yield from scanner.expect("(")
            calls.append((name, (yield from read_members(scanner, "=", ")"))))
            yield from end_item(scanner, "]")
        yield from scanner.expect("<|tool_call_end|>")
        return calls

    def around(self, name: str) -> tuple[str, str]:
        return name, ""


def _tagged(scanner: Scanner, values: Values, padding: str, closer: str, followers: tuple[str, ...]) -> Waiting[Any]:
    """A value between tags has no quotes, so only its schema can tell the string "1" from the number."""
    start, kinds = scanner.at, values.kinds
    # Its own strings may hold any tag.
    if kinds & {"array", "object"} and values.is_stated and (yield from scanner.is_at("[", "{")):
        try:
            yield from read_value(scanner)
        except MalformedError:
            scanner.at = start
    # A closer that none of the `followers` comes after is part of the text.
    yield from scanner.up_to(closer)
    while not (yield from scanner.is_at(*followers)):
        yield from scanner.up_to(closer)
    text = scanner.text[start : scanner.at - len(closer)].removeprefix(padding).removesuffix(padding)
    if kinds == {"string"} or text in values.strings:
        return text
    try:
        value = parse_value(text)
    except MalformedError:
        return text
    is_meant = kind_of(value) in kinds or "string" not in kinds
    return value if is_meant and not isinstance(value, str) else text
