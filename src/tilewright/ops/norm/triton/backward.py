"""With u = z / rms(z) and g = scale * dy * gain:  dz = (g - u * mean(g * u)) / rms(z) + dsum;  dw = Σ scale * dy * u

A few programs per processor stride over the rows, each adding up its own share of dw; the shares are then summed
in a fixed order, so there are no atomics. So few programs keep memory busy only because their loop is pipelined.
rms(z) is recomputed, which costs no traffic. A row wider than a block is read twice, and its share of dw lives in
memory. Incoming gradients may have any strides, 0 included.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.norm.triton.shares import sum_shares
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import Target, launch, target_of
from tilewright.runtime.triton.layout import aligned, as_rows
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp, next_power_of_two


class Plan(NamedTuple):
    block: int
    rows: int
    warps: int
    programs_per_sm: int
    stages: int


@launch_rule("triton.norm_backward")
def plan(width: int, bytes_per_column: int, target: Target) -> Plan:
    """`bytes_per_column` is what a row reads, over all operands."""
    block = min(next_power_of_two(width), 8192)
    rows = max(2048 // block, 1)
    warps = block * rows // 512
    programs = 16 // warps
    # Each stage but the last holds a block of every operand in shared memory.
    stages = 1 + (target.shared_bytes // programs - 8192) // (block * rows * bytes_per_column)
    return Plan(block, rows, warps, programs, clamp(stages, 1, 3))


@triton.jit
def _load_rows(source: tl.tuple, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`source` is a tensor and its two strides. None reads as zeros."""
    if source[0] is None:
        values = tl.zeros(mask.shape, tl.float32)
    else:
        values = load_float(source[0] + rows * source[1] + columns.to(tl.int64) * source[2], mask)
    return values


@triton.jit
def _load_block(sources: tl.tuple, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """z, dy and dsum."""
    z = _load_rows(sources[0], rows, columns, mask)
    if sources[1][0] is not None:
        z += _load_rows(sources[1], rows, columns, mask)
    return z, _load_rows(sources[2], rows, columns, mask), _load_rows(sources[3], rows, columns, mask)


@triton.jit
def _gain(weight: tl.tensor, weight_offset: float, scale: float, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    gain = tl.full(columns.shape, 1.0, tl.float32)
    if weight is not None:
        gain = load_float(weight + columns, columns < WIDTH) + weight_offset
    return gain * scale


@triton.jit
def _row_factors(
    squares: tl.tensor, products: tl.tensor, in_rows: tl.tensor, eps: float, WIDTH: tl.constexpr
) -> tl.tuple:
    """1 / rms(z) and mean(g * u), from the terms z² and g z."""
    inverse_rms = tl.where(in_rows, tl.rsqrt(tl.sum(squares, axis=1, keep_dims=True) / WIDTH + eps), 0.0)
    return inverse_rms, tl.sum(products, axis=1, keep_dims=True) * inverse_rms / WIDTH


@triton.jit
def _store_dz(
    results: tl.tuple, at: tl.tensor, block: tl.tuple, gain: tl.tensor, factors: tl.tuple, mask: tl.tensor
) -> tl.tensor:
    """Returns dy * u, the terms of dw."""
    z, dy, dsum = block
    inverse_rms, projection = factors
    unit = z * inverse_rms
    dz = (dy * gain - unit * projection) * inverse_rms + dsum
    store_float(results[0] + at, dz, mask)
    if results[1] is not None:
        store_float(results[1] + at, dz, mask)
    return dy * unit


@triton.jit(do_not_specialize=["row_count", "x_stride", "residual_stride", "dy_stride", "dsum_stride"])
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
    ALIGN: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    program, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    sources = (
        (x, aligned(x_stride, ALIGN), 1),
        (residual, aligned(residual_stride, ALIGN), 1),
        (dy, aligned(dy_stride, ALIGN), dy_step),
        (dsum, aligned(dsum_stride, ALIGN), dsum_step),
    )
    wait_for_inputs(USE_PDL)
    if WIDTH <= BLOCK:
        gain, dw = _gain(weight, weight_offset, scale, lanes, WIDTH), tl.zeros((ROWS, BLOCK), tl.float32)
        for done in tl.range(program * ROWS, row_count, tl.num_programs(0) * ROWS, num_stages=STAGES):
            # From the end, since the last rows that were written are still in the cache.
            rows = row_count - done - ROWS + tl.arange(0, ROWS).to(tl.int64)[:, None]
            mask = (rows >= 0) & (lanes < WIDTH)
            block = _load_block(sources, rows, lanes, mask)
            factors = _row_factors(block[0] * block[0], block[0] * (block[1] * gain), rows >= 0, eps, WIDTH)
            dw += _store_dz((dz, dz_twin), rows * WIDTH + lanes, block, gain, factors, mask)
        if dw_shares is not None:
            tl.store(dw_shares + program * WIDTH + lanes, scale * tl.sum(dw, axis=0)[None, :], mask=lanes < WIDTH)
    else:
        for first_row in range(program * ROWS, row_count, tl.num_programs(0) * ROWS):
            rows = first_row + tl.arange(0, ROWS).to(tl.int64)[:, None]
            squares, products = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
            for start in range(0, WIDTH, BLOCK):
                columns = start + lanes
                block = _load_block(sources, rows, columns, (rows < row_count) & (columns < WIDTH))
                squares += block[0] * block[0]
                products += block[0] * (block[1] * _gain(weight, weight_offset, scale, columns, WIDTH))
            factors = _row_factors(squares, products, rows < row_count, eps, WIDTH)
            for start in range(0, WIDTH, BLOCK):
                columns = start + lanes
                mask = (rows < row_count) & (columns < WIDTH)
                block = _load_block(sources, rows, columns, mask)
                gain = _gain(weight, weight_offset, scale, columns, WIDTH)
                terms = _store_dz((dz, dz_twin), rows * WIDTH + columns, block, gain, factors, mask)
                if dw_shares is not None:
                    share = dw_shares + program * WIDTH + columns
                    added = load_float(share, columns < WIDTH) + scale * tl.sum(terms, axis=0, keep_dims=True)
                    # Several threads may hold one column, and all must read it before one writes it.
                    tl.debug_barrier()
                    tl.store(share, added, mask=columns < WIDTH)
                    tl.debug_barrier()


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
    width, target = x.shape[-1], target_of(x.device)
    row_count = x.numel() // max(width, 1)
    bytes_per_column = sum(each.element_size() for each in (x, residual, dy, dsum) if each is not None)
    block, rows, warps, per_sm, stages = plan(width, bytes_per_column, target)
    programs = min(ceil_div(row_count, rows), target.num_sms * per_sm)
    dz = new_output(dy, x.shape)
    dz_twin = None if twin_dtype is None else new_output(dy, x.shape, twin_dtype)
    shares = new_output(x, (programs, width), torch.float32) if wants_dw else None
    if shares is not None and width > block:
        shares.zero_()
    if programs:
        x, x_stride = as_rows(x)
        residual, residual_stride = (None, 0) if residual is None else as_rows(residual)
        dy, dsum = dy.reshape(-1, width), None if dsum is None else dsum.reshape(-1, width)
        (dy_stride, dy_step), (dsum_stride, dsum_step) = dy.stride(), (0, 0) if dsum is None else dsum.stride()
        launch(
            rms_norm_backward, programs,
            x, residual, None if weight is None else weight.contiguous(), dy, dsum, dz, dz_twin, shares,
            row_count, x_stride, residual_stride, dy_stride, dy_step, dsum_stride, dsum_step, eps, weight_offset, scale,
            WIDTH=width, ALIGN=math.gcd(8, x_stride, residual_stride, dy_stride, dsum_stride),
            BLOCK=block, ROWS=rows, STAGES=stages, num_warps=warps, **with_pdl(x.device),
        )  # fmt: skip
    outputs = [dz] if dz_twin is None else [dz, dz_twin]
    return outputs if shares is None or weight is None else [*outputs, sum_shares(shares, weight.dtype)]
