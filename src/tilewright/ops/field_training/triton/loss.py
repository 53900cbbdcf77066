"""loss = mean(|p − t|ⁿ / divisor), its gradient with the divisor held constant, and that gradient's loss scale.

A two-pass reduction. The first launch writes the gradient, and each program's partial sum and amax: the largest finite
|gradient|, as bits. The second, of one program, reduces those in a fixed order, so the loss is deterministic. With no
target, the first operand is a gradient already, and only its scale is found.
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
_MAX_PARTIALS = 1024
_SCALED_BITS = tl.constexpr(contract.SCALED_BITS)
_LARGEST_SCALE_BITS = tl.constexpr(contract.LARGEST_SCALE_BITS)


@triton.jit
def _power(x: tl.tensor, squared: tl.tensor) -> tl.tensor:
    return tl.where(squared != 0, x * x, tl.abs(x))


@triton.jit(do_not_specialize=["count", "squared"])
def loss_partials(
    prediction: tl.tensor,
    target: tl.tensor,
    grad: tl.tensor,
    partial_sums: tl.tensor,
    amaxes: tl.tensor,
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
    acc = tl.zeros((BLOCK,), tl.float32)
    amax = tl.zeros((BLOCK,), tl.int32)
    for start in range(tl.program_id(0).to(tl.int64) * BLOCK, count, tl.num_programs(0) * BLOCK):
        offs = start + tl.arange(0, BLOCK)
        gradient = load_float(prediction + offs, offs < count)
        if target is not None:
            p, t = gradient, load_float(target + offs, offs < count)
            divisor = floor + tl.where(of_prediction != 0, of_prediction * _power(p, squared), 0.0)
            divisor += tl.where(of_target != 0, of_target * _power(t, squared), 0.0)
            weight = (inverse_count / divisor).to(tl.float32)
            difference = p - t
            acc += _power(difference, squared) * weight
            sign = tl.where(difference > 0, 1.0, tl.where(difference < 0, -1.0, difference))
            gradient = tl.where(squared != 0, 2.0 * difference, sign) * weight
            tl.store(grad + offs, gradient, mask=offs < count)
        size = gradient.to(tl.int32, bitcast=True) & 0x7FFFFFFF
        amax = tl.maximum(amax, tl.where(size < 0x7F800000, size, 0))
    if target is not None:
        tl.store(partial_sums + tl.program_id(0), tl.sum(acc))
    tl.store(amaxes + tl.program_id(0), tl.max(amax))


@triton.jit(do_not_specialize=["num_partials"])
def reduce_partials(
    amaxes: tl.tensor,
    partial_sums: tl.tensor,
    loss: tl.tensor,
    scale: tl.tensor,
    num_partials: tl.tensor,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    wait_for_inputs(USE_PDL)
    offs = tl.arange(0, BLOCK)
    if partial_sums is not None:
        tl.store(loss, tl.sum(load_float(partial_sums + offs, offs < num_partials)))
    amax = tl.max(tl.load(amaxes + offs, mask=offs < num_partials, other=0))
    bits = tl.where(amax == 0, 0, tl.minimum(_SCALED_BITS + 126 - (amax >> 23), _LARGEST_SCALE_BITS))
    tl.store(scale, ((bits + 127) << 23).to(tl.float32, bitcast=True))


def launch_loss(prediction: torch.Tensor, target: torch.Tensor, kind: str) -> list[torch.Tensor]:
    refuse_float64("field_loss", prediction, target)
    mean, grad = new_output(prediction, (), torch.float32), new_output(prediction, prediction.shape, torch.float32)
    return [mean, grad, _reduce(prediction, target.contiguous(), contract.LOSSES[kind], mean, grad)]


def launch_scale(grad: torch.Tensor) -> torch.Tensor:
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
    num_partials = min(ceil_div(count, _BLOCK), _MAX_PARTIALS)
    partial_sums = None if target is None else new_output(values, (num_partials,), torch.float32)
    amaxes, scale = new_output(values, (num_partials,), torch.int32), new_output(values, (1,), torch.float32)
    launch(
        loss_partials, num_partials, values.contiguous(), target, grad, partial_sums, amaxes, count,
        1.0 / max(count, 1),
        int(form.squared), form.floor, form.of_prediction, form.of_target, BLOCK=_BLOCK, num_warps=8, **pdl,
    )  # fmt: skip
    launch(reduce_partials, 1, amaxes, partial_sums, mean, scale, num_partials, BLOCK=_MAX_PARTIALS, **pdl)
    return scale
