"""What the row ops accept."""

from tilewright.ops.operands import require_axes, require_indices
from tilewright.runtime.faults import Fault
from tilewright.spec import FLOATS, INTEGERS, Tensor, dtype_of

GATHER_FAULT = Fault("gather_rows: an index is neither -1 nor a row of the table")


def check_gather(table: Tensor, idx: Tensor) -> None:
    if dtype_of(table) not in FLOATS + INTEGERS:
        raise TypeError(f"gather_rows: table must be one of {', '.join(FLOATS + INTEGERS)}, got {dtype_of(table)}")
    require_axes("gather_rows", "rows, width", table=table)
    require_indices("gather_rows", idx=idx)
