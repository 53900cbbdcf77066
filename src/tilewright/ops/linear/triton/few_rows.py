"""y = epilogue(x · weightᵀ) on the matrix units, for the few dozen rows of a batch's decode step.

The time still goes in reading the weight, so that is the tall operand: a program streams LINES of its rows, and as
many partners if they are gates, past ROWS rows of x. A weight with too few rows to fill the GPU is split along its
depth too, and a second launch adds the splits in order. Both operands have one 16-bit dtype, and adjacent elements.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.activation.triton.functions import activate
from tilewright.ops.linear.contract import result_shape
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import Target, launch, target_of
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import dot, load_float, store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp

_ROWS = 32
_SUMS_AT_ONCE = 512


class Plan(NamedTuple):
    lines: int  # outputs per program
    step: int
    splits: int
    warps: int
    stages: int


@launch_rule("triton.few_rows")
def plan(outputs: int, depth: int, gated: bool, target: Target) -> Plan:
    # Hopper's widest matrix instruction needs 64 lines; with fewer, a product takes up to twice as long.
    lines = 64
    splits = clamp(target.num_sms // ceil_div(outputs, lines), 1, ceil_div(depth, 512))
    step, stages = (64, 5) if splits == 1 else (128, min(ceil_div(depth, 128 * splits), 6))
    stage_bytes = 2 * step * (lines * (1 + gated) + _ROWS)
    return Plan(lines, step, splits, warps=4, stages=clamp(target.shared_bytes // stage_bytes, 1, stages))


@triton.jit
def _finish(
    sums: tl.tuple,
    rows: tl.tensor,
    outputs: tl.tensor,
    mask: tl.tensor,
    epilogue: tl.tuple,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    y, bias, residual, residual_stride, scale = epilogue
    result, up = sums
    if bias is not None:
        result += load_float(bias + outputs, outputs < OUTPUTS)
    result = activate(result, ACTIVATION)
    if GATED:
        if bias is not None:
            up += load_float(bias + OUTPUTS + outputs, outputs < OUTPUTS)
        result *= up
    result *= scale
    if residual is not None:
        result += load_float(residual + rows * residual_stride + outputs, mask)
    store_float(y + rows * OUTPUTS + outputs, result, mask)


@triton.jit(do_not_specialize=["row_count"])
def few_rows_product(
    x: tl.tensor,
    weight: tl.tensor,
    parts: tl.tensor,
    y: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    scale: float,
    row_count: tl.tensor,
    x_stride: tl.tensor,
    weight_stride: tl.tensor,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SPLITS: tl.constexpr,
    DEPTH: tl.constexpr,
    SHARE: tl.constexpr,
    ROWS: tl.constexpr,
    LINES: tl.constexpr,
    STEP: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    # Blocks of x vary fastest, so that they share the weight in cache.
    row_blocks = tl.cdiv(row_count, ROWS)
    rows = (tl.program_id(0) % row_blocks * ROWS + tl.arange(0, ROWS)).to(tl.int64)[None, :]
    split = tl.program_id(0) // row_blocks % SPLITS
    outputs = (tl.program_id(0) // row_blocks // SPLITS * LINES + tl.arange(0, LINES))[:, None]
    lines = weight + tl.minimum(outputs, OUTPUTS - 1).to(tl.int64) * weight_stride
    up_lines = lines + tl.cast(weight_stride, tl.int64) * OUTPUTS
    wait_for_inputs(USE_PDL)

    sums = tl.zeros((LINES, ROWS), tl.float32)
    up_sums = tl.zeros((LINES, ROWS), tl.float32)
    for start in range(0, SHARE, STEP):
        columns = split * SHARE + start + tl.arange(0, STEP)
        inside = (columns < DEPTH) | (SPLITS * SHARE == DEPTH)
        inputs = tl.load(x + rows * x_stride + columns[:, None], mask=inside[:, None] & (rows < row_count), other=0.0)
        tile = tl.load(lines + columns[None, :], mask=inside[None, :], other=0.0, eviction_policy="evict_first")
        sums = dot(tile, inputs, sums, "ieee")
        if GATED:
            tile = tl.load(up_lines + columns[None, :], mask=inside[None, :], other=0.0, eviction_policy="evict_first")
            up_sums = dot(tile, inputs, up_sums, "ieee")

    mask = (outputs < OUTPUTS) & (rows < row_count)
    if SPLITS == 1:
        epilogue = y, bias, residual, residual_stride, scale
        _finish((sums, up_sums), rows, outputs, mask, epilogue, OUTPUTS, GATED, ACTIVATION)
    else:
        part = parts + (rows * SPLITS + split) * (OUTPUTS * (1 + GATED)) + outputs
        tl.store(part, sums, mask=mask)
        if GATED:
            tl.store(part + OUTPUTS, up_sums, mask=mask)


@triton.jit
def few_rows_sum(
    parts: tl.tensor,
    y: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    scale: float,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (OUTPUTS + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // BLOCKS).to(tl.int64)
    outputs = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    mask = outputs < OUTPUTS
    wait_for_inputs(USE_PDL)
    sums = tl.zeros((BLOCK,), tl.float32)
    up_sums = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        part = parts + (row * SPLITS + split) * (OUTPUTS * (1 + GATED)) + outputs
        sums += load_float(part, mask)
        if GATED:
            up_sums += load_float(part + OUTPUTS, mask)
    epilogue = y, bias, residual, residual_stride, scale
    _finish((sums, up_sums), row, outputs, mask, epilogue, OUTPUTS, GATED, ACTIVATION)


def forward(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    activation: str | None,
    gated: bool,
    scale: float,
    out_dtype: torch.dtype,
) -> torch.Tensor:
    """No operand is empty."""
    y = new_output(x, result_shape(x, weight, gated), out_dtype)
    outputs, depth, row_count = y.shape[-1], x.shape[-1], math.prod(x.shape[:-1])
    lines, step, splits, warps, stages = plan(outputs, depth, gated, target_of(x.device))
    share = ceil_div(depth, splits * step) * step
    splits = ceil_div(depth, share)
    parts = None if splits == 1 else new_output(x, (row_count, splits, len(weight)), torch.float32)
    (x, x_stride), (weight, weight_stride) = as_rows(x), as_rows(weight)
    residual, residual_stride = (None, 0) if residual is None else as_rows(residual)
    epilogue = y, None if bias is None else bias.contiguous(), residual, residual_stride, scale
    constants = {"OUTPUTS": outputs, "GATED": gated, "ACTIVATION": activation, "SPLITS": splits, **with_pdl(x.device)}
    launch(
        few_rows_product, ceil_div(row_count, _ROWS) * splits * ceil_div(outputs, lines),
        x, weight, parts, *epilogue, row_count, x_stride, weight_stride,
        DEPTH=depth, SHARE=share, ROWS=_ROWS, LINES=lines, STEP=step, num_warps=warps, num_stages=stages, **constants,
    )  # fmt: skip
    if parts is not None:
        programs = row_count * ceil_div(outputs, _SUMS_AT_ONCE)
        launch(few_rows_sum, programs, parts, *epilogue, BLOCK=_SUMS_AT_ONCE, **constants)
    return y
