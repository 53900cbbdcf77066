"""gradient = Σ of its shares, in a fixed order.

With too few blocks to fill the device, several programs share the loop of each, and leave their sums in float32.
"""

import torch
import triton
import triton.language as tl

from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.numerics import store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div

_SHARES, _ELEMENTS = tl.constexpr(4), tl.constexpr(512)


@triton.jit
def store_share(
    gradient: tl.tensor, sums: tl.tensor, shares: tl.tensor, at: tl.tensor, tile: tl.tensor, mask: tl.tensor
) -> None:
    """A lone share is the gradient."""
    if shares == 1:
        store_float(gradient + at, tile, mask)
    else:
        tl.store(sums + at, tile, mask=mask)


@triton.jit(do_not_specialize=["shares", "rows"])
def sum_shares(
    sums: tl.tensor, gradient: tl.tensor, shares: tl.tensor, rows: tl.tensor, DIM: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    at, count = tl.program_id(0).to(tl.int64) * _ELEMENTS + tl.arange(0, _ELEMENTS), rows.to(tl.int64) * DIM
    total = tl.zeros((_ELEMENTS,), tl.float32)
    wait_for_inputs(USE_PDL)
    for first in range(0, shares, _SHARES):
        for offset in tl.static_range(_SHARES):
            share = first + offset
            total += tl.load(sums + share * count + at, mask=at < tl.where(share < shares, count, 0), other=0.0)
    store_float(gradient + at, total, at < count)


def new_sums(gradient: torch.Tensor, shares: int, stand_in: torch.Tensor) -> torch.Tensor:
    """For one share, any float32 `stand_in`, so that a kernel's types do not depend on the length."""
    return stand_in if shares == 1 else new_output(stand_in, (shares, *gradient.shape))


def finish(gradient: torch.Tensor, shares: int, sums: torch.Tensor) -> None:
    if shares > 1:
        launch(
            sum_shares, ceil_div(gradient.numel(), _ELEMENTS.value), sums, gradient, shares,
            gradient.shape[:-1].numel(), DIM=gradient.shape[-1], **with_pdl(gradient.device),
        )  # fmt: skip
