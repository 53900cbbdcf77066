"""Views of tensors in the forms that kernels address."""

import torch
import triton
import triton.language as tl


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


@triton.jit
def aligned(stride: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """A `stride` that is a multiple of ALIGN already. Rounding it shows that to the compiler, which then loads wide.

    Triton's own test is for multiples of 16, and would compile again for some lengths if a stride depends on one.
    """
    return stride // ALIGN * ALIGN
