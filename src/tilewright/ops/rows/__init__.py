"""Moving the rows of a table by index."""

from tilewright.ops._common.dispatch import kernels
from tilewright.ops._common.fast_path import fast_path
from tilewright.ops._common.operands import common_backend
from tilewright.ops.rows import contract
from tilewright.quant.weight import stored
from tilewright.spec import Tensor

__all__ = ["gather_rows", "scatter_add_rows", "scatter_copy_rows"]


@fast_path
def gather_rows(table: Tensor, idx: Tensor) -> Tensor:
    """`table[idx]`, bit for bit: `table` is `(rows, width)`, and the result is `(*idx.shape, width)`.

    Index -1 gives zeros. Any other index out of range raises IndexError: at once in the reference, and from a
    later call after a kernel, which fills that row with NaN, or with the lowest value of an integer dtype.
    On Triton there is no derivative, and backward raises.
    """
    backend = common_backend("gather_rows", stored(table), idx)
    contract.check_gather(table, idx)
    return kernels("rows", backend).gather(table, idx)


@fast_path
def scatter_add_rows(
    src: Tensor, idx: Tensor, dst: Tensor, row_map: Tensor | None = None, *, atomic: bool = False
) -> Tensor:
    """`dst[idx[i]] += src[i]`, or `dst[row_map[idx[i]]] += src[i]`, in place. Returns `dst`.

    `dst` is `(rows, width)` and `src` is `(*idx.shape, width)`, each of any float dtype. A row and all that is added
    to it are summed in float32, in a fixed order, and rounded once. `atomic=True` allows unordered additions in dst's
    dtype instead, which round at every step and are not repeatable.

    A -1 in `idx` or `row_map` skips the row. Any other value out of range skips it too, and raises IndexError.
    `dst` may share no memory with an input. On Triton there is no derivative.
    """
    backend = common_backend("scatter_add_rows", src, idx, dst, optional=(row_map,))
    contract.check_add(src, idx, dst, row_map)
    kernels("rows", backend).scatter_add(src, idx, dst, row_map, bool(atomic))
    return dst


@fast_path
def scatter_copy_rows(src: Tensor, idx: Tensor, dst: Tensor, *, unique: bool = False) -> Tensor:
    """`dst[idx[i]] = src[i]`, bit for bit and in place. Returns `dst`.

    Among duplicates the last source row wins, whole. `unique=True` promises that there are none, and is not checked:
    a row that is named twice then gets unspecified values, though no other row is affected.
    Shapes, -1, bad indices and shared memory are as in `scatter_add_rows`. On Triton there is no derivative.
    """
    backend = common_backend("scatter_copy_rows", src, idx, dst)
    contract.check_copy(src, idx, dst)
    kernels("rows", backend).scatter_copy(src, idx, dst, bool(unique))
    return dst
