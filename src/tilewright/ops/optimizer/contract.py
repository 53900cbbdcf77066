"""What a table's update is given, and the constants that every back end must share.

A gradient is a list of entries: a row number and a row of values. An entry whose values are all -0.0 is *blank*: it
fills the place of a skipped id, and touches no row. So the list's length does not depend on the ids.
"""

import math
from typing import Literal, NamedTuple

from tilewright.runtime.faults import Fault
from tilewright.spec import Tensor

Method = Literal["SparseAdamW", "RowwiseAdam", "RowwiseAdagrad"]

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


def mix(x: Tensor) -> Tensor:
    """Scramble a 32-bit word, held in a Python integer or an int64 array."""
    x = ((x ^ (x >> 16)) * FIRST_MULTIPLIER) & WORD
    x = ((x ^ (x >> 13)) * SECOND_MULTIPLIER) & WORD
    return x ^ (x >> 16)


def noise_key(seed: int, table: int) -> int:
    """31 bits, so that every key reaches a kernel as the same type."""
    return int(mix(mix(mix((seed + COLUMN_STEP) & WORD) ^ (seed >> 32)) ^ table) >> 1)


def log_of(beta: float) -> float:
    """Finite for a beta of 0, and low enough that its exponential is 0 in float32."""
    return math.log(beta) if beta > 0 else -200.0
