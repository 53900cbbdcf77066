"""A row's settings, and the method that they call for.

A kernel takes `settings`, `(rows, 4)`, or None and four scalars that all rows share. Both go through the same
arithmetic, so they draw the same token. With `settings`, every method is launched, and each skips the others' rows.
"""

import triton
import triton.language as tl

from tilewright.ops.sampling import contract

GREEDY = tl.constexpr(0)
PLAIN_DRAW = tl.constexpr(1)
REJECTION = tl.constexpr(2)
CANDIDATES = tl.constexpr(3)

_LOWEST_GAP = tl.constexpr(contract.LOWEST_GAP)
_LEAST_NORMAL = tl.constexpr(contract.LEAST_NORMAL)
_MOST_TEMPERATURE = tl.constexpr(contract.MOST_TEMPERATURE)


@triton.jit
def _load(settings: tl.tensor, row: tl.tensor, VOCAB: tl.constexpr) -> tl.tuple:
    at = settings + 4 * row
    top_k = tl.load(at + 1)
    return tl.load(at), tl.where(top_k < VOCAB, top_k, 0.0).to(tl.int32), tl.load(at + 2), tl.load(at + 3)


@triton.jit
def filters_of(
    settings: tl.tensor,
    row: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    VOCAB: tl.constexpr,
) -> tl.tuple:
    """The inverse temperature, top_k, top_p, and the least gap that min_p keeps."""
    if settings is not None:
        temperature, top_k, top_p, min_p = _load(settings, row, VOCAB)
    temperature = tl.minimum(tl.maximum(tl.cast(temperature, tl.float32), _LEAST_NORMAL), _MOST_TEMPERATURE)
    # Above 1 it would keep no token, and rejection sampling would never end.
    min_p = tl.minimum(tl.cast(min_p, tl.float32), 1.0)
    min_gap = tl.where(min_p > 0, tl.log(tl.maximum(min_p, _LEAST_NORMAL)), _LOWEST_GAP)
    return 1.0 / temperature, top_k, top_p, min_gap


@triton.jit
def method_of(settings: tl.tensor, row: tl.tensor, MAX_K: tl.constexpr, VOCAB: tl.constexpr) -> tl.tensor:
    """The choice that `sample.draw` makes on the host."""
    temperature, top_k, top_p, _ = _load(settings, row, VOCAB)
    method = tl.where((top_k > 0) & (top_k <= MAX_K), CANDIDATES, tl.where(top_p < 1, REJECTION, PLAIN_DRAW))
    return tl.where(temperature > 0, method, GREEDY)


@triton.jit
def radix_top_k(settings: tl.tensor, row: tl.tensor, MAX_K: tl.constexpr, VOCAB: tl.constexpr) -> tl.tensor:
    """The row's top_k if it takes a radix select, and else 0."""
    temperature, top_k, _top_p, _min_p = _load(settings, row, VOCAB)
    return tl.where((temperature > 0) & (top_k > MAX_K), top_k, 0)
