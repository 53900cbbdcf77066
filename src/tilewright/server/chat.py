"""`/v1/chat/completions`."""

from collections.abc import Iterator
from typing import ClassVar, Literal

import pydantic

from tilewright.llm import Completion, TokenLogprob, ToolCall
from tilewright.llm.text.completion import Delta
from tilewright.llm.text.generation import Generation
from tilewright.server.errors import APIError
from tilewright.server.protocol import (
    JSON,
    ChoicesBody,
    ChoicesExchange,
    Fields,
    Items,
    dump,
    dump_arguments,
    field,
    function_call,
    part_texts,
    reasoning_variables,
    token_logprobs,
)

_ROLES = ("system", "developer", "user", "assistant", "tool")


class _Schema(Fields):
    HARMLESS = ("name", "description", "strict")

    schema_: JSON = pydantic.Field({}, alias="schema")


class _Format(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Schema | None = None

    def required_schema(self) -> JSON | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise APIError(400, "response_format has a json_schema if, and only if, that is its type")
        if self.json_schema:
            return self.json_schema.schema_
        return {"type": "object"} if self.type == "json_object" else None


class _Reasoning(Fields):
    HARMLESS = ("summary",)

    effort: str | None = None


class _Body(ChoicesBody):
    HARMLESS = (
        "user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "prompt_cache_key",
        "prompt_cache_options", "prompt_cache_retention", "cache_prompt",
    )  # fmt: skip
    NEUTRAL: ClassVar = {
        "modalities": [["text"]],
        "verbosity": ["medium"],
        "functions": [[]],
        "function_call": ["none"],
        "echo": [False],
        "skip_special_tokens": [True],
    }

    messages: Items[JSON] = pydantic.Field(min_length=1)
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: Items[JSON] | None = None
    tool_choice: str | JSON | None = None
    parallel_tool_calls: bool | None = None
    response_format: _Format = _Format()
    reasoning_effort: str | None = None
    reasoning: _Reasoning = _Reasoning()
    chat_template_kwargs: JSON = {}


class Chat(ChoicesExchange[_Body]):
    BODY = _Body
    ID_PREFIX = "chatcmpl-"
    OBJECT, CHUNK_OBJECT = "chat.completion", "chat.completion.chunk"

    def prepare(self) -> Iterator[Generation]:
        body = self.body
        if body.top_logprobs and not body.logprobs:
            raise APIError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        self.is_slow, self._calls_sent = body.logprobs, [0] * body.n
        variables = reasoning_variables(body.reasoning_effort or body.reasoning.effort) | body.chat_template_kwargs
        return self.samples(
            [[_message(message, f"messages.{index}") for index, message in enumerate(body.messages)]],
            max_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
            tools=body.tools or None,
            tool_choice=body.tool_choice,
            parallel_tool_calls=body.parallel_tool_calls,
            schema=body.response_format.required_schema(),
            chat_template_kwargs=variables or None,
        )

    def choice(self, index: int, completion: Completion) -> JSON:
        text = completion.text or (None if completion.tool_calls else "")
        message: JSON = {"role": "assistant", "content": text, "refusal": None, "annotations": []}
        message |= _reasoning(completion.reasoning)
        if completion.tool_calls:
            message["tool_calls"] = list(map(_call, completion.tool_calls))
        logprobs = self._logprobs(completion.logprobs or [])
        return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": completion.finish_reason}

    def opening(self) -> str:
        return "".join(self._chunk(index, {"role": "assistant", "content": ""}) for index in range(self.choices))

    def events(self, index: int, delta: Delta) -> str:
        text, reasoning, calls, logprobs = delta
        if not (reasoning or calls or logprobs):
            choice = f'{{"index":{index},"delta":{{"content":{dump(text)}}},"logprobs":null,"finish_reason":null}}'
            return self.chunk(choice) if text else ""
        # Many clients read only one kind from a chunk.
        changes = [_reasoning(reasoning), {"content": text} if text else {}]
        for call in calls:
            changes.append({"tool_calls": [{"index": self._calls_sent[index], **_call(call)}]})
            self._calls_sent[index] += 1
        *earlier, last = list(filter(None, changes)) or [{}]
        last_chunk = self._chunk(index, last, self._logprobs(logprobs))
        return "".join(self._chunk(index, change) for change in earlier) + last_chunk

    def ending(self, index: int, completion: Completion) -> str:
        return self._chunk(index, {}, finish_reason=completion.finish_reason)

    def _chunk(self, index: int, change: JSON, logprobs: JSON | None = None, finish_reason: str | None = None) -> str:
        return self.chunk(dump({"index": index, "delta": change, "logprobs": logprobs, "finish_reason": finish_reason}))

    def _logprobs(self, logprobs: list[TokenLogprob]) -> JSON | None:
        return {"content": token_logprobs(self.model, logprobs), "refusal": None} if self.body.logprobs else None


def _message(given: JSON, where: str) -> JSON:
    """Clients send back whatever a reply had, so a key that no template reads is dropped."""
    role = field(given, "role", str, where)
    if role not in _ROLES:
        raise APIError(400, f"{where}.role must be one of {', '.join(_ROLES)}", param=f"{where}.role")
    for name in ("audio", "images", "function_call"):
        if given.get(name):
            raise APIError(400, f"{where}.{name} is not supported", "unsupported_parameter", f"{where}.{name}")
    content = given.get("refusal") if given.get("content") is None else given["content"]
    if content is not None and not isinstance(content, str):
        texts = part_texts(content, f"{where}.content", ("text", "refusal"))
        content = [{"type": "text", "text": text} for text in texts]
    return {
        "role": role,
        "content": content,
        "reasoning_content": given.get("reasoning_content") or given.get("reasoning") or None,
        "tool_calls": given.get("tool_calls") or None,
        "tool_call_id": given.get("tool_call_id"),
        "name": given.get("name"),
    }


def _reasoning(text: str) -> JSON:
    return {"reasoning_content": text, "reasoning": text} if text else {}


def _call(call: ToolCall) -> JSON:
    return function_call(call.id, call.name, dump_arguments(call.arguments))
