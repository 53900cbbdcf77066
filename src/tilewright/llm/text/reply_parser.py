"""Splits a reply, as it streams, into reasoning, text and tool calls."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.llm.text.completion import ToolCall
from tilewright.llm.text.scanner import MalformedError, Scanner, Waiting
from tilewright.llm.text.tool_formats import BARE_START, ToolFormat


class Thinking(NamedTuple):
    opener: str
    closer: str


THINKING = (
    Thinking("<think>", "</think>"),
    Thinking("[THINK]", "[/THINK]"),
    # Granite 3.2.
    Thinking("Here is my thought process:", "Here is my response:"),
)
# Granite 3.3.
ANSWER_TAGS = ("<response>", "</response>")


@dataclass(frozen=True)
class ReplyShape:
    """What may come in a reply. By default, only text."""

    # Reasoning may start the reply. If `is_thinking`, the prompt has opened it.
    thinking: Thinking | None = None
    is_thinking: bool = False
    # The reply goes on from text, so the whitespace that it starts with counts.
    is_continued: bool = False
    tool_format: ToolFormat | None = None
    tool_names: Collection[str] = ()
    # The first call ends the reply.
    is_single: bool = False
    # A grammar holds the calls, so what that would not take for one is none.
    is_strict: bool = False
    # JSON with no opener before it is the answer that a schema asked for, however like a call it looks.
    has_schema: bool = False
    # They may enclose an answer that follows reasoning, and are then dropped.
    answer_tags: tuple[str, str] | None = None


class ReplyParser:
    """Whitespace around reasoning is dropped, as is that which calls leave at either end of the text."""

    def __init__(self, shape: ReplyShape) -> None:
        self._shape, self._scanner = shape, Scanner()
        self._text = _Output(holds_spaces=bool(shape.tool_names))
        self._reasoning = _Output(holds_spaces=True, skips_spaces=not shape.is_continued)
        self._calls: list[ToolCall] = []
        self._steps = self._parse()
        self.is_done = False

    def feed(self, piece: str, is_last: bool = False) -> None:
        self._scanner.text += piece
        self._scanner.has_ended = is_last
        self.is_done = next(self._steps, True) is True

    def take(self) -> tuple[str, str, list[ToolCall]]:
        """The text, reasoning and calls that have become certain."""
        calls, self._calls = self._calls, []
        return self._text.take(), self._reasoning.take(), calls

    def _parse(self) -> Waiting[None]:
        shape, scanner, text = self._shape, self._scanner, self._text
        closers: tuple[str, ...] = ()
        if shape.thinking and ((yield from scanner.accept(shape.thinking.opener)) or shape.is_thinking):
            yield from scanner.until([shape.thinking.closer], self._reasoning.add)
            text.skips_spaces = True
            if shape.answer_tags and (yield from scanner.accept(shape.answer_tags[0])):
                closers = shape.answer_tags[1:]
        if not (form := shape.tool_format) or not shape.tool_names:
            yield from self._text_until((), closers)
            return
        has_called = form.may_be_bare and not shape.has_schema and (yield from self._read_calls(form, is_bare=True))
        while not (has_called and shape.is_single) and (opener := (yield from self._text_until(form.openers, closers))):
            if (yield from self._read_calls(form)):
                has_called = True
            else:
                text.add(opener)
        if not has_called:
            text.release_spaces()

    def _text_until(self, openers: tuple[str, ...], closers: tuple[str, ...]) -> Waiting[str | None]:
        """Drops a closer that ends the reply. Any other is part of the answer."""
        scanner = self._scanner
        while (found := (yield from scanner.until((*openers, *closers), self._text.add))) and found in closers:
            if not (yield from scanner.is_at_end()):
                self._text.add(found)
        return found

    def _read_calls(self, form: ToolFormat, is_bare: bool = False) -> Waiting[bool]:
        """Passes nothing, unless all are whole calls of tools that were offered."""
        start = self._scanner.at
        try:
            calls = yield from form.read(self._scanner)
        except MalformedError:
            calls = []
        if calls and is_bare and self._shape.is_strict:
            held = re.compile(BARE_START + re.escape(json.dumps(calls[0][0], ensure_ascii=False)))
            calls = calls if held.match(self._scanner.text, start) else []
        if not calls or any(name not in self._shape.tool_names for name, _ in calls):
            self._scanner.at = start
            return False
        self._calls += [ToolCall(form.new_id(), *call) for call in calls[: 1 if self._shape.is_single else None]]
        self._text.skips_spaces |= self._text.is_blank
        return True


class _Output:
    def __init__(self, holds_spaces: bool, skips_spaces: bool = False) -> None:
        self._holds_spaces = holds_spaces
        self._ready = self._spaces = ""
        self.skips_spaces = skips_spaces
        self.is_blank = True

    def add(self, piece: str) -> None:
        if not (solid := piece.rstrip() if self._holds_spaces else piece):
            self._spaces += piece
            return
        whole, self._spaces = self._spaces + solid, piece[len(solid) :]
        if whole := whole.lstrip() if self.skips_spaces else whole:
            self._ready += whole
            self.skips_spaces = self.is_blank = False

    def release_spaces(self) -> None:
        self._ready += "" if self.skips_spaces else self._spaces

    def take(self) -> str:
        ready, self._ready = self._ready, ""
        return ready
