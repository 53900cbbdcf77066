"""What a torch user would run instead. Only `tilewright bench` calls these."""

from collections.abc import Callable
from typing import Any

from tilewright.spec import Tensor


def eager(x: Tensor, weight: Tensor, labels: Tensor) -> Callable[[], Any]:
    from torch.nn import functional

    return lambda: functional.cross_entropy(functional.linear(x, weight).float(), labels)


def liger(x: Tensor, weight: Tensor, labels: Tensor) -> Callable[[], Any]:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    loss = LigerFusedLinearCrossEntropyLoss()
    return lambda: loss(weight, x, labels)
