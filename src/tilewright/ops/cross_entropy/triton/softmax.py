"""z = cap(scale * (product + bias));  loss = log Σ e^z - z[label];  slope = (softmax(z) - onehot(label)) * cap'

A program owns one row of a chunk. It reads the row once for its maximum and sum, and again to write the slopes. The
second pass runs backwards, so it starts on what is still in the cache. A row that is not counted is not read.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.cross_entropy.contract import BAD_LABEL
from tilewright.ops.cross_entropy.triton.passes import is_counted
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.numerics import load_float, store_float, tanh
from tilewright.spec import ceil_div, clamp, next_power_of_two

# Slopes are stored times this. They are at most 1, and most of a large vocabulary's are subnormal in float16.
SLOPE_GAIN = 2.0**15


class Plan(NamedTuple):
    block: int
    warps: int


@launch_rule("triton.cross_entropy")
def plan(vocabulary: int) -> Plan:
    block = min(next_power_of_two(vocabulary), 8192)
    return Plan(block, warps=clamp(block // 512, 1, 16))


def padded_width(vocabulary: int) -> int:
    """Wide loads, and cuBLAS's fast kernels, need whole aligned rows."""
    return 64 * ceil_div(vocabulary, 64)


@triton.jit
def _logits(layer: tl.tuple, columns: tl.tensor, VOCABULARY: tl.constexpr, PADDED: tl.constexpr) -> tl.tuple:
    """z, and the derivative of its cap."""
    products, bias, scale, softcap = layer
    mask = columns < VOCABULARY
    z = load_float(products + columns, columns < PADDED)
    if bias is not None:
        z += load_float(bias + columns, mask)
    z *= scale
    through_cap = 1.0
    if softcap is not None:
        unit = tanh(z / softcap)
        z, through_cap = unit * softcap, 1.0 - unit * unit
    return tl.where(mask, z, float("-inf")), through_cap


@triton.jit(do_not_specialize=["ignore_index"])
def cross_entropy_rows(
    products: tl.tensor,
    bias: tl.tensor,
    labels: tl.tensor,
    row_weights: tl.tensor,
    losses: tl.tensor,
    slopes: tl.tensor,
    fault: tl.tensor,
    ignore_index: tl.tensor,
    scale: float,
    softcap: tl.tensor,
    VOCABULARY: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    GAIN: tl.constexpr,
    FAULT: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK)
    label = tl.load(labels + row)
    is_named = is_counted(label, ignore_index)
    in_range = (label >= 0) & (label < VOCABULARY)
    tl.store(fault, FAULT, mask=is_named & (in_range == 0))
    layer = products + row * PADDED, bias, scale, softcap
    BLOCKS: tl.constexpr = (VOCABULARY + BLOCK - 1) // BLOCK

    if is_named & in_range:
        target = label.to(tl.int32)
        # Finite, so that a block of -inf gives no NaN.
        peak = tl.full((), -3e38, tl.float32)
        sums = tl.zeros((BLOCK,), tl.float32)
        for block in range(BLOCKS):
            columns = block * BLOCK + lanes
            z, _ = _logits(layer, columns, VOCABULARY, PADDED)
            higher = tl.maximum(peak, tl.max(z))
            sums = sums * tl.exp(peak - higher) + tl.exp(z - higher)
            peak = higher
        total = tl.sum(sums)
        chosen, _unused = _logits(layer, target, VOCABULARY, PADDED)
        tl.store(losses + row, tl.log(total) + (peak - chosen))

        if slopes is not None:
            gain = GAIN if row_weights is None else GAIN * tl.load(row_weights + row)
            inverse = 1.0 / total
            # The slopes may overwrite the products, and with them the label's logit.
            tl.debug_barrier()
            for block in range(BLOCKS):
                columns = (BLOCKS - 1 - block) * BLOCK + lanes
                z, through_cap = _logits(layer, columns, VOCABULARY, PADDED)
                slope = tl.exp(z - peak) * inverse - tl.where(columns == target, 1.0, 0.0)
                store_float(slopes + row * PADDED + columns, slope * through_cap * gain, columns < PADDED)
    else:
        # A bad label's NaN reaches the loss, its row of dx, and all of dW and db.
        fill = tl.where(is_named, float("nan"), 0.0)
        tl.store(losses + row, fill)
        if slopes is not None:
            for block in range(BLOCKS):
                columns = block * BLOCK + lanes
                store_float(slopes + row * PADDED + columns, tl.broadcast_to(fill, (BLOCK,)), columns < PADDED)


def softmax_rows(
    products: torch.Tensor,
    bias: torch.Tensor | None,
    labels: torch.Tensor,
    row_weights: torch.Tensor | None,
    losses: torch.Tensor,
    slopes: torch.Tensor | None,
    fault: torch.Tensor,
    ignore_index: int,
    softcap: float | None,
    logit_scale: float,
) -> None:
    """Fills `losses` and `slopes`. The rows of `products` and `slopes` are `padded_width` apart."""
    rows, vocabulary = products.shape
    block, warps = plan(vocabulary)
    launch(
        cross_entropy_rows, rows,
        products, bias, labels, row_weights, losses, slopes, fault, ignore_index, logit_scale, softcap,
        VOCABULARY=vocabulary, PADDED=padded_width(vocabulary), BLOCK=block, GAIN=SLOPE_GAIN, FAULT=BAD_LABEL.code,
        num_warps=warps,
    )  # fmt: skip
