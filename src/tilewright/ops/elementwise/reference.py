"""`copy`, `add`, `scaled` and `take_columns` in plain array code."""

from tilewright.ops._common.array_api import cast, widened
from tilewright.ops._common.operands import is_compiling
from tilewright.ops._common.overlap import overlaps
from tilewright.ops.elementwise import contract
from tilewright.spec import Tensor, dtype_of

__all__ = ["add", "copy", "scaled", "take_columns"]


def copy(src: Tensor, dst: Tensor) -> Tensor:
    contract.check_copy(src, dst)
    if not hasattr(dst, "copy_"):
        dst[...] = cast(src, dtype_of(dst))
        return dst
    # NumPy copes with views that overlap. torch refuses contiguous ones, and would race on the rest.
    return dst.copy_(src.clone() if is_compiling(src) or overlaps(src, dst) else src)


def add(a: Tensor, b: Tensor) -> Tensor:
    contract.check_add(a, b)
    dtype = dtype_of(a)
    if dtype != dtype_of(b) and a.dtype.itemsize == b.dtype.itemsize == 2:
        a, b = cast(a, "float32"), cast(b, "float32")
    return cast(a + b, dtype)


def scaled(x: Tensor, factor: float) -> Tensor:
    contract.check_scaled(x, factor)
    # torch widens inside its kernel, which saves two launches.
    return cast((x if hasattr(x, "is_cuda") else widened(x)[0]) * float(factor), dtype_of(x))


def take_columns(x: Tensor, order: Tensor) -> Tensor:
    contract.check_take_columns(x, order)
    return x.index_select(-1, order) if hasattr(x, "is_cuda") else x.take(order, axis=-1)
