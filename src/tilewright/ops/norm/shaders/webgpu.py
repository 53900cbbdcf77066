"""Launches `rms_norm.wgsl`, with a workgroup for each row."""

from pathlib import Path
from typing import NamedTuple

from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.shader.array import Array
from tilewright.runtime.webgpu.launch import Operand, launch
from tilewright.spec import ceil_div, clamp, next_power_of_two

_SHADER = Path(__file__).with_name("rms_norm.wgsl")


class Config(NamedTuple):
    threads: int
    register_chunks: int  # the most chunks of eight elements that a thread holds in registers


@launch_rule("webgpu.norm")
def config(width: int) -> Config:
    return Config(threads=clamp(next_power_of_two(ceil_div(width, 16)), 32, 256), register_chunks=4)


def normalize(
    x: Array,
    weight: Array | None,
    residual: Array | None,
    post_residual: Array | None,
    eps: float,
    weight_offset: float,
    scale: float,
    return_sum: bool,
) -> list[Array]:
    width = x.shape[-1]
    y = new_output(x, x.shape)
    z = new_output(x if residual is None else residual, x.shape) if return_sum else None
    threads, register_chunks = config(width)
    chunks = ceil_div(width, 8 * threads)
    inputs = {"x": x, "weight": weight, "residual": residual, "post_residual": post_residual}
    launch(
        _SHADER,
        x.size // max(width, 1),
        reads={name: Operand(array, 8, width) for name, array in inputs.items()},
        writes={"y": Operand(y, 8, width), "z_out": Operand(z, 8, width)},
        constants={"THREADS": threads, "WIDTH": width, "REGISTER_CHUNKS": chunks if chunks <= register_chunks else 0},
        params={"eps": eps, "weight_offset": weight_offset, "scale": scale},
    )
    return [y] if z is None else [y, z]
