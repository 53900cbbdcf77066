"""Where tensors lie: in a nest of arguments or results, and in one another's memory."""

from collections.abc import Iterator
from typing import Any

import torch

_C: Any = torch._C


def tensors_in(nest: Any) -> Iterator[torch.Tensor]:
    if isinstance(nest, torch.Tensor):
        yield nest
    elif isinstance(nest, tuple | list):
        for each in nest:
            yield from tensors_in(each)


def is_only_tensors(nest: Any) -> bool:
    if isinstance(nest, tuple | list):
        return all(map(is_only_tensors, nest))
    return nest is None or isinstance(nest, torch.Tensor)


def viewed_by(x: torch.Tensor, others: list[torch.Tensor]) -> torch.Tensor | None:
    return next((other for other in others if _C._is_alias_of(x, other)), None)


def first_byte(x: torch.Tensor) -> int:
    """From the start of its storage."""
    return int(x.storage_offset()) * x.element_size()


def reach(x: torch.Tensor) -> int:
    """From its first byte to its last."""
    steps = sum(stride * (size - 1) for size, stride in zip(x.shape, x.stride(), strict=True))
    return (steps + 1) * x.element_size() if x.numel() else 0
