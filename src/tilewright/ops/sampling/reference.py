"""Sampling in plain array code.

The Gumbel-max trick draws from the softmax: the token with the largest `gap + noise` wins, where
`gap = (logit - largest logit) / temperature`. The noise is a hash of the state, the row and the token.
"""

import math
from contextlib import nullcontext

import numpy as np

from tilewright.ops._common.array_api import arange, cast, namespace, widened
from tilewright.ops.sampling import contract
from tilewright.ops.sampling.contract import FIRST_MULTIPLIER, INCREMENT, LOWEST_GAP, SECOND_MULTIPLIER
from tilewright.spec import Tensor, dtype_of

__all__ = ["sample", "sample_rows"]

# Words are held in int64, because torch has no arithmetic on uint32.
_WORD = 2**32 - 1


def sample(
    logits: Tensor,
    state: Tensor | None = None,
    *,
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
) -> Tensor:
    options = contract.check(logits, state, temperature, top_k, top_p, min_p)
    return draw(logits, state, *options) if options.temperature > 0 else greedy(logits)


def sample_rows(logits: Tensor, state: Tensor, settings: Tensor) -> Tensor:
    contract.check_rows(logits, state, settings)
    return draw_rows(logits, state, settings)


def draw_rows(logits: Tensor, state: Tensor, settings: Tensor) -> Tensor:
    tokens = greedy(logits)
    for row, (temperature, top_k, top_p, min_p) in enumerate(settings.tolist()):
        if temperature > 0:
            top_k = int(top_k) if top_k < logits.shape[1] else 0
            tokens[row] = draw(logits[row], state[row], temperature, top_k, top_p, min_p)
    return tokens


def greedy(logits: Tensor) -> Tensor:
    _, _, is_max = _ranked(logits)
    return _argmax(cast(is_max, "int32"), logits)


def draw(logits: Tensor, state: Tensor, temperature: float, top_k: int, top_p: float, min_p: float) -> Tensor:
    gaps = filtered_gaps(logits, temperature, top_k, top_p, min_p)
    words = cast(state, "int64") & _WORD
    tokens = _argmax(gaps + _gumbel(_random_bits(words, *gaps.shape), dtype_of(gaps)), logits)
    low = words[..., 2:3] + 1
    state[..., 2:3] = cast(low, "int32")
    state[..., 3:4] = cast(words[..., 3:4] + (low >> 32), "int32")
    return tokens


def filtered_gaps(logits: Tensor, temperature: float, top_k: int, top_p: float, min_p: float) -> Tensor:
    """The gaps as `(rows, vocab)`, with -inf for each token that a filter drops."""
    xp = namespace(logits)
    values, row_max, is_max = _ranked(logits)

    def gaps_of(x: Tensor) -> Tensor:
        # An infinite maximum leaves every other token an infinite way behind.
        is_finite = xp.isfinite(row_max)
        behind = xp.where(is_finite, x, -math.inf) - xp.where(is_finite, row_max, 0.0)
        gaps = behind * contract.inverse_temperature(temperature)
        return xp.where(gaps > LOWEST_GAP, gaps, LOWEST_GAP)

    threshold = xp.full_like(row_max, -math.inf)
    with np.errstate(over="ignore", under="ignore") if isinstance(values, np.ndarray) else nullcontext():
        gaps = xp.where(is_max, 0.0, gaps_of(values))
        if top_k or top_p < 1:
            ascending = xp.sort(values, axis=-1, stable=False)
            if top_k:
                threshold = ascending[:, -top_k, None]
            if top_p < 1:
                masses = xp.where(ascending >= threshold, xp.exp(gaps_of(ascending)), 0.0)
                tails = xp.cumulative_sum(masses, axis=-1)
                in_nucleus = tails > (1 - top_p) * tails[:, -1:]
                threshold = xp.min(xp.where(in_nucleus, ascending, row_max), axis=-1, keepdims=True)
    return xp.where((values >= threshold) & (gaps >= contract.min_gap(min_p)), gaps, -math.inf)


def _ranked(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The rows with -inf for NaN, each row's largest value, and where that is. NaN counts only among NaNs."""
    xp = namespace(logits)
    (rows,) = widened(xp.reshape(logits, (math.prod(logits.shape[:-1]), logits.shape[-1])))
    is_nan = xp.isnan(rows)
    values = xp.where(is_nan, -math.inf, rows)
    row_max = xp.max(values, axis=-1, keepdims=True)
    return values, row_max, (rows == row_max) | xp.all(is_nan, axis=-1, keepdims=True)


def _argmax(scores: Tensor, logits: Tensor) -> Tensor:
    xp = namespace(scores)
    return xp.reshape(cast(xp.argmax(scores, axis=-1), "int32"), tuple(logits.shape[:-1]))


def _mix(x: Tensor) -> Tensor:
    x = x & _WORD
    x = (x ^ (x >> 16)) * FIRST_MULTIPLIER & _WORD
    x = (x ^ (x >> 15)) * SECOND_MULTIPLIER & _WORD
    return x ^ (x >> 15)


def _random_bits(words: Tensor, rows: int, vocab: int) -> Tensor:
    a, b = words[..., 0:1], words[..., 1:2]
    # A row with a state of its own is that state's first.
    row = arange(rows, words)[:, None] if words.ndim == 1 else 0
    # The key is stirred alone first, or the next seed would repeat this one's stream a step ahead.
    for word in (0, words[..., 2:3], words[..., 3:4], row):
        a = _mix(a + word + INCREMENT)
        b = _mix(b ^ a)
        a = a + b
    return _mix(_mix(arange(vocab, words) + a) ^ b)


def _gumbel(bits: Tensor, dtype: str) -> Tensor:
    """`-log(-log(1 - u))` for a uniform u. Winners have a tiny u, so its digits must survive."""
    xp = namespace(bits)
    u, rest = ((cast(x, dtype) + 0.5) * 2.0**-32 for x in (bits, _WORD - bits))
    is_small = u < 0.5
    return -xp.log(-xp.where(is_small, xp.log1p(xp.where(is_small, -u, 0.0)), xp.log(rest)))
