"""What WebGPU and Vulkan launches share: how operands and shaders are described, and the grid of workgroups."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilewright.errors import UnsupportedError
from tilewright.runtime.shader.array import Array
from tilewright.spec import NUMPY_DTYPES, ceil_div

_DTYPE_NAMES = {dtype: name for name, dtype in NUMPY_DTYPES.items()}


class Operand(NamedTuple):
    """An array, and how a kernel accesses it. A bare array is accessed an element at a time.

    `lanes` is 1, 4 or 8, or on Vulkan also 2. Each access starts at a multiple of `lanes` within a row of `row`
    elements; where `row` is a multiple too, it is one wide load or store. With `raw`, values are bits. An `atomic`
    operand is a written int32 or float32 array of one lane, whose elements several threads may access at once.
    """

    array: Array | None
    lanes: int = 1
    row: int = 1
    raw: bool = False
    atomic: bool = False


Operands = Mapping[str, Operand | Array | None]
Params = Mapping[str, int | float | np.int32]


class Binding(NamedTuple):
    """What a shader is compiled against for one operand. Only WebGPU spreads an array over segments."""

    name: str
    dtype: str
    lanes: int
    aligned: bool
    raw: bool
    atomic: bool
    writable: bool
    segments: int
    segment_bytes: int


class Variant(NamedTuple):
    """Everything that changes a shader's text. `traits` is what the back end tells its shaders of the device."""

    path: Path
    bindings: tuple[Binding, ...]
    absent: tuple[str, ...]
    constants: tuple[tuple[str, object], ...]
    params: tuple[tuple[str, str], ...]
    traits: Any
    fault: int = 0

    def names(self) -> dict[str, object]:
        """What the shader's file sees: each constant, and each operand, which is None if it is absent."""
        return {**dict.fromkeys(self.absent), **{each.name: each for each in self.bindings}, **dict(self.constants)}


class Call:
    """A launch's arguments, sorted out. `scalars` are the params, after those that place a workgroup in the grid."""

    def __init__(self, groups: int, reads: Operands, writes: Operands, params: Params | None) -> None:
        self._operands = {
            name: operand if isinstance(operand, Operand) else Operand(operand)
            for name, operand in (*reads.items(), *writes.items())
        }
        self.arrays = {name: each.array for name, each in self._operands.items() if each.array is not None}
        self.absent = tuple(name for name in self._operands if name not in self.arrays)
        self.allocations = [array.allocation for array in self.arrays.values()]
        self.device = next(iter(self.arrays.values())).owner
        self.traits = self.device.traits()
        self.grid = grid = fold(groups, self.traits.grid_limit)
        self.scalars: dict[str, Any] = {"groups": groups, "grid_x": grid[0], "grid_y": grid[1], **(params or {})}

    def binding(self, name: str, writable: bool, segments: int = 1) -> Binding:
        array, (_, lanes, row, raw, atomic) = self.arrays[name], self._operands[name]
        aligned = lanes > 1 and row % lanes == 0 and array.offset % lanes == 0
        segment_bytes = array.allocation.segment_bytes if segments > 1 else 0
        return Binding(name, _DTYPE_NAMES[array.dtype], lanes, aligned, raw, atomic, writable, segments, segment_bytes)

    def scalar_types(self, unsigned: str, signed: str, real: str) -> tuple[tuple[str, str], ...]:
        """Each scalar's name, and its type in the shader's language: an int is unsigned, and a `np.int32` signed."""
        return tuple(
            (name, real if isinstance(value, float) else signed if isinstance(value, np.int32) else unsigned)
            for name, value in self.scalars.items()
        )


def launch_on(like: Array, shader: Path, groups: int, **arguments: Any) -> None:
    """For a kernel with one launch for both back ends: runs `shader` with the suffix .wgsl or .slang."""
    like.owner.launch(shader.with_suffix(like.owner.shader_suffix), groups, **arguments)


def fold(groups: int, limit: int) -> tuple[int, int, int]:
    """A grid of at least `groups` workgroups, with few to spare and no axis past `limit`."""
    planes = ceil_div(groups, limit * limit)
    lines = ceil_div(groups, limit * planes)
    if planes > limit:
        raise UnsupportedError(f"this launch needs {groups} workgroups, and the device's limit is {limit**3}")
    return ceil_div(groups, lines * planes), lines, planes
