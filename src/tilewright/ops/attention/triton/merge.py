"""With w = e^(max - top):  out = Σ w acc / Σ w sum;  lse = top + ln Σ w sum.  Finished parts have sum = 1.

A program merges a block of channels for ROWS rows, PARTS parts at a time, rescaling as the online softmax does.
A decode's many splits of few rows are thus all loaded at once. One kernel holds that shape of block and the one for
many rows, so that no count of rows compiles another. Operands are contiguous.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops._common.operands import refuse_float64
from tilewright.ops.attention.triton.tiles import LOWEST, release_and_wait
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import launch, target_of
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.runtime.triton.pdl import with_pdl
from tilewright.spec import ceil_div, next_power_of_two


class Plan(NamedTuple):
    channels: int
    warps: int
    few_rows: int  # up to this count, a program takes one row and many parts
    rows: int  # and past it, this many rows and parts
    parts: int


@launch_rule("triton.merge")
def plan(dim: int, num_sms: int) -> Plan:
    channels = min(next_power_of_two(dim), 64)
    # Rows that are not aligned load element by element, and so need more loads in flight.
    parts = 2 if dim % 8 == 0 else 4
    return Plan(channels, warps=2, few_rows=8 * num_sms, rows=min(512 // channels, 64), parts=parts)


@triton.jit
def _merge_block(
    operands: tl.tuple,
    results: tl.tuple,
    part_count: tl.tensor,
    row_count: tl.tensor,
    DIM: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    accs, maxes, sums = operands
    out, lse = results
    BLOCKS: tl.constexpr = max((DIM + CHANNELS - 1) // CHANNELS, 1)
    block = tl.program_id(0) % BLOCKS
    rows = (tl.program_id(0) // BLOCKS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[None, :, None]
    channels = block * CHANNELS + tl.arange(0, CHANNELS)[None, None, :]
    top = tl.full((1, ROWS, 1), LOWEST, tl.float32)
    total = tl.zeros((1, ROWS, 1), tl.float32)
    acc = tl.zeros((1, ROWS, CHANNELS), tl.float32)
    for first in range(0, part_count, PARTS):
        parts = first + tl.arange(0, PARTS).to(tl.int64)[:, None, None]
        at, used = parts * row_count + rows, (parts < part_count) & (rows < row_count)
        vectors = load_float(accs + at * DIM + channels, used & (channels < DIM))
        logits = load_float(maxes + at, used)
        counts = tl.full(at.shape, 1.0, tl.float32) if sums is None else load_float(sums + at, used)
        used &= (logits != -float("inf")) & (counts != 0)
        logits = tl.where(used, logits, -float("inf"))
        new_top = tl.maximum(top, tl.max(logits, axis=0, keep_dims=True))
        weights, shrink = tl.exp(logits - new_top), tl.exp(top - new_top)
        acc = acc * shrink + tl.sum(tl.where(used, weights * vectors, 0.0), axis=0, keep_dims=True)
        total = total * shrink + tl.sum(tl.where(used, weights * counts, 0.0), axis=0, keep_dims=True)
        top = new_top
    divisor = tl.where(total == 0, 1.0, total)
    store_float(out + rows * DIM + channels, acc / divisor, (rows < row_count) & (channels < DIM))
    if block == 0:
        tl.store(lse + rows, tl.where(total == 0, -float("inf"), top + tl.log(divisor)), mask=rows < row_count)


@triton.jit(do_not_specialize=["part_count", "row_count", "few_rows"])
def merge_parts(
    accs: tl.tensor,
    maxes: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    part_count: tl.tensor,
    row_count: tl.tensor,
    few_rows: tl.tensor,
    DIM: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    release_and_wait(USE_PDL)
    if row_count <= few_rows:
        _merge_block((accs, maxes, sums), (out, lse), part_count, row_count, DIM, 32, 1, CHANNELS)
    else:
        _merge_block((accs, maxes, sums), (out, lse), part_count, row_count, DIM, PARTS, ROWS, CHANNELS)


def merge(accs: torch.Tensor, maxes: torch.Tensor, sums: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    refuse_float64("merge_attention" if sums is None else "merge_partials", accs, maxes, sums)
    out, lse = new_output(accs, accs.shape[1:]), new_output(accs, maxes.shape[1:], torch.float32)
    merge_into(out, lse, accs.contiguous(), maxes.contiguous(), None if sums is None else sums.contiguous())
    return out, lse


def merge_into(
    out: torch.Tensor, lse: torch.Tensor, accs: torch.Tensor, maxes: torch.Tensor, sums: torch.Tensor | None
) -> None:
    row_count, dim = lse.numel(), accs.shape[-1]
    channels, warps, few_rows, rows, parts = plan(dim, target_of(accs.device).num_sms)
    row_blocks = row_count if row_count <= few_rows else ceil_div(row_count, rows)
    launch(
        merge_parts, row_blocks * max(ceil_div(dim, channels), 1),
        accs, maxes, sums, out, lse, accs.shape[0], row_count, few_rows,
        DIM=dim, PARTS=parts, ROWS=rows, CHANNELS=channels, num_warps=warps, **with_pdl(accs.device),
    )  # fmt: skip
