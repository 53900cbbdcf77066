"""Matmuls of torch tensors with a weight that may be packed. It is decoded a slab at a time, in each pass."""

import math
from typing import Any

import torch

from tilewright.ops._common.array_api import full_precision
from tilewright.quant.slabs import slabs
from tilewright.quant.weight import Quantized
from tilewright.spec import Tensor, dtype_of


def multiply_into(out: torch.Tensor, x: torch.Tensor, weight: Tensor, *, add: bool = False) -> None:
    """`out = x @ weight.T`, on matrices. `out` may be wider than x."""
    for rows, slab in slabs(weight, dtype_of(x)):
        gemm(x, slab.T, _columns(out, rows), add=add)


def multiply_back_into(out: torch.Tensor, dy: torch.Tensor, weight: Tensor, *, add: bool = False) -> None:
    """`out = dy @ weight`, likewise."""
    for rows, slab in slabs(weight, dtype_of(dy)):
        gemm(_columns(dy, rows), slab, out, add=add or rows.start > 0)


def _columns(x: torch.Tensor, span: slice) -> torch.Tensor:
    return x if span.stop - span.start == x.shape[1] else x[:, span]


def gemm(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, *, add: bool = False) -> None:
    options: dict[str, Any] = {}
    # torch widens a GEMM's output only on a GPU.
    if a.dtype != out.dtype and a.is_cuda and a.shape[1]:
        options["out_dtype"] = out.dtype
    elif a.dtype != out.dtype or b.dtype != out.dtype:
        a, b = a.to(out.dtype), b.to(out.dtype)
    if add:
        torch.addmm(out, a, b, out=out, **options)
    else:
        torch.mm(a, b, out=out, **options)


class _Matmul(torch.autograd.Function):
    """Linear in x, so its derivative is itself with the weight turned, and it saves nothing."""

    @staticmethod
    def forward(x: torch.Tensor, weight: Quantized, dtype: torch.dtype, is_turned: bool) -> torch.Tensor:
        # Slabs along K are summed in float32.
        n, k = weight.shape
        width, summed = (k, torch.promote_types(dtype, torch.float32)) if is_turned else (n, dtype)
        y = x.new_empty((len(x), width), dtype=summed)
        with full_precision(x):
            (multiply_back_into if is_turned else multiply_into)(y, x, weight)
        # Compiled by torch 2.11, a Function gives zero gradients if it returns a tensor that it wrote in place.
        return y.to(dtype, copy=torch.compiler.is_compiling())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        x, ctx.weight, _, ctx.is_turned = inputs
        ctx.dtype = x.dtype

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _Matmul.apply(grads[0].to(ctx.dtype), ctx.weight, ctx.dtype, not ctx.is_turned), None, None, None


def packed_matmul(x: torch.Tensor, weight: Quantized, dtype: torch.dtype) -> torch.Tensor:
    """`x @ weight.T` in `dtype`, with a derivative for x."""
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return _Matmul.apply(rows, weight, dtype, False).reshape(*x.shape[:-1], weight.shape[0])
