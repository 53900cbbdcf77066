"""What the row ops accept."""

from tilewright.errors import UnsupportedError
from tilewright.ops._common.operands import (
    require_axes,
    require_floats,
    require_indices,
    require_same_dtype,
    require_shape,
)
from tilewright.ops._common.overlap import require_separate
from tilewright.runtime.faults import Fault
from tilewright.spec import FLOATS, INTEGERS, Tensor, dtype_of

GATHER_FAULT = Fault("gather_rows: an index is neither -1 nor a row of the table")
ADD_FAULT = Fault("scatter_add_rows: an index, or its entry in row_map, is neither -1 nor in range")
COPY_FAULT = Fault("scatter_copy_rows: an index is neither -1 nor a row of dst")


def check_gather(table: Tensor, idx: Tensor) -> None:
    _require_movable("gather_rows", "table", table)
    require_axes("gather_rows", "rows, width", table=table)
    require_indices("gather_rows", idx=idx)


def check_add(src: Tensor, idx: Tensor, dst: Tensor, row_map: Tensor | None) -> None:
    require_floats("scatter_add_rows", src=src, dst=dst)
    _check_scatter("scatter_add_rows", src, idx, dst)
    if row_map is not None:
        require_indices("scatter_add_rows", row_map=row_map)
        require_axes("scatter_add_rows", "entries", row_map=row_map)


def check_copy(src: Tensor, idx: Tensor, dst: Tensor) -> None:
    require_same_dtype("scatter_copy_rows", src=src, dst=dst)
    _require_movable("scatter_copy_rows", "src", src)
    _check_scatter("scatter_copy_rows", src, idx, dst)


def require_own_memory(op: str, dst: Tensor, **inputs: Tensor | None) -> None:
    require_separate(op, {"dst": dst}, inputs)


def require_countable(indices: int) -> None:
    """For kernels, which store a source row's position in 32 bits."""
    if indices >= 2**31:
        raise UnsupportedError(f"a scatter takes at most {2**31 - 1:,} indices in one call, got {indices:,}")


def _check_scatter(op: str, src: Tensor, idx: Tensor, dst: Tensor) -> None:
    require_indices(op, idx=idx)
    require_axes(op, "rows, width", dst=dst)
    require_axes(op, "..., width", src=src)
    if src.shape[-1] != dst.shape[1]:
        raise ValueError(f"{op}: src has width {src.shape[-1]}, but dst has width {dst.shape[1]}")
    require_shape(op, (*idx.shape, dst.shape[1]), src=src)


def _require_movable(op: str, name: str, x: Tensor) -> None:
    if dtype_of(x) not in FLOATS + INTEGERS:
        raise TypeError(f"{op}: {name} must be one of {', '.join(FLOATS + INTEGERS)}, got {dtype_of(x)}")
