"""What the engine is asked for, and where it leaves the answer."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from tilewright.llm.models.adapters import NO_ADAPTER
from tilewright.spec import Tensor

# The temperature, top-k, top-p and min-p.
Filters = tuple[float, int, float, float]
GREEDY: Filters = 0.0, 0, 1.0, 0.0
_LOOKAHEAD = 256


@dataclass(frozen=True)
class Sampling:
    """Checked already. `seed` has 64 bits. `logprobs` is how many alternatives to report with each token."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None

    @cached_property
    def filters(self) -> Filters:
        # In float32 a smaller temperature would become 0, which breaks ties in another way.
        filters = max(self.temperature, 2.0**-126), min(self.top_k, 2**24), self.top_p, self.min_p
        return filters if self.temperature else GREEDY

    @property
    def penalties(self) -> tuple[float, float, float]:
        return self.repetition_penalty, self.presence_penalty, self.frequency_penalty

    @cached_property
    def is_adjusted(self) -> bool:
        return bool(self.logit_bias) or self.penalties != (1, 0, 0)


class Constraint(Protocol):
    """Limits each next token. The engine calls it, and an exception ends only its own request."""

    def allowed(self) -> np.ndarray | None:
        """A bit for each token of the model's vocabulary, low bits first, in int32 words. None allows all."""

    def advance(self, token: int) -> None: ...


class Logprobs(NamedTuple):
    """A token and its log-probability, and the likeliest tokens with theirs, from the unfiltered logits."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


@dataclass(eq=False)
class Request:
    """Any thread may read the results while the engine adds to them. It sets `finish_reason` last."""

    prompt: list[int]
    # At most what the context has room for.
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    # The reply ends with one of these, which is then the last of `tokens`.
    stop_tokens: Collection[int] = ()
    constraint: Constraint | None = None
    # Gets the prompt's logits on the device, some rows at a time, with the first one's position. Rows may come twice.
    score: Callable[[int, Tensor], None] | None = None
    # Its number among the engine's adapters.
    adapter: int = NO_ADAPTER

    tokens: list[int] = field(default_factory=list, init=False)
    # Never shorter than `tokens`, if they were asked for.
    logprobs: list[Logprobs] = field(default_factory=list, init=False)
    # By `time.perf_counter`: when the prefill began, then when each token came.
    times: list[float] = field(default_factory=list, init=False)
    cached_tokens: int = field(default=0, init=False)
    # How many tokens of drafts were verified, and how many of those were right.
    drafted_tokens: int = field(default=0, init=False)
    accepted_tokens: int = field(default=0, init=False)
    error: Exception | None = field(default=None, init=False)
    # "stop", "length", "abort" or "error".
    finish_reason: str | None = field(default=None, init=False)


@dataclass(eq=False)
class Sequence:
    """A request's progress, which runs ahead of its results by the steps that are queued."""

    request: Request
    # The prompt, and the new tokens that have been read back.
    tokens: list[int]
    # How many more have been sampled on the device, and the newest one's row there.
    pending: int = 0
    row: int = 0
    # How many tokens' keys and values are written or queued.
    computed: int = 0

    @property
    def length(self) -> int:
        return len(self.tokens) + self.pending

    @property
    def draws(self) -> int:
        return self.length - len(self.request.prompt)

    @property
    def room(self) -> int:
        """The draws that are left."""
        return self.request.max_tokens - self.draws

    @property
    def expected_length(self) -> int:
        """What a KV cache that grows makes room for."""
        return self.length + min(self.room, _LOOKAHEAD)
