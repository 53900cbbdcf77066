"""A matrix product with a norm as its prologue, and a bias, activation, gate and residual as its epilogue."""

from types import ModuleType

from tilewright.ops import quantized
from tilewright.ops.linear import contract, reference
from tilewright.ops.norm.contract import Norm, norm_weight
from tilewright.ops.operands import common_backend
from tilewright.ops.quantized.weight import is_packed, stored
from tilewright.ops.quick import quick
from tilewright.spec import Tensor

__all__ = ["linear"]


@quick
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
    kernels = quantized.kernels(backend) if is_packed(backend, weight) else _kernels(backend)
    return kernels.multiply(x, weight, bias, norm, activation, bool(gated), float(scale), residual, dtype)


def _kernels(backend: str) -> ModuleType:
    if backend == "triton":
        import tilewright.ops.linear.autograd as autograd

        return autograd
    if backend == "webgpu":
        import tilewright.ops.linear.webgpu as webgpu

        return webgpu
    if backend == "vulkan":
        import tilewright.ops.linear.vulkan as vulkan

        return vulkan
    return reference
