"""What references share, so that one text runs on NumPy arrays and on torch tensors, with autograd."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from tilewright.quant.weight import dense
from tilewright.spec import NUMPY_DTYPES, Tensor, dtype_of


def namespace(x: Tensor) -> Any:
    """The array API for `x`. `array_namespace` would do, but its cache makes torch.compile warn."""
    if hasattr(x, "is_cuda"):
        import array_api_compat.torch as torch_namespace

        return torch_namespace
    if isinstance(x, np.ndarray | np.generic):
        import array_api_compat.numpy as numpy_namespace

        return numpy_namespace
    raise TypeError(f"the reference takes NumPy arrays and torch tensors, got {type(x).__name__}; see tw.to_numpy")


def cast(x: Tensor, dtype: str) -> Tensor:
    if hasattr(x, "is_cuda"):
        return x.to(getattr(namespace(x), dtype))
    with np.errstate(over="ignore"):
        return np.asarray(x).astype(NUMPY_DTYPES[dtype], copy=False)


def working_dtype(*operands: Tensor | None) -> str:
    """The dtype in which a reference computes: float32, unless an operand is float64."""
    return "float64" if any(x is not None and dtype_of(x) == "float64" for x in operands) else "float32"


def widened(*operands: Tensor | None) -> list[Tensor]:
    """The operands in their working dtype. None stays None."""
    dtype = working_dtype(*operands)
    return [None if x is None else cast(x, dtype) for x in operands]


def decoded(weight: Tensor, x: Tensor) -> Tensor:
    """`dense(weight)`. But it stays packed if x needs a gradient, since autograd would keep the dense copy."""
    return weight if getattr(x, "requires_grad", False) else dense(weight)


def full_precision(x: Tensor) -> AbstractContextManager[object]:
    """A block in which torch's autocast leaves matmuls in their operands' dtype."""
    if not hasattr(x, "is_cuda") or x.is_meta:
        return nullcontext()
    import torch

    kind = x.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()


def as_matrix(x: Tensor) -> Tensor:
    return namespace(x).reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def arange(count: int, like: Tensor) -> Tensor:
    return namespace(like).arange(count, device=like.device)


def recomputed(function: Callable[..., Tensor], first: Tensor, *others: object) -> Tensor:
    """`function(first, *others)`. On torch, autograd saves only its inputs, and the backward pass runs it again."""
    if not hasattr(first, "is_cuda"):
        return function(first, *others)
    from torch.utils.checkpoint import checkpoint

    return checkpoint(function, first, *others, use_reentrant=False, preserve_rng_state=False)
