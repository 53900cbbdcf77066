"""y = epilogue(norm(x) · weightᵀ) for a few rows of x, each with the one weight or with an expert's.

The time goes in instructions as much as in reading. A program takes one row of x. Each thread keeps one group of it
in registers, and passes down the weight's lines, a few at a time, loading the next few meanwhile.
After pass p, lane p of each warp keeps the warp's sums, so warps meet only at the end.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.moe.contract import BAD_EXPERT
from tilewright.ops.quantized.triton.epilogue import Epilogue, finish, row_of
from tilewright.ops.quantized.triton.sums import RAISED, group_sums, load_inputs
from tilewright.quant.formats import GROUP
from tilewright.quant.triton.decode import layout_of, load_tile
from tilewright.quant.weight import Rows
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import Target, fault_flag, launch, target_of
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, next_power_of_two

_BAD_EXPERT = tl.constexpr(BAD_EXPERT.code)
_PASSES_AHEAD = tl.constexpr(2)
_THREADS_PER_SM, _REGISTERS_PER_SM = 512, 65536


class Routes(NamedTuple):
    """Result r is of `x[r // per_row]` and expert `experts[r]`. `slots[r]` is set to r, or to -1 if there is none."""

    experts: torch.Tensor | None
    slots: torch.Tensor | None
    num_experts: int
    per_row: int


_NO_ROUTES = Routes(None, None, 1, 1)


class Plan(NamedTuple):
    groups: int  # that a program holds at once
    lines: int  # in a pass
    warps: int
    passes: int


@launch_rule("triton.quantized_matvec")
def plan(lines: int, depth: int, bits: int, target: Target) -> Plan:
    """Deals the lines evenly to one wave of programs."""
    if target.name == "interpreter":
        return Plan(min(next_power_of_two(depth // GROUP), 32), lines=128, warps=1, passes=min(depth // GROUP, 2))

    def lines_per_thread(groups: int) -> int:
        return ceil_div(lines * groups, _THREADS_PER_SM * target.num_sms)

    # Fewer groups leave fewer threads idle at a row's end, but each turn loads x again, which costs about four lines.
    widest = min(next_power_of_two(depth // GROUP), _THREADS_PER_SM)
    choices = [groups for groups in (widest, 256, 128, 64, 32) if groups <= widest]
    groups = min(choices, key=lambda groups: ceil_div(depth, GROUP * groups) * (lines_per_thread(groups) + 4))
    threads, share = max(groups, 128), lines_per_thread(groups)
    at_once = 4 if bits == 4 and share > 32 else 2
    passes = ceil_div(share, at_once)
    waves = ceil_div(passes, min(groups, 32))
    return Plan(groups, at_once * threads // groups, threads // 32, ceil_div(passes, waves))


@triton.jit
def _pass_rows(
    words: tl.tensor,
    line: tl.tensor,
    offsets: tl.tensor,
    PASS: tl.constexpr,
    LINES: tl.constexpr,
    GATED: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    if LINES % PASS == 0:
        # The rows are then at constant distances from one address.
        rows = words + (line >> 1 if GATED else line).to(tl.int64) * LAYOUT.row_words
        rows += row_of(offsets, LINES, GATED).to(tl.int64) * LAYOUT.row_words
    else:
        lines = tl.minimum(line + offsets, LINES - 1)
        rows = words + row_of(lines, LINES, GATED).to(tl.int64) * LAYOUT.row_words
    return rows


@triton.jit
def _prefetch(
    words: tl.tensor, line: tl.tensor, end: tl.tensor, LINES: tl.constexpr, GATED: tl.constexpr, LAYOUT: tl.constexpr
) -> None:
    """Asks Hopper's copy engine to bring lines into L2. That is only a hint, so it need not wait for the inputs."""
    PAIR: tl.constexpr = 2 if GATED else 1
    for side in tl.static_range(PAIR):
        start = words + (line // PAIR + side * (LINES // 2)).to(tl.int64) * LAYOUT.row_words
        tl.inline_asm_elementwise(
            """{
            .reg .pred asks;
            mov.u32 $0, %tid.x;
            setp.eq.u32 asks, $0, 0;
            setp.gt.and.s32 asks, $2, 0, asks;
            @asks cp.async.bulk.prefetch.L2.global [$1], $2;
            }""",
            "=&r,l,r",
            [start.to(tl.int64) & -16, (end - line) * (4 * LAYOUT.row_words // PAIR)],
            tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit(do_not_specialize=["row_count", "passes", "first"])
def quantized_matvec(
    x: tl.tensor,
    words: tl.tensor,
    gain: tl.tensor,
    experts: tl.tensor,
    slots: tl.tensor,
    fault: tl.tensor,
    row_count: tl.tensor,
    x_stride: tl.tensor,
    passes: tl.tensor,
    eps: float,
    weight_offset: float,
    y: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    y_stride: tl.tensor,
    residual_stride: tl.tensor,
    first: tl.tensor,
    scale: float,
    LINES: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LAYOUT: tl.constexpr,
    NORMED: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    GROUPS: tl.constexpr,
    PASS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    LANES: tl.constexpr = min(GROUPS, 32)
    # Rows of x vary fastest, so that they share the weight in cache.
    row = (tl.program_id(0) % row_count).to(tl.int64)
    first_line = tl.program_id(0) // row_count * passes * PASS
    end_line = tl.minimum(first_line + passes * PASS, LINES)
    if USE_PDL and experts is None:
        _prefetch(words, first_line, tl.minimum(first_line + _PASSES_AHEAD * PASS, end_line), LINES, GATED, LAYOUT)
    wait_for_inputs(USE_PDL)
    if experts is not None:
        expert = tl.load(experts + row).to(tl.int64)
        tl.store(fault, _BAD_EXPERT, mask=(expert < -1) | (expert >= EXPERTS))
        is_dropped = (expert < 0) | (expert >= EXPERTS)
        tl.store(slots + row, tl.where(is_dropped, -1, row).to(tl.int32))
        if is_dropped:
            return
        words += expert * LINES * LAYOUT.row_words

    offsets, lane = tl.arange(0, PASS * GROUPS) // GROUPS, tl.arange(0, LANES)[None, None, :]
    kept = tl.zeros((PASS, GROUPS // LANES, LANES), tl.float32)
    squares = tl.zeros((GROUPS,), tl.float32)
    for start in tl.range(0, LAYOUT.groups, GROUPS, num_stages=1):
        groups = start + tl.arange(0, PASS * GROUPS) % GROUPS
        following = load_tile(_pass_rows(words, first_line, offsets, PASS, LINES, GATED, LAYOUT), groups, LAYOUT)
        inputs, input_sums, more_squares = load_inputs(
            x + row // TOP_K * x_stride, gain, weight_offset, start + tl.arange(0, GROUPS), LAYOUT
        )
        squares += more_squares
        for index in tl.range(tl.cdiv(end_line - first_line, PASS), num_stages=1):
            line = first_line + index * PASS
            if USE_PDL and LAYOUT.groups <= GROUPS:
                later = line + _PASSES_AHEAD * PASS
                _prefetch(words, later, tl.minimum(later + PASS, end_line), LINES, GATED, LAYOUT)
            tile, next_line = following, tl.where(line + PASS < end_line, line + PASS, line)
            following = load_tile(_pass_rows(words, next_line, offsets, PASS, LINES, GATED, LAYOUT), groups, LAYOUT)
            sums = tl.reshape(group_sums(tile, inputs, input_sums, groups, LAYOUT), kept.shape)
            kept = tl.where(lane == index, kept + tl.sum(sums, axis=2, keep_dims=True), kept)

    totals = tl.reshape(tl.trans(tl.sum(kept, axis=1)), (1, LANES * PASS)) * 2.0 ** (149 - RAISED)
    if NORMED:
        totals *= tl.rsqrt(tl.sum(squares) / (32 * LAYOUT.groups) + eps)
    rows = row + tl.zeros((1,), tl.int64)
    epilogue = y, y_stride, residual_stride, first, scale
    finish(totals, rows, rows >= 0, first_line, end_line, epilogue, bias, residual, LINES, GATED, ACTIVATION)


def multiply(
    x: torch.Tensor,
    weight: Rows,
    epilogue: Epilogue,
    routes: Routes = _NO_ROUTES,
    *,
    gain: torch.Tensor | None = None,
    eps: float | None = None,
    weight_offset: float = 0.0,
) -> None:
    """There is a norm if `eps` is given."""
    depth, lines = x.shape[-1], len(weight.words) // routes.num_experts
    row_count = x.numel() // depth * routes.per_row
    target = target_of(x.device)
    tiling = plan(lines * row_count, depth, weight.format.bits, target)
    registers = {"maxnreg": _REGISTERS_PER_SM // _THREADS_PER_SM} if target.capability else {}
    x, x_stride = as_rows(x)
    launch(
        quantized_matvec, row_count * ceil_div(lines, tiling.lines * tiling.passes),
        x, weight.words, None if gain is None else gain.contiguous(),
        routes.experts, routes.slots, None if routes.experts is None else fault_flag(x),
        row_count, x_stride, tiling.passes, eps or 0.0, weight_offset, *epilogue.arguments(),
        **epilogue.constants(lines), LAYOUT=layout_of(weight.format, depth), NORMED=eps is not None,
        EXPERTS=routes.num_experts, TOP_K=routes.per_row, GROUPS=tiling.groups, PASS=tiling.lines,
        num_warps=tiling.warps, **with_pdl(x.device), **registers,
    )  # fmt: skip
