"""Launches the gate's shader."""

from pathlib import Path

from tilewright.runtime.outputs import new_output
from tilewright.runtime.shader.array import Array
from tilewright.runtime.webgpu.launch import Operand, launch
from tilewright.spec import ceil_div

_SHADER = Path(__file__).with_name("gated.wgsl")
_THREADS = 256


def apply_gate(gate: Array, up: Array, activation: str | None) -> Array:
    y, count = new_output(gate, gate.shape), gate.size
    launch(
        _SHADER,
        ceil_div(count, 4 * _THREADS),
        reads={"gate": Operand(gate, 4, count), "up": Operand(up, 4, count)},
        writes={"y": Operand(y, 4, count)},
        constants={"THREADS": _THREADS, "ACTIVATION": activation},
        params={"count": count},
    )
    return y
