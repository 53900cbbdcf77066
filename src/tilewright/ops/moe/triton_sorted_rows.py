"""copy[slots[t, k]] = x[t]: a row for each route, sorted by expert, and padded with zeros to aligned rows

A program reads a block of TOKENS tokens once, and stores it for each of their routes. A gather would read it again for
each, after the stores had pushed it out of cache. Rows that no expert owns are left unwritten. The slots are trusted.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.moe.triton_operands import padded_width
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.chaining import chained, wait_for_inputs
from tilewright.runtime.triton.launch import Target, launch, target_of
from tilewright.runtime.triton.layout import as_rows
from tilewright.spec import ceil_div, next_power_of_two


class Plan(NamedTuple):
    block: int
    tokens: int
    warps: int
    programs: int


@launch_rule("triton.moe_sorted_rows")
def plan(target: Target, width: int) -> Plan:
    block = min(next_power_of_two(width), 512)
    return Plan(block, tokens=2048 // block, warps=4, programs=16 * target.processors)


@triton.jit(do_not_specialize=["token_count"])
def moe_sorted_rows(
    x: tl.tensor,
    slots: tl.tensor,
    copy: tl.tensor,
    token_count: tl.tensor,
    x_stride: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (PADDED + BLOCK - 1) // BLOCK
    wait_for_inputs(CHAINED)
    for tile in range(tl.program_id(0), tl.cdiv(token_count, TOKENS) * ACROSS, tl.num_programs(0)):
        tokens = tl.cast(tile // ACROSS, tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
        columns = tile % ACROSS * BLOCK + tl.arange(0, BLOCK)[None, :]
        values = tl.load(x + tokens * x_stride + columns, mask=(tokens < token_count) & (columns < WIDTH), other=0.0)
        for k in tl.range(TOP_K, loop_unroll_factor=8):
            rows = tl.load(slots + tokens * TOP_K + k, mask=tokens < token_count, other=-1).to(tl.int64)
            tl.store(copy + rows * PADDED + columns, values, mask=(rows >= 0) & (columns < PADDED))


def sorted_rows(x: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    token_count, width, padded = math.prod(x.shape[:-1]), x.shape[-1], padded_width(x.shape[-1])
    copy = new_output(x, (slots.numel(), padded))
    block, tokens, warps, programs = plan(target_of(x.device), padded)
    x, x_stride = as_rows(x)
    launch(
        moe_sorted_rows, min(programs, ceil_div(token_count, tokens) * ceil_div(padded, block)),
        x, slots, copy, token_count, x_stride,
        WIDTH=width, PADDED=padded, TOP_K=slots.shape[-1], BLOCK=block, TOKENS=tokens,
        num_warps=warps, **chained(x.device),
    )  # fmt: skip
    return copy
