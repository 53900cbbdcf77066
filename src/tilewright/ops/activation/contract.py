"""What `gated` accepts, and the names of the activations."""

from tilewright.ops._common.operands import require_axes, require_floats, require_shape
from tilewright.spec import Tensor

ACTIVATIONS = (
    None, "relu", "leaky_relu", "sigmoid", "tanh", "exp", "sine", "softplus", "silu", "gelu", "gelu_tanh", "quick_gelu",
    "softplus10", "squareplus10", "relu2",
)  # fmt: skip


def require_activation(op: str, activation: object) -> None:
    if activation not in ACTIVATIONS:
        raise ValueError(f"{op}: unknown activation {activation!r}; choose from {', '.join(map(str, ACTIVATIONS))}")


def check(gate: Tensor, up: Tensor, activation: str | None) -> None:
    require_floats("gated", gate=gate, up=up)
    require_axes("gated", "..., width", gate=gate)
    require_shape("gated", gate.shape, up=up)
    require_activation("gated", activation)
