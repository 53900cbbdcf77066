"""The short passes around the loss's products. Each is one launch, where torch would take several."""

import torch
import triton
import triton.language as tl

from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.launch import fault_flag, launch
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.spec import ceil_div, clamp, next_power_of_two

_BLOCK = 2048


@triton.jit
def is_counted(labels: tl.tensor, ignore_index: tl.tensor) -> tl.tensor:
    return (labels != ignore_index) & (labels != -1)


@triton.jit(do_not_specialize=["ignore_index"], do_not_specialize_on_alignment=["labels"])
def cross_entropy_inputs(
    x: tl.tensor,
    labels: tl.tensor,
    out: tl.tensor,
    row_stride: tl.tensor,
    ignore_index: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    is_kept = is_counted(tl.load(labels + row), ignore_index)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = load_float(x + row * row_stride + columns, columns < WIDTH)
        store_float(out + row * WIDTH + columns, tl.where(is_kept, values, 0.0), columns < WIDTH)


def counted_rows(x: torch.Tensor, labels: torch.Tensor, ignore_index: int, dtype: torch.dtype) -> torch.Tensor:
    """`x` in `dtype`, with zeros for each row that is not counted."""
    count, width = x.shape
    out, (x, stride), block = new_output(x, x.shape, dtype), as_rows(x), clamp(next_power_of_two(width), 32, _BLOCK)
    launch(
        cross_entropy_inputs, count if width else 0, x, labels, out, stride, ignore_index,
        WIDTH=width, BLOCK=block, num_warps=clamp(block // 512, 1, 4),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count", "ignore_index"])
def cross_entropy_total(
    losses: tl.tensor,
    labels: tl.tensor,
    loss: tl.tensor,
    factor: tl.tensor,
    count: tl.tensor,
    ignore_index: tl.tensor,
    scale: float,
    IS_MEAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sums, counted = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in range(0, count, BLOCK):
        rows = start + tl.arange(0, BLOCK).to(tl.int64)
        sums += tl.load(losses + rows, mask=rows < count, other=0.0)
        counted += is_counted(tl.load(labels + rows, mask=rows < count, other=-1), ignore_index).to(tl.int32)
    divisor = tl.maximum(tl.sum(counted.to(tl.float32)), 1.0) if IS_MEAN else tl.full([], 1.0, tl.float32)
    tl.store(loss, tl.div_rn(tl.sum(sums), divisor))
    tl.store(factor, tl.div_rn(tl.full([], 1.0, tl.float32) * scale, divisor))


def total(
    losses: torch.Tensor, labels: torch.Tensor, ignore_index: int, scale: float, *, is_mean: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The sum of the losses, and `scale`. For a mean, both are divided by the rows that count."""
    loss, factor = new_output(losses, ()), new_output(losses, ())
    launch(
        cross_entropy_total, 1, losses, labels.contiguous(), loss, factor, losses.numel(), ignore_index, scale,
        IS_MEAN=is_mean, BLOCK=2 * _BLOCK, num_warps=16,
    )  # fmt: skip
    return loss, factor


@triton.jit
def cross_entropy_scale(
    gradient: tl.tensor, factor: tl.tensor, incoming: tl.tensor, out: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    scale = tl.load(factor) if incoming is None else tl.load(factor) * tl.load(incoming)
    store_float(out + index, load_float(gradient + index, index < count) * scale, index < count)


def scaled(
    gradient: torch.Tensor, factor: torch.Tensor, incoming: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    """`gradient * factor * incoming`, rounded once to `dtype`."""
    # A bad label that the forward pass has met by now is raised here, before an optimizer can step on its NaN.
    fault_flag(gradient)
    out, count = new_output(gradient, gradient.shape, dtype), gradient.numel()
    launch(
        cross_entropy_scale, ceil_div(count, _BLOCK), gradient.contiguous(), factor, incoming, out, count, BLOCK=_BLOCK
    )
    return out
