"""Checks a conversation in OpenAI's form, and brings it to the form that chat templates read."""

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tilewright.llm.text.json_data import JsonCopier
from tilewright.llm.text.scanner import MalformedError, parse_json

Messages = Sequence[Mapping[str, Any]]
Message = dict[str, Any]

MAX_VALUES, MAX_DEPTH = 200_000, 100
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class Conversation(NamedTuple):
    """Plain data, which belongs to no caller."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    variables: dict[str, Any]
    # All of them, keys included.
    strings: list[str]

    @property
    def functions(self) -> dict[str, dict[str, Any]]:
        return {function_of(tool)["name"]: function_of(tool) for tool in self.tools}

    def certain_text(self) -> Iterator[str]:
        """What any template puts in the prompt. Many leave earlier reasoning out."""
        for message in self.messages:
            text = text_of(message)
            yield text.rpartition("</think>")[2] if message["role"] == "assistant" else text


def read_conversation(messages: Any, tools: Any, variables: Any) -> Conversation:
    copier = JsonCopier("the conversation", MAX_VALUES, MAX_DEPTH)
    messages, tools, variables = map(copier.copy, (messages, tools or [], variables or {}))
    if not messages:
        raise ValueError("the prompt is empty")
    if not isinstance(variables, dict):
        raise TypeError("chat_template_kwargs must be a mapping")
    if taken := variables.keys() & {"messages", "tools"}:
        raise ValueError(f"chat_template_kwargs cannot set {min(taken)!r}, which is an argument of its own")
    checked = [_message(message, f"message {index}") for index, message in enumerate(messages)]
    return Conversation(checked, _tools(tools), variables, copier.strings)


def text_of(message: Message) -> str:
    content = message.get("content", "")
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def function_of(item: dict[str, Any]) -> dict[str, Any]:
    """Of a tool or a call. Templates take one with or without OpenAI's wrapping."""
    return item.get("function", item)


def with_results(messages: list[Message]) -> list[tuple[Message, list[list[Message]]]]:
    """Each message, and the results of each of its calls, which are found by id or else by their order."""
    turns: list[tuple[Message, list[list[Message]]]] = []
    results: list[list[Message]] = []
    places, count = dict[str | None, int](), 0
    for message in messages:
        if results and message["role"] == "tool":
            place = places.get(message.get("tool_call_id", ""), count) if len(places) == len(results) else count
            results[min(place, len(results) - 1)].append(message)
            count += 1
        else:
            calls = message.get("tool_calls", ())
            results, places, count = [[] for _ in calls], {call.get("id"): at for at, call in enumerate(calls)}, 0
            turns.append((message, results))
    return turns


def _message(given: Any, where: str) -> Message:
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise ValueError(f"{where} must be a mapping with a 'role' and a 'content'")
    message = {key: value for key, value in given.items() if value is not None}
    content = message.get("content")
    if isinstance(content, list):
        message["content"] = [_part(part, where) for part in content] or ""
    elif not isinstance(content, str) and (content is not None or message["role"] == "user"):
        raise ValueError(f"{where} must have text as its 'content', or a list of text parts")
    if not isinstance(message.get("tool_calls", []), list):
        raise ValueError(f"{where} must have a list as its 'tool_calls'")
    if message.get("tool_calls"):
        message["tool_calls"] = [_call(call, where) for call in message["tool_calls"]]
    else:
        message.pop("tool_calls", None)
    for key in ("tool_call_id", *REASONING_KEYS):
        if not isinstance(message.get(key, ""), str):
            raise ValueError(f"{where} must have text as its {key!r}")
    if names := [key for key in REASONING_KEYS if key in message]:
        message = {"thinking": message[names[0]], **message, "reasoning_content": message[names[0]]}
    return message


def _part(part: Any, where: str) -> dict[str, Any]:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind not in ("text", None):
        raise ValueError(
            f"{where} has a part of type {reprlib.repr(kind)}; only text is supported, not images or sound"
        )
    if kind is None or not isinstance(part.get("text"), str):
        raise ValueError(f"{where} has a part that is not {{'type': 'text', 'text': ...}}")
    return {"type": "text", "text": part["text"]}


def _call(call: Any, where: str) -> dict[str, Any]:
    if not _is_named(call) or not isinstance(call.get("id") or "", str):
        raise ValueError(
            f"{where} has a tool call that is not {{'id': ..., 'function': {{'name': ..., 'arguments': ...}}}}"
        )
    call = {key: value for key, value in call.items() if value is not None}
    # As a `ToolCall` is.
    if "function" not in call:
        function = {key: call.pop(key) for key in ("name", "arguments") if key in call}
        call |= {"type": "function", "function": function}
    arguments = call["function"].get("arguments") or {}
    try:
        arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
    except MalformedError as error:
        raise ValueError(f"{where} has a tool call whose arguments are not valid JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise ValueError(f"{where} has a tool call whose arguments are not a JSON object")
    call["function"]["arguments"] = JsonCopier(f"a tool call of {where}", MAX_VALUES, MAX_DEPTH).copy(arguments)
    return call


def _tools(tools: Any) -> list[dict[str, Any]]:
    form = "{'type': 'function', 'function': {'name': ..., 'parameters': ...}}"
    if not isinstance(tools, list):
        raise TypeError(f"tools must be a list of {form}")
    names = set()
    for index, tool in enumerate(tools):
        if not _is_named(tool) or tool.get("type", "function") != "function":
            raise ValueError(f"tool {index} must be {form}")
        if not isinstance(function_of(tool).get("parameters") or {}, dict):
            raise ValueError(f"tool {index} must have a JSON Schema as its 'parameters'")
        if function_of(tool).get("strict") not in (None, False, True):
            raise ValueError(f"tool {index} must have true or false as its 'strict'")
        if (name := function_of(tool)["name"]) in names:
            raise ValueError(f"two tools are named {reprlib.repr(name)}")
        names.add(name)
    return tools


def _is_named(item: Any) -> bool:
    function = function_of(item) if isinstance(item, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str) and bool(function["name"])


def thinking_variables(is_on: bool) -> dict[str, Any]:
    """The templates of Qwen and SmolLM read the first, and those of Granite and DeepSeek the second."""
    return {"enable_thinking": is_on, "thinking": is_on}
