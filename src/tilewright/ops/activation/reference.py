"""The activations and the gate in plain array code."""

import math

import numpy as np

from tilewright.ops._common.array_api import cast, namespace, widened
from tilewright.ops.activation import contract
from tilewright.spec import Tensor, dtype_of

__all__ = ["gated"]


def gated(gate: Tensor, up: Tensor, *, activation: str | None = "silu") -> Tensor:
    contract.check(gate, up, activation)
    return apply_gate(gate, up, activation)


def apply_gate(gate: Tensor, up: Tensor, activation: str | None) -> Tensor:
    wide_gate, wide_up = widened(gate, up)
    return cast(activate(wide_gate, activation) * wide_up, dtype_of(gate))


def apply_stacked_gate(both: Tensor, activation: str | None) -> Tensor:
    half = both.shape[-1] // 2
    return apply_gate(both[..., :half], both[..., half:], activation)


def activate(x: Tensor, activation: str | None) -> Tensor:
    """`x` is widened already."""
    xp = namespace(x)
    match activation:
        case "relu":
            return xp.where(x <= 0, xp.zeros_like(x), x)
        case "relu2":
            return activate(x, "relu") ** 2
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
        case "softplus10":
            return activate(10 * x, "softplus") / 10
        case "squareplus10":
            return 0.5 * (x + xp.sqrt(x * x + 0.04))
    return x


def slope(x: Tensor, activation: str | None) -> Tensor:
    """The derivative of `activate`."""
    xp = namespace(x)
    match activation:
        case "relu" | "leaky_relu":
            return xp.where(x <= 0, xp.full_like(x, 0 if activation == "relu" else 0.01), xp.ones_like(x))
        case "relu2":
            return 2 * activate(x, "relu")
        case "sigmoid":
            return sigmoid(x) * sigmoid(-x)
        case "tanh":
            return 4 * slope(2 * x, "sigmoid")
        case "exp":
            return xp.exp(x)
        case "sine":
            return xp.cos(x)
        case "softplus" | "softplus10":
            return sigmoid(x if activation == "softplus" else 10 * x)
        case "silu" | "quick_gelu":
            inner = x if activation == "silu" else 1.702 * x
            return sigmoid(inner) * (1 + inner * sigmoid(-inner))
        case "gelu":
            return 0.5 * (1 + _erf(x * math.sqrt(0.5))) + x * xp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
        case "gelu_tanh":
            gain = 2 * math.sqrt(2 / math.pi)
            inner = gain * (x + 0.044715 * x * x * x)
            return sigmoid(inner) * (1 + x * gain * (1 + 3 * 0.044715 * x * x) * sigmoid(-inner))
        case "squareplus10":
            return 0.5 * (1 + x / xp.sqrt(x * x + 0.04))
    return xp.ones_like(x)


def sigmoid(x: Tensor) -> Tensor:
    if hasattr(x, "sigmoid"):
        return x.sigmoid()
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-x))


def _erf(x: Tensor) -> Tensor:
    return x.erf() if hasattr(x, "erf") else np.vectorize(math.erf, otypes=[x.dtype])(x)
