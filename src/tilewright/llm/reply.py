"""Turns new tokens into text as they come, without splitting a character or showing part of a stop string."""

import time
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field

Decode = Callable[[Sequence[int]], str]


@dataclass(frozen=True)
class Completion:
    """`tokens` leaves out the end token, and `text` the stop string. `finish_reason` is "stop" or "length"."""

    text: str
    tokens: list[int]
    finish_reason: str
    prompt_tokens: int = 0
    prefill_tokens_per_s: float = field(default=0.0, compare=False)
    # 0 if the reply ended on its first token, which the prefill gives.
    decode_tokens_per_s: float = field(default=0.0, compare=False)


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
        """Stop generating, and give the cache back to the model."""
        self._pieces.close()


def write_reply(
    tokens: Generator[int, None, None],
    decode: Decode,
    end_tokens: Collection[int],
    stops: Sequence[str],
    prompt_tokens: int,
    continued: Sequence[int] = (),
) -> Generator[str, None, Completion]:
    """`continued` is the text that the reply goes on from, which decides whether it starts with a space."""
    text, cutter = _GrowingText(decode, continued), _StopCutter(stops)
    pieces: list[str] = []
    times, ended = [time.perf_counter()], False
    with closing(tokens):
        for token in tokens:
            times.append(time.perf_counter())
            if ended := token in end_tokens:
                break
            if piece := cutter.feed(text.add(token)):
                pieces.append(piece)
                yield piece
            if cutter.has_stopped:
                break
    if not cutter.has_stopped and (piece := cutter.feed(text.rest()) + cutter.held):
        pieces.append(piece)
        yield piece
    return Completion(
        "".join(pieces),
        text.new_tokens(),
        "stop" if ended or cutter.has_stopped else "length",
        prompt_tokens,
        prompt_tokens / (times[1] - times[0]) if len(times) > 1 else 0.0,
        (len(times) - 2) / (times[-1] - times[1]) if len(times) > 2 else 0.0,
    )


class _GrowingText:
    """A token's text depends on those before it, so each is decoded behind the last piece that was given out."""

    def __init__(self, decode: Decode, continued: Sequence[int]) -> None:
        self._decode = decode
        tails = (continued[-count:] for count in range(1, 9))
        self._tokens = list(next((tail for tail in tails if (text := decode(tail)) and "\ufffd" not in text), ()))
        self._start = 0
        self._given = self._first = len(self._tokens)

    def new_tokens(self) -> list[int]:
        return self._tokens[self._first :]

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


class _StopCutter:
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
