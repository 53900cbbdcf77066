"""The activations and the gate in plain array code."""

import math

import numpy as np

from tilewright.ops.activation import contract
from tilewright.ops.plain import cast, namespace, widened
from tilewright.spec import Tensor, dtype_of

__all__ = ["gated"]


def gated(gate: Tensor, up: Tensor, *, activation: str | None = "silu") -> Tensor:
    contract.check(gate, up, activation)
    return apply_gate(gate, up, activation)


def apply_gate(gate: Tensor, up: Tensor, activation: str | None) -> Tensor:
    wide_gate, wide_up = widened(gate, up)
    return cast(activate(wide_gate, activation) * wide_up, dtype_of(gate))


def activate(x: Tensor, activation: str | None) -> Tensor:
    """`x` is widened already."""
    xp = namespace(x)
    match activation:
        case "relu":
            return xp.where(x <= 0, xp.zeros_like(x), x)
        case "leaky_relu":
            return xp.where(x <= 0, 0.01 * x, x)
        case "sigmoid":
            return sigmoid(x)
        case "tanh":
            return xp.tanh(x)
        case "exp":
            return xp.exp(x)
        case "sine":
            return xp.sin(x)
        case "softplus":
            return xp.logaddexp(x, xp.zeros_like(x))
        case "silu":
            return x * sigmoid(x)
        case "gelu":
            return 0.5 * x * (1 + _erf(x * math.sqrt(0.5)))
        case "gelu_tanh":
            return 0.5 * x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
        case "quick_gelu":
            return x * sigmoid(1.702 * x)
    return x


def sigmoid(x: Tensor) -> Tensor:
    if hasattr(x, "sigmoid"):
        return x.sigmoid()
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-x))


def _erf(x: Tensor) -> Tensor:
    return x.erf() if hasattr(x, "erf") else np.vectorize(math.erf, otypes=[x.dtype])(x)
