"""For each chunk of rows:  logits = x Wᵀ;  losses and dlogits from them;  dx = dlogits W;  dW += dlogitsᵀ x

The GEMMs are cuBLAS's, with float32 outputs. A reduced loss has a scalar incoming gradient, so its gradients are made
in the forward pass and only scaled in the backward pass: three GEMMs, as with the whole matrix of logits. Until then
they stay in float32, so adding chunks loses no digits, and a loss scale can still rescue what float16 would flush to
zero. Unreduced losses take a fourth GEMM, because their backward pass recomputes the logits.
In bfloat16 on Hopper, `softmax_gemm` takes the place of the first GEMM and of the pass over its logits.
"""

from typing import NamedTuple

import torch

from tilewright.ops._common.operands import refuse_float64
from tilewright.ops._common.packed_matmul import gemm, multiply_back_into, multiply_into
from tilewright.ops.cross_entropy.contract import OP, is_counted
from tilewright.ops.cross_entropy.triton import softmax_gemm
from tilewright.ops.cross_entropy.triton.kernels import (
    DLOGITS_SCALE,
    cross_entropy_rows,
    mask_inputs,
    padded_width,
    reduce_losses,
)
from tilewright.quant.triton.dequantize import parts_of
from tilewright.quant.weight import Quantized
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import fault_flag
from tilewright.spec import Tensor, ceil_div, clamp, dtype_of


class Config(NamedTuple):
    rows: int


@launch_rule("triton.cross_entropy_chunks")
def config(
    count: int, vocabulary: int, is_packed: bool = False, is_frozen: bool = False, is_fused: bool = False
) -> Config:
    # Each chunk reads and writes all of dW, which takes as long as the GEMM of a thousand rows. A small
    # vocabulary takes more rows at once, or the host could not launch as fast as the chunks run.
    max_rows = max(clamp(2**29 // vocabulary, 128, 2048), 2**26 // padded_width(vocabulary))
    chunks = max(ceil_div(count, max_rows), min(ceil_div(count * vocabulary, 2**22), 4), 1)
    if is_fused:
        # A row then takes a third of the memory.
        chunks = ceil_div(chunks, 2)
    if is_packed:
        # Each chunk decodes the weight twice, which takes as long as the GEMMs of a few hundred rows.
        chunks = min(chunks, ceil_div(count, min(max_rows, 1024)))
    elif is_frozen:
        # With no dW, a chunk needs only enough rows to hide the reading of the weight.
        chunks = max(chunks, ceil_div(count, max(3 * 2**24 // vocabulary, 384)))
    return Config(rows=128 * max(ceil_div(count, 128 * chunks), 1))


def forward(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    labels: torch.Tensor,
    dtype: torch.dtype,
    needs_grad: list[bool],
    ignore_index: int,
    softcap: float | None,
    logit_scale: float,
    reduction: str,
    format: str,
) -> list[torch.Tensor]:
    """The loss; a factor; and the gradients of x, weight and bias that `needs_grad` asks for, over that factor.

    The operands of the GEMMs are rounded to `dtype`. With a `format`, `weight` is a packed weight's words.
    """
    refuse_float64(OP, x, weight, bias)
    losses, *gradients = _run_chunks(
        x, _whole(weight, format, x), bias, labels, None, dtype, needs_grad, ignore_index, softcap, logit_scale
    )
    if reduction == "none":
        return [losses, losses.new_full((), logit_scale / DLOGITS_SCALE), *gradients]
    return [
        *reduce_losses(losses, labels, ignore_index, logit_scale / DLOGITS_SCALE, is_mean=reduction == "mean"),
        *gradients,
    ]


def backward(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    labels: torch.Tensor,
    dlosses: torch.Tensor,
    dtype: torch.dtype,
    needs_grad: list[bool],
    ignore_index: int,
    softcap: float | None,
    logit_scale: float,
    format: str,
) -> list[torch.Tensor]:
    """For unreduced losses: a factor, and the gradients over that factor, as from `forward`."""
    dlosses = torch.where(is_counted(labels, ignore_index), dlosses, 0.0).reshape(-1)
    largest = dlosses.abs().max().clamp(min=1e-30) if dlosses.numel() else dlosses.new_ones(())
    whole = _whole(weight, format, x)
    _, *gradients = _run_chunks(
        x, whole, bias, labels, dlosses / largest, dtype, needs_grad, ignore_index, softcap, logit_scale
    )
    return [largest * (logit_scale / DLOGITS_SCALE), *gradients]


def _whole(weight: torch.Tensor, format: str, x: torch.Tensor) -> Tensor:
    return Quantized(tuple(parts_of([weight], format)), (len(weight), x.shape[-1]), dtype_of(x)) if format else weight


def _run_chunks(
    x: torch.Tensor,
    weight: Tensor,
    bias: torch.Tensor | None,
    labels: torch.Tensor,
    row_weights: torch.Tensor | None,
    dtype: torch.dtype,
    needs_grad: list[bool],
    ignore_index: int,
    softcap: float | None,
    logit_scale: float,
) -> list[torch.Tensor]:
    fault, count, (vocabulary, width) = fault_flag(x), labels.numel(), weight.shape
    losses = new_output(x, labels.shape, torch.float32)
    shapes = x.shape, weight.shape, (vocabulary,)
    dx, dw, db = (
        new_output(x, shape, torch.float32) if needed else None
        for shape, needed in zip(shapes, needs_grad, strict=True)
    )
    results = [each for each in (losses, dx, dw, db) if each is not None]
    if count == 0:
        return [each.zero_() for each in results]

    is_packed = isinstance(weight, Quantized)
    x, weight, labels = x.reshape(count, width), weight if is_packed else weight.to(dtype), labels.contiguous().view(-1)
    bias = None if bias is None else bias.contiguous()
    is_fused = bias is None and softcap is None and softmax_gemm.suits(count, weight, dtype)
    rows = config(count, vocabulary, is_packed, dx is not None and dw is None, is_fused).rows
    padded = min(rows, count), padded_width(vocabulary)
    logits = None if is_fused else new_output(x, padded, torch.float32)
    buffer = None if not any(needs_grad) else logits if dtype == torch.float32 else new_output(x, padded, dtype)
    if db is not None:
        db.zero_()
    for start in range(0, count, rows):
        chunk = slice(start, start + rows)
        # In dW, an ignored row's dlogits of 0 would not stop a NaN in its input.
        is_masked = is_fused or dw is not None
        inputs = mask_inputs(x[chunk], labels[chunk], ignore_index, dtype) if is_masked else x[chunk].to(dtype)
        dlogits = None if buffer is None else buffer[: len(inputs), :vocabulary]
        arrays = labels[chunk], None if row_weights is None else row_weights[chunk], losses.view(-1)[chunk], dlogits
        factors = None
        if logits is None:
            factors = softmax_gemm.softmax_rows(inputs, weight, *arrays, fault, ignore_index, logit_scale)
        else:
            multiply_into(logits[: len(inputs), :vocabulary], inputs, weight)
            cross_entropy_rows(
                logits[: len(inputs), :vocabulary], bias, *arrays, fault, ignore_index, softcap, logit_scale
            )
        if dlogits is None:
            continue
        if dx is not None:
            multiply_back_into(dx.view(count, width)[chunk], dlogits, weight)
            if factors is not None:
                dx.view(count, width)[chunk].mul_(factors[:, None])
        if dw is not None:
            gemm(dlogits.T, inputs if factors is None else inputs.mul_(factors[:, None]), dw, add=start > 0)
        if db is not None:
            db += dlogits.sum(0, dtype=torch.float32)
    return results
