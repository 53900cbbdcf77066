"""`linear` in plain array code."""

import math

from tilewright.ops._common.array_api import cast, decoded, full_precision, namespace, widened
from tilewright.ops.activation.reference import activate
from tilewright.ops.linear import contract
from tilewright.ops.norm.contract import Norm
from tilewright.ops.norm.reference import normalized
from tilewright.quant.weight import Quantized, stored
from tilewright.spec import Tensor, dtype_of

__all__ = ["linear"]

_WIDENED_AT_ONCE = 1 << 17


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    norm: Norm | None = None,
    activation: str | None = None,
    gated: bool = False,
    scale: float = 1.0,
    residual: Tensor | None = None,
    out_dtype: object = None,
) -> Tensor:
    x, weight, dtype = contract.check(x, weight, bias, norm, activation, gated, scale, residual, out_dtype)
    return multiply(x, weight, bias, norm, activation, bool(gated), float(scale), residual, dtype)


def multiply(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: Norm | None,
    activation: str | None,
    gated: bool,
    scale: float,
    residual: Tensor | None,
    out_dtype: str,
) -> Tensor:
    weight = decoded(weight, x)
    x, _, bias, gain, residual = widened(x, stored(weight)[:0], bias, None if norm is None else norm.weight, residual)
    if norm is not None:
        x = normalized(x, gain, norm.eps, norm.weight_offset)
    return finish(matmul(x, weight), bias, activation, gated, scale, residual, out_dtype)


def finish(
    y: Tensor,
    bias: Tensor | None,
    activation: str | None,
    gated: bool,
    scale: float,
    residual: Tensor | None,
    out_dtype: str,
) -> Tensor:
    """All that follows the matmul, on widened operands."""
    if bias is not None:
        y = y + bias
    half = y.shape[-1] // 2
    y = activate(y[..., :half], activation) * y[..., half:] if gated else activate(y, activation)
    y = y if scale == 1 else y * scale
    return cast(y if residual is None else y + residual, out_dtype)


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` for a widened x. A narrower weight is widened a block at a time, which stays in cache."""
    if isinstance(weight, Quantized):
        from tilewright.ops._common.packed_matmul import packed_matmul

        return packed_matmul(x, weight, x.dtype)
    xp, dtype = namespace(x), dtype_of(x)
    outputs, k = weight.shape
    rows = xp.reshape(x, (math.prod(x.shape[:-1]), k))
    with full_precision(x):
        if weight.dtype == x.dtype or outputs == 0:
            y = rows @ cast(weight, dtype).T
        else:
            step = max(_WIDENED_AT_ONCE // max(k, 1), 4 * rows.shape[0], 1)
            y = xp.concat([rows @ cast(weight[at : at + step], dtype).T for at in range(0, outputs, step)], axis=1)
    return xp.reshape(y, (*x.shape[:-1], outputs))
