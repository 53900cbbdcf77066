"""Copying, adding, scaling and reordering whole arrays."""

from tilewright.ops._common.dispatch import kernels
from tilewright.ops._common.fast_path import fast_path
from tilewright.ops._common.operands import common_backend
from tilewright.ops.elementwise import contract
from tilewright.spec import Tensor

__all__ = ["add", "copy", "scaled", "take_columns"]


@fast_path
def copy(src: Tensor, dst: Tensor) -> Tensor:
    """Write `src` into `dst`, rounding if their float dtypes differ, and return `dst`."""
    backend = common_backend("copy", src, dst)
    contract.check_copy(src, dst)
    return kernels("elementwise", backend).copy(src, dst)


@fast_path
def add(a: Tensor, b: Tensor) -> Tensor:
    """`a + b` in a's dtype. They have one shape, or b's is the end of a's."""
    backend = common_backend("add", a, b)
    contract.check_add(a, b)
    return kernels("elementwise", backend).add(a, b)


@fast_path
def scaled(x: Tensor, factor: float) -> Tensor:
    """`x * factor` in x's dtype. The factor is not rounded to that dtype first."""
    backend = common_backend("scaled", x)
    contract.check_scaled(x, factor)
    return kernels("elementwise", backend).scaled(x, float(factor))


@fast_path
def take_columns(x: Tensor, order: Tensor) -> Tensor:
    """`x[..., order]`, where `order` is a permutation. That is not checked, so only the models use this."""
    backend = common_backend("take_columns", x, order)
    contract.check_take_columns(x, order)
    return kernels("elementwise", backend).take_columns(x, order)
