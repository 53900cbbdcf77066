"""What a reply is made of."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(frozen=True)
class ToolCall:
    """`id` is random, so comparisons leave it out."""

    id: str = field(compare=False)
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class TokenLogprob:
    """From the model's own logits, before any penalty or filter. A prompt's first token has no `logprob`."""

    token: int
    logprob: float | None
    top: list[tuple[int, float]]


class Delta(NamedTuple):
    """What has become certain since the last one. Reasoning comes before text."""

    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    logprobs: list[TokenLogprob]


@dataclass(frozen=True)
class Completion:
    """`tokens` leaves out the EOS token, and `text` the stop string, the reasoning and the tool calls."""

    text: str
    tokens: list[int]
    # "stop", "length" or "tool_calls".
    finish_reason: str
    prompt_tokens: int = 0
    prefill_tokens_per_s: float = field(default=0.0, compare=False)
    # 0 if the reply ended on its first token, which the prefill gives.
    decode_tokens_per_s: float = field(default=0.0, compare=False)
    # The prompt's first tokens that were still in the KV cache. The prefill's rate leaves them out.
    cached_tokens: int = field(default=0, compare=False)
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    stop_string: str | None = None
    # One for each of `tokens`, and for each of the prompt's, if they were asked for.
    logprobs: list[TokenLogprob] | None = None
    prompt_logprobs: list[TokenLogprob] | None = None
    # With `draft`: the guesses that were checked, and those of them that were right.
    drafted_tokens: int = field(default=0, compare=False)
    accepted_tokens: int = field(default=0, compare=False)
