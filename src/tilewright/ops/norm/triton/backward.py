"""dz = (g - z_hat * mean(g * z_hat)) * rstd + dsum;  dw = Σ over rows of scale * dy * z_hat

Here rstd = 1 / sqrt(mean(z²) + eps), z_hat = z * rstd, g = scale * (weight_offset + weight) * dy, and dsum is the
gradient of the returned z. rstd is recomputed, which costs no memory traffic.

The kernel is persistent: a few programs per SM stride over the rows, in a software-pipelined loop that keeps memory
busy. Each accumulates a partial sum of dw, and a second kernel adds those in a fixed order, so there are no atomics.
A row wider than BLOCK_N is read twice, and its partial sum lives in global memory. dy and dsum may have any strides,
0 included.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import Target, launch, target_of
from tilewright.runtime.triton.layout import aligned, as_rows
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp, next_power_of_two


class Config(NamedTuple):
    block_m: int
    block_n: int
    num_warps: int
    num_stages: int
    programs_per_sm: int


@launch_rule("triton.norm_backward")
def config(width: int, bytes_per_column: int, target: Target) -> Config:
    """16 elements to a thread, and 16 warps to an SM. `bytes_per_column` is what a row reads, over all operands."""
    block_n = min(next_power_of_two(width), 8192)
    block_m = max(2048 // block_n, 1)
    num_warps = block_m * block_n // 512
    programs_per_sm = 16 // num_warps
    # Each stage but the last holds a tile of every operand in shared memory.
    num_stages = 1 + (target.shared_bytes // programs_per_sm - 8192) // (block_m * block_n * bytes_per_column)
    return Config(block_m, block_n, num_warps, clamp(num_stages, 1, 3), programs_per_sm)


@triton.jit
def _load_operand(operand: tl.tuple, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`operand` is a pointer, its row stride and its column stride. A pointer of None reads as zeros."""
    if operand[0] is None:
        values = tl.zeros(mask.shape, tl.float32)
    else:
        values = load_float(operand[0] + rows * operand[1] + columns.to(tl.int64) * operand[2], mask)
    return values


@triton.jit
def _load_tiles(operands: tl.tuple, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """z, dy and dsum, from x, residual, dy and dsum."""
    z = _load_operand(operands[0], rows, columns, mask)
    if operands[1][0] is not None:
        z += _load_operand(operands[1], rows, columns, mask)
    return z, _load_operand(operands[2], rows, columns, mask), _load_operand(operands[3], rows, columns, mask)


@triton.jit
def _load_gain(
    weight: tl.tensor, weight_offset: float, scale: float, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    gain = tl.full(columns.shape, 1.0, tl.float32)
    if weight is not None:
        gain = load_float(weight + columns, columns < WIDTH) + weight_offset
    return gain * scale


@triton.jit
def _row_stats(zz: tl.tensor, zg: tl.tensor, row_mask: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tl.tuple:
    """rstd and mean(g * z_hat), from the terms z * z and z * g."""
    rstd = tl.where(row_mask, tl.rsqrt(tl.sum(zz, axis=1, keep_dims=True) / WIDTH + eps), 0.0)
    return rstd, tl.sum(zg, axis=1, keep_dims=True) * rstd / WIDTH


@triton.jit
def _store_dz(
    outputs: tl.tuple, offsets: tl.tensor, tiles: tl.tuple, gain: tl.tensor, stats: tl.tuple, mask: tl.tensor
) -> tl.tensor:
    """Stores dz in dx and in any dresidual. Returns dy * z_hat, the terms of dw."""
    z, dy, dsum = tiles
    rstd, projection = stats
    z_hat = z * rstd
    dz = (dy * gain - z_hat * projection) * rstd + dsum
    store_float(outputs[0] + offsets, dz, mask)
    if outputs[1] is not None:
        store_float(outputs[1] + offsets, dz, mask)
    return dy * z_hat


@triton.jit(do_not_specialize=["num_rows", "x_stride", "residual_stride", "dy_stride", "dsum_stride"])
def rms_norm_backward_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    dy: tl.tensor,
    dsum: tl.tensor,
    dx: tl.tensor,
    dresidual: tl.tensor,
    dw_partials: tl.tensor,
    num_rows: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    dy_stride: tl.tensor,
    dy_column_stride: tl.tensor,
    dsum_stride: tl.tensor,
    dsum_column_stride: tl.tensor,
    eps: float,
    weight_offset: float,
    scale: float,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pid, offsets = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_N)[None, :]
    operands = (
        (x, aligned(x_stride, ALIGN), 1),
        (residual, aligned(residual_stride, ALIGN), 1),
        (dy, aligned(dy_stride, ALIGN), dy_column_stride),
        (dsum, aligned(dsum_stride, ALIGN), dsum_column_stride),
    )
    wait_for_inputs(USE_PDL)
    if WIDTH <= BLOCK_N:
        gain = _load_gain(weight, weight_offset, scale, offsets, WIDTH)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for done in tl.range(pid * BLOCK_M, num_rows, tl.num_programs(0) * BLOCK_M, num_stages=NUM_STAGES):
            # From the end, because the rows that were written last are still in L2.
            rows = num_rows - done - BLOCK_M + tl.arange(0, BLOCK_M).to(tl.int64)[:, None]
            mask = (rows >= 0) & (offsets < WIDTH)
            tiles = _load_tiles(operands, rows, offsets, mask)
            stats = _row_stats(tiles[0] * tiles[0], tiles[0] * (tiles[1] * gain), rows >= 0, eps, WIDTH)
            acc += _store_dz((dx, dresidual), rows * WIDTH + offsets, tiles, gain, stats, mask)
        if dw_partials is not None:
            tl.store(dw_partials + pid * WIDTH + offsets, scale * tl.sum(acc, axis=0)[None, :], mask=offsets < WIDTH)
    else:
        for first_row in range(pid * BLOCK_M, num_rows, tl.num_programs(0) * BLOCK_M):
            rows = first_row + tl.arange(0, BLOCK_M).to(tl.int64)[:, None]
            zz, zg = tl.zeros((BLOCK_M, BLOCK_N), tl.float32), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
            for start in range(0, WIDTH, BLOCK_N):
                columns = start + offsets
                tiles = _load_tiles(operands, rows, columns, (rows < num_rows) & (columns < WIDTH))
                zz += tiles[0] * tiles[0]
                zg += tiles[0] * (tiles[1] * _load_gain(weight, weight_offset, scale, columns, WIDTH))
            stats = _row_stats(zz, zg, rows < num_rows, eps, WIDTH)
            for start in range(0, WIDTH, BLOCK_N):
                columns = start + offsets
                mask = (rows < num_rows) & (columns < WIDTH)
                tiles = _load_tiles(operands, rows, columns, mask)
                gain = _load_gain(weight, weight_offset, scale, columns, WIDTH)
                terms = _store_dz((dx, dresidual), rows * WIDTH + columns, tiles, gain, stats, mask)
                if dw_partials is not None:
                    partial = dw_partials + pid * WIDTH + columns
                    updated = load_float(partial, columns < WIDTH) + scale * tl.sum(terms, axis=0, keep_dims=True)
                    # Several threads may hold one column, and all must read it before one writes it.
                    tl.debug_barrier()
                    tl.store(partial, updated, mask=columns < WIDTH)
                    tl.debug_barrier()


@triton.jit(do_not_specialize=["num_partials"])
def rms_norm_reduce_dw_kernel(
    dw_partials: tl.tensor,
    dw: tl.tensor,
    num_partials: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    wait_for_inputs(USE_PDL)
    for first_row in range(0, num_partials, BLOCK_M):
        rows = first_row + tl.arange(0, BLOCK_M).to(tl.int64)[:, None]
        pointers = dw_partials + rows * WIDTH + columns[None, :]
        acc += load_float(pointers, (rows < num_partials) & (columns[None, :] < WIDTH))
    store_float(dw + columns, tl.sum(acc, axis=0), columns < WIDTH)


def backward(
    x: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor | None,
    dy: torch.Tensor,
    dsum: torch.Tensor | None,
    dresidual_dtype: torch.dtype | None,
    needs_dw: bool,
    eps: float,
    weight_offset: float,
    scale: float,
) -> list[torch.Tensor]:
    """Returns dx; then the same values in `dresidual_dtype`, if that is given; then dw, if it is needed."""
    width, target = x.shape[-1], target_of(x.device)
    num_rows = x.numel() // max(width, 1)
    bytes_per_column = sum(each.element_size() for each in (x, residual, dy, dsum) if each is not None)
    block_m, block_n, num_warps, num_stages, programs_per_sm = config(width, bytes_per_column, target)
    programs = min(ceil_div(num_rows, block_m), target.num_sms * programs_per_sm)
    dx = new_output(dy, x.shape)
    dresidual = None if dresidual_dtype is None else new_output(dy, x.shape, dresidual_dtype)
    dw_partials = new_output(x, (programs, width), torch.float32) if needs_dw else None
    if dw_partials is not None and width > block_n:
        dw_partials.zero_()
    if programs:
        x, x_stride = as_rows(x)
        residual, residual_stride = (None, 0) if residual is None else as_rows(residual)
        dy, dsum = dy.reshape(-1, width), None if dsum is None else dsum.reshape(-1, width)
        dy_strides, dsum_strides = dy.stride(), (0, 0) if dsum is None else dsum.stride()
        launch(
            rms_norm_backward_kernel, programs,
            x, residual, None if weight is None else weight.contiguous(), dy, dsum, dx, dresidual, dw_partials,
            num_rows, x_stride, residual_stride, *dy_strides, *dsum_strides, eps, weight_offset, scale,
            WIDTH=width, ALIGN=math.gcd(8, x_stride, residual_stride, dy_strides[0], dsum_strides[0]),
            BLOCK_M=block_m, BLOCK_N=block_n, NUM_STAGES=num_stages, num_warps=num_warps, **with_pdl(x.device),
        )  # fmt: skip
    outputs = [dx] if dresidual is None else [dx, dresidual]
    return outputs if dw_partials is None or weight is None else [*outputs, _reduce_dw(dw_partials, weight.dtype)]


def _reduce_dw(dw_partials: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    (num_partials, width), device = dw_partials.shape, dw_partials.device
    dw = new_output(dw_partials, (width,), dtype)
    # About a program for each SM, with many partial sums in flight at once.
    block_n = clamp(next_power_of_two(width // target_of(device).num_sms), 16, 1024)
    launch(
        rms_norm_reduce_dw_kernel, ceil_div(width, block_n), dw_partials, dw, num_partials,
        WIDTH=width, BLOCK_M=8192 // block_n, BLOCK_N=block_n, num_warps=8, **with_pdl(device),
    )  # fmt: skip
    return dw
