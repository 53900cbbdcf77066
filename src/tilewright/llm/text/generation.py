"""Turns new tokens into text as they come, without splitting a character or showing part of a stop string."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tilewright.llm.engine.request import Request
from tilewright.llm.text.completion import Completion, Delta, TokenLogprob, ToolCall
from tilewright.llm.text.prompt_scores import PromptScores
from tilewright.llm.text.reply_parser import ReplyParser, ReplyShape

Decode = Callable[[Sequence[int]], str]

# Each new token is decoded with all that are held, so a reply that never ends a character would take quadratic time.
_MOST_HELD_TOKENS = 64


class Piece(NamedTuple):
    """A hidden one is a special token's name, which only a stop string sees."""

    text: str
    is_hidden: bool = False


class Generation:
    """A request, and the reading of its tokens as text, which the engine's thread leaves to whoever waits for it.

    `continued` is the text that the reply goes on from, which decides whether it starts with a space. `specials` has
    the special tokens that matter to this reply. `decode` leaves out the rest.
    """

    def __init__(
        self,
        request: Request,
        decode: Decode,
        stops: Sequence[str],
        continued: Sequence[int] = (),
        shape: ReplyShape | None = None,
        specials: Mapping[int, Piece] | None = None,
    ) -> None:
        self.request, self._stops, self._specials = request, stops, specials or {}
        self._detokenizer, self._stop_checker = _IncrementalDetokenizer(decode, continued), _StopChecker(stops)
        self._parser = ReplyParser(shape or ReplyShape())
        self._text, self._reasoning = list[str](), list[str]()
        self._calls, self._logprobs = list[ToolCall](), list[TokenLogprob]()
        self._read = self._kept = 0
        # How many tokens had been read when the reasoning last grew.
        self.reasoning_end = 0
        # If a stop string or a call sets it, the request is still running, and is for the caller to abort.
        self.completion: Completion | None = None

    @property
    def has_news(self) -> bool:
        return self.unread > 0 or self.request.finish_reason is not None

    @property
    def unread(self) -> int:
        return len(self.request.tokens) - self._read

    def poll(self) -> Delta:
        """Reads the new tokens, and sets `completion` after the last. Raises the request's error, if it failed."""
        if self.completion:
            return Delta("", "", [], [])
        request, checker, parser, kept = self.request, self._stop_checker, self._parser, self._kept
        reason = request.finish_reason
        tokens = request.tokens[self._read :]
        if reason and request.error and not tokens:
            raise request.error
        for token in tokens:
            self._read += 1
            if token not in request.stop_tokens:
                self._kept, reasoned = self._kept + 1, parser.reasoning_length
                self._add(token)
                if parser.reasoning_length > reasoned:
                    self.reasoning_end = self._read
            if token in request.stop_tokens or checker.found or parser.is_done:
                reason = "stop"
                break
        if is_last := reason not in (None, "error"):
            rest = "" if checker.found else checker.feed(Piece(self._detokenizer.flush()))
            parser.feed(rest + checker.flush(), is_last=True)
        delta = Delta(*parser.take(), [TokenLogprob(*entry) for entry in request.logprobs[kept : self._kept]])
        self._text.append(delta.text)
        self._reasoning.append(delta.reasoning)
        self._calls += delta.tool_calls
        self._logprobs += delta.logprobs
        if is_last:
            self.completion = self._completion("stop" if checker.found else str(reason))
        return delta

    def _add(self, token: int) -> None:
        special, checker = self._specials.get(token), self._stop_checker
        for piece in (Piece(self._detokenizer.flush()), special) if special else (Piece(self._detokenizer.add(token)),):
            if not checker.found:
                self._parser.feed(checker.feed(piece))

    def _completion(self, reason: str) -> Completion:
        request = self.request
        times, prompt, cached = request.times[: self._read + 1], len(request.prompt), request.cached_tokens
        scores = request.score.entries if isinstance(request.score, PromptScores) else None
        if scores and any(math.isnan(entry.logprob or 0) for entry in scores):
            raise FloatingPointError("the model's logits are NaN: use bfloat16 for float16, or check its weights")
        end = self._specials.get(request.tokens[self._kept]) if self._read > self._kept else None
        return Completion(
            "".join(self._text),
            request.tokens[: self._kept],
            "tool_calls" if self._calls and reason == "stop" else reason,
            prompt,
            (prompt - cached) / (times[1] - times[0]) if len(times) > 1 else 0.0,
            (len(times) - 2) / (times[-1] - times[1]) if len(times) > 2 and times[-1] > times[1] else 0.0,
            cached,
            "".join(self._reasoning),
            self._calls,
            self._stop_checker.found or (end.text if end and end.text in self._stops else None),
            None if request.sampling.logprobs is None else self._logprobs,
            scores,
            request.drafted_tokens,
            request.accepted_tokens,
        )


class _IncrementalDetokenizer:
    """A token's text depends on those before it, so each is decoded behind the last piece that was given out."""

    def __init__(self, decode: Decode, continued: Sequence[int]) -> None:
        self._decode = decode
        tails = (continued[-count:] for count in range(1, 9))
        self._tokens = list(next((tail for tail in tails if (text := decode(tail)) and "\ufffd" not in text), ()))
        self._start = 0
        self._given = len(self._tokens)
        # Whether the last character of the tokens that were given out was kept back.
        self._is_split = False

    def add(self, token: int) -> str:
        self._tokens.append(token)
        piece = self._rest()
        # The replacement character stands for bytes that the next token may complete.
        if piece and not piece.endswith("\ufffd"):
            return self._give(piece)
        # A token that is left out. A space, too, may decode to nothing, but only the first.
        if not self._decode([token, token]):
            self._tokens.pop()
        elif piece and len(self._tokens) - self._given >= _MOST_HELD_TOKENS:
            self._start, self._given, self._is_split = len(self._tokens) - 4, len(self._tokens), True
            return piece[:-1]
        return ""

    def flush(self) -> str:
        return self._give(self._rest())

    def _give(self, piece: str) -> str:
        if piece:
            self._start, self._given, self._is_split = self._given, len(self._tokens), False
        return piece

    def _rest(self) -> str:
        known = self._decode(self._tokens[self._start : self._given])[: -1 if self._is_split else None]
        whole = self._decode(self._tokens[self._start :])
        # With byte fallback, one bad byte turns its whole run into replacements, the bytes given out included.
        return whole[len(known) :] if whole.startswith(known) else self._decode(self._tokens[self._given :])


class _StopChecker:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        # For each character that is held.
        self._is_hidden: list[bool] = []
        self.found: str | None = None

    def feed(self, piece: Piece) -> str:
        """The text that can no longer be part of a stop string."""
        if not self._stops and not piece.is_hidden:
            return piece.text
        text = self._held = self._held + piece.text
        self._is_hidden += [piece.is_hidden] * len(piece.text)
        if starts := [(text.index(stop), stop) for stop in self._stops if stop in text]:
            start, self.found = min(starts)
            return self._release(start)
        opening = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        return self._release(next(opening, len(text)))

    def flush(self) -> str:
        return "" if self.found else self._release(len(self._held))

    def _release(self, count: int) -> str:
        shown = "".join(x for x, is_hidden in zip(self._held[:count], self._is_hidden, strict=False) if not is_hidden)
        self._held, self._is_hidden = self._held[count:], self._is_hidden[count:]
        return shown
