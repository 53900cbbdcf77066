"""y = epilogue(norm(x) · weightᵀ), for a few rows, where the time goes in reading the weight.

A program takes one row of x and LINES rows of the weight, and as many partners if they are gates. All its threads
lie along the depth, 16 bytes each, and keep their own sums until the end. The norm's divisor is the same for a whole
row, so it is found on the way and applied to the sums. Elements of a row are adjacent.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.activation.triton_functions import activate
from tilewright.ops.linear.contract import result_shape
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.chaining import chained, wait_for_inputs
from tilewright.runtime.triton.launch import Target, launch, target_of
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.spec import ceil_div, clamp, next_power_of_two


class Plan(NamedTuple):
    lines: int  # weight rows per program, partners included
    warps: int
    unroll: int


@launch_rule("triton.matvec")
def plan(weight_rows: int, depth: int, target: Target) -> Plan:
    # The interpreter's time goes by the count of programs.
    lines = 64 if target.name == "interpreter" else 8 if weight_rows >= 8192 else 2
    warps = clamp(next_power_of_two(depth) // (512 if lines > 2 else 1024), 1, 4 if lines > 2 else 8)
    return Plan(lines, warps, unroll=4)


@triton.jit
def _load_lines(lines: tl.tensor, columns: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    # Each weight is used once, so it should not push anything else out of the cache.
    return tl.load(lines + columns, mask=columns < DEPTH, other=0.0, eviction_policy="evict_first").to(tl.float32)


@triton.jit(do_not_specialize=["row_count"])
def matvec(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    row_count: tl.tensor,
    x_stride: tl.tensor,
    weight_stride: tl.tensor,
    residual_stride: tl.tensor,
    eps: float,
    weight_offset: float,
    scale: float,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    NORMED: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LINES: tl.constexpr,
    BLOCK: tl.constexpr,
    UNROLL: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    # Rows of x vary fastest, so that they share the weight in cache.
    row = (tl.program_id(0) % row_count).to(tl.int64)
    outputs = tl.program_id(0) // row_count * LINES + tl.arange(0, LINES)
    in_range = outputs < OUTPUTS
    lines = weight + tl.minimum(outputs, OUTPUTS - 1).to(tl.int64)[:, None] * weight_stride
    up_lines = lines + tl.cast(weight_stride, tl.int64) * OUTPUTS
    wait_for_inputs(CHAINED)

    if residual is not None:
        carried = load_float(residual + row * residual_stride + outputs, in_range)
    sums = tl.zeros((LINES, BLOCK), tl.float32)
    up_sums = tl.zeros((LINES, BLOCK), tl.float32)
    squares = tl.zeros((1, BLOCK), tl.float32)
    for start in tl.range(0, DEPTH, BLOCK, loop_unroll_factor=UNROLL, num_stages=1):
        columns = start + tl.arange(0, BLOCK)[None, :]
        inputs = load_float(x + row * x_stride + columns, columns < DEPTH)
        squares += inputs * inputs
        if gain is not None:
            inputs *= load_float(gain + columns, columns < DEPTH) + weight_offset
        sums += inputs * _load_lines(lines, columns, DEPTH)
        if GATED:
            up_sums += inputs * _load_lines(up_lines, columns, DEPTH)

    inverse_rms = 1.0
    if NORMED:
        inverse_rms = tl.rsqrt(tl.sum(squares) / DEPTH + eps)
    result = tl.sum(sums, axis=1) * inverse_rms
    if bias is not None:
        result += load_float(bias + outputs, in_range)
    result = activate(result, ACTIVATION)
    if GATED:
        up = tl.sum(up_sums, axis=1) * inverse_rms
        if bias is not None:
            up += load_float(bias + OUTPUTS + outputs, in_range)
        result *= up
    result *= scale
    if residual is not None:
        result += carried
    store_float(y + row * OUTPUTS + outputs, result, in_range)


def forward(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    gain: torch.Tensor | None,
    residual: torch.Tensor | None,
    eps: float | None,
    weight_offset: float,
    activation: str | None,
    gated: bool,
    scale: float,
    out_dtype: torch.dtype,
) -> torch.Tensor:
    """There is a norm if `eps` is given. No operand is empty."""
    y = new_output(x, result_shape(x, weight, gated), out_dtype)
    outputs, depth, row_count = y.shape[-1], x.shape[-1], math.prod(x.shape[:-1])
    lines, warps, unroll = plan(weight.shape[0], depth, target_of(x.device))
    lines = lines // 2 if gated else lines
    block = 32 * warps * 16 // weight.element_size()
    (x, x_stride), (weight, weight_stride) = as_rows(x), as_rows(weight)
    residual, residual_stride = (None, 0) if residual is None else as_rows(residual)
    launch(
        matvec, row_count * ceil_div(outputs, lines),
        x, weight, None if bias is None else bias.contiguous(), None if gain is None else gain.contiguous(),
        residual, y, row_count, x_stride, weight_stride, residual_stride, eps or 0.0, weight_offset, scale,
        OUTPUTS=outputs, DEPTH=depth, NORMED=eps is not None, GATED=gated, ACTIVATION=activation,
        LINES=lines, BLOCK=block, UNROLL=min(unroll, ceil_div(depth, block)),
        num_warps=warps, **chained(x.device),
    )  # fmt: skip
    return y
