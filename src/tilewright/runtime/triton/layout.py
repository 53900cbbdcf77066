"""Views of tensors in the forms that kernels address."""

import torch


def as_rows(x: torch.Tensor) -> tuple[torch.Tensor, int]:
    """`x` as rows of adjacent elements, and the stride between rows. Copies only a layout that has no such view."""
    width = x.shape[-1]
    if x.is_contiguous():
        return x, width
    rows = x.reshape(-1, width)
    return (rows, rows.stride(0)) if rows.stride(1) == 1 else (rows.contiguous(), width)


def with_adjacent_channels(x: torch.Tensor) -> torch.Tensor:
    """`x` with stride 1 on its last axis, which wide loads need."""
    return x if x.stride(-1) == 1 or x.shape[-1] == 1 else x.contiguous()
