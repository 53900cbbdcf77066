"""`/v1/messages` and its `count_tokens`: Anthropic's protocol."""

from collections.abc import Iterator
from typing import ClassVar, Literal

import pydantic

from tilewright.errors import ContextLengthError
from tilewright.llm import Completion, Model, ToolCall
from tilewright.llm.text.completion import Delta
from tilewright.llm.text.generation import Generation
from tilewright.llm.text.messages import thinking_variables
from tilewright.server.errors import APIError
from tilewright.server.protocol import (
    JSON,
    Body,
    Exchange,
    Fields,
    Items,
    choose_model,
    dump,
    dump_arguments,
    field,
    function_call,
    function_tool,
    joined_texts,
    named_event,
    part_texts,
    reasoning_variables,
)

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class _Message(Fields):
    HARMLESS = ("cache_control",)

    role: Literal["user", "assistant", "system"]
    content: str | Items[JSON]


class _Tool(Fields):
    HARMLESS = ("cache_control", "eager_input_streaming", "defer_loading")
    # The other types are tools that Anthropic defines or runs.
    NEUTRAL: ClassVar = {"type": ["custom"], "allowed_callers": [["direct"]]}

    name: str
    description: str | None = None
    input_schema: JSON
    input_examples: Items[JSON] = []
    strict: bool = False

    def function(self) -> JSON:
        examples = "".join(f"\n\nExample input: {dump_arguments(each)}" for each in self.input_examples)
        return function_tool(self.name, (self.description or "") + examples or None, self.input_schema, self.strict)


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"] = "disabled"
    budget_tokens: int | None = pydantic.Field(default=None, ge=0)
    display: Literal["summarized", "omitted"] = "summarized"


class _Format(Fields):
    type: Literal["json_schema"]
    schema_: JSON = pydantic.Field(alias="schema")


class _Output(Fields):
    effort: str | None = None
    format: _Format | None = None


class _Conversation(Body):
    HARMLESS = ("metadata", "service_tier", "cache_control", "inference_geo", "speed", "diagnostics", "user_profile_id")
    NEUTRAL: ClassVar = {
        "context_management": [{}, {"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}],
        "mcp_servers": [[]],
    }

    messages: Items[_Message] = pydantic.Field(min_length=1)
    system: str | Items[JSON] = ""
    max_tokens: int | None = None
    stop_sequences: Items[str] | None = None
    tools: Items[_Tool] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking = _Thinking()
    output_config: _Output = _Output()
    chat_template_kwargs: JSON = {}

    def chat(self) -> list[JSON]:
        system = "\n\n".join(part_texts(self.system, "system"))
        chat: list[JSON] = [{"role": "system", "content": [system]}] if system else []
        for index, message in enumerate(self.messages):
            blocks = (
                [{"type": "text", "text": message.content}] if isinstance(message.content, str) else message.content
            )
            if not blocks and message.role == "user":
                raise APIError(400, f"messages.{index}.content is empty", param=f"messages.{index}.content")
            for at, block in enumerate(blocks):
                _add_block(chat, message.role, block, f"messages.{index}.content.{at}")
        return joined_texts(chat)

    def template_options(self) -> JSON:
        is_on = self.thinking.type != "disabled"
        variables = thinking_variables(is_on) | reasoning_variables(self.output_config.effort if is_on else None)
        tools = [tool.function() for tool in self.tools]
        return {"tools": tools or None, "chat_template_kwargs": variables | self.chat_template_kwargs}


class _Body(_Conversation):
    max_tokens: int


def _add_block(chat: list[JSON], role: str, block: JSON, where: str) -> None:
    """A tool's result is a message of its own. The other blocks join the last message, if that has their role."""
    kind = field(block, "type", str, where)
    if kind == "tool_result" and role == "user":
        text = "\n\n".join(part_texts(block.get("content") or "", f"{where}.content"))
        text = f"Error: {text}" if block.get("is_error") else text
        chat.append({"role": "tool", "tool_call_id": field(block, "tool_use_id", str, where), "content": text})
        return
    if not chat or chat[-1]["role"] != role:
        chat.append({"role": role, "content": []})
    message = chat[-1]
    if kind == "tool_use" and role == "assistant":
        call_id, name = field(block, "id", str, where), field(block, "name", str, where)
        message.setdefault("tool_calls", []).append(function_call(call_id, name, field(block, "input", dict, where)))
    elif kind == "thinking" and role == "assistant":
        message.setdefault("reasoning_content", []).append(field(block, "thinking", str, where))
    elif kind == "text":
        message["content"].append(field(block, "text", str, where))
    # Only Anthropic can read redacted thinking.
    elif kind != "redacted_thinking":
        problem = f"{where} is of type {kind[:80]!r}, and from the {role} this server takes only text and tool use"
        raise APIError(400, f"{problem}: no images or documents", param=where)


def count_tokens(data: bytes, model: Model, name: str) -> JSON:
    body = _Conversation.parse(data)
    choose_model(body.model, name, model)
    try:
        return {"input_tokens": len(model.chat_tokens(body.chat(), **body.template_options()))}
    except ContextLengthError as error:
        # To find that a prompt is too long is what the count is for.
        if not error.is_exact:
            raise
        return {"input_tokens": error.prompt_tokens}


class Messages(Exchange[_Body]):
    BODY = _Body
    ID_PREFIX = "msg_"

    def prepare(self) -> Iterator[Generation]:
        body, choice = self.body, self.body.tool_choice
        choices: JSON = {"any": "required", "tool": function_tool(choice.name, None, None)}
        self._has_started, self._blocks, self._open = False, 0, ""
        yield self.model.prepare(
            body.chat(),
            max_tokens=body.max_tokens,
            max_reasoning_tokens=body.thinking.budget_tokens,
            stop=body.stop_sequences,
            tool_choice=choices.get(choice.type, choice.type),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            schema=body.output_config.format.schema_ if body.output_config.format else None,
            **body.template_options(),
            adapter=self.adapter,
            **body.sampling(),
        )

    def whole(self) -> JSON:
        (completion,) = self.completions
        content = [_block("thinking", self._shown(completion.reasoning))] if completion.reasoning else []
        if completion.text or not (content or completion.tool_calls):
            content.append(_block("text", completion.text))
        content += map(_tool_use, completion.tool_calls)
        return self._message(len(completion.tokens)) | {"content": content} | self._stop(completion)

    def events(self, index: int, delta: Delta) -> str:
        events = ""
        # Not in the opening, since the cached tokens are known only once the prompt has been read.
        if not self._has_started:
            events, self._has_started = named_event("message_start", {"message": self._message(0)}), True
        if delta.reasoning:
            events += self._begin("thinking") + self._delta("thinking_delta", "thinking", self._shown(delta.reasoning))
        if delta.text:
            events += self._begin("text") + self._delta("text_delta", "text", delta.text)
        for call in delta.tool_calls:
            events += self._start(_tool_use(call) | {"input": {}})
            events += self._delta("input_json_delta", "partial_json", dump_arguments(call.arguments)) + self._end()
        return events

    def ending(self, index: int, completion: Completion) -> str:
        events = ("" if self._blocks else self._begin("text")) + self._end()
        delta = {"delta": self._stop(completion), "usage": self._usage(len(completion.tokens))}
        return events + named_event("message_delta", delta)

    def closing(self) -> str:
        return named_event("message_stop", {})

    def error_events(self, error: APIError) -> str:
        return named_event("error", self.error_body(error))

    @staticmethod
    def error_body(error: APIError) -> JSON:
        kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": error.message}, "request_id": None}

    def _shown(self, reasoning: str) -> str:
        return "" if self.body.thinking.display == "omitted" else reasoning

    def _begin(self, kind: str) -> str:
        return "" if self._open == kind else self._start(_block(kind, ""))

    def _start(self, block: JSON) -> str:
        events = self._end() + named_event("content_block_start", {"index": self._blocks, "content_block": block})
        self._blocks, self._open = self._blocks + 1, block["type"]
        return events

    def _delta(self, kind: str, name: str, text: str) -> str:
        delta = f'"index":{self._blocks - 1},"delta":{{"type":"{kind}","{name}":{dump(text)}}}'
        return f'event: content_block_delta\ndata: {{"type":"content_block_delta",{delta}}}\n\n'

    def _end(self) -> str:
        was_open, self._open = self._open, ""
        return named_event("content_block_stop", {"index": self._blocks - 1}) if was_open else ""

    def _stop(self, completion: Completion) -> JSON:
        if completion.finish_reason == "length":
            is_full = len(completion.tokens) < self.body.max_tokens
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif completion.finish_reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "end_turn" if completion.stop_string is None else "stop_sequence"
        stop = completion.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": stop, "stop_details": None, "container": None}

    def _message(self, made: int) -> JSON:
        usage = self._usage(made) | dict.fromkeys(("cache_creation", "inference_geo", "service_tier"))
        unset = dict.fromkeys(("stop_reason", "stop_sequence", "stop_details", "container"))
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.name}
        return {**head, "content": [], **unset, "usage": usage}

    def _usage(self, made: int) -> JSON:
        """This protocol counts the cached tokens beside the others, not among them."""
        request = self.generations[0].request
        return {
            "input_tokens": len(request.prompt) - request.cached_tokens,
            "cache_read_input_tokens": request.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": made,
            "output_tokens_details": None,
            "server_tool_use": None,
        }


def _block(kind: str, text: str) -> JSON:
    return {"type": kind, kind: text} | ({"signature": ""} if kind == "thinking" else {"citations": None})


def _tool_use(call: ToolCall) -> JSON:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments, "caller": {"type": "direct"}}
