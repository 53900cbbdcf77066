"""gpt-oss's format. A reply is a series of messages, each with a channel, and a call is one that has a recipient."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tilewright.llm.text.formats.base import Call, Literal, ToolFormat, Tools, to_json
from tilewright.llm.text.lark import ANY_TEXT, Rules, either, plain
from tilewright.llm.text.messages import Message, function_of, text_of, with_results
from tilewright.llm.text.scanner import MalformedError, Scanner, Waiting

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
# A prompt ends with this, and each later message of the reply starts with it.
TURN = START + "assistant"

# The model knows three, and cannot do without.
_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


class Header(NamedTuple):
    channel: str
    recipient: str = ""


def read_header(scanner: Scanner) -> Waiting[Header]:
    """Passes nothing of text that has none, and gives it the final channel."""
    if not (yield from scanner.is_at(START, CHANNEL, "to=")):
        return Header("final")
    start = scanner.at
    try:
        text = yield from scanner.up_to(MESSAGE)
    except MalformedError:
        # One that was cut off says nothing, unless it had begun a call.
        is_empty = re.fullmatch(r"(\s*+<\|\w++\|>\w*+)*+\s*+", scanner.text[start:])
        scanner.at = len(scanner.text) if is_empty else start
        return Header("final")
    # Models sometimes start a header twice.
    channels, recipients = re.findall(r"<\|channel\|>\s*(\w*)", text), re.findall(r"to=([^\s<]+)", text)
    return Header(["final", *channels][-1], next((name for name in reversed(recipients) if name != "assistant"), ""))


class Harmony(ToolFormat):
    # The token that ends a call also ends the reply.
    openers, inner_markers, separator = (), (START, CHANNEL, CONSTRAIN, MESSAGE, END), None

    def is_used_by(self, template: str) -> bool:
        return all(marker in template for marker in (CHANNEL, MESSAGE, "<|call|>"))

    def read(self, scanner: Scanner, tools: Tools) -> Waiting[list[Call]]:
        """From the start of a message."""
        header = yield from read_header(scanner)
        if not header.recipient or not isinstance(arguments := (yield from scanner.json()), dict):
            raise MalformedError
        return [(header.recipient.removeprefix("functions."), arguments)]

    def around(self, name: str) -> tuple[str, str]:
        return f"{CHANNEL}commentary to=functions.{name} {CONSTRAIN}json{MESSAGE}", ""

    def fit(self, messages: list[Message], variables: dict[str, Any]) -> None:
        messages[:] = _one_call_each(messages)
        effort = variables.get("reasoning_effort", "none" if variables.get("enable_thinking") is False else None)
        if isinstance(effort, str):
            variables["reasoning_effort"] = _EFFORTS.get(effort, effort)
        if variables["tools"]:
            variables["tools"] = [{"type": "function", "function": _fitted(function_of(x))} for x in variables["tools"]]

    def grammar(self, arguments: Mapping[str, str], is_single: bool, literal: Literal, omitted: str = "") -> str:
        """The recipient comes after the channel, as models write it, or before, as the template does."""
        channel = f'{literal(CHANNEL)} ("commentary" | "analysis")'
        body = f'(" "? ({literal(CONSTRAIN)})? "json")? {literal(MESSAGE)}'
        recipients = {plain(f" to=functions.{name}"): rule for name, rule in arguments.items()}
        return either(*(f"({channel} {to} | {to} {channel}) {body} {rule}" for to, rule in recipients.items()))

    def reply_grammar(self, rules: Rules, arguments: Mapping[str, str], answer: str | None, is_continued: bool) -> str:
        """Reasoning, and then a call or the `answer`. If that is ANY_TEXT, text may also come before a call."""
        literal, is_free = rules.literal, answer == ANY_TEXT
        channels = '("analysis" | "commentary" | "final")' if is_free else '"analysis"'
        header, more = f"{literal(CHANNEL)} {channels} {literal(MESSAGE)}", f"{rules.up_to(END)} {literal(TURN)}"
        endings = [self.grammar(arguments, True, literal)] if arguments else []
        if is_free:
            endings.append(f"{header} ({ANY_TEXT})?")
        elif answer:
            constraint = f'(" "? {literal(CONSTRAIN + "json")})?'
            endings.append(f"{literal(CHANNEL + 'final')} {constraint} {literal(MESSAGE)} {answer}")
        messages = f"({header} {more})* {either(*endings)}"
        return f"({ANY_TEXT})? | {more} {messages}" if is_continued else messages


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    """The template writes only a message's first call, and takes each result for that of the last call before it."""
    for message, results in with_results(messages):
        if not results:
            yield message
            continue
        # It also refuses a preamble beside reasoning, and writes either as analysis.
        thought = "\n\n".join(filter(None, [message.get("thinking"), text_of(message)]))
        for index, (call, own) in enumerate(zip(message["tool_calls"], results, strict=True)):
            yield {"role": "assistant", "tool_calls": [call]} | ({"thinking": thought} if thought and not index else {})
            yield from own


def _fitted(function: dict[str, Any]) -> dict[str, Any]:
    """The template fails with no description, and where a list of choices has a default that is not text."""
    properties = (function.get("parameters") or {}).get("properties")
    for schema in properties.values() if isinstance(properties, dict) else ():
        is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
        if is_choice and not isinstance(schema.get("default", ""), str):
            schema["default"] = to_json(schema["default"])
    return function | {"description": function.get("description") or ""}
