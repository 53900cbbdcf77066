"""What a torch user would run instead. Only `tilewright bench` calls these."""

from collections.abc import Callable
from typing import Any

from tilewright.spec import Tensor


def _convolve(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    from torch.nn import functional

    channels, taps = weight.shape
    y = functional.conv1d(x.mT, weight[:, None], bias, padding=taps - 1, groups=channels)
    return functional.silu(y[..., : x.shape[1]]).mT


def eager(x: Tensor, weight: Tensor, bias: Tensor, **_: Any) -> Callable[[], Any]:
    return lambda: _convolve(x, weight, bias)


def compiled(x: Tensor, weight: Tensor, bias: Tensor, **_: Any) -> Callable[[], Any]:
    import torch

    function = torch.compile(_convolve, dynamic=False)
    return lambda: function(x, weight, bias)
