"""Turns new tokens into text as they come, without splitting a character or showing part of a stop string."""

from collections.abc import Callable, Sequence

from tilewright.llm.engine.request import Request
from tilewright.llm.text.completion import Completion, Delta

Decode = Callable[[Sequence[int]], str]


class Generation:
    """A request, and the reading of its tokens as text, which the engine's thread leaves to whoever waits for it.

    `continued` is the text that the reply goes on from, which decides whether it starts with a space.
    """

    def __init__(self, request: Request, decode: Decode, stops: Sequence[str], continued: Sequence[int] = ()) -> None:
        self.request = request
        self._detokenizer, self._stop_checker = _IncrementalDetokenizer(decode, continued), _StopChecker(stops)
        self._pieces: list[str] = []
        self._read = 0
        # If a stop string sets it, the request is still running, and is for the caller to abort.
        self.completion: Completion | None = None

    @property
    def has_news(self) -> bool:
        return len(self.request.tokens) > self._read or self.request.finish_reason is not None

    def poll(self) -> Delta:
        """Reads the new tokens, and sets `completion` after the last. Raises the request's error, if it failed."""
        request, checker, given = self.request, self._stop_checker, len(self._pieces)
        reason, is_eos = request.finish_reason, False
        for token in request.tokens[self._read :]:
            self._read += 1
            if not (is_eos := token in request.stop_tokens):
                self._pieces.append(checker.feed(self._detokenizer.add(token)))
            if checker.has_stopped:
                break
        if is_eos or checker.has_stopped or reason == "length":
            if not checker.has_stopped:
                self._pieces.append(checker.feed(self._detokenizer.rest()) + checker.held)
            self.completion = self._completion(self._read - is_eos, is_eos or checker.has_stopped)
        elif request.error and len(self._pieces) == given:
            raise request.error
        return Delta("".join(self._pieces[given:]), "", [], [])

    def _completion(self, count: int, has_stopped: bool) -> Completion:
        request = self.request
        times, prompt, cached = request.times[: self._read + 1], len(request.prompt), request.cached_tokens
        return Completion(
            "".join(self._pieces),
            request.tokens[:count],
            "stop" if has_stopped else "length",
            prompt,
            (prompt - cached) / (times[1] - times[0]) if len(times) > 1 else 0.0,
            (len(times) - 2) / (times[-1] - times[1]) if len(times) > 2 and times[-1] > times[1] else 0.0,
            cached,
        )


class _IncrementalDetokenizer:
    """A token's text depends on those before it, so each is decoded behind the last piece that was given out."""

    def __init__(self, decode: Decode, continued: Sequence[int]) -> None:
        self._decode = decode
        tails = (continued[-count:] for count in range(1, 9))
        self._tokens = list(next((tail for tail in tails if (text := decode(tail)) and "\ufffd" not in text), ()))
        self._start = 0
        self._given = len(self._tokens)

    def add(self, token: int) -> str:
        self._tokens.append(token)
        piece = self.rest()
        # The replacement character stands for bytes that the next token may complete.
        if not piece or piece.endswith("\ufffd"):
            return ""
        self._start, self._given = self._given, len(self._tokens)
        return piece

    def rest(self) -> str:
        known = self._decode(self._tokens[self._start : self._given])
        whole = self._decode(self._tokens[self._start :])
        # With byte fallback, one bad byte turns its whole run into replacements, the bytes given out included.
        return whole[len(known) :] if whole.startswith(known) else self._decode(self._tokens[self._given :])


class _StopChecker:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.has_stopped = False

    def feed(self, piece: str) -> str:
        """The text that can no longer be part of a stop string."""
        text, self.held = self.held + piece, ""
        if starts := [text.index(stop) for stop in self._stops if stop in text]:
            self.has_stopped = True
            return text[: min(starts)]
        opening = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        safe = next(opening, len(text))
        self.held = text[safe:]
        return text[:safe]
