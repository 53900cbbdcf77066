"""Splits a reply, as it streams, into reasoning, text and tool calls."""

import json
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright.llm.text.completion import ToolCall
from tilewright.llm.text.formats.base import ToolFormat, Tools
from tilewright.llm.text.formats.harmony import CHANNEL, END, MESSAGE, START, TURN, Header, read_header
from tilewright.llm.text.formats.json_calls import BARE_START
from tilewright.llm.text.scanner import MalformedError, Scanner, Waiting


class Thinking(NamedTuple):
    opener: str
    closer: str
    # Whether it may also come later in the reply, and a call may end it.
    is_loose: bool = False
    # One of these must follow a closer that was forced, or the model would only think again.
    sequels: tuple[str, ...] = ()


THINKING = (
    Thinking("<think>", "</think>"),
    Thinking("[THINK]", "[/THINK]"),
    # Granite 3.2.
    Thinking("Here is my thought process:", "Here is my response:"),
    # Gemma 4.
    Thinking("<|channel>thought", "<channel|>", is_loose=True),
)
# gpt-oss, whose whole reply is in channels.
ANALYSIS = Thinking(
    f"{CHANNEL}analysis{MESSAGE}", END, sequels=(f"{TURN}{CHANNEL}final{MESSAGE}", f"{TURN}{CHANNEL}commentary")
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
    tools: Tools = field(default_factory=dict)
    # The first call ends the reply.
    is_single: bool = False
    # A grammar holds the calls, so what that would not take for one is none.
    is_strict: bool = False
    # JSON with no opener before it is the answer that a schema asked for, however like a call it looks.
    has_schema: bool = False
    # They may enclose an answer that follows reasoning, and are then dropped.
    answer_tags: tuple[str, str] | None = None

    @property
    def openers(self) -> tuple[str, ...]:
        return self.tool_format.openers if self.tool_format and self.tools else ()

    @property
    def has_loose_thinking(self) -> bool:
        """A grammar keeps reasoning at the start, and does not hold a call inside it."""
        return bool(self.thinking and self.thinking.is_loose) and not (self.is_strict or self.has_schema)


class ReplyParser:
    """Whitespace around reasoning is dropped, as is that which calls leave at either end of the text."""

    def __init__(self, shape: ReplyShape) -> None:
        self._shape, self._scanner = shape, Scanner()
        self._text = _Output(holds_spaces=bool(shape.tools))
        self._reasoning = _Output(holds_spaces=True, skips_spaces=not shape.is_continued)
        self._calls: list[ToolCall] = []
        self._has_called = False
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

    @property
    def reasoning_length(self) -> int:
        """Of that which `take` would give now."""
        return len(self._reasoning.ready)

    @property
    def _is_full(self) -> bool:
        return self._has_called and self._shape.is_single

    def _parse(self) -> Waiting[None]:
        yield from self._read_messages() if self._shape.thinking == ANALYSIS else self._read_reply()
        if not self._has_called:
            self._text.release_spaces()

    def _read_reply(self) -> Waiting[None]:
        shape, scanner, text, thinking = self._shape, self._scanner, self._text, self._shape.thinking
        closers: tuple[str, ...] = ()
        if thinking and ((yield from scanner.accept(thinking.opener)) or shape.is_thinking):
            yield from self._read_thought(thinking)
            if shape.answer_tags and (yield from scanner.accept(shape.answer_tags[0])):
                closers = shape.answer_tags[1:]
        if shape.tool_format and shape.tool_format.may_be_bare and not shape.has_schema:
            yield from self._read_calls(is_bare=True)
        loose = (thinking.opener, thinking.closer) if thinking and shape.has_loose_thinking else ()
        while not self._is_full and (found := (yield from scanner.until((*shape.openers, *closers, *loose), text.add))):
            if thinking and found in loose:
                if found == thinking.opener:
                    yield from self._read_thought(thinking)
            # A closer is dropped only at the end of the reply.
            elif not (yield from scanner.is_at_end() if found in closers else self._read_calls()):
                text.add(found)

    def _read_thought(self, thinking: Thinking) -> Waiting[None]:
        openers = self._shape.openers if self._shape.has_loose_thinking else ()
        self._reasoning.start_paragraph()
        self._text.skips_spaces |= self._text.is_blank
        while (found := (yield from self._scanner.until((thinking.closer, *openers), self._reasoning.add))) in openers:
            if (yield from self._read_calls()):
                return
            self._reasoning.add(str(found))

    def _read_messages(self) -> Waiting[None]:
        """Of gpt-oss. Analysis is reasoning, and the other channels are text."""
        shape, scanner = self._shape, self._scanner
        is_open, has_more = shape.is_continued, True
        while has_more:
            header, start = Header("final"), scanner.at
            if not is_open and not (yield from self._read_calls()):
                header = yield from read_header(scanner)
                # Some other call, which stays whole.
                if header.recipient:
                    header, scanner.at = Header("final"), start
            if self._is_full:
                return
            output = self._reasoning if header.channel == "analysis" else self._text
            output.start_paragraph()
            ends = () if shape.has_schema and header.channel == "final" else (END,)
            # The model may also spell the marker, to talk about it.
            while (has_more := bool((yield from scanner.until(ends, output.add)))) and not (
                (yield from scanner.is_at(START, CHANNEL)) or (yield from scanner.is_at_end())
            ):
                output.add(END)
            is_open = False

    def _read_calls(self, is_bare: bool = False) -> Waiting[bool]:
        """Passes nothing, unless all are whole calls of tools that were offered."""
        start, form, tools = self._scanner.at, self._shape.tool_format, self._shape.tools
        if not form or not tools:
            return False
        try:
            calls = yield from form.read(self._scanner, tools)
        except MalformedError:
            calls = []
        if calls and is_bare and self._shape.is_strict:
            held = re.compile(BARE_START + re.escape(json.dumps(calls[0][0], ensure_ascii=False)))
            calls = calls if held.match(self._scanner.text, start) else []
        if not calls or any(name not in tools for name, _ in calls):
            self._scanner.at = start
            return False
        self._calls += [ToolCall(form.new_id(), *call) for call in calls[: 1 if self._shape.is_single else None]]
        self._has_called = True
        self._text.skips_spaces |= self._text.is_blank
        return True


class _Output:
    def __init__(self, holds_spaces: bool, skips_spaces: bool = False) -> None:
        self._holds_spaces = holds_spaces
        self.ready = self._spaces = self._gap = ""
        self.skips_spaces = skips_spaces
        self.is_blank = True

    def add(self, piece: str) -> None:
        if not (solid := piece.rstrip() if self._holds_spaces else piece):
            self._spaces += piece
            return
        whole, self._spaces = self._spaces + solid, piece[len(solid) :]
        if whole := whole.lstrip() if self.skips_spaces else whole:
            self.ready, self._gap = self.ready + self._gap + whole, ""
            self.skips_spaces = self.is_blank = False

    def start_paragraph(self) -> None:
        """A blank line sets what comes, if anything does, apart from what came."""
        if not self.is_blank:
            self._gap, self.skips_spaces = "\n\n", True

    def release_spaces(self) -> None:
        self.ready += "" if self.skips_spaces else self._spaces

    def take(self) -> str:
        ready, self.ready = self.ready, ""
        return ready
