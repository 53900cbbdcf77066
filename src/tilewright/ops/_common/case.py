"""The vocabulary of each family's `cases.py`: inputs described once, for every back end.

`tilewright check` and the tests run every `Case` in a family's CASES; `tilewright bench` times each `Workload` in
its WORKLOADS.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from tilewright.quant.weight import Quantized
from tilewright.spec import NUMPY_DTYPES, Shape

KERNEL_FLOATS = ("float32", "float16", "bfloat16")
EVERY_BACKEND = ("cpu", "triton", "webgpu", "vulkan")

# How a torch or NumPy input lies in memory. A tw.Array is contiguous, so there only "shifted" differs.
#   shifted: starts at an odd element     padded: rows are slices of wider rows     strided: every other element
#   transposed: all axes reversed         swapped: axes 1 and 2 exchanged           expanded: stride 0 on axis 0
Layout = Literal["contiguous", "shifted", "padded", "strided", "transposed", "swapped", "expanded"]

_DISTINCT_VALUES = 4_194_301  # a prime, so that no row of a large array repeats its neighbour


@dataclass(frozen=True)
class Data:
    """An array argument. `draw` makes its values, in any dtype."""

    shape: Shape
    dtype: str
    draw: Callable[[np.random.Generator], np.ndarray]
    layout: Layout = "contiguous"
    differentiable: bool = True

    def values(self, rng: np.random.Generator) -> np.ndarray:
        return np.asarray(self.draw(rng)).astype(NUMPY_DTYPES[self.dtype], copy=False).reshape(self.shape)

    def edited(self, edit: Callable[[np.ndarray], object]) -> "Data":
        """The same, after `edit` has changed the values in place."""

        def draw(rng: np.random.Generator) -> np.ndarray:
            values = self.values(rng).copy()
            edit(values)
            return values

        return replace(self, draw=draw)

    def with_value(self, where: Any, value: float) -> "Data":
        return self.edited(lambda values: values.__setitem__(where, value))


def normal(shape: Shape, dtype: str = "float32", scale: float = 1.0, layout: Layout = "contiguous") -> Data:
    def draw(rng: np.random.Generator) -> np.ndarray:
        distinct = scale * rng.standard_normal(min(math.prod(shape), _DISTINCT_VALUES), np.float32)
        return np.resize(distinct.astype(NUMPY_DTYPES[dtype]), shape)

    return Data(shape, dtype, draw, layout)


def integers(shape: Shape, low: int, high: int, dtype: str = "int32", layout: Layout = "contiguous") -> Data:
    """Uniform in `low <= value < high`."""
    return Data(shape, dtype, lambda rng: rng.integers(low, high, shape), layout)


def given(values: Any, dtype: str = "int32", layout: Layout = "contiguous") -> Data:
    return Data(np.shape(values), dtype, lambda _: np.asarray(values), layout)


@dataclass(frozen=True)
class Case:
    """One call of the public function `op`, to be compared with the reference in float64."""

    op: str
    name: str
    arguments: Mapping[str, Any]
    # Launch settings, as "<back end>.<rule>.<field>". Each back end takes its own.
    force: Mapping[str, object] = field(default_factory=dict)
    # Also compare gradients, on torch.
    gradients: bool = False
    # The dtype whose rounding limits the results, where a kernel may round something coarser than its output.
    precision: str | None = None
    # Also compile the Triton kernels for each supported GPU, in the tests.
    compiled: bool = False
    # An index is out of range: expect IndexError, NaN in each float result, and no memory touched outside the arrays.
    faults: bool = False
    # Zeros are the right results, and what the case is for. Any other case that zeros would pass is refused.
    all_zeros: bool = False
    # A property test drew the inputs, which may be degenerate, so the case is not refused for that.
    drawn: bool = False
    # The back ends that have the op.
    backends: tuple[str, ...] = ("cpu", "triton", "webgpu")
    # Those on which the tests run it only with a GPU.
    slow: tuple[str, ...] = ()
    # How the labels start of results that are summed in any order, and so may differ between two runs.
    unordered: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.op}[{self.name}]"


@dataclass(frozen=True)
class Workload:
    """One timed call. A baseline takes the same arguments, as CUDA tensors, and returns the function to time."""

    op: str
    name: str
    arguments: Mapping[str, Any]
    moved_bytes: int = 0
    flops: int = 0
    baselines: Mapping[str, Callable[..., Callable[[], Any]]] = field(default_factory=dict)
    backward: bool = False
    # Time each call by the wall clock, host work included.
    wall_clock: bool = False
    # What to call in place of the op itself, where a workload is several ops.
    call: Callable[..., Any] | None = None


def map_data(convert: Callable[[Data], Any], value: Any) -> Any:
    """`value` with every `Data` in it converted. Looks inside mappings, lists, tuples and quantised weights."""
    if isinstance(value, Data):
        return convert(value)
    if isinstance(value, Mapping):
        return {name: map_data(convert, item) for name, item in value.items()}
    if isinstance(value, Quantized):
        return replace(value, parts=map_data(convert, value.parts))
    if isinstance(value, list | tuple):
        items = [map_data(convert, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value
