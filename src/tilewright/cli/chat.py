"""`chat`."""

import bisect
import re
import sys
from collections.abc import Iterator
from typing import Any

import typer

from tilewright.cli import replies
from tilewright.cli.console import note, note_slow_device
from tilewright.cli.inputs import piped_lines
from tilewright.errors import ContextLengthError, OutOfMemoryError

_USUAL_TOKENS = 1024
# A lone word, so that "/etc/hosts" and "/tmp is full" are messages.
_COMMAND = re.compile(r"/(\w+|\?)")
_HELP = """\
/clear, /reset       forget the conversation
/bye, /exit, Ctrl-D  leave
/help                show this
Ctrl-C               clear the line, or stop a reply
Alt-Enter            start a new line; a paste is always one message"""


@replies.with_flags
def chat(flags: replies.Flags) -> None:
    """Hold a conversation. From a pipe, each line is a message."""
    if str(flags.schema) == "-":
        raise ValueError("chat reads its messages from stdin, so --schema needs a file")
    options, model = flags.options(), flags.load_model()
    if not model.has_chat_template:
        raise ValueError(f"{flags.source} has no chat template; use `tilewright generate --raw`")
    conversation, has_failed = _Conversation(replies.Replier(model, options, _USUAL_TOKENS), flags.system), False
    note_slow_device(flags.device)
    note("/help lists the commands, and /bye leaves.")
    for message in _messages():
        command = message.strip().lower()
        try:
            if command in ("/bye", "/exit", "/quit"):
                break
            if _COMMAND.fullmatch(command):
                _obey(command, conversation)
            elif command:
                conversation.ask(message)
        except KeyboardInterrupt:
            note("Stopped; that turn is forgotten.")
        except (ValueError, OutOfMemoryError) as error:
            note(f"error: {error}")
            has_failed = True
    # A person has seen the error, and a script has only the status.
    raise typer.Exit(int(has_failed and not sys.stdin.isatty()))


def _messages() -> Iterator[str]:
    if not sys.stdin.isatty():
        return piped_lines()
    from tilewright.cli.editor import typed_messages

    return typed_messages()


def _obey(command: str, conversation: "_Conversation") -> None:
    if command in ("/clear", "/reset"):
        conversation.turns.clear()
        note("The conversation is forgotten.")
    elif command in ("/help", "/?"):
        note(_HELP)
    else:
        raise ValueError(f"unknown command {command}; /help lists them")


class _Conversation:
    def __init__(self, replier: replies.Replier, system: str | None) -> None:
        self._replier, self._opening = replier, replies.opening(system)
        # Each is a question and its answer.
        self.turns: list[list[dict[str, Any]]] = []

    def ask(self, text: str) -> None:
        question = {"role": "user", "content": text}
        dropped = self._turns_to_drop(question)
        # A message that does not fit even alone raises here, and costs no turn.
        generation = self._replier.prepare(self._messages(dropped, question))
        if dropped:
            note(f"The context is full, so the oldest {'turn is' if dropped == 1 else f'{dropped} turns are'} dropped.")
            del self.turns[:dropped]
        reply = self._replier.show(generation)
        # The template decides whether the model sees earlier reasoning.
        answer = {"role": "assistant", "content": reply.text, "reasoning_content": reply.reasoning or None}
        self.turns.append([question, answer])

    def _messages(self, dropped: int, question: dict[str, Any]) -> list[dict[str, Any]]:
        return [*self._opening, *(message for turn in self.turns[dropped:] for message in turn), question]

    def _turns_to_drop(self, question: dict[str, Any]) -> int:
        context, count = self._replier.model.context, len(self.turns)
        room = context - min(self._replier.max_tokens, context // 4)

        def fits(dropped: int, tokens: int) -> bool:
            try:
                return self._replier.count_tokens(self._messages(dropped, question)) <= tokens
            except ContextLengthError:
                return False

        if not count or fits(0, room):
            return 0
        needed = bisect.bisect_left(range(count), True, key=lambda dropped: fits(dropped, room))
        # After a drop, all the rest is prefilled again. So a few more go, but never the last turn for that alone.
        ample = bisect.bisect_left(range(count - 1), True, key=lambda dropped: fits(dropped, room * 3 // 4))
        return max(needed, ample)
