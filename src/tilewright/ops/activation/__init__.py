"""The gate of a feed-forward layer. The activation functions here also serve the ops that fuse one."""

from types import ModuleType

from tilewright.ops.activation import contract, reference
from tilewright.ops.operands import common_backend
from tilewright.ops.quick import quick
from tilewright.spec import Tensor

__all__ = ["gated"]


@quick
def gated(gate: Tensor, up: Tensor, *, activation: str | None = "silu") -> Tensor:
    """`activation(gate) * up`, in gate's dtype."""
    backend = common_backend("gated", gate, up)
    contract.check(gate, up, activation)
    return _kernels(backend).apply_gate(gate, up, activation)


def _kernels(backend: str) -> ModuleType:
    if backend == "triton":
        import tilewright.ops.activation.autograd as autograd

        return autograd
    if backend == "webgpu":
        import tilewright.ops.activation.webgpu as webgpu

        return webgpu
    return reference
