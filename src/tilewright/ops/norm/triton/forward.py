"""z = x + residual;  y = scale * (z / sqrt(mean(z²) + eps) * (weight_offset + weight) + post_residual)

A program owns BLOCK_M whole rows. The op is memory-bound, so what counts is that each byte moves once: a row of up to
BLOCK_N elements stays in registers between the reduction and the store. A wider row is read twice, the second time
mostly from L2. Arithmetic is float32. Inputs may have any row stride, but a row's elements are adjacent.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops._common.operands import refuse_float64
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.layout import aligned, as_rows
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, next_power_of_two


class Config(NamedTuple):
    block_m: int
    block_n: int
    num_warps: int


@launch_rule("triton.norm")
def config(width: int) -> Config:
    """A whole row where it fits in registers, and enough narrow rows to give a program 1,024 elements."""
    block_n = min(next_power_of_two(width), 16384)
    return Config(block_m=max(1024 // block_n, 1), block_n=block_n, num_warps=4 if block_n <= 4096 else 16)


@triton.jit
def _load_z(x: tl.tensor, residual: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    # Nothing is reused, yet on an H200 large inputs stream faster with this hint than with none, or its opposite.
    z = tl.load(x + columns, mask=mask, other=0.0, eviction_policy="evict_last").to(tl.float32)
    if residual is not None:
        z += tl.load(residual + columns, mask=mask, other=0.0, eviction_policy="evict_last").to(tl.float32)
    return z


# A new batch size or stride must not compile again. An operand that is None is compiled out.
@triton.jit(do_not_specialize=["num_rows", "x_stride", "residual_stride", "post_stride"])
def rms_norm_forward_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    residual: tl.tensor,
    post_residual: tl.tensor,
    y: tl.tensor,
    z_out: tl.tensor,
    num_rows: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    post_stride: tl.tensor,
    eps: float,
    weight_offset: float,
    scale: float,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offsets = tl.arange(0, BLOCK_N)[None, :]
    row_mask = rows < num_rows
    x += rows * aligned(x_stride, ALIGN)
    if residual is not None:
        residual += rows * aligned(residual_stride, ALIGN)
    wait_for_inputs(USE_PDL)

    z = _load_z(x, residual, offsets, row_mask & (offsets < WIDTH))
    squares = z * z
    for start in range(BLOCK_N, WIDTH, BLOCK_N):
        more = _load_z(x, residual, start + offsets, row_mask & (start + offsets < WIDTH))
        squares += more * more
    rstd = tl.rsqrt(tl.sum(squares, axis=1, keep_dims=True) / WIDTH + eps)

    for start in range(0, WIDTH, BLOCK_N):
        columns = start + offsets
        mask = row_mask & (columns < WIDTH)
        if WIDTH > BLOCK_N:
            z = _load_z(x, residual, columns, mask)
        if z_out is not None:
            store_float(z_out + rows * WIDTH + columns, z, mask)
        result = z * rstd
        if weight is not None:
            result *= load_float(weight + columns, columns < WIDTH) + weight_offset
        if post_residual is not None:
            result += load_float(post_residual + rows * aligned(post_stride, ALIGN) + columns, mask)
        store_float(y + rows * WIDTH + columns, result * scale, mask)


def forward(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    residual: torch.Tensor | None,
    post_residual: torch.Tensor | None,
    eps: float,
    weight_offset: float,
    scale: float,
    return_sum: bool,
) -> list[torch.Tensor]:
    """Returns y, and then z if `return_sum`."""
    refuse_float64("rms_norm", x, weight, residual, post_residual)
    shape, numel = x.shape, x.numel()
    y = new_output(x, shape)
    z = new_output(x if residual is None else residual, shape) if return_sum else None
    if numel:
        width = shape[-1]
        num_rows = numel // width
        block_m, block_n, num_warps = config(width)
        x, x_stride = as_rows(x)
        residual, residual_stride = (None, 0) if residual is None else as_rows(residual)
        post_residual, post_stride = (None, 0) if post_residual is None else as_rows(post_residual)
        launch(
            rms_norm_forward_kernel, ceil_div(num_rows, block_m),
            x, None if weight is None else weight.contiguous(), residual, post_residual, y, z,
            num_rows, x_stride, residual_stride, post_stride, eps, weight_offset, scale,
            WIDTH=width, ALIGN=math.gcd(8, x_stride, residual_stride, post_stride),
            BLOCK_M=block_m, BLOCK_N=block_n, num_warps=num_warps, **with_pdl(x.device),
        )  # fmt: skip
    return [y] if z is None else [y, z]
