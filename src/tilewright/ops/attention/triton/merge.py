"""Merges partial results: a call's own split-KV partials, or the caller's parts. Finished parts have sum = 1.

forward, with w = e^(max - row_max):  out = Σ w acc / Σ w sum;  lse = row_max + ln Σ w sum
backward, with w = e^(max - lse) and r = dlse - dout·out:  dacc = w dout;  dsum = w r;  dmax = w (dout·acc + sum r)

A program merges BLOCK_D channels of BLOCK_M rows, PARTS parts at a time, rescaling as the online softmax does. A
decode's many splits of few rows are thus all loaded at once. One kernel holds that tile shape and the one for many
rows, so that no count of rows compiles another. Operands are contiguous.
"""

import math

import torch
import triton
import triton.language as tl

from tilewright.ops._common.operands import refuse_float64
from tilewright.ops.attention.triton.config import MERGE_PARTS, merge_backward_config, merge_config
from tilewright.ops.attention.triton.tiles import LOWEST
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.launch import launch, target_of
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.runtime.triton.pdl import release_and_wait, with_pdl
from tilewright.spec import ceil_div

_PARTS = tl.constexpr(MERGE_PARTS)


@triton.jit
def _merge_block(
    operands: tl.tuple,
    results: tl.tuple,
    num_parts: tl.tensor,
    num_rows: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    accs, maxes, sums = operands
    out, lse, tokens = results
    BLOCKS: tl.constexpr = max((DIM + BLOCK_D - 1) // BLOCK_D, 1)
    block = tl.program_id(0) % BLOCKS
    rows = (tl.program_id(0) // BLOCKS).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[None, :, None]
    channels = block * BLOCK_D + tl.arange(0, BLOCK_D)[None, None, :]
    row_max = tl.full((1, BLOCK_M, 1), LOWEST, tl.float32)
    row_sum = tl.zeros((1, BLOCK_M, 1), tl.float32)
    acc = tl.zeros((1, BLOCK_M, BLOCK_D), tl.float32)
    for first in range(0, num_parts, PARTS):
        parts = first + tl.arange(0, PARTS).to(tl.int64)[:, None, None]
        at, used = parts * num_rows + rows, (parts < num_parts) & (rows < num_rows)
        vectors = load_float(accs + at * DIM + channels, used & (channels < DIM))
        part_maxes = load_float(maxes + at, used)
        part_sums = tl.full(at.shape, 1.0, tl.float32) if sums is None else load_float(sums + at, used)
        used &= (part_maxes != -float("inf")) & (part_sums != 0)
        part_maxes = tl.where(used, part_maxes, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(part_maxes, axis=0, keep_dims=True))
        weights, rescale = tl.exp(part_maxes - new_max), tl.exp(row_max - new_max)
        acc = acc * rescale + tl.sum(tl.where(used, weights * vectors, 0.0), axis=0, keep_dims=True)
        row_sum = row_sum * rescale + tl.sum(tl.where(used, weights * part_sums, 0.0), axis=0, keep_dims=True)
        row_max = new_max
    divisor = tl.where(row_sum == 0, 1.0, row_sum)
    in_rows = rows < num_rows
    if tokens is not None:
        token = tl.load(tokens + rows // HEADS, mask=in_rows, other=-1)
        rows, in_rows = token.to(tl.int64) * HEADS + rows % HEADS, token >= 0
    store_float(out + rows * DIM + channels, acc / divisor, in_rows & (channels < DIM))
    if block == 0:
        tl.store(lse + rows, tl.where(row_sum == 0, -float("inf"), row_max + tl.log(divisor)), mask=in_rows)


@triton.jit(do_not_specialize=["num_parts", "num_rows", "few_rows"])
def merge_parts(
    accs: tl.tensor,
    maxes: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    tokens: tl.tensor,
    num_parts: tl.tensor,
    num_rows: tl.tensor,
    few_rows: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    DEEP_PARTS: tl.constexpr,
    DEEP_D: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    release_and_wait(USE_PDL)
    operands, results = (accs, maxes, sums), (out, lse, tokens)
    if num_rows > few_rows:
        _merge_block(operands, results, num_parts, num_rows, HEADS, DIM, PARTS, BLOCK_M, BLOCK_D)
    elif num_parts <= _PARTS:
        _merge_block(operands, results, num_parts, num_rows, HEADS, DIM, _PARTS, 1, BLOCK_D)
    else:
        _merge_block(operands, results, num_parts, num_rows, HEADS, DIM, DEEP_PARTS, 1, DEEP_D)


def merge_forward(
    accs: torch.Tensor, maxes: torch.Tensor, sums: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    refuse_float64("merge_attention" if sums is None else "merge_partials", accs, maxes, sums)
    out, lse = new_output(accs, accs.shape[1:]), new_output(accs, maxes.shape[1:], torch.float32)
    merge_into(out, lse, accs.contiguous(), maxes.contiguous(), None if sums is None else sums.contiguous())
    return out, lse


def merge_into(
    out: torch.Tensor,
    lse: torch.Tensor,
    accs: torch.Tensor,
    maxes: torch.Tensor,
    sums: torch.Tensor | None,
    tokens: torch.Tensor | None = None,
) -> None:
    """With `tokens`, the parts end in (heads, dim), and token i goes to `out[tokens[i]]`, or if -1, nowhere."""
    num_rows, dim = math.prod(maxes.shape[1:]), accs.shape[-1]
    block_d, warps, few_rows, rows, parts, deep_parts, deep_d = merge_config(dim, target_of(accs.device).num_sms)
    channels = deep_d if num_rows <= few_rows and accs.shape[0] > MERGE_PARTS else block_d
    row_blocks = num_rows if num_rows <= few_rows else ceil_div(num_rows, rows)
    launch(
        merge_parts, row_blocks * max(ceil_div(dim, channels), 1),
        accs, maxes, sums, out, lse, tokens, accs.shape[0], num_rows, few_rows,
        HEADS=1 if tokens is None else lse.shape[-1], DIM=dim, PARTS=parts, BLOCK_M=rows, BLOCK_D=block_d,
        DEEP_PARTS=deep_parts, DEEP_D=deep_d, num_warps=warps, **with_pdl(accs.device),
    )  # fmt: skip


@triton.jit
def _load_part(
    parts: tl.tuple, douts: tl.tensor, at: tl.tensor, in_rows: tl.tensor, DIM: tl.constexpr, BLOCK_D: tl.constexpr
) -> tl.tuple:
    """Whether each row's part counts, its maximum, its sum and dout·acc. One that does not count reads as empty."""
    accs, maxes, sums = parts
    part_maxes = load_float(maxes + at, in_rows)
    part_sums = tl.full(at.shape, 1.0, tl.float32) if sums is None else load_float(sums + at, in_rows)
    used = in_rows & (part_maxes != -float("inf")) & (part_sums != 0)
    projections = tl.zeros(at.shape, tl.float32)
    for first in range(0, DIM, BLOCK_D):
        channels = first + tl.arange(0, BLOCK_D)[None, :]
        mask = used & (channels < DIM)
        terms = load_float(accs + at * DIM + channels, mask) * load_float(douts + channels, mask)
        projections += tl.sum(terms, axis=1, keep_dims=True)
    return used, tl.where(used, part_maxes, -float("inf")), tl.where(used, part_sums, 0.0), projections


@triton.jit(do_not_specialize=["num_parts", "num_rows"])
def merge_gradients(
    dout: tl.tensor,
    dlse: tl.tensor,
    accs: tl.tensor,
    maxes: tl.tensor,
    sums: tl.tensor,
    daccs: tl.tensor,
    dmaxes: tl.tensor,
    dsums: tl.tensor,
    num_parts: tl.tensor,
    num_rows: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Two passes over each row's parts. The first recomputes lse and dout·out, whose rounded values would lose digits.

    For a part that outweighs the rest, the terms of dmax cancel. But a row's dmax sum to dlse, so the heaviest part
    gets what the others leave.
    """
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    in_rows, douts, stride = rows < num_rows, dout + rows * DIM, num_rows.to(tl.int64)
    row_max = tl.full((BLOCK_M, 1), LOWEST, tl.float32)
    row_sum, projected = tl.zeros((BLOCK_M, 1), tl.float32), tl.zeros((BLOCK_M, 1), tl.float32)
    heaviest, max_weight = tl.full((BLOCK_M, 1), -1, tl.int64), tl.zeros((BLOCK_M, 1), tl.float32)
    for part in range(num_parts):
        at = part * stride + rows
        used, part_maxes, part_sums, projections = _load_part((accs, maxes, sums), douts, at, in_rows, DIM, BLOCK_D)
        new_max = tl.maximum(row_max, part_maxes)
        weights, rescale = tl.exp(part_maxes - new_max), tl.exp(row_max - new_max)
        row_sum, projected = row_sum * rescale + weights * part_sums, projected * rescale + weights * projections
        heaviest = tl.where(weights * part_sums > max_weight * rescale, at, heaviest)
        row_max, max_weight = new_max, tl.maximum(max_weight * rescale, weights * part_sums)
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    incoming, projected = load_float(dlse + rows, in_rows), projected / row_sum

    others = tl.zeros((BLOCK_M, 1), tl.float32)
    for part in range(num_parts):
        at = part * stride + rows
        used, part_maxes, part_sums, projections = _load_part((accs, maxes, sums), douts, at, in_rows, DIM, BLOCK_D)
        weights = tl.where(used, tl.exp(part_maxes - row_max) / row_sum, 0.0)
        dpart_maxes = weights * (projections - part_sums * projected + part_sums * incoming)
        dpart_maxes = tl.where(used & (at != heaviest), dpart_maxes, 0.0)
        store_float(dmaxes + at, dpart_maxes, in_rows & (at != heaviest))
        others += dpart_maxes
        if sums is not None:
            store_float(dsums + at, tl.where(used, weights * (incoming - projected), 0.0), in_rows)
        for first in range(0, DIM, BLOCK_D):
            channels = first + tl.arange(0, BLOCK_D)[None, :]
            dvectors = weights * load_float(douts + channels, used & (channels < DIM))
            store_float(daccs + at * DIM + channels, dvectors, in_rows & (channels < DIM))
    # The last term keeps a NaN that a lone part holds.
    store_float(dmaxes + heaviest, incoming - others + 0.0 * projected, heaviest >= 0)


def merge_backward(
    dout: torch.Tensor, dlse: torch.Tensor, accs: torch.Tensor, maxes: torch.Tensor, sums: torch.Tensor | None
) -> list[torch.Tensor]:
    operands = [None if x is None else x.contiguous() for x in (dout, dlse, accs, maxes, sums)]
    gradients = [None if x is None else new_output(x, x.shape) for x in (accs, maxes, sums)]
    dim = accs.shape[-1]
    rows, channels, warps = merge_backward_config(dim)
    launch(
        merge_gradients, ceil_div(dlse.numel(), rows), *operands, *gradients, accs.shape[0], dlse.numel(),
        DIM=dim, BLOCK_M=rows, BLOCK_D=channels, num_warps=warps,
    )  # fmt: skip
    return [x for x in gradients if x is not None]
