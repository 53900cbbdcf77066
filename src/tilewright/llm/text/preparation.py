"""From a prompt and its options to a request that the engine can run, and the reader of its reply."""

import dataclasses
import math
import reprlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from tilewright.llm.engine.request import Request
from tilewright.llm.models.layers import Decoder
from tilewright.llm.text.bans import bans_for
from tilewright.llm.text.chat import Chat, Chats
from tilewright.llm.text.constraints import ReasoningLimit, combined
from tilewright.llm.text.generation import Generation, Piece
from tilewright.llm.text.grammar import Grammar, GrammarCompiler, require_schema
from tilewright.llm.text.messages import Conversation, read_conversation
from tilewright.llm.text.options import Options, sampling
from tilewright.llm.text.prompt_scores import PromptScores
from tilewright.llm.text.prompts import PromptReader, as_list, is_chat
from tilewright.llm.text.reply_parser import ReplyShape
from tilewright.llm.text.tokenizer import Tokenizer

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


class Preparer:
    """Any thread may use it."""

    def __init__(self, decoder: Decoder, tokenizer: Tokenizer, context: int) -> None:
        self._device, self._vocab, self._tokenizer = decoder.device, decoder.head.shape[0], tokenizer
        self._context, self._prompts = context, PromptReader(tokenizer, decoder.embedding.shape[0])
        self._grammars = GrammarCompiler(tokenizer, self._vocab)
        self._chat = Chats(tokenizer, "raw text or token ids")

    def chat_tokens(self, messages: Any, tools: Any, variables: Any) -> list[int]:
        conversation = read_conversation(as_list(messages), tools, variables)
        return self._chat(conversation).prompt(conversation, self._context).ids

    def prepare(
        self,
        prompt: Any,
        count: int,
        options: Options,
        eos_tokens: Collection[int],
        bans: Mapping[str, Any],
        adapter: int,
    ) -> Iterator[Generation]:
        """`count` replies, with seeds that count up. `options` is checked, and holds the defaults."""
        tokenizer, stops = self._tokenizer, list(options.get("stop") or ())
        if stops and not tokenizer.is_present:
            raise ValueError("generate: stop strings need a tokenizer, and this model has none")
        settings, prompt = sampling(options), prompt if isinstance(prompt, str) else as_list(prompt)
        chat, functions = None, dict[str, Any]()
        if is_chat(prompt):
            conversation = read_conversation(prompt, options.get("tools"), options.get("chat_template_kwargs"))
            functions = conversation.functions
            if options.get("tool_choice") == "none" and not self._needs_tools(conversation):
                conversation = conversation._replace(tools=[])
            chat = self._chat(conversation)
            ids, shape = chat.prompt(conversation, self._context)
            ids = self._prompts.ids(ids, self._context)
        elif options.get("tools") or options.get("chat_template_kwargs"):
            raise ValueError("generate: tools and chat_template_kwargs need chat messages as the prompt")
        else:
            ids, shape = self._prompts.ids(prompt, self._context), ReplyShape()

        offered, is_forced = _chosen(functions, options.get("tool_choice"))
        shape = dataclasses.replace(shape, has_schema="schema" in options and not is_forced)
        if chat and offered:
            is_single = not options.get("parallel_tool_calls", True) or isinstance(options.get("tool_choice"), Mapping)
            is_strict = is_forced or any(function.get("strict") for function in offered.values())
            tools = {name: function.get("parameters") or {} for name, function in offered.items()}
            shape = dataclasses.replace(
                shape, tool_format=chat.tool_format, tools=tools, is_single=is_single, is_strict=is_strict
            )
        elif chat and functions and chat.tool_format:
            added = tokenizer.added_tokens
            openers = {
                added[x].id: -math.inf for x in chat.tool_format.openers if x in added and added[x].id < self._vocab
            }
            settings = dataclasses.replace(settings, logit_bias={**settings.logit_bias, **openers})

        grammar = None
        if shape.has_schema or shape.is_strict:
            grammar = self._grammar(chat, shape, options, offered, is_forced, eos_tokens)
        specials = self._specials(stops, chat, is_unparsed=bool(offered) and not shape.tool_format)
        # A stop string that is one special token is known by its id, like an EOS token.
        ends = {token for token, piece in specials.items() if piece.text in stops}
        ends.update(() if options.get("ignore_eos") else eos_tokens)
        room, longest, alternatives = (
            self._context - len(ids),
            options.get("max_tokens"),
            options.get("prompt_logprobs"),
        )
        longest = room if longest is None else min(int(longest), room)
        decode = tokenizer.decode if tokenizer.is_present else lambda _: ""
        for index in range(count):
            constraint = combined(
                grammar.copy() if grammar and index < count - 1 else grammar,
                self._reasoning_limit(shape, options.get("max_reasoning_tokens"), longest),
                bans_for(bans, ids, eos_tokens, self._vocab),
            )
            score = None if alternatives is None else PromptScores(self._device, ids, int(alternatives))
            seeded = dataclasses.replace(settings, seed=(settings.seed + index) % 2**64)
            request = Request(ids, longest, seeded, ends, constraint, score, adapter)
            yield Generation(request, decode, stops, () if chat and not shape.is_continued else ids, shape, specials)

    def _needs_tools(self, conversation: Conversation) -> bool:
        """A template that is only for tools is the one that can write earlier calls."""
        template = self._tokenizer.template
        return bool(template and template.for_tools) and any("tool_calls" in each for each in conversation.messages)

    def _reasoning_limit(self, shape: ReplyShape, most: int | None, longest: int) -> ReasoningLimit | None:
        if most is None or most >= longest or not shape.thinking:
            return None
        return ReasoningLimit(int(most), shape.thinking, shape, self._tokenizer, self._vocab)

    def _grammar(
        self,
        chat: Chat | None,
        shape: ReplyShape,
        options: Options,
        offered: Mapping[str, Any],
        is_forced: bool,
        eos_tokens: Collection[int],
    ) -> Grammar:
        is_free = not is_forced and "schema" not in options
        what = "a strict tool" if is_free else "a forced tool call" if is_forced else "a schema"
        if options.get("ignore_eos"):
            raise ValueError(f"generate: ignore_eos cannot go with {what}, which ends the reply")
        if shape.is_continued and not (shape.is_thinking or is_free):
            raise ValueError(f"generate: {what} holds for a whole answer, so it cannot continue the assistant's text")
        if offered and not shape.tool_format:
            raise ValueError(f"generate: {what} needs the format of this model's tool calls, which is not a known one")
        if not (is_free or shape.is_thinking or (chat and chat.reasons)):
            shape = dataclasses.replace(shape, thinking=None)
        tools = {
            name: _arguments(function) if is_forced or function.get("strict") else {"type": "object"}
            for name, function in offered.items()
        }
        schema = None if is_forced else options.get("schema")
        return self._grammars.compile(shape, schema, tools, eos_tokens, allows_text=is_free)

    def _specials(self, stops: list[str], chat: Chat | None, is_unparsed: bool) -> dict[int, Piece]:
        """If calls are in an unknown format, any special token may be part of one."""
        if not stops and not chat:
            return {}
        known, spelt = self._tokenizer.special_tokens, "\0".join(stops)
        shown = known if is_unparsed else chat.markers if chat else ()
        hidden = {known[name]: Piece(name, is_hidden=True) for name in (known if stops else ()) if name in spelt}
        return hidden | {known[name]: Piece(name) for name in shown if name in known}


def _chosen(functions: dict[str, Any], choice: Any) -> tuple[dict[str, Any], bool]:
    """Those that may be called, and whether one must be."""
    if choice in (None, "auto", "none"):
        return {} if choice == "none" else functions, False
    function = choice.get("function") if isinstance(choice, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if choice != "required" and not isinstance(name, str):
        named = "{'type': 'function', 'function': {'name': ...}}"
        raise ValueError(f"generate: tool_choice must be 'auto', 'none', 'required' or {named}")
    if not functions or (name is not None and name not in functions):
        raise ValueError(f"generate: tool_choice is {reprlib.repr(name or choice)}, and tools has no such tool")
    return functions if name is None else {name: functions[name]}, True


def _arguments(function: Mapping[str, Any]) -> dict[str, Any]:
    schema = function.get("parameters") or _NO_ARGUMENTS
    require_schema(schema, f"the schema of the tool {reprlib.repr(function['name'])}")
    if schema.get("type", "object") != "object":
        raise ValueError(f"generate: the parameters of {reprlib.repr(function['name'])} must have the type 'object'")
    return {**schema, "type": "object"}
