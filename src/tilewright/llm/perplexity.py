"""Perplexity over a sliding window. Each token but the first is scored once, and no logits leave the device."""

import math
import sys
from collections.abc import Callable
from typing import NamedTuple

from tilewright.llm.model import Model


class Perplexity(NamedTuple):
    """`loss` is the mean negative log-likelihood, in nats, of the `tokens` that were scored."""

    perplexity: float
    loss: float
    tokens: int
    context: int
    stride: int


def measure_perplexity(
    model: Model,
    text: str,
    context: int,
    stride: int | None = None,
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> Perplexity:
    """A window of `context` tokens moves by `stride`, and scores those that are new. The last ends with the text."""
    stride = context // 2 if stride is None else stride
    if not 1 <= stride < context:
        raise ValueError(f"the stride must be from 1 to {context - 1}, for a context of {context}, and is {stride}")
    ids = model.tokenize(text)
    if len(ids) < 2:
        raise ValueError(f"the text has {len(ids)} token, and the first is never scored")
    # A model that was trained with a BOS token predicts badly without it, so it starts every window.
    bos = ids[:1] if ids[:1] == model.tokenize("")[:1] else []
    total, start = 0.0, 1
    progress(0, len(ids) - 1)
    for stop in (*range(context, len(ids), stride), len(ids)):
        window = bos + ids[max(stop - context, 0) + len(bos) : stop]
        total -= math.fsum(log_likelihoods(model, window)[start - stop :])
        start = stop
        progress(stop - 1, len(ids) - 1)
    if (loss := total / (len(ids) - 1)) > math.log(sys.float_info.max):
        raise FloatingPointError(f"the loss is {loss:g}, so the perplexity overflows: the weights may be damaged")
    return Perplexity(math.exp(loss), loss, len(ids) - 1, context, stride)


def log_likelihoods(model: Model, tokens: list[int]) -> list[float]:
    """Of each token but the first, given those before it."""
    scores = model.generate(tokens, max_tokens=0, prompt_logprobs=0).prompt_logprobs or ()
    return [each.logprob for each in scores if each.logprob is not None]
