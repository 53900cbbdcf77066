"""`linear` on torch: our own kernels for up to 64 rows, and otherwise torch's matmul between our norm and our gate."""

import math
from typing import Any

import torch

from tilewright.ops._common.array_api import full_precision
from tilewright.ops._common.operands import refuse_float64
from tilewright.ops.activation.triton.binding import apply_gate
from tilewright.ops.linear.contract import result_shape
from tilewright.ops.linear.triton import few_rows as triton_few_rows
from tilewright.ops.linear.triton import matvec as triton_matvec
from tilewright.ops.norm.contract import Norm
from tilewright.ops.norm.triton.binding import normalize
from tilewright.runtime.triton.binding import bind, needs_gradient

# The mat-vec reads the weight once per row, from cache after the first. Past this, matrix units win.
_MATVEC_ROWS = 2
# Up to here a product is short, and bound by its weight, so fusing and chaining it counts for more than its tiles.
_FEW_ROWS = 64
# Triton widens and pipelines its loads only where rows start at multiples of 16. Otherwise a deep product is torch's.
_UNALIGNED_DEPTH = 512


def _fake_product(x: torch.Tensor, weight: torch.Tensor, *rest: Any) -> torch.Tensor:
    *_, gated, _scale, out_dtype = rest
    return x.new_empty(result_shape(x, weight, gated), dtype=out_dtype)


_matvec = bind("matvec", triton_matvec.forward, fake=_fake_product)
_few_rows = bind("few_rows", triton_few_rows.forward, fake=_fake_product)


def multiply(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    norm: Norm | None,
    activation: str | None,
    gated: bool,
    scale: float,
    residual: torch.Tensor | None,
    out_dtype: str,
) -> torch.Tensor:
    gain, eps, offset = (None, 0.0, 0.0) if norm is None else (norm.weight, float(norm.eps), float(norm.weight_offset))
    refuse_float64("linear", x, weight, bias, gain, residual)
    dtype = getattr(torch, out_dtype)
    rows = math.prod(x.shape[:-1])
    is_streamable = weight.numel() > 0 and weight.stride(1) == 1 and not needs_gradient(x, weight, bias, gain, residual)
    if is_streamable and 0 < rows <= _MATVEC_ROWS:
        norm_eps = None if norm is None else eps
        return _matvec(x, weight, bias, gain, residual, norm_eps, offset, activation, gated, scale, dtype)

    if norm is not None:
        x = normalize(x, gain, None, None, eps, offset, 1.0, False)[0]
    if is_streamable and 0 < rows <= _FEW_ROWS and _suits_few_rows(x, weight):
        return _few_rows(x, weight, bias, residual, activation, gated, scale, dtype)
    is_activated = gated or activation is not None
    if (
        residual is not None
        and bias is None
        and not is_activated
        and x.dtype == weight.dtype == residual.dtype == dtype
    ):
        return _product_onto(residual, x, weight, scale)
    # bfloat16 has float32's range, so a product may be stored in it on its way to a gate, which halves the traffic.
    is_last_rounding = residual is None and scale == 1 and (not is_activated or dtype == torch.bfloat16)
    y = _product(x, weight, bias, dtype if is_last_rounding else torch.float32)
    if gated:
        y = apply_gate(*y.tensor_split(2, dim=-1), activation)
    elif activation is not None:
        y = apply_gate(y, y.new_ones(y.shape[-1]).expand(y.shape), activation)
    if residual is not None:
        return torch.add(residual, y, alpha=scale).to(dtype)
    return (y if scale == 1 else y * scale).to(dtype)


def _suits_few_rows(x: torch.Tensor, weight: torch.Tensor) -> bool:
    is_aligned = weight.shape[1] % 16 == weight.stride(0) % 16 == 0
    return x.dtype == weight.dtype != torch.float32 and (is_aligned or weight.shape[1] <= _UNALIGNED_DEPTH)


def _product_onto(residual: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, scale: float) -> torch.Tensor:
    """`residual + scale * x @ weight.T`, rounded once."""
    rows = math.prod(x.shape[:-1])
    with full_precision(x):
        y = torch.addmm(residual.reshape(rows, len(weight)), x.reshape(rows, x.shape[-1]), weight.T, alpha=scale)
    return y.reshape(residual.shape)


def _product(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, out_dtype: torch.dtype) -> torch.Tensor:
    """`x @ weight.T + bias`, in float32 unless both operands and the result share a narrower dtype."""
    with full_precision(x):
        if x.dtype == weight.dtype == out_dtype and (bias is None or bias.dtype == x.dtype):
            return torch.nn.functional.linear(x, weight, bias)
        if x.dtype != weight.dtype or x.dtype == torch.float32 or not x.is_cuda:
            y = torch.nn.functional.linear(x.float(), weight.float())
        else:
            rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
            # A trace cannot follow a Function, which changes the gradient mode.
            product = _WideProduct.apply if needs_gradient(x, weight) else _wide_product
            y = product(rows, weight).reshape(*x.shape[:-1], weight.shape[0])
        return y if bias is None else y + bias


def _wide_product(rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.mm(rows, weight.T, out_dtype=torch.float32)


class _WideProduct(torch.autograd.Function):
    """16-bit operands with a float32 result, which torch's matmul offers with no derivative."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(rows, weight)
        return _wide_product(rows, weight)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        dy = grads[0].to(rows.dtype)
        return dy @ weight if ctx.needs_input_grad[0] else None, dy.T @ rows if ctx.needs_input_grad[1] else None
