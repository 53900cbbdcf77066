"""`/v1/responses`, with no state: nothing is stored, so each request brings the whole conversation."""

import itertools
import time
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

import pydantic

from tilewright.llm import Completion, ToolCall
from tilewright.llm.text.completion import Delta
from tilewright.llm.text.generation import Generation
from tilewright.server.errors import APIError
from tilewright.server.protocol import (
    JSON,
    Body,
    Exchange,
    Fields,
    Items,
    dump,
    dump_arguments,
    field,
    function_call,
    function_tool,
    joined_texts,
    named_event,
    new_id,
    part_texts,
    reasoning_variables,
    token_logprobs,
)

_TEXT_PARTS = ("input_text", "output_text", "text", "refusal")
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


class _Function(Fields):
    HARMLESS = ("type", "defer_loading", "output_schema", "allowed_callers")

    name: str
    description: str | None = None
    parameters: JSON | None = None
    strict: bool = False


class _Format(Fields):
    HARMLESS = ("strict",)

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "reply"
    description: str | None = None
    schema_: JSON | None = pydantic.Field(default=None, alias="schema")

    def required_schema(self) -> JSON | None:
        if (self.type == "json_schema") != (self.schema_ is not None):
            raise APIError(400, "text.format has a schema if, and only if, its type is json_schema")
        return {"type": "object"} if self.type == "json_object" else self.schema_

    def echo(self) -> JSON:
        more = {"name": self.name, "description": self.description, "schema": self.schema_, "strict": True}
        return {"type": self.type} | (more if self.type == "json_schema" else {})


class _Text(Fields):
    NEUTRAL: ClassVar = {"verbosity": ["medium"]}

    format: _Format = _Format()


class _Reasoning(Fields):
    HARMLESS = ("summary", "generate_summary")

    effort: str | None = None


class _Body(Body):
    # max_tool_calls counts only built-in tools. With truncation or without, a prompt past the context is refused.
    HARMLESS = (
        "user", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_options",
        "prompt_cache_retention", "client_metadata", "stream_options", "max_tool_calls", "truncation",
    )  # fmt: skip
    NEUTRAL: ClassVar = {"background": [False], "context_management": [[]]}

    input: str | Items[JSON]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: Items[JSON] = []
    tool_choice: str | JSON = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    include: Items[str] = []
    top_logprobs: int = 0
    metadata: JSON = {}
    chat_template_kwargs: JSON = {}


class Responses(Exchange[_Body]):
    BODY = _Body
    ID_PREFIX = "resp_"

    def prepare(self) -> Iterator[Generation]:
        body = self.body
        # Agents offer tools that only OpenAI can run, such as web search, and work without them.
        offered = ((tool, f"tools.{index}") for index, tool in enumerate(body.tools))
        self._tools = [_Function.read(*pair) for pair in offered if field(pair[0], "type", str, pair[1]) == "function"]
        self.is_slow = bool(body.top_logprobs) or "message.output_text.logprobs" in body.include
        # These are sent back, and a number such as 1e999 cannot be.
        dump([body.metadata, body.tools, body.tool_choice, body.text.format.schema_])
        self._numbers = itertools.count()
        self._output: list[JSON] = []
        # The item that is being written, and its text and logprobs so far.
        self._open: JSON | None = None
        self._pieces: list[str] = []
        self._logprobs: list[JSON] = []
        yield self.model.prepare(
            _messages(body),
            max_tokens=body.max_output_tokens,
            logprobs=body.top_logprobs if self.is_slow else None,
            tools=[function_tool(**dict(tool)) for tool in self._tools] or None,
            tool_choice=_tool_choice(body.tool_choice),
            parallel_tool_calls=body.parallel_tool_calls,
            schema=body.text.format.required_schema(),
            chat_template_kwargs=reasoning_variables(body.reasoning.effort) | body.chat_template_kwargs or None,
            adapter=self.adapter,
            **body.sampling(),
        )

    def whole(self) -> JSON:
        (completion,) = self.completions
        self.events(0, Delta(completion.text, completion.reasoning, completion.tool_calls, completion.logprobs or []))
        self.ending(0, completion)
        return self._finished(completion)

    def opening(self) -> str:
        response = self._response("in_progress")
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def events(self, index: int, delta: Delta) -> str:
        events, logprobs = "", token_logprobs(self.model, delta.logprobs)
        if delta.reasoning:
            events += self._begin("reasoning")
            self._pieces.append(delta.reasoning)
            events += self._part_event("reasoning_text.delta", delta=delta.reasoning)
        if delta.text:
            events += self._begin("message")
            self._pieces.append(delta.text)
            events += self._part_event("output_text.delta", delta=delta.text, logprobs=logprobs)
        self._logprobs += logprobs
        return events + "".join(map(self._call, delta.tool_calls))

    def ending(self, index: int, completion: Completion) -> str:
        empty = "" if self._output else self._begin("message")
        return empty + self._end("incomplete" if completion.finish_reason == "length" else "completed")

    def closing(self) -> str:
        response = self._finished(self.completions[0])
        return self._event(response["status"], response=response)

    def error_events(self, error: APIError) -> str:
        # OpenAI's event has the error's fields at the top, and that of Open Responses has them under "error".
        body = self.error_body(error)
        fields = {name: body["error"][name] for name in ("code", "message", "param")}
        response = self._response("failed") | {"error": {"code": "server_error", "message": error.message}}
        first = named_event("error", {"sequence_number": next(self._numbers), **fields, **body})
        return first + self._event("failed", response=response)

    def _event(self, kind: str, **fields: Any) -> str:
        if not self.body.stream:
            return ""
        return named_event(f"response.{kind}", {"sequence_number": next(self._numbers), **fields})

    def _item_event(self, kind: str, **fields: Any) -> str:
        return self._event(kind, output_index=len(self._output) - 1, **fields)

    def _part_event(self, kind: str, **fields: Any) -> str:
        return self._item_event(kind, item_id=self._output[-1]["id"], content_index=0, **fields)

    def _begin(self, kind: str) -> str:
        if self._open and self._open["type"] == kind:
            return ""
        events, is_message = self._end("completed"), kind == "message"
        self._open = {"type": kind, "id": new_id("msg_" if is_message else "rs_"), "status": "in_progress"}
        self._open |= {"role": "assistant", "content": []} if is_message else {"summary": [], "content": []}
        self._output.append(self._open)
        events += self._item_event("output_item.added", item=self._open)
        return events + self._part_event("content_part.added", part=_part(kind, "", []))

    def _end(self, status: str) -> str:
        item, self._open = self._open, None
        if item is None:
            return ""
        part = _part(item["type"], "".join(self._pieces), self._logprobs)
        self._pieces, self._logprobs = [], []
        item |= {"status": status, "content": [part]}
        done = {name: part[name] for name in ("text", "logprobs") if name in part}
        events = self._part_event(f"{part['type']}.done", **done) + self._part_event("content_part.done", part=part)
        return events + self._item_event("output_item.done", item=item)

    def _call(self, call: ToolCall) -> str:
        events, arguments, item_id = self._end("completed"), dump_arguments(call.arguments), new_id("fc_")
        item = {"type": "function_call", "id": item_id, "call_id": call.id, "name": call.name}
        self._output.append(item | {"arguments": arguments, "status": "completed"})
        events += self._item_event("output_item.added", item=item | {"arguments": "", "status": "in_progress"})
        events += self._item_event("function_call_arguments.delta", item_id=item_id, delta=arguments)
        events += self._item_event("function_call_arguments.done", item_id=item_id, name=call.name, arguments=arguments)
        return events + self._item_event("output_item.done", item=self._output[-1])

    def _finished(self, completion: Completion) -> JSON:
        prompt, made, thought = completion.prompt_tokens, len(completion.tokens), completion.reasoning
        thinking = len(self.model.tokenize(thought)) - len(self.model.tokenize("")) if thought else 0
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": completion.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": made,
            "output_tokens_details": {"reasoning_tokens": min(thinking, made)},
            "total_tokens": prompt + made,
        }
        if completion.finish_reason == "length":
            return self._response("incomplete") | {
                "usage": usage,
                "incomplete_details": {"reason": "max_output_tokens"},
            }
        return self._response("completed") | {"usage": usage, "completed_at": int(time.time())}

    def _response(self, status: str) -> JSON:
        body, sampling = self.body, self.generations[0].request.sampling
        unset = (
            "completed_at", "incomplete_details", "error", "usage", "previous_response_id", "max_tool_calls",
            "safety_identifier", "prompt_cache_key",
        )  # fmt: skip
        echoed = "instructions", "tool_choice", "parallel_tool_calls", "max_output_tokens", "top_logprobs", "metadata"
        used = "temperature", "top_p", "presence_penalty", "frequency_penalty"
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "status": status,
            "model": self.name,
            "output": self._output,
            **dict.fromkeys(unset),
            **{name: getattr(body, name) for name in echoed},
            **{name: getattr(sampling, name) for name in used},
            "tools": [{"type": "function", **dict(tool)} for tool in self._tools],
            "text": {"format": body.text.format.echo()},
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
            "truncation": "disabled",
            "store": False,
            "background": False,
            "service_tier": "default",
        }


def _part(kind: str, text: str, logprobs: list[JSON]) -> JSON:
    if kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}


def _tool_choice(choice: str | JSON) -> str | JSON:
    if isinstance(choice, str):
        return choice
    if choice.get("type") != "function":
        raise APIError(400, "tool_choice must be auto, none, required or a function", param="tool_choice")
    return function_tool(field(choice, "name", str, "tool_choice"), None, None)


def _messages(body: _Body) -> list[JSON]:
    """A turn of the assistant comes as several items: reasoning, text and calls. Templates take it as one message."""
    messages: list[JSON] = [{"role": "system", "content": [body.instructions]}] if body.instructions else []
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    for index, item in enumerate(items):
        where, kind = f"input.{index}", item.get("type") or "message"
        if kind == "message":
            if (role := _ROLES.get(field(item, "role", str, where))) is None:
                raise APIError(400, f"{where}.role must be one of {', '.join(_ROLES)}", param=f"{where}.role")
            text = "\n".join(part_texts(item.get("content"), f"{where}.content", _TEXT_PARTS))
            # Many templates also take only one system message.
            _turn(messages, role, is_new=role == "user")["content"].append(text)
        elif kind == "reasoning":
            parts = item.get("content") or item.get("summary") or []
            text = "\n".join(part_texts(parts, f"{where}.content", ("reasoning_text", "summary_text")))
            if text:
                _turn(messages, "assistant").setdefault("reasoning_content", []).append(text)
        elif kind == "function_call":
            call = function_call(*(field(item, name, str, where) for name in ("call_id", "name", "arguments")))
            _turn(messages, "assistant").setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            text = "\n".join(part_texts(item.get("output"), f"{where}.output", _TEXT_PARTS))
            messages.append({"role": "tool", "tool_call_id": field(item, "call_id", str, where), "content": text})
        else:
            raise APIError(400, f"{where} is of type {str(kind)[:80]!r}, which is not supported", param=where)
    if not messages:
        raise APIError(400, "input is empty", param="input")
    return joined_texts(messages)


def _turn(messages: list[JSON], role: str, is_new: bool = False) -> JSON:
    if is_new or not messages or messages[-1]["role"] != role:
        messages.append({"role": role, "content": []})
    return messages[-1]
