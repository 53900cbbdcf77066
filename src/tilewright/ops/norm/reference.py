"""RMSNorm in plain array code, for NumPy and torch. Under autograd it is also the oracle for the gradients."""

from tilewright.ops._common.array_api import cast, namespace, widened
from tilewright.ops.norm import contract
from tilewright.spec import Tensor, dtype_of

__all__ = ["rms_norm"]


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    residual: Tensor | None = None,
    post_residual: Tensor | None = None,
    scale: float = 1.0,
    return_sum: bool = False,
) -> Tensor:
    options = contract.check(x, weight, residual, post_residual, eps, weight_offset, scale, return_sum)
    outputs = normalize(x, weight, residual, post_residual, *options)
    return tuple(outputs) if return_sum else outputs[0]


def normalize(
    x: Tensor,
    weight: Tensor | None,
    residual: Tensor | None,
    post_residual: Tensor | None,
    eps: float,
    weight_offset: float,
    scale: float,
    return_sum: bool,
) -> list[Tensor]:
    y_dtype, z_dtype = dtype_of(x), dtype_of(x if residual is None else residual)
    x, weight, residual, post_residual = widened(x, weight, residual, post_residual)
    z = x + (0.0 if residual is None else residual)
    y = normalized(z, weight, eps, weight_offset)
    y = scale * (y if post_residual is None else y + post_residual)
    return [cast(y, y_dtype), cast(z, z_dtype)] if return_sum else [cast(y, y_dtype)]


def normalized(z: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> Tensor:
    """The norm alone, on widened operands, for the ops that fuse one."""
    xp = namespace(z)
    z_hat = z / xp.sqrt(xp.sum(z * z, axis=-1, keepdims=True) / max(z.shape[-1], 1) + eps)
    return z_hat if weight is None else z_hat * (weight_offset + weight)
