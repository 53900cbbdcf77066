"""The decoding ops in plain array code."""

import math

import numpy as np

from tilewright.ops._common.array_api import arange, cast, namespace
from tilewright.ops.decoding import contract
from tilewright.ops.decoding.contract import MASK_BITS
from tilewright.spec import Tensor, dtype_of

__all__ = ["adjust_logits", "commit_tokens", "input_tokens", "top_logprobs"]


def input_tokens(given: Tensor, previous: Tensor) -> Tensor:
    contract.check_input(given, previous)
    return resolve(given, previous)


def adjust_logits(
    logits: Tensor,
    *,
    slots: Tensor | None = None,
    counts: Tensor | None = None,
    bias: Tensor | None = None,
    penalties: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    contract.check_adjust(logits, slots, counts, bias, penalties, mask)
    return adjust(logits, slots, counts, bias, penalties, mask)


def commit_tokens(
    logits: Tensor, tokens: Tensor, dst: Tensor, *, slots: Tensor | None = None, state: Tensor | None = None
) -> None:
    contract.check_commit(logits, tokens, dst, slots, state)
    commit(logits, tokens, dst, slots, state)


def top_logprobs(logits: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, Tensor]:
    contract.check_logprobs(logits, tokens, count)
    return logprobs(logits, tokens, int(count))


def resolve(given: Tensor, previous: Tensor) -> Tensor:
    xp = namespace(given)
    contract.INPUT_FAULT.raise_if(xp.any(given < -1 - previous.shape[0]))
    tokens, is_pending = xp.asarray(given, copy=True), given < -1
    tokens[is_pending] = previous[-2 - given[is_pending]]
    return tokens


def adjust(
    logits: Tensor,
    slots: Tensor | None,
    counts: Tensor,
    bias: Tensor,
    penalties: Tensor,
    mask: Tensor | None,
) -> Tensor:
    xp = namespace(logits)
    adjusted = xp.asarray(logits, copy=True)
    if slots is not None:
        contract.ADJUST_FAULT.raise_if(xp.any((slots < -1) | (slots >= counts.shape[0])))
        rows = slots >= 0
        seen = counts[slots[rows]]
        repetition, presence, frequency = (penalties[rows][:, column, None] for column in range(3))
        with np.errstate(over="ignore", invalid="ignore"):
            x = logits[rows] + bias[slots[rows]]
            x = xp.where(seen > 0, xp.where(x < 0, x * repetition, x / repetition), x)
            adjusted[rows] = xp.where(seen > 1, x - (presence + frequency * cast(seen >> 1, dtype_of(x))), x)
    if mask is not None:
        columns = arange(logits.shape[1], logits)
        adjusted[(mask[:, columns // MASK_BITS] >> cast(columns % MASK_BITS, "int32")) & 1 == 0] = -math.inf
    return adjusted


def commit(logits: Tensor, tokens: Tensor, dst: Tensor, slots: Tensor | None, state: Tensor) -> None:
    xp = namespace(logits)
    rows, vocab = logits.shape
    contract.COMMIT_FAULT.raise_if(xp.any((tokens < 0) | (tokens >= vocab)))
    if slots is not None:
        contract.COMMIT_FAULT.raise_if(xp.any((slots < -1) | (slots >= state.shape[0])))
        state[slots[slots >= 0], tokens[slots >= 0]] += 2
    dst[:rows] = xp.where(xp.isnan(logits[arange(rows, logits), tokens]), -1, tokens)


def logprobs(logits: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, Tensor]:
    xp = namespace(logits)
    rows, vocab = logits.shape
    contract.LOGPROBS_FAULT.raise_if(xp.any((tokens < -1) | (tokens >= vocab)))
    ids = tokens[:, None]
    if count:
        # An ascending sort puts NaN last.
        ids = xp.concat([ids, cast(xp.argsort(-logits, axis=-1, stable=True)[:, :count], "int32")], axis=-1)
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        gaps = logits - xp.max(logits, axis=-1, keepdims=True)
        values = gaps[arange(rows, logits)[:, None], ids] - xp.log(xp.sum(xp.exp(gaps), axis=-1, keepdims=True))
    return xp.where(ids < 0, 0.0, values), xp.asarray(ids, copy=True)
