"""Launches a Slang shader on arrays. A shader reaches them by their addresses, so there is nothing to bind."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.runtime.launching import DTYPE_NAMES, Operand, Operands, fold
from tilewright.runtime.vulkan.shader import Binding, Variant

__all__ = ["Operand", "Operands", "launch"]


def launch(
    shader: Path,
    groups: int,
    *,
    reads: Operands,
    writes: Operands,
    constants: Mapping[str, object],
    params: Mapping[str, int | float | np.int32] | None = None,
) -> None:
    """Queue `groups` workgroups of `constants["THREADS"]` threads. They see all that earlier launches wrote.

    Constants are compiled in. Params are not: an int is a uint, a float a float and a `np.int32` an int.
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
    grid = fold(groups, traits.grid_limit)
    bindings, addresses = [], {}
    for name, array in arrays.items():
        _, lanes, row, raw, atomic = given[name]
        aligned = lanes > 1 and row % lanes == 0 and array.offset % lanes == 0
        bindings.append(Binding(name, DTYPE_NAMES[array.dtype], lanes, aligned, raw, atomic, name in writes))
        addresses[f"{name}_address"] = array.allocation.buffers[0].device_address + array.offset * array.dtype.itemsize
    # Addresses come first, so that no field needs padding.
    addresses["lanes_flag"] = device.lanes_flag.device_address
    scalars: dict[str, Any] = {"groups": groups, "grid_x": grid[0], "grid_y": grid[1], **(params or {})}
    variant = Variant(
        shader,
        tuple(bindings),
        tuple(name for name in given if name not in arrays),
        tuple(constants.items()),
        (*((name, "uint64_t") for name in addresses), *((name, _slang_type(value)) for name, value in scalars.items())),
        traits,
    )
    device.dispatch(variant, [*addresses.values(), *scalars.values()], grid, [x.allocation for x in arrays.values()])


def _slang_type(value: object) -> str:
    return "float" if isinstance(value, float) else "int" if isinstance(value, np.int32) else "uint"
