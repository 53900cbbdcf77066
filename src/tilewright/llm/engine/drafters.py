"""Guesses of a sequence's next tokens, from its own text or from a smaller model. A wrong one costs only time."""

from abc import ABC, abstractmethod
from collections.abc import Sequence as Listing
from dataclasses import dataclass, field, replace
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from tilewright.llm.cache.block_pool import common_length
from tilewright.llm.cache.paged import PAGE_SIZE, PagedCache, Pages
from tilewright.llm.cache.recurrent import Slots
from tilewright.llm.engine.costs import Costs
from tilewright.llm.engine.request import Request, Sampling, Sequence
from tilewright.llm.engine.runner import MOST_SHORT_ROWS, SHORT_LENGTHS, Recording, Recordings, Runner
from tilewright.llm.engine.sampler import Sampler, Wait
from tilewright.llm.engine.scheduler import CHUNK_TOKENS, Span
from tilewright.llm.models.adapters import Adapters
from tilewright.llm.models.layers import Decoder
from tilewright.spec import Tensor, ceil_div

_MOST_DRAFTS = SHORT_LENGTHS[-1] - 1
# How often a repeat of 0, 1, 2... tokens goes on for one more, until a reply's own record outweighs this.
_USUAL_ODDS = 0.0, 0.15, 0.3, 0.4, 0.5, 0.55, 0.6, 0.65, *[0.75] * 4, *[0.85] * 8, 0.95
_LONGEST_SEARCHED = 32
_CHARACTERS = 0x110000
# Of the free memory, beside the target's KV cache.
_CACHE_SHARE = 1 / 6


class Drafter(ABC):
    """What the engine asks of one. The sequences that it passes are all decoding."""

    @abstractmethod
    def odds(self, sequence: Sequence) -> list[float]:
        """For each n from 1, the chance that a draft's first n tokens would be right, were it made after the queue."""

    @abstractmethod
    def propose(self, sequences: list[Sequence], count: int) -> list[Listing[int]]:
        """Up to `count` tokens for each. None has a token pending."""

    @abstractmethod
    def release(self, sequence: Sequence) -> None: ...

    @abstractmethod
    def clear(self, *, keep_memory: bool) -> None: ...

    def start_cost(self, sequence: Sequence) -> float:
        """Of reading its prompt, in the unit of `Costs`."""
        return 0.0

    def cost(self, rows: int, count: int, context: int) -> float:
        """Of `propose`."""
        return 0.0

    def held(self) -> tuple[int, int]:
        """The bytes of its KV cache, and those that sequences hold."""
        return 0, 0

    def reserve(self, cache_tokens: int | None) -> None:  # noqa: B027
        """As `Engine.reserve`."""

    def warm_up(self) -> None:  # noqa: B027
        """As `Engine.warm_up`."""


@dataclass
class _Record:
    """A share of hits, which forgets slowly, and starts as if from two tries."""

    usual: float
    hits: float = 0.0
    tries: float = 0.0

    @property
    def odds(self) -> float:
        return (self.hits + 2 * self.usual) / (self.tries + 2)

    def add(self, hits: int, tries: int, fading: float) -> None:
        self.hits, self.tries = self.hits * fading + hits, self.tries * fading + tries


@dataclass
class _Repeat:
    """The text's last `length` tokens also stand just before `source`. A token is a character, for `str.rfind`."""

    text: str = ""
    source: int = 0
    length: int = 0
    # By the repeat's length. Each token shows whether a draft would have been right, so this costs no drafts.
    records: list[_Record] = field(default_factory=lambda: list(map(_Record, _USUAL_ODDS)))

    def follow(self, tokens: list[int]) -> None:
        new = "".join([chr(token % _CHARACTERS) for token in tokens[len(self.text) :]])
        for piece in new if self.text else [new]:
            self.text += piece
            is_hit = self.length > 0 and self.text[self.source] == piece
            if self.length:
                self.record(self.length).add(is_hit, 1, fading=0.95)
            if is_hit:
                self.source, self.length = self.source + 1, self.length + 1
            else:
                self._search()

    def record(self, length: int) -> _Record:
        return self.records[min(length, len(self.records) - 1)]

    def _search(self) -> None:
        """The latest of the longest repeats. A longer one can only lie further back, so the text is read once."""
        text, end, self.length = self.text, len(self.text) - 1, 0
        while self.length < _LONGEST_SEARCHED and (at := text.rfind(text[-self.length - 1 :], 0, end)) >= 0:
            self.length += 1
            self.source = end = at + self.length


class Lookup(Drafter):
    """Drafts what followed the text's last tokens, where they stood before."""

    def __init__(self) -> None:
        self._repeats: dict[Sequence, _Repeat] = {}

    def odds(self, sequence: Sequence) -> list[float]:
        repeat = self._followed(sequence)
        if not repeat.length:
            return []
        # The repeat must also outlast the tokens that are queued.
        lengths = range(repeat.length, repeat.length + sequence.pending + _MOST_DRAFTS)
        return list(accumulate([repeat.record(length).odds for length in lengths], mul))[sequence.pending :]

    def propose(self, sequences: list[Sequence], count: int) -> list[Listing[int]]:
        repeats = [(each.tokens, self._followed(each)) for each in sequences]
        # A repeat that runs into itself is a loop.
        return [(tokens[at.source : at.source + count] * count)[:count] if at.length else [] for tokens, at in repeats]

    def release(self, sequence: Sequence) -> None:
        self._repeats.pop(sequence, None)

    def clear(self, *, keep_memory: bool) -> None:
        self._repeats.clear()

    def _followed(self, sequence: Sequence) -> _Repeat:
        repeat = self._repeats.get(sequence) or self._repeats.setdefault(sequence, _Repeat())
        repeat.follow(sequence.tokens)
        return repeat


class DraftModel(NamedTuple):
    decoder: Decoder
    context: int
    weight_bytes: int


@dataclass(eq=False)
class _Shadow:
    """A sequence as the draft model has it."""

    sequence: Sequence
    pages: Pages | None = None
    # How far its prefill may have gone. That grows a chunk a step whatever is cached, so that calls repeat.
    reach: int = 0
    draft: Listing[int] = ()
    # Hopeful, so that a draft model is tried. As misses fade, it is tried again.
    record: _Record = field(default_factory=lambda: _Record(0.85))


class ModelDrafter(Drafter):
    """Draws with the target's filters and noise, so the two agree as often as their distributions are alike."""

    def __init__(self, model: DraftModel, target_vocab: int) -> None:
        decoder, self._context, weight_bytes = model
        self._vocab, self._target_vocab = decoder.embedding.shape[0], target_vocab
        self._costs, self._shadows = Costs(decoder, weight_bytes), dict[Sequence, _Shadow]()
        adapters, recordings = Adapters(decoder), Recordings(weight_bytes)
        self._sampler = Sampler(adapters)
        self._cache = PagedCache(
            decoder.states, decoder.dtype, decoder.dtype, decoder.device, weight_bytes, recordings.clear, _CACHE_SHARE
        )
        self._runner = Runner(adapters, self._cache, recordings, self._sampler.tokens)

    def odds(self, sequence: Sequence) -> list[float]:
        odds = self._followed(sequence).record.odds
        return [odds ** (count + 1) for count in range(min(_MOST_DRAFTS, self._context - sequence.length))]

    def start_cost(self, sequence: Sequence) -> float:
        return len(sequence.request.prompt) * self._costs.token

    def cost(self, rows: int, count: int, context: int) -> float:
        return count * self._costs.step(rows, 1, context) + self._costs.wait

    def propose(self, sequences: list[Sequence], count: int) -> list[Listing[int]]:
        shadows = list(map(self._followed, sequences))
        if ready := [(shadow, pages) for shadow in shadows if (pages := self._prepared(shadow, count))]:
            for (shadow, _), draft in zip(ready, self._drawn(ready, count), strict=True):
                # NaN logits give -1, and either embedding may have spare rows.
                end = next((at for at, token in enumerate(draft) if not 0 <= token < self._target_vocab), None)
                shadow.draft = draft[:end]
        # Having nothing to offer counts as a miss.
        for shadow in shadows:
            shadow.record.add(0, not shadow.draft and shadow.reach >= shadow.sequence.length, fading=1)
        return [shadow.draft for shadow in shadows]

    def release(self, sequence: Sequence) -> None:
        if (shadow := self._shadows.pop(sequence, None)) and shadow.pages:
            self._cache.close(shadow.pages, shadow.sequence.tokens, shadow.sequence.computed)

    def clear(self, *, keep_memory: bool) -> None:
        self._shadows.clear()
        self._cache.clear(keep_memory=keep_memory)

    def held(self) -> tuple[int, int]:
        return self._cache.nbytes, self._cache.held_bytes

    def reserve(self, cache_tokens: int | None) -> None:
        self._cache.reserve(cache_tokens, MOST_SHORT_ROWS, self._context)

    def warm_up(self) -> None:
        pages = ceil_div(self._context, PAGE_SIZE)
        self._runner.warm_up_chunks(pages)
        for hidden in self._runner.warm_up_short(pages, keeps_all=False):
            self._sampler.warm_up(hidden)

    def _followed(self, sequence: Sequence) -> _Shadow:
        """With the tokens that have come since, which also show how good its last draft was."""
        if (shadow := self._shadows.get(sequence)) is None:
            request = sequence.request
            sampling = Sampling(*request.sampling.filters, seed=request.sampling.seed)
            shadow = self._shadows[sequence] = _Shadow(Sequence(Request(request.prompt, 0, sampling), []))
        own = shadow.sequence
        if new := sequence.tokens[len(own.tokens) :]:
            hits = common_length(shadow.draft, new)
            shadow.record.add(hits, min(hits + 1, len(shadow.draft), len(new)), fading=0.985 ** len(new))
            own.tokens += [min(token, self._vocab - 1) for token in new]
            # The keys and values of right guesses stay. The last guess was never run, and the last token must be.
            if hits and not self._cache.states:
                own.computed += min(hits, len(shadow.draft) - 1, len(new) - 1)
            shadow.draft = ()
        return shadow

    def _prepared(self, shadow: _Shadow, count: int) -> Pages | None:
        """Its pages, if they have room for a draft, and it is now at most a short step behind."""
        own = shadow.sequence
        shadow.reach += CHUNK_TOKENS
        if own.length + count > self._context or (pages := shadow.pages or self._opened(shadow)) is None:
            return None
        while own.length - (start := own.computed) > SHORT_LENGTHS[-1] and start < shadow.reach:
            stop = self._cache.chunk_end(pages, start, min(start + CHUNK_TOKENS, own.length - 1), own.length)
            if not self._extended(pages, start, stop):
                return None
            self._runner.last_hidden([Span(own, pages, start, stop, False)], stop - start)
            self._commit(own, pages, stop)
        is_ready = shadow.reach >= own.length and self._extended(pages, own.computed, own.length + count - 1)
        return pages if is_ready else None

    def _opened(self, shadow: _Shadow) -> Pages | None:
        own, cache = shadow.sequence, self._cache
        prefix = cache.find_prefix(own.tokens[:-1], own.request.adapter)
        has_room = cache.make_room(cache.to_admit(prefix, own.length, CHUNK_TOKENS), self._lengths, CHUNK_TOKENS)
        if has_room and cache.make_room_for_state(prefix, len(self._shadows)):
            shadow.pages, own.computed = cache.open(prefix), prefix.length
        return shadow.pages

    def _extended(self, pages: Pages, start: int, stop: int) -> bool:
        if has_room := self._cache.make_room(self._cache.to_extend([(pages, stop)]), self._lengths, CHUNK_TOKENS):
            self._cache.extend(pages, start, stop)
        return has_room

    def _lengths(self) -> list[int]:
        return [each.expected_length for each in self._shadows]

    def _commit(self, own: Sequence, pages: Pages, stop: int) -> None:
        own.computed = stop
        self._cache.commit(pages, own.tokens, stop, has_run=True)

    def _drawn(self, ready: list[tuple[_Shadow, Pages]], count: int) -> list[Listing[int]]:
        """One step catches up, and each further one takes its token from the last on the device."""
        spans = [
            Span(each.sequence, pages, each.sequence.computed, each.sequence.length, True) for each, pages in ready
        ]
        waits = [self._sample(spans, *self._runner.short_hidden(spans, keeps_all=False))]
        for span in spans:
            self._commit(span.sequence, span.pages, span.stop)
        if count > 1 and self._cache.make_room_for_trials(len(spans)):
            for span in spans:
                self._cache.fork(span.pages, 1)
            for pending in range(1, count):
                steps = [_on_trial(span, row, pending) for row, span in enumerate(spans)]
                waits.append(self._sample(steps, *self._runner.last_hidden(steps, len(steps))))
            for span in spans:
                self._cache.settle(span.pages, 0)
        return list(zip(*(wait()[0] for wait in waits), strict=True))

    def _sample(self, spans: list[Span], hidden: Tensor, recording: Recording | None) -> Wait:
        return self._sampler.run(
            hidden, [span.sequence for span in spans], {}, recording.samplers if recording else None
        )[0]


def _on_trial(span: Span, row: int, pending: int) -> Span:
    """The decode of a drafted token, which leaves the sequence, and any recurrent state of its own, as they are."""
    sequence, pages = replace(span.sequence, pending=pending, row=row), span.pages
    if slots := pages.slots:
        pages = replace(pages, slots=Slots(slots.read if pending == 1 else slots.trial[0], slots.trial[0]))
    return Span(sequence, pages, sequence.length - 1, sequence.length, True)
