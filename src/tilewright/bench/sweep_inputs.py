"""The inputs of one point of the sweep."""

import torch

from tilewright.bench.timing import Call

# Our call, and eager torch's.
Pair = tuple[Call, Call]


class Arrays:
    """Draws a point's inputs, and keeps those that have a gradient."""

    def __init__(self, dtype: str, place: torch.device, backward: bool) -> None:
        self.dtype, self.place, self.backward = getattr(torch, dtype), place, backward
        self.leaves: list[torch.Tensor] = []

    def normal(self, *shape: int, scale: float = 1.0, dtype: torch.dtype | None = None) -> torch.Tensor:
        x = torch.empty(shape, dtype=dtype or self.dtype, device=self.place).normal_(std=scale)
        self.leaves.append(x.requires_grad_(self.backward))
        return x

    def weight(self, *shape: int) -> torch.Tensor:
        return self.normal(*shape, scale=shape[-1] ** -0.5)

    def integers(self, limit: int, *shape: int) -> torch.Tensor:
        return torch.randint(limit, shape, device=self.place)

    def distinct(self, limit: int, count: int) -> torch.Tensor:
        return torch.randperm(limit, device=self.place)[:count]
