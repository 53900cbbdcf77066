"""What a table's ops accept, and the constants that every back end must share.

A gradient is a list of entries: a row number and a row of values. An entry whose values are all -0.0 is *blank*: it
fills the place of a skipped id, and touches no row. So the list's length does not depend on the ids.
"""

import functools
import math
from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias

from tilewright.ops._common.operands import require_axes, require_floats, require_indices, require_shape
from tilewright.runtime.faults import Fault
from tilewright.spec import Tensor

Method = Literal["SparseAdamW", "RowwiseAdam", "RowwiseAdagrad"]
# Each array has no axes, or the table's first, or both of its. The one that holds the table answers for that.
State: TypeAlias = Mapping[str, Tensor]
STATE_NAMES: dict[Method, tuple[str, ...]] = {
    "SparseAdamW": ("step", "exp_avg", "exp_avg_sq"),
    "RowwiseAdam": ("step", "exp_avg_sq", "last_step", "last_log_decay", "log_decay", "log_decay_rest"),
    "RowwiseAdagrad": ("step", "sum"),
}

# The hash behind stochastic rounding. A resumed run depends on it, so it is part of the stored format.
FIRST_MULTIPLIER, SECOND_MULTIPLIER, COLUMN_STEP = 0x85EBCA6B, 0xC2B2AE35, 0x9E3779B9
WORD = 2**32 - 1

SMALLEST_NORMAL_FLOAT16 = 2.0**-14
# RowwiseAdam sums the logarithms of `1 - lr * weight_decay`, which must therefore stay positive.
LEAST_DECAY = 2.0**-24


class Update(NamedTuple):
    """One step's settings for one table."""

    method: Method
    lr: float | Tensor
    eps: float
    beta1: float = 0.0
    beta2: float = 0.0
    weight_decay: float = 0.0
    noise_key: int = 0
    first_row: int = 0


ROW_FAULT = Fault("a sparse gradient names a row that its table does not have")
BAG_FAULT = Fault(
    "a bag has an id that is out of range and is not -1, or its offsets do not rise from 0 to the ids' end"
)


def check_entries(op: str, ids: Tensor, values: Tensor) -> None:
    require_indices(op, ids=ids)
    require_floats(op, values=values)
    if values.ndim != 2 or ids.shape != values.shape[:1]:
        found = f"{tuple(ids.shape)} and {tuple(values.shape)}"
        raise ValueError(f"{op}: ids and their values must have shapes (count,) and (count, width), got {found}")


def check_gradients(ids: Tensor, gradients: Tensor, bags: Tensor | None, scales: Tensor | None) -> None:
    if bags is None:
        check_entries("table_entries", ids, gradients)
    else:
        require_indices("table_entries", ids=ids, bags=bags)
        require_floats("table_entries", gradients=gradients)
        require_axes("table_entries", "bags, width", gradients=gradients)
        require_axes("table_entries", "count", ids=ids)
    require_shape("table_entries", ids.shape, bags=bags, scales=scales)


def check_bags(table: Tensor, ids: Tensor, bounds: Tensor, scales: Tensor | None) -> None:
    require_floats("table_bags", table=table)
    require_indices("table_bags", ids=ids, bounds=bounds)
    require_axes("table_bags", "rows, width", table=table)
    require_axes("table_bags", "count", ids=ids, bounds=bounds)
    require_shape("table_bags", ids.shape, scales=scales)
    if bounds.shape[0] < 1 + bool(ids.shape[0]):
        raise ValueError(f"table_bags: {bounds.shape[0]} bounds cannot hold {ids.shape[0]} ids")


def check_update(dst: Tensor, state: State, ids: Tensor, values: Tensor, settings: Update) -> None:
    check_entries("table_update", ids, values)
    if dst.shape[1:] != values.shape[1:]:
        raise ValueError(f"table_update: dst must have shape (rows, {values.shape[1]}), got {tuple(dst.shape)}")
    if missing := [name for name in STATE_NAMES[settings.method] if name not in state]:
        raise ValueError(f"table_update: the state of {settings.method} lacks {missing[0]}")


def mix(x: Tensor) -> Tensor:
    """Scramble a 32-bit word, held in a Python integer or an int64 array."""
    x = ((x ^ (x >> 16)) * FIRST_MULTIPLIER) & WORD
    x = ((x ^ (x >> 13)) * SECOND_MULTIPLIER) & WORD
    return x ^ (x >> 16)


@functools.lru_cache(maxsize=1024)
def noise_key(seed: int, table: int) -> int:
    """31 bits, so that every key reaches a kernel as the same type."""
    return int(mix(mix(mix((seed + COLUMN_STEP) & WORD) ^ (seed >> 32)) ^ table) >> 1)


def log_of(beta: float) -> float:
    """Finite for a beta of 0, and low enough that its exponential is 0 in float32."""
    return math.log(beta) if beta > 0 else -200.0
