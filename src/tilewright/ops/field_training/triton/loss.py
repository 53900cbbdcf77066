"""loss = mean(|p − t|ⁿ / divisor), its gradient with the divisor held constant, and that gradient's loss scale.

The first launch writes the gradient, and for each program a share of the sum and the largest finite |gradient|, as
bits. The second, of one program, folds those in a fixed order, so the loss repeats. With no target, the first
operand is a gradient already, and only its scale is found.
"""

import torch
import triton
import triton.language as tl

from tilewright.ops._common.operands import refuse_float64
from tilewright.ops.field_training import contract
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.numerics import load_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div

_BLOCK = 1024
_MOST_SHARES = 1024
_SCALED_BITS = tl.constexpr(contract.SCALED_BITS)
_LARGEST_SCALE_BITS = tl.constexpr(contract.LARGEST_SCALE_BITS)


@triton.jit
def _power(x: tl.tensor, squared: tl.tensor) -> tl.tensor:
    return tl.where(squared != 0, x * x, tl.abs(x))


@triton.jit(do_not_specialize=["count", "squared"])
def loss_shares(
    prediction: tl.tensor,
    target: tl.tensor,
    grad: tl.tensor,
    sums: tl.tensor,
    peaks: tl.tensor,
    count: tl.tensor,
    inverse_count: float,
    squared: tl.tensor,
    floor: float,
    of_prediction: float,
    of_target: float,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    wait_for_inputs(USE_PDL)
    total = tl.zeros((BLOCK,), tl.float32)
    peak = tl.zeros((BLOCK,), tl.int32)
    for start in range(tl.program_id(0).to(tl.int64) * BLOCK, count, tl.num_programs(0) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        slope = load_float(prediction + at, at < count)
        if target is not None:
            p, t = slope, load_float(target + at, at < count)
            divisor = floor + tl.where(of_prediction != 0, of_prediction * _power(p, squared), 0.0)
            divisor += tl.where(of_target != 0, of_target * _power(t, squared), 0.0)
            weight = (inverse_count / divisor).to(tl.float32)
            difference = p - t
            total += _power(difference, squared) * weight
            sign = tl.where(difference > 0, 1.0, tl.where(difference < 0, -1.0, difference))
            slope = tl.where(squared != 0, 2.0 * difference, sign) * weight
            tl.store(grad + at, slope, mask=at < count)
        size = slope.to(tl.int32, bitcast=True) & 0x7FFFFFFF
        peak = tl.maximum(peak, tl.where(size < 0x7F800000, size, 0))
    if target is not None:
        tl.store(sums + tl.program_id(0), tl.sum(total))
    tl.store(peaks + tl.program_id(0), tl.max(peak))


@triton.jit(do_not_specialize=["shares"])
def fold_shares(
    peaks: tl.tensor,
    sums: tl.tensor,
    loss: tl.tensor,
    scale: tl.tensor,
    shares: tl.tensor,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    wait_for_inputs(USE_PDL)
    at = tl.arange(0, BLOCK)
    if sums is not None:
        tl.store(loss, tl.sum(load_float(sums + at, at < shares)))
    peak = tl.max(tl.load(peaks + at, mask=at < shares, other=0))
    bits = tl.where(peak == 0, 0, tl.minimum(_SCALED_BITS + 126 - (peak >> 23), _LARGEST_SCALE_BITS))
    tl.store(scale, ((bits + 127) << 23).to(tl.float32, bitcast=True))


def loss(prediction: torch.Tensor, target: torch.Tensor, kind: str) -> list[torch.Tensor]:
    refuse_float64("field_loss", prediction, target)
    mean, grad = new_output(prediction, (), torch.float32), new_output(prediction, prediction.shape, torch.float32)
    return [mean, grad, _reduce(prediction, target.contiguous(), contract.LOSSES[kind], mean, grad)]


def scale_for(grad: torch.Tensor) -> torch.Tensor:
    refuse_float64("loss_scale_for", grad)
    return _reduce(grad, None, contract.LOSSES["l1"], None, None)


def _reduce(
    values: torch.Tensor,
    target: torch.Tensor | None,
    form: contract.Loss,
    mean: torch.Tensor | None,
    grad: torch.Tensor | None,
) -> torch.Tensor:
    count, pdl = values.numel(), with_pdl(values.device)
    shares = min(ceil_div(count, _BLOCK), _MOST_SHARES)
    sums = None if target is None else new_output(values, (shares,), torch.float32)
    peaks, scale = new_output(values, (shares,), torch.int32), new_output(values, (1,), torch.float32)
    launch(
        loss_shares, shares, values.contiguous(), target, grad, sums, peaks, count, 1.0 / max(count, 1),
        int(form.squared), form.floor, form.of_prediction, form.of_target, BLOCK=_BLOCK, num_warps=8, **pdl,
    )  # fmt: skip
    launch(fold_shares, 1, peaks, sums, mean, scale, shares, BLOCK=_MOST_SHARES, **pdl)
    return scale
