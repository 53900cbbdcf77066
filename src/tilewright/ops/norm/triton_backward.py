"""With u = z / rms(z) and g = scale * dy * gain:  dz = (g - u * mean(g * u)) / rms(z) + dsum;  dw = Σ scale * dy * u

A few programs per processor stride over the rows, each adding up its own share of dw; the shares are then summed
in a fixed order, so there are no atomics. rms(z) is recomputed, which costs no traffic. A row wider than a block is
read twice, and its share of dw lives in memory. Incoming gradients may have any strides, 0 included.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.norm.triton_forward import load_sum
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.chaining import chained, wait_for_inputs
from tilewright.runtime.triton.launch import launch, target_of
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.spec import ceil_div, clamp, next_power_of_two


class Plan(NamedTuple):
    block: int
    rows: int
    warps: int
    programs_per_processor: int


@launch_rule("triton.norm_backward")
def plan(width: int) -> Plan:
    block = min(next_power_of_two(width), 8192)
    rows = max(2048 // block, 1)
    if block == 4096:
        # Three small programs on a processor cover each other's reductions better than two large ones.
        return Plan(block, rows, warps=4, programs_per_processor=3)
    warps = clamp(block * rows // 512, 4, 16)
    return Plan(block, rows, warps, programs_per_processor=16 // warps)


@triton.jit
def _gain(weight: tl.tensor, weight_offset: float, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    gain = tl.full(columns.shape, 1.0, tl.float32)
    if weight is not None:
        gain = load_float(weight + columns, columns < WIDTH) + weight_offset
    return gain


@triton.jit(do_not_specialize=["row_count"])
def rms_norm_backward(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    dy: tl.tensor,
    dsum: tl.tensor,
    dz: tl.tensor,
    dz_twin: tl.tensor,
    dw_shares: tl.tensor,
    row_count: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    dy_stride: tl.tensor,
    dy_step: tl.tensor,
    dsum_stride: tl.tensor,
    dsum_step: tl.tensor,
    eps: float,
    weight_offset: float,
    scale: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK)[None, :]
    dw = tl.zeros((ROWS, BLOCK), tl.float32)
    for first_row in range(program * ROWS, row_count, tl.num_programs(0) * ROWS):
        rows = first_row + tl.arange(0, ROWS).to(tl.int64)[:, None]
        in_rows = rows < row_count
        x_rows = x + rows * x_stride
        residual_rows = residual if residual is None else residual + rows * residual_stride

        z = tl.zeros((ROWS, BLOCK), tl.float32)
        upstream, through_sum, squares, products = z, z, z, z
        for start in range(0, WIDTH, BLOCK):
            columns = start + lanes
            mask = in_rows & (columns < WIDTH)
            z = load_sum(x_rows, residual_rows, columns, mask)
            upstream = scale * load_float(dy + rows * dy_stride + columns.to(tl.int64) * dy_step, mask)
            if dsum is not None and WIDTH <= BLOCK:
                # Asked for early, so that it arrives during the reductions.
                through_sum = load_float(dsum + rows * dsum_stride + columns.to(tl.int64) * dsum_step, mask)
            squares += z * z
            products += z * upstream * _gain(weight, weight_offset, columns, WIDTH)
        inverse_rms = tl.rsqrt(tl.sum(squares, axis=1, keep_dims=True) / WIDTH + eps)
        inverse_rms = tl.where(in_rows, inverse_rms, 0.0)
        projection = tl.sum(products, axis=1, keep_dims=True) * inverse_rms / WIDTH

        for start in range(0, WIDTH, BLOCK):
            columns = start + lanes
            mask = in_rows & (columns < WIDTH)
            if WIDTH > BLOCK:
                z = load_sum(x_rows, residual_rows, columns, mask)
                upstream = scale * load_float(dy + rows * dy_stride + columns.to(tl.int64) * dy_step, mask)
                if dsum is not None:
                    through_sum = load_float(dsum + rows * dsum_stride + columns.to(tl.int64) * dsum_step, mask)
            unit = z * inverse_rms
            result = (upstream * _gain(weight, weight_offset, columns, WIDTH) - unit * projection) * inverse_rms
            store_float(dz + rows * WIDTH + columns, result + through_sum, mask)
            if dz_twin is not None:
                store_float(dz_twin + rows * WIDTH + columns, result + through_sum, mask)
            if dw_shares is not None:
                if WIDTH > BLOCK:
                    share = dw_shares + program * WIDTH + columns
                    added = load_float(share, columns < WIDTH) + tl.sum(upstream * unit, axis=0, keep_dims=True)
                    tl.debug_barrier()
                    tl.store(share, added, mask=columns < WIDTH)
                    tl.debug_barrier()
                else:
                    dw += upstream * unit
    if dw_shares is not None and WIDTH <= BLOCK:
        tl.store(dw_shares + program * WIDTH + lanes, tl.sum(dw, axis=0, keep_dims=True), mask=lanes < WIDTH)


@triton.jit(do_not_specialize=["share_count"])
def rms_norm_sum_shares(
    shares: tl.tensor,
    dw: tl.tensor,
    share_count: tl.tensor,
    WIDTH: tl.constexpr,
    SHARES: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((SHARES, COLUMNS), tl.float32)
    wait_for_inputs(CHAINED)
    for first in range(0, share_count, SHARES):
        rows = first + tl.arange(0, SHARES).to(tl.int64)[:, None]
        total += load_float(shares + rows * WIDTH + columns[None, :], (rows < share_count) & (columns[None, :] < WIDTH))
    store_float(dw + columns, tl.sum(total, axis=0), columns < WIDTH)


def backward(
    x: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor | None,
    dy: torch.Tensor,
    dsum: torch.Tensor | None,
    twin_dtype: torch.dtype | None,
    wants_dw: bool,
    eps: float,
    weight_offset: float,
    scale: float,
) -> list[torch.Tensor]:
    """Returns dz in dy's dtype; then dz in `twin_dtype`, if there is one; then dw, if it is wanted."""
    width = x.shape[-1]
    row_count = x.numel() // max(width, 1)
    block, rows, warps, per_processor = plan(width)
    programs = min(ceil_div(row_count, rows), target_of(x.device).processors * per_processor)
    dz = new_output(dy, x.shape)
    dz_twin = None if twin_dtype is None else new_output(dy, x.shape, twin_dtype)
    shares = new_output(x, (programs, width), torch.float32) if wants_dw else None
    if shares is not None and width > block:
        shares.zero_()
    if programs:
        x, x_stride = as_rows(x)
        residual, residual_stride = (None, 0) if residual is None else as_rows(residual)
        dy, dsum = dy.reshape(-1, width), None if dsum is None else dsum.reshape(-1, width)
        launch(
            rms_norm_backward, programs,
            x, residual, None if weight is None else weight.contiguous(), dy, dsum, dz, dz_twin, shares,
            row_count, x_stride, residual_stride, *dy.stride(), *((0, 0) if dsum is None else dsum.stride()),
            eps, weight_offset, scale,
            WIDTH=width, BLOCK=block, ROWS=rows, num_warps=warps,
        )  # fmt: skip
    outputs = [dz] if dz_twin is None else [dz, dz_twin]
    return outputs if shares is None or weight is None else [*outputs, _summed(shares, weight.dtype)]


def _summed(shares: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    count, width = shares.shape
    dw = new_output(shares, (width,), dtype)
    # About a program for each processor, with many shares in flight at once.
    columns = clamp(next_power_of_two(width // target_of(shares.device).processors), 16, 1024)
    launch(
        rms_norm_sum_shares, ceil_div(width, columns), shares, dw, count,
        WIDTH=width, SHARES=8192 // columns, COLUMNS=columns, num_warps=8, **chained(shares.device),
    )  # fmt: skip
    return dw
