"""What a torch user would run instead. Only `tilewright bench` calls these."""

from collections.abc import Callable
from typing import Any

from tilewright.spec import Tensor


def embedding(table: Tensor, idx: Tensor) -> Callable[[], Any]:
    import torch

    return lambda: torch.nn.functional.embedding(idx, table)


def index_add(src: Tensor, idx: Tensor, dst: Tensor, **_: object) -> Callable[[], Any]:
    return lambda: dst.index_add_(0, idx, src)


def deterministic_index_add(src: Tensor, idx: Tensor, dst: Tensor, **_: object) -> Callable[[], Any]:
    import torch

    def call() -> Tensor:
        before = torch.are_deterministic_algorithms_enabled()
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        torch.use_deterministic_algorithms(True)
        try:
            return dst.index_add_(0, idx, src)
        finally:
            torch.use_deterministic_algorithms(before, warn_only=warn_only)

    return call


def index_copy(src: Tensor, idx: Tensor, dst: Tensor, **_: object) -> Callable[[], Any]:
    return lambda: dst.index_copy_(0, idx, src)
