"""Stochastic rounding, from a hash of the key, the step, the row and the column, as the reference defines it."""

import triton
import triton.language as tl

from tilewright.ops.sparse_optimizer import contract
from tilewright.runtime.triton.numerics import store_float

_FIRST_MULTIPLIER = tl.constexpr(contract.FIRST_MULTIPLIER)
_SECOND_MULTIPLIER = tl.constexpr(contract.SECOND_MULTIPLIER)
_COLUMN_STEP = tl.constexpr(contract.COLUMN_STEP)
_SMALLEST_NORMAL_FLOAT16 = tl.constexpr(contract.SMALLEST_NORMAL_FLOAT16)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * _FIRST_MULTIPLIER
    x = (x ^ (x >> 13)) * _SECOND_MULTIPLIER
    return x ^ (x >> 16)


@triton.jit
def row_keys(key: tl.tensor, step: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """`rows` are int64, and count from the start of the whole table."""
    step_key = _mix(key.to(tl.uint32) ^ _mix(step.to(tl.uint32)))
    return _mix(_mix(step_key ^ rows.to(tl.uint32)) ^ (rows >> 32).to(tl.uint32))


@triton.jit
def store_weights(pointers: tl.tensor, x: tl.tensor, keys: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> None:
    """Store float32 `x`. A 16-bit table gets one of its two neighbours, with the odds that keep its mean."""
    DTYPE: tl.constexpr = pointers.dtype.element_ty
    if tl.float32 != DTYPE:
        DROPPED: tl.constexpr = 16 if tl.bfloat16 == DTYPE else 13
        noise = _mix(keys + columns.to(tl.uint32) * _COLUMN_STEP) >> (32 - DROPPED)
        size = tl.abs(x)
        if tl.float16 == DTYPE:
            # Subnormals are spaced as the first normal numbers are, so they are rounded among those.
            lift = tl.where(size < _SMALLEST_NORMAL_FLOAT16, _SMALLEST_NORMAL_FLOAT16, 0.0)
            size += lift
        size = ((size.to(tl.uint32, bitcast=True) + noise) >> DROPPED << DROPPED).to(tl.float32, bitcast=True)
        if tl.float16 == DTYPE:
            size -= lift
        signed = size.to(tl.uint32, bitcast=True) | (x.to(tl.uint32, bitcast=True) >> 31 << 31)
        x = tl.where(x == x, signed.to(tl.float32, bitcast=True), x)
    store_float(pointers, x, mask)
