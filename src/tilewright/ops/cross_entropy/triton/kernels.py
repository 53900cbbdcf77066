"""z = cap(scale * (logits + bias));  loss = logsumexp(z) - z[label];  dlogits = (softmax(z) - onehot(label)) * cap'

The kernels around the fused loss's GEMMs. In the main one a program owns a row of a chunk. It reads the row once for
an online softmax, and again to write dlogits. The second pass runs backwards, so it starts on what is still in L2. An
ignored row is not read. The other three are short passes, each one launch where torch would take several.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.cross_entropy.contract import BAD_LABEL
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import launch, raise_faults
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import load_float, store_float, tanh
from tilewright.spec import ceil_div, clamp, next_power_of_two

# dlogits are stored times this. They are at most 1, and most of a large vocabulary's are subnormal in float16.
DLOGITS_SCALE = 2.0**15
# Elements at a time, in the elementwise kernels.
_BLOCK = 2048


class Config(NamedTuple):
    block: int
    num_warps: int


@launch_rule("triton.cross_entropy")
def config(vocabulary: int) -> Config:
    block = min(next_power_of_two(vocabulary), 8192)
    return Config(block, num_warps=clamp(block // 512, 1, 16))


def padded_width(vocabulary: int) -> int:
    """Vectorised loads, and cuBLAS's fast kernels, need whole aligned rows."""
    return 64 * ceil_div(vocabulary, 64)


@triton.jit
def is_counted(labels: tl.tensor, ignore_index: tl.tensor) -> tl.tensor:
    return (labels != ignore_index) & (labels != -1)


@triton.jit
def _load_z(operands: tl.tuple, columns: tl.tensor, VOCAB: tl.constexpr, PADDED_VOCAB: tl.constexpr) -> tl.tuple:
    """z, and the derivative of its cap."""
    logits, bias, scale, softcap = operands
    mask = columns < VOCAB
    z = load_float(logits + columns, columns < PADDED_VOCAB)
    if bias is not None:
        z += load_float(bias + columns, mask)
    z *= scale
    dcap = 1.0
    if softcap is not None:
        capped = tanh(z / softcap)
        z, dcap = capped * softcap, 1.0 - capped * capped
    return tl.where(mask, z, float("-inf")), dcap


@triton.jit(do_not_specialize=["ignore_index"])
def cross_entropy_kernel(
    logits: tl.tensor,
    bias: tl.tensor,
    labels: tl.tensor,
    row_weights: tl.tensor,
    losses: tl.tensor,
    dlogits: tl.tensor,
    fault: tl.tensor,
    ignore_index: tl.tensor,
    scale: float,
    softcap: tl.tensor,
    VOCAB: tl.constexpr,
    PADDED_VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    DLOGITS_SCALE: tl.constexpr,
    FAULT: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    offsets = tl.arange(0, BLOCK)
    label = tl.load(labels + row)
    is_kept = is_counted(label, ignore_index)
    in_range = (label >= 0) & (label < VOCAB)
    tl.store(fault, FAULT, mask=is_kept & (in_range == 0))
    operands = logits + row * PADDED_VOCAB, bias, scale, softcap
    BLOCKS: tl.constexpr = (VOCAB + BLOCK - 1) // BLOCK

    if is_kept & in_range:
        target = label.to(tl.int32)
        # Finite, so that a block of -inf gives no NaN.
        row_max = tl.full((), -3e38, tl.float32)
        partial_sums = tl.zeros((BLOCK,), tl.float32)
        for block in range(BLOCKS):
            columns = block * BLOCK + offsets
            z, _ = _load_z(operands, columns, VOCAB, PADDED_VOCAB)
            new_max = tl.maximum(row_max, tl.max(z))
            partial_sums = partial_sums * tl.exp(row_max - new_max) + tl.exp(z - new_max)
            row_max = new_max
        row_sum = tl.sum(partial_sums)
        target_logit, _unused = _load_z(operands, target, VOCAB, PADDED_VOCAB)
        tl.store(losses + row, tl.log(row_sum) + (row_max - target_logit))

        if dlogits is not None:
            row_scale = DLOGITS_SCALE if row_weights is None else DLOGITS_SCALE * tl.load(row_weights + row)
            inverse_sum = 1.0 / row_sum
            # dlogits may overwrite the logits, so every thread must have read the label's first.
            tl.debug_barrier()
            for block in range(BLOCKS):
                columns = (BLOCKS - 1 - block) * BLOCK + offsets
                z, dcap = _load_z(operands, columns, VOCAB, PADDED_VOCAB)
                dz = tl.exp(z - row_max) * inverse_sum - tl.where(columns == target, 1.0, 0.0)
                store_float(dlogits + row * PADDED_VOCAB + columns, dz * dcap * row_scale, columns < PADDED_VOCAB)
    else:
        # A bad label's NaN reaches the loss, its row of dx, and all of dW and db.
        fill = tl.where(is_kept, float("nan"), 0.0)
        tl.store(losses + row, fill)
        if dlogits is not None:
            for block in range(BLOCKS):
                columns = block * BLOCK + offsets
                store_float(
                    dlogits + row * PADDED_VOCAB + columns, tl.broadcast_to(fill, (BLOCK,)), columns < PADDED_VOCAB
                )


def cross_entropy_rows(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    labels: torch.Tensor,
    row_weights: torch.Tensor | None,
    losses: torch.Tensor,
    dlogits: torch.Tensor | None,
    fault: torch.Tensor,
    ignore_index: int,
    softcap: float | None,
    logit_scale: float,
) -> None:
    """Fills `losses` and `dlogits`. The rows of `logits` and `dlogits` are `padded_width` apart."""
    rows, vocabulary = logits.shape
    block, num_warps = config(vocabulary)
    launch(
        cross_entropy_kernel, rows,
        logits, bias, labels, row_weights, losses, dlogits, fault, ignore_index, logit_scale, softcap,
        VOCAB=vocabulary, PADDED_VOCAB=padded_width(vocabulary), BLOCK=block, DLOGITS_SCALE=DLOGITS_SCALE,
        FAULT=BAD_LABEL.code, num_warps=num_warps,
    )  # fmt: skip


@triton.jit(do_not_specialize=["ignore_index"], do_not_specialize_on_alignment=["labels"])
def mask_inputs_kernel(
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


def mask_inputs(x: torch.Tensor, labels: torch.Tensor, ignore_index: int, dtype: torch.dtype) -> torch.Tensor:
    """`x` in `dtype`, with zeros in each ignored row."""
    count, width = x.shape
    out, (x, stride), block = new_output(x, x.shape, dtype), as_rows(x), clamp(next_power_of_two(width), 32, _BLOCK)
    launch(
        mask_inputs_kernel, count if width else 0, x, labels, out, stride, ignore_index,
        WIDTH=width, BLOCK=block, num_warps=clamp(block // 512, 1, 4),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count", "ignore_index"])
def reduce_losses_kernel(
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
    acc, counted = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in range(0, count, BLOCK):
        rows = start + tl.arange(0, BLOCK).to(tl.int64)
        acc += tl.load(losses + rows, mask=rows < count, other=0.0)
        counted += is_counted(tl.load(labels + rows, mask=rows < count, other=-1), ignore_index).to(tl.int32)
    divisor = tl.maximum(tl.sum(counted.to(tl.float32)), 1.0) if IS_MEAN else tl.full([], 1.0, tl.float32)
    tl.store(loss, tl.div_rn(tl.sum(acc), divisor))
    tl.store(factor, tl.div_rn(tl.full([], 1.0, tl.float32) * scale, divisor))


def reduce_losses(
    losses: torch.Tensor, labels: torch.Tensor, ignore_index: int, scale: float, *, is_mean: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The sum of the losses, and `scale`. For a mean, both are divided by the rows that count."""
    loss, factor = new_output(losses, ()), new_output(losses, ())
    launch(
        reduce_losses_kernel, 1, losses, labels.contiguous(), loss, factor, losses.numel(), ignore_index, scale,
        IS_MEAN=is_mean, BLOCK=2 * _BLOCK, num_warps=16,
    )  # fmt: skip
    return loss, factor


@triton.jit
def scale_gradient_kernel(
    gradient: tl.tensor, factor: tl.tensor, dloss: tl.tensor, out: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    scale = tl.load(factor) if dloss is None else tl.load(factor) * tl.load(dloss)
    store_float(out + index, load_float(gradient + index, index < count) * scale, index < count)


def scale_gradient(
    gradient: torch.Tensor, factor: torch.Tensor, dloss: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    """`gradient * factor * dloss`, rounded once to `dtype`."""
    # A bad label that the forward pass has met by now is raised here, before an optimizer can step on its NaN.
    raise_faults(gradient)
    out, count = new_output(gradient, gradient.shape, dtype), gradient.numel()
    launch(
        scale_gradient_kernel, ceil_div(count, _BLOCK), gradient.contiguous(), factor, dloss, out, count, BLOCK=_BLOCK
    )
    return out
