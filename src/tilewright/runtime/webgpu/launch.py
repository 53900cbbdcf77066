"""Launches a shader on arrays: works out its variant, its bindings and its grid."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.errors import UnsupportedError
from tilewright.runtime.array import Array
from tilewright.runtime.faults import Fault
from tilewright.runtime.launching import DTYPE_NAMES, Operand, Operands, fold
from tilewright.runtime.webgpu.shader import Binding, Variant
from tilewright.spec import ceil_div, format_bytes

__all__ = ["Operand", "Operands", "launch"]


def launch(
    shader: Path,
    groups: int,
    *,
    reads: Operands,
    writes: Operands,
    constants: Mapping[str, object],
    params: Mapping[str, int | float | np.int32] | None = None,
    fault: Fault | None = None,
) -> None:
    """Queue `groups` workgroups of `constants["THREADS"]` threads.

    Constants are compiled in. Params are not: an int is a u32, a float an f32 and a `np.int32` an i32.
    """
    if groups == 0:
        return
    given = {
        name: operand if isinstance(operand, Operand) else Operand(operand)
        for name, operand in (*reads.items(), *writes.items())
    }
    arrays = {name: operand.array for name, operand in given.items() if operand.array is not None}
    device = next(iter(arrays.values())).owner
    traits = device.traits()
    # wgpu refuses a buffer that one dispatch binds both read-only and writable.
    written = [array.allocation for name, array in arrays.items() if name in writes]
    grid = fold(groups, traits.grid_limit)
    values: dict[str, Any] = {"groups": groups, "grid_x": grid[0], "grid_y": grid[1], **(params or {})}
    bindings, buffers = [], []
    for name, array in arrays.items():
        _, lanes, row, raw, atomic = given[name]
        spanned, values[f"{name}_base"] = _segments(array)
        aligned = lanes > 1 and row % lanes == 0 and array.offset % lanes == 0
        segment_bytes = array.allocation.segment_bytes if len(spanned) > 1 else 0
        dtype, writable = DTYPE_NAMES[array.dtype], array.allocation in written
        bindings.append(Binding(name, dtype, lanes, aligned, raw, atomic, writable, len(spanned), segment_bytes))
        buffers += spanned
    buffers += [device.fault_flag] if fault else []
    if len(buffers) > traits.binding_count:
        raise UnsupportedError(
            f"these arrays need {len(buffers)} bindings of {format_bytes(traits.binding_bytes)}, "
            f"and {device.info.name} allows {traits.binding_count} in one launch"
        )
    variant = Variant(
        shader,
        tuple(bindings),
        tuple(name for name in given if name not in arrays),
        tuple(constants.items()),
        tuple((name, _wgsl_type(value)) for name, value in values.items()),
        traits.subgroups,
        traits.float_atomics,
        fault.code if fault else 0,
    )
    device.dispatch(variant, buffers, list(values.values()), grid, [array.allocation for array in arrays.values()])


def _segments(array: Array) -> tuple[list[Any], int]:
    """The buffers that hold an array, and the index of its first element in the first of them."""
    per_segment = array.allocation.segment_bytes // array.dtype.itemsize
    first, base = divmod(array.offset, per_segment)
    return array.allocation.buffers[first : first + max(ceil_div(base + array.size, per_segment), 1)], base


def _wgsl_type(value: object) -> str:
    return "f32" if isinstance(value, float) else "i32" if isinstance(value, np.int32) else "u32"
