"""For each chunk of rows:  products = x Wᵀ;  losses and slopes from them;  dx = slopes W;  dW += slopesᵀ x

The products are cuBLAS's, with float32 results. A summed loss has one incoming gradient, a scalar, so its gradients are
made along with it and only scaled in the backward pass: three products, as with the whole matrix. Until then they stay
in float32, so adding chunks loses no digits, and a loss scale can still rescue what float16 would flush to zero.
Unreduced losses take a fourth product, because their backward pass needs the logits again.
"""

from typing import Any, NamedTuple

import torch

from tilewright.ops._common.operands import refuse_float64
from tilewright.ops.cross_entropy.contract import OP, is_counted
from tilewright.ops.cross_entropy.triton.passes import counted_rows, total
from tilewright.ops.cross_entropy.triton.softmax import SLOPE_GAIN, padded_width, softmax_rows
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import fault_flag
from tilewright.spec import ceil_div, clamp


class Plan(NamedTuple):
    rows: int


@launch_rule("triton.cross_entropy_chunks")
def plan(count: int, vocabulary: int) -> Plan:
    # Each chunk reads and writes all of dW, which takes as long as the product of a thousand rows. A small
    # vocabulary takes more rows at once, or the host could not launch as fast as the chunks run.
    most = max(clamp(2**29 // vocabulary, 128, 2048), 2**26 // padded_width(vocabulary))
    chunks = max(ceil_div(count, most), min(ceil_div(count * vocabulary, 2**22), 4), 1)
    return Plan(rows=128 * max(ceil_div(count, 128 * chunks), 1))


def forward(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    labels: torch.Tensor,
    dtype: torch.dtype,
    wanted: list[bool],
    ignore_index: int,
    softcap: float | None,
    logit_scale: float,
    reduction: str,
) -> list[torch.Tensor]:
    """The loss; a factor; and those gradients of x, weight and bias that are `wanted`, less that factor.

    The operands of the products are rounded to `dtype`.
    """
    refuse_float64(OP, x, weight, bias)
    losses, *gradients = _sweep(x, weight, bias, labels, None, dtype, wanted, ignore_index, softcap, logit_scale)
    if reduction == "none":
        return [losses, losses.new_full((), logit_scale / SLOPE_GAIN), *gradients]
    return [*total(losses, labels, ignore_index, logit_scale / SLOPE_GAIN, is_mean=reduction == "mean"), *gradients]


def backward(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    labels: torch.Tensor,
    dlosses: torch.Tensor,
    dtype: torch.dtype,
    wanted: list[bool],
    ignore_index: int,
    softcap: float | None,
    logit_scale: float,
) -> list[torch.Tensor]:
    """For unreduced losses: a factor, and the gradients less that factor, as from `forward`."""
    dlosses = torch.where(is_counted(labels, ignore_index), dlosses, 0.0).reshape(-1)
    largest = dlosses.abs().max().clamp(min=1e-30) if dlosses.numel() else dlosses.new_ones(())
    _, *gradients = _sweep(
        x, weight, bias, labels, dlosses / largest, dtype, wanted, ignore_index, softcap, logit_scale
    )
    return [largest * (logit_scale / SLOPE_GAIN), *gradients]


def _sweep(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    labels: torch.Tensor,
    row_weights: torch.Tensor | None,
    dtype: torch.dtype,
    wanted: list[bool],
    ignore_index: int,
    softcap: float | None,
    logit_scale: float,
) -> list[torch.Tensor]:
    fault, count, (vocabulary, width) = fault_flag(x), labels.numel(), weight.shape
    losses = new_output(x, labels.shape, torch.float32)
    shapes = x.shape, weight.shape, (vocabulary,)
    dx, dw, db = (
        new_output(x, shape, torch.float32) if wants else None for shape, wants in zip(shapes, wanted, strict=True)
    )
    results = [each for each in (losses, dx, dw, db) if each is not None]
    if count == 0:
        return [each.zero_() for each in results]

    rows = plan(count, vocabulary).rows
    padded = min(rows, count), padded_width(vocabulary)
    all_products = new_output(x, padded, torch.float32)
    all_slopes = new_output(x, padded, dtype) if any(wanted) and dtype != torch.float32 else all_products
    x, weight, labels = x.reshape(count, width), weight.to(dtype), labels.contiguous().view(-1)
    bias = None if bias is None else bias.contiguous()
    if db is not None:
        db.zero_()
    for start in range(0, count, rows):
        chunk = slice(start, start + rows)
        # In dW, a skipped row's slope of 0 would not stop a NaN in its input.
        inputs = x[chunk].to(dtype) if dw is None else counted_rows(x[chunk], labels[chunk], ignore_index, dtype)
        products, slopes = (each[: len(inputs), :vocabulary] for each in (all_products, all_slopes))
        _multiply(inputs, weight.T, products)
        softmax_rows(
            products, bias, labels[chunk], None if row_weights is None else row_weights[chunk],
            losses.view(-1)[chunk], slopes if any(wanted) else None, fault, ignore_index, softcap, logit_scale,
        )  # fmt: skip
        if dx is not None:
            _multiply(slopes, weight, dx.view(count, width)[chunk])
        if dw is not None:
            _multiply(slopes.T, inputs, dw, add=start > 0)
        if db is not None:
            db += slopes.sum(0, dtype=torch.float32)
    return results


def _multiply(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, *, add: bool = False) -> None:
    options: dict[str, Any] = {}
    # torch widens a product's result only on a GPU.
    if a.dtype != out.dtype and a.is_cuda and a.shape[1]:
        options["out_dtype"] = out.dtype
    else:
        a, b = a.to(out.dtype), b.to(out.dtype)
    if add:
        torch.addmm(out, a, b, out=out, **options)
    else:
        torch.mm(a, b, out=out, **options)
