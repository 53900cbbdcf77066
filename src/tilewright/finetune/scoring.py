"""An example's tokens, and which are scored. A reply follows exactly the prompt that `generate` would use."""

import os
import re
import reprlib
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from tilewright.errors import ContextLengthError
from tilewright.finetune.batches import Example, Sequence
from tilewright.llm.text.chat import Chat, Chats
from tilewright.llm.text.escaping import MARK
from tilewright.llm.text.messages import REASONING_KEYS, Conversation, Message, read_conversation, text_of
from tilewright.llm.text.reply_parser import ReplyShape, Thinking
from tilewright.llm.text.tokenizer import Tokenizer

_ROLES = ("system", "developer", "user", "assistant", "tool")
_STAND_IN = "31415926535"
_QUESTION, _ANSWER = {"role": "user", "content": "a"}, {"role": "assistant", "content": _STAND_IN}
_CUT_TAG = re.compile(r"(<[^<>\s]*|\[[A-Z_/]*)$")


class Scorer:
    """An example of over `length` tokens raises `ContextLengthError`, and a bad one ValueError or TypeError."""

    def __init__(self, tokenizer: Tokenizer, ends: Collection[int], vocab_size: int, length: int) -> None:
        self._tokenizer, self._ends, self._vocab_size, self.length = tokenizer, ends, vocab_size, length
        self._chat_for = Chats(tokenizer, "'text', or a 'prompt' and 'completion' of text")
        named = self._plain(tokenizer.named_tokens.get("eos_token") or "")
        if len(named) != 1 and not ends:
            raise ValueError("this model has no end token, so it cannot learn where a reply ends")
        self._end = named[0] if len(named) == 1 else min(ends)
        self._start = tokenizer.encode("")[:1]
        # How many replies so far had reasoning that the template left out.
        self.lost_reasonings = 0

    def text(self, text: str) -> Example:
        ids = self._tokenizer.encode(text, self.length)
        # Text that has been through a template has its own start token.
        ids = ids[1:] if self._start and ids[:2] == 2 * self._start else ids
        return [self._sequence(self._ended(ids), [range(len(ids) + 1)])]

    def completion(self, prompt: str, completion: str) -> Example:
        self._tokenizer.require_room(prompt + completion, self.length)
        ids, rest = self._continued(self._tokenizer.encode, self._plain, prompt, completion)
        return [self._sequence(ids + self._ended(rest), [range(len(ids), len(ids) + len(rest) + 1)])]

    def chat(self, messages: list[Any], first_scored: int, tools: Any, variables: Any) -> Example:
        """Turns share a sequence while each prompt starts with the last one and its reply. Many templates drop earlier
        reasoning, and then each turn has a sequence of its own."""
        conversation = read_conversation(messages, tools, variables)
        chat, turns = self._chat_for(conversation), list[tuple[list[int], list[range]]]()
        for at, message in enumerate(conversation.messages):
            if not _is_scored(message, at) or at < max(first_scored, 1):
                continue
            prompt, reply = self._turn(chat, conversation, at)
            goes_on = bool(turns) and prompt[: len(turns[-1][0])] == turns[-1][0]
            earlier = turns.pop()[1] if goes_on else []
            turns.append((prompt + reply, [*earlier, range(len(prompt), len(prompt) + len(reply))]))
        if not turns:
            raise ValueError("there is no reply from the assistant to learn from")
        return [self._sequence(*turn) for turn in turns]

    def _turn(self, chat: Chat, conversation: Conversation, at: int) -> tuple[list[int], list[int]]:
        """The prompt for message `at`, and the reply up to its end token."""
        *history, message = conversation.messages[: at + 1]

        def render(*more: Message, history: list[Message] = history) -> tuple[str, ReplyShape]:
            variables = conversation.variables | {"add_generation_prompt": not more}
            return chat.text(conversation._replace(messages=[*history, *more], variables=variables), self.length)

        (prompt, shape), reasoning = render(), _reasoning_of(message, chat.thinking)
        # Once the prompt has closed it, a template may still write it, which would teach it as part of the answer.
        if reasoning and chat.thinking and prompt.rstrip().endswith(chat.thinking.closer):
            message = _without_reasoning(message, chat.thinking)
        whole = render(message)[0]
        if whole.startswith(prompt):
            reply = whole[len(prompt) :]
        else:
            # The template writes a turn's start in one way to ask for it, and in another to recall it.
            asked = render(history=[_QUESTION])[0]
            head, first = (render(_ANSWER, history=x)[0].rpartition(_STAND_IN)[0] for x in (history, [_QUESTION]))
            # What follows a first prompt, such as gpt-oss's channel, is the model's to write in any turn.
            head = head.removesuffix(first[len(asked) :]) if first.startswith(asked) else head
            start = os.path.commonprefix([head, whole])  # noqa: RUF071 - they are no paths
            if any(token in self._ends for token in chat.encode(head[len(start) :])):
                raise ValueError(f"the model's chat template does not show where message {at} starts")
            start = start if start == head else _CUT_TAG.sub("", start)
            # Where the prompt leaves the reasoning open, closing it is the model's job.
            if shape.thinking and shape.is_thinking and start.rstrip().endswith(shape.thinking.closer):
                start = start.rpartition(shape.thinking.closer)[0]
            reply = whole[len(start) :]
        if prompt.startswith(whole):
            raise ValueError(f"the model's chat template leaves message {at} out")
        is_asked = bool(conversation.variables.get("enable_thinking"))
        reply = _with_reasoning(reply, chat.escaped(_reasoning_of(message, chat.thinking)), shape, is_asked)
        self.lost_reasonings += reasoning not in reply.replace(MARK, "")
        ids, rest = self._continued(chat.encode, chat.encode, prompt, reply)
        if ends := [index for index, token in enumerate(rest) if token in self._ends]:
            return ids, rest[: ends[0] + 1]
        # Some templates end a turn only by starting the next one.
        sequel = _QUESTION
        if calls := message.get("tool_calls"):
            sequel = {"role": "tool", "content": "a", "name": calls[0]["function"]["name"]}
            sequel |= {"tool_call_id": calls[0]["id"]} if "id" in calls[0] else {}
        known, longer = (
            [x for x in chat.encode(text) if x in self._ends] for text in (whole, render(message, sequel)[0])
        )
        return ids, [*rest, *(longer[len(known) :][:1] or [self._end])]

    def _plain(self, text: str) -> list[int]:
        return self._tokenizer.encode_marked(text, frozenset(), None)

    def _continued(
        self, encode: Callable[[str], list[int]], plain: Callable[[str], list[int]], prompt: str, rest: str
    ) -> tuple[list[int], list[int]]:
        """The tokens of both. No token may span the two, since the prompt is tokenised alone when the model is used."""
        ids, whole = encode(prompt), encode(prompt + rest)
        if whole[: len(ids)] == ids:
            return ids, whole[len(ids) :]
        # At the start of a text, SentencePiece would add a space.
        lead, whole = plain("\0"), plain("\0" + rest)
        return ids, whole[len(lead) :] if whole[: len(lead)] == lead else plain(rest)

    def _ended(self, ids: list[int]) -> list[int]:
        return ids if ids and ids[-1] in self._ends else [*ids, self._end]

    def _sequence(self, ids: list[int], scored: list[range]) -> Sequence:
        if len(ids) > self.length:
            raise ContextLengthError(len(ids), self.length)
        if len(ids) < 2:
            raise ValueError("this has no token to learn from")
        if max(ids) >= self._vocab_size:
            raise ValueError(f"this has the token {max(ids)}, which is past the model's {self._vocab_size} embeddings")
        is_scored = np.zeros(len(ids), bool)
        for span in scored:
            is_scored[max(span.start, 1) : span.stop] = True
        return Sequence(np.array(ids, np.int32), is_scored)


def _is_scored(message: Message, at: int) -> bool:
    """Also checks it. As in OpenAI's files, a weight of 0 keeps a reply as context alone."""
    if message["role"] not in _ROLES:
        raise ValueError(f"message {at} has the role {reprlib.repr(message['role'])}; use {', '.join(_ROLES)}")
    if message.get("weight", 1) not in (0, 1):
        raise ValueError(f"message {at} has the weight {reprlib.repr(message['weight'])}; use 0 or 1")
    if "content" not in message and "tool_calls" not in message:
        raise ValueError(f"message {at} has no 'content'")
    return message["role"] == "assistant" and message.get("weight", 1) == 1


def _with_reasoning(reply: str, reasoning: str, shape: ReplyShape, is_asked: bool) -> str:
    """Where the prompt opens the reasoning, the reply does not open it again, and has any that the template dropped."""
    if not (thinking := shape.thinking):
        return reply
    if not shape.is_thinking:
        # Gemma 4 is asked by its system turn, and opens the reasoning itself. Most of its templates drop an answer's.
        is_dropped = thinking.is_loose and is_asked and reasoning and thinking.opener not in reply
        return f"{thinking.opener}\n{reasoning}\n{thinking.closer}{reply}" if is_dropped else reply
    if reply.lstrip().startswith(thinking.opener):
        reply = reply.partition(thinking.opener)[2].lstrip()
    if reply.rpartition(thinking.closer)[0].strip():
        return reply
    gap = "" if thinking.is_loose else "\n\n"
    return reasoning + (reply if thinking.closer in reply else f"\n{thinking.closer}{gap}{reply.lstrip()}")


def _without_reasoning(message: Message, thinking: Thinking) -> Message:
    if "reasoning_content" in message:
        return {key: value for key, value in message.items() if key not in REASONING_KEYS}
    return message | {"content": text_of(message).rpartition(thinking.closer)[2].lstrip()}


def _reasoning_of(message: Message, thinking: Thinking | None) -> str:
    inline = text_of(message).rpartition(thinking.closer)[0].replace(thinking.opener, "", 1) if thinking else ""
    return message.get("reasoning_content", inline).strip()
