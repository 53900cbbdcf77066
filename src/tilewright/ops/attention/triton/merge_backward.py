"""With w = e^(max - lse) and rest = dlse - dout·out:  dacc = w dout;  dsum = w rest;  dmax = w (dout·acc + sum rest).

A program owns ROWS rows, and passes twice over their parts: the first pass finds lse and dout·out again, since the
rounded results of the forward pass would lose digits. For a part that outweighs the rest, the terms of dmax cancel.
But a row's dmax sum to dlse, so the heaviest part gets what the others leave. Operands are contiguous.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.attention.triton.tiles import LOWEST
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.spec import ceil_div, clamp, next_power_of_two


class Plan(NamedTuple):
    rows: int
    channels: int
    warps: int


@launch_rule("triton.merge_backward")
def plan(dim: int) -> Plan:
    # Where rows are not aligned, a thread holds one element of each, and a large tile would spill their state.
    tile, warps = (2048, 4) if dim % 8 == 0 else (256, 1)
    channels = clamp(next_power_of_two(dim), 16, tile)
    return Plan(tile // channels, channels, warps)


@triton.jit
def _load_part(
    parts: tl.tuple, douts: tl.tensor, at: tl.tensor, in_rows: tl.tensor, DIM: tl.constexpr, CHANNELS: tl.constexpr
) -> tl.tuple:
    """Whether each row's part counts, its maximum, its sum and dout·acc. One that does not count reads as empty."""
    accs, maxes, sums = parts
    logits = load_float(maxes + at, in_rows)
    counts = tl.full(at.shape, 1.0, tl.float32) if sums is None else load_float(sums + at, in_rows)
    used = in_rows & (logits != -float("inf")) & (counts != 0)
    projections = tl.zeros(at.shape, tl.float32)
    for first in range(0, DIM, CHANNELS):
        channels = first + tl.arange(0, CHANNELS)[None, :]
        mask = used & (channels < DIM)
        terms = load_float(accs + at * DIM + channels, mask) * load_float(douts + channels, mask)
        projections += tl.sum(terms, axis=1, keep_dims=True)
    return used, tl.where(used, logits, -float("inf")), tl.where(used, counts, 0.0), projections


@triton.jit(do_not_specialize=["part_count", "row_count"])
def merge_gradients(
    dout: tl.tensor,
    dlse: tl.tensor,
    accs: tl.tensor,
    maxes: tl.tensor,
    sums: tl.tensor,
    daccs: tl.tensor,
    dmaxes: tl.tensor,
    dsums: tl.tensor,
    part_count: tl.tensor,
    row_count: tl.tensor,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    in_rows, douts, stride = rows < row_count, dout + rows * DIM, row_count.to(tl.int64)
    top = tl.full((ROWS, 1), LOWEST, tl.float32)
    total, projected = tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS, 1), tl.float32)
    heaviest, most = tl.full((ROWS, 1), -1, tl.int64), tl.zeros((ROWS, 1), tl.float32)
    for part in range(part_count):
        at = part * stride + rows
        used, logits, counts, projections = _load_part((accs, maxes, sums), douts, at, in_rows, DIM, CHANNELS)
        new_top = tl.maximum(top, logits)
        weights, shrink = tl.exp(logits - new_top), tl.exp(top - new_top)
        total, projected = total * shrink + weights * counts, projected * shrink + weights * projections
        heaviest = tl.where(weights * counts > most * shrink, at, heaviest)
        top, most = new_top, tl.maximum(most * shrink, weights * counts)
    total = tl.where(total == 0, 1.0, total)
    incoming, projected = load_float(dlse + rows, in_rows), projected / total

    others = tl.zeros((ROWS, 1), tl.float32)
    for part in range(part_count):
        at = part * stride + rows
        used, logits, counts, projections = _load_part((accs, maxes, sums), douts, at, in_rows, DIM, CHANNELS)
        weights = tl.where(used, tl.exp(logits - top) / total, 0.0)
        dlogits = weights * (projections - counts * projected + counts * incoming)
        dlogits = tl.where(used & (at != heaviest), dlogits, 0.0)
        store_float(dmaxes + at, dlogits, in_rows & (at != heaviest))
        others += dlogits
        if sums is not None:
            store_float(dsums + at, tl.where(used, weights * (incoming - projected), 0.0), in_rows)
        for first in range(0, DIM, CHANNELS):
            channels = first + tl.arange(0, CHANNELS)[None, :]
            dvectors = weights * load_float(douts + channels, used & (channels < DIM))
            store_float(daccs + at * DIM + channels, dvectors, in_rows & (channels < DIM))
    # The last term keeps a NaN that a lone part holds.
    store_float(dmaxes + heaviest, incoming - others + 0.0 * projected, heaviest >= 0)


def backward(
    dout: torch.Tensor, dlse: torch.Tensor, accs: torch.Tensor, maxes: torch.Tensor, sums: torch.Tensor | None
) -> list[torch.Tensor]:
    operands = [None if x is None else x.contiguous() for x in (dout, dlse, accs, maxes, sums)]
    gradients = [None if x is None else new_output(x, x.shape) for x in (accs, maxes, sums)]
    dim = accs.shape[-1]
    rows, channels, warps = plan(dim)
    launch(
        merge_gradients, ceil_div(dlse.numel(), rows), *operands, *gradients, accs.shape[0], dlse.numel(),
        DIM=dim, ROWS=rows, CHANNELS=channels, num_warps=warps,
    )  # fmt: skip
    return [x for x in gradients if x is not None]
