"""Turns points into features: hash and dense grids, waves, spherical harmonics, and any of them side by side."""

from tilewright.ops._common.dispatch import kernels
from tilewright.ops._common.fast_path import fast_path
from tilewright.ops._common.operands import common_backend
from tilewright.ops.encoding import contract
from tilewright.ops.encoding.parts import Encoding
from tilewright.ops.encoding.tracing import as_constants
from tilewright.spec import Tensor

__all__ = ["encode", "encode_backward"]


@fast_path
def encode(x: Tensor, table: Tensor | None, encoding: Encoding, *, out_dtype: object = None) -> Tensor:
    """The features of each point of x, of shape (..., in). `table` holds the grids' tables, one after another.

    The result has `out_dtype`, or else the table's dtype, or else x's. Autocast changes nothing, as it would move
    the points. A point with a NaN gets NaN from each grid that reads it, and adds nothing to that grid's gradient.
    """
    backend = common_backend("encode", x, optional=(table,))
    encoding = as_constants(encoding)
    dtype = contract.check_forward(x, table, encoding, out_dtype)
    return kernels("encoding", backend).forward(x, table, encoding, dtype)


def encode_backward(
    x: Tensor,
    table: Tensor | None,
    grad_out: Tensor,
    encoding: Encoding,
    *,
    dst: Tensor | None = None,
    input_gradient: bool = True,
) -> Tensor | None:
    """The gradient of x, or None without `input_gradient`. That of the table is added into any `dst`, in float32."""
    backend = common_backend("encode_backward", x, grad_out, optional=(table, dst))
    encoding = as_constants(encoding)
    contract.check_backward(x, table, grad_out, encoding, dst)
    return kernels("encoding", backend).backward(x, table, grad_out, encoding, dst, bool(input_gradient))
