"""Copying, adding and scaling whole arrays."""

from types import ModuleType

from tilewright.ops.elementwise import contract, reference
from tilewright.ops.operands import common_backend
from tilewright.ops.quick import quick
from tilewright.spec import Tensor

__all__ = ["add", "copy", "scaled"]


@quick
def copy(src: Tensor, dst: Tensor) -> Tensor:
    """Write `src` into `dst`, rounding if their float dtypes differ, and return `dst`."""
    backend = common_backend("copy", src, dst)
    contract.check_copy(src, dst)
    return _kernels(backend).copy(src, dst)


@quick
def add(a: Tensor, b: Tensor) -> Tensor:
    """`a + b` in a's dtype. They have one shape, or b's is the end of a's."""
    backend = common_backend("add", a, b)
    contract.check_add(a, b)
    return _kernels(backend).add(a, b)


@quick
def scaled(x: Tensor, factor: float) -> Tensor:
    """`x * factor` in x's dtype. The factor is not rounded to that dtype first."""
    backend = common_backend("scaled", x)
    contract.check_scaled(x, factor)
    return _kernels(backend).scaled(x, float(factor))


def _kernels(backend: str) -> ModuleType:
    if backend in ("webgpu", "vulkan"):
        import tilewright.ops.elementwise.shaders as shaders

        return shaders
    # With nothing to fuse, torch's own kernels are the right ones on CUDA too.
    return reference
