"""Launches the layer for a few tokens: two matrix-vector shaders, which read only the chosen experts, and no sort."""

from pathlib import Path
from typing import NamedTuple

from tilewright.ops.moe.contract import BAD_EXPERT
from tilewright.quant.shaders.webgpu import Weight, bind
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.shader.array import Array
from tilewright.runtime.webgpu.launch import Operand, launch
from tilewright.spec import ceil_div, clamp, next_power_of_two

_GATE_UP, _DOWN = (Path(__file__).with_name(f"few_{name}.wgsl") for name in ("gate_up", "down"))
# A processor gains nothing from more threads than its vectors have lanes, and pays for each barrier.
_PROCESSOR_THREADS = 8


class GateUpPlan(NamedTuple):
    threads: int
    unroll: int


class DownPlan(NamedTuple):
    threads: int


def _threads(depth: int, is_packed: bool, is_gpu: bool, most: int) -> int:
    """Enough for each to take two chunks of a row. A chunk is 8 dense weights, or 32 packed ones."""
    return clamp(next_power_of_two(depth) // (64 if is_packed else 16), 32, most) if is_gpu else _PROCESSOR_THREADS


@launch_rule("webgpu.moe_few_gate_up")
def gate_up_plan(hidden: int, is_packed: bool, is_gpu: bool) -> GateUpPlan:
    return GateUpPlan(_threads(hidden, is_packed, is_gpu, 128), unroll=2 if is_gpu else 1)


@launch_rule("webgpu.moe_few_down")
def down_plan(depth: int, is_packed: bool, is_gpu: bool) -> DownPlan:
    return DownPlan(_threads(depth, is_packed, is_gpu, 256))


def mix(
    x: Array,
    gate_up: Weight,
    down: Weight,
    experts: Array,
    weights: Array,
    residual: Array | None,
    activation: str | None,
    scale: float,
) -> Array:
    (num_experts, hidden, inner), top_k, is_gpu = down.shape, experts.shape[-1], x.owner.traits().is_gpu
    sizes = {"EXPERTS": num_experts, "HIDDEN": hidden, "INNER": inner, "TOP_K": top_k}
    gated = new_output(x, (experts.size, inner))
    matrix, parts = bind("gate_up", gate_up, 8)
    threads, unroll = gate_up_plan(hidden, bool(parts), is_gpu)
    launch(
        _GATE_UP,
        experts.size * ceil_div(inner, 4),
        reads={"x": Operand(x, 8, hidden), **matrix, "experts": experts},
        writes={"gated": Operand(gated, 4, inner)},
        constants={"THREADS": threads, "UNROLL": unroll, "ACTIVATION": activation, "PARTS": parts, **sizes},
        fault=BAD_EXPERT,
    )
    out = new_output(x if residual is None else residual, x.shape)
    matrix, parts = bind("down", down, 8)
    inputs = {"gated": Operand(gated, 8, inner), **matrix}
    launch(
        _DOWN,
        experts.size // top_k * ceil_div(hidden, 4),
        reads={"experts": experts, "weights": weights, "residual": Operand(residual, 4, hidden), **inputs},
        writes={"out": Operand(out, 4, hidden)},
        constants={"THREADS": down_plan(top_k * inner, bool(parts), is_gpu).threads, "PARTS": parts, **sizes},
        params={"scale": scale},
    )
    return out
