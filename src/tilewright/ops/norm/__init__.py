"""RMSNorm, fused with a residual before it, after it, or both.

Every op family has this shape. Read it in this order:

    contract.py     what the op accepts, checked once for all back ends
    reference.py    the maths: the specification
    triton/         the kernels, each with its config and launcher, and their binding to torch
    shaders/        the WGSL kernel and its launcher
    cpu.py          the CPU kernel and its launcher
    testing/        the cases that every back end must pass, and what `tilewright bench` times

Each back end has a `normalize` with the same arguments, and `kernels` picks the module.
"""

from tilewright.ops._common.dispatch import kernels
from tilewright.ops._common.fast_path import fast_path
from tilewright.ops._common.operands import common_backend
from tilewright.ops.norm import contract
from tilewright.spec import Tensor

__all__ = ["rms_norm"]


@fast_path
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
    """`z = x + residual`, then `y = scale * (z / sqrt(mean(z²) + eps) * (weight_offset + weight) + post_residual)`.

    Without `weight` the gain is 1. Returns `y` in x's dtype, or with `return_sum`, `(y, z)` with `z` in residual's.
    """
    backend = common_backend("rms_norm", x, optional=(weight, residual, post_residual))
    options = contract.check(x, weight, residual, post_residual, eps, weight_offset, scale, return_sum)
    outputs = kernels("norm", backend).normalize(x, weight, residual, post_residual, *options)
    return (outputs[0], outputs[1]) if return_sum else outputs[0]
