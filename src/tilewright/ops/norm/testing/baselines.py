"""What a torch user would run instead. Only `tilewright bench` calls these."""

from collections.abc import Callable
from typing import Any

from tilewright.spec import Tensor


def _add_and_norm(x: Tensor, weight: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    import torch

    z = x + residual
    return torch.nn.functional.rms_norm(z, weight.shape, weight, 1e-6), z


def eager(x: Tensor, weight: Tensor, residual: Tensor, **_: Any) -> Callable[[], Any]:
    return lambda: _add_and_norm(x, weight, residual)


def compiled(x: Tensor, weight: Tensor, residual: Tensor, **_: Any) -> Callable[[], Any]:
    import torch

    function = torch.compile(_add_and_norm, dynamic=False)
    return lambda: function(x, weight, residual)


def liger(x: Tensor, weight: Tensor, residual: Tensor, **_: Any) -> Callable[[], Any]:
    from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction

    return lambda: LigerFusedAddRMSNormFunction.apply(x, residual, weight, 1e-6, 0.0, "llama", False)
