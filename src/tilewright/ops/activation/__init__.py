"""The gate of SwiGLU and its kin. The activation functions here also serve the ops that fuse one in an epilogue."""

from tilewright.ops._common.dispatch import kernels
from tilewright.ops._common.fast_path import fast_path
from tilewright.ops._common.operands import common_backend
from tilewright.ops.activation import contract
from tilewright.spec import Tensor

__all__ = ["gated"]


@fast_path
def gated(gate: Tensor, up: Tensor, *, activation: str | None = "silu") -> Tensor:
    """`activation(gate) * up`, in gate's dtype."""
    backend = common_backend("gated", gate, up)
    contract.check(gate, up, activation)
    return kernels("activation", backend).apply_gate(gate, up, activation)
