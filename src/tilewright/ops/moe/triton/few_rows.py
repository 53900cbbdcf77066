"""out[r] = x[r] @ weight[e].T, for the expert e that owns row r, where there are no more rows than experts

Few rows then share an expert, so each is a matrix-vector product, and the time is that of reading the weights. A
program finds its row's expert in the offsets, which saves the table's launch, and takes a few lines of the weight.
The elements of a line are adjacent.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.moe.contract import BAD_OFFSETS
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import fault_flag, launch
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp, next_power_of_two

_BAD_OFFSETS = tl.constexpr(BAD_OFFSETS.code)


class Plan(NamedTuple):
    lines: int
    block: int
    warps: int


@launch_rule("triton.moe_few_rows")
def plan(width: int, depth: int) -> Plan:
    """A narrow weight gets short tiles, or a row would be the work of one or two programs."""
    block = min(next_power_of_two(depth), 2048)
    return Plan(lines=min(8192 // block, clamp(next_power_of_two(width) // 16, 8, 64)), block=block, warps=4)


@triton.jit
def load_weights(lines: tl.tensor, columns: tl.tensor, step: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Each is read once, so it may leave the cache first."""
    pointers = lines + columns.to(tl.int64) * step
    return tl.load(pointers, mask=mask, other=0.0, eviction_policy="evict_first").to(tl.float32)


@triton.jit
def vector_product(
    vector: tl.tensor, lines: tl.tensor, in_lines: tl.tensor, step: tl.tensor, DEPTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """matrix @ vector in float32, given a column of pointers to the matrix's lines, and their mask."""
    total = tl.zeros((lines.shape[0],), tl.float32)
    for start in range(0, DEPTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        matrix = load_weights(lines, columns, step, in_lines & (columns < DEPTH))
        total += tl.sum(matrix * load_float(vector + columns, columns < DEPTH), axis=1)
    return total


@triton.jit(do_not_specialize=["row_count"])
def moe_few_rows(
    x: tl.tensor,
    weight: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    fault: tl.tensor,
    row_count: tl.tensor,
    x_stride: tl.tensor,
    expert_stride: tl.tensor,
    weight_stride: tl.tensor,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    BOUNDS: tl.constexpr,
    LINES: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (WIDTH + LINES - 1) // LINES
    row = (tl.program_id(0) // TILES).to(tl.int64)
    lines = tl.program_id(0) % TILES * LINES + tl.arange(0, LINES)
    wait_for_inputs(USE_PDL)
    places = tl.arange(0, BOUNDS)
    starts = tl.load(offsets + places, mask=places <= EXPERTS, other=row_count)
    ends = tl.load(offsets + places + 1, mask=places < EXPERTS, other=row_count)
    expert = tl.sum((starts <= row).to(tl.int64)) - 1
    is_owned = lines < tl.where((expert >= 0) & (expert < EXPERTS), WIDTH, 0)

    weight_lines = weight + expert * expert_stride + lines.to(tl.int64)[:, None] * weight_stride
    total = vector_product(x + row * x_stride, weight_lines, is_owned[:, None], 1, DEPTH, BLOCK)
    # A row that no expert owns may hold NaN.
    store_float(out + row * WIDTH + lines, tl.where(is_owned, total, 0.0), lines < WIDTH)
    tl.store(fault, _BAD_OFFSETS, mask=tl.max(((starts < 0) | (starts > ends)).to(tl.int32)) > 0)


def suits(x: torch.Tensor, weight: torch.Tensor) -> bool:
    return 0 < len(x) <= len(weight) and weight.numel() > 0 and weight.stride(2) == 1


def multiply(x: torch.Tensor, weight: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    row_count, (num_experts, width, depth) = len(x), weight.shape
    out = new_output(x, (row_count, width))
    lines, block, warps = plan(width, depth)
    x, x_stride = as_rows(x)
    launch(
        moe_few_rows, row_count * ceil_div(width, lines),
        x, weight, offsets.contiguous(), out, fault_flag(x), row_count, x_stride, *weight.stride()[:2],
        EXPERTS=num_experts, WIDTH=width, DEPTH=depth, BOUNDS=next_power_of_two(num_experts + 1),
        LINES=lines, BLOCK=block, num_warps=warps, **with_pdl(x.device),
    )  # fmt: skip
    return out
