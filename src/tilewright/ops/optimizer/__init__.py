"""A row-sparse table's gradient and its update. `tw.nn` and `tw.optim` are the public face, so it exports no op."""

from types import ModuleType

from tilewright.ops.optimizer import reference
from tilewright.runtime.registry import backend_of
from tilewright.spec import Tensor

__all__: list[str] = []


def kernels_for(x: Tensor) -> ModuleType:
    """The module whose `gradient_entries`, `squared_norm` and `update` serve the torch tensor `x`."""
    if backend_of(x) == "triton":
        import tilewright.ops.optimizer.triton_kernels as kernels

        return kernels
    return reference
