"""What a torch user would run instead. Only `tilewright bench` calls these."""

from collections.abc import Callable
from typing import Any

from tilewright.spec import Tensor


def eager(x: Tensor, weight: Tensor) -> Callable[[], Any]:
    import torch

    return lambda: torch.nn.functional.linear(x, weight)
