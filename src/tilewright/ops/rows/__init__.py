"""Moving the rows of a table by index."""

from types import ModuleType

from tilewright.ops.operands import common_backend
from tilewright.ops.quick import quick
from tilewright.ops.rows import contract, reference
from tilewright.spec import Tensor

__all__ = ["gather_rows"]


@quick
def gather_rows(table: Tensor, idx: Tensor) -> Tensor:
    """`table[idx]`, bit for bit: `table` is `(rows, width)`, and the result is `(*idx.shape, width)`.

    Index -1 gives zeros. Any other index out of range raises IndexError: at once in the reference, and from a
    later call after a kernel, which gives zeros for that row. On Triton there is no derivative, and backward raises.
    """
    backend = common_backend("gather_rows", table, idx)
    contract.check_gather(table, idx)
    return _kernels(backend).gather(table, idx)


def _kernels(backend: str) -> ModuleType:
    if backend == "triton":
        import tilewright.ops.rows.autograd as autograd

        return autograd
    if backend == "webgpu":
        import tilewright.ops.rows.webgpu as webgpu

        return webgpu
    return reference
