"""Turns new tokens into text as they come, without splitting a character or showing part of a stop string."""

import time
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field

Decode = Callable[[Sequence[int]], str]


@dataclass(frozen=True)
class Completion:
    """`tokens` leaves out the EOS token, and `text` the stop string. `finish_reason` is "stop" or "length"."""

    text: str
    tokens: list[int]
    finish_reason: str
    prompt_tokens: int = 0
    prefill_tokens_per_s: float = field(default=0.0, compare=False)
    # 0 if the reply ended on its first token, which the prefill gives.
    decode_tokens_per_s: float = field(default=0.0, compare=False)
    # The prompt's first tokens that were still in the KV cache. The prefill's rate leaves them out.
    cached_tokens: int = field(default=0, compare=False)


class Reply(Iterator[str]):
    """The pieces of a reply's text. After the last, `completion` is set; before it, that is None."""

    def __init__(self, pieces: Generator[str, None, Completion]) -> None:
        self._pieces = pieces
        self.completion: Completion | None = None

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            self.completion = self.completion or end.value
            raise

    def finish(self) -> Completion:
        """Generate the rest."""
        for _ in self:
            pass
        if self.completion is None:
            raise ValueError("this reply was closed or interrupted before its end")
        return self.completion

    def close(self) -> None:
        """Stop generating, and give the KV cache back to the model."""
        self._pieces.close()


class OutputState:
    """One request's output so far. Tokens are decoded only for a stop string, or when the text is asked for.

    `continued` is the text that the reply goes on from, which decides whether it starts with a space.
    """

    def __init__(
        self,
        decode: Decode,
        eos_tokens: Collection[int],
        stops: Sequence[str],
        prompt_tokens: int,
        continued: Sequence[int] = (),
    ) -> None:
        self._eos_tokens, self._stops, self._prompt_tokens = eos_tokens, stops, prompt_tokens
        self._detokenizer, self._stop_checker = _IncrementalDetokenizer(decode, continued), _StopChecker(stops)
        self._pieces: list[str] = []
        self._decoded = self._taken = self._cached_tokens = 0
        self._times: list[float] = []
        self.tokens: list[int] = []
        self.has_stopped = False

    def begin(self, cached_tokens: int = 0) -> None:
        """The prefill starts now."""
        self._times, self._cached_tokens = [time.perf_counter()], cached_tokens

    def add(self, token: int) -> None:
        self._times.append(time.perf_counter())
        if token in self._eos_tokens:
            self.has_stopped = True
            return
        self.tokens.append(token)
        if self._stops:
            self._decode_each()

    def new_text(self) -> str:
        """What has become certain since the last call."""
        self._decode_each()
        taken, self._taken = self._taken, len(self._pieces)
        return "".join(self._pieces[taken:])

    def finish(self) -> Completion:
        whole = None if self._decoded else self._detokenizer.at_once(self.tokens)
        if whole is None:
            self._decode_each()
        if not self._stop_checker.has_stopped:
            self._pieces.append(
                self._stop_checker.feed(self._detokenizer.rest()) + self._stop_checker.held if whole is None else whole
            )
        self._decoded, times = len(self.tokens), self._times
        return Completion(
            "".join(self._pieces),
            self.tokens,
            "stop" if self.has_stopped or self._stop_checker.has_stopped else "length",
            self._prompt_tokens,
            (self._prompt_tokens - self._cached_tokens) / (times[1] - times[0]) if len(times) > 1 else 0.0,
            (len(times) - 2) / (times[-1] - times[1]) if len(times) > 2 else 0.0,
            self._cached_tokens,
        )

    def _decode_each(self) -> None:
        for token in self.tokens[self._decoded :]:
            self._pieces.append(self._stop_checker.feed(self._detokenizer.add(token)))
        self._decoded = len(self.tokens)
        self.has_stopped |= self._stop_checker.has_stopped


def stream_output(tokens: Generator[int, None, None], output: OutputState) -> Generator[str, None, Completion]:
    with closing(tokens):
        for token in tokens:
            output.add(token)
            if piece := output.new_text():
                yield piece
            if output.has_stopped:
                break
    completion = output.finish()
    if piece := output.new_text():
        yield piece
    return completion


class _IncrementalDetokenizer:
    """A token's text depends on those before it, so each is decoded behind the last piece that was given out."""

    def __init__(self, decode: Decode, continued: Sequence[int]) -> None:
        self._decode = decode
        tails = (continued[-count:] for count in range(1, 9))
        self._tokens = list(next((tail for tail in tails if (text := decode(tail)) and "\ufffd" not in text), ()))
        self._start = 0
        self._given = len(self._tokens)

    def at_once(self, tokens: list[int]) -> str | None:
        """The text of a whole reply, or None if it has bad bytes, which read differently a token at a time."""
        known, whole = self._decode(self._tokens), self._decode(self._tokens + tokens)
        return whole[len(known) :] if whole.startswith(known) and "\ufffd" not in whole else None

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
