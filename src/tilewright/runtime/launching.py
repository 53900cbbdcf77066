"""What WebGPU and Vulkan launches share: how operands are described, and how workgroups are laid on a grid."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.errors import UnsupportedError
from tilewright.runtime.array import Array
from tilewright.spec import NUMPY_DTYPES, ceil_div

DTYPE_NAMES = {dtype: name for name, dtype in NUMPY_DTYPES.items()}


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
