"""The activations as vector code, and the gate on the CPU."""

import math

from tilewright.runtime.cpu.arrays import as_rows
from tilewright.runtime.cpu.kernel import kernel
from tilewright.runtime.cpu.maths import exp, libm, sigmoid, tanh
from tilewright.runtime.cpu.recording import empty
from tilewright.runtime.cpu.simd import Value, View, intrinsic, simd, vectors, where
from tilewright.spec import Tensor, dtype_of


@simd
def activate(x: Value, activation: str | None) -> Value:
    """`x` is float32."""
    match activation:
        case "relu":
            return where(x <= 0, 0, x)
        case "relu2":
            return activate(x, "relu") * activate(x, "relu")
        case "leaky_relu":
            return where(x <= 0, 0.01 * x, x)
        case "sigmoid":
            return sigmoid(x)
        case "tanh":
            return tanh(x)
        case "exp":
            return exp(x)
        case "sine":
            return libm("sinf", x)
        case "softplus":
            return activate(x, "relu") + libm("log1pf", exp(-abs(x)))
        case "silu":
            return x / (1 + exp(-x))
        case "gelu":
            return 0.5 * x * libm("erfcf", x * -math.sqrt(0.5))
        case "gelu_tanh":
            return x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
        case "quick_gelu":
            return x * sigmoid(1.702 * x)
        case "softplus10":
            return activate(10 * x, "softplus") / 10
        case "squareplus10":
            return 0.5 * (x + intrinsic("sqrt", x * x + 0.04))
    return x


@simd
def _gate_row(gate: View, up: View, out: View, activation: str | None) -> None:
    for at, count in vectors(out.shape[0]):
        out.store(at, activate(gate.load(at, count), activation) * up.load(at, count), count)


@kernel
def _gate(first: int, last: int, scratch: View, gate: View, up: View, out: View, activation: str | None) -> None:
    for row in range(first, last):
        _gate_row(gate[row], up[row], out[row], activation)


def apply_gate(gate: Tensor, up: Tensor, activation: str | None) -> Tensor:
    rows, out = as_rows(gate), empty(gate.shape, dtype_of(gate))
    _gate(len(rows), rows, as_rows(up), as_rows(out), activation, cost=4 * gate.shape[-1])
    return out
