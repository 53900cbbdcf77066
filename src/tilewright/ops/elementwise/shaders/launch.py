"""Launches the shaders of `copy`, `add` and `scaled`, on WebGPU and on Vulkan, and `take_columns` on WebGPU."""

from pathlib import Path

from tilewright.ops._common.overlap import overlaps
from tilewright.runtime.outputs import new_output
from tilewright.runtime.shader.array import Array
from tilewright.runtime.shader.launch import Operand, launch_on
from tilewright.spec import ceil_div

_ADD = Path(__file__).with_name("add")
_SCALE = Path(__file__).with_name("scale")
_TAKE_COLUMNS = Path(__file__).with_name("take_columns")
_THREADS = 256


def copy(src: Array, dst: Array) -> Array:
    dst.owner.convert(src.astype(src.dtype) if overlaps(src, dst) else src, dst)
    return dst


def add(a: Array, b: Array) -> Array:
    total = new_output(a, a.shape)
    period = max(b.size, 1)
    chunks = ceil_div(period, 4)
    launch_on(
        a,
        _ADD,
        ceil_div(a.size // period * chunks, _THREADS),
        reads={"a": Operand(a, 4, period), "b": Operand(b, 4, period)},
        writes={"total": Operand(total, 4, period)},
        constants={"THREADS": _THREADS},
        params={"period": period, "chunks": chunks, "repeats": a.size // period},
    )
    return total


def scaled(x: Array, factor: float) -> Array:
    y = new_output(x, x.shape)
    launch_on(
        x,
        _SCALE,
        ceil_div(x.size, 4 * _THREADS),
        reads={"x": Operand(x, 4, x.size)},
        writes={"y": Operand(y, 4, x.size)},
        constants={"THREADS": _THREADS},
        params={"count": x.size, "factor": factor},
    )
    return y


def take_columns(x: Array, order: Array) -> Array:
    y, width = new_output(x, x.shape), max(order.size, 1)
    rows, chunks = x.size // width, ceil_div(width, 4)
    launch_on(
        x,
        _TAKE_COLUMNS,
        ceil_div(rows * chunks, _THREADS),
        reads={"x": x, "order": order},
        writes={"y": Operand(y, 4, width)},
        constants={"THREADS": _THREADS},
        params={"rows": rows, "width": width, "chunks": chunks},
    )
    return y
