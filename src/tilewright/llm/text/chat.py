"""A conversation to its prompt, and what the model's template says of the reply."""

import functools
import json
import re
import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

from tilewright.llm.text.chat_template import ChatTemplate
from tilewright.llm.text.escaping import Escaper
from tilewright.llm.text.messages import Conversation, Message, text_of
from tilewright.llm.text.reply_parser import ANSWER_TAGS, THINKING, ReplyShape
from tilewright.llm.text.tokenizer import Tokenizer
from tilewright.llm.text.tool_formats import FORMATS

# The most in a conversation, for each token of the context, and whatever the context.
CHARACTERS_PER_TOKEN, CHARACTERS_AT_LEAST = 32, 1 << 21
# Where a continued message ends. The space shows whether the template trims it.
_END = f"E{secrets.token_hex(8)} "

# Conversations that show what a template does with each role.
_USER, _ASSISTANT = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {}}}
_RESULT = {"role": "tool", "name": "f", "tool_call_id": _CALL["id"], "content": "c"}
_PROBES: dict[str, list[Message]] = {
    "user": [_USER],
    "system": [{"role": "system", "content": "d"}, _USER],
    "developer": [{"role": "developer", "content": "d"}, _USER],
    "assistant": [_USER, _ASSISTANT, _USER],
    "tool": [_USER, {"role": "assistant", "content": "", "tool_calls": [_CALL]}, _RESULT],
}


class ChatPrompt(NamedTuple):
    ids: list[int]
    # Without its tools.
    shape: ReplyShape


class Chat:
    """For one template. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._tokenizer, self._template = tokenizer, template
        source, added = template.source, tokenizer.added_tokens
        self.tool_format = next((form for form in FORMATS if form.is_used_by(source)), None)
        self.takes_tools = bool(re.search(r"\btools\b", source))
        named = [pair for pair in THINKING if pair.opener in source or pair.closer in source]
        # Whether the template expects reasoning. It is parsed, too, if only the vocabulary does.
        self.reasons = bool(named)
        self._thinking = next(iter(named or [pair for pair in THINKING if pair.opener in added]), None)
        self._answer_tags = ANSWER_TAGS if named and "".join(ANSWER_TAGS) in source else None
        form = self.tool_format
        # What carries meaning in an assistant's text, even as a special token.
        self.markers = {*(self._thinking or ()), *((*form.openers, *form.inner_markers) if form else ())}
        self._has_developer = bool(re.search("""['"]developer['"]""", source))
        self._takes_parts: dict[str, bool] = {}

    def prompt(self, conversation: Conversation, context: int) -> ChatPrompt:
        self._require_size(conversation, context)
        escaper, last = self._escaper, conversation.messages[-1]
        is_continued = last["role"] == "assistant" and "add_generation_prompt" not in conversation.variables
        if is_continued and "tool_calls" in last:
            raise ValueError("the last message calls tools, so it cannot be continued; add their results after it")
        messages = [self._adapted(message) for message in conversation.messages]
        if conversation.tools and self.tool_format and self.tool_format.has_tools_in_system:
            if messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": ""})
            functions = json.dumps(list(conversation.functions.values()), ensure_ascii=False)
            messages[0]["tools"] = escaper.marked(functions)
        if is_continued:
            content = messages[-1].setdefault("content", "")
            holder, key = (messages[-1], "content") if isinstance(content, str) else (content[-1], "text")
            holder[key] += _END
        variables = {"add_generation_prompt": not is_continued, "tools": escaper.marked(conversation.tools) or None}
        text = self._render(messages, variables | escaper.marked(conversation.variables))
        if is_continued:
            text, found, rest = text.rpartition(_END.strip())
            if not found:
                raise ValueError("the model's chat template leaves the last message out, so it cannot be continued")
            text = text if rest.startswith(" ") else text.rstrip()
        text = escaper.needed_marks(text)
        ids = self._tokenizer.encode_marked(text, self._controls, context)
        return ChatPrompt(ids, self._shape(text, text_of(last) if is_continued else ""))

    def _require_size(self, conversation: Conversation, context: int) -> None:
        self._tokenizer.require_room("".join(conversation.certain_text()), context)
        limit = max(CHARACTERS_PER_TOKEN * context, CHARACTERS_AT_LEAST)
        if (count := sum(map(len, conversation.strings))) > limit:
            raise ValueError(f"the conversation has {count:,} characters, past the limit of {limit:,}")
        # Each gets a mark, so this keeps the marked text to about twice the limit.
        if (count := sum(text.count("<") + text.count("[") for text in conversation.strings)) > limit // 16:
            raise ValueError(f"the conversation has {count:,} of '<' and '[', past the limit of {limit // 16:,}")

    def _shape(self, prompt: str, continued: str) -> ReplyShape:
        if not (thinking := self._thinking):
            return ReplyShape(is_continued=bool(continued))
        tags = self._answer_tags
        if continued:
            is_open = continued.rfind(thinking.opener) > continued.rfind(thinking.closer)
            return ReplyShape(thinking if is_open else None, is_open, is_continued=True, answer_tags=tags)
        end = prompt.rstrip()
        may_think = not end.endswith(thinking.closer)
        return ReplyShape(thinking if may_think else None, end.endswith(thinking.opener), answer_tags=tags)

    def _adapted(self, given: Message) -> Message:
        """A marked copy, without what this template would drop or misread."""
        escaper, form = self._escaper, self.tool_format
        role = "system" if given["role"] == "developer" and not self._has_developer else given["role"]
        message = escaper.marked({**given, "role": role, "content": None})
        if (content := given.get("content")) is None:
            del message["content"]
        else:
            content = content if isinstance(content, str) or self._reads_parts(role) else text_of(given)
            message["content"] = escaper.marked(content, keeps_markers=role == "assistant")
        calls = message.get("tool_calls", [])
        for holder, key in [(message, "tool_call_id"), *((call, "id") for call in calls)]:
            if form and key in holder:
                holder[key] = form.fit_id(holder[key])
        if calls and "tool_calls" not in self._template.source:
            if not form:
                raise ValueError("this model's chat template has no place for tool calls")
            written = form.write([(call["function"]["name"], call["function"]["arguments"]) for call in calls])
            message["content"] = "\n".join(filter(None, [text_of(message), written]))
        return message

    def _render(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        variables = {**self._tokenizer.named_tokens, **variables}
        # Some templates need a content where OpenAI's form has none, and others tell the two apart.
        is_partial = any("content" not in message for message in messages)
        if is_partial and (text := self._template.attempt(messages, variables)) is not None:
            return text
        return self._template.render([{**x, "content": x.get("content", "")} for x in messages], variables)

    def _probe(self, messages: list[Message]) -> str:
        return self._template.attempt(messages, self._tokenizer.named_tokens) or ""

    def _reads_parts(self, role: str) -> bool:
        """Other templates fail on a list, skip it, or print it."""
        if role in _PROBES and role not in self._takes_parts:
            parts = [{"type": "text", "text": "31415"}, {"type": "text", "text": "27182"}]
            text = self._probe([{**x, "content": parts} if x["role"] == role else x for x in _PROBES[role]])
            self._takes_parts[role] = bool(re.search(r"31415\s*27182", text))
        return self._takes_parts.get(role, False)

    @functools.cached_property
    def _controls(self) -> frozenset[str]:
        """The special tokens, and other added ones that the template puts around turns, as DeepSeek's and Qwen's do."""
        added = self._tokenizer.added_tokens
        special = {name for name in added if added[name].is_special}
        others = [name for name in added.keys() - special - self.markers if name.strip()]
        turns = "\0".join(self._probe(_PROBES[role]) for role in ("system", "assistant", "tool")) if others else ""
        return frozenset({*special, *(name for name in others if name in turns and not name.isalnum())})

    @functools.cached_property
    def _escaper(self) -> Escaper:
        return Escaper(self._controls, self.markers, self._template.source)
