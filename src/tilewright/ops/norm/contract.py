"""What `rms_norm` accepts, and the `Norm` that other ops fuse."""

from typing import NamedTuple

from tilewright.ops._common.operands import require_axes, require_floats, require_number, require_shape
from tilewright.spec import Tensor


class Norm(NamedTuple):
    """An RMSNorm for another op to apply: `x / sqrt(mean(x²) + eps) * (weight_offset + weight)`."""

    weight: Tensor | None
    eps: float = 1e-6
    weight_offset: float = 0.0


def norm_weight(op: str, name: str, norm: Norm | None) -> Tensor | None:
    """The array in an optional `Norm` argument, for `common_backend`."""
    if norm is not None and not isinstance(norm, Norm):
        raise TypeError(f"{op}: {name} must be a tw.Norm, got {type(norm).__name__}")
    return None if norm is None else norm.weight


def check_fused(op: str, name: str, norm: Norm | None, width: int) -> None:
    weight = {f"{name}.weight": norm_weight(op, name, norm)}
    if norm is not None:
        require_floats(op, **weight)
        require_shape(op, (width,), **weight)
        require_number(op, f"{name}.eps", norm.eps, least=0.0)
        require_number(op, f"{name}.weight_offset", norm.weight_offset)


def check(
    x: Tensor,
    weight: Tensor | None,
    residual: Tensor | None,
    post_residual: Tensor | None,
    eps: float,
    weight_offset: float,
    scale: float,
    return_sum: bool,
) -> tuple[float, float, float, bool]:
    """Returns the options as the plain types that back ends take."""
    require_floats("rms_norm", x=x, weight=weight, residual=residual, post_residual=post_residual)
    require_axes("rms_norm", "..., width", x=x)
    shape = x.shape
    require_shape("rms_norm", (shape[-1],), weight=weight)
    require_shape("rms_norm", shape, residual=residual, post_residual=post_residual)
    require_number("rms_norm", "eps", eps, least=0.0)
    require_number("rms_norm", "weight_offset", weight_offset)
    require_number("rms_norm", "scale", scale)
    return float(eps), float(weight_offset), float(scale), bool(return_sum)
