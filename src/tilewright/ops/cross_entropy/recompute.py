"""Keeps torch's autograd from saving every chunk of the reference's logits."""

from collections.abc import Callable

from tilewright.spec import Tensor


def recomputed(function: Callable[..., Tensor], first: Tensor, *others: object) -> Tensor:
    """`function(first, *others)`. On torch, the backward pass runs it again."""
    if not hasattr(first, "is_cuda"):
        return function(first, *others)
    from torch.utils.checkpoint import checkpoint

    return checkpoint(function, first, *others, use_reentrant=False, preserve_rng_state=False)
