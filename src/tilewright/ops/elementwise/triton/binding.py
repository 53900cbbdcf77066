"""y = a + b, or a * factor. With nothing to fuse, torch's own kernels serve, except for a small eager call.

Its time is the host's, and a launch of ours takes less of that than torch's dispatcher. The bits are the same.
`copy` is always torch's: it moves weights and KV caches, which must neither wait for a compiler nor be rehearsed.
"""

import torch
import triton
import triton.language as tl

from tilewright.ops.elementwise import reference
from tilewright.ops.elementwise.reference import copy, take_columns
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.binding import is_plain_eager, needs_gradient
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.numerics import rounded
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div

__all__ = ["add", "copy", "scaled", "take_columns"]

_BLOCK, _MOST_ELEMENTS = 1024, 1 << 22
_DTYPES = torch.float32, torch.float16, torch.bfloat16


@triton.jit
def _combine(a: tl.tensor, b: tl.tensor, y: tl.tensor, factor: float, index: tl.tensor, mask: tl.tensor) -> None:
    values = tl.load(a + index, mask=mask).to(tl.float32)
    values = values * factor if b is None else values + tl.load(b + index, mask=mask).to(tl.float32)
    tl.store(y + index, rounded(values, y.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["count"])
def add_or_scale_kernel(
    a: tl.tensor,
    b: tl.tensor,
    y: tl.tensor,
    factor: float,
    count: tl.tensor,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(USE_PDL)
    # Only accesses with no mask are vectorised.
    if (tl.program_id(0) + 1) * BLOCK <= count:
        _combine(a, b, y, factor, index, None)
    else:
        _combine(a, b, y, factor, index, index < count)


def add(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    is_ours = _suits_kernel(a) and _suits_kernel(b) and a.dtype == b.dtype and a.shape == b.shape
    return _launch(a, b, 1.0) if is_ours else reference.add(a, b)


def scaled(x: torch.Tensor, factor: float) -> torch.Tensor:
    return _launch(x, None, factor) if _suits_kernel(x) else reference.scaled(x, factor)


def _suits_kernel(x: torch.Tensor) -> bool:
    if not is_plain_eager(x) or needs_gradient(x) or x.layout != torch.strided:
        return False
    return x.dtype in _DTYPES and x.numel() <= _MOST_ELEMENTS and x.is_contiguous()


def _launch(a: torch.Tensor, b: torch.Tensor | None, factor: float) -> torch.Tensor:
    y, count = new_output(a, a.shape), a.numel()
    launch(add_or_scale_kernel, ceil_div(count, _BLOCK), a, b, y, factor, count, BLOCK=_BLOCK, **with_pdl(a.device))
    return y
