"""What a torch user would run instead. Only `tilewright bench` calls these."""

from collections.abc import Callable
from typing import Any

from tilewright.quant.weight import Quantized
from tilewright.spec import Tensor


def eager(x: Tensor, weight: Tensor) -> Callable[[], Any]:
    """A quantised weight is held dense."""
    import torch

    dense = weight.dequantize(x.dtype) if isinstance(weight, Quantized) else weight
    return lambda: torch.nn.functional.linear(x, dense)
