"""A matmul with a norm as its prologue, and a bias, activation, gate and residual as its epilogue."""

from tilewright.ops._common.dispatch import kernels
from tilewright.ops._common.fast_path import fast_path
from tilewright.ops._common.operands import common_backend
from tilewright.ops.linear import contract
from tilewright.ops.norm.contract import Norm, norm_weight
from tilewright.quant.weight import stored
from tilewright.spec import Tensor

__all__ = ["linear"]


@fast_path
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
    """Applies, in order: `norm`, `weight` of shape (out, in), `bias`, `activation`, `scale` and `residual`.

    With `gated`, the weight stacks gate over up, and the result is `activation(gate) * up`, half as wide.
    The result has `out_dtype`, or else x's dtype.
    """
    backend = common_backend(
        "linear", x, stored(weight), optional=(bias, residual, norm_weight("linear", "norm", norm))
    )
    x, weight, dtype = contract.check(x, weight, bias, norm, activation, gated, scale, residual, out_dtype)
    module = kernels("linear", backend)
    return module.multiply(x, weight, bias, norm, activation, bool(gated), float(scale), residual, dtype)
