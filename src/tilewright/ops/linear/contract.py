"""What `linear` accepts."""

from tilewright.ops._common.operands import (
    autocast,
    require_axes,
    require_floats,
    require_number,
    require_shape,
    result_dtype,
)
from tilewright.ops.activation.contract import require_activation
from tilewright.ops.norm.contract import Norm, check_fused
from tilewright.spec import Shape, Tensor


def check(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: Norm | None,
    activation: str | None,
    gated: bool,
    scale: float,
    residual: Tensor | None,
    out_dtype: object,
) -> tuple[Tensor, Tensor, str]:
    """Returns x and the weight as autocast leaves them, and the name of the result's dtype."""
    require_floats("linear", x=x, weight=weight, bias=bias, residual=residual)
    require_axes("linear", "..., in", x=x)
    require_axes("linear", "out, in", weight=weight)
    if weight.shape[1] != x.shape[-1]:
        raise ValueError(
            f"linear: x has width {x.shape[-1]}, but the weight's shape (out, in) is {tuple(weight.shape)}"
        )
    if gated and weight.shape[0] % 2:
        raise ValueError(f"linear: a gated weight stacks gate over up, so its {weight.shape[0]} rows must be even")
    require_shape("linear", (weight.shape[0],), bias=bias)
    require_shape("linear", result_shape(x, weight, gated), residual=residual)
    check_fused("linear", "norm", norm, x.shape[-1])
    require_activation("linear", activation)
    require_number("linear", "scale", scale)

    cast_x, cast_weight = autocast(x, weight)
    # Autocast narrows matmuls, and leaves a float32 residual stream as it is.
    return cast_x, cast_weight, result_dtype("linear", out_dtype, cast_x if residual is None else x)


def result_shape(x: Tensor, weight: Tensor, gated: bool) -> Shape:
    return (*x.shape[:-1], weight.shape[0] // 2 if gated else weight.shape[0])
