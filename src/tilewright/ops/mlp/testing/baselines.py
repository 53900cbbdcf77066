"""What a torch user would run instead. Only `tilewright bench` calls these."""

from collections.abc import Callable
from typing import Any

from tilewright.spec import Tensor


def layer_by_layer(x: Tensor, weights: list[Tensor], grad_out: Tensor | None = None) -> Callable[[], Any]:
    """With `grad_out`, also the weights' gradients."""
    import torch

    def forward() -> Tensor:
        hidden = x
        for weight in weights[:-1]:
            hidden = torch.relu(torch.nn.functional.linear(hidden, weight))
        return torch.nn.functional.linear(hidden, weights[-1])

    if grad_out is None:
        return forward
    for weight in weights:
        weight.requires_grad_()
    return lambda: torch.autograd.grad(forward(), weights, grad_out)
