"""dw = Σ share, over the programs of the backward pass, in a fixed order.

A program owns a few columns, and loads many shares of them at once. The shares are contiguous.
"""

import torch
import triton
import triton.language as tl

from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.launch import launch, target_of
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp, next_power_of_two


@triton.jit(do_not_specialize=["share_count"])
def rms_norm_sum_shares(
    shares: tl.tensor,
    dw: tl.tensor,
    share_count: tl.tensor,
    WIDTH: tl.constexpr,
    SHARES: tl.constexpr,
    COLUMNS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((SHARES, COLUMNS), tl.float32)
    wait_for_inputs(USE_PDL)
    for first in range(0, share_count, SHARES):
        rows = first + tl.arange(0, SHARES).to(tl.int64)[:, None]
        total += load_float(shares + rows * WIDTH + columns[None, :], (rows < share_count) & (columns[None, :] < WIDTH))
    store_float(dw + columns, tl.sum(total, axis=0), columns < WIDTH)


def sum_shares(shares: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    count, width = shares.shape
    dw = new_output(shares, (width,), dtype)
    # About a program for each processor, with many shares in flight at once.
    columns = clamp(next_power_of_two(width // target_of(shares.device).num_sms), 16, 1024)
    launch(
        rms_norm_sum_shares, ceil_div(width, columns), shares, dw, count,
        WIDTH=width, SHARES=8192 // columns, COLUMNS=columns, num_warps=8, **with_pdl(shares.device),
    )  # fmt: skip
    return dw
