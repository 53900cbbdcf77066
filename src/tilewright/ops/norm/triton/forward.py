"""z = x + residual;  y = scale * (z / sqrt(mean(z²) + eps) * (weight_offset + weight) + post_residual)

A program owns ROWS whole rows. Where a row fits in one block it stays in registers, so each byte moves once.
A wider row is read twice, the second time mostly from cache. Elements of a row are adjacent.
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


class Plan(NamedTuple):
    block: int
    rows: int
    warps: int


@launch_rule("triton.norm")
def plan(width: int) -> Plan:
    block = min(next_power_of_two(width), 16384)
    rows = max(1024 // block, 1)
    return Plan(block, rows, warps=4 if block <= 4096 else 16)


@triton.jit
def _load_sum(x: tl.tensor, residual: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    # Nothing is reused, yet on an H200 large inputs stream faster with this hint than with none, or its opposite.
    z = tl.load(x + columns, mask=mask, other=0.0, eviction_policy="evict_last").to(tl.float32)
    if residual is not None:
        z += tl.load(residual + columns, mask=mask, other=0.0, eviction_policy="evict_last").to(tl.float32)
    return z


@triton.jit(do_not_specialize=["row_count", "x_stride", "residual_stride", "post_stride"])
def rms_norm_forward(
    x: tl.tensor,
    weight: tl.tensor,
    residual: tl.tensor,
    post_residual: tl.tensor,
    y: tl.tensor,
    z_out: tl.tensor,
    row_count: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    post_stride: tl.tensor,
    eps: float,
    weight_offset: float,
    scale: float,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    lanes = tl.arange(0, BLOCK)[None, :]
    in_rows = rows < row_count
    x += rows * aligned(x_stride, ALIGN)
    if residual is not None:
        residual += rows * aligned(residual_stride, ALIGN)
    wait_for_inputs(USE_PDL)

    z = _load_sum(x, residual, lanes, in_rows & (lanes < WIDTH))
    squares = z * z
    for start in range(BLOCK, WIDTH, BLOCK):
        more = _load_sum(x, residual, start + lanes, in_rows & (start + lanes < WIDTH))
        squares += more * more
    inverse_rms = tl.rsqrt(tl.sum(squares, axis=1, keep_dims=True) / WIDTH + eps)

    for start in range(0, WIDTH, BLOCK):
        columns = start + lanes
        mask = in_rows & (columns < WIDTH)
        if WIDTH > BLOCK:
            z = _load_sum(x, residual, columns, mask)
        if z_out is not None:
            store_float(z_out + rows * WIDTH + columns, z, mask)
        result = z * inverse_rms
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
    refuse_float64("rms_norm", x, weight, residual, post_residual)
    shape, count = x.shape, x.numel()
    y = new_output(x, shape)
    z = new_output(x if residual is None else residual, shape) if return_sum else None
    if count:
        width = shape[-1]
        block, rows, warps = plan(width)
        x, x_stride = as_rows(x)
        residual, residual_stride = (None, 0) if residual is None else as_rows(residual)
        post_residual, post_stride = (None, 0) if post_residual is None else as_rows(post_residual)
        launch(
            rms_norm_forward, ceil_div(count // width, rows),
            x, None if weight is None else weight.contiguous(), residual, post_residual, y, z,
            count // width, x_stride, residual_stride, post_stride, eps, weight_offset, scale,
            WIDTH=width, ALIGN=math.gcd(8, x_stride, residual_stride, post_stride),
            BLOCK=block, ROWS=rows, num_warps=warps, **with_pdl(x.device),
        )  # fmt: skip
    return [y] if z is None else [y, z]
