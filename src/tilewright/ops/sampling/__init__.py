"""Choosing the next token from logits, on the device."""

import secrets

import numpy as np

from tilewright.ops._common.dispatch import kernels
from tilewright.ops._common.fast_path import fast_path
from tilewright.ops._common.operands import common_backend
from tilewright.ops.sampling import contract
from tilewright.runtime.arrays import asarray
from tilewright.spec import Tensor

__all__ = ["random_state", "sample", "sample_rows"]


def random_state(seed: int | None, *, device: object = None) -> Tensor:
    """The state of `sample`: four int32 words, a key and a counter. `seed` has 64 bits; None takes one from the OS.

    `tw.copy(tw.random_state(seed, device=...), state)` reseeds a state in place, also under a recording that uses it.
    """
    if seed is None:
        seed = secrets.randbits(64)
    contract.check_seed("random_state", seed)
    high, low = divmod(int(seed) % 2**64, 2**32)
    return asarray(np.array([low, high, 0, 0], np.uint32).view(np.int32), device=device)


@fast_path
def sample(
    logits: Tensor,
    state: Tensor | None = None,
    *,
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
) -> Tensor:
    """One int32 token for each row of `logits`, which is `(..., vocab)`.

    Temperature 0 takes the largest logit, ties to the lower index, and leaves `state` alone. Any other draws from
    `softmax(logits / temperature)` after `top_k`, `top_p` and `min_p`, in that order, and advances `state` in place.
    A filter keeps the largest logit, and keeps or drops equal logits together. NaN ranks below -inf.

    For logits of `(rows, vocab)`, `state` may be `(rows, 4)`. Each row then draws what it would alone with its state.
    """
    backend = common_backend("sample", logits, optional=(state,))
    options = contract.check(logits, state, temperature, top_k, top_p, min_p)
    module = kernels("sampling", backend)
    return module.draw(logits, state, *options) if options.temperature > 0 else module.greedy(logits)


@fast_path
def sample_rows(logits: Tensor, state: Tensor, settings: Tensor) -> Tensor:
    """`sample` for the engine, with settings for each row that stay on the device. It is not public.

    `logits` is `(rows, vocab)` and `state` is `(rows, 4)`. `settings` is float32 `(rows, 4)`: temperature, top_k, top_p
    and min_p, which the caller has checked. Each row gets the token, and the next state, that it would alone.
    """
    backend = common_backend("sample_rows", logits, state, settings)
    contract.check_rows(logits, state, settings)
    return kernels("sampling", backend).draw_rows(logits, state, settings)
