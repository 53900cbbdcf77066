"""A conversation to its prompt, and what the model's template says of the reply."""

import functools
import re
import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

from tilewright.llm.text.chat_template import ChatTemplate
from tilewright.llm.text.escaping import MARK, Escaper
from tilewright.llm.text.formats import FORMATS
from tilewright.llm.text.formats.base import system_message
from tilewright.llm.text.formats.harmony import TURN, Harmony
from tilewright.llm.text.lark import pieces
from tilewright.llm.text.messages import Conversation, Message, text_of
from tilewright.llm.text.reply_parser import ANALYSIS, ANSWER_TAGS, THINKING, ReplyShape
from tilewright.llm.text.tokenizer import Tokenizer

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


class Chats:
    """Gives each conversation its template's `Chat`. `instead` says what a model with no template takes."""

    def __init__(self, tokenizer: Tokenizer, instead: str) -> None:
        self._tokenizer, self._instead = tokenizer, instead
        self._chat_of = functools.cache(functools.partial(Chat, tokenizer))

    def __call__(self, conversation: Conversation) -> "Chat":
        if (template := self._tokenizer.template) is None:
            raise ValueError(f"this model has no chat template; give it {self._instead}")
        chat = self._chat_of(template.for_tools if conversation.tools and template.for_tools else template)
        if conversation.tools and not chat.takes_tools:
            raise ValueError("this model's chat template has no place for tools, so the model would never see them")
        return chat


class Chat:
    """For one template. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._tokenizer, self._template = tokenizer, template
        source, added = template.source, tokenizer.added_tokens
        form = self.tool_format = next((form for form in FORMATS if form.is_used_by(source)), None)
        self._reads_tools = bool(re.search(r"\btools\b", source))
        # A model that was only distilled from one that calls tools has its template, and not its tokens.
        self.takes_tools = self._reads_tools or bool(form and form.describe([]) and form.openers[0] in added)
        named = [pair for pair in THINKING if pair.opener in source or pair.closer in source]
        named = [ANALYSIS] if isinstance(form, Harmony) else named
        # Whether the template expects reasoning. It is parsed, too, if only the vocabulary does.
        self.reasons = bool(named)
        self.thinking = next(iter(named or [pair for pair in THINKING if pair.opener in added]), None)
        self._answer_tags = ANSWER_TAGS if named and "".join(ANSWER_TAGS) in source else None
        markers = [*(self.thinking or ())[:2], *((*form.openers, *form.inner_markers) if form else ())]
        # What carries meaning in an assistant's text, even as a special token.
        self.markers = frozenset(piece for marker in markers for piece in pieces(marker) if piece in added)
        self._has_developer = bool(re.search("""['"]developer['"]""", source))
        self._takes_parts: dict[str, bool] = {}

    def prompt(self, conversation: Conversation, context: int) -> ChatPrompt:
        text, shape = self.text(conversation, context)
        return ChatPrompt(self.encode(text, context), shape)

    def encode(self, text: str, context: int | None = None) -> list[int]:
        return self._tokenizer.encode_marked(text, self._controls, context)

    def escaped(self, text: str) -> str:
        """For `encode`, which then finds no control token in it."""
        return self._escaper.needed_marks(self._escaper.marked(text))

    def text(self, conversation: Conversation, context: int) -> tuple[str, ReplyShape]:
        """The prompt before `encode`, with a mark inside whatever must not become a control token."""
        self._require_size(conversation, context)
        escaper, last = self._escaper, conversation.messages[-1]
        is_continued = last["role"] == "assistant" and "add_generation_prompt" not in conversation.variables
        if is_continued and "tool_calls" in last:
            raise ValueError("the last message calls tools, so it cannot be continued; add their results after it")
        messages = [self._adapted(message) for message in self._with_system_first(conversation.messages)]
        variables = {"add_generation_prompt": not is_continued, "tools": escaper.marked(conversation.tools) or None}
        variables |= escaper.marked(conversation.variables)
        if form := self.tool_format:
            form.fit(messages, variables)
            if conversation.tools and not self._reads_tools:
                system, functions = system_message(messages), escaper.marked(list(conversation.functions.values()))
                system["content"] = "\n\n".join(filter(None, [text_of(system), form.describe(functions)]))
        if is_continued:
            content = messages[-1].setdefault("content", "")
            holder, key = (messages[-1], "content") if isinstance(content, str) else (content[-1], "text")
            holder[key] += _END
        text = self._render(messages, variables)
        if form:
            text = form.mended(text)
            text = form.finished(text) if variables["add_generation_prompt"] else text
        if is_continued:
            text, found, rest = text.rpartition(_END.strip())
            if not found:
                raise ValueError("the model's chat template leaves the last message out, so it cannot be continued")
            text = text if rest.startswith(" ") else text.rstrip()
        text = escaper.needed_marks(text)
        return text, self._shape(text, text_of(last) if is_continued else "")

    def _require_size(self, conversation: Conversation, context: int) -> None:
        self._tokenizer.require_room("".join(conversation.certain_text()), context)
        limit = max(CHARACTERS_PER_TOKEN * context, CHARACTERS_AT_LEAST)
        if (count := sum(map(len, conversation.strings))) > limit:
            raise ValueError(f"the conversation has {count:,} characters, past the limit of {limit:,}")
        # Each gets a mark, so this keeps the marked text to about twice the limit.
        if (count := sum(text.count("<") + text.count("[") for text in conversation.strings)) > limit // 16:
            raise ValueError(f"the conversation has {count:,} of '<' and '[', past the limit of {limit // 16:,}")

    def _shape(self, prompt: str, continued: str) -> ReplyShape:
        if not (thinking := self.thinking):
            return ReplyShape(is_continued=bool(continued))
        if thinking == ANALYSIS:
            return ReplyShape(thinking, is_continued=not prompt.endswith(TURN))
        # Some templates open the reasoning themselves, even before text that is continued.
        end = (
            prompt.replace(MARK, "").rstrip().removesuffix(continued.strip()).rstrip() if continued else prompt.rstrip()
        )
        is_open = end.endswith(thinking.opener)
        if continued:
            opened, closed = (continued.rfind(marker) for marker in (thinking.opener, thinking.closer))
            is_open = is_open if opened == closed else opened > closed
        may_think = is_open or thinking.is_loose or not (continued or end.endswith(thinking.closer))
        return ReplyShape(thinking if may_think else None, is_open, bool(continued), answer_tags=self._answer_tags)

    def _with_system_first(self, messages: list[Message]) -> list[Message]:
        """Joins the system messages into one, if any comes later and the template would drop or refuse it."""
        roles = ("system", "developer")
        if not any(message["role"] in roles for message in messages[1:]) or not self._takes_one_system:
            return messages
        texts = [text_of(message) for message in messages if message["role"] in roles]
        others = [message for message in messages if message["role"] not in roles]
        return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *others]

    def _adapted(self, given: Message) -> Message:
        """A marked copy, without what this template would drop or misread."""
        escaper, form = self._escaper, self.tool_format
        role = "system" if given["role"] == "developer" and not self._has_developer else given["role"]
        message = escaper.marked({**given, "role": role, "content": None})
        if (content := given.get("content")) is None:
            del message["content"]
        else:
            content = content if isinstance(content, str) or self._reads_parts(role) else text_of(given)
            message["content"] = escaper.marked(content, self._kept.get(role, frozenset()))
        calls = message.get("tool_calls", [])
        if calls and not (form.is_written_by(self._template.source) if form else "tool_calls" in self._template.source):
            if not form:
                raise ValueError("this model's chat template has no place for tool calls")
            written = form.write([(call["function"]["name"], call["function"]["arguments"]) for call in calls])
            message["content"] = form.after_text.join(filter(None, [text_of(message), written]))
            del message["tool_calls"]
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
    def _takes_one_system(self) -> bool:
        first, later = ({"role": "system", "content": text} for text in ("31415", "27182"))
        both = self._probe([first, _USER, _ASSISTANT, later, _USER])
        return "31415" in self._probe([first, _USER]) and not ("31415" in both and "27182" in both)

    @functools.cached_property
    def _framing(self) -> frozenset[str]:
        """The special tokens, and other added ones that the template puts around turns, as DeepSeek's and Qwen's do."""
        added = self._tokenizer.added_tokens
        special = {name for name in added if added[name].is_special}
        others = [name for name in added.keys() - special - self.markers if name.strip()]
        turns = "\0".join(self._probe(_PROBES[role]) for role in ("system", "assistant", "tool")) if others else ""
        return frozenset({*special, *(name for name in others if name in turns and not name.isalnum())})

    @functools.cached_property
    def _controls(self) -> frozenset[str]:
        """Those too that mark reasoning and calls, or that the template may write."""
        tags = {piece for piece in pieces(self._template.source) if piece[0] in "<["}
        return self._framing | self.markers | (tags & self._tokenizer.added_tokens.keys())

    @functools.cached_property
    def _kept(self) -> dict[str, frozenset[str]]:
        """The controls that a role's content may hold. Instructions may name markers, and gpt-oss's all frame turns."""
        named = self._controls - self._framing
        return {
            "system": named,
            "developer": named,
            "assistant": frozenset() if self.thinking == ANALYSIS else self.markers,
        }

    @functools.cached_property
    def _escaper(self) -> Escaper:
        return Escaper(self._controls, self._template.source)
