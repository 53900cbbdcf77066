"""y = epilogue(norm(x) · weightᵀ), for a few rows, where the time goes in reading the weight.

A program takes one row of x and LINES rows of the weight, in which gate and up alternate. All its threads lie along
the depth, 16 bytes each, and keep their own sums until the end. What counts is how many loads are in flight.
The norm's divisor is the same for a whole row, so it is found on the way and applied to the sums. Elements of a row
are adjacent.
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
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp, next_power_of_two


class Plan(NamedTuple):
    lines: int  # weight rows per program, partners included
    warps: int
    unroll: int  # the most blocks in a turn of the loop
    batched: bool  # a turn asks for all of its weights before anything else


@launch_rule("triton.matvec")
def plan(weight_rows: int, depth: int, target: Target) -> Plan:
    # The interpreter's time goes by the count of programs.
    lines = 64 if target.name == "interpreter" else 4 if weight_rows >= 8192 else 2
    # A short product gains more from reading x early. Unaligned weights would take a register each.
    is_short = weight_rows * depth <= 1 << 24 and depth == next_power_of_two(depth)
    if is_short or depth % 16:
        return Plan(lines, clamp(next_power_of_two(depth) // 1024, 1, 8), unroll=4, batched=False)
    warps = 1 if depth < 2048 else 4 if depth < 8192 else 8
    return Plan(lines, warps, unroll=8 if lines == 2 or warps == 1 else 4, batched=True)


@triton.jit
def _load_lines(lines: tl.tensor, columns: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    # Each weight is used once, so it should not push anything else out of the cache.
    return tl.load(lines + columns, mask=columns < DEPTH, other=0.0, eviction_policy="evict_first")


@triton.jit
def _folded(terms: tl.tensor, SUMS: tl.constexpr) -> tl.tensor:
    """Adds neighbours, which one thread holds, until each line has SUMS terms."""
    if terms.shape[1] != SUMS:
        terms = tl.sum(tl.reshape(terms, (terms.shape[0], SUMS, terms.shape[1] // SUMS)), axis=2)
    return terms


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
    THREADS: tl.constexpr,
    BLOCK: tl.constexpr,
    UNROLL: tl.constexpr,
    BATCHED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    # Rows of x vary fastest, so that they share the weight in cache.
    row = (tl.program_id(0) % row_count).to(tl.int64)
    PAIR: tl.constexpr = 2 if GATED else 1
    first = tl.program_id(0) // row_count * (LINES // PAIR)
    outputs, line = first + tl.arange(0, LINES // PAIR), tl.arange(0, LINES)[:, None]
    in_range = outputs < OUTPUTS
    weight_rows = tl.minimum(first + line // PAIR, OUTPUTS - 1) + line % PAIR * OUTPUTS
    lines = weight + weight_rows.to(tl.int64) * weight_stride
    wait_for_inputs(USE_PDL)

    if residual is not None:
        carried = load_float(residual + row * residual_stride + outputs, in_range)
    # A batch of loads needs the registers, so each thread then keeps one sum for a line.
    SUMS: tl.constexpr = THREADS if BATCHED else BLOCK
    sums = tl.zeros((LINES, SUMS), tl.float32)
    squares = tl.zeros((1, SUMS), tl.float32)
    for start in tl.range(0, DEPTH, UNROLL * BLOCK, num_stages=1):
        block = start + tl.arange(0, BLOCK)[None, :]
        if BATCHED:
            tiles: tl.tuple = ()
            for index in tl.static_range(UNROLL):
                tiles += (_load_lines(lines, block + index * BLOCK, DEPTH),)
            # Without this, the assembler saves registers by moving each load down to its use, and few are in flight.
            tl.debug_barrier()
        for index in tl.static_range(UNROLL):
            columns = block + index * BLOCK
            inputs = load_float(x + row * x_stride + columns, columns < DEPTH)
            squares += _folded(inputs * inputs, SUMS)
            if gain is not None:
                inputs *= load_float(gain + columns, columns < DEPTH) + weight_offset
            tile = tiles[index] if BATCHED else _load_lines(lines, columns, DEPTH)
            sums += _folded(inputs * tile.to(tl.float32), SUMS)

    inverse_rms = tl.rsqrt(tl.sum(squares) / DEPTH + eps) if NORMED else 1.0
    result = tl.sum(sums, axis=1) * inverse_rms
    if GATED:
        result, up = tl.split(tl.reshape(result, (LINES // 2, 2)))
    if bias is not None:
        result += load_float(bias + outputs, in_range)
    result = activate(result, ACTIVATION)
    if GATED:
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
    lines, warps, unroll, batched = plan(weight.shape[0], depth, target_of(x.device))
    block = 32 * warps * 16 // weight.element_size()
    # The fewest turns of the loop, and each as short as that allows.
    unroll = ceil_div(depth, block * ceil_div(depth, block * unroll))
    (x, x_stride), (weight, weight_stride) = as_rows(x), as_rows(weight)
    residual, residual_stride = (None, 0) if residual is None else as_rows(residual)
    launch(
        matvec, row_count * ceil_div(len(weight), lines),
        x, weight, None if bias is None else bias.contiguous(), None if gain is None else gain.contiguous(),
        residual, y, row_count, x_stride, weight_stride, residual_stride, eps or 0.0, weight_offset, scale,
        OUTPUTS=outputs, DEPTH=depth, NORMED=eps is not None, GATED=gated, ACTIVATION=activation,
        LINES=lines, THREADS=32 * warps, BLOCK=block, UNROLL=unroll, BATCHED=batched,
        num_warps=warps, **with_pdl(x.device),
    )  # fmt: skip
    return y
