"""The RMSNorm module."""

import torch

from tilewright.ops.norm import rms_norm
from tilewright.spec import Tensor


class RMSNorm(torch.nn.Module):
    """Normalises the last axis, with the gain `weight_offset + weight`, which starts at 1."""

    def __init__(
        self,
        dim: int,
        eps: float = 1e-6,
        *,
        weight_offset: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps = eps
        self.weight_offset = weight_offset
        self.weight = torch.nn.Parameter(torch.empty(dim, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.constant_(self.weight, 1.0 - self.weight_offset)

    def forward(
        self,
        x: torch.Tensor,
        residual: torch.Tensor | None = None,
        *,
        post_residual: torch.Tensor | None = None,
        scale: float = 1.0,
        return_sum: bool = False,
    ) -> Tensor:
        """The arguments and results are those of `tw.rms_norm`."""
        return rms_norm(
            x,
            self.weight,
            eps=self.eps,
            weight_offset=self.weight_offset,
            residual=residual,
            post_residual=post_residual,
            scale=scale,
            return_sum=return_sum,
        )

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, eps={self.eps}, weight_offset={self.weight_offset}"
